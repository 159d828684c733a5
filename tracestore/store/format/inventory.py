"""Which files are a run's own. Nothing else is ever removed or moved."""

import re
from collections.abc import Collection
from contextlib import suppress

from tracestore.errors import DamagedRunError
from tracestore.store.backends import PRIVATE, Source
from tracestore.store.backends.spellings import canonical
from tracestore.store.format import catalog, constants
from tracestore.store.format.documents import ROOT, copies
from tracestore.store.format.label_copies import LABEL_COPY
from tracestore.store.format.own_files import own_files
from tracestore.store.format.records import OWN_FOLDERS, RECORDS
from tracestore.store.format.schema import SAMPLE_DIMS, GroupSpec

LENGTHS = f"{PRIVATE}/published.json"
STAGED = f"{PRIVATE}/staged"
SET_ASIDE = f"{PRIVATE}/set-aside"

_DERIVED = (ROOT, LABEL_COPY)
_SHARD = re.compile(r"c(\.\d+)*")


def group_files(source: Source, name: str, group: GroupSpec | None, array: str = "") -> list[str]:
    """Without the group's description, they are known by the form of their names alone."""
    keys = {*SAMPLE_DIMS, *(canonical(spec.key) for spec in group.arrays)} if group else set()

    def is_own(parts: list[str]) -> bool:
        match parts:
            case [key, file]:
                return (key in keys or not group) and (
                    file in _DERIVED or bool(_SHARD.fullmatch(file))
                )
            case [file]:
                return file == ROOT or file in keys
        return not parts  # a link in place of the group

    found = source.files(f"{name}/{array}" if array else name)
    return [key for key in found if is_own(canonical(key).split("/")[1:])]


def shard_files(source: Source, name: str, group: GroupSpec) -> list[str]:
    """Without what plain readers are given, which is written anew wherever it is missing."""
    return [key for key in group_files(source, name, group) if not key.endswith(_DERIVED)]


def saved_files(source: Source, name: str, but: GroupSpec | None = None) -> list[str]:
    """All of a saved group, `but` the arrays of a part that stays, which are not even listed."""
    group = catalog.sound_saved(source, name)
    if but and group:
        going = {spec.key for spec in group.arrays} - {spec.key for spec in but.arrays}
        files = [key for each in sorted(going) for key in group_files(source, name, group, each)]
    else:
        files = group_files(source, name, group)
    return [*copies(f"{catalog.SAVED}/{name}"), *files]


def draw_files(source: Source) -> list[str]:
    """All but the saved groups."""
    groups = {}
    with suppress(DamagedRunError):
        groups = manifest.groups if (manifest := catalog.load_manifest(source)) else {}
    files = [*copies(catalog.MANIFEST), LENGTHS]
    for folder in (RECORDS, *OWN_FOLDERS):
        files += own_files(source, folder)
    for name in catalog.DRAW_FOLDERS:
        files += group_files(source, name, groups.get(catalog.kind_of(name)))
    return files


def run_files(source: Source) -> list[str]:
    saved = [key for name in catalog.saved_names(source) for key in saved_files(source, name)]
    return draw_files(source) + saved + constants.stored_files(source)


def passing_files(source: Source, slot: int) -> list[str]:
    """The tails, checkpoints and moments of one writer, whether or not its record needs them."""
    return [key for top in OWN_FOLDERS for key in own_files(source, f"{top}/{slot}")]


def chain_files(source: Source, manifest: catalog.Manifest, slots: Collection[int]) -> list[str]:
    """Those of some writers, with the Zarr metadata that counts them."""
    files = [LENGTHS]
    for slot in slots:
        files += copies(f"{RECORDS}/{slot}")
        files += passing_files(source, slot)
    rows = {str(slot // manifest.writer_chains) for slot in slots}
    for name, _, group in manifest.phases():
        for key in group_files(source, name, group):
            shard = re.search(r"/c\.(\d+)(\.\d+)+$", key)
            if key.endswith(_DERIVED) or (shard and shard[1] in rows):
                files.append(key)
    return files


def next_aside(source: Source) -> str:
    taken = [int(name) for name in source.names(SET_ASIDE) if name.isdecimal()]
    return f"{SET_ASIDE}/{max(taken, default=0) + 1}"
