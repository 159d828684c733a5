"""Variables that are kept as moments: their buffers are summed instead of written."""

import itertools
import math
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self

import numpy as np

from tracestore._utils.spreads import Spread
from tracestore._utils.workers import disk, finish
from tracestore.errors import InvalidInputError
from tracestore.store.format.arrays import Position, StoredArray
from tracestore.store.format.moment_files import TOTALS, batch_sizes, moment_arrays
from tracestore.store.format.records import Edition
from tracestore.store.write.buffers import Buffer, Track, Writes
from tracestore.store.write.ledger import Ledger

_STRIP = 2**16  # values that are summed while they are in a cache


class Tally(NamedTuple):
    """One variable so far, flat over chains and parameters. No array is ever changed."""

    spread: Spread
    low: np.ndarray
    high: np.ndarray
    batches: tuple[Spread, ...]  # without their squares

    @classmethod
    def of(cls, rows: np.ndarray, sizes: list[int]) -> Self:
        mean, squares, low, high = rows[:TOTALS]
        batches = tuple(map(Spread, sizes, rows[TOTALS:]))
        return cls(Spread(sum(sizes), mean, squares), low, high, batches)

    @property
    def rows(self) -> list[np.ndarray]:
        totals = [self.spread.mean, self.spread.squares, self.low, self.high]
        return totals + [batch.mean for batch in self.batches]

    @np.errstate(all="ignore")
    def extended(self, draws: np.ndarray, chains: int) -> "Tally":
        """With more rows of draws. `chains` are those of the whole run."""
        spread, low, high = self.spread, self.low, self.high
        first = spread.terms
        size = batch_sizes(first + len(draws), chains)[0]
        edges = [0, *range(size - first % size, len(draws), size), len(draws)]
        pieces = list(self.batches)
        for start, stop in itertools.pairwise(edges):
            piece, lowest, highest = _summed(draws[start:stop])
            spread = spread.joined(piece)
            low, high = np.minimum(low, lowest), np.maximum(high, highest)
            pieces = _batched([*pieces, Spread(piece.terms, piece.mean)], size)
        return Tally(spread, low, high, tuple(pieces))


def _batched(pieces: list[Spread], size: int) -> list[Spread]:
    """Neighbours' means joined into batches of `size` draws. The last may be short."""
    batches: list[Spread] = []
    for piece in pieces:
        if batches and batches[-1].terms < size:
            last = batches.pop()
            terms = last.terms + piece.terms
            piece = Spread(terms, last.mean + (piece.mean - last.mean) * (piece.terms / terms))
        batches.append(piece)
    return batches


_EMPTY = Tally(Spread(), np.array(np.inf), np.array(-np.inf), ())


def _summed(draws: np.ndarray) -> tuple[Spread, np.ndarray, np.ndarray]:
    """The spread, minimum and maximum of draws. Sums about the first draw keep them stable."""
    count, width = draws.shape
    total, squares, low, high = (np.empty(width) for _ in range(4))
    step = max(512, _STRIP // count)
    for part in (slice(start, start + step) for start in range(0, width, step)):
        strip = draws[:, part]
        low[part], high[part] = strip.min(0), strip.max(0)
        centred = strip.astype(float)
        centred -= centred[0].copy()
        total[part], squares[part] = centred.sum(0), np.einsum("ij,ij->j", centred, centred)
    shift = total / count
    return Spread(count, draws[0] + shift, squares - total * shift), low, high


type Sums = dict[str, Tally]  # by variable


def stored_sums(ledger: Ledger, draws: int) -> Sums:
    """The sums that are stored for the draw that the writer goes on from."""
    manifest, record = ledger.manifest, ledger.record
    assert manifest is not None
    names = [spec.name for spec in manifest.groups["posterior"].moments]
    if not (record and draws and names):
        return dict.fromkeys(names, _EMPTY)
    edition = next((each for each in record.moments if each.draws == draws), None)
    if edition is None:
        raise InvalidInputError(
            f"Chain {record.slot} cannot go on from draw {draws:,}: it has no moments of "
            f"{names[0]!r} up to there. They are kept for the last commit and the last checkpoint, "
            "unless a repair has dropped them. Sample it again with overwrite=True."
        )
    sizes, sums = batch_sizes(draws, manifest.chains), {}
    for array in moment_arrays(ledger.folder, manifest, record.slot, edition):
        rows = array.read().swapaxes(0, 1)
        sums[array.spec.name] = Tally.of(rows.reshape(len(rows), rows[0].size), sizes)
    return sums


class Tallies(Buffer):
    def __init__(self, tracks: list[Track], sums: Sums, draws: int) -> None:
        """`sums` are those of the first so many `draws`."""
        super().__init__(tracks[0].rows, tracks)
        self._summed, self._latest = draws, Future[Sums]()
        self._latest.set_result({x.lane.spec.name: sums[x.lane.spec.name] for x in tracks})
        self._held: dict[int, Future[Sums]] = {}

    def at(self, draws: int) -> Future[Sums]:
        """The sums of so many draws. The last that were asked for outlast later draws."""
        if draws not in self._held:
            self._held = {draws: self._sum_to(draws)}
        return self._held[draws]

    def _sum_to(self, draws: int) -> Future[Sums]:
        assert draws >= self._summed
        before, first, count = self._latest, self._summed % self.rows, draws - self._summed
        new = [(track.lane.spec, track.filling[first : first + count]) for track in self._tracks]

        def add() -> Sums:
            sums = dict(before.result())
            for spec, rows in new:
                flat = rows.reshape(count, math.prod(rows.shape[1:]))
                sums[spec.name] = sums[spec.name].extended(flat, spec.shape[0])
            return sums

        if count:
            self._summed, self._latest = draws, disk.submit(add)
        return self._latest

    def _write(self, warmup: bool, count: int) -> Writes:
        return [] if warmup else [self._sum_to(count)]


def write_edition(ledger: Ledger, draws: int, parts: Sequence[Future[Sums]]) -> Edition:
    assert ledger.manifest is not None
    sums = {name: tally for part in finish(parts) for name, tally in part.items()}
    edition = Edition(draws, uuid.uuid4().hex[:16])

    def write(shard: tuple[StoredArray, Position]) -> None:
        array, position = shard
        shape, region = array.spec.shape, array.region(position)[2:]
        rows = [row.reshape(shape[0], *shape[2:])[:, *region] for row in sums[array.spec.name].rows]
        array.write_shard(position, np.stack(rows, axis=1))

    arrays = moment_arrays(ledger.target, ledger.manifest, ledger.chains.start, edition)
    shards = [(array, place) for array in arrays for place in np.ndindex(array.spec.shard_grid)]
    finish(ledger.target.start_puts(write, shards))
    return edition
