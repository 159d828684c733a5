"""Arrays of known shape: coordinates, observed data, and results streamed into a run."""

import math
import uuid
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np
import xarray as xr
from dask.highlevelgraph import HighLevelGraph

from tracestore._utils.aliases import Shape
from tracestore._utils.scheduling import cores, scheduler
from tracestore.errors import InvalidInputError, RunExistsError
from tracestore.store.backends import Folder, Location, displaced, folder_at
from tracestore.store.backends.spellings import canonical
from tracestore.store.format import catalog, provenance
from tracestore.store.format.arrays import StoredArray
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.codecs import choose_compressor
from tracestore.store.format.documents import ROOT, is_sealed, read_text
from tracestore.store.format.inventory import group_files, saved_files
from tracestore.store.format.labels import encode_labels, flat_variables, multi_index_levels
from tracestore.store.format.names import is_group_name, storage_keys
from tracestore.store.format.planner import MB, plan_fixed, tile
from tracestore.store.format.provenance import DRAWS_TASK, Basis
from tracestore.store.format.schema import SAMPLE_DIMS, ArraySpec, GroupSpec
from tracestore.store.format.values import pack
from tracestore.store.read.origins import origin_of
from tracestore.store.read.task_graphs import with_rereads
from tracestore.store.write.intake.draws import storable_dtype
from tracestore.store.write.switching import entered, locked, staged, switch

_LEAST_READ = 2 * MB  # in a smaller block, too many chunks would be shared with its neighbours


def fixed_arrays(
    dataset: xr.Dataset, keys: Mapping[str, str], block_bytes: int = 32 * MB
) -> list[tuple[ArraySpec, Any]]:
    """Each variable's layout, with its values as NumPy, or as dask with one block a shard."""
    levels = multi_index_levels(dataset)
    arrays = []
    for name, variable in flat_variables(dataset).items():
        is_coordinate = name in dataset.coords
        dims = tuple(map(str, variable.dims))
        sample_axes = 2 if dims[:2] == SAMPLE_DIMS else 0
        values: Any
        encoding: dict[str, Any] = {}
        if is_coordinate or variable.dtype.kind not in "biufcV" or not variable.size:
            values, encoding = encode_labels(name, variable)
            block = None
        elif variable.chunks is None and variable.nbytes <= min(block_bytes, MB):
            values, block = np.asarray(variable, storable_dtype(str(name), variable.dtype)), None
        else:
            values = _in_blocks(name, variable, block_bytes)
            block = values.chunksize
        if name in levels:
            encoding["level"] = True
        dtype = values.dtype
        spec = ArraySpec(
            str(name),
            keys[str(name)],
            dims,
            values.shape,
            dtype.name,
            *plan_fixed(values.shape, dtype.itemsize, block, sample_axes),
            choose_compressor("auto", np.dtype(np.uint8) if dtype.kind == "O" else dtype),
            role="coordinate" if is_coordinate else "data",
            attrs=pack(variable.attrs, where=f"the attrs of {name!r}"),
            encoding=encoding,
        )
        arrays.append((spec, values))
    return arrays


def _in_blocks(name: Hashable, variable: xr.Variable, limit: int) -> Any:
    """Equal blocks that follow those of a lazy source, so that nothing is computed twice."""
    from tracestore.store.read.lazy import as_stored  # loads dask.array, which a sampler does not

    variable = as_stored(variable)
    dtype = storable_dtype(str(name), variable.dtype)
    count = max(1, limit // dtype.itemsize)
    values: Any
    if variable.chunks is None:
        block = dict(zip(variable.dims, tile(variable.shape, count), strict=True))
        # A name saves hashing the values.
        values = variable.chunk(block, name=uuid.uuid4().hex).data
    else:
        values = variable.data
        unit = tuple(map(max, values.chunks))
        if math.prod(unit) > count and hasattr(values, "stored_chunks"):
            count = max(count, _LEAST_READ // dtype.itemsize)
            values = values.rechunk(_whole_chunks(values.shape, values.stored_chunks, count))
        elif math.prod(unit) > count * 4:
            values = values.rechunk(tile(unit, count))
        else:  # tiny blocks would become tiny files
            merged = min(count, 8 * MB // dtype.itemsize) // math.prod(unit)
            values = values.rechunk(tile(values.shape, merged, unit))
    return values.astype(dtype)


def _whole_chunks(shape: Shape, chunks: Shape, count: int) -> Shape:
    """A block of about `count` values. It grows along draws first: selections cut those."""
    if math.prod(chunks) > 4 * count:
        return tile(shape, count)
    shape, unit = ((*each[2:], *each[:2]) for each in (shape, chunks))
    block = tile(shape, count // math.prod(unit), unit)
    return (*block[-2:], *block[:-2])


def keys_for(dataset: xr.Dataset, others: Iterable[str] = ()) -> dict[str, str]:
    names = [*others, *dataset.dims, *dataset.variables]
    if odd := [name for name in names if not isinstance(name, str)]:
        raise InvalidInputError(f"The name {odd[0]!r} is not a string. Rename it.")
    return storage_keys(map(str, names))


def save_group(
    run: Location,
    name: str,
    dataset: xr.Dataset,
    *,
    memory: int,
    overwrite: bool = False,
    append: bool = False,
) -> None:
    """Stream a dataset into a run, where it appears whole or not at all.

    With `append`, the group's other variables keep their files, so open trees still read them.
    """
    check_name(run, name)
    folder = folder_at(run, f"group-{name.lower()}")
    with ExitStack() as held:
        with entered(folder):
            held.enter_context(folder.claim(folder.owner))
            _check_vacant(folder, name, overwrite or append)
            old = catalog.load_saved(folder, name) if append else None
            kept = old.without([*map(str, dataset.data_vars)]) if old else None
            kept = kept if kept and kept.variables else None
            manifest = catalog.load_manifest(folder)
            basis = _basis(folder, manifest, dataset) if is_derived(name, dataset) else None
        stage = held.enter_context(staged(folder))
        stage_group(stage, name, dataset, memory, basis, kept)
        with locked(folder):
            if manifest and catalog.run_id(folder) != manifest.uid:
                raise displaced(run)
            switch(folder, stage, saved_files(folder, name, but=kept))


def stage_group(
    stage: Folder,
    name: str,
    dataset: xr.Dataset,
    memory: int,
    basis: Basis | None = None,
    kept: GroupSpec | None = None,
) -> None:
    """`kept` is the group that the dataset joins, if any."""
    old = kept or GroupSpec(uuid.uuid4().hex, (), {}, pack(dataset.attrs, where="attrs"))
    dataset = dataset.drop_vars([spec.name for spec in old.arrays], errors="ignore")
    keys = keys_for(dataset, (spec.key for spec in old.arrays)) | old.keys
    uid = uuid.uuid4().hex if kept else ""
    arrays = [
        (replace(spec, uid=uid), values)
        for spec, values in fixed_arrays(dataset, keys, min(64 * MB, memory // 8))
    ]
    group = replace(
        old,
        arrays=(*old.arrays, *(spec for spec, _ in arrays)),
        keys=old.keys | {str(dim): keys[str(dim)] for dim in dataset.dims},
        basis=old.basis or basis or {},
    )
    targets = [StoredArray(stage, name, group.uid, spec) for spec, _ in arrays]
    _write_arrays(targets, [values for _, values in arrays], memory)
    catalog.put_saved(stage, name, group)


def is_derived(name: str, dataset: xr.Dataset) -> bool:
    """Whether a group has a run's draws as an axis, or is computed from them."""
    graphs = (each.data.dask for each in dataset.variables.values() if each.chunks is not None)
    layers = (layer for graph in graphs for layer in getattr(graph, "layers", ()))
    is_lazily_derived = any(layer.startswith(DRAWS_TASK) for layer in layers)
    return provenance.follows_posterior(name) and ("draw" in dataset.dims or is_lazily_derived)


def _basis(folder: Folder, manifest: Manifest | None, dataset: xr.Dataset) -> Basis | None:
    """The draws that the data says it is from, or else those that the run has now."""
    if manifest is None:
        return None
    draws, chains = (dataset.variables.get(dim) for dim in ("draw", "chain"))
    if (origin := origin_of(dataset)) and origin.basis:
        basis = origin.basis
    else:
        basis = provenance.basis_of(manifest, catalog.load_records(folder, manifest, damaged=set()))
    tags, reach = basis["tags"], basis["reach"]
    if draws is not None and draws.size and draws.dtype.kind in "iu":
        reach = min(reach, int(draws.values.max()) + 1)
    if chains is not None and chains.dtype.kind in "iu":
        slots = {manifest.slot_of(chain) for chain in chains.values.flat}
        tags = [pair for pair in tags if pair[0] in slots]
    return {**basis, "tags": tags, "reach": reach} if tags else None


def check_name(run: Location, name: str) -> None:
    if not isinstance(name, str) or not is_group_name(name):
        raise InvalidInputError(
            f"{run}: {name!r} cannot name a group. Use up to 64 letters, digits, _ and -."
        )
    if name.lower() in catalog.DRAW_FOLDERS:
        raise InvalidInputError(
            f"{run}: {name!r} holds the sampler's own draws. Add to them with append=True, or "
            "save under another name."
        )


def _check_vacant(folder: Folder, name: str, overwrite: bool) -> None:
    saved = catalog.saved_names(folder)
    if name in saved:
        if not overwrite:
            raise RunExistsError(
                f"{folder.path} already has a group {name!r}. Pass overwrite=True to replace it."
            )
    elif any(_is_in_the_way(folder, each, name) for each in saved + folder.names("")):
        is_ours = is_sealed(read_text(folder, f"{name}/{ROOT}") or b"")
        if not (is_ours and overwrite):
            raise RunExistsError(
                f"{folder.path} already holds something named {name!r}, which is not a group of "
                f"the run: {(folder.files(name) or [name])[0]}. Move it, or choose another name."
            )


def _is_in_the_way(folder: Folder, found: str, name: str) -> bool:
    """A folder is not, if it has only other people's files, as one that a dropped group leaves."""
    if canonical(found).lower() != canonical(name).lower():
        return False
    is_saved = found in catalog.saved_names(folder)
    return is_saved or folder.within(found).is_file or bool(group_files(folder, found, None))


def _write_arrays(targets: list[StoredArray], sources: list[Any], memory: int) -> None:
    writes = []
    block_bytes = 1
    for target, values in zip(targets, sources, strict=True):
        if isinstance(values, np.ndarray):
            target.write(values)
            continue
        block_bytes += math.prod(values.chunksize) * values.dtype.itemsize
        write, name = partial(_write_shard, target), f"save-{uuid.uuid4()}"
        meta = np.empty((0,) * values.ndim, bool)
        writes.append(values.map_blocks(write, name=name, chunks=(1,) * values.ndim, meta=meta))
    if not writes:
        return
    # One graph, so that variables which come from the same task share it.
    get = scheduler(max(1, min(cores(), memory // (3 * block_bytes))))
    if graph := with_rereads(HighLevelGraph.merge(*(each.dask for each in writes))):
        get(graph, [each.__dask_keys__() for each in writes])
    else:
        dask.compute(*writes, scheduler=get)


def _write_shard(target: StoredArray, block: Any, block_id: tuple[int, ...] = ()) -> np.ndarray:
    block = np.asarray(block)
    expected = tuple(map(len, target.indices(block_id, target.spec.shape)))
    if block.shape != expected:
        raise InvalidInputError(
            f"{target.source.path}: a block of {target.spec.name!r} has shape {block.shape}, "
            f"but its dask array declares {expected}. Correct the array's chunks."
        )
    target.write_shard(block_id, block.astype(target.spec.dtype, casting="safe", copy=False))
    assert isinstance(target.source, Folder)
    target.source.sync()  # this may be a copy of the folder, in another process
    return np.ones((1,) * block.ndim, bool)
