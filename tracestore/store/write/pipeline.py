"""The path from checked draws to committed ones, for one writer."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

import numpy as np

from tracestore._utils.aliases import Named, PyTree
from tracestore._utils.pieces import copy_into
from tracestore._utils.threads import start_thread
from tracestore._utils.workers import finish
from tracestore.errors import InvalidInputError
from tracestore.store.format.arrays import StoredArray
from tracestore.store.format.checkpoints import Checkpoint
from tracestore.store.format.records import Counts, Tail
from tracestore.store.format.values import pack
from tracestore.store.write.base import Base
from tracestore.store.write.buffers import Buffer, Shards, Track
from tracestore.store.write.intake.rows import NO_MOULDS
from tracestore.store.write.lanes import Lane
from tracestore.store.write.ledger import Ledger
from tracestore.store.write.tallies import Tallies, stored_sums, write_edition


class Pipeline:
    """Buffers, background writes and commits.

    The sampler may fill row `count` of each track through the `moulds`, and add one to `count`,
    without the lock, as long as `count < unlocked_until`. A commit reads only the rows before.

    Attributes:
        warmup: Whether the buffers and `count` are of the warm-up, or None before any draw.
        awaits_state: Whether draws are being added whose state is about to follow.
    """

    def __init__(self, ledger: Ledger, base: Base) -> None:
        self._ledger, self._base = ledger, base
        self.is_started = self.awaits_state = False
        self.failure: BaseException | None = None
        self.warmup: bool | None = None
        self.count, self._other_count = ledger.start
        self._loaded, self.unlocked_until = self.count, 0
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._timer: threading.Thread | None = None
        self.release()

    def release(self) -> None:
        """Hold no buffers. Their writes refer to this object, so they would await a collection."""
        self.lanes: Sequence[Lane] | None = None
        self.tracks: list[Track] = []  # one for each lane
        self.moulds = NO_MOULDS
        self._shards: list[Shards] = []
        self._tallies: list[Tallies] = []
        self._mark: tuple[Counts, PyTree] | None = None  # a state that no commit has saved yet

    def start(self) -> None:
        """It is put off, so that a resumed writer which adds nothing takes nothing back."""
        if not self.is_started:
            self._sums = stored_sums(self._ledger, self._ledger.start.draws)
            self._arrays = self._ledger.begin()
            self._timer = start_thread(self._keep_time, "commits")
            self.is_started = True

    def lay_out(self, lanes: Sequence[Lane]) -> None:
        """Make the buffers, before the first `add`."""
        self.start()
        ledger = self._ledger
        tracks = [Track(lane, len(ledger.chains)) for lane in lanes]
        arrays: dict[int, list[StoredArray]] = defaultdict(list)  # each by its rows
        drawn: dict[int, list[Track]] = defaultdict(list)
        summed: dict[int, list[Track]] = defaultdict(list)
        for array in self._arrays:
            arrays[array.spec.shards[1]].append(array)
        for track in tracks:
            alike = summed if track.lane.spec.role == "moments" else drawn
            alike[track.rows].append(track)
        with ledger.committing:
            self._shards = [Shards(ledger, drawn[rows], arrays[rows]) for rows in arrays]
            self._tallies = [Tallies(x, self._sums, ledger.start.draws) for x in summed.values()]
            self.lanes, self.tracks, self._sums = lanes, tracks, {}

    @property
    def _buffers(self) -> list[Buffer]:
        return [*self._shards, *self._tallies]

    @property
    def counts(self) -> Counts:
        if self.warmup:
            return Counts(self._other_count, self.count)
        return Counts(self.count, self._other_count)

    @property
    def steps(self) -> int:
        """Draws and warm-up together."""
        return self.count + self._other_count

    def last_draw(self) -> list[np.ndarray]:
        """The newest row of each lane but the stats', or nothing if this writer has stored none."""
        if self.count == self._loaded:
            return []
        return [track.last(self.count) for track in self.tracks if track.lane.kind == "posterior"]

    def add(self, blocks: Sequence[PyTree], length: int, warmup: bool) -> None:
        """Copy in one (chain, draw, ...) block for each lane."""
        done = 0
        try:
            while done < length:
                with self._lock:
                    if warmup is not self.warmup:
                        self._switch(warmup)
                    done += self._fill(blocks, done, min(length - done, self._room()))
                    self.unlocked_until = 0 if self.failure else self.count + self._room() - 1
        except BaseException as error:
            self.fail(error)
            raise

    def skip(self, length: int) -> None:
        """Count warm-up draws that the run does not store."""
        self.start()
        with self._lock:
            self._other_count += length

    def _room(self) -> int:
        return min((each.rows - self.count % each.rows for each in self._buffers), default=2**62)

    def _fill(self, blocks: Sequence[PyTree], start: int, length: int) -> int:
        for track, block in zip(self.tracks, blocks, strict=True):
            row = self.count % track.rows
            part = block if length == block.shape[1] else block[:, start : start + length]
            copy_into(track.filling[row : row + length].swapaxes(0, 1), part)
        self.count += length
        self._retire([each for each in self._buffers if self.count % each.rows == 0])
        return length

    def _retire(self, buffers: list[Buffer]) -> None:
        if buffers:
            self._ledger.check()
        if buffers and self._mark:
            marked, _ = self._mark
            for tallies in self._tallies:
                tallies.at(marked.draws)
        for buffer in buffers:
            for write in buffer.retire(bool(self.warmup), self.count):
                write.add_done_callback(self._note_failure)

    def _switch(self, warmup: bool) -> None:
        counts = self.counts
        if self.warmup is not None:
            self._retire([each for each in self._buffers if self.count % each.rows])
        for shards in self._shards:
            shards.load(warmup, counts[warmup])
        self.warmup, self.count, self._other_count = warmup, counts[warmup], counts[not warmup]
        self._loaded = self.count

    def mark(self, state: PyTree) -> None:
        """Leave the state that follows the draws so far for the next commit."""
        self.start()
        with self._lock:
            self._mark = self.counts, state

    def commit(self, *, on_time: bool = False, attrs: Named | None = None, **ending: bool) -> None:
        """`ending` is how the record is closed, and then the shards get all the draws."""
        with self._ledger.committing:
            if self.failure is not None:
                raise self.failure
            try:
                self._commit(on_time, attrs or {}, ending)
            except BaseException as error:
                self.fail(error)
                raise

    def _commit(self, on_time: bool, attrs: Named, ending: dict[str, bool]) -> None:
        ledger = self._ledger
        assert ledger.record is not None
        ledger.check()
        with ExitStack() as paused:
            paused.enter_context(self._lock)
            mark, self._mark = self._mark, None  # before the counts, which it must not be ahead of
            counts = self.counts
            marked, state = mark or (Counts(), None)
            if on_time and (mark or ledger.settings.exact or self.awaits_state):
                # Draws past the checkpoint would be taken back from readers on resume.
                counts = Counts(*map(max, ledger.record.counts, marked))
            tails = self._write_partly(counts, is_last=bool(ending))
            writes = [write for buffer in self._buffers for write in buffer.writes]
            due = {marked.draws, counts.draws} - {0}
            due -= {each.draws for each in ledger.record.moments}
            sums = {draws: [each.at(draws) for each in self._tallies] for draws in sorted(due)}
            if not ledger.is_beside:  # or no write may start until the staged files have moved
                paused.close()
            checkpoint = refusal = None
            try:
                if mark:
                    checkpoint = state if isinstance(state, Checkpoint) else Checkpoint(state)
            except InvalidInputError as error:  # which must not cost the draws
                refusal = error
            finish(writes)
            marked = marked if checkpoint else ledger.record.checkpoint_counts
            needed = marked.draws, counts.draws
            editions = [each for each in ledger.record.moments if each.draws in needed]
            for draws, parts in sums.items():
                if self._tallies and draws in needed:
                    editions.append(write_edition(ledger, draws, parts))
            if counts != ledger.record.counts or checkpoint or attrs or ending:
                ledger.commit(
                    checkpoint,
                    checkpoint_counts=marked,
                    counts=counts,
                    tails=tails,
                    moments=tuple(editions),
                    attrs=ledger.record.attrs | pack({**self._base.attrs, **attrs}),
                    **ending,
                )
            if refusal is not None:
                raise refusal

    def _write_partly(self, counts: Counts, is_last: bool) -> tuple[Tail, ...]:
        if self.warmup is None:
            return ()
        for shards in self._shards:
            shards.write_partly(self.warmup, counts[self.warmup], is_last)
        return tuple(Tail(self.warmup, x.rows, x.edges) for x in self._shards if x.edges[1:])

    def commit_unasked(self, *, on_time: bool = True) -> None:
        """For a clock or a signal. Zarr's metadata follows only if the run's lock is free."""
        if self.is_started:
            self.commit(on_time=on_time)
            self._ledger.publish(wait=False)

    def _keep_time(self) -> None:
        ledger = self._ledger
        pause = interval = ledger.settings.commit_every if ledger.processes == 1 else math.inf
        while not self._stop.wait(min(pause, threading.TIMEOUT_MAX)):
            started = time.monotonic()
            try:
                self.commit_unasked()
            except BaseException as error:
                self.fail(error)  # for the sampler's thread
                return
            pause = max(interval - (time.monotonic() - started), interval / 2)

    def _note_failure(self, write: Future[Any]) -> None:
        if error := write.exception():
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.unlocked_until = 0

    def stop(self) -> None:
        """Wait until nothing runs in the background."""
        self.unlocked_until = 0
        self._stop.set()
        if self._timer:
            self._timer.join()
        wait([write for buffer in self._buffers for write in buffer.writes])
