"""`ts.verify`: every file that a run's committed state rests on, against its checksum."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tracestore._utils.aliases import Json
from tracestore._utils.progress import progress_bar
from tracestore._utils.text import counted, printable
from tracestore._utils.workers import disk
from tracestore.errors import DamagedRunError
from tracestore.store.backends import CorruptError, Options, PathLike, Source, locate
from tracestore.store.format import catalog, documents
from tracestore.store.format.arrays import Position, StoredArray, draw_arrays
from tracestore.store.format.catalog import Manifest, Records
from tracestore.store.format.checkpoints import checkpoint_key, read_checkpoint
from tracestore.store.format.constants import ConstantFile, repeated_arrays
from tracestore.store.format.documents import ROOT, copies
from tracestore.store.format.inventory import LENGTHS
from tracestore.store.format.label_copies import LABEL_COPY, has_copy, needs_copy
from tracestore.store.format.moment_files import moment_files
from tracestore.store.format.own_files import own_names
from tracestore.store.format.publish import read_lengths, read_root, run_attrs, sample_coordinate
from tracestore.store.format.records import RECORDS, Record
from tracestore.store.format.schema import SAMPLE_DIMS, GroupSpec
from tracestore.store.format.shards import ShardReader
from tracestore.store.format.switches import current
from tracestore.store.format.values import plain

_MOST_PRINTED = 50
_BATCH = 64
_MISMATCH = "the file counts draws that the records do not have, or belongs to another run"


class Damage(NamedTuple):
    """One file that is missing or fails its checksum, and what it held."""

    file: str
    reason: str
    group: str | None = None
    variable: str | None = None
    chains: range | None = None
    draws: range | None = None

    def __str__(self) -> str:
        held = [] if self.variable is None else [f"{self.group} variable {self.variable!r}"]
        for noun, span in (("chain", self.chains), ("draw", self.draws)):
            if span:
                held.append(f"{noun}s {span[0]} to {span[-1]}" if span[1:] else f"{noun} {span[0]}")
        return printable(f"{', '.join([*held, self.file])}: {self.reason}")


@dataclass(frozen=True)
class Verification:
    """What `ts.verify` found in `files` files of `bytes` bytes."""

    path: str
    damage: list[Damage]
    files: int
    bytes: int

    @property
    def ok(self) -> bool:
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> Json:
        """Strict JSON. A range is its start and its stop, which is not included."""
        damage = [
            {k: [v.start, v.stop] if isinstance(v, range) else v for k, v in each._asdict().items()}
            for each in self.damage
        ]
        return {"ok": self.ok, **vars(self), "damage": damage}

    def __repr__(self) -> str:
        checked = counted(self.files, "file")
        if self.ok:
            return f"{printable(self.path)} is sound: {checked} checked."
        lines = [f"{printable(self.path)} is damaged: {len(self.damage):,} of {checked}."]
        lines += [f"- {each}" for each in self.damage[:_MOST_PRINTED]]
        if len(self.damage) > _MOST_PRINTED:
            lines.append("- and more")
        return "\n".join(lines)


class _Check(NamedTuple):
    subject: Damage  # without a reason
    run: Callable[[], int]  # the bytes read, or `CorruptError`


def verify(
    path: PathLike, *, progress: bool | None = False, storage_options: Options = None
) -> Verification:
    """Check every chunk, record, checkpoint and metadata file of a run or an archive.

    It changes nothing, and may run beside writers.

    Args:
        path: A run, an archive or a trace. Given a tree, it checks the tree's run.
        progress: Whether to show a bar. With None, a terminal has one.
        storage_options: For a URL, as in `ZarrTrace`.

    Returns:
        A report, which is true if the run is sound. Its `damage` lists each bad file with what it
        held, and it prints as sentences.

    Raises:
        RunNotFoundError: There is no run at the path.
        ReadError: Storage could not be reached. Damage to a run is reported, and not raised.

    Example:
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run").writer() as writer:
        ...     writer.extend({"x": [1.0, 2.0, 3.0]})
        >>> report = ts.verify("run")
        >>> report.ok, report.damage
        (True, [])
    """
    if not isinstance(path, str | os.PathLike):
        from tracestore.store.read.origins import run_of  # loads xarray

        path = run_of(path) or path
    return inspect(locate(path, storage_options), progress)


def inspect(
    source: Source, progress: bool | None = False, rebuilt: Records | None = None
) -> Verification:
    """`rebuilt` records stand in for those that are lost."""
    documents.refuse_newer(source, documents.read_text(source, ROOT) or b"")
    checks = list(_checks(source, rebuilt or {}))
    outcomes: list[int | Damage] = []
    with progress_bar("Verifying", len(checks), progress) as advance:
        for start in range(0, len(checks), _BATCH):
            outcomes += disk.map(_outcome, batch := checks[start : start + _BATCH])
            advance(len(batch))
    damage = [each for each in outcomes if isinstance(each, Damage)]
    for _ in range(2):
        if damage:  # a live writer may have moved on from what was looked for
            suspects = {each.file for each in damage}
            now = _checks(source, rebuilt or {})
            again = [_outcome(check) for check in now if check.subject.file in suspects]
            damage = [each for each in again if isinstance(each, Damage)]
    size = sum(each for each in outcomes if isinstance(each, int))
    return Verification(str(source.path), damage, len(checks), size)


def _outcome(check: _Check) -> int | Damage:
    try:
        return check.run()
    except CorruptError as error:
        return check.subject._replace(reason=str(error))


def _checks(stored: Source, rebuilt: Records) -> Iterator[_Check]:
    source = current(stored)
    is_settled = source is stored  # or the Zarr metadata is about to be written again
    attrs, published = read_root(source)  # before the records, which it follows
    saved, manifest, is_lost = catalog.saved_names(source), None, False
    try:
        manifest = catalog.load_manifest(source)
    except DamagedRunError:
        is_lost = True
    is_published = any(name in published for name in catalog.DRAW_FOLDERS)
    has_begun = is_lost or is_published or bool(own_names(source, RECORDS))
    # A crash can come between the two copies of a new document, but nothing is built on it then.
    for key in copies(catalog.MANIFEST):
        yield _text(source, Damage(key, ""), required=has_begun)
    fault = None
    if manifest:
        lengths, damaged = read_lengths(source, manifest), set[int]()
        records = catalog.load_records(source, manifest, damaged=damaged)
        yield from _record_checks(source, manifest, records, damaged)
        for record in (records | rebuilt).values():
            yield from _chain_checks(source, manifest, record)
        for name, _, group in manifest.phases():
            labels = [sample_coordinate(dim, _length(published, name, dim)) for dim in SAMPLE_DIMS]
            labelled = replace(group, arrays=(*group.arrays, *labels))
            yield from _group_checks(source, name, labelled, is_published=name in published)
        counts = catalog.counts_by_chain(manifest, records)
        for slot in damaged:
            counts[manifest.chains_of(slot)] = np.iinfo(counts.dtype).max
        if not _root_agrees(manifest, counts, attrs, published):
            fault = _MISMATCH
        agrees = lengths and (lengths.counts <= counts[manifest.slots]).all()
        version = documents.version_of(documents.read_text(source, ROOT) or b"")
        if is_settled:
            is_required = is_published and version > 1
            yield _text(source, Damage(LENGTHS, ""), is_required, None if agrees else _MISMATCH)
    yield _text(source, Damage(ROOT, ""), is_settled and (has_begun or bool(saved)), fault)
    listed = {name for name in published if "/" not in name} - {*catalog.DRAW_FOLDERS}
    for name in sorted({*saved, *listed}):
        for key in copies(f"{catalog.SAVED}/{name}"):
            yield _text(source, Damage(key, "", name), required=True)
        if found := catalog.sound_saved(source, name):  # any damage is reported just above
            yield from _group_checks(source, name, found, is_published=is_settled)


def _root_agrees(manifest: Manifest, counts: np.ndarray, attrs: Json, published: Json) -> bool:
    for name, warmup, _ in manifest.phases():
        chains, draws = (_length(published, name, dim) for dim in SAMPLE_DIMS)
        if (counts[:chains, int(warmup)] < draws).any():
            return False
    created_at = plain(run_attrs(manifest, {})["created_at"])
    return attrs.get("created_at", created_at) == created_at


def _length(published: Json, name: str, dim: str) -> int:
    return published.get(f"{name}/{dim}", {"shape": [0]})["shape"][0]


def _record_checks(
    source: Source, manifest: Manifest, records: Records, damaged: set[int]
) -> Iterator[_Check]:
    for slot in manifest.slots:
        fault = "the file belongs to another chain or run" if slot in damaged else None
        required = slot in damaged or (slot in records and records[slot].serial > 0)
        for key in copies(f"{RECORDS}/{slot}"):
            yield _text(source, Damage(key, "", chains=manifest.chains_of(slot)), required, fault)


def _chain_checks(source: Source, manifest: Manifest, record: Record) -> Iterator[_Check]:
    chains = manifest.chains_of(record.slot)
    for process in record.processes:
        subject = Damage(checkpoint_key(record, process), "", chains=chains)
        yield _Check(subject, partial(_check_checkpoint, source, record, process))
    yield from _constant_checks(source, manifest, record)
    for array, position in moment_files(source, manifest, record):
        yield _shard(array, position, "posterior", array.spec.name, chains)
    for array in draw_arrays(source, manifest, {record.slot: record}):
        for file, draws in array.files(record):
            for position in array.positions(record.slot, draws.start):
                yield _shard(file, position, file.group, file.spec.name, chains, draws)


def _constant_checks(source: Source, manifest: Manifest, record: Record) -> Iterator[_Check]:
    chains, unchecked = manifest.chains_of(record.slot), set(record.constants)
    for array in repeated_arrays(source, manifest, {record.slot: record}):
        draws = range(record.counts[array.is_warmup])
        with suppress(DamagedRunError):  # the numbers have a check of their own
            for name, first in array.files_of(chains, draws):
                file = ConstantFile.named(source, name)
                yield _shard(file, (), array.group, array.spec.name, chains, draws[first:])
                unchecked.discard(name)
    for name in sorted(unchecked):
        yield _shard(ConstantFile.named(source, name), (), chains=chains)


def _group_checks(
    source: Source, name: str, group: GroupSpec, is_published: bool
) -> Iterator[_Check]:
    """Its arrays that are not draws, and all that plain readers are given."""
    for spec in group.fixed:
        array = StoredArray(source, name, group.uid, spec)
        for position in np.ndindex(spec.shard_grid):
            if spec.dims[:2] == SAMPLE_DIMS:
                chains, draws = array.indices(position, spec.shape)[:2]
                yield _shard(array, position, name, spec.name, chains, draws)
            else:
                yield _shard(array, position, name, spec.name)
    for node in (name, *(f"{name}/{spec.key}" for spec in (*group.plain_draws, *group.fixed))):
        yield _text(source, Damage(f"{node}/{ROOT}", "", name), is_published)
    for node in (f"{name}/{spec.key}" for spec in group.fixed if needs_copy(spec)):
        is_named = is_published and has_copy(source, node)
        yield _text(source, Damage(f"{node}/{LABEL_COPY}", "", name), is_named)


def _text(source: Source, subject: Damage, required: bool, fault: str | None = None) -> _Check:
    """`fault` is what is wrong with the file even if its checksum is right."""

    def run() -> int:
        text = documents.read_text(source, subject.file)
        if text is None and required:
            raise CorruptError("the file is missing")
        if text is not None and not documents.is_sealed(text):
            raise CorruptError("the file fails its checksum")
        if text is not None and fault:
            raise CorruptError(fault)
        return len(text or b"")

    return _Check(subject, run)


def _shard(
    array: StoredArray,
    position: Position,
    group: str | None = None,
    variable: str | None = None,
    chains: range | None = None,
    draws: range | None = None,
) -> _Check:
    def check(reader: ShardReader) -> int:
        needed = draws.stop if draws and array.spec.role == "draws" else 0
        if needed and array.checked_draws(reader.stamp, position, needed).stop < needed:
            raise CorruptError("the file holds fewer draws than were committed")
        reader.check()
        return reader.size

    subject = Damage(array.key(position), "", group, variable, chains, draws)
    return _Check(subject, partial(array.with_shard, position, check))


def _check_checkpoint(source: Source, record: Record, process: int) -> int:
    try:
        return len(read_checkpoint(source, record, process))
    except DamagedRunError as error:
        raise CorruptError(str(error.__cause__)) from error
