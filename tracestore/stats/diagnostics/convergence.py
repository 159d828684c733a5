"""`ts.rhat`, `ts.rhat_nested`, `ts.ess` and `ts.mcse`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from xarray.core.groupby import GroupBy

from tracestore.errors import InvalidInputError
from tracestore.stats import labels
from tracestore.stats.aliases import Coords, Data, Names, SampleDims
from tracestore.stats.engine import passes
from tracestore.stats.inputs import selecting
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.inputs.parameters import Parameters
from tracestore.stats.kernels import statistic


def rhat(
    data: Data,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords | None = None,
    method: str = "rank",
    chain_axis: int | None = 0,
    draw_axis: int = 1,
    *,
    memory: int | str | None = None,
    progress: bool | None = None,
) -> Any:
    """R-hat, as `arviz.rhat` gives it. That of weighted chains is from weighted ranks.

    Args:
        data: A path, an archive or a trace; or a DataTree, Dataset or DataArray, lazy or not.
            A bare array will do too.
        var_names: The variables to take, or with `~` in front to leave out. The default is all.
        filter_vars: `"like"` or `"regex"`, to match `var_names` as parts of names or as patterns.
        group: Which group of a run.
        coords: Labels to select, by dimension.
        sample_dims: The dimensions that count chains and draws. The default is ArviZ's setting.
        method: `"rank"`, `"folded"`, `"z_scale"`, `"split"` or `"identity"`.
        chain_axis: For a bare array, the axis of its chains, or None if it is one chain.
        draw_axis: For a bare array, the axis of its draws.
        memory: The budget for draws and working space. The default is the dask setting
            `tracestore.memory`, or 128 MB a core and at least 512 MB.
        progress: Whether to show a bar. By default a long job in a terminal has one.

    Returns:
        A value for each parameter, in the same kind of object as `data`. A path gives a tree.

    Raises:
        InvalidInputError: The method is unknown, or a weight is NaN.
        KeyError: A variable or a label is not there.
        RunNotFoundError, DamagedRunError: There is no run at the path, or its draws are damaged.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chains=4).writer(range(4)) as writer:
        ...     writer.extend({"x": np.random.default_rng(0).normal(size=(4, 1000, 3))})
        >>> float(ts.rhat("run")["x"].max()) < 1.01
        True
    """
    request = statistic.rhat(method)
    job = _Job(request, sample_dims, group, var_names, filter_vars, coords, memory, progress)
    return job.run(data, chain_axis, draw_axis)


def rhat_nested(
    data: Data,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    method: str = "rank",
    coords: Coords | None = None,
    superchain_ids: ArrayLike | None = None,
    chain_axis: int = 0,
    draw_axis: int = 1,
    *,
    memory: int | str | None = None,
    progress: bool | None = None,
) -> Any:
    """Nested R-hat, for many short chains, as `arviz.rhat_nested` gives it.

    Args:
        data, sample_dims, group, var_names, filter_vars, method, coords: As in `ts.rhat`.
        superchain_ids: For each chain, the number of its superchain, from 0. Those must be of equal
            size, and the chains of each should have started from one point.
        chain_axis, draw_axis, memory, progress: As in `ts.rhat`.

    Returns:
        A value for each parameter, in the same kind of object as `data`. A path gives a tree.

    Raises:
        InvalidInputError: The method is unknown, the superchains do not fit the chains, or the
            draws are weighted.
        KeyError, RunNotFoundError, DamagedRunError: As for `ts.rhat`.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chains=128).writer(range(128)) as writer:
        ...     writer.extend({"x": np.random.default_rng(0).normal(size=(128, 8))})
        >>> float(ts.rhat_nested("run", superchain_ids=np.arange(128) // 32)["x"]) < 1.01
        True
    """
    request = partial(statistic.nested_rhat, method, np.asarray(superchain_ids))
    job = _Job(request, sample_dims, group, var_names, filter_vars, coords, memory, progress)
    return job.run(data, chain_axis, draw_axis)


def ess(
    data: Data,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords | None = None,
    method: str = "bulk",
    relative: bool = False,
    prob: float | Sequence[float] | None = None,
    chain_axis: int | None = 0,
    draw_axis: int = 1,
    *,
    memory: int | str | None = None,
    progress: bool | None = None,
) -> Any:
    """Effective sample size, as `arviz.ess` gives it.

    Args:
        data, sample_dims, group, var_names, filter_vars, coords: As in `ts.rhat`.
        method: `"bulk"`, `"tail"`, `"mean"`, `"sd"`, `"median"`, `"mad"`, `"quantile"`, `"local"`,
            `"z_scale"`, `"folded"` or `"identity"`.
        relative: Give it as a share of all draws.
        prob: One probability for `"quantile"`, two for `"local"`, and one or two for `"tail"`.
        chain_axis, draw_axis, memory, progress: As in `ts.rhat`.

    Returns:
        A value for each parameter, in the same kind of object as `data`. A path gives a tree.

    Raises:
        InvalidInputError: The method or its options are unknown, or a weighted group is given.
        KeyError, RunNotFoundError, DamagedRunError: As for `ts.rhat`.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chains=4).writer(range(4)) as writer:
        ...     writer.extend({"x": np.random.default_rng(0).normal(size=(4, 1000, 3))})
        >>> float(ts.ess("run", method="tail")["x"].min()) > 400
        True
    """
    request = statistic.ess(method, relative, prob)
    job = _Job(request, sample_dims, group, var_names, filter_vars, coords, memory, progress)
    return job.run(data, chain_axis, draw_axis)


def mcse(
    data: Data,
    sample_dims: Names = None,
    group: str = "posterior",
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords | None = None,
    method: str = "mean",
    prob: float | None = None,
    circular: bool = False,
    chain_axis: int | None = 0,
    draw_axis: int = 1,
    *,
    memory: int | str | None = None,
    progress: bool | None = None,
) -> Any:
    """Monte Carlo standard error, as `arviz.mcse` gives it.

    Args:
        data, sample_dims, group, var_names, filter_vars, coords: As in `ts.rhat`.
        method: Of which estimate: `"mean"`, `"sd"`, `"median"` or `"quantile"`.
        prob: The quantile's probability.
        circular: Take the draws for angles.
        chain_axis, draw_axis, memory, progress: As in `ts.rhat`.

    Returns:
        A value for each parameter, in the same kind of object as `data`. A path gives a tree.

    Raises:
        InvalidInputError: The method or its options are unknown, or a weighted group is given.
        KeyError, RunNotFoundError, DamagedRunError: As for `ts.rhat`.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chains=4).writer(range(4)) as writer:
        ...     writer.extend({"x": np.random.default_rng(0).normal(size=(4, 1000, 3))})
        >>> float(ts.mcse("run")["x"].max()) < 0.02
        True
    """
    request = statistic.mcse(method, prob, circular)
    job = _Job(request, sample_dims, group, var_names, filter_vars, coords, memory, progress)
    return job.run(data, chain_axis, draw_axis)


@dataclass(frozen=True)
class _Job:
    """One diagnostic of one selection. Its result is the same kind of object as its input."""

    request: statistic.Statistic | Callable[[int], statistic.Statistic]  # of the number of chains
    sample_dims: SampleDims | None
    group: str
    var_names: Names
    filter_vars: str | None
    coords: Coords | None
    memory: int | str | None
    progress: bool | None

    def run(self, data: Data, chain_axis: int | None, draw_axis: int) -> Any:
        if isinstance(data, list | tuple | np.ndarray):
            array = xr.DataArray(np.asarray(data))
            axes = [draw_axis] if chain_axis is None else [chain_axis, draw_axis]
            if not all(-array.ndim <= axis < array.ndim for axis in axes):
                raise InvalidInputError(
                    f"An array of shape {array.shape} has no axes {axes}. "
                    "Set chain_axis and draw_axis."
                )
            job = replace(self, sample_dims=[array.dims[axis] for axis in axes], coords=None)
            return job._of_array(array).values
        if isinstance(data, GroupBy):
            dims = dict.fromkeys([*selecting.sample_dims_of(self.sample_dims), *data.group1d.dims])
            job = replace(self, sample_dims=list(dims))
            return data.map(job.run, args=(chain_axis, draw_axis))

        if isinstance(data, xr.DataArray):
            return self._of_array(data)
        groups = [self.group] if isinstance(self.group, str) else self.group
        with DrawSet.of(data, groups[0]) as draws:
            if not isinstance(data, xr.DataTree | str | os.PathLike):
                return self._of_draws(draws)
            if self.var_names is None and "posterior" in groups:
                selecting.mention_moments(draws.dataset)
            found = {group: self._of_draws(draws.group(group)) for group in groups[1:]}
            tree = xr.DataTree.from_dict({groups[0]: self._of_draws(draws), **found})
        return tree[self.group] if isinstance(self.group, str) else tree

    def _of_array(self, array: xr.DataArray) -> xr.DataArray:
        if array.dtype.kind == "c":
            raise InvalidInputError("The draws are complex. Pass their .real or .imag part.")
        job = replace(self, var_names=None)
        (result,) = job._of_draws(DrawSet.of(array)).data_vars.values()
        return result.rename(array.name)

    def _of_draws(self, draws: DrawSet) -> xr.Dataset:
        dims = selecting.sample_dims_of(self.sample_dims)
        selecting.chain_and_draw(dims)
        choice = dims, self.var_names, self.filter_vars, self.coords
        request = self.request
        if callable(request):
            if draws.is_weighted:
                raise InvalidInputError("Nested R-hat is of Markov chains, and takes no weights.")
            chosen_sizes = selecting.select(draws.equal, *choice).sizes
            request = request(chosen_sizes[dims[0]] if len(dims) == 2 else 1)
        if request.name == "rhat" and draws.is_weighted:
            chosen = Parameters.of(draws, *choice, memory=self.memory, progress=self.progress)
            dataset, results = chosen.dataset, chosen.compute({("r_hat",): request})
        else:
            dataset = selecting.select(draws.equal, *choice)
            variables = dataset.data_vars.variables
            results = passes.compute(variables, dims, [request], self.memory, self.progress)
        return labels.as_dataset(dataset, dims, {name: one[0] for name, one in results.items()})
