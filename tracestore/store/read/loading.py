"""A dask array whose means, selections and loading cost less than dask's own."""

import itertools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import finalize, slices_from_chunks
from dask.array.slicing import normalize_index
from dask.core import flatten
from dask.utils import IndexCallable

from tracestore._utils import scheduling
from tracestore.store.read import stacking
from tracestore.store.read.averaging import folded_mean

type Chunks = tuple[tuple[int, ...], ...]

_WORTH_THREADS = 16 * 2**20
_WORTH_PICKING = 2**20  # a smaller array is read whole before a graph of its pieces is built
_MOST_STEPS = 32  # that are done again for a part of their result
# A sampler's own float16 draws keep their type, in which these would stall or overflow.
_SUMS = {np.std, np.var, np.sum, np.cumsum, np.nanstd, np.nanvar, np.nansum, np.nancumsum}


class _ComparesEqualToDaskArray(type):
    """Makes `type(ours) == dask.array.Array` true.

    Before 2026.12, xarray refuses to compute together arrays whose types are not equal, and has
    no hook for subclasses. This can go once that is the oldest xarray that we allow.
    """

    def __eq__(cls, other: object) -> bool:
        return other is da.Array or isinstance(other, _ComparesEqualToDaskArray)

    def __hash__(cls) -> int:
        return hash(da.Array)


class _Recipe(NamedTuple):
    """How any part of an array is made from parts of its sources."""

    part: Callable[[stacking.Key], da.Array]
    sources: list[da.Array]
    names: list[str]  # its own and its sources', which an assignment changes
    steps: int


def _operator(function: Callable[..., Any], *, is_reflected: bool = False) -> Callable[..., Any]:
    """dask's own, with a result that knows how it was made."""
    name = f"__{'r' if is_reflected else ''}{function.__name__.rstrip('_')}__"

    def method(self: "LazyArray", *other: object) -> Any:
        operands = (*other, self) if is_reflected else (self, *other)
        return _elementwise(getattr(da.Array, name)(self, *other), function, operands)

    return method


class LazyArray(da.Array, metaclass=_ComparesEqualToDaskArray):
    """Subclasses must form one line: dask refuses to combine arrays of sibling classes."""

    _recipe: _Recipe | None = None
    summed_by: tuple[str, Callable[[bool], da.Array]] | None = None  # under which name, and how

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, is_reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, is_reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, is_reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, is_reflected=True)
    __truediv__ = _operator(operator.truediv)
    __rtruediv__ = _operator(operator.truediv, is_reflected=True)
    __neg__, __abs__ = _operator(operator.neg), _operator(operator.abs)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)

    @classmethod
    def of(cls, array: Any) -> Any:
        if type(array) is not da.Array:
            return array
        return cls(array.dask, array.name, array.chunks, meta=array._meta)

    @property
    def chains_a_chunk(self) -> int:
        """How many chains are read along with one. An archive's chunks have several."""
        sources = self._recipe.sources if self._recipe else []
        return max((getattr(each, "chains_a_chunk", 1) for each in sources), default=1)

    def compute(self, **options: object) -> Any:
        return super().compute(**{"scheduler": scheduling.active(), **options})

    # Results keep that `compute` and this mean. PyMC's checks after sampling are made of them.
    def __array_function__(
        self, function: object, types: object, args: tuple[Any, ...], options: dict[str, Any]
    ) -> object:
        is_plain = len(args) == 1 and {*options} <= {"axis", "dtype"} and self.dtype.kind in "biuf"
        if function in (np.mean, np.nanmean) and is_plain and self.size > 0:
            name, summed = self.summed_by or (None, None)
            summed = summed if name == self.name else None
            return LazyArray.of(folded_mean(self, function is np.nanmean, summed, **options))
        if self.dtype == np.float16 and function in _SUMS and len(args) < 3:
            options = options | {"dtype": options.get("dtype") or np.float64}
        result = LazyArray.of(super().__array_function__(function, types, args, options))
        if function is np.where and len(args) == 3:
            return _elementwise(result, np.where, args)
        is_reshaped = function is np.reshape and len(args) == 2 and not options
        if is_reshaped and result.ndim == self.ndim - 1 and result.shape[:-1] == self.shape[:-2]:
            return _remembering(result, partial(stacking.part_of_stacked, self), [self])
        return result

    def __array_ufunc__(self, numpy_ufunc: Any, method: Any, *operands: Any, **options: Any) -> Any:
        result = super().__array_ufunc__(numpy_ufunc, method, *operands, **options)
        if method == "__call__" and not (options or numpy_ufunc.signature):
            return _elementwise(result, numpy_ufunc, operands)
        return LazyArray.of(result)

    def astype(self, dtype: Any, **options: Any) -> da.Array:
        result = super().astype(dtype, **options)
        return _elementwise(result, operator.methodcaller("astype", dtype, **options), [self])

    def __getitem__(self, key: Any) -> da.Array:
        parts, recipe = key if isinstance(key, tuple) else (key,), self._recipe
        if recipe and self.nbytes > _WORTH_PICKING and stacking.is_orthogonal(parts):
            parts = normalize_index(parts, self.shape)
            is_unchanged = recipe.names == [each.name for each in (self, *recipe.sources)]
            if is_unchanged and not any(map(_is_empty, parts, self.shape)):
                return LazyArray.of(recipe.part(parts))
        return LazyArray.of(super().__getitem__(key))

    @property
    def vindex(self) -> IndexCallable:
        return IndexCallable(self._pointwise)

    def _pointwise(self, key: Any) -> da.Array:
        """What `isel` asks for, given chains and draws along one new dimension."""
        if isinstance(key, tuple) and len(key) > 1 and self.nbytes > _WORTH_PICKING:
            are_lists = all(isinstance(part, np.ndarray) and part.ndim == 1 for part in key[:2])
            are_slices = all(isinstance(part, slice) for part in key[2:])
            if are_lists and are_slices and len(key[0]) == len(key[1]) > 0:
                chains, draws = (np.arange(self.shape[axis])[key[axis]] for axis in (0, 1))
                return LazyArray.of(stacking.points(self[:, :, *key[2:]], 0, 1, chains, draws))
        return LazyArray.of(super().vindex[key])

    def transpose(self, *axes: Any) -> da.Array:
        result = LazyArray.of(super().transpose(*axes))
        order = tuple(axes[0]) if len(axes) == 1 and np.iterable(axes[0]) else axes
        if len(order) != self.ndim or None in order:
            return result
        return _remembering(result, partial(stacking.part_of_transposed, self, order), [self])

    def __dask_postcompute__(self) -> tuple[Callable[..., np.ndarray], tuple[object, ...]]:
        return (_join, (self.chunks,)) if self.nbytes >= _WORTH_THREADS else (finalize, ())


def _is_empty(part: Any, length: int) -> bool:
    return not (len(range(length)[part]) if isinstance(part, slice) else np.size(part))


def _elementwise(result: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    if not isinstance(result, da.Array):
        return result
    operands = [da.asanyarray(each) if np.ndim(each) else each for each in operands]
    sources = [each for each in operands if isinstance(each, da.Array)]
    part = partial(stacking.part_of_elementwise, function, operands)
    return _remembering(LazyArray.of(result), part, sources)


def _remembering(result: Any, part: Callable[..., da.Array], sources: list[da.Array]) -> Any:
    recipes = [getattr(each, "_recipe", None) for each in sources]
    steps = 1 + sum(recipe.steps for recipe in recipes if recipe)
    is_new = isinstance(result, LazyArray) and all(result is not each for each in sources)
    if is_new and steps <= _MOST_STEPS:
        names = [each.name for each in (result, *sources)]
        result._recipe = _Recipe(part, sources, names, steps)
    return result


def _join(nested: list[object], chunks: Chunks) -> np.ndarray:
    """On all cores, as the first write to fresh memory takes several times as long as a copy."""
    blocks = list(flatten(nested))
    shapes = [block.shape for block in blocks if type(block) is np.ndarray]
    if shapes != list(itertools.product(*chunks)):
        return finalize(nested)
    whole = np.empty(tuple(map(sum, chunks)), blocks[0].dtype)
    with ThreadPoolExecutor(scheduling.cores()) as pool:
        list(pool.map(whole.__setitem__, slices_from_chunks(chunks), blocks))
    return whole
