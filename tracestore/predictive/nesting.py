"""A draw's variables in the containers that they were written in."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from tracestore._utils.aliases import PyTree, Shape
from tracestore._utils.trees import Key, KeyPath, Outline, dotted
from tracestore.store.read.omitted import NotKept


class Place(NamedTuple):
    """A variable, or the part of it that was one item of a tuple or a list."""

    name: str
    at: tuple[int, ...] = ()


type Get = Callable[[Place], PyTree]


def skeleton(
    paths: Mapping[str, KeyPath],
    shapes: Mapping[str, Shape],
    outline: Outline,
    unkept: Mapping[Hashable, NotKept],
) -> PyTree:
    """A draw with a `Place` for each value. Variables may have been added or left out since."""
    kinds, root = dict(outline), dict[Key, PyTree]()

    def holder(path: KeyPath) -> dict[Key, PyTree] | None:
        node = root
        for key in path:
            node = node.setdefault(key, {})
            if not isinstance(node, dict):
                return None
        return node

    for name, path in sorted(paths.items(), key=lambda pair: len(pair[1]) > 1):
        parent = holder(path[:-1])
        if parent is None:  # a variable has the name of its container
            root[name] = Place(name)
        else:
            parent[path[-1]] = Place(name)
    for path in kinds:
        holder(path)

    def built(node: PyTree, path: KeyPath) -> PyTree:
        kind = kinds.get(path)
        if isinstance(node, Place):
            shape = shapes[node.name][len(node.at) :]
            if kind not in ("list", "tuple") or not shape:
                return node
            node = {at: Place(node.name, (*node.at, at)) for at in range(shape[0])}
        if kind in ("none", "unkept") and not node:
            return unkept.get(dotted(path))
        items = {key: built(child, (*path, key)) for key, child in node.items()}
        if {*items} == {*range(len(items))} and (kind in ("list", "tuple") or (items and not kind)):
            return (tuple if kind == "tuple" else list)(items[at] for at in range(len(items)))
        if isinstance(kind, list):
            return OrderedDict({key: items[key] for key in kind if key in items} | items)
        return OrderedDict(items) if kind == "ordered" else items

    written = {path[0]: root[path[0]] for path in paths.values() if path[0] in root}
    return built(written | root, ())


def filled(tree: PyTree, get: Get, on_demand: bool = False) -> PyTree:
    """A skeleton with its values. With `on_demand`, a dict gets one only when asked for it."""
    if isinstance(tree, Place):
        return get(tree)
    if isinstance(tree, dict) and on_demand:
        return _OnDemand(tree, get)
    if isinstance(tree, dict):
        return type(tree)({key: filled(child, get) for key, child in tree.items()})
    if isinstance(tree, list | tuple):
        return type(tree)([filled(child, get, on_demand) for child in tree])
    return tree


class _OnDemand(Mapping[Key, PyTree]):
    def __init__(self, tree: dict[Key, PyTree], get: Get) -> None:
        self._tree, self._get = tree, get

    def __getitem__(self, key: Key) -> PyTree:
        return filled(self._tree[key], self._get, on_demand=True)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)
