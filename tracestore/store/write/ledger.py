"""One writer's hold on its chains: where its files go, and the record that commits them."""

import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from tracestore._utils.aliases import PyTree
from tracestore.errors import (
    ChainBusyError,
    DamagedRunError,
    InvalidInputError,
    ReadError,
    _refused_write,
    _warn,
)
from tracestore.store.backends import RUN, displaced, folder_at
from tracestore.store.backends.spellings import without
from tracestore.store.format import catalog, constants, inventory
from tracestore.store.format.arrays import StoredArray, draw_arrays
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.checkpoints import Checkpoint, read_checkpoint, unpack_checkpoint
from tracestore.store.format.publish import publish
from tracestore.store.format.records import Counts, Record, Stint
from tracestore.store.write import agreement
from tracestore.store.write.creation import Plan, plan_run
from tracestore.store.write.groups import stage_group
from tracestore.store.write.intake.dimensions import Axes
from tracestore.store.write.intake.draws import Given
from tracestore.store.write.lanes import Holdings
from tracestore.store.write.overwriting import Ownership, Replacement
from tracestore.store.write.rewinding import draws_text, drop_uncommitted, go_back, make_readable
from tracestore.store.write.settings import Settings
from tracestore.store.write.switching import ensure_idle, locked, staged, switch
from tracestore.store.write.tails import fold_tails, passing_files

# Writers assumed to share a process, when nothing says how many will.
_ASSUMED_WRITERS = 4


@dataclass
class Crew:
    """What the writers of one recording share, in one process."""

    ownership: Ownership
    groups: dict[str, xr.Dataset] = field(default_factory=dict)  # for a run that replaces another
    slots: set[int] = field(default_factory=set)  # of those that are open
    axes: dict[str, Axes] = field(default_factory=dict)  # by kind
    has_warned: bool = False


class Ledger:
    """Draws that replace others are written beside them, and switched in by their first commit.

    Attributes:
        target: Where the writer's files go: the run, or a stage while it `is_beside`.
        record: The last commit, once the run has a manifest and the chains have begun.
        start: The draws that the writer goes on from.
        committing: Held by a commit, which moves a stage and removes the older checkpoint.
        rank, processes: Which this is, of the processes that write the chains together.
    """

    rank, processes = 0, 1

    def __init__(self, settings: Settings, chains: range, crew: Crew) -> None:
        owner = f"chain-{chains.start}.{self.rank}" if self.rank else f"chain-{chains.start}"
        self.folder = self.target = folder_at(settings.path, owner)
        self.settings, self.chains, self.crew = settings, chains, crew
        self.manifest: Manifest | None = None
        self.record: Record | None = None
        self.start, self.committing = Counts(), threading.Lock()
        self.is_beside = self._sets_aside = False
        self._displaces = False  # draws of its own chains
        self._checkpoint: bytes | None = None
        self._published: tuple[Counts, Mapping[str, object]] | None = None
        self._tried: set[int] = set()  # tags of its own, which a failed `begin` may have stored
        self._held = ExitStack()

    def claim(self, manifest: Manifest | None, replacement: Replacement | None) -> None:
        """Take the chains until `release`. Call it under the run's lock."""
        self.manifest, self._replacement, folder = manifest, replacement, self.folder
        with ExitStack() as held:
            held.enter_context(folder.claim(folder.owner))
            self.record = self._standing_record(manifest) if manifest else None
            if replacement or self._displaces:
                self.target, self.is_beside = held.enter_context(staged(folder)), True
            if replacement:
                self._sets_aside = replacement.sets_aside
                ensure_idle(folder, self._may_live)
                folder.put(self._marker(folder.owner), b"")
            self.crew.slots.add(self.chains.start)
            held.callback(self.crew.slots.discard, self.chains.start)
            self._held = held.pop_all()

    def _standing_record(self, manifest: Manifest) -> Record | None:
        """The record that the writer goes on with. This also finds where it does."""
        settings = self.settings
        try:
            record = catalog.load_record(self.folder, manifest, self.chains.start)
        except DamagedRunError:
            if not settings.overwrite:
                raise
            self._displaces = True
            return None
        agreement.check_may_write(settings, record)
        agreement.check_agrees(settings, manifest)
        if record is None or record.is_empty:
            return record
        if settings.resume and record.checkpoint is not None:
            self.start = record.checkpoint_counts
        elif settings.resume and not settings.exact:
            self.start = record.counts
            if record.lost_checkpoint or (manifest.identity and not settings.identity):
                _warn(
                    f"{settings.path}: chain {record.slot} goes on after {record.counts.draws:,} "
                    "draws without its sampler's state, which a repair, a partial archive or an "
                    "import has left out. Random numbers that start again would repeat draws."
                )
        else:
            self._displaces, self._sets_aside = True, bool(settings.resume)
            if settings.resume:
                _warn(
                    f"{settings.path}: chain {record.slot} has draws but no checkpoint, so it is "
                    f"sampled again from its start. Its {draws_text(record.counts)} will be set "
                    f"aside in {inventory.SET_ASIDE}."
                )
        return None if self._displaces else record

    def _marker(self, claim: str) -> str:
        """The file by which the writers of one new run know each other."""
        assert self._replacement is not None
        return f"{inventory.STAGED}/{claim}/for-{self._replacement.uid}"

    def _may_live(self, claim: str) -> bool:
        claim = claim.partition(".")[0]  # that of the first process of a chain
        is_harmless = claim == self.folder.owner or claim.startswith("group-")
        return is_harmless or self.folder.exists(self._marker(claim))

    @property
    def _public_record(self) -> Record | None:
        """The record, if it lies in the run and this is the process that keeps it."""
        return None if self.is_beside or self.rank else self.record

    @property
    def stores_warmup(self) -> bool:
        return self.settings.stores_warmup and bool(self.manifest and self.manifest.saves_warmup)

    @property
    def would_destroy(self) -> bool:
        """Whether the next commit replaces draws, which a run that has failed must not."""
        if not self.is_beside:
            return False
        old = self._replacement and self._replacement.old
        return self._displaces or (bool(old) and catalog.run_id(self.folder) == old)

    def establish(self, first: Given) -> Manifest:
        """The run's manifest: another writer's if there is one by now, or one for `first`."""
        new = self._replacement
        with locked(self.folder):
            if new and new.plan:
                manifest = new.plan.manifest
            elif new and catalog.run_id(self.folder) != new.uid:
                new.plan = self._plan(first, new.uid)
                manifest = new.plan.manifest
            elif found := catalog.load_manifest(self.folder):
                manifest = found
            else:
                plan = self._plan(first, None)
                # Left by a writer that died at this very step.
                self.folder.remove(inventory.draw_files(self.folder))
                plan.write(self.folder)
                manifest = plan.manifest
        agreement.check_chains(self.settings, manifest, self.chains)
        agreement.check_agrees(self.settings, manifest)
        self.manifest = manifest
        return manifest

    def _plan(self, first: Given, uid: str | None) -> Plan:
        width = len(self.chains)
        total = int(self.settings.chains or width)
        assumed = max(len(self.crew.slots), min(-(-total // width), _ASSUMED_WRITERS))
        plan = plan_run(
            self.settings,
            first,
            chains=total,
            writer_chains=width,
            writers=self.settings.concurrent or assumed,
            uid=uid,
            begun_by=self.crew.ownership.token,
        )
        agreement.check_chains(self.settings, plan.manifest, self.chains)
        return plan

    def holdings(self, own: Holdings) -> list[Holdings]:
        """Those of each process."""
        return [own]

    def fetch_checkpoint(self) -> None:
        """Read it now, so that a writer which cannot resume is refused as it opens."""
        self._checkpoint = self._read_checkpoint()

    def _read_checkpoint(self) -> bytes | None:
        record = self.record
        if record is None or record.checkpoint is None:
            return None
        if len(record.processes) != self.processes:
            raise InvalidInputError(
                f"{self.folder.path}: chain {record.slot} has the states of "
                f"{len(record.processes)} process(es), and {self.processes} opened it. Resume "
                "with as many, which all call trace.writer at about the same time."
            )
        return read_checkpoint(self.folder, record, self.rank)

    def load_state(self, like: PyTree = None) -> PyTree:
        """That of the newest checkpoint, or None."""
        with self.committing:
            stored = self._checkpoint or self._read_checkpoint()
        return stored and unpack_checkpoint(self.folder, stored, like)

    def put_constant(self, name: str, values: np.ndarray) -> None:
        with self.committing:
            file = constants.ConstantFile.named(self.target, name)
            if not file.source.exists(file.key()):
                file.write(values)

    def begin(self) -> list[StoredArray]:
        """Go back to `start`, and return the arrays that the writer adds to."""
        assert self.manifest is not None
        self._begin_record(self.manifest)
        assert self.record is not None
        self._checkpoint = None  # it may be large, and is soon out of date
        return draw_arrays(self.target, self.manifest, {self.record.slot: self.record})

    def _begin_record(self, manifest: Manifest) -> None:
        old, folder = self.record, self.folder
        if old is None:
            record = Record(self.chains.start, manifest.uid, (Stint.after(Counts()),))
        else:
            self.check()
            record = go_back(folder, manifest, old, self.start)
        is_counted = self.stores_warmup or not manifest.saves_warmup
        warmup = int(self.settings.warmup) if is_counted else 0
        record = replace(record, closed=False, failed=False, lost_checkpoint=False)
        record = replace(record, expected=Counts(int(self.settings.draws or 0), warmup))
        self._tried.add(record.tag)
        if not self.is_beside:
            record.save(folder)
        self.record = record
        if old and (self.start != old.counts or not old.closed):
            drop_uncommitted(folder, manifest, record)
        if old:
            self._drop_superseded()

    def _drop_superseded(self) -> None:
        """Remove what a record without tails does not need, and a killed commit may have left."""
        assert self.manifest is not None and self.record is not None
        found = inventory.passing_files(self.folder, self.record.slot)
        self.folder.remove(without(found, passing_files(self.folder, self.manifest, self.record)))
        self.folder.sync()

    def check(self) -> None:
        """Raise unless the record at the run's path is still this writer's."""
        if (record := self._public_record) is None:
            return
        try:
            found = catalog.read_record(self.folder, record.uid, record.slot)
        except DamagedRunError:
            found = None
        except ReadError as error:
            raise _refused_write(self.folder.path, "a commit", error) from None
        if not (found and found.tag in (record.tag, *self._tried)):
            self.folder.sync()  # a lease that was taken over says so itself
            raise displaced(self.folder.path)

    def commit(self, checkpoint: Checkpoint | None = None, **changes: Any) -> None:
        """Commit what has been put so far, with a checkpoint and these `changes` to the record."""
        record = self._next_record(**changes)
        self._save(checkpoint.save(self.target, record) if checkpoint else record)

    def _next_record(self, **changes: Any) -> Record:
        assert self.record is not None
        return replace(self.record, serial=self.record.serial + 1, time=time.time(), **changes)

    def _save(self, record: Record) -> None:
        folder, manifest, old = self.folder, self.manifest, self.record
        assert manifest is not None and old is not None
        record.save(self.target)
        if self.is_beside and not record.is_empty:
            self._switch(manifest)
        self.record = record
        needed = passing_files(folder, manifest, record)
        folder.remove(passing_files(folder, manifest, old) - needed)

    def _switch(self, manifest: Manifest) -> None:
        """Put the staged chains in the place of their old draws, or of the whole old run."""
        folder, stage, new = self.folder, self.target, self._replacement
        with locked(folder):
            standing = catalog.run_id(folder)
            if standing == manifest.uid:
                agreement.check_same_arrays(folder, manifest)
                own = [self.chains.start]
                removed = [] if new else inventory.chain_files(folder, manifest, own)
                aside = switch(folder, stage, removed, set_aside=self._sets_aside and not new)
                if aside:
                    make_readable(folder, manifest, folder.within(aside), manifest)
            elif new and new.plan and standing == new.old:
                ensure_idle(folder, self._may_live)
                new.plan.write(stage)
                for name, dataset in (self.crew.ownership.groups | self.crew.groups).items():
                    stage_group(stage, name, dataset, self.settings.memory)
                switch(folder, stage, inventory.run_files(folder), set_aside=self._sets_aside)
                self.crew.ownership.groups.clear()
            else:
                raise displaced(folder.path)
        stage.prefix = folder.prefix  # the buffers go on writing, now in place
        self.target, self.is_beside = folder, False

    def publish(self, *, wait: bool, is_closing: bool = False) -> None:
        """Update Zarr's metadata. Without `wait`, a busy lock leaves it to a later commit."""
        if (record := self._public_record) is None:
            return
        if is_closing or self._published != (record.in_shards, record.attrs):
            every_node = is_closing and not self.crew.slots
            with suppress(ChainBusyError), locked(self.folder, wait=wait):
                publish(self.folder, self.manifest, self.record, every_node=every_node)
                self._published = record.in_shards, record.attrs
                if every_node:
                    self._drop_unused_constants()

    def _drop_unused_constants(self) -> None:
        """Those of a replaced checkpoint or of a killed job. The last writer to close does this."""
        folder, manifest = self.folder, self.manifest
        if manifest is None or not constants.stored_files(folder):
            return
        others = {claim.partition(".")[0] for claim in folder.live_claims()} - {folder.owner, RUN}
        if not others:
            with suppress(DamagedRunError):
                records = catalog.load_records(folder, manifest)
                folder.remove(constants.unused_files(folder, manifest, records))

    def close_unused(self, has_failed: bool) -> None:
        """Finish what a crash left of chains that turn out to need no more draws."""
        if self.manifest is None or (record := self._public_record) is None:
            return
        self.check()
        is_complete = not has_failed and 0 < record.expected.draws <= self.start.draws
        if record.tails or (is_complete and (record.failed or not record.closed)):
            ending: dict[str, Any] = {"closed": True, "failed": False} if is_complete else {}
            fold_tails(self.folder, self.manifest, record)
            self._save(self._next_record(tails=(), **ending))
        self._drop_superseded()

    def release(self) -> None:
        self._held.close()

    def disown(self) -> None:
        """Leave the claim and the stage to the parent process. A forked child calls this."""
        self._held.pop_all()
        self.committing = threading.Lock()
