"""Nested containers and model objects as named leaves, without importing JAX or torch."""

import copy
from collections import OrderedDict, UserDict
from collections.abc import Callable, Container, Iterator, Mapping
from importlib import import_module
from numbers import Number
from typing import NamedTuple

import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.tensors import is_torch, loaded_jax
from tracestore.errors import InvalidInputError

type Key = str | int
type KeyPath = tuple[Key, ...]
# Containers that the paths of the leaves do not explain: a kind, or an OrderedDict's keys.
type Outline = list[tuple[KeyPath, str | list[Key]]]


class Exact(NamedTuple):
    """A tree in which no list or tuple stands for an array."""

    tree: PyTree


class Node(NamedTuple):
    """One level of a container: its parts, and how to make another like it of other parts."""

    children: Mapping[Key, PyTree]
    make: Callable[[list[PyTree]], PyTree]


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def key_of(entry: object) -> Key:
    """An entry of one of JAX's paths."""
    key = next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))
    if isinstance(key, tuple):
        return ",".join(map(str, key))
    return key if isinstance(key, str | int) else str(key)


def registered(value: object) -> Node | None:
    """A JAX pytree's top level, or None for a leaf or in a program without JAX."""
    jax = loaded_jax()
    if jax is None or jax.tree_util.all_leaves([value]):
        return None
    pairs, structure = jax.tree.flatten_with_path(value, is_leaf=lambda each: each is not value)
    return Node({key_of(path[0]): child for path, child in pairs}, structure.unflatten)


def box(value: object) -> Node | None:
    """One of Flax's wrappers around a single array, such as `nnx.Param`, taken apart."""
    is_flaxs = any(kind.__module__.startswith("flax.") for kind in type(value).__mro__)
    node = registered(value) if is_flaxs and not isinstance(value, Mapping) else None
    return node if node and [*node.children] == ["value"] else None


def is_numeric(value: object) -> bool:
    is_array = hasattr(value, "__array__") or (hasattr(value, "dtype") and hasattr(value, "shape"))
    return isinstance(value, Number) or (is_array and not isinstance(value, type))


def children_of(value: PyTree) -> Mapping[Key, PyTree] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_torch(value, "nn.Module"):
        return value.state_dict()
    node = None if value is None or hasattr(type(value), "__array__") else registered(value)
    return node.children if node else None


def node_of(value: PyTree) -> Node | None:
    """Any container or model object taken apart, or None for a leaf."""
    if not isinstance(value, dict | list | tuple | None) and (node := registered(value)):
        return node
    children = children_of(value)
    return None if children is None else Node(children, maker(value, list(children)))


def maker(like: PyTree, keys: list[Key]) -> Callable[[list[PyTree]], PyTree]:
    kind = type(like)
    if isinstance(like, list | tuple):
        return getattr(kind, "_make", kind)
    empty = copy.copy(like) if isinstance(like, dict) else {}  # a state dict has attributes too
    empty.clear()

    def make(values: list[PyTree]) -> PyTree:
        made = copy.copy(empty)
        for key, value in zip(keys, values, strict=True):  # a Counter's `update` would count them
            made[key] = value
        return made

    return make


def walk(
    tree: PyTree, outline: Outline | None = None, stored: Container[str] = ()
) -> Iterator[tuple[str, KeyPath, PyTree]]:
    """Each leaf with its dotted name and its keys. `outline` gains what else makes the tree.

    Among dicts, a list or tuple of numbers or of equal arrays is one leaf. So is any other
    whose name is among those `stored`, since a run keeps the variables that it began with. Of a
    model object, whatever is neither an array nor a number is left out, such as a function.
    """
    is_row = type(tree) in (list, tuple) and all(isinstance(item, Number) for item in tree)
    is_module = is_torch(tree, "nn.Module")  # whose children take long to list
    if is_row or (not is_module and children_of(tree) is None):
        raise InvalidInputError(
            "Expected a dict from names to values, a torch module or a registered pytree, not a "
            f"{type(tree).__name__}."
        )
    found = [] if outline is None else outline
    if isinstance(tree, Exact):
        return _walk(tree.tree, (), found, (), stacks=False, is_field=False)
    return _walk(tree, (), found, stored, stacks=isinstance(tree, Mapping), is_field=False)


def _walk(
    value: PyTree,
    path: KeyPath,
    outline: Outline,
    stored: Container[str],
    stacks: bool,
    is_field: bool,
) -> Iterator[tuple[str, KeyPath, PyTree]]:
    if isinstance(value, np.ndarray | np.generic | float | int):
        yield dotted(path), path, value
        return
    if node := box(value):
        value = node.children["value"]
    is_module = is_torch(value, "nn.Module")
    children = _weights(value, path, stored) if is_module else children_of(value)
    if stacks and isinstance(value, list | tuple):
        if _stacked(value):
            if isinstance(value, tuple) or _holds_arrays(value):
                outline += _sequences(value, path)
            children = None
        elif dotted(path) in stored:
            children = None
        elif any(isinstance(item, Mapping) for item in value):
            children = dict(enumerate(value))
    if children is None:
        if value is None:
            outline.append((path, "none"))
        if is_numeric(value) or not is_field:
            yield dotted(path), path, value
        return
    kind = _kind(value, children)
    is_numbered = bool(children) and {*children} == {*range(len(children))}
    if not children or kind != ("list" if is_numbered else "dict"):
        outline.append((path, kind))
    is_object = not isinstance(value, Mapping | list | tuple)
    for key, child in children.items():
        if key == "" or not isinstance(key, str | int):
            raise InvalidInputError(f"{key!r} cannot name a variable. Use a non-empty string.")
        yield from _walk(
            child, (*path, key), outline, stored, stacks and not is_object, is_field or is_object
        )


def _weights(module: PyTree, path: KeyPath, stored: Container[str]) -> dict[Key, PyTree]:
    """A module's own tensors, named as if nothing wrapped it, unless a run has the longer names."""
    weights, inner = module.state_dict(keep_vars=True), getattr(module, "_orig_mod", module)
    is_parallel = is_torch(inner, "nn.parallel.DistributedDataParallel")
    wrapper = "module." if is_parallel or is_torch(inner, "nn.DataParallel") else ""
    return {
        name
        if dotted((*path, name)) in stored
        else name.replace("_orig_mod.", "").removeprefix(wrapper): tensor
        for name, tensor in weights.items()
    }


def _kind(value: object, children: Mapping[Key, PyTree]) -> str | list[Key]:
    if isinstance(value, list | tuple) and not any(isinstance(key, str) for key in children):
        return "list" if isinstance(value, list) else "tuple"
    if isinstance(value, OrderedDict):
        return "ordered" if all(map(is_numeric, children.values())) else [*children]
    return "dict"


def _stacked(value: PyTree) -> tuple[tuple[int, ...], object] | None:
    """The shape of the one array that a value makes without loss, and the dtype that it needs."""
    if not isinstance(value, list | tuple):
        if children_of(value) is not None or value is None:
            return None
        shape = tuple(getattr(value, "shape", ()))
        return shape, str(getattr(value, "dtype", "")) if shape else None
    if value and {*map(type, value)} <= {float, int, bool}:
        return (len(value),), None
    items = list(map(_stacked, value))
    shapes = {shape for shape, _ in filter(None, items)}
    dtypes = {dtype for _, dtype in filter(None, items) if dtype}
    if None in items or len(shapes) != 1 or len(dtypes) > 1:
        return None
    return (len(value), *shapes.pop()), next(iter(dtypes), None)


def _holds_arrays(value: PyTree) -> bool:
    if isinstance(value, list | tuple):
        return _holds_arrays(value[0])
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def _sequences(value: PyTree, path: KeyPath) -> Outline:
    if not isinstance(value, list | tuple):
        return []
    inner = [each for at, item in enumerate(value) for each in _sequences(item, (*path, at))]
    return [(path, "list" if isinstance(value, list) else "tuple"), *inner]


def map_leaves(function: Callable[[PyTree], object], tree: PyTree) -> PyTree:
    """`jax.tree.map`, without loading JAX for the usual containers of arrays."""
    if type(tree) is dict or isinstance(tree, UserDict):  # such as a tokeniser's batch
        return type(tree)({key: map_leaves(function, part) for key, part in tree.items()})
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, part) for part in tree)
    if isinstance(tree, np.ndarray | str) or is_torch(tree):
        return function(tree)
    return import_module("jax").tree.map(function, tree)


def leaves_of(tree: PyTree) -> list[PyTree]:
    found: list[PyTree] = []
    map_leaves(found.append, tree)
    return found
