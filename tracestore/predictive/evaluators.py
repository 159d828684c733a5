"""Running a user's function on a block of draws. With NumPy, that is one draw after another."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import InitVar, dataclass, field
from functools import partial
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import wrapt

from tracestore._utils.aliases import PyTree
from tracestore._utils.pieces import numpy_type
from tracestore._utils.tensors import is_torch, to_numpy, to_torch
from tracestore._utils.trees import map_leaves, walk
from tracestore.errors import InvalidInputError
from tracestore.predictive.aliases import Arrays, Function, Seed
from tracestore.predictive.inputs import DrawBlock, Posterior
from tracestore.predictive.nesting import Place, filled
from tracestore.predictive.observations import Batch, count_of
from tracestore.predictive.snapshots import Snapshot
from tracestore.predictive.templates import Template
from tracestore.store.read.averaging import Sum, block_sum
from tracestore.store.write.intake.draws import storable_dtype

type Part = slice | EllipsisType  # of one draw's result, along its observations
type Take = Callable[[str, int | slice, Part, PyTree], None]  # a result, for which draws and part

_turn = threading.RLock()


def seed_number(seed: Seed) -> int:
    """A seed as an integer: given as one, as a key or a generator, or left to chance."""
    if isinstance(seed, int | np.integer) and seed >= 0:
        return int(seed)
    given: PyTree = seed
    try:
        if is_torch(seed, "Generator"):
            given = given.get_state().tolist()
        if type(seed).__module__.startswith("jax"):
            import jax

            is_raw = jax.numpy.issubdtype(given.dtype, np.integer)
            given = (given if is_raw else jax.random.key_data(given)).tolist()
        return int(np.random.default_rng(given).integers(2**63))
    except (TypeError, ValueError):
        raise InvalidInputError(
            f"random_seed={seed!r} must be an integer from 0, a JAX key or a NumPy generator."
        ) from None


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(eq=False, repr=False)
class Evaluator(ABC):
    """A function that has been tried, so that the shapes of its results are known."""

    function: Function
    posterior: Posterior
    template: Template | None
    seed: int
    args: tuple[PyTree, ...]
    example: InitVar[Batch | None]  # the largest batch of observations
    overlap_from: float  # unless a call makes this many values, whole blocks take turns at it
    is_random: bool  # a generator for each draw can cost as much as the call
    is_from_user: bool  # an adapter's function keeps its variables, and its data fit JAX's types
    outputs: dict[str, Output] = field(init=False)  # for one draw and that batch
    needed: list[str] = field(init=False)  # the variables that it is expected to read
    is_on_device: bool = field(init=False, default=False)  # an accelerator
    _takes_turns: bool = field(init=False, default=False)

    @abstractmethod
    def __post_init__(self, example: Batch | None) -> None:
        """Find `outputs` and `needed`."""

    @abstractmethod
    def _run(self, draws: DrawBlock, batches: list[Batch], take: Take, is_summed: bool) -> None:
        """With `is_summed`, `take` may be given the sum of several draws' results."""

    def values(self, draws: DrawBlock, batches: list[Batch]) -> Arrays:
        """Each output for every draw."""
        results = self._allocate(batches, len(draws))
        if self._takes_turns:  # touching fresh pages needs no turn, so it overlaps another block's
            for values in results.values():
                values.fill(0)

        def store(name: str, rows: int | slice, part: Part, value: PyTree) -> None:
            results[name][rows, part] = to_numpy(value)

        self._run(draws, batches, store, is_summed=False)
        return results

    def sums(self, draws: DrawBlock, batches: list[Batch]) -> dict[str, Sum]:
        """Each output's sum over the draws, in float64."""
        results, on_device = self._allocate(batches), dict[str, PyTree]()

        def add(name: str, rows: int | slice, part: Part, value: PyTree) -> None:
            if is_torch(value) and not value.is_mps:  # Apple's GPUs have no float64
                if name not in on_device:
                    on_device[name] = to_torch(results[name]).to(value.device)
                on_device[name][part] += value.detach().double()
            else:
                results[name][part] += to_numpy(value)

        self._run(draws, batches, add, is_summed=True)
        return {name: Sum(to_numpy(x), len(draws)) for name, x in (results | on_device).items()}

    def sums_without_nan(self, draws: DrawBlock, batches: list[Batch]) -> dict[str, Sum]:
        totals, terms = self._allocate(batches), self._allocate(batches)

        def add(name: str, rows: int | slice, part: Part, value: PyTree) -> None:
            values = to_numpy(value) if isinstance(rows, slice) else to_numpy(value)[None]
            found = block_sum(values, (0,), skips_nan=True)
            totals[name][part] += found.total
            terms[name][part] += found.terms

        self._run(draws, batches, add, is_summed=False)
        return {name: Sum(totals[name], terms[name]) for name in totals}

    @property
    def output_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.outputs.values())

    def _declare(self, made: Mapping[str, np.ndarray], example: Batch | None) -> None:
        if not made:
            raise InvalidInputError("The function returns no array.")
        self.outputs = {n: Output(x.shape, storable_dtype(n, x.dtype)) for n, x in made.items()}
        for name, (shape, _) in self.outputs.items():
            if example and shape[:1] != (len(example),):
                raise InvalidInputError(
                    f"Given {len(example)} observations, {name!r} has shape {shape}. Every "
                    "result needs them along its first axis; compute the others on their own."
                )

    def _allocate(self, batches: list[Batch], draws: int | None = None) -> Arrays:
        """Room for so many draws, or for their sum."""
        results = {}
        for name, (shape, dtype) in self.outputs.items():
            shape = (count_of(batches), *shape[1:]) if batches else shape
            results[name] = np.zeros(shape) if draws is None else np.empty((draws, *shape), dtype)
        return results


def calls_for(batches: list[Batch]) -> list[tuple[Batch | None, Part]]:
    """Each call that a draw needs, with its part of the draw's results."""
    if not batches:
        return [(None, ...)]
    first = batches[0].span.start
    return [(each, slice(each.span.start - first, each.span.stop - first)) for each in batches]


class NumpyEvaluator(Evaluator):
    def __post_init__(self, example: Batch | None) -> None:
        """The function is tried on the first draw, as nothing else tells its shapes."""
        snapshot = Snapshot((self.function, self.args)) if self.is_from_user else None
        first = DrawBlock(self.posterior, slice(1), slice(1))
        made = self._in_turn(partial(self._try, first, example), takes_turns=True)
        self._declare(made, example)
        self.needed = list(first.arrays)
        self._takes_turns = sum(x.size for x in made.values()) < self.overlap_from
        if snapshot:
            self.function, self.args = snapshot.kept()

    def _try(self, first: DrawBlock, example: Batch | None) -> Arrays:
        made = None
        if self.template is None:
            # This shows which variables it reads, unless it needs a true dict.
            with suppress(Exception):
                get = partial(self._value, first, 0)
                draw = filled(self.posterior.skeleton, get, on_demand=True)
                made = self._one(draw, first.numbers[0], example)
        if made is None:
            first.loaded(self.template.needed if self.template else [*self.posterior.shapes])
            made = self._one(self._draw(first, 0), first.numbers[0], example)
        return {name: to_numpy(value).copy() for name, value in made.items()}

    def _value(self, draws: DrawBlock, row: int, place: Place) -> PyTree:
        return draws.value(row, place)

    def _key(self, seeds: np.random.SeedSequence) -> object:
        return np.random.default_rng(seeds)

    def _rows(self, batch: Batch) -> PyTree:
        """A copy, which the function may change."""
        return map_leaves(lambda x: x if isinstance(x, str) else to_numpy(x).copy(), batch.load())

    def _draw(self, draws: DrawBlock, row: int) -> PyTree:
        if self.template:
            return self.template(partial(draws.value, row))

        def get(place: Place) -> PyTree:
            if place.name in draws.arrays:
                return self._value(draws, row, place)
            return wrapt.LazyObjectProxy(partial(self._value, draws, row, place))

        return filled(self.posterior.skeleton, get)

    def _one(self, draw: PyTree, number: np.ndarray, batch: Batch | None) -> dict[str, PyTree]:
        key = None
        if self.is_random:
            labels = *number.tolist(), batch.number if batch else 0
            key = self._key(np.random.SeedSequence(self.seed, spawn_key=labels))
        args = (self._rows(batch), *self.args) if batch else self.args
        result = self.function(key, draw, *args)
        if not hasattr(result, "keys"):
            return {"x": result}
        return {name: value for name, _, value in walk(result)}

    def _in_turn[T](self, work: Callable[[], T], takes_turns: bool) -> T:
        with _turn if takes_turns else nullcontext():
            return work()

    def _run(self, draws: DrawBlock, batches: list[Batch], take: Take, is_summed: bool) -> None:
        draws.loaded(self.needed)  # while another block has its turn
        self._in_turn(partial(self._call_all, draws, batches, take), self._takes_turns)

    def _call_all(self, draws: DrawBlock, batches: list[Batch], take: Take) -> None:
        calls = calls_for(batches)
        for row, number in enumerate(draws.numbers):
            draw = None
            for batch, part in calls:
                if draw is None or self.template is None:  # a network serves all its batches
                    draw = self._draw(draws, row)
                made = self._one(draw, number, batch)
                for name in made.keys() | self.outputs.keys():
                    take(name, row, part, self._checked(name, made.get(name), number, batch))

    def _checked(self, name: str, value: PyTree, number: np.ndarray, batch: Batch | None) -> PyTree:
        value = value if is_torch(value) else to_numpy(value)
        dtype = numpy_type(value.dtype) if is_torch(value) else value.dtype
        first = self.outputs.get(name)
        if first and batch:
            first = first._replace(shape=(len(batch), *first.shape[1:]))
        if not first or value.shape != first.shape or not np.can_cast(dtype, first.dtype):
            raise InvalidInputError(
                f"For chain and draw {number}, {name!r} is {dtype} of shape "
                f"{tuple(value.shape)}, but at first it was {first or 'absent'}."
            )
        return value
