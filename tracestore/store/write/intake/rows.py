"""Copying a draw that is built like the one before it straight into the buffers."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from types import NoneType
from typing import Any

import numpy as np

from tracestore._utils.aliases import PyTree, Shape
from tracestore._utils.trees import Key

# A key, its buffer and the buffer's length, the type of a scalar that needs no check, and the dtype
# and shape of an array.
type _Slot = tuple[Key, Any, int, type | None, np.dtype | None, Shape | None]
type _Leaf = tuple[object, Any]  # a value and its buffer, or None if nothing of it is kept
# A container's type and length, the types of its keys unless all are text, and what it holds.
# These are plain tuples, which unpack fastest.
type Mould = tuple[object, int, list[type] | None, list[_Slot], list[tuple[Key, Mould]]]
type Moulds = tuple[Mould, Mould, bool]  # for values and for stats, and whether there are no stats

_NO_MOULD: Mould = None, 0, None, [], []  # which nothing fits
NO_MOULDS: Moulds = _NO_MOULD, _NO_MOULD, False

_PYTHON_TYPES = {"float64": float, "int64": int, "bool": bool, "complex128": complex}
_LONGEST_STACK = 256  # NumPy converts a longer list faster than its items are copied one by one


class _NotPlainError(Exception):
    pass


def mould_of(example: PyTree, leaves: Iterable[_Leaf]) -> Mould:
    """The mould of a draw that was accepted, given its leaves in order, each with its buffer.

    There is one only if the draw itself needed no conversion. Whether a list is one variable or
    several depends on its items' shapes and dtypes, so whatever fits is then named as it was.
    """
    try:
        return _mould(example, deque(leaves))
    except _NotPlainError:
        return _NO_MOULD


def _mould(node: Any, leaves: deque[_Leaf]) -> Mould:
    kind, key_types = type(node), None
    if kind in (dict, OrderedDict):
        items = node.items()
        if not all(isinstance(key, str) for key in node):
            key_types = [*map(type, node)]  # or 1.0 and True would pass for 1
            if not {*key_types} <= {str, int}:
                raise _NotPlainError
    elif kind in (list, tuple) or (isinstance(node, tuple) and hasattr(node, "_fields")):
        items = enumerate(node)
    else:
        raise _NotPlainError
    slots: list[_Slot] = []
    branches: list[tuple[Key, Mould]] = []
    for key, value in items:
        if value is None:
            slots.append((key, [None], 1, NoneType, None, None))
            continue
        if not leaves or value is not leaves[0][0]:
            branches.append((key, _mould(value, leaves)))
            continue
        _, rows = leaves.popleft()
        if rows is None:
            slots.append((key, [None], 1, type(value), None, None))
        elif isinstance(value, list | tuple) and len(value) <= _LONGEST_STACK:
            parts = deque(zip(value, rows.swapaxes(0, 1), strict=True))
            branches.append((key, _mould(value, parts)))
        else:
            slots.append(_slot(key, value, rows))
    return kind, len(node), key_types, slots, branches


def _slot(key: Key, value: Any, rows: np.ndarray) -> _Slot:
    kind, dtype = type(value), rows.dtype
    if kind is np.ndarray and value.dtype == dtype:
        return key, rows, len(rows), None, dtype, rows.shape[1:]
    if kind in (dtype.type, _PYTHON_TYPES.get(dtype.name)):
        return key, rows, len(rows), kind, dtype, ()
    raise _NotPlainError


def fill_row(mould: Mould, values: Any, count: int) -> bool:
    """Copy a draw that plainly fits. If not, the row is left uncounted for the careful path."""
    kind, size, key_types, slots, branches = mould
    if type(values) is not kind or len(values) != size:
        return False
    if key_types and key_types != [*map(type, values)]:
        return False
    try:
        for key, rows, length, exact, dtype, shape in slots:
            value = values[key]
            if type(value) is not exact and not (
                type(value) is np.ndarray and value.shape == shape and value.dtype == dtype
            ):
                return False
            rows[count % length] = value
        for key, branch in branches:
            if not fill_row(branch, values[key], count):
                return False
    except (KeyError, OverflowError):
        return False
    return True
