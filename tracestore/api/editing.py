"""`ts.save` and `ts.drop`."""

from collections.abc import Hashable, Mapping, Sequence

import xarray as xr

from tracestore._utils.aliases import Named
from tracestore._utils.sizes import parse_memory
from tracestore.api.opening import RunLike, place_of
from tracestore.api.placing import TAKE_DRAWS, Places, fitted, gained
from tracestore.errors import InvalidInputError, RunExistsError
from tracestore.store.backends import Location, Options, locate_writable
from tracestore.store.format import catalog
from tracestore.store.format.schema import MOMENTS_GROUP
from tracestore.store.write.dropping import drop_from
from tracestore.store.write.groups import check_name, save_group
from tracestore.store.write.intake.dimensions import labelled
from tracestore.store.write.trace import ZarrTrace


def save(
    path: RunLike,
    group: str | xr.DataTree,
    data: xr.Dataset | xr.DataArray | xr.DataTree | Named | None = None,
    *,
    append: bool = False,
    overwrite: bool = False,
    memory: int | str = "256MB",
    storage_options: Options = None,
) -> None:
    """Stream data into a run. Each group appears or changes whole, or not at all.

    Args:
        path: An existing run, a tree opened from one, or a `ZarrTrace`, whose run is started if
            need be.
        group: A name such as `"posterior_predictive"`. Or a tree, with no `data`: every group and
            variable that it has gained is saved.
        data: Labelled data, lazy or not, or a dict of such or of `(dims, values)`. Bare arrays in
            it have no chain and draw axes, and take a `ZarrTrace`'s `dims` and `coords`.
        append: Add the variables to those that the group has. It may be `"posterior"`.
        overwrite: Replace the group if it exists; with `append` or a tree, only the variables of
            the same names. The sampler's own draws are never replaced.
        memory: The budget for blocks on their way to disk.
        storage_options: For a URL, as in `ZarrTrace`.

    Raises:
        RunNotFoundError: There is no run at the path.
        RunExistsError: The group or variable exists, and `overwrite` is not given.
        InvalidInputError: The data do not fit the group or are from other draws than the run's, a
            name is the sampler's own, or the run is an archive.
        WriteError: Storage refused a write. The group is as it was.

    Example:
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run").writer() as writer:
        ...     writer.extend({"x": [1.0, 2.0, 3.0]})
        >>> idata = ts.open("run")
        >>> ts.save("run", "posterior", {"square": idata.posterior["x"] ** 2}, append=True)
        >>> ts.open("run").posterior["square"].values
        array([[1., 4., 9.]])
    """
    if isinstance(group, xr.DataTree) != (data is None):
        raise InvalidInputError("Call ts.save(path, name, data), or ts.save(path, tree).")
    budget, trace = parse_memory(memory), path if isinstance(path, ZarrTrace) else None
    run = trace.path if trace else locate_writable(place_of(path, storage_options))
    if isinstance(group, xr.DataTree):
        places = Places(run)
        append, changes = True, dict(gained(places, group))
    else:
        dataset = _as_dataset(data, run, trace)
        for key, value in data.items() if append and isinstance(data, dict) else ():
            if isinstance(value, xr.DataArray) and value.sizes != dataset[key].sizes:
                raise InvalidInputError(f"{run}: {key!r} lacks labels that the others have.")
        places = Places(run, dataset)
        changes = dict([places.find(group, dataset, append)])
        if any(_is_read_from(places.stored.get(name), each) for name, each in changes.items()):
            return
    stored = places.stored if append else {}
    for name, dataset in changes.items():  # all are checked before any is written
        if name == MOMENTS_GROUP and name in places.stored:
            raise InvalidInputError(f"{run}: {name!r} is the sampler's own. Choose another name.")
        if name in stored or (append and name in TAKE_DRAWS):
            changes[name] = fitted(places, name, dataset, overwrite)
        else:
            check_name(run, name)
        if (rival := places.rival(name, dataset)) and (append or not overwrite):
            raise RunExistsError(
                f"{run} already has the group {rival!r}. Save a whole group with "
                "overwrite=True to replace it."
            )
    for name, dataset in changes.items():
        if name in stored or name in catalog.KINDS:
            save_group(run, catalog.holder_of(name), dataset, memory=budget, append=True)
        elif trace:
            trace._save(name, dataset, budget, overwrite)
        else:
            save_group(run, name, dataset, memory=budget, overwrite=overwrite)
        if rival := places.rival(name, dataset):
            drop_from(run, rival, None)


def drop(
    path: RunLike,
    group: str,
    var_names: str | Sequence[str] | None = None,
    *,
    storage_options: Options = None,
) -> None:
    """Remove variables or a saved group from a run for good.

    That happens all at once or not at all, unless the disk is so full that files must go first.
    A sampler cannot resume a run that has lost one of its own variables.

    Args:
        path: A run, a `ZarrTrace`, or a tree opened from a run.
        group: A saved group, `"posterior"` or `"sample_stats"`.
        var_names: The variables to remove, with their warm-up. The default is a whole saved group.
        storage_options: For a URL, as in `ZarrTrace`.

    Raises:
        RunNotFoundError: There is no run at the path.
        InvalidInputError: There is no such group or variable, no sampled variable would be left, or
            the run is an archive.
        ChainBusyError: A sampler is writing the variable.

    Example:
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run").writer() as writer:
        ...     writer.extend({"x": [1.0, 2.0], "scratch": [0.0, 0.0]})
        >>> ts.drop("run", "posterior", var_names=["scratch"])
        >>> list(ts.open("run").posterior)
        ['x']
    """
    run = locate_writable(place_of(path, storage_options))
    names = [var_names] if isinstance(var_names, str) else var_names
    if names is None or list(names):
        drop_from(run, group, names)


def _as_dataset(data: object, run: Location, trace: ZarrTrace | None) -> xr.Dataset:
    if isinstance(data, xr.DataTree) and data.is_leaf:
        return data.to_dataset()
    if isinstance(data, xr.DataArray):
        if data.name is None:
            raise InvalidInputError(f'{run}: this DataArray has no name. Give {{"name": array}}.')
        return data.to_dataset()
    if isinstance(data, xr.Dataset):
        return data
    if not isinstance(data, Mapping) or isinstance(data, xr.DataTree):
        raise InvalidInputError(
            f"{run}: cannot save this {type(data).__name__}. Give a Dataset, a named DataArray, "
            "one group of a tree, or a dict of arrays."
        )
    arrays = {name: _as_array(run, name, value) for name, value in data.items()}
    named = {name: each for name, each in arrays.items() if isinstance(each, xr.DataArray)}
    if len(named) == len(arrays):
        return xr.Dataset(named)
    if trace:
        named = {name: each for name, each in named.items() if name not in trace.settings.dims}
    bare = {name: each for name, each in arrays.items() if name not in named}
    return (trace._recording.as_dataset(bare) if trace else labelled(bare, {}, {})).assign(named)


def _as_array(run: Location, name: str, value: object) -> object:
    """A `Variable`, or xarray's `(dims, values)`, as a `DataArray`. Any other tuple is nested."""
    if isinstance(value, tuple) and len(value) in (2, 3) and not hasattr(value, "_fields"):
        dims = [value[0]] if isinstance(value[0], str) else value[0]
        if isinstance(dims, tuple | list) and all(isinstance(dim, str) for dim in dims):
            try:
                value = xr.Variable(dims, *value[1:])
            except (TypeError, ValueError) as error:
                raise InvalidInputError(f"{run}: {name!r} is no (dims, values): {error}") from None
    return xr.DataArray(value) if isinstance(value, xr.Variable) else value


def _is_read_from(held: xr.Dataset | None, given: xr.Dataset) -> bool:
    """Whether a group is the stored one itself, which Bambi's and PyMC's calls leave in a tree."""

    def sources(group: xr.Dataset) -> dict[Hashable, object]:
        return {name: x.chunks and x.data.name for name, x in group.data_vars.variables.items()}

    if held is None or not (found := sources(given)) or not all(found.values()):
        return False
    return found == sources(held) and held.identical(given)
