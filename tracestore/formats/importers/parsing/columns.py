"""Flat column names, such as `z.2.1.real` or `theta[a, 1]`, as variables with shapes."""

import math
import re
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tracestore.errors import InvalidInputError
from tracestore.formats.importers import limits
from tracestore.formats.importers.limits import check_limit
from tracestore.formats.importers.parsing.spelling import INTEGER, parts_of, typed_labels, unescaped
from tracestore.store.format.schema import PADDED

_STAN_COLUMN = re.compile(r"([^\W\d]\w*)((?:[.:][0-9]+)*)(?:\.(real|imag))?")
_STAN_INDEX = re.compile(r"\.([0-9]+)")
# Part of an array gets NaN for the rest, unless that would make it so many times larger.
_MOST_FILLING = 16
_STATS: dict[str, tuple[str, type | None]] = {
    "lp__": ("lp", None),
    "energy__": ("energy", None),
    "accept_stat__": ("acceptance_rate", None),
    "stepsize__": ("step_size", None),
    "treedepth__": ("tree_depth", int),
    "tree_depth__": ("tree_depth", int),
    "iteration__": ("iteration", int),
    "n_leapfrog__": ("n_steps", int),
    "n_steps__": ("n_steps", int),
    "divergent__": ("diverging", bool),
    "n_divergent__": ("diverging", bool),
    "diverging__": ("diverging", bool),
    "reached_max_treedepth__": ("reached_max_treedepth", bool),
}


class Block(NamedTuple):
    """Consecutive draws of one chain, in the order of `Writer.extend`'s arguments."""

    values: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    warmup: bool = False


class Element(NamedTuple):
    """What one column holds."""

    position: int
    variable: str
    labels: tuple[Any, ...]
    part: str | None  # "real" or "imag"


class Target(NamedTuple):
    """What a variable's columns are stored as."""

    name: str
    is_stat: bool
    dtype: Any = None  # if it is known
    is_exact: bool = False  # whether the cells have the bits of 64-bit integers


@dataclass
class Columns:
    """Where each variable's values lie in a row. Names that end in `__` are sampler statistics."""

    where: str
    # In the variable's shape, then 1 for real or 2 for complex. An element with no column has -1.
    positions: dict[str, np.ndarray] = field(default_factory=dict)
    targets: dict[str, Target] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)  # the variables that have such elements
    coords: dict[str, Any] = field(default_factory=dict)
    dims: dict[str, list[str]] = field(default_factory=dict)
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)  # by group and variable

    def split(self, rows: np.ndarray, warmup: bool = False) -> Block:
        block = Block({}, {}, warmup)
        for key, (name, is_stat, dtype, is_exact) in self.targets.items():
            positions = self.positions[key]
            values = rows.take(positions, axis=1)
            if key in self.partial:
                values[:, positions < 0], dtype = np.nan, None
            values = (values.view(complex) if positions.shape[-1] == 2 else values)[..., 0]
            if dtype is not None:
                values = values.view(dtype) if is_exact else self._cast(key, values, dtype)
            (block.stats if is_stat else block.values)[name] = values
        return block

    def _cast(self, key: str, values: np.ndarray, dtype: Any) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            cast = values.astype(dtype, copy=False)
        if cast.dtype.kind in "biu" and not np.array_equal(cast, values):
            raise InvalidInputError(
                f"{self.where}: {key!r} is of type {cast.dtype}, but has an empty cell or a value "
                "that it cannot have. Check that the columns match their names."
            )
        return cast

    def name_dims(self, variable: str, dims: list[str]) -> None:
        """Give its numbered axes these names, unless another variable has other labels for one."""
        labels = [self.coords.get(f"{variable}_dim_{axis}", ()) for axis in range(len(dims))]
        pairs = list(zip(dims, labels, strict=True))
        if all(len(own) and list(self.coords.get(dim, own)) == list(own) for dim, own in pairs):
            self.dims[variable] = dims
            self.coords |= pairs


def target_of(name: str) -> Target:
    if known := _STATS.get(name.lower()):
        return Target(known[0], True, known[1])
    return Target(unescaped(name[:-2] if is_stat(name) else name), is_stat(name))


def is_stat(name: str) -> bool:
    return name.endswith("__") and len(name) > 2


def stan_columns(names: Iterable[str], where: str) -> Columns:
    elements = (_stan_element(position, name, where) for position, name in enumerate(names))
    columns, variables = _gather(elements, where)
    for name, variable in variables.items():
        if any(min(axis) != 1 or max(axis) != len(axis) for axis in variable.axes):
            raise InvalidInputError(
                f"{where}: the indices of {name!r} do not run from 1 without a gap. "
                "Restore the missing columns, or remove all of this variable's."
            )
        order = np.ix_(*(np.argsort(list(axis)) for axis in variable.axes))
        columns.positions[name] = variable.positions(name, where)[order]
    return columns


def _stan_element(position: int, name: str, where: str) -> Element:
    """`a.2:1.3` is element (2, 3) of `a:1`, the first member of an array of tuples."""
    check_limit(where, "a column name's length", len(name), limits.MAX_NAME_CHARACTERS)
    match = _STAN_COLUMN.fullmatch(name)
    if match is None:
        raise InvalidInputError(
            f"{where}: {name[:60]!r} is not the name of a Stan column, such as theta.1.2. "
            "Check that the file has its line of column names."
        )
    variable, steps, part = match.groups()
    if ":" in steps:
        check_limit(where, "the depth of a tuple", steps.count(":"), limits.MAX_TUPLE_DEPTH)
        variable += _STAN_INDEX.sub("", steps)
    return Element(position, variable, tuple(map(int, _STAN_INDEX.findall(steps))), part)


def labelled_columns(names: Mapping[int, str], where: str) -> Columns:
    """From names by position, such as `theta[a, 1]`. Any other name is a scalar.

    Labels keep their order, and whole numbers are sorted.
    """
    grouped: dict[str, list[Element]] = {}
    for position, name in names.items():
        check_limit(where, "a column name's length", len(name), limits.MAX_NAME_CHARACTERS)
        if not name:
            raise InvalidInputError(f"{where}: a column has no name. Name it, or remove it.")
        base, inside, part = parts_of(name)
        written = () if inside is None else inside.replace("][", ",").split(",")  # Julia: `x[1][2]`
        grouped.setdefault(base, []).append(Element(position, base, tuple(written), part))
    columns, variables = _gather(chain.from_iterable(map(_on_axes, grouped.values())), where)
    for name, variable in variables.items():
        positions, target = variable.positions(name, where, may_have_gaps=True), target_of(name)
        for number, axis in enumerate(variable.axes):
            labels, dim = typed_labels(list(axis)), f"{target.name}_dim_{number}"
            if all(map(INTEGER.fullmatch, axis)):
                positions, labels = positions.take(np.argsort(labels), number), sorted(labels)
            columns.coords[dim] = columns.coords.get(dim, labels) if target.is_stat else labels
        columns.positions[name] = positions
        if (positions < 0).any():
            columns.partial.add(name)
            columns.attrs.setdefault("posterior", {})[target.name] = {PADDED: 1}
    return columns


def _on_axes(elements: list[Element]) -> list[Element]:
    """One variable's columns, once it is settled which of their commas divide axes."""
    written = [element.labels for element in elements]
    rank = min(map(len, written))
    if not rank:
        return elements
    shortest = (map(str.strip, labels) for labels in written if len(labels) == rank)
    known = [set(axis) for axis in zip(*shortest, strict=True)]
    is_numbered = all(INTEGER.fullmatch(label) for axis in known for label in axis)

    def fitted(labels: tuple[str, ...]) -> tuple[str, ...] | None:
        """A label holds the surplus commas if those beside it are labels of other columns."""
        extra = len(labels) - rank
        if not extra or all(INTEGER.fullmatch(label.strip()) for label in labels):
            return tuple(map(str.strip, labels))
        ways = []
        for axis in range(min(rank, limits.MAX_INDICES)):
            end = axis + extra + 1
            way = tuple(map(str.strip, (*labels[:axis], ",".join(labels[axis:end]), *labels[end:])))
            if all(way[other] in known[other] for other in range(rank) if other != axis):
                ways.append(way)
        return ways[0] if len(ways) == 1 else None

    found = [labels for labels in map(fitted, written) if labels]
    sizes, count = [len(set(axis)) for axis in zip(*found, strict=False)], len(set(found))
    is_unrelated = not is_numbered and count > 1 and all(size == count for size in sizes)
    if len(found) < len(written) or is_unrelated or math.prod(sizes) > _MOST_FILLING * count:
        found = [(",".join(labels).strip(),) for labels in written]
    return [each._replace(labels=own) for each, own in zip(elements, found, strict=True)]


class _Variable:
    """The columns of one variable, as they are met."""

    def __init__(self, first: Element) -> None:
        self.axes: list[dict[Any, int]] = [{} for _ in first.labels]  # each label's place
        self.is_complex = first.part is not None
        self.entries = array("i")  # for each column: its places, its part and its position

    def add(self, element: Element, where: str) -> None:
        if len(element.labels) != len(self.axes) or (element.part is not None) != self.is_complex:
            raise InvalidInputError(
                f"{where}: the columns of {element.variable!r} differ in their number of indices, "
                "or mix real and complex values. Rename those that belong to another variable."
            )
        for axis, label in zip(self.axes, element.labels, strict=True):
            self.entries.append(axis.setdefault(label, len(axis)))
        self.entries.extend((element.part == "imag", element.position))

    def positions(self, name: str, where: str, may_have_gaps: bool = False) -> np.ndarray:
        shape = (*map(len, self.axes), 1 + self.is_complex)
        *places, positions = np.asarray(self.entries).reshape(-1, len(shape) + 1).T
        if may_have_gaps or math.prod(shape) == len(positions):  # before anything is allocated
            arranged = np.full(shape, -1, np.intp)
            arranged[tuple(places)] = positions
            if np.count_nonzero(arranged >= 0) == len(positions):
                return arranged
        raise InvalidInputError(
            f"{where}: {name!r} has {len(positions)} columns, which do not fill its shape "
            f"{shape[:-1]} exactly once. Look for a repeated or missing column."
        )


def _gather(elements: Iterable[Element], where: str) -> tuple[Columns, dict[str, _Variable]]:
    """Columns that have their targets, and what their positions are made from."""
    variables: dict[str, _Variable] = {}
    for element in elements:
        if element.variable not in variables:
            check_limit(where, "the number of variables", len(variables) + 1, limits.MAX_VARIABLES)
            check_limit(where, "a column's number of axes", len(element.labels), limits.MAX_INDICES)
            variables[element.variable] = _Variable(element)
        variables[element.variable].add(element, where)
    if all(map(is_stat, variables)):
        raise InvalidInputError(
            f"{where}: no column holds a variable, so there is nothing to keep."
        )
    targets, owners = {name: target_of(name) for name in variables}, dict[tuple[str, bool], str]()
    for name, target in targets.items():
        if (other := owners.setdefault((target.name, target.is_stat), name)) != name:
            raise InvalidInputError(
                f"{where}: {other!r} and {name!r} both hold {target.name!r}. Remove one."
            )
    return Columns(where, targets=targets), variables
