"""Dask arrays over stored ones, with slicing and rechunking pushed down into the read."""

import hashlib
import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.core import getter_nofancy, graph_from_arraylike, normalize_chunks
from dask.array.slicing import normalize_index
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from xarray.backends import BackendArray
from xarray.core import indexing

from tracestore._utils.aliases import Shape
from tracestore.store.format.arrays import Indices, StoredArray
from tracestore.store.format.planner import COLUMN_BYTES, tile
from tracestore.store.format.provenance import DRAWS_TASK, READ_TASK
from tracestore.store.format.schema import ROUNDED_FROM, SAMPLE_DIMS
from tracestore.store.read.loading import Chunks, LazyArray
from tracestore.store.read.stacking import is_orthogonal

READ_BYTES = "tracestore_read_bytes"  # among the annotations of a view's layer of the graph
# By the kind of a stored type, the types that `keep` may have rounded to it.
_ROUNDABLE: dict[str, tuple[str, ...]] = {"f": ("float32", "float64"), "c": ("complex128",)}
_ROUNDABLE["i"] = _ROUNDABLE["u"] = ("int16", "int32", "int64", "uint16", "uint32", "uint64")


@dataclass(frozen=True)
class Selection:
    """Part of a stored array, in the form that `dask.array.from_array` reads."""

    array: StoredArray
    index: tuple[Indices | int, ...]  # an int drops its axis
    is_widened: bool = True  # rounded draws come in the type that their sampler gave

    @property
    def axes(self) -> list[int]:
        return [axis for axis, indices in enumerate(self.index) if not isinstance(indices, int)]

    @property
    def every_axis(self) -> tuple[Indices, ...]:
        """The index, with no axis dropped."""
        return tuple(range(i, i + 1) if isinstance(i, int) else i for i in self.index)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(indices) for indices in self.index if not isinstance(indices, int))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        stored = np.dtype(self.array.spec.dtype)
        given = self.array.spec.attrs.get(ROUNDED_FROM)
        # xarray also copies the attribute to what is computed from the draws, such as a mask.
        if self.is_widened and given in _ROUNDABLE.get(stored.kind, ()):
            return max(stored, np.dtype(given), key=lambda dtype: dtype.itemsize)
        return stored

    @property
    def stored_chunks(self) -> tuple[int, ...]:
        return tuple(self.array.spec.chunks[axis] for axis in self.axes)

    @property
    def files(self) -> tuple[int, ...]:
        """About how many of its indices one file holds along each axis."""
        steps = (abs(getattr(self.index[axis], "step", 1)) for axis in self.axes)
        shards = self.array.spec.shards
        return tuple(-(-shards[axis] // step) for axis, step in zip(self.axes, steps, strict=True))

    @property
    def read_bytes(self) -> int:
        """The size of all chunks that it touches, as each is read whole."""
        spec = self.array.spec
        size = np.dtype(spec.dtype).itemsize
        for indices, chunk, length in zip(self.index, spec.chunks, spec.shape, strict=True):
            if isinstance(indices, range) and indices.step == 1:
                touched = (indices.stop - 1) // chunk - indices.start // chunk + 1
            else:
                touched = len(np.unique(np.asarray(indices) // chunk))
            size *= touched * min(chunk, length or chunk)  # the records have the number of draws
        return size

    def edges(self, axis: int) -> list[int]:
        """Where one stored chunk gives way to another along an axis, and both of its ends."""
        index: Any = self.index[self.axes[axis]]
        chunk = self.stored_chunks[axis]
        if isinstance(index, range) and index.step == 1:
            return [0, *range(chunk - index.start % chunk, len(index), chunk), len(index)]
        return [0, *(np.flatnonzero(np.diff(np.asarray(index) // chunk)) + 1).tolist(), len(index)]

    def select(self, key: tuple[Any, ...]) -> "Selection":
        index: list[Any] = list(self.index)
        for axis, part in zip(self.axes, key, strict=False):
            indices = index[axis]
            if isinstance(part, np.ndarray) and isinstance(indices, range):
                index[axis] = indices.start + indices.step * part.astype(np.int64)
            elif isinstance(part, slice | np.ndarray):
                index[axis] = indices[part]
            else:
                index[axis] = int(indices[part])
        return Selection(self.array, tuple(index), self.is_widened)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self[()]

    def __getitem__(self, key: Any) -> np.ndarray:
        chosen = self.select(key if isinstance(key, tuple) else (key,))
        values = self.array.read(chosen.every_axis)
        return values.reshape(chosen.shape).astype(self.dtype, copy=False)

    def read_into(self, out: np.ndarray) -> None:
        dropped = [axis for axis, each in enumerate(self.index) if isinstance(each, int)]
        target = np.expand_dims(out, tuple(dropped))
        if (found := self.array.read(self.every_axis, target)) is not target:
            target[...] = found


class StoredView(LazyArray):
    """Any slice or rechunking of a view is a view, which reads only the chunks that it needs."""

    _selection: Selection
    _view_name: str

    @cached_property
    def dask(self) -> HighLevelGraph:
        """Made when asked for: most views are only sliced again, or read without a graph."""
        name, selection = self._view_name, self._selection
        if self.npartitions > 1:
            graph = graph_from_arraylike(
                selection, self.chunks, self.shape, name, getter_nofancy, asarray=False
            )
        else:
            key = name, *[0] * self.ndim
            read = Task(key, selection.__getitem__, (), _data_producer=True)
            graph = HighLevelGraph({name: MaterializedLayer({key: read})}, {name: set()})
        graph.layers[name].collection_annotations = {READ_BYTES: selection.read_bytes}
        return graph

    @property
    def stored_chunks(self) -> tuple[int, ...]:
        """The stored chunk shape. Blocks with edges on its multiples read each byte once."""
        return self._selection.stored_chunks

    @property
    def chains_a_chunk(self) -> int:
        spec = self._selection.array.spec
        return spec.chunks[0] if spec.dims[:2] == SAMPLE_DIMS else 1

    @property
    def selection(self) -> Selection | None:
        """Indexing this reads at once, without a graph."""
        return self._selection if self._is_unchanged else None

    @property
    def _is_unchanged(self) -> bool:
        # Assignment gives a dask array a new graph in place.
        return self.name == self._view_name

    def __getitem__(self, key: Any) -> da.Array:
        key = key if isinstance(key, tuple) else (key,)
        if not self._is_unchanged or not is_orthogonal(key):
            return super().__getitem__(key)
        key = normalize_index(key, self.shape)
        chunks = tuple(
            _selected_chunks(sizes, part)
            for sizes, part in zip(self.chunks, key, strict=True)
            if isinstance(part, slice | np.ndarray)
        )
        return _view(self._selection.select(key), chunks)

    def rechunk(self, chunks: Any = "auto", *args: object, **kwargs: object) -> da.Array:
        if not self._is_unchanged or args or any(kwargs.values()) or not self.size:
            return super().rechunk(chunks, *args, **kwargs)
        if isinstance(chunks, dict):
            by_axis = {axis % self.ndim: size for axis, size in chunks.items()}
            chunks = [by_axis.get(axis) for axis in range(self.ndim)]
        if isinstance(chunks, tuple | list) and len(chunks) == self.ndim:
            pairs = zip(chunks, self.chunks, strict=True)
            chunks = tuple(old if new is None else new for new, old in pairs)
        sizes = normalize_chunks(chunks, self.shape, dtype=self.dtype, previous_chunks=self.chunks)
        return _view(self._selection, sizes)

    def copy(self) -> da.Array:
        return _view(self._selection, self.chunks) if self._is_unchanged else super().copy()


def selection_of(variable: xr.Variable) -> Selection | None:
    """What a variable reads, if it is a stored one or a part of one."""
    view = variable.data if variable.chunks is not None else None
    return view.selection if isinstance(view, StoredView) else None


def is_constant(variable: xr.Variable) -> bool:
    """Whether it is a frozen variable, or a part of one, with the same values in all its draws."""
    selection = selection_of(variable)
    if selection is None or selection.array.spec.dims[:2] != SAMPLE_DIMS:
        return False
    return bool(selection.array.same_in(*selection.every_axis[:2]))


def as_stored(variable: xr.Variable) -> xr.Variable:
    """Rounded draws in their narrow type, for a copy of them or for kernels that sum in float64."""
    selection = selection_of(variable)
    if selection is None or selection.dtype.name != variable.attrs.get(ROUNDED_FROM):
        return variable
    narrow: Any = _view(replace(selection, is_widened=False), variable.data.chunks)
    return variable.copy(deep=False, data=narrow)


def lazy_view(array: StoredArray, index: tuple[Indices | int, ...]) -> StoredView:
    selection = Selection(array, index)
    samples = 2 if array.spec.dims[:2] == SAMPLE_DIMS else 0
    stored = selection.stored_chunks
    return _view(selection, _blocks(selection.shape, stored, samples, selection.dtype))


@lru_cache(256)  # a run's many variables have few shapes
def _blocks(whole: Shape, stored: Shape, samples: int, dtype: np.dtype) -> Chunks:
    """Blocks that hold whole sample dimensions and as many stored chunk columns as fit."""
    shape, unit = whole[samples:], stored[samples:]
    width = COLUMN_BYTES // max(1, math.prod(whole[:samples]) * dtype.itemsize)
    if math.prod(unit) > 4 * width:
        block = tile(unit, 4 * width)  # reading a chunk twice beats not fitting in memory
    else:
        block = tile(shape, width // math.prod(unit), unit)
    return normalize_chunks((-1,) * samples + block, whole)


@dataclass(frozen=True)
class _Joined(StoredArray):
    """Parts of several runs, end to end along one axis."""

    parts: tuple[Selection, ...] = ()
    axis: int = 0

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(part.shape[self.axis] for part in self.parts)])

    def same_in(self, chains: Indices, draws: Indices) -> tuple[str, ...] | None:
        if self.axis > 1 or any(len(part.index) != part.ndim for part in self.parts):
            return None
        found = {(part.array.same_in(*part.index[:2]), repr(part.index[2:])) for part in self.parts}  # type: ignore[arg-type]
        return found.pop()[0] if len(found) == 1 else None

    def read(
        self, index: tuple[Indices, ...] | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        index = tuple(map(range, self.spec.shape)) if index is None else index
        result = np.empty(tuple(map(len, index)), self.spec.dtype) if out is None else out
        key, wanted = list(map(as_key, index)), np.asarray(index[self.axis], int)
        owners = self._starts.searchsorted(wanted, "right") - 1
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            key[self.axis], where = as_key(wanted[places] - self._starts[owner]), as_key(places)
            chosen = self.parts[owner].select(tuple(key))
            target = (*[slice(None)] * self.axis, where)
            if isinstance(where, slice):
                chosen.read_into(result[target])
            else:
                result[target] = chosen[()]
        return result


def as_key(indices: Indices) -> slice | np.ndarray:
    """Consecutive indices as a slice, which is read without being gathered."""
    if isinstance(indices, range) and indices.step > 0:
        return slice(indices.start, indices.stop, indices.step)
    indices = np.asarray(indices, int)
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


def joined_view(parts: Sequence[Selection], axis: int, like: xr.Variable) -> StoredView:
    """A view of the parts, which dask's own concatenation would read in whole blocks."""
    first = parts[0].array
    is_alike = len({(part.array.spec.dtype, part.dtype) for part in parts}) == 1
    spec = replace(
        first.spec,
        dims=tuple(map(str, like.dims)),
        shape=like.shape,
        chunks=parts[0].stored_chunks,
        shards=parts[0].files,
        dtype=first.spec.dtype if is_alike else like.dtype.name,
        attrs={ROUNDED_FROM: like.dtype.name},
        uid="",
    )
    array = _Joined(first.source, first.group, uuid.uuid4().hex, spec, parts=(*parts,), axis=axis)
    return lazy_view(array, tuple(map(range, like.shape)))


class _OnDemand(BackendArray):
    def __init__(self, selection: Selection) -> None:
        self._selection, self.shape, self.dtype = selection, selection.shape, selection.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(
            key, self.shape, support, self._selection.__getitem__
        )


def on_demand(array: StoredArray) -> indexing.MemoryCachedArray:
    """Read when used, without dask: ArviZ handles a model's data as if it were in memory."""
    whole = _OnDemand(Selection(array, tuple(map(range, array.spec.shape))))
    return indexing.MemoryCachedArray(indexing.LazilyIndexedArray(whole))


def _view(selection: Selection, chunks: Chunks) -> StoredView:
    array = selection.array
    index = [i.tolist() if isinstance(i, np.ndarray) else i for i in selection.index]
    identity = str(array.source.path), array.uid, array.group, array.spec.key
    tags = [history[-1].tag for history in array.histories.values()]
    prefix = DRAWS_TASK if array.spec.role == "draws" else READ_TASK
    # dask's own `tokenize` and constructor would take most of the time to open a run.
    text = repr((identity, hash(tuple(tags)), index, chunks, selection.is_widened))
    view = object.__new__(StoredView)
    view._name = view._view_name = prefix + hashlib.blake2s(text.encode()).hexdigest()[:32]
    view._selection, view._chunks = selection, chunks
    view.__dict__["shape"] = selection.shape  # dask's own way leaves entries in a global cache
    view._meta = np.empty((0,) * len(chunks), selection.dtype)
    return view


def _selected_chunks(sizes: tuple[int, ...], part: slice | np.ndarray) -> tuple[int, ...]:
    edges = np.cumsum((0, *sizes))
    chosen = range(edges[-1])[part] if isinstance(part, slice) else part
    if isinstance(chosen, range) and chosen.step > 0:
        before = np.clip(-((chosen.start - edges) // chosen.step), 0, len(chosen))
    elif (np.diff(chosen) > 0).all():
        before = np.searchsorted(chosen, edges)
    else:
        return normalize_chunks(max(*sizes, 1), (len(chosen),))[0]
    return tuple(count for count in np.diff(before).tolist() if count) or (0,)
