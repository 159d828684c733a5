"""`ts.repair`: make a run of the sound part of a damaged one, and set the rest aside."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from tracestore._utils.text import listed, printable
from tracestore.errors import DamagedRunError
from tracestore.store.backends import RUN, Folder, Options, PathLike, folder_at, locate_writable
from tracestore.store.backends.spellings import without
from tracestore.store.check.rebuilding import rebuilt_record
from tracestore.store.check.verification import Damage, inspect
from tracestore.store.format import catalog, inventory
from tracestore.store.format.arrays import StoredArray, draw_arrays
from tracestore.store.format.catalog import Manifest, Records
from tracestore.store.format.checkpoints import checkpoint_keys
from tracestore.store.format.codecs import choose_compressor
from tracestore.store.format.documents import ROOT, copies
from tracestore.store.format.moment_files import moment_keys, parsed
from tracestore.store.format.publish import run_attrs
from tracestore.store.format.records import CONSTANTS, RECORDS, Counts, Record, Stint
from tracestore.store.format.schema import BIRTH, DEATH, SAMPLE_DIMS, weight_stat
from tracestore.store.format.switches import Switch, Switched, current
from tracestore.store.write.agreement import DROPPED
from tracestore.store.write.switching import ensure_idle, settle, staged, switch

_STATS = "sample_stats"


def repair(
    path: PathLike,
    *,
    dry_run: bool = False,
    announce: Callable[[str], object] = print,
    storage_options: Options = None,
) -> list[str]:
    """Keep what is sound, rebuild what can be derived, and set the other files aside in the run.

    A chain is cut at its first damaged draw or weight. Other damaged sampler stats become NaN, and
    cost no draw. A run that has a live writer is refused.

    Args:
        path: The run's folder or URL.
        dry_run: Only say what would be done.
        announce: Called with every sentence before anything is changed.
        storage_options: For a URL, as in `ZarrTrace`.

    Returns:
        A sentence for each step, and none for a sound run. The last says where files are set aside.

    Raises:
        RunNotFoundError: There is no run at the path.
        ChainBusyError: It has a live writer.
        InvalidInputError: It is an archive.
        DamagedRunError: Both copies of its manifest are lost. Nothing was changed.

    Example:
        >>> from pathlib import Path
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chunks=2).writer() as writer:
        ...     writer.extend({"x": [1.0, 2.0, 3.0, 4.0]})
        >>> Path("run/posterior/x/c.0.1").unlink()
        >>> steps = ts.repair("run", announce=lambda sentence: None)
        >>> ts.open("run").posterior["x"].values
        array([[1., 2.]])
    """
    folder = folder_at(locate_writable(path, storage_options))
    with ExitStack() as held:
        if not dry_run:
            held.enter_context(folder.claim(RUN))
            ensure_idle(folder)
            settle(folder)
        plan = _Plan(folder)
        for sentence in plan.sentences:
            announce(printable(sentence))
        if plan.sentences and not dry_run:
            with staged(folder) as stage:
                for build in plan.builds:
                    build(stage)
                switch(folder, stage, plan.removed, set_aside=True)
    return plan.sentences


class _Plan:
    """Making one changes nothing. `builds` stage the files that take the place of `removed`."""

    def __init__(self, folder: Folder) -> None:
        self.sentences: list[str] = []
        self.removed: list[str] = []
        self.builds: list[Callable[[Folder], object]] = []
        self._source = source = current(folder)
        try:
            manifest = catalog.load_manifest(source)
        except DamagedRunError as error:
            raise DamagedRunError(
                f"{folder.path} cannot be repaired without {catalog.MANIFEST}.json or its copy, "
                "and nothing was changed. Restore one from a backup; xarray.open_datatree can "
                "still read the draws, unchecked."
            ) from error
        lost: set[int] = set()
        records = catalog.load_records(source, manifest, damaged=lost) if manifest else {}
        self._rebuilt = {slot: rebuilt_record(source, manifest, slot) for slot in lost if manifest}
        self._damage = inspect(folder, rebuilt=self._rebuilt).damage
        if not self._damage:
            return
        if manifest:
            self._mend_draws(manifest, records | self._rebuilt)
        groups = {each.group for each in self._damage if each.group}
        for name in sorted(groups - {*catalog.DRAW_FOLDERS}):
            self._mend_saved(name)
        self.sentences.append("Write the Zarr metadata again.")
        # A group without its own file gets all its metadata anew.
        self.removed += [f"{name}/{ROOT}" for name in sorted(groups)]
        self.removed += [each.file for each in self._damage if each.file != ROOT]
        if any(map(source.exists, self.removed)):
            aside = f"{folder.path}/{inventory.next_aside(source)}"
            self.sentences.append(f"Set aside the files that this drops or replaces in {aside}.")

    def _mend_draws(self, old: Manifest, records: Records) -> None:
        damage = [each for each in self._damage if each.group in (None, *catalog.DRAW_FOLDERS)]
        lost = self._lost_constants(old, damage)
        damage = [x._replace(group=None, draws=None) if x.variable in lost else x for x in damage]
        weights = _weights_of(old, records)
        in_stats = [each for each in damage if each.draws and str(each.group).endswith(_STATS)]
        holes = [each for each in in_stats if (each.group, each.variable) not in weights]
        new = self._with_holes(self._with_labels(old, damage), damage, holes)
        if lost:
            groups = new.groups | {"posterior": new.groups["posterior"].without(lost)}
            new = replace(new, groups=groups, identity=new.identity | {DROPPED: lost})
        if new != old:
            self.removed += copies(catalog.MANIFEST)
            self.builds.append(new.save)
        elif any(each.file in copies(catalog.MANIFEST) for each in damage):
            self.sentences.append("Restore the run's manifest from its copy.")
            self.builds.append(new.save)
        by_slot: dict[int, list[Damage]] = {}
        for each in damage:
            is_weight = (each.group, each.variable) in weights
            if each.chains and (is_weight or not str(each.group).endswith(_STATS)):
                by_slot.setdefault(each.chains.start, []).append(each)
        slots = sorted(records if holes else by_slot)
        kept: set[str] = set()
        for slot in slots:
            record = self._cut(old, records[slot], by_slot.get(slot, []))
            self.builds.append(partial(self._stage_chains, old, new, records[slot], record))
            kept |= checkpoint_keys(record) | moment_keys(self._source, new, record)
            for array in draw_arrays(self._source, new, {}):
                if not (holes and array.group.endswith(_STATS)):
                    count, rows = record.counts[array.is_warmup], array.spec.shards[1]
                    for start in range(0, count - count % rows, rows):
                        kept.update(map(array.key, array.positions(slot, start)))
        files = inventory.chain_files(self._source, old, slots) if slots or new != old else []
        self.removed += without(files, kept)

    def _lost_constants(self, manifest: Manifest, damage: list[Damage]) -> list[str]:
        """A cut for frozen values of the first draw would leave none of the other variables."""
        group = manifest.groups["posterior"]
        in_constants = [each for each in damage if each.file.startswith(CONSTANTS)]
        from_start = {each.variable for each in in_constants if each.draws and 0 in each.draws}
        keys = {spec.key for spec in group.draws if spec.name in from_start}
        lost = [spec.name for spec in group.variables if spec.key in keys]
        if lost:
            self.sentences.append(f"Drop the frozen {listed(lost)}, which partial=True can supply.")
            for name in (manifest.folder_of("posterior"), manifest.folder_of("posterior", True)):
                for key in sorted(keys):
                    self.removed += inventory.group_files(self._source, name, group, key)
        return lost

    def _with_labels(self, manifest: Manifest, damage: list[Damage]) -> Manifest:
        damaged = {(each.group, each.variable) for each in damage}
        groups = dict(manifest.groups)
        for name, warmup, group in manifest.phases():
            twin = manifest.twin_of(name)
            for spec in (spec for spec in group.fixed if (name, spec.name) in damaged):
                if (twin, spec.name) not in damaged:
                    self.sentences.append(
                        f"Restore the labels {spec.name!r} of {name} from their copy."
                    )
                    sound = StoredArray(self._source, twin, group.uid, spec)
                    self.builds.append(partial(_copy, sound, name, group.uid))
                elif not warmup:
                    self.sentences.append(
                        f"Drop the labels {spec.name!r} of {name}: both copies are damaged."
                    )
                    kind = catalog.kind_of(name)
                    groups[kind] = groups[kind].without({spec.name})
        return replace(manifest, groups=groups)

    def _with_holes(
        self, manifest: Manifest, damage: list[Damage], holes: list[Damage]
    ) -> Manifest:
        """Damaged stats get a type that has NaN, in a group that no open tree takes for its own."""
        names = {each.variable for each in holes}
        if not names:
            return manifest
        stats = ", ".join(sorted(map(repr, names)))
        self.sentences.append(f"Store NaN for the damaged values of the sampler's {stats}.")
        group, compressor = manifest.groups[_STATS], choose_compressor("auto", np.dtype(float))
        specs = [
            replace(spec, dtype="float64", compressor=compressor)
            if spec.name in names and np.dtype(spec.dtype).kind not in "fc"
            else spec
            for spec in group.arrays
        ]
        renewed = group.renewed(arrays=tuple(specs))
        damaged = {(each.group, each.variable) for each in damage}
        for name in (manifest.folder_of(_STATS), manifest.folder_of(_STATS, warmup=True)):
            for spec in group.fixed:
                holder = manifest.twin_of(name) if (name, spec.name) in damaged else name
                sound = StoredArray(self._source, holder, group.uid, spec)
                self.builds.append(partial(_copy, sound, name, renewed.uid))
            self.removed += inventory.group_files(self._source, name, group)
        origin = {kind: each for kind, each in manifest.origin.items() if kind != _STATS}
        return replace(manifest, groups=manifest.groups | {_STATS: renewed}, origin=origin)

    def _cut(self, manifest: Manifest, old: Record, damage: list[Damage]) -> Record:
        chains = manifest.chains_of(old.slot)
        label = f"chain {old.slot}" if len(chains) == 1 else f"chains {old.slot} to {chains[-1]}"
        cuts = list(old.counts)
        for each in damage:
            if each.draws:
                warmup = str(each.group).startswith("warmup_")
                cuts[warmup] = min(cuts[warmup], each.draws.start)
        lost = {found[0] for each in damage if (found := parsed(each.file))}
        sound = tuple(each for each in old.moments if each not in lost)
        if lost and not manifest.groups["posterior"].draws:  # moments are all that a chain has
            cuts[0] = min(cuts[0], max((each.draws for each in sound), default=0))
        record = replace(old, serial=old.serial + 1, counts=Counts(*cuts), tails=())
        drops = [
            f"{noun} {cut} to {count - 1}"
            for noun, cut, count in zip(("draws", "warm-up draws"), cuts, old.counts, strict=True)
            if cut < count
        ]
        if drops:
            record = replace(record, history=(*old.history, Stint.after(record.counts)))
        drops += [f"the moments of {each.draws} draws" for each in sorted(lost)]
        record = replace(record, moments=sound)
        is_ahead = any(n > cut for n, cut in zip(old.checkpoint_counts, cuts, strict=True))
        is_ahead |= any(each.draws == old.checkpoint_counts.draws for each in lost)
        needed = checkpoint_keys(old) | {f"{CONSTANTS}/{name}" for name in old.constants}
        if is_ahead or any(each.file in needed for each in damage):
            drops.append("the checkpoint")
            record = replace(
                record, checkpoint=None, checkpoint_counts=Counts(), lost_checkpoint=True
            )
        if old.slot in self._rebuilt:
            self.sentences.append(
                f"Rebuild the record of {label} with {cuts[0]} draws and no checkpoint."
            )
        elif drops:
            self.sentences.append(f"Drop {' and '.join(drops)} of {label}.")
        elif damage:
            self.sentences.append(f"Restore the record of {label} from its copy.")
        return record

    def _stage_chains(
        self, old: Manifest, new: Manifest, before: Record, after: Record, stage: Folder
    ) -> None:
        """Their record, each unfinished shard, and all the stats if those have been renewed."""
        slot, source = after.slot, self._source
        if slot in self._rebuilt:  # a reader finds tail files by the record
            before.save(stage)
            source = Switched(source, Switch(stage.prefix, [*copies(f"{RECORDS}/{slot}")], []))
        arrays = {(x.group, x.spec.key): x for x in draw_arrays(source, old, {slot: before})}
        for mended in draw_arrays(stage, new, {slot: after}):
            stored = arrays[mended.group, mended.spec.key]
            count, rows = after.counts[stored.is_warmup], stored.spec.shards[1]
            shape = (new.chains, count, *stored.spec.shape[2:])
            is_renewed = stored.uid != mended.uid
            for start in range(0 if is_renewed else count - count % rows, count, rows):
                for position in stored.positions(slot, start):
                    index = stored.indices(position, shape)
                    values = _salvaged(stored, before, index, mended.spec.dtype)
                    mended.write_shard(position, values)
        after.save(stage)

    def _mend_saved(self, name: str) -> None:
        group = catalog.sound_saved(self._source, name)
        lost = {each.variable for each in self._damage if each.group == name} - {None}
        kept, files = group and group.without(lost), inventory.saved_files(self._source, name)
        # Without its own chain and draw labels, a group would line up with other draws.
        labels = [spec for spec in group.arrays if spec.name in SAMPLE_DIMS] if group else []
        is_adrift = any(spec.name in lost and not spec.encoding.get("range") for spec in labels)
        if kept is None or is_adrift or (lost and not kept.variables):
            self.sentences.append(f"Drop the group {name!r}.")
            self.removed += files
            return
        dropped = ", ".join(sorted(map(repr, lost)))
        text = f"Drop {dropped} from {name}." if lost else f"Restore the metadata of {name}."
        self.sentences.append(text)
        self.removed += without(files, inventory.group_files(self._source, name, kept))
        self.builds.append(lambda stage: catalog.put_saved(stage, name, kept))


def _weights_of(manifest: Manifest, records: Records) -> set[tuple[str, str]]:
    """The folder and the name of each stat without which a draw cannot be used."""
    stats = manifest.groups.get(_STATS)
    names = [spec.name for spec in stats.draws] if stats else []
    weight = weight_stat(run_attrs(manifest, catalog.added_attrs(records)), names)
    if weight is None:
        return set()
    needed = (weight, DEATH, BIRTH) if BIRTH in names else (weight,)
    return {(manifest.folder_of(_STATS), name) for name in needed}


def _salvaged(
    array: StoredArray, record: Record, index: tuple[range, ...], dtype: str
) -> np.ndarray:
    """Part of one shard. Only a stat may have damage there, and each such file gives NaN."""
    draws, parts = index[1], []
    edges = [span.start for span in record.spans(array.is_warmup, array.spec.shards[1])]
    starts = [draws.start, *(edge for edge in edges if edge in draws[1:])]
    for span in map(range, starts, [*starts[1:], draws.stop]):
        part = (index[0], span, *index[2:])
        try:
            parts.append(array.read(part))
        except DamagedRunError:
            if not array.group.endswith(_STATS) or np.dtype(dtype).kind not in "fc":
                raise
            parts.append(np.full(tuple(map(len, part)), np.nan))
    return np.concatenate(parts, axis=1, dtype=dtype, casting="same_kind")


def _copy(array: StoredArray, group: str, uid: str, stage: Folder) -> None:
    StoredArray(stage, group, uid, array.spec).write(array.read())
