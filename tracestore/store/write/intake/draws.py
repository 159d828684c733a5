"""A sampler's values as named arrays, checked against what the run already holds."""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from tracestore._utils.aliases import PyTree, Shape
from tracestore._utils.pieces import Region, Split, split_of, whole
from tracestore._utils.tensors import (
    first_values,
    in_pinned_memory,
    is_on_jax_gpu,
    is_torch,
    to_numpy,
)
from tracestore._utils.trees import KeyPath, Outline, walk
from tracestore.errors import InvalidInputError
from tracestore.store.format.schema import GroupSpec
from tracestore.store.write.intake.keeping import AS_MOMENTS, WHOLE, Keep

type Arrange = Callable[[str, Any, tuple[str, ...]], Any]  # a name, a value and its sample axes
type Given = Mapping[str, Leaves]  # a draw or a block, by kind

LARGE_TENSOR = 2**14  # values, for which a file of their own is no waste

_CODES = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"
_STORABLE = frozenset(map(np.dtype, _CODES))


class Leaf(NamedTuple):
    name: str
    path: KeyPath
    given: PyTree  # as it is in the tree
    values: Split  # with the sample axes that it was given
    shape: Shape  # (chain, draw, ...)
    dtype: np.dtype  # as it can be stored
    adds: tuple[slice | None, ...]  # the index that gives a piece both sample axes
    axes: tuple[str, ...]  # the names that its own axes came with, if any

    @property
    def _leading(self) -> int:
        return len(self.values.shape) + 2 - len(self.shape)

    @property
    def regions(self) -> list[Region]:
        """What this process holds along the variable's own axes."""
        return [region[self._leading :] for region in self.values.pieces]

    @property
    def piece(self) -> Shape:
        """The shape of what one process holds."""
        regions = self.regions or [whole(self.shape[2:])]
        first = min(regions, key=lambda region: [axis.start for axis in region])
        return tuple(map(len, first))

    @property
    def held_values(self) -> int:
        """How many of one draw this process holds."""
        return sum(math.prod(map(len, region)) for region in self.regions)

    @property
    def is_on_gpu(self) -> bool:
        return is_torch(self.given) and self.given.is_cuda

    def _part(self, region: Region) -> PyTree:
        part = self.values.part((*whole(self.values.shape[: self._leading]), *region))
        if part is None:
            raise InvalidInputError(
                f"{self.name!r} is split over the processes otherwise than at their first draw, "
                "or along its chains or draws. Give every draw the same sharding, of its own axes."
            )
        return part

    def block(self, region: Region) -> PyTree:
        """As (chain, draw, ...). A tensor stays on its device."""
        part = self._part(region)
        return (part.detach() if is_torch(part) else part)[self.adds]

    def draws(self, region: Region) -> list[PyTree]:
        """Chain after chain. Draws that are one array in memory come as one."""
        if not self._leading:
            return [self._part(region)]
        block = self.block(region)
        draws = [draw for chain in block for draw in chain]
        axes = zip(self.shape[:2], getattr(block, "strides", (1, 1)), strict=False)
        return draws[:1] if all(size == 1 or stride == 0 for size, stride in axes) else draws


def storable_dtype(name: str, dtype: np.dtype) -> np.dtype:
    if dtype in _STORABLE:
        return dtype
    if dtype.name == "bfloat16" or dtype.name.startswith("float8_"):
        return np.dtype(np.float32)
    if dtype.kind in "iufc" and dtype.newbyteorder("=") in _STORABLE:
        return dtype.newbyteorder("=")
    raise InvalidInputError(
        f"{name!r} has dtype {dtype}. Draws must be booleans, or integers, floats or complex "
        "numbers of up to 64 bits a component."
    )


class Leaves(dict[str, Leaf]):
    outline: Outline
    tree: PyTree
    given: dict[str, object]  # each leaf as it is in the tree
    names: list[str]  # with those of which nothing is kept

    def frozen(self) -> list[str]:
        """The weights that take no gradient where others do, and a network's large buffers.

        Small buffers are mostly running statistics, which would take a file at every draw.
        """
        weights = self._weights()
        if not any(each.requires_grad for each in weights.values()):
            return []
        return [
            name
            for name, leaf in self.items()
            if is_torch(leaf.given) and not leaf.given.requires_grad and leaf.shape[2:]
            if leaf.given.numel() >= (1 if name in weights else LARGE_TENSOR)
        ]

    def _weights(self) -> dict[str, PyTree]:
        return {name: x.given for name, x in self.items() if is_torch(x.given, "nn.Parameter")}

    def ties(self) -> dict[str, str]:
        """For each weight that is there under an earlier name too, that name."""
        first: dict[int, str] = {}
        found = {name: first.setdefault(id(each), name) for name, each in self._weights().items()}
        return {name: earlier for name, earlier in found.items() if earlier != name}

    def starts(self) -> dict[str, bytes]:
        """The first values of each variable that this process holds whole."""
        pieces = {name: x.values.pieces.get(whole(x.values.shape)) for name, x in self.items()}
        return {name: first_values(x).tobytes() for name, x in pieces.items() if x is not None}


def flatten(
    tree: PyTree,
    chains: int | None,
    is_block: bool,
    arrange: Arrange,
    keep: Keep | None = None,
    stored: Container[str] = (),
) -> Leaves:
    """Leaves with both sample axes. `chains` and `is_block` say which the values have.

    `stored` are the variables of the run, if it has begun.
    """
    leaves = Leaves()
    leaves.tree, leaves.given, leaves.names = tree, {}, []
    outline: Outline = []
    unkept: dict[KeyPath, None] = {}
    leading = tuple(dim for dim, is_given in [("chain", chains), ("draw", is_block)] if is_given)
    adds = (slice(None) if chains else None, slice(None) if is_block else None)
    if leading:
        _refuse_list_of_draws(tree)
    for name, path, value in walk(tree, outline, stored):
        choice = keep.of(name) if keep else WHOLE
        if choice is None or value is not None:
            leaves.names.append(name)
            if choice in (None, AS_MOMENTS):
                unkept[path] = None
        if value is None:
            continue
        if name in leaves:
            raise InvalidInputError(f"Two values would both be stored as {name!r}. Rename one.")
        leaves.given[name] = value
        if choice is None:
            continue
        value = value if is_torch(value) else arrange(name, value, leading)
        array = _as_split(name, value)
        if len(array.shape) < len(leading) or (chains and array.shape[0] != chains):
            axes = [f"{chains} chains" if dim == "chain" else "draws" for dim in leading]
            raise InvalidInputError(
                f"{name!r} has shape {array.shape}, but must start with ({', '.join(axes)})."
            )
        draws = array.shape[len(leading) - 1] if is_block else 1
        shape = chains or 1, draws, *array.shape[len(leading) :]
        own = tuple(map(str, getattr(value, "dims", ())))[len(leading) :]
        dtype = storable_dtype(name, array.dtype)
        leaves[name] = Leaf(name, path, value, array, shape, dtype, adds, own)
    # With sample axes, a sequence that was taken for one array ran along the first of them.
    stacked = {leaf.path for leaf in leaves.values()} if leading else set()
    leaves.outline = [
        (path, kind)
        for path, kind in outline
        if not any(path[:end] in stacked for end in range(len(path) + 1)) and path not in unkept
    ] + [(path, "unkept") for path in unkept if path[1:]]
    return leaves


def _as_split(name: str, value: PyTree) -> Split:
    if np.ma.is_masked(value):
        raise InvalidInputError(f"{name!r} has masked entries. Fill them first, say with NaN.")
    try:
        if split := split_of(value):
            return split
        array = to_numpy(in_pinned_memory(value) if is_on_jax_gpu(value) else value)
    except (ValueError, TypeError) as error:
        raise InvalidInputError(f"{name!r} is not an array of numbers: {error}") from error
    return Split(array.shape, array.dtype, {whole(array.shape): array})


def _refuse_list_of_draws(tree: PyTree) -> None:
    if type(tree) in (list, tuple):
        outlines = {
            repr([(path, np.shape(value)) for _, path, value in walk({0: item})]) for item in tree
        }
        if len(outlines) == 1:
            raise InvalidInputError(
                "This list may hold draws, or layers that each have many draws. Append draws one "
                'by one, or give layers a name, as in {"layers": [...]}.'
            )


def common_length(given: Given) -> int:
    lengths = {leaf.shape[1]: leaf.name for leaves in given.values() for leaf in leaves.values()}
    if len(lengths) > 1:
        found = ", ".join(f"{name!r} has {length}" for length, name in lengths.items())
        raise InvalidInputError(f"Every variable needs the same number of draws, but {found}.")
    return next(iter(lengths))


def check_conforms(leaves: Mapping[str, Leaf], group: GroupSpec | None, what: str) -> None:
    """Raise if any value could not be stored as it is."""
    specs = group.taken + group.tied if group else ()
    if len(leaves) != len(specs) or any(spec.name not in leaves for spec in specs):
        known = {spec.name for spec in specs}
        faults = [f"{spec.name!r} is missing" for spec in specs if spec.name not in leaves]
        faults += [f"{name!r} is new" for name in leaves if name not in known]
        raise InvalidInputError(
            f"Every draw needs the same {what} as the run's first, but {', '.join(faults[:10])}."
        )
    for spec in group.taken if group else ():
        leaf, spec = leaves[spec.name], spec.shown
        if leaf.shape[2:] != spec.shape[2:]:
            raise InvalidInputError(
                f"{spec.name!r} has shape {leaf.shape[2:]}, but the run stores it with "
                f"shape {spec.shape[2:]}. A variable keeps the shape of its first draw."
            )
        dtype = spec.given or spec.dtype
        if leaf.dtype != dtype and not _fits(leaf, np.dtype(dtype)):
            raise InvalidInputError(
                f"{spec.name!r} is {leaf.dtype}, which the run's {dtype} cannot hold "
                "without loss. Cast it yourself, or give the first draw the wider type."
            )
    for spec in group.tied if group else ():
        other = next(each.name for each in specs if each.key == spec.key)
        if not _are_equal(leaves[spec.name], leaves[other]):
            raise InvalidInputError(
                f"{spec.name!r} was tied to {other!r} at the run's first draw, and now differs "
                f"from it. Tie them again, or start a run with keep={{{spec.name!r}: 'draws'}}."
            )


def _are_equal(one: Leaf, other: Leaf) -> bool:
    ours, theirs = one.values.pieces, other.values.pieces
    return one.given is other.given or (
        ours.keys() == theirs.keys()
        and all(np.array_equal(to_numpy(ours[at]), to_numpy(theirs[at]), True) for at in ours)
    )


def _fits(leaf: Leaf, dtype: np.dtype) -> bool:
    given = leaf.dtype
    if not hasattr(leaf.given, "dtype"):  # Python numbers take the variable's type if they fit
        rank = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
        if rank[given.kind] > rank[dtype.kind]:
            return False
    elif not np.can_cast(given, dtype):
        return False
    elif given.kind not in "iu" or given.itemsize < 8:
        return True
    # NumPy calls int64 to float64 safe, and Python compares the two exactly.
    for values in map(to_numpy, leaf.values.pieces.values()):
        with np.errstate(all="ignore"):
            cast = values.astype(dtype)
        if not np.all((cast.astype(object) == values.astype(object)) | (cast != cast)):
            return False
    return True
