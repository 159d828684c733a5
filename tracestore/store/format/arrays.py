"""Checked reads and durable writes of one array's files."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, NoReturn, Self

import numpy as np

from tracestore._utils.aliases import Shape
from tracestore.errors import DamagedRunError, RunReplacedError
from tracestore.store.backends.sources import MOST_TRIES, CorruptError, Folder, Source
from tracestore.store.format.catalog import Manifest, Records, is_replaced
from tracestore.store.format.documents import get_document
from tracestore.store.format.records import RECORDS, TAILS, History, Record, Stint, still_standing
from tracestore.store.format.schema import SAMPLE_DIMS, ArraySpec
from tracestore.store.format.shards import ShardReader, Stamp, encode_shard, shard_identity

_LARGEST_REQUEST = 8 << 20  # which is checked and copied while it is still in a cache

type Indices = range | np.ndarray
type Position = tuple[int, ...]  # of a shard in its array


class _Piece(NamedTuple):
    """What one chunk gives along one axis, or some whole chunks that follow each other."""

    chunk: int  # within its shard
    source: slice | np.ndarray
    target: slice
    chunks: int = 1


class _Output(NamedTuple):
    """The array that a read fills."""

    values: np.ndarray
    has_runs: bool  # whether whole chunks in a row may be copied in one step
    is_scattered: bool  # whether any axis is picked by an array

    def fill(self, by_axis: list[list[_Piece]], reader: ShardReader) -> None:
        """With every combination of one piece from each axis."""
        values, has_runs, is_scattered = self
        chunks = itertools.product(*([piece.chunk for piece in axis] for axis in by_axis))
        counts = itertools.product(*([piece.chunks for piece in axis] for axis in by_axis))
        sources = list(itertools.product(*([piece.source for piece in axis] for axis in by_axis)))
        targets = list(itertools.product(*([piece.target for piece in axis] for axis in by_axis)))
        runs = [
            (chunk, count[1], count[-1] if len(count) > 2 else 1) if has_runs else (chunk, 1, 1)
            for chunk, count in zip(chunks, counts, strict=True)
        ]
        request = min(_LARGEST_REQUEST, values.nbytes // 3)
        for number, first, stack in reader.chunks(runs, request):
            source, target, (_, depth, columns) = sources[number], targets[number], runs[number]
            if depth * columns > 1:
                _place(stack[:, *source], first, values[target], depth, columns)
            elif is_scattered:
                values[target] = _pick(stack[0, ...], source)
            else:
                values[target] = stack[0, *source]
            del stack  # before the next is fetched


@dataclass(frozen=True)
class StoredArray:
    source: Source
    group: str
    uid: str
    spec: ArraySpec
    histories: Mapping[int, History] = field(default_factory=dict)  # by slot, when it was opened
    span: range | None = None  # the draws of its tail files, if it stands for those

    def __post_init__(self) -> None:
        object.__setattr__(self, "uid", self.spec.uid or self.uid)

    @property
    def is_warmup(self) -> bool:
        return self.group.startswith("warmup_")

    def tail(self, span: range) -> Self:
        """Its files of these draws, which are shards in all but their name and length."""
        depth = min(len(span), self.spec.chunks[1])
        chunks = (self.spec.chunks[0], depth, *self.spec.chunks[2:])
        shards = (self.spec.shards[0], len(span) + -len(span) % depth, *self.spec.shards[2:])
        return replace(self, spec=replace(self.spec, chunks=chunks, shards=shards), span=span)

    def files(self, record: Record) -> Iterator[tuple[Self, range]]:
        """Where a writer's committed draws lie: each row of shards, and then each of its tails."""
        count, rows = record.counts[self.is_warmup], self.spec.shards[1]
        spans = [span for span in record.spans(self.is_warmup, rows) if span.start < count]
        end = spans[0].start if spans else count
        for start in range(0, end, rows):
            yield self, range(start, min(start + rows, end))
        for span in spans:
            yield self.tail(span), range(span.start, min(span.stop, count))

    def key(self, position: Position) -> str:
        key = self.spec.shard_key(position)
        if self.span is None and self.spec.role != "moments":
            return f"{self.group}/{key}"
        flat = f"{self.group}.{key.replace('/', '.')}"  # a folder would have to be removed too
        if self.span is None:
            return flat
        return f"{TAILS}/{self._slot(position)}/{flat}@{self.span.start}-{self.span.stop}"

    def positions(self, slot: int, draw: int) -> Iterator[Position]:
        """Of the shards that hold one draw of a writer's chains."""
        corner = slot // self.spec.shards[0], draw // self.spec.shards[1]
        return ((*corner, *columns) for columns in np.ndindex(self.spec.shard_grid[2:]))

    def region(self, position: Position) -> tuple[slice, ...]:
        steps = zip(position, self.spec.shards, strict=True)
        return tuple(slice(number * step, (number + 1) * step) for number, step in steps)

    def indices(self, position: Position, shape: Shape) -> tuple[range, ...]:
        """What a shard holds of an array of this shape."""
        axes = zip(shape, self.region(position), strict=False)
        return tuple(range(size)[span] for size, span in axes)

    def _slot(self, position: Position) -> int:
        return position[0] * self.spec.shards[0]

    def _history(self, position: Position) -> History:
        return self.histories.get(self._slot(position), (Stint(0),))

    def write_shard(self, position: Position, block: np.ndarray) -> None:
        assert isinstance(self.source, Folder)
        key = self.key(position)
        stamp = Stamp(shard_identity(self.uid, key))
        if self.spec.role == "draws":
            stamp = Stamp(stamp.identity, self._history(position)[-1].tag, block.shape[1])
        self.source.put(key, encode_shard(self.spec, block, stamp))

    def write(self, values: np.ndarray) -> None:
        for position in np.ndindex(self.spec.shard_grid):
            self.write_shard(position, np.asarray(values[self.region(position)], values.dtype))

    def with_shard[T](self, position: Position, use: Callable[[ShardReader], T]) -> T:
        """`use` an open shard. Whatever is wrong with it comes as `CorruptError`."""
        key = self.key(position)
        identity = shard_identity(self.uid, key)
        try:
            return self.source.using(key, lambda file: use(ShardReader(file, self.spec, identity)))
        except FileNotFoundError:
            raise CorruptError("the file is missing") from None

    def read(
        self, index: tuple[Indices, ...] | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        """The outer product of the indices on each axis, reading each needed chunk once.

        If the indices ascend, the result is `out`.
        """
        index = tuple(map(range, self.spec.shape)) if index is None else index
        ordered, orders = zip(*map(_ascending, index), strict=True) if index else ((), ())
        if out is None or any(order is not None for order in orders):
            out = np.empty(tuple(map(len, ordered)), self.spec.dtype)
        is_scattered = any(isinstance(indices, np.ndarray) for indices in ordered)
        has_runs = self.spec.dims[:2] == SAMPLE_DIMS and not is_scattered
        joins = (has_runs and axis in (1, len(ordered) - 1) for axis in range(len(ordered)))
        axes = map(_split, ordered, self.spec.chunks, self.spec.chunks_per_shard, joins)
        output = _Output(out, has_runs, is_scattered)

        def read_shard(shard: tuple[tuple[int, list[_Piece]], ...]) -> None:
            position = tuple(number for number, _ in shard)
            by_axis = [pieces for _, pieces in shard]
            try:
                if self.spec.role == "draws":
                    self._read_draws(position, ordered[1], by_axis, output)
                else:
                    self.with_shard(position, partial(output.fill, by_axis))
            except CorruptError as error:
                last = int(ordered[1][-1]) if self.spec.role == "draws" else None
                self._refuse(position, error, last)

        self.source.each(read_shard, itertools.product(*map(dict.items, axes)))
        for axis, order in enumerate(orders):
            if order is not None:
                out = out.take(order, axis)
        return out

    def _refuse(self, position: Position, error: CorruptError, last: int | None = None) -> NoReturn:
        is_of_group = self.spec.role not in ("moments", "constant")
        if is_of_group and is_replaced(self.source, self.group, self.uid):
            raise RunReplacedError(
                f"{self.source.path}: {self.group} has been replaced or removed since it "
                "was opened. Open the run again."
            ) from None
        raise DamagedRunError(
            f"{self.source.path}: {self.describe(position, last)} cannot be read: {error}. "
            "If the run has changed since it was opened, open it again. "
            "Otherwise ts.verify lists the damage, and ts.repair keeps what is sound."
        ) from error

    def same_in(self, chains: Indices, draws: Indices) -> tuple[str, ...] | None:
        """The files of frozen values that all these draws share, if they do."""
        return None

    def _read_draws(
        self, position: Position, draws: Indices, by_axis: list[list[_Piece]], output: _Output
    ) -> None:
        """From the shard as far as it reaches, and from the tail files of the newest record."""
        done, end = by_axis[1][0].target.start, by_axis[1][-1].target.stop
        needed = int(draws[end - 1]) + 1

        def take(array: StoredArray, reader: ShardReader) -> None:
            nonlocal done
            held = array.checked_draws(reader.stamp, position, needed)
            stop = end if held.stop >= needed else bisect.bisect_left(draws, held.stop, done, end)
            if stop > done and draws[done] >= held.start:
                part = _shifted(draws[done:stop], held.start)
                depth = array.spec.chunks[1]
                (pieces,) = _split(part, depth, len(held), output.has_runs, done).values()
                output.fill([by_axis[0], pieces, *by_axis[2:]], reader)
                done = stop

        record, fault = None, CorruptError("the file holds fewer draws than were committed")
        for _ in range(MOST_TRIES):
            try:
                self.with_shard(position, partial(take, self))
            except CorruptError as error:  # which costs no draw that is in a tail file
                fault = error
            if done == end:
                return
            earlier, record = record, self._record_now(position)
            if record == earlier:
                raise fault
            try:
                for span in record.spans(self.is_warmup, self.spec.shards[1]) if record else ():
                    if done < end and int(draws[done]) in span:
                        (tail := self.tail(span)).with_shard(position, partial(take, tail))
            except CorruptError as error:  # unless a live writer has merged the file by now
                fault = error
            if done == end:
                return
        raise self.source.too_lively(self.describe(position, needed - 1))

    def checked_draws(self, stamp: Stamp, position: Position, needed: int) -> range:
        """The draws in a file. Those below `needed` must be the ones that this reader opened."""
        first = self.span.start if self.span else position[1] * self.spec.shards[1]
        history, tag = self._history(position), stamp.tag
        fault = "the file is older than the record of its chain"
        if tag != history[-1].tag and all(stint.tag != tag for stint in history):
            record, tag = self._record_now(position), history[-1].tag
            history = record.history if record else ()
            fault = "the chain has gone back to an earlier draw"
            if all(stint.tag != stamp.tag for stint in history):
                raise CorruptError("the file was written by a writer that the record does not know")
        if min(needed, first + stamp.rows) > still_standing(history, tag, self.is_warmup):
            raise CorruptError(fault)
        return range(first, first + stamp.rows)

    def _record_now(self, position: Position) -> Record | None:
        with suppress(DamagedRunError):
            return get_document(self.source, f"{RECORDS}/{self._slot(position)}", Record.from_json)
        return None

    def describe(self, position: Position, last: int | None = None) -> str:
        """`last` is the last draw that was asked for, as a shard may reach past the run's end."""
        text = f"{self.group} variable {self.spec.name!r}"
        if self.spec.role == "moments":
            return f"the moments of {self.spec.name!r}, which each commit replaces,"
        if self.spec.role != "draws":
            return text
        chains, draws = self.region(position)[:2]
        last = draws.stop - 1 if last is None else min(last, draws.stop - 1)
        return f"{text}, chain {chains.start}, draws {draws.start} to {last}"


def draw_arrays(source: Source, manifest: Manifest, records: Records) -> list[StoredArray]:
    """Every variable of the groups of draws, as these records have it. Warm-up comes last."""
    histories = {slot: record.history for slot, record in records.items()}
    return [
        StoredArray(source, name, group.uid, spec, histories)
        for name, _, group in manifest.phases()
        for spec in group.draws
    ]


def _ascending(indices: Indices) -> tuple[Indices, np.ndarray | None]:
    """Sorted, distinct indices, and the order that restores those given."""
    if isinstance(indices, range) and indices.step > 0:
        return indices, None
    if len(indices) == 1:
        return range(int(indices[0]), int(indices[0]) + 1), None
    indices = np.asarray(indices, np.int64)
    distinct, order = np.unique(indices, return_inverse=True)
    restore = None if np.array_equal(distinct, indices) else order
    if len(distinct) and distinct[-1] - distinct[0] == len(distinct) - 1:
        return range(distinct[0], distinct[-1] + 1), restore
    return distinct, restore


def _shifted(indices: Indices, origin: int) -> Indices:
    if isinstance(indices, range):
        return range(indices.start - origin, indices.stop - origin, indices.step)
    return indices - origin


def _split(
    indices: Indices, chunk: int, chunks_per_shard: int, joins: bool, offset: int = 0
) -> dict[int, list[_Piece]]:
    """The pieces in each shard. If it `joins` them, whole chunks in a row are one."""
    shards: dict[int, list[_Piece]] = {}
    done = 0
    while done < len(indices):
        number, first = divmod(int(indices[done]), chunk)
        source: slice | np.ndarray
        if isinstance(indices, range):
            stop = min(len(indices), done + len(range(first, chunk, indices.step)))
            source = slice(first, first + (stop - done - 1) * indices.step + 1, indices.step)
        else:
            stop = int(indices.searchsorted((number + 1) * chunk))
            source = indices[done:stop] - number * chunk
        shard, within = divmod(number, chunks_per_shard)
        count = 1
        if joins and stop - done == chunk and isinstance(indices, range) and indices.step == 1:
            count = min((len(indices) - done) // chunk, chunks_per_shard - within)
            stop = done + count * chunk
        target = slice(offset + done, offset + stop)
        shards.setdefault(shard, []).append(_Piece(within, source, target, count))
        done = stop
    return shards


def _place(stack: np.ndarray, first: int, run: np.ndarray, depth: int, columns: int) -> None:
    """Copy chunks into their places in a run, which has `depth` of them in each column."""
    if run.ndim == 2:
        stack, run = stack[..., None], run[..., None]
    chains, draws, *axes, width = stack.shape[1:]
    grid = run.reshape(chains, depth, draws, *axes, columns, width)
    grid = grid.transpose(-2, 1, 0, *range(2, grid.ndim - 2), -1)
    column, row = divmod(first, depth)
    if len(stack) > depth:
        grid[column : column + len(stack) // depth] = stack.reshape(-1, *grid.shape[1:])
    else:
        grid[column, row : row + len(stack)] = stack


def _pick(values: np.ndarray, source: tuple[slice | np.ndarray, ...]) -> np.ndarray:
    for axis, indices in enumerate(source):
        values = values[(*[slice(None)] * axis, indices)]
    return values
