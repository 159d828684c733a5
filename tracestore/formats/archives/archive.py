"""`ts.archive`: a run as one zip of plain Zarr."""

import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import xarray as xr

from tracestore._utils.progress import progress_bar
from tracestore._utils.scheduling import cores, is_distributed
from tracestore._utils.sizes import parse_memory
from tracestore.api.opening import RunLike
from tracestore.errors import DamagedRunError, InvalidInputError
from tracestore.formats.archives.copying import Written, copy_shards, run
from tracestore.formats.archives.relayout import Choices, Relayout
from tracestore.formats.importers.arrays.trees import write_tree
from tracestore.formats.staging import new_file, refuse_existing, refuse_overlap
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.backends.folder import LocalFolder
from tracestore.store.backends.paths import Location, Options, PathLike, location, shared_locations
from tracestore.store.backends.scratch import scratch_beside, shared_scratch
from tracestore.store.backends.sources import Folder, Source
from tracestore.store.backends.storage import locate
from tracestore.store.backends.zipped import ZipSource
from tracestore.store.format import catalog
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.checkpoints import copy_checkpoint
from tracestore.store.format.constants import copy_files, needed_files
from tracestore.store.format.moment_files import copy_moments
from tracestore.store.format.publish import publish
from tracestore.store.format.records import MOMENTS, Record
from tracestore.store.format.switches import current
from tracestore.store.read.origins import run_of

_LARGEST_SHARD = 16 * 2**20


def archive(
    path: RunLike,
    destination: PathLike,
    *,
    var_names: str | Sequence[str] | None = None,
    thin: int = 1,
    warmup: bool = True,
    mantissa_bits: int | None = None,
    overwrite: bool = False,
    memory: int | str = "256MB",
    progress: bool | None = False,
    storage_options: Options = None,
) -> Location:
    """Write a run's committed state to one file, which appears only once it is verified.

    Args:
        path: A run, an archive, a trace or any tree. A tree's archive cannot be resumed.
        destination: The zip file to write, as a path or a URL.
        var_names: The posterior variables to keep.
        thin: Keep one draw in so many.
        warmup: Whether to keep warm-up draws.
        mantissa_bits: Round posterior floats, to a relative error of `2 ** -(bits + 1)` at most.
        overwrite: Replace the file if it exists.
        memory, progress, storage_options: As in `ts.restore`.

    Returns:
        The destination.

    Raises:
        RunNotFoundError: There is no run at the path.
        RunExistsError: The file exists, and `overwrite` is not given.
        InvalidInputError: An option cannot be used, there are no draws, or the destination is in
            the run.
        DamagedRunError: Some of the draws cannot be read.
        WriteError: Storage refused a write. An earlier archive stays as it was.

    Example:
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run").writer() as writer:
        ...     writer.extend({"x": [1.0, 2.0, 3.0]})
        >>> file = ts.archive("run", "run.zip", thin=2)
        >>> ts.open(file).posterior["x"].values
        array([[1., 3.]])
    """
    for name, value, least in (("thin", thin, 1), ("mantissa_bits", mantissa_bits, 0)):
        if value is not None and (not isinstance(value, int) or value < least):
            raise InvalidInputError(f"{name}={value!r} must be a whole number, {least} or more.")
    names = [var_names] if isinstance(var_names, str) else var_names and list(var_names)
    choices = Choices(names, thin, bool(warmup), mantissa_bits)
    budget = parse_memory(memory)
    if isinstance(path, xr.DataTree):
        origin, place = run_of(path), location(destination, storage_options)
    else:
        origin, place = shared_locations(path, destination, options=storage_options)
    if origin:
        refuse_overlap(origin, place)
    refuse_existing(place, overwrite, destination)
    with ExitStack() as cleanup:
        if origin is None or isinstance(path, xr.DataTree):  # which may be cut, or computed
            origin = cleanup.enter_context(scratch_beside(place)) / "run"
            write_tree(DrawSet.of(path), origin, budget, progress)
        source = current(locate(origin))
        if (manifest := catalog.load_manifest(source)) is None:
            raise InvalidInputError(f"{source.path} has no draws to archive.")
        staging = cleanup.enter_context(shared_scratch(place, is_distributed()))
        records = catalog.load_records(source, manifest)
        for slot, record in records.items():
            records[slot] = _with_state(source, manifest, record, staging, choices)
        layout = Relayout(source, staging, choices, min(_LARGEST_SHARD, budget // (4 * cores())))
        shards = list(layout.stage_metadata(manifest, records))
        with progress_bar("Archiving", len(shards) + 1, progress) as advance:
            written = copy_shards(shards, budget, advance)
            archived = catalog.load_manifest(staging) or manifest
            needed = needed_files(staging, archived, catalog.load_records(staging, archived))
            copy_files(source, needed, staging)
            publish(staging, every_node=True)
            run([partial(_pack, staging, place, overwrite, written)], advance)
    return place


def _with_state(
    source: Source, manifest: Manifest, record: Record, staging: Folder, choices: Choices
) -> Record:
    """Copy a record's checkpoint and moments, or those that a live writer has since made."""
    while True:
        try:
            copy_moments(source, manifest, record, staging, choices.var_names)
            return copy_checkpoint(source, record, staging) if choices.is_full else record
        except DamagedRunError:
            staging.remove(staging.files(f"{MOMENTS}/{record.slot}"))
            earlier, record = record, catalog.load_record(source, manifest, record.slot) or record
            if record == earlier:
                raise


def _pack(staging: Folder, place: Location, overwrite: bool, written: Written) -> None:
    with new_file(place, overwrite) as built:
        with zipfile.ZipFile(built, "w") as archive:
            for key, size in sorted(staging.sizes()):
                member = zipfile.ZipInfo(key, time.localtime()[:6])
                member.file_size, member.external_attr = size, 0o644 << 16
                with archive.open(member, "w") as stored:
                    stored.writelines(staging.pieces(key))
        _read_back(ZipSource(LocalFolder(built)), written)


def _read_back(archive: Source, written: Written) -> None:
    with ThreadPoolExecutor(cores()) as pool:
        found = pool.map(lambda shard: shard.digest_in(archive), [shard for shard, _ in written])
        for (shard, expected), digest in zip(written, found, strict=True):
            if digest != expected:
                raise DamagedRunError(
                    f"{shard.target.describe(shard.position)} reads back changed from the new "
                    "archive, which is not kept. Check the disk and the memory of this machine."
                )
