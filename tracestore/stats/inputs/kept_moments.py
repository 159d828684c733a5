"""The statistics of variables that were kept as moments."""

from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr
from dask.array.core import slices_from_chunks

from tracestore._utils.text import listed
from tracestore.errors import _warn
from tracestore.stats.aliases import Coords, SampleDims
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.kernels import statistic
from tracestore.stats.kernels.faults import fault_rows
from tracestore.stats.kernels.running_sums import COLUMNS, of_chains
from tracestore.store.format.schema import MOMENT_LABELS, SAMPLE_DIMS
from tracestore.store.read.moments_group import OF_TYPE, SHOWN_DRAWS

FAULTS = "faults"  # names each of the rows of `statistic.chain_faults`


def blanks(moments: xr.Dataset) -> xr.Dataset:
    """Variables with the names, labels and types of one draw of each."""
    variables = {}
    for name, each in moments.data_vars.variables.items():
        sizes = {dim: n for dim, n in each.sizes.items() if dim not in ("chain", *MOMENT_LABELS)}
        zero = np.zeros((), each.attrs.get(OF_TYPE, float))
        variables[name] = [*sizes], np.broadcast_to(zero, [*sizes.values()])
    labels = moments.drop_vars(["chain", *MOMENT_LABELS], errors="ignore").coords
    return xr.Dataset(variables, labels)


def _counts(moments: xr.Dataset, dataset: xr.Dataset) -> xr.DataArray:
    return moments[MOMENT_LABELS[1]].reindex(chain=dataset["chain"].values, fill_value=0)


def why_unusable(draws: DrawSet, dataset: xr.Dataset, dims: SampleDims) -> str | None:
    moments = draws.moments
    if draws.is_weighted:
        return "those count all draws alike, whatever their weights"
    is_whole = dataset.sizes["draw"] == moments.attrs.get(SHOWN_DRAWS)
    if not (is_whole and {*dims} == {*SAMPLE_DIMS} and "chain" in moments.dims):
        return "those are of whole chains, not of a selection of draws"
    if draws.has_spare_moments:
        return "chains were chosen from the posterior alone, not from the whole tree"
    counts = _counts(moments, dataset)
    if lost := counts["chain"].values[counts.values == 0].tolist():
        return f"chain {lost[0]} has none"
    return None


def tables(
    moments: xr.Dataset, names: list[Hashable], dataset: xr.Dataset, coords: Coords | None
) -> dict[Hashable, np.ndarray]:
    """Of each variable, the `COLUMNS` and then the rows of `statistic.chain_faults`."""
    if not names:
        return {}
    most = _counts(moments, dataset).max().item()
    moments = moments[names].sel(chain=dataset["chain"].values)
    own = {*moments.coords, *moments.dims} - {"chain"}
    moments = moments.sel({dim: each for dim, each in (coords or {}).items() if dim in own})
    counts, found = [moments[name].values[:, None] for name in MOMENT_LABELS[1:]], {}
    rows = len(COLUMNS) + statistic.chain_faults(moments.sizes["chain"]).width
    for name, variable in moments.data_vars.variables.items():
        variable = variable.transpose(MOMENT_LABELS[0], "chain", ...)
        found[name] = table = np.empty((rows, *variable.shape[2:]))
        for tile in slices_from_chunks(variable.chunks[2:]) if variable.chunks else [()]:
            values = variable[:, :, *tile].values
            flat = values.reshape(*values.shape[:2], values[0, 0].size)
            if flat.size:
                both = np.vstack([of_chains(flat, *counts), _faults(flat)])
                table[:, *tile] = both.reshape(rows, *values.shape[2:])
    if most > dataset.sizes["draw"]:
        _warn(
            f"The moments of {listed(names)} are of all that each chain has committed, up to "
            f"{most:,} draws. The other variables show {dataset.sizes['draw']:,}."
        )
    return found


@np.errstate(all="ignore")
def _faults(moments: np.ndarray) -> np.ndarray:
    """Moments cannot tell a NaN in every chain from a NaN in every draw."""
    mean, sd, lowest, highest, drift, batch_squares = moments.transpose(0, 2, 1)
    marks = mean + np.pi * sd + np.e * drift + np.sqrt(batch_squares)
    return fault_rows(lowest, highest, marks, np.isnan(lowest).all(axis=1))


def columns_of(table: np.ndarray, columns: Sequence[str]) -> np.ndarray:
    """Those that moments do not give are NaN. Any `FAULTS` come last."""
    known, blank = dict(zip(COLUMNS, table, strict=False)), np.full(table.shape[1:], np.nan)
    rows = [known.get(name, blank) for name in columns if name != FAULTS]
    return np.stack([*rows, *table[len(COLUMNS) :]] if FAULTS in columns else rows)
