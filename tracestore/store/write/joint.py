"""One chain that all processes of a distributed job write together.

Each puts the files of its own pieces, and its own state. The first also keeps the record, which it
saves once all have put theirs. Nothing happens by a timer, as collectives must come in one order.
"""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tracestore._utils.aliases import Json, Named, PyTree
from tracestore._utils.states import is_deferred
from tracestore._utils.teams import Team
from tracestore._utils.tensors import is_torch
from tracestore.errors import InvalidInputError
from tracestore.store.backends.sources import SCRATCH
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.checkpoints import Checkpoint
from tracestore.store.write.intake.draws import Given, Leaves
from tracestore.store.write.lanes import Holdings
from tracestore.store.write.ledger import Crew, Ledger
from tracestore.store.write.settings import Settings
from tracestore.store.write.switching import locked
from tracestore.store.write.writer import Writer


class JointLedger(Ledger):
    """The first process writes every document, and tells the others what has changed."""

    def __init__(self, settings: Settings, chains: range, crew: Crew, team: Team) -> None:
        self.team, self.rank, self.processes = team, team.rank, team.size
        super().__init__(settings, chains, crew)

    def lead(self) -> None:
        """In the first process, once it has claimed the chains."""
        self.folder.put(token := f"{SCRATCH}/{self.folder.owner}/{uuid.uuid4().hex}", b"seen")
        try:
            self.team.gather("opening", token)
            self._share()
        finally:
            self.folder.remove([token])

    def follow(self) -> None:
        """In each of the others, which takes a claim of its own."""
        if not self.folder.exists(self.team.gather("opening")[0]):
            raise InvalidInputError(
                f"{self.settings.path} is not the folder that the first process has there. "
                "Processes that write one chain need a shared file system, or a bucket."
            )
        with locked(self.folder):
            self._held.enter_context(self.folder.claim(self.folder.owner))
        self.target = self.folder.within("")  # a copy, whose prefix follows the first's
        self._share()

    def _share(self) -> None:
        known = self.manifest, self.record, self.start, self.target.prefix
        told = self.team.gather("the ledger", None if self.rank else known)[0]
        self.manifest, self.record, self.start, self.target.prefix = told

    def holdings(self, own: Holdings) -> list[Holdings]:
        return self.team.gather("the first draw", own)

    def establish(self, first: Given) -> Manifest:
        if self.rank == 0:
            super().establish(first)
        self._share()
        assert self.manifest is not None
        return self.manifest

    def _begin_record(self, manifest: Manifest) -> None:
        self.team.gather("going back")  # or another might still read what this removes
        if self.rank == 0:
            super()._begin_record(manifest)
        self._share()

    def commit(self, checkpoint: Checkpoint | None = None, **changes: Any) -> None:
        """The checkpoint counts only if every process has brought its state."""
        assert self.record is not None
        record = self._next_record(**changes)
        own = checkpoint and checkpoint.save(self.target, record, self.rank)
        self.target.sync()
        parts = self.team.gather("a commit", own)
        if None in parts:
            record = replace(record, checkpoint_counts=self.record.checkpoint_counts)
        else:
            sums = tuple(part.checkpoint_sum for part in parts[1:])
            constants = tuple(sorted({name for part in parts for name in part.constants}))
            record = replace(parts[0], checkpoint_others=sums, checkpoint_constants=constants)
        if self.rank == 0:
            self._save(record)
        told = self.team.gather("the record", (self.record, self.target.prefix))[0]
        self.record, self.target.prefix = told


class JointWriter(Writer):
    """Every call ends with all processes knowing whether it worked in all."""

    def __init__(self, ledger: JointLedger, chain: int | range, identity: Named | None) -> None:
        super().__init__(ledger, chain, identity)
        self._team = ledger.team
        self._committed = self._added = time.monotonic()
        self._draw = Leaves()  # while it is being added
        self._owes_state = True  # whether the next function for the state is to be called

    def append(
        self, values: PyTree, stats: PyTree = None, warmup: bool = False, *, state: PyTree = None
    ) -> None:
        self._add_jointly(partial(super().append, values, stats, warmup, state=state), state)

    def extend(
        self, values: PyTree, stats: PyTree = None, warmup: bool = False, *, state: PyTree = None
    ) -> None:
        self._add_jointly(partial(super().extend, values, stats, warmup, state=state), None)

    def commit(self, state: PyTree = None) -> None:
        self._jointly("commit", partial(super().commit, state))
        self._committed = time.monotonic()

    def rewind(self, draws: int) -> None:
        self._jointly(f"rewind to {draws}", partial(super().rewind, draws))

    def _jointly(self, name: str, call: Callable[[], object]) -> list[Any]:
        with self._turn:
            self._check_open()
            if self._team.failure:
                raise self._team.failure
            with self._team.sharing_errors():
                with self._operation():
                    result = call()
                return self._team.gather(f"{name} at draw {self.n_draws}", result)

    def _add_jointly(self, add: Callable[[], None], state: PyTree) -> None:
        def add_and_tell() -> tuple[bool, dict[str, bytes]]:
            add()
            return self._is_commit_due(), self._draw.starts()

        try:
            due, starts = zip(*self._jointly("adding", add_and_tell), strict=True)
            self._check_copies_agree(starts)
        finally:
            self._draw = Leaves()
        self._owes_state |= due[0]
        if is_deferred(state) and self._owes_state:  # nothing is copied for this commit
            self.commit(state)
            self._owes_state = False
            del self.state
        elif due[0]:
            self._jointly("commit", self._pipeline.commit_unasked)
            self._committed = time.monotonic()

    def _is_commit_due(self) -> bool:
        """Whether the next draw would come too late, if it takes as long as this one did."""
        now, settings = time.monotonic(), self._ledger.settings
        next_draw, self._added = 2 * now - self._added, now
        return (
            next_draw - self._committed >= settings.commit_every or self.n_draws == settings.draws
        )

    def _add(self, *arguments: Any, **options: Any) -> Leaves:
        self._draw = super()._add(*arguments, **options)
        return self._draw

    def _check_copies_agree(self, starts: Sequence[dict[str, bytes]]) -> None:
        """Running statistics follow each process's own batches, and the first's are stored."""
        sizes = {name: math.prod(leaf.shape) for name, leaf in self._draw.items()}
        odd = [n for n, start in starts[0].items() if any(x.get(n, start) != start for x in starts)]
        weights = [name for name in odd if is_torch(self._draw[name].given, "nn.Parameter")]
        if weights or 2 * sum(sizes[name] for name in odd) > sum(sizes.values()):
            self._team.failure = InvalidInputError(
                f"{self._ledger.folder.path}: {(weights or odd)[0]!r} differs between processes "
                "that write one chain. Copies of a network need the same start and the same noise, "
                "and chains of their own need trace.writer(rank)."
            )
            raise self._team.failure

    def _rescue(self) -> None:
        """The other processes may not have had the signal."""

    def _commit_last(self, has_failed: bool) -> None:
        """After a failure the others may be anywhere, so the last commit stands."""
        if not (has_failed or self._team.failure):
            with self._team.sharing_errors():
                super()._commit_last(has_failed)
                self._team.gather("closing")

    def _end(self, has_failed: bool) -> None:
        is_orderly = not (self._closed or has_failed)
        super()._end(has_failed)
        if is_orderly and not self._team.failure:
            self._team.gather("closed")  # so that any process may now open the run, or replace it


def joint_identity(team: Team, own: Json) -> Json:
    """An entry in which the processes differ, as their data may, becomes a list of them all."""
    everyone = team.gather("opening", own)
    joined = {}
    for name in dict.fromkeys(name for each in everyone for name in each):
        values = [each.get(name) for each in everyone]
        joined[name] = values[0] if values.count(values[0]) == len(values) else values
    return joined
