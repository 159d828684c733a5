"""Following what a function refers to, and making it again with other objects in their place.

`copy.deepcopy` stops at a function, so its copy of a wrapped `forward` still runs the original.
"""

import copy
import dis
import logging
import sysconfig
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

_DEPTH = 12
_LONGEST = 10_000  # a container with more items is data


class Reached(NamedTuple):
    value: Any
    parts: list[Any]


type Graph = dict[int, Reached]  # by the id of the value


def is_installed(file: str) -> bool:
    """Whether it belongs to a library, whose globals are no variables of the user's."""
    return "-packages" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))


@lru_cache(256)
def _global_names(code: CodeType, operation: str) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if operation in each.opname]
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return names + [name for each in inner for name in _global_names(each, operation)]


def globals_of(function: FunctionType, operation: str = "GLOBAL") -> dict[str, Any]:
    if is_installed(function.__code__.co_filename):
        return {}
    found, names = function.__globals__, _global_names(function.__code__, operation)
    return {name: found[name] for name in names if name in found}


def _uncompiled(function: Any) -> Any:
    """What `torch.compile` has wrapped, or None. Its programs are tied to their own globals."""
    is_wrapper = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return getattr(function, "_torchdynamo_orig_callable", None) if is_wrapper else None


def parts_of(value: Any) -> list[Any]:
    match value:
        case FunctionType() if (inner := _uncompiled(value)) is not None:
            return [inner]
        case FunctionType():
            own = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
            return [*own, *globals_of(value).values()]
        case CellType():
            with suppress(ValueError):  # an empty one
                return [value.cell_contents]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case weakref.ref():
            return [value()]
        case dict() | list() | tuple() if len(value) <= _LONGEST:
            return list(value.values() if isinstance(value, dict) else value)
        case type() | ModuleType() | logging.Logger():
            return []
    return list(getattr(value, "__dict__", {}).values())


def reachable(roots: Iterable[Any], enters: Callable[[Any], bool], depth: int = _DEPTH) -> Graph:
    graph: Graph = {}
    level = list(roots)
    for _ in range(depth):
        fresh = {id(value): value for value in level if id(value) not in graph}
        level = []
        for key, value in fresh.items():
            graph[key] = Reached(value, parts_of(value) if enters(value) else [])
            level += graph[key].parts
    return graph


def leading_to(targets: Iterable[int], graph: Graph) -> set[int]:
    """The targets that are in the graph, and whatever refers to one, at any distance."""
    holders = defaultdict(list)
    for key, (_, parts) in graph.items():
        for part in parts:
            holders[id(part)].append(key)
    found, waiting = set[int](), [key for key in targets if key in graph]
    while waiting:
        if (key := waiting.pop()) not in found:
            found.add(key)
            waiting += holders[key]
    return found


def rebuilt(value: Any, stale: Container[int], made: dict[int, Any]) -> Any:
    """`value` with all that is `stale` made anew, and the rest shared. `made` has replacements."""
    key, again = id(value), partial(rebuilt, stale=stale, made=made)
    if key in made or key not in stale:
        return made.get(key, value)
    match value:
        case FunctionType() if (inner := _uncompiled(value)) is not None:
            made[key] = again(inner)
        case FunctionType():
            own, cells = globals_of(value), tuple(map(again, value.__closure__ or ()))
            names = dict(value.__globals__) if own else value.__globals__
            made[key] = new = FunctionType(value.__code__, names, value.__name__, closure=cells)
            new.__defaults__ = again(value.__defaults__)
            new.__kwdefaults__ = again(value.__kwdefaults__)
            vars(new).update(vars(value))
            names.update({name: again(part) for name, part in own.items()})
        case CellType():
            made[key] = CellType()
            made[key].cell_contents = again(value.cell_contents)
        case MethodType():
            made[key] = MethodType(again(value.__func__), again(value.__self__))
        case partial():
            made[key] = partial(again(value.func), *again(value.args), **again(value.keywords))
        case weakref.ref():
            made[key] = weakref.ref(again(value()))
        case tuple():
            made[key] = getattr(type(value), "_make", type(value))(list(map(again, value)))
        case dict() | list():
            made[key] = copy.copy(value)
            for at, part in value.items() if isinstance(value, dict) else enumerate(value):
                made[key][at] = again(part)
        case _:
            is_plain = type(value).__new__ is object.__new__  # `copy` trips over a `__getattr__`
            made[key] = object.__new__(type(value)) if is_plain else copy.copy(value)
            vars(made[key]).update({name: again(part) for name, part in vars(value).items()})
    return made[key]
