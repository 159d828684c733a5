"""One pass over the draws in blocks, which reads each stored chunk about once within a budget."""

import itertools
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache, partial

import numpy as np

from tracestore._utils.scheduling import cores
from tracestore.predictive.inputs import DrawBlock, Edges, Posterior
from tracestore.stats.engine.blocks import LARGEST_BLOCK
from tracestore.store.format.planner import FEW_DRAWS

_LEAST_CACHE = 4 * 2**20
_MOST_CHAIN_BLOCKS = 16


def block_bytes(memory: int) -> int:
    """A block at which all cores can work at once."""
    return min(LARGEST_BLOCK, memory // (4 * cores()))


@dataclass(eq=False)
class Pass:
    """Blocks end on the chunks of the largest variable. What others leave over is kept a while.

    Attributes:
        spans: Of the blocks, along chains and along draws.
        rows: The draws in the largest block, and `fitting` those that a block would ideally have.
        turns: Held while a block is, as large ones may not all fit at once.
    """

    posterior: Posterior
    names: Sequence[str]
    memory: int
    made: int = 0  # bytes that are made of each draw, and held beside it
    is_repeated: bool = False  # if blocks are read many times, all must fit `cache_bytes`
    is_on_device: bool = False  # the cores are then free to read one block during another

    def __post_init__(self) -> None:
        posterior, memory, made = self.posterior, self.memory, self.made
        chains, draws = posterior.shape
        names = [name for name in self.names if name not in posterior.fixed]
        read = posterior.draw_bytes(names)
        size = max(1, read + made)
        self.fitting = most = max(1, block_bytes(memory) // size)
        largest = max(names, key=lambda name: posterior.draw_bytes([name]), default=None)
        stored, side_by_side = posterior.edges(largest), 1
        if made <= read or _rows(stored) * read > cache_bytes(memory):
            # To keep a chunk whole, a block may outgrow one core's share of the budget.
            few = min(FEW_DRAWS, max(memory, LARGEST_BLOCK) // size) if made <= read else 1
            most = max(most, memory // 2 // size, few)
            side_by_side = min(_longest(stored[0]), most)
        by_draw = _regrouped(stored[1], self.fitting // side_by_side, most // side_by_side)
        together = min(self.fitting // draws, chains // _MOST_CHAIN_BLOCKS)
        edges = _regrouped(stored[0], together, max(side_by_side, together)), by_draw
        self.spans = [[slice(*pair) for pair in itertools.pairwise(axis)] for axis in edges]
        self.rows = _rows(edges)
        least = 2 if self.is_on_device else 1
        self.turns = threading.Semaphore(max(least, memory * 3 // 4 // (self.rows * size)))
        self._pages = self._paged(names, edges, room=cache_bytes(2 * (memory - self.rows * read)))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Pass, tuple(getattr(self, field.name) for field in fields(self))

    def _paged(self, names: list[str], blocks: Sequence[Edges], room: int) -> dict[str, "_Pages"]:
        posterior, is_repeated = self.posterior, self.is_repeated
        wanted, found = [], {}
        for name in names:
            stored = posterior.edges(name)
            if is_repeated or any(map(_cuts_through, blocks, stored)):
                pairs = zip(stored, blocks, strict=True)
                edges = [_regrouped(own, _longest(ours), own[-1]) for own, ours in pairs]
                wanted.append((_rows(edges) * posterior.draw_bytes([name]), name, edges))
        for served, (size, name, edges) in enumerate(sorted(wanted)):
            if is_repeated or size <= room:
                count = min(max(2, room // (len(wanted) - served) // max(size, 1)), cores() + 1)
                read = partial(posterior.read, name)
                found[name] = _Pages(read, edges, None if is_repeated else count)
                room -= count * size
        return found

    def block(self, chains: slice, draws: slice) -> DrawBlock:
        block = DrawBlock(self.posterior, chains, draws, self._read)
        block.usual_length = max(self.rows, len(block))
        return block

    def _read(self, name: str, chains: slice, draws: slice, room: np.ndarray | None) -> np.ndarray:
        if name in self._pages:
            return self._pages[name](chains, draws, room=room)
        return self.posterior.read(name, chains, draws, room)


def cache_bytes(memory: int) -> int:
    return max(memory // 4, _LEAST_CACHE)


class _Pages:
    """One variable, read in whole chunks of which the latest are kept."""

    def __init__(
        self, read: Callable[[slice, slice], np.ndarray], edges: Sequence[Edges], kept: int | None
    ) -> None:
        self._edges, self._lock = edges, threading.Lock()
        self._page = lru_cache(kept)(read)

    def __call__(self, *region: slice, room: np.ndarray | None) -> np.ndarray:
        by_chain, by_draw = map(_overlaps, self._edges, region)
        with self._lock:  # or neighbouring blocks would both read a page
            parts = [[self._page(c, d)[i, j] for d, j in by_draw] for c, i in by_chain]
        return np.concatenate([np.concatenate(row, 1) for row in parts], out=room)


def _overlaps(edges: Edges, span: slice) -> list[tuple[slice, slice]]:
    """Each page that a span touches, and the span's part of it."""
    touched = edges[bisect_right(edges, span.start) - 1 : bisect_left(edges, span.stop) + 1]
    return [
        (slice(low, high), slice(max(span.start - low, 0), span.stop - low))
        for low, high in itertools.pairwise(touched)
    ]


def _regrouped(edges: Edges, wanted: int, most: int) -> Edges:
    """Whole chunks joined up to a length of `wanted`. Those above `most` are all cut alike."""
    found, longest = [0], _longest(edges) if edges[1:] else 1
    while (start := found[-1]) < edges[-1]:
        stop = edges[max(bisect_right(edges, start + wanted) - 1, bisect_right(edges, start))]
        length = max(stop - start, longest)  # or saving would have to even the blocks out
        step = -(-length // -(-length // max(most, 1)))
        found += [*range(start + step, stop, step), stop]
    return found


def _cuts_through(edges: Edges, chunks: Edges) -> bool:
    return not (isinstance(chunks, range) or {*edges} <= {*chunks})


def _longest(edges: Edges) -> int:
    return 1 if isinstance(edges, range) else int(np.diff(edges).max())


def _rows(edges: Sequence[Edges]) -> int:
    return _longest(edges[0]) * _longest(edges[1])
