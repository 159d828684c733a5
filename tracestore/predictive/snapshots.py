"""Keeping the variables that a function saw, as tracing does for JAX, until its lazy calls."""

import sys
from argparse import Namespace
from collections import Counter
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tracestore._utils.tensors import is_torch
from tracestore.errors import InvalidInputError
from tracestore.predictive.references import (
    Reached,
    globals_of,
    is_installed,
    leading_to,
    parts_of,
    reachable,
    rebuilt,
)

LARGEST_COPY = 16 * 2**20  # a loop of predictions must not hold a data set once for each

_CALLS = FunctionType, MethodType, partial
_HOLDERS = CellType, dict, list, SimpleNamespace, Namespace


class Snapshot:
    """Made before a trial call. What that call changes is its output or its workspace."""

    def __init__(self, root: Any) -> None:
        self._root, self._graph = root, reachable([root], _is_entered)
        values = [value for value, _ in self._graph.values()]
        arrays = [value for value in values if type(value) is np.ndarray]
        owners = Counter(map(_owner, arrays))
        self._arrays = [  # a copy would lose its ties to other views
            (array, array.copy("K"))
            for array in arrays
            if array.nbytes <= LARGEST_COPY and owners[_owner(array)] == 1
        ]
        self._tensors = [(value, value._version) for value in values if _is_data(value)]
        self._named = {id(x): (x, _variables_of(x)) for x in values if _is_variable(x)}

    def kept(self) -> tuple[Any, Any]:
        """The function and its arguments, which refuse to run once a shared variable is another."""
        function, args = root = self._with_own_variables()
        shared = reachable([root], _is_entered).keys() & self._named.keys()
        pinned = []
        for holder, before in (self._named[key] for key in shared):
            now = _variables_of(holder)
            pinned += [(holder, name, x) for name, x in before.items() if now.get(name) is x]
        return _Guarded(function, pinned) if pinned else function, args

    def _with_own_variables(self) -> Any:
        """The function and its arguments with copies of all that the trial has left unchanged."""
        copies = {id(x): kept for x, kept in self._arrays if x.tobytes() == kept.tobytes()}
        copies |= {id(x): x.clone() for x, version in self._tensors if x._version == version}
        holders = (value for value, _ in self._graph.values() if isinstance(value, dict | set))
        keys = {id(key) for holder in holders for key in holder}  # a copy would not be found
        still = {
            key: reached
            for key, reached in self._graph.items()
            if key not in keys and _is_unchanged(reached)
        }
        variables = [key for key, (value, parts) in still.items() if parts and _is_variable(value)]
        return rebuilt(self._root, leading_to([*copies, *variables], still), copies)


class _Guarded:
    def __init__(self, function: Any, pinned: list[tuple[Any, Any, Any]]) -> None:
        self._function, self._pinned = function, pinned

    def _checked(self) -> Any:
        for holder, name, value in self._pinned:
            if _namespace(holder).get(name) is not value:
                raise InvalidInputError(
                    f"{name!r} has changed since this prediction was made, and its function could "
                    "not keep the old value, as it changes variables beside it. Pass the value in "
                    "args= or observations=, or compute each prediction before making the next."
                )
        return self._function

    def __call__(self, *args: Any) -> Any:
        return self._checked()(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._checked(),)


def _namespace(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, FunctionType):
        return holder.__globals__
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def _variables_of(holder: Any) -> dict[Any, Any]:
    """The variables that a loop may bind anew. A container's numbers may be mere counters."""
    if isinstance(holder, FunctionType):
        assigned = globals_of(holder, "STORE_GLOBAL")
        return {name: value for name, value in globals_of(holder).items() if name not in assigned}
    items = _namespace(holder).items() if parts_of(holder) else ()
    return {name: x for name, x in items if isinstance(x, np.ndarray) or is_torch(x)}


def _is_unchanged(reached: Reached) -> bool:
    now = parts_of(reached.value) if _is_entered(reached.value) else []
    return [*map(id, reached.parts)] == [*map(id, now)]


def _owner(array: np.ndarray) -> int:
    return id(array if array.base is None else array.base)


def _is_data(value: Any) -> bool:
    """A tensor, other than the weights of a model that draws may be loaded into."""
    if not is_torch(value) or is_torch(value, "nn.Parameter") or value.requires_grad:
        return False
    return not value.is_inference() and value.numel() * value.itemsize <= LARGEST_COPY


def _is_entered(value: Any) -> bool:
    return isinstance(value, (*_CALLS, tuple)) or _is_variable(value)


def _is_variable(value: Any) -> bool:
    """Whether the user's code may bind other values in it."""
    if isinstance(value, FunctionType):
        return not all(isinstance(x, ModuleType | type) for x in globals_of(value).values())
    if isinstance(value, _HOLDERS):
        return True
    kind = type(value)
    if (
        kind.__new__ is not object.__new__
        or hasattr(kind, "__del__")
        or getattr(kind, "__slots__", None)
    ):
        return False  # its attributes are not all of it
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_users = kind.__module__ == "__main__" or bool(file and not is_installed(file))
    return is_users and not is_torch(value, "nn.Module")
