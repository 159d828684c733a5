"""Taking variables or a saved group out of a run."""

import errno
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from tracestore._utils import signals
from tracestore.errors import InvalidInputError, WriteError
from tracestore.store.backends import RUN, Folder, Location, Source, folder_at
from tracestore.store.format import catalog, constants, inventory
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.documents import ROOT, read_text, refuse_newer
from tracestore.store.format.schema import WEIGHTED, GroupSpec
from tracestore.store.format.switches import current, unfinished
from tracestore.store.write.agreement import DROPPED
from tracestore.store.write.switching import clear_dead_stages, ensure_idle, settle, staged, switch
from tracestore.store.write.tails import passing_files

_BLOCK = 4096  # bytes that a small file or a folder takes
_BLOCKS_OF_A_SWITCH = 12  # its documents, and the folders of its stage


class _Drop(NamedTuple):
    removed: list[str]
    manifest: Manifest | None  # the new one, if sampled variables go
    saved: dict[str, GroupSpec]  # what is left of the saved group, if anything


def drop_from(run: Location, name: str, names: Collection[str] | None) -> None:
    """Without `names`, the whole group goes."""
    folder = folder_at(run)
    refuse_newer(folder, read_text(folder, ROOT) or b"")
    with signals.uninterrupted(), folder.claim(RUN, wait=True):
        _with_room(folder, lambda: settle(folder), lambda: _planned(folder, name, names))
        clear_dead_stages(folder)
        drop = _planned(folder, name, names)
        _with_room(folder, lambda: _carry_out(folder, drop), lambda: drop)


def _planned(folder: Folder, name: str, names: Collection[str] | None) -> _Drop:
    if name in catalog.DRAW_FOLDERS:
        name = name.removeprefix(WEIGHTED)
    source, run = current(folder), folder.path
    saved_name = _holder(source, name, names)
    manifest, groups = catalog.load_manifest(source), catalog.saved_groups(source)
    saved, sampled = groups.get(saved_name), manifest.groups.get(name) if manifest else None
    if name in catalog.DRAW_GROUPS and (names is None or name not in catalog.KINDS):
        raise InvalidInputError(
            f"{run}: {name!r} holds the sampler's own draws. Name variables of posterior or "
            "sample_stats in var_names, which go with their warm-up, or use ts.convert."
        )
    if not (saved or sampled):
        raise InvalidInputError(
            f"{run} has no group {name!r}. Its saved ones are {[*groups]}, and variables go in "
            "var_names."
        )
    known = [spec.name for group in (sampled, saved) if group for spec in group.variables]
    names = known if names is None else names
    if unknown := [each for each in names if each not in known]:
        raise InvalidInputError(f"{run}: {name} has no {unknown[0]!r}, but {known[:50]}.")
    # The run's lock is held throughout, so no job can begin meanwhile.
    ensure_idle(folder, lambda claim: claim != f"group-{saved_name.lower()}")
    removed: list[str] = []
    new, kept = None, None
    if manifest and sampled and sampled.without(names) != sampled:
        ensure_idle(folder)
        new, removed = _without_draws(source, manifest, name, names)
    if saved:
        kept = saved.without(names) if saved.without(names).variables else None
        removed += inventory.saved_files(source, saved_name, but=kept)
    return _Drop(removed, new, {saved_name: kept} if kept else {})


def _carry_out(folder: Folder, drop: _Drop) -> None:
    if unfinished(folder):  # a first try has come this far
        settle(folder)
        clear_dead_stages(folder)
        return
    with staged(folder) as stage:
        if drop.manifest:
            drop.manifest.save(stage)
        for name, group in drop.saved.items():
            catalog.put_saved(stage, name, group)
        switch(folder, stage, drop.removed)


def _with_room(folder: Folder, step: Callable[[], None], plan: Callable[[], _Drop]) -> None:
    """A full disk has no room even for a switch, so there the dropped values go before it.

    They stay if they are too few to make that room.
    """
    try:
        step()
    except WriteError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        shards = [key for key in plan().removed if not key.endswith(".json")]
        sizes = dict(folder.sizes())
        freed = sum(max(sizes.get(key, 0), _BLOCK) for key in shards)
        # The root is written once and the manifest twice, which is the smaller of the two.
        if freed < 3 * sizes.get(ROOT, 0) + _BLOCKS_OF_A_SWITCH * _BLOCK:
            raise
        folder.remove(shards)
        folder.sync()  # some file systems free blocks only then
        try:
            step()
        except WriteError as again:
            raise WriteError(
                f"{folder.path}: the dropped values are deleted, but there is still no room to "
                "record that, so they count as damage. Make room, and drop them again."
            ) from again


def _holder(source: Source, name: str, names: Collection[str] | None) -> str:
    """The saved group that a tree shows under a name, or that has those variables of it."""
    holders = catalog.holder_of(name), WEIGHTED + name, name.removeprefix(WEIGHTED)
    for holder in (*holders, catalog.resample_holder_of(name)):
        saved = catalog.sound_saved(source, holder)
        if saved and (names is None or any(spec.name in names for spec in saved.variables)):
            return holder
    return holders[0]


def _without_draws(
    source: Source, old: Manifest, kind: str, names: Collection[str]
) -> tuple[Manifest, list[str]]:
    """The new manifest, and the files that it no longer has."""
    groups = old.groups | {kind: old.groups[kind].without(names)}
    if not groups["posterior"].taken:
        raise InvalidInputError(f"{source.path}: a run needs one sampled variable. Keep one.")
    gone = [spec.name for spec in old.groups[kind].variables if spec.name in names]
    new = replace(
        old,
        groups={each: group for each, group in groups.items() if group.taken},
        identity=old.identity | {DROPPED: [*old.identity.get(DROPPED, ()), *gone]},
    )
    removed = []
    for name in (old.folder_of(kind), old.folder_of(kind, warmup=True)):
        staying = {*inventory.shard_files(source, name, groups[kind])} if kind in new.groups else ()
        files = inventory.group_files(source, name, old.groups[kind])
        removed += [key for key in files if key not in staying]
    records = catalog.load_records(source, old)
    removed += constants.unused_files(source, new, records)
    for record in records.values():
        removed += passing_files(source, old, record) - passing_files(source, new, record)
    return new, removed
