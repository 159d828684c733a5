"""Observations in batches whose sizes no budget changes, so neither do a function's results."""

import math
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.checksums import checksum
from tracestore._utils.tensors import is_torch, to_numpy
from tracestore._utils.trees import leaves_of, map_leaves
from tracestore.errors import InvalidInputError
from tracestore.predictive.snapshots import LARGEST_COPY
from tracestore.stats.engine.blocks import spans

_USUAL_ROWS = 2048


@dataclass(eq=False)
class Batch:
    number: int
    span: slice  # among all observations
    load: Callable[[], PyTree]
    is_held: bool  # whether the budget allows a copy of it to stay on a device
    checksums: list[int] | None = None  # of data that the caller can still change
    _placed: PyTree = None

    def __len__(self) -> int:
        return self.span.stop - self.span.start

    def check(self) -> None:
        if self.checksums is not None and self.checksums != _checksums(self.load()):
            raise InvalidInputError(
                "The observations have changed since this prediction was made, and were too large "
                "for it to keep its own. Give it a copy, or compute it before changing them."
            )

    def placed(self, place: Callable[[PyTree], PyTree]) -> PyTree:
        """Its data as the function takes them."""
        data = place(self.load()) if self._placed is None else self._placed
        if self.is_held:
            self._placed = data
        return data


def batches_of(data: PyTree, batch_size: int | None = None, memory: int = 0) -> list[Batch]:
    """From a tree of arrays with a row for each observation, or a loader of such trees."""
    if is_torch(data, "utils.data.Dataset"):
        data = sys.modules["torch"].utils.data.DataLoader(data, batch_size or _USUAL_ROWS)
        batch_size = None
    if is_torch(data, "utils.data.DataLoader") or isinstance(data, Iterator):
        if batch_size is not None:
            raise InvalidInputError("A loader has its own batches. Leave batch_size out.")
        return list(_gathered(_in_order(data), memory // 8))
    data = map_leaves(lambda leaf: leaf.detach() if is_torch(leaf) else to_numpy(leaf), data)
    arrays = leaves_of(data)
    lengths = {tuple(array.shape[:1]) for array in arrays}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise InvalidInputError(
            "Per-observation inputs need first axes of one length, above zero, but their shapes "
            f"are {[tuple(array.shape) for array in arrays]}, in a {type(data).__name__}."
        )
    count, size = len(arrays[0]), sum(array.nbytes for array in arrays)
    is_copied = size <= LARGEST_COPY  # the caller may fill the same arrays again
    if is_copied:
        data = map_leaves(_copy, data)
    if batch_size is None:
        batch_size = math.ceil(count / math.ceil(count / _USUAL_ROWS))
    elif not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise InvalidInputError(f"batch_size={batch_size!r} must be a whole number, 1 or more.")
    batches = []
    for number, span in enumerate(spans(count, int(batch_size))):
        rows = rows_of(data, span)
        checksums = None if is_copied else _checksums(rows)
        batches.append(
            Batch(number, span, _holding(rows), is_held=size <= memory, checksums=checksums)
        )
    return batches


def count_of(batches: list[Batch]) -> int:
    return sum(map(len, batches))


def rows_of(data: PyTree, rows: slice | np.ndarray) -> PyTree:
    return map_leaves(lambda leaf: leaf[rows], data)


def _checksums(data: PyTree) -> list[int]:
    return [checksum(leaf) for leaf in leaves_of(data)]


def _holding(data: PyTree) -> Callable[[], PyTree]:
    return lambda: data


def _copy(leaf: Any) -> Any:
    if is_torch(leaf):
        return leaf.detach().clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _in_order(loader: Any) -> Iterator[PyTree]:
    """A loader that shuffles is read in its data set's order, so results line up with labels."""
    if isinstance(loader, Iterator):
        yield from loader
        return
    import torch

    with torch.random.fork_rng(devices=[]):  # starting a loader takes a random number
        is_custom = loader.batch_size is None and loader.batch_sampler is not None
        sampler = loader.batch_sampler if is_custom else loader.sampler
        is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        order, again = ([], []) if is_stream else (list(sampler), list(sampler))
        if order != again or getattr(sampler, "shuffle", False):  # a distributed one, by the epoch
            is_share = getattr(sampler, "num_replicas", 1) > 1
            if is_custom or is_share or sorted(order) != sorted(again):
                raise InvalidInputError(
                    "This loader picks its rows at random, so no result could be matched with its "
                    "observation. Give one with a fixed order."
                )
            names = "batch_size", "collate_fn", "num_workers", "worker_init_fn"
            options = {name: getattr(loader, name) for name in names}
            loader = torch.utils.data.DataLoader(loader.dataset, sampler=sorted(order), **options)
        yield from loader


def _gathered(loader: Iterable[PyTree], room: int) -> Iterator[Batch]:
    """One pass, so every draw sees the same rows. Those beyond `room` wait in a temporary file."""
    start, file = 0, None
    for number, data in enumerate(loader):
        data = map_leaves(_copy, data)  # a view would bring all of its data set into the file
        leaves = leaves_of(data)
        arrays = [leaf for leaf in leaves if getattr(leaf, "ndim", 0)]
        rows = len(arrays[0] if arrays else leaves)  # which are then texts
        room -= sum(array.nbytes for array in arrays)
        if room < 0:
            file = file or _Spill()
        load = file.add(data) if file else _holding(data)
        yield Batch(number, slice(start, start + rows), load, is_held=not file)
        start += rows
    if not start:
        raise InvalidInputError("The loader in observations gives no batch.")


class _Spill:
    """A file without a name, which only this process reads, and which goes with the prediction."""

    def __init__(self) -> None:
        folder = dask.config.get("temporary-directory", None)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()

    def __del__(self) -> None:
        self._file.close()

    def __reduce__(self) -> Any:
        raise InvalidInputError("A cluster needs a loader's batches in memory. Raise memory.")

    def add(self, data: PyTree) -> Callable[[], PyTree]:
        start = self._file.tell()
        pickle.dump(data, self._file, pickle.HIGHEST_PROTOCOL)

        def load() -> PyTree:
            with self._lock:
                self._file.seek(start)
                return pickle.load(self._file)

        return load
