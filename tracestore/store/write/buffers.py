"""Draws on their way to disk: rows that fill while others are written."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any

import numpy as np

from tracestore._utils.pieces import pinned_array, slices_within
from tracestore._utils.workers import finish
from tracestore.store.format.arrays import Position, StoredArray
from tracestore.store.format.catalog import kind_of
from tracestore.store.write.lanes import Lane
from tracestore.store.write.ledger import Ledger
from tracestore.store.write.tails import SMALL_FILE, next_edges

type Writes = list[Future[Any]]


class Track:
    """A lane's two arrays of shape (row, chain, ...). The second is made when the first is full."""

    def __init__(self, lane: Lane, chains: int) -> None:
        self.lane, self.rows = lane, lane.spec.shards[1]
        self._allocate = pinned_array if lane.is_on_gpu else np.empty
        self.filling = self._allocate((self.rows, chains, *map(len, lane.stored)), lane.spec.dtype)
        self._spare = self.filling

    def swap(self) -> None:
        if self._spare is self.filling:
            self._spare = self._allocate(self.filling.shape, self.lane.spec.dtype)
        self.filling, self._spare = self._spare, self.filling

    def last(self, count: int) -> np.ndarray:
        """The newest row of a chain that has `count` draws."""
        held = self.filling if count % self.rows else self._spare
        return held[(count - 1) % self.rows]


class Buffer(ABC):
    """Tracks that have so many rows, and are therefore full at the same time."""

    def __init__(self, rows: int, tracks: list[Track]) -> None:
        self.rows, self._tracks = rows, tracks
        self._spare_writes: Writes = []
        self._partial_writes: Writes = []  # of the rows that are still filling

    @property
    def writes(self) -> Writes:
        return self._spare_writes + self._partial_writes

    def retire(self, warmup: bool, count: int) -> Writes:
        """Write the rows and switch to the spare ones, waiting until those are free."""
        finish(self._partial_writes)  # an older version of the same file must land first
        writes = self._write(warmup, count)
        earlier, self._spare_writes, self._partial_writes = self._spare_writes, writes, []
        finish(earlier)
        for track in self._tracks:
            track.swap()
        return writes

    @abstractmethod
    def _write(self, warmup: bool, count: int) -> Writes: ...


class Shards(Buffer):
    """Variables whose draws are stored. `arrays` has also those that other processes write.

    Attributes:
        edges: Of what commits have written of the unfinished shards, as in a `Tail`.
    """

    def __init__(self, ledger: Ledger, tracks: list[Track], arrays: list[StoredArray]) -> None:
        super().__init__(arrays[0].spec.shards[1], tracks)
        self._chains, self._folder = ledger.chains, ledger.target
        self._arrays = {(x.is_warmup, kind_of(x.group), x.spec.name): x for x in arrays}
        widest = len(self._chains) * max(array.spec.draw_bytes for array in arrays)
        self._small = SMALL_FILE // max(1, widest)
        self.edges: tuple[int, ...] = ()
        self._written = 0  # draws of this phase

    def _array(self, lane: Lane, warmup: bool) -> StoredArray:
        return self._arrays[warmup, lane.kind, lane.spec.name]

    def load(self, warmup: bool, count: int) -> None:
        """Take up the unfinished last shards of a chain that has `count` draws."""
        self._written, held = count, count % self.rows
        if held:
            finish(self.writes)
            for track in self._tracks:
                index = self._chains, range(count - held, count), *track.lane.stored
                track.filling[:held] = self._array(track.lane, warmup).read(index).swapaxes(0, 1)

    def write_partly(self, warmup: bool, count: int, is_last: bool) -> None:
        """Start to write the first `count` draws. The last commit leaves none of them in tails."""
        if count > self._written or (is_last and self.edges[1:]):
            edges = next_edges(self.edges, count, self.rows, self.rows if is_last else self._small)
            finish(self._partial_writes)
            self._partial_writes = self._write(warmup, count, edges)

    def _write(self, warmup: bool, count: int, edges: tuple[int, ...] = ()) -> Writes:
        """The last files of a tail, if the `edges` have one, or else the shards so far."""
        self._written, self.edges = count, edges
        span = range(*edges[-2:]) if edges[1:] else None
        held = slice(span.start % self.rows if span else 0, (count - 1) % self.rows + 1)

        def write(shard: tuple[Lane, Position, np.ndarray]) -> None:
            lane, column, rows = shard
            array = self._array(lane, warmup)
            position = self._chains.start // array.spec.shards[0], (count - 1) // self.rows, *column
            region = array.indices(position, array.spec.shape)[2:]
            block = rows[held, :, *slices_within(region, lane.stored)].swapaxes(0, 1)
            (array.tail(span) if span else array).write_shard(position, block)

        shards = [(x.lane, column, x.filling) for x in self._tracks for column in x.lane.columns()]
        return self._folder.start_puts(write, shards)
