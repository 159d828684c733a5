"""From a run to a tree, and from a tree back to its run."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from tracestore._utils.sizes import parse_memory
from tracestore.errors import InvalidInputError, _warn
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.backends import Location, Options, PathLike, location
from tracestore.store.format.provenance import OUTDATED
from tracestore.store.read.lazy import selection_of
from tracestore.store.read.origins import run_of
from tracestore.store.read.reader import open_run
from tracestore.store.read.resamples import warn_of_empty_posterior
from tracestore.store.write.trace import ZarrTrace

type RunLike = PathLike | xr.DataTree


def open(
    path: RunLike,
    *,
    chains: int | Iterable[int] | None = None,
    burn: float = 0,
    load_below: int | str | None = None,
    storage_options: Options = None,
) -> xr.DataTree:
    """A lazy, read-only snapshot of a run or an archive, on which stock ArviZ works.

    It shows the common length of the chains that have draws, and warns if that hides any. A
    weighted run has every point in `weighted_posterior`, and a resample as `posterior`.

    Args:
        path: The run's folder, an archive, a `ZarrTrace`, or a tree that is open already.
        chains: The chains to show instead.
        burn: What to leave out at the start of each chain: a number of draws, or a share such as
            0.3. Unweighted chains all lose that share of the longest. The other draws keep their
            labels, and the warm-up and the prior stay whole.
        load_below: Variables under this size, such as `"10MB"`, come as NumPy arrays. The default
            is the trace's, if `path` is one.
        storage_options: For a URL, as in `ZarrTrace`.

    Returns:
        A tree in ArviZ's schema.

    Raises:
        RunNotFoundError: There is no run at the path.
        InvalidInputError: The run lacks one of `chains`, `burn` leaves no draw, or a newer
            release wrote it.
        DamagedRunError: Its description is damaged. Damaged draws raise when they are read.
        ReadError: Storage could not be reached.

    Example:
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run").writer() as writer:
        ...     writer.extend({"x": [1.0, 2.0, 3.0]})
        >>> idata = ts.open("run")
        >>> idata.posterior["x"].sel(draw=slice(1, None)).values
        array([[2., 3.]])
    """
    if load_below is None and isinstance(path, ZarrTrace):
        load_below = path.settings.load_below
    limit = parse_memory(load_below, "load_below") if load_below else 0
    if isinstance(path, xr.DataTree):
        if chains is not None:
            raise InvalidInputError("Choose the chains of a tree with tree.sel(chain=[...]).")
        tree = DrawSet.of_tree(path).as_tree(burn)
        known = {name for name, node in path.children.items() if OUTDATED in node.attrs}
        for name, node in tree.children.items():
            if name not in known and (reason := node.attrs.get(OUTDATED)):
                _warn(f"The group {name!r} is outdated, as {reason}. Compute it again.")
    else:
        tree = open_run(location(path, storage_options), chains, burn=burn)
    warn_of_empty_posterior(tree)
    for node in tree.children.values() if limit else ():
        for variable in node.data_vars.variables.values():
            if variable.nbytes < limit:
                stored = selection_of(variable)
                variable.data = stored[()] if stored else np.asarray(variable)
    from tracestore.stats.arviz.plugin import install  # which writing does not need

    install()
    return tree


def place_of(path: RunLike, storage_options: Options = None) -> Location:
    """The run that a path, a trace or a tree stands for."""
    if not isinstance(path, xr.DataTree):
        return location(path, storage_options)
    if (place := run_of(path)) is None:
        raise InvalidInputError("This tree was not opened from a run. ts.convert makes it one.")
    return place
