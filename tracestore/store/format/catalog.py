"""What a run says of itself: its manifest, each writer's record, and its saved groups."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tracestore._utils.aliases import Json
from tracestore.errors import DamagedRunError
from tracestore.store.backends import PRIVATE, Folder, Source
from tracestore.store.backends.spellings import restored
from tracestore.store.format.documents import ROOT, get_document, put_document
from tracestore.store.format.names import is_group_name
from tracestore.store.format.own_files import own_names
from tracestore.store.format.records import CHECKPOINTS, MOMENTS, RECORDS, Record
from tracestore.store.format.schema import WEIGHTED, GroupSpec

MANIFEST = f"{PRIVATE}/run"
SAVED = f"{PRIVATE}/groups"

MAX_CHAINS = 2**20
KINDS = ("posterior", "sample_stats")

type Records = dict[int, Record]  # by slot


def group_name(kind: str, warmup: bool) -> str:
    return f"warmup_{kind}" if warmup else kind


def kind_of(folder: str) -> str:
    return folder.removeprefix("warmup_").removeprefix(WEIGHTED)


def holder_of(name: str) -> str:
    """The saved group that has what is saved under a name. Those added to draws lie apart."""
    return f"{name}-added" if name in KINDS else name


def resample_holder_of(name: str) -> str:
    """The saved group of variables that were added to the resample of a weighted group."""
    return f"resampled_{name}-added"


DRAW_GROUPS = tuple(group_name(kind, warmup) for warmup in (False, True) for kind in KINDS)
DRAW_FOLDERS = (*DRAW_GROUPS, *(WEIGHTED + kind for kind in KINDS))


@dataclass(frozen=True)
class Manifest:
    """Written once, with the run's first draw."""

    chains: int
    writer_chains: int
    groups: dict[str, GroupSpec]  # by kind; the warm-up groups have the same arrays
    created_at: str
    identity: Json  # what a resuming sampler must match
    labels: Json  # dims and digests of coords, which other writers must match
    attrs: Json  # packed
    origin: Json = field(default_factory=dict)  # in an archive, the run's own groups
    begun_by: str = ""  # a token of the trace that made it
    keep: Json = field(default_factory=dict)  # for each variable that is not simply stored
    saves_warmup: bool = True  # or it is only counted
    prefix: str = ""  # of the folders of the kept draws: "weighted_" if they are weighted
    probes: Json = field(default_factory=dict)  # what the model gave at a few points, packed

    @property
    def uid(self) -> str:
        """What the run is known by, wherever it lies."""
        return self.groups["posterior"].uid

    @property
    def slots(self) -> range:
        """The first chain of each writer."""
        return range(0, self.chains, self.writer_chains)

    def slot_of(self, chain: int) -> int:
        return chain - chain % self.writer_chains

    def chains_of(self, slot: int) -> range:
        return range(slot, min(slot + self.writer_chains, self.chains))

    def folder_of(self, kind: str, warmup: bool = False) -> str:
        return f"warmup_{kind}" if warmup else self.prefix + kind

    def twin_of(self, folder: str) -> str:
        """That of the other phase, which holds a second copy of the coordinates."""
        return self.folder_of(kind_of(folder), warmup=not folder.startswith("warmup_"))

    def phases(self) -> list[tuple[str, bool, GroupSpec]]:
        """Each group of draws: its folder, whether it is warm-up, and its arrays."""
        early = {
            kind: group if self.saves_warmup else replace(group, arrays=group.fixed)
            for kind, group in self.groups.items()
        }
        return [
            (self.folder_of(kind, warmup), warmup, group)
            for warmup, groups in ((False, self.groups), (True, early))
            for kind, group in groups.items()
        ]

    @property
    def unstored(self) -> Json:
        """The variables without draws, each with `"moments"` or None."""
        omitted = [name for name, choice in self.keep.items() if choice is None]
        summed = [spec.name for spec in self.groups["posterior"].moments]
        return dict.fromkeys(omitted) | dict.fromkeys(summed, "moments")

    def save(self, folder: Folder) -> None:
        groups = {kind: group.to_json() for kind, group in self.groups.items()}
        put_document(folder, MANIFEST, {**vars(self), "groups": groups})

    @classmethod
    def from_json(cls, body: Json) -> Self:
        groups = body["groups"]
        specs = {kind: GroupSpec.from_json(groups[kind]) for kind in KINDS if kind in groups}
        if not 1 <= body["writer_chains"] <= body["chains"] <= MAX_CHAINS:
            raise ValueError("the number of chains is past its limit")
        return cls(**{**body, "groups": {"posterior": specs["posterior"], **specs}})


def load_manifest(source: Source) -> Manifest | None:
    """None until the run has its first draw."""
    manifest = get_document(source, MANIFEST, Manifest.from_json)
    if manifest is None and _has_draws(source):
        # The manifest comes first, so only a writer that began just now explains this.
        manifest = get_document(source, MANIFEST, Manifest.from_json)
        if manifest is None:
            raise DamagedRunError(
                f"{source.path} has draws, but {MANIFEST}.json and its copy are missing. Restore "
                "one from a backup; xarray.open_datatree can still read the draws, unchecked."
            )
    return manifest


def _has_draws(source: Source) -> bool:
    files = (key for name in DRAW_FOLDERS for key, _ in source.sizes(name))
    return bool(own_names(source, RECORDS)) or any(
        re.search(rf"/c(\.\d+){{2,}}$|^\w+/{ROOT}$", key) for key in files
    )


def run_id(source: Source) -> str:
    """The identity of whatever run is there now, also if it has no draws or is damaged."""
    try:
        return manifest.uid if (manifest := load_manifest(source)) else ""
    except DamagedRunError:
        return "damaged"


def read_record(source: Source, uid: str, slot: int) -> Record | None:
    def parse(body: Json) -> Record:
        if (body["slot"], body["uid"]) != (slot, uid):
            raise ValueError("the record of another chain")
        return Record.from_json(body)

    return get_document(source, f"{RECORDS}/{slot}", parse)


def load_record(source: Source, manifest: Manifest, slot: int) -> Record | None:
    """None if the chain never started."""
    record = read_record(source, manifest.uid, slot)
    if record is None and _has_files(source, manifest, slot):
        # A record precedes its shards, so only a writer that began just now explains this.
        record = read_record(source, manifest.uid, slot)
        if record is None:
            raise DamagedRunError(
                f"{source.path}: chain {slot} has draws, but its commit record is missing. "
                "ts.repair rebuilds it, and ts.open(path, chains=...) reads the other chains."
            )
    return record


def _has_files(source: Source, manifest: Manifest, slot: int) -> bool:
    for name, _, group in manifest.phases():
        spec = next((spec for spec in group.draws if spec.draw_bytes), None)
        if spec is not None:
            first = (slot // manifest.writer_chains, *(0 for _ in spec.shape[1:]))
            if source.exists(f"{name}/{spec.shard_key(first)}"):
                return True
    return any(own_names(source, f"{top}/{slot}") for top in (CHECKPOINTS, MOMENTS))


def load_records(
    source: Source,
    manifest: Manifest,
    slots: Iterable[int] | None = None,
    *,
    damaged: set[int] | None = None,
) -> Records:
    """Those that cannot be read raise, or are added to `damaged` if that is given."""

    def load(slot: int) -> Record | None:
        try:
            return load_record(source, manifest, slot)
        except DamagedRunError:
            if damaged is None:
                raise
            damaged.add(slot)
            return None

    found = source.each(load, manifest.slots if slots is None else slots)
    return {record.slot: record for record in found if record}


def counts_by_chain(manifest: Manifest, records: Records) -> np.ndarray:
    """Kept and warm-up draws of every chain, with shape (chains, 2)."""
    counts = np.zeros((manifest.chains, 2), np.int64)
    for slot, record in records.items():
        counts[slot : slot + manifest.writer_chains] = record.counts
    return counts


def added_attrs(records: Records) -> Json:
    """What writers added to the manifest's attributes, packed. The later ones count."""
    ordered = sorted(records.values(), key=lambda record: record.time)
    return {key: value for record in ordered for key, value in record.attrs.items()}


def saved_names(source: Source) -> list[str]:
    """A description with neither a twin nor a folder is a sync tool's copy of another."""
    counts = Counter(restored(file.partition(".")[0]) for file in own_names(source, SAVED))
    names = sorted(filter(is_group_name, counts))
    return [name for name in names if counts[name] > 1 or source.names(name)]


def load_saved(source: Source, name: str) -> GroupSpec | None:
    # A save asks for it several times.
    return get_document(source, f"{SAVED}/{name}", GroupSpec.from_json, is_shared=True)


def sound_saved(source: Source, name: str) -> GroupSpec | None:
    """None also if its description is damaged."""
    try:
        return load_saved(source, name)
    except DamagedRunError:
        return None


def is_replaced(source: Source, name: str, uid: str) -> bool:
    """Whether a group, or an array that joined it later, is no longer the one with this `uid`."""
    try:
        manifest = load_manifest(source) if name in DRAW_FOLDERS else None
        group = manifest.groups.get(kind_of(name)) if manifest else load_saved(source, name)
    except DamagedRunError:
        return False
    return group is None or uid not in {group.uid, *(spec.uid for spec in group.arrays)}


def saved_groups(source: Source) -> dict[str, GroupSpec]:
    return {name: group for name in saved_names(source) if (group := load_saved(source, name))}


def put_saved(folder: Folder, name: str, group: GroupSpec) -> None:
    put_document(folder, f"{SAVED}/{name}", group.to_json())
