"""`ts.moments`: what can be said of each parameter without sorting its draws."""

import xarray as xr

from tracestore.stats import labels
from tracestore.stats.aliases import Coords, Data, Names
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.inputs.parameters import Parameters
from tracestore.store.format.schema import SAMPLE_DIMS


def moments(
    data: Data,
    var_names: Names = None,
    *,
    filter_vars: str | None = None,
    group: str = "posterior",
    coords: Coords | None = None,
    memory: int | str | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Each parameter's mean, spread and their reliability, from one pass with no scratch space.

    A variable that was kept as moments needs no pass.

    Args:
        data: A path, or a DataTree, Dataset or DataArray over `chain` and `draw`, lazy or not.
        var_names, filter_vars, group, coords: As in `ts.summary`.
        memory: The budget for draws and sums. The default is that of `summary`.
        progress: Whether to show a bar. By default a terminal has one.

    Returns:
        A Dataset whose `summary` dimension has `mean`, `sd`, `min`, `max`, `mcse_mean`, `ess_mean`
        and `r_hat`. The error and the size are from batch means. R-hat is split but not ranked.
        Weighted draws have `ess_kish` and `pareto_k` in place of the last three.

    Raises:
        InvalidInputError: A variable holds no numbers, or has only the moments of other draws.
        KeyError: A variable or a label is not there.
        RunNotFoundError, DamagedRunError: There is no run at the path, or its draws are damaged.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chains=4).writer(range(4)) as writer:
        ...     writer.extend({"x": np.random.default_rng(0).normal(size=(4, 1000, 3))})
        >>> float(ts.moments("run")["x"].sel(summary="r_hat").max()) < 1.01
        True
    """
    with DrawSet.of(data, group) as draws:
        chosen = Parameters.of(
            draws, SAMPLE_DIMS, var_names, filter_vars, coords, memory=memory, progress=progress
        )
        columns, results = chosen.moments()
    return labels.as_summary(chosen.dataset, SAMPLE_DIMS, results, columns)
