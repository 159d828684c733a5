"""The draws that a function is mapped over, read a block of draws at a time."""

import copy
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import xarray as xr

from tracestore._utils.aliases import PyTree
from tracestore._utils.heap import Trimmer
from tracestore._utils.scheduling import cores
from tracestore._utils.sizes import check_fits
from tracestore._utils.tensors import aligned
from tracestore._utils.trees import dotted
from tracestore._utils.workers import Pool
from tracestore.errors import InvalidInputError
from tracestore.predictive.aliases import Arrays
from tracestore.predictive.nesting import Place, skeleton
from tracestore.stats.aliases import Data
from tracestore.stats.engine.blocks import LARGEST_BLOCK
from tracestore.stats.inputs import importance
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.format.schema import BASE, LOG_WEIGHT, OUTLINE, POINT, SAMPLE_DIMS
from tracestore.store.read.lazy import Selection, is_constant, selection_of
from tracestore.store.read.omitted import unkept
from tracestore.store.read.picking import by_sample
from tracestore.store.read.weights import Weights, is_weighted

type Edges = Sequence[int]  # from 0 to the length of an axis
type Read = Callable[..., np.ndarray]  # as `Posterior.read`

readers = Pool(min(8, cores()))


def checked_draws(draws: int, chains: int = 1) -> int:
    if not isinstance(draws, int | np.integer) or draws < 1:
        raise InvalidInputError(f"draws={draws!r} must be a whole number, 1 or more.")
    check_fits(32 * chains * int(draws), f"The numbers of draws={draws:,} alone")
    return int(draws)


class Posterior:
    """A group's variables, with what is known of them before any is read.

    Attributes:
        blanks: The names that held None.
        fixed: The variables that were stored once, as they never change.
        bases: Digests of the weights that each sampler had, and did not append.
    """

    def __init__(self, dataset: xr.Dataset) -> None:
        if not all(dataset.sizes.get(dim) for dim in SAMPLE_DIMS):
            raise InvalidInputError(
                f"There are no chains and draws to map over: the sizes are {dict(dataset.sizes)}. "
                "To choose one, keep its dimension, as in isel(draw=[3])."
            )
        self.attrs = dict(dataset.attrs)
        self.shape = dataset.sizes["chain"], dataset.sizes["draw"]
        self.sample_coords = {dim: dataset[dim].values for dim in SAMPLE_DIMS}
        self.draw_encoding = dict(dataset["draw"].encoding)  # says which draws these are
        self.is_weighted = is_weighted(dataset)
        known = [POINT, LOG_WEIGHT] if self.is_weighted else [POINT]
        self.point_coords = {name: dataset.variables[name] for name in known if name in dataset}
        self.coords = {str(d): dataset.indexes[d] for d in dataset.dims if d in dataset.indexes}
        found = {
            str(name): by_sample(variable)
            for name, variable in dataset.data_vars.variables.items()
            if set(SAMPLE_DIMS) <= set(variable.dims)
        }
        self.shapes = {name: variable.shape[2:] for name, variable in found.items()}
        self.dtypes = {name: variable.dtype for name, variable in found.items()}
        paths = {
            name: tuple(json.loads(variable.attrs.get("nested_path", "[]"))) or (name,)
            for name, variable in found.items()
        }
        outline = [((*path,), kind) for path, kind in json.loads(dataset.attrs.get(OUTLINE, "[]"))]
        self.unkept = unkept(dataset)
        self.skeleton = skeleton(paths, self.shapes, outline, self.unkept)
        self.blanks = {dotted(path) for path, kind in outline if kind == "none"}
        self.fixed = {name for name, variable in found.items() if is_constant(variable)}
        self._fixed_values: Arrays = {}
        self.trim = Trimmer(self.draw_bytes(self.shapes))
        self.bases = [{*x.split()} for name, x in self.attrs.items() if str(name).startswith(BASE)]
        self._sources = {
            name: selection_of(variable) or variable for name, variable in found.items()
        }

    @classmethod
    def of(cls, data: Data, group: str = "posterior") -> "Posterior":
        with DrawSet.of(data, group) as draws:
            if not draws.is_weighted or is_weighted(draws.dataset):
                return cls(draws.dataset)
            importance.warn_of_doubts(Weights.of(draws.counted), draws.counted)
            return cls(draws.equal)

    @classmethod
    def empty(cls, draws: int) -> "Posterior":
        """One chain without variables, for functions that need only their keys."""
        return cls(xr.Dataset(coords={"chain": [0], "draw": np.arange(checked_draws(draws))}))

    def draw_bytes(self, names: Iterable[str]) -> int:
        """The bytes of one draw of these variables. Fixed ones cost nothing."""
        moving = (name for name in names if name not in self.fixed)
        return sum(math.prod(self.shapes[name]) * self.dtypes[name].itemsize for name in moving)

    def edges(self, name: str | None) -> tuple[Edges, Edges]:
        """Where a variable's chunks end along chains and draws."""
        source, found = self._sources.get(name or ""), list[Edges]()
        for axis, size in enumerate(self.shape):
            if isinstance(source, Selection):
                found.append(source.edges(axis))
            elif chunks := getattr(source, "chunks", None):
                found.append([0, *itertools.accumulate(filter(None, chunks[axis]))])
            else:
                found.append(range(size + 1))
        return found[0], found[1]

    def part(self, chain: int, draws: np.ndarray) -> Self:
        """Some draws of one chain, by position."""
        key: tuple[slice | np.ndarray, ...] = slice(chain, chain + 1), draws
        part = copy.copy(self)
        part.shape = 1, len(draws)
        part.sample_coords = {
            dim: self.sample_coords[dim][index] for dim, index in zip(SAMPLE_DIMS, key, strict=True)
        }
        part._sources = {
            name: source.select(key) if isinstance(source, Selection) else source[key]
            for name, source in self._sources.items()
        }
        return part

    def constant(self, name: str) -> object:
        """A scalar's value if it never changes, or else None."""
        values = self.read(name, slice(None), slice(None))
        return values.flat[0].item() if (values == values.flat[0]).all() else None

    def fixed_value(self, name: str) -> np.ndarray:
        return self.read(name, slice(1), slice(1))[0, 0, ...]

    def are_tied(self, one: str, other: str) -> bool:
        """Whether two variables are one array, or at least equal in each chain's last draw."""
        sources = self._sources[one], self._sources[other]
        arrays = [each.array for each in sources if isinstance(each, Selection)]
        if len(arrays) == 2 and len({(each.uid, each.spec.key) for each in arrays}) == 1:
            return True
        ends = ((slice(at, at + 1), slice(-1, None)) for at in range(self.shape[0]))
        return all(np.array_equal(self.read(one, *x), self.read(other, *x), True) for x in ends)

    def repeated(self, name: str, draws: int) -> np.ndarray:
        """A fixed variable for so many draws. It is read once."""
        if name not in self._fixed_values:
            self._fixed_values[name] = self.fixed_value(name)
        return np.broadcast_to(self._fixed_values[name], (draws, *self.shapes[name]))

    def is_stored(self, name: str) -> bool:
        """Whether a read of it gives an array that nobody else holds."""
        return isinstance(self._sources[name], Selection) and name not in self.fixed

    def read(
        self, name: str, chains: slice, draws: slice, room: np.ndarray | None = None
    ) -> np.ndarray:
        """A stored variable is read into `room`, if that is given."""
        source = self._sources[name]
        if isinstance(source, Selection):
            chosen = source.select((chains, draws))
            room = aligned(chosen.shape, self.dtypes[name]) if room is None else room
            chosen.read_into(room)
            return room
        part = source[chains, draws]
        part = part.compute(scheduler="sync") if hasattr(part, "compute") else part
        return np.asarray(part, self.dtypes[name])

    def require(self, names: Iterable[str], *, only_moving: bool = False) -> None:
        """Raise for any that the sampler had, and that was not kept."""
        for name in names:
            if name in self.unkept and (self.unkept[name].has_moments or not only_moving):
                self.unkept[name].refuse()

    def numbers(self, dim: str) -> np.ndarray:
        """What seeds a draw: its labels, so that a selection made earlier changes nothing."""
        labels = self.sample_coords[dim]
        return (labels if labels.dtype.kind in "iu" else np.arange(len(labels))).astype(np.uint32)


class DrawBlock:
    """One block. A variable is read when it is first asked for."""

    def __init__(
        self, posterior: Posterior, chains: slice, draws: slice, read: Read | None = None
    ) -> None:
        self.posterior, self._region = posterior, (chains, draws)
        self._source = read or posterior.read
        grid = np.meshgrid(
            posterior.numbers("chain")[chains], posterior.numbers("draw")[draws], indexing="ij"
        )
        self.shape = grid[0].shape
        self.numbers = np.stack(grid, axis=-1).reshape(-1, 2)
        self.usual_length = len(self)  # of its pass's blocks, which share one compiled program
        self.arrays: Arrays = {}  # those that have been read

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            self._load(name)
        return self.arrays[name]

    def _load(self, name: str, room: np.ndarray | None = None) -> None:
        if name in self.posterior.fixed:
            self.arrays[name] = self.posterior.repeated(name, len(self))
        else:
            values = self._source(name, *self._region, room)
            self.arrays[name] = values.reshape(len(self), *values.shape[2:])
            self.arrays[name].flags.writeable = False  # the next batch needs them unchanged

    def loaded(self, names: Sequence[str]) -> Self:
        posterior = self.posterior
        stored = [name for name in names if posterior.is_stored(name) and name not in self.arrays]
        if posterior.draw_bytes(stored) > LARGEST_BLOCK:  # too large for a block on each core
            rooms = dict(self._rooms(stored))
            readers.map(lambda name: self._load(name, rooms[name]), stored)
            posterior.trim()
        for name in names:
            self[name]
        return self

    def _rooms(self, names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        """One allocation goes back to the system. Of many, each thread would keep its own."""
        sizes = [len(self) * self.posterior.draw_bytes([name]) for name in names]
        starts = [0, *itertools.accumulate(size + -size % 64 for size in sizes)]
        whole = aligned((starts[-1],), np.dtype(np.uint8))
        for name, start, size in zip(names, starts, sizes, strict=False):
            room = whole[start : start + size].view(self.posterior.dtypes[name])
            yield name, room.reshape(*self.shape, *self.posterior.shapes[name])

    def value(self, row: int, place: Place) -> np.ndarray:
        return self[place.name][row, *place.at]

    def taken(self, row: int, place: Place) -> np.ndarray:
        """A value that is asked for only once, and so need not be copied to be written to."""
        index: PyTree = row, *place.at, ...  # the dots keep a scalar an array
        value = self[place.name][index]
        if self.posterior.is_stored(place.name):
            value.flags.writeable = True
        return value
