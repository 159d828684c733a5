"""Indexing a transposed, stacked or computed array by indexing those that it was made from.

`az.extract` stacks chains and draws, and then picks a few. dask would read every block that holds
a pick, and a block has all draws of its parameters. Keys here are orthogonal, with every axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection

type Key = tuple[Any, ...]

_MOST_PIECES = 128


def part_of_transposed(source: da.Array, order: Sequence[int], key: Key) -> da.Array:
    parts = dict(zip((axis % source.ndim for axis in order), key, strict=True))
    kept = [axis for axis, part in parts.items() if not _is_number(part)]
    chosen = source[tuple(parts[axis] for axis in range(source.ndim))]
    return chosen.transpose([sorted(kept).index(axis) for axis in kept])


def part_of_stacked(source: da.Array, key: Key) -> da.Array:
    """The last two axes of the source were joined, as by xarray's `stack`."""
    chosen, part, pair = source[key[:-1]], key[-1], source.shape[-2:]
    if _is_everything(part):  # stacked again, so that a later pick is as cheap
        return np.reshape(chosen, (*chosen.shape[:-2], -1))  # type: ignore[return-value]
    if isinstance(part, slice):
        part = np.arange(*part.indices(pair[0] * pair[1]))
    rows, columns = np.divmod(part, pair[1])
    if _is_number(part):
        return chosen[..., int(rows), int(columns)]
    return da.moveaxis(points(chosen, chosen.ndim - 2, chosen.ndim - 1, rows, columns), 0, -1)


def part_of_elementwise(function: Callable[..., Any], operands: Sequence[Any], key: Key) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, operands))

    def part_of(operand: Any) -> Any:
        own = []
        for axis in range(-np.ndim(operand), 0):
            if np.shape(operand)[axis] == shape[axis]:
                own.append(key[axis])
            else:  # it is broadcast
                own.append(0 if _is_number(key[axis]) else slice(None))
        return operand[tuple(own)] if own else operand

    return function(*map(part_of, operands))


def _is_number(part: object) -> bool:
    return isinstance(part, int | np.integer)


def _is_everything(part: object) -> bool:
    return isinstance(part, slice) and part == slice(None)


def _along(array: da.Array, axis: int, part: object) -> da.Array:
    return array[*[slice(None)] * axis, part]


def points(array: da.Array, outer: int, inner: int, rows: Any, columns: Any) -> da.Array:
    """The elements at `rows` of the axis `outer` and `columns` of `inner`, along a first axis."""
    order = [outer, inner, *(axis for axis in range(array.ndim) if axis not in (outer, inner))]

    def read(some_rows: np.ndarray, some_columns: np.ndarray) -> da.Array:
        part = _along(_along(array, outer, some_rows), inner, some_columns)
        return da.transpose(part, order).reshape(-1, *(array.shape[axis] for axis in order[2:]))

    pieces, places, done = [], np.empty(len(rows), int), 0
    chunks = rows // getattr(array, "chains_a_chunk", 1)  # so that none is read twice
    distinct = np.unique(chunks)
    for some_chunks in np.array_split(distinct, min(len(distinct), _MOST_PIECES)):
        is_here = np.isin(chunks, some_chunks)
        some_rows, down = np.unique(rows[is_here], return_inverse=True)
        some_columns, across = np.unique(columns[is_here], return_inverse=True)
        places[is_here] = done + down * len(some_columns) + across
        pieces.append(read(some_rows, some_columns))
        done += len(some_rows) * len(some_columns)
    whole = da.concatenate(pieces)
    if np.array_equal(places, np.arange(done)):
        return whole
    # Reordering draws joins all their blocks, so those are first cut along the other axes.
    return whole.rechunk((-1, *["auto"] * (whole.ndim - 1)), block_size_limit=32 << 20)[places]


def is_orthogonal(key: Key) -> bool:
    """Whether each axis is indexed on its own, in a way that dask defines."""
    lists = [part for part in key if not isinstance(part, slice | int | np.integer | type(...))]
    return len(lists) <= 1 and all(
        isinstance(part, list | np.ndarray) and not is_dask_collection(part) and np.ndim(part) == 1
        for part in lists
    )
