"""The chosen variables of a set of draws, and the one path from them to statistics."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, Self

import dask.array as da
import numpy as np
import xarray as xr

from tracestore._utils.progress import progress_bar
from tracestore._utils.text import listed
from tracestore.errors import DamagedRunError, InvalidInputError, _warn
from tracestore.stats.aliases import Coords, Names, SampleDims, Variables
from tracestore.stats.engine import blocks, passes
from tracestore.stats.engine.streaming import stream
from tracestore.stats.inputs import importance, kept_moments, selecting
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.kernels import statistic
from tracestore.stats.kernels.running_sums import COLUMNS
from tracestore.stats.kernels.statistic import Statistic
from tracestore.stats.labels import extended
from tracestore.store.format.schema import SAMPLE_DIMS
from tracestore.store.read.picking import by_sample, picked_variable
from tracestore.store.read.weights import Weights

type Requests = Mapping[tuple[str, ...], Statistic]  # by the names of their columns
type Results = dict[Hashable, np.ndarray]  # of each variable, as (column, *its own axes)

_WEIGHTED_MOMENTS: Requests = {
    ("mean",): Statistic("mean"),
    ("sd",): Statistic("std"),
    ("min",): Statistic("min"),
    ("max",): Statistic("max"),
}


class Part(NamedTuple):
    """Variables that have the same draws."""

    variables: Variables
    weights: Weights | None = None

    @classmethod
    def weighted(cls, variables: Variables, weights: Weights) -> Self:
        """Chains of unequal length go end to end, as one."""
        if weights.is_real.all():
            return cls({name: by_sample(each) for name, each in variables.items()}, weights)
        picks = weights.picks(np.arange(len(weights.values))[None])
        return cls({name: picked_variable(x, picks) for name, x in variables.items()}, weights)


@dataclass(frozen=True, eq=False)
class Parameters:
    source: DrawSet
    dims: SampleDims
    dataset: xr.Dataset  # for the labels of all, and the chains and draws of the first part
    parts: list[Part]
    summed: Results  # of those that were kept as moments: see `kept_moments.tables`
    memory: int | str | None
    progress: bool | None

    @classmethod
    def of(
        cls,
        draws: DrawSet,
        dims: SampleDims = SAMPLE_DIMS,
        var_names: Names = None,
        filter_vars: str | None = None,
        coords: Coords | None = None,
        *,
        memory: int | str | None = None,
        progress: bool | None = None,
    ) -> "Parameters":
        def chosen(draws: DrawSet) -> "Parameters":
            dataset, summed = _selected(draws, dims, var_names, filter_vars, coords)
            tables = kept_moments.tables(draws.moments, summed, dataset, coords)
            parts = _parts(draws, dataset.drop_vars(summed) if summed else dataset, dims, coords)
            return cls(draws, dims, dataset, parts, tables, memory, progress)

        if draws.path and draws.moments:
            with suppress(DamagedRunError):  # a live sampler has replaced the moments
                return chosen(draws)
            draws = DrawSet.of(draws.path, draws.name, loads_moments=True)
        return chosen(draws)

    @property
    def weights(self) -> Weights | None:
        return self.parts[0].weights

    @cached_property
    def pareto_k(self) -> float | None:
        return importance.pareto_k(self.weights) if self.weights else None

    def part_of(self, name: Hashable) -> Part | None:
        return next((part for part in self.parts if name in part.variables), None)

    def compute(self, requests: Requests) -> Results:
        """Of variables that were kept as moments, columns that those do not give are NaN."""
        found: Results = {}
        for variables, weights in self.parts:
            wanted = [*requests.values()]
            if weights:
                wanted = [
                    statistic.weighted(wanted, weights.values, weights.lengths, weights.is_nested)
                ]
            dims = SAMPLE_DIMS if weights else self.dims
            found |= passes.compute(variables, dims, wanted, self.memory, self.progress)
        return self._with_summed(found, [name for names in requests for name in names])

    def summary(self, requests: Requests) -> tuple[list[str], Results]:
        """For weighted draws, the weights' own diagnostics replace those of Markov chains."""
        columns = [name for names in requests for name in names]
        if self.weights is None:
            if self.summed and (lacking := [name for name in columns if name not in COLUMNS]):
                _warn(
                    f"Only the moments of {listed(self.summed)} were kept, so their "
                    f"{', '.join(lacking)} are NaN. The other columns are as in ts.moments."
                )
            return columns, self.compute(requests)
        kept = {key: each for key, each in requests.items() if each.name not in statistic.OF_CHAINS}
        return self._weighted(kept, with_diagnostics=len(kept) < len(requests))

    def moments(self) -> tuple[list[str], Results]:
        if self.weights:
            return self._weighted(_WEIGHTED_MOMENTS, with_diagnostics=True)
        variables = {name: by_sample(each) for name, each in self.parts[0].variables.items()}
        values = sum(each.size for each in variables.values())
        with progress_bar("Summing draws", values, self.progress) as advance:
            found = stream(variables, blocks.budget(self.memory), advance)
        return [*COLUMNS], self._with_summed(found, COLUMNS)

    def _weighted(self, requests: Requests, with_diagnostics: bool) -> tuple[list[str], Results]:
        assert self.weights is not None
        importance.warn_of_doubts(self.weights, self.dataset)
        if with_diagnostics:
            requests = {**requests, ("ess_kish",): Statistic("kish")}
            requests[("pareto_k",)] = statistic.constant(self.pareto_k or 0.0)
        return [name for names in requests for name in names], self.compute(requests)

    def _with_summed(self, found: Results, columns: Sequence[str]) -> Results:
        for name, table in self.summed.items():
            found[name] = kept_moments.columns_of(table, columns)
        return {name: found[name] for name in self.dataset.data_vars}


def _selected(
    draws: DrawSet,
    dims: SampleDims,
    var_names: Names,
    filter_vars: str | None,
    coords: Coords | None,
) -> tuple[xr.Dataset, list[Hashable]]:
    """The chosen variables, with stand-ins for those that lie elsewhere; and the summed ones."""
    dataset = draws.counted
    if draws.own:
        resample = draws.dataset[draws.own]
        changed = [d for d in resample.dims if d not in SAMPLE_DIMS and d in dataset.dims]
        changed = [d for d in changed if not resample.get_index(d).equals(dataset.get_index(d))]
        dataset = _with_stand_ins(dataset.drop_dims(changed), resample.isel(chain=0, drop=True))
    has_draws = {*SAMPLE_DIMS} <= {*dataset.dims}
    if (moments := draws.moments) and has_draws:
        moments = moments.drop_vars([*dataset.data_vars], errors="ignore")
        dataset = _with_stand_ins(dataset, kept_moments.blanks(moments))
    elif var_names is None and draws.is_whole_tree:
        selecting.mention_moments(dataset)  # of a tree that has lost their group
    dataset = selecting.select(dataset, dims, var_names, filter_vars, coords)
    summed = [name for name in moments.data_vars if has_draws and name in dataset.variables]
    if summed and (reason := kept_moments.why_unusable(draws, dataset, dims)):
        message = f"Only the moments of {listed(summed)} were kept, and {reason}."
        if var_names is not None or len(summed) == len(dataset.data_vars):
            raise InvalidInputError(message)
        _warn(f"{message} They are left out.")
        dataset, summed = dataset.drop_vars(summed), []
    if not dataset.data_vars:
        raise InvalidInputError(f"No variable of {draws.name!r} is selected. Check var_names.")
    return dataset, summed


def _with_stand_ins(dataset: xr.Dataset, others: xr.Dataset) -> xr.Dataset:
    """With variables of the others' names, types and labels, whose values are never read."""
    stand_ins, empty = {}, cache(da.empty)  # which takes milliseconds
    for name, variable in others.data_vars.variables.items():
        sizes: dict[Hashable, int] = {dim: dataset.sizes[dim] for dim in SAMPLE_DIMS}
        sizes |= {dim: size for dim, size in variable.sizes.items() if dim not in SAMPLE_DIMS}
        blank = empty((*sizes.values(),), chunks=-1, dtype=variable.dtype)
        stand_ins[name] = xr.Variable([*sizes], blank, variable.attrs)
    labels = others.coords.to_dataset().drop_dims(SAMPLE_DIMS, errors="ignore").coords
    return extended(dataset, stand_ins, labels)


def _parts(
    draws: DrawSet, dataset: xr.Dataset, dims: SampleDims, coords: Coords | None
) -> list[Part]:
    variables = dataset.data_vars.variables
    if not draws.is_weighted:
        return [Part(variables)]
    if {*dims} != {*SAMPLE_DIMS}:
        raise InvalidInputError(
            f"Weighted draws are summed over chain and draw, not sample_dims={dims!r}. Select "
            "one chain with sel(chain=[0]), or take the tree's posterior alone."
        )
    parts = []
    if draws.own:
        resample = draws.dataset[draws.own]
        own_coords = {dim: at for dim, at in (coords or {}).items() if dim in resample.dims}
        selected = selecting.select(resample, dims, coords=own_coords).data_vars.variables
        own = {name: each for name, each in selected.items() if name in variables}
        variables = {name: each for name, each in variables.items() if name not in own}
        if own:
            chains, length = by_sample(next(iter(own.values()))).shape[:2]
            parts.append(Part.weighted(own, Weights.equal(chains, length, dataset.sizes["chain"])))
    return [Part.weighted(variables, Weights.of(dataset)), *parts]
