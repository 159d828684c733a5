"""A mean that adds one block at a time to a running sum. dask's own holds a tree of sums."""

import math
from collections.abc import Callable
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

type Axes = tuple[int, ...]


class Sum(NamedTuple):
    total: np.ndarray
    terms: int | np.ndarray


def folded_mean(
    array: da.Array,
    skips_nan: bool,
    summed: Callable[[bool], da.Array] | None,
    axis: int | Axes | None = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """Of real numbers. Sums are in float64, so the size of the blocks hardly shows.

    `summed` gives blocks that are each a `Sum` over their chains and draws, if that costs less.
    """
    axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)
    kept = [each for each in range(array.ndim) if each not in axes]
    dtype = np.dtype(dtype or (array.dtype if array.dtype.kind == "f" else float))
    name = "mean-" + tokenize(array.name, skips_nan, axes, dtype)
    tasks: dict[Key, Task] = {}
    latest: dict[Axes, TaskRef] = {}
    source = summed(skips_nan) if summed and {*axes} == {0, 1} else array

    def task(key: Key, *call: object) -> TaskRef:
        tasks[key] = Task(key, *call)  # type: ignore[arg-type]
        return TaskRef(key)

    for index in np.ndindex(source.numblocks):
        part = TaskRef((source.name, *index))
        if source is array:
            part = task((f"part-{name}", *index), block_sum, part, axes, skips_nan)
        place = tuple(index[each] for each in kept)
        if place in latest:
            part = task((f"sum-{name}", *index), _add, latest[place], part)
        latest[place] = part
    for place, total in latest.items():
        task((name, *place), _divide, total, dtype)
    graph = HighLevelGraph.from_collections(name, tasks, [source])  # type: ignore[list-item]
    chunks = tuple(array.chunks[each] for each in kept)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(kept), dtype))


def block_sum(block: np.ndarray, axes: Axes, skips_nan: bool) -> Sum:
    terms = math.prod(block.shape[each] for each in axes)
    total = block.squeeze(axes) if terms == 1 else block.sum(axes, np.float64)
    if skips_nan and np.isnan(total).any():
        is_number = ~np.isnan(block)
        return Sum(block.sum(axes, np.float64, where=is_number), is_number.sum(axes))
    return Sum(total, terms)


def _add(first: Sum, second: Sum) -> Sum:
    return Sum(np.add(first.total, second.total, dtype=np.float64), first.terms + second.terms)


def _divide(whole: Sum, dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # nothing but NaN
        return np.divide(*whole, out=np.empty(np.shape(whole.total), dtype), casting="unsafe")
