"""A kernel compiled into one loop, which fills a block of draws while the last is stored."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from tracestore._utils.aliases import Json, PyTree
from tracestore._utils.heap import Trimmer
from tracestore._utils.tensors import in_pinned_memory
from tracestore._utils.trees import Exact, dotted, key_of
from tracestore.adapter import Advance, ZarrTrace, digest, kept_as
from tracestore.errors import InvalidInputError, _warn
from tracestore.predictive.aliases import Function
from tracestore.predictive.compiled import compiled_once, fingerprint, placement
from tracestore.samplers.jax.devices import empty_rows, pieces, placed, split_alike
from tracestore.samplers.jax.feed import Feed
from tracestore.samplers.jax.guards import refuse_oversized, settled

_LARGEST_BLOCK = 16 * 2**20
_MOST_ROWS = 4096
_LONGEST_BLOCK = 1.0  # seconds, which is also how long Ctrl-C may have to wait
MOST_STEPS = 2**31 - 1

type Key = PyTree  # a JAX key, typed or raw; where a user gives it, also a whole number
type Carry = tuple[PyTree, PyTree]  # what the adapter needs, and the state that the user knows
type Draw = tuple[PyTree, PyTree]  # values and stats


class Kernel(NamedTuple):
    """The names of both functions are part of a run's `Graph`: a new one counts as a rewrite."""

    step: Callable[[Carry, jax.Array, PyTree], tuple[Carry, PyTree]]  # index, operands; gives info
    observe: Callable[[Carry, PyTree, PyTree], Draw]  # info, operands

    def vmapped(self) -> "Kernel":
        step = jax.vmap(self.step, (0, None, None))
        aligned = wraps(step)(lambda *args: split_alike(step(*args)))
        return Kernel(aligned, jax.vmap(self.observe, (0, 0, None)))


class Sink(Protocol):
    """A writer's `extend`, or what stands in front of it. By returning true it ends the run."""

    def __call__(self, values: Exact, stats: Exact, warmup: bool, *, state: Json) -> object: ...


class Phase(NamedTuple):
    steps: int
    warmup: bool
    is_stored: bool = True


@dataclass(frozen=True)
class Chains:
    """How the chains of one writer run together."""

    count: int | None = None  # None: one, without a chain axis
    mapper: Function | None = None  # such as pmap, over the whole loop


class Program:
    """A kernel's compiled loop, for the chains of one writer."""

    def __init__(
        self,
        kernel: Kernel,
        carry: Carry,
        operands: PyTree | Feed,
        chains: Chains,
        *,
        thinning: int,
        trace: ZarrTrace,
        remedy: str,
    ) -> None:
        """Every step gets the same `operands`, or its own from a `Feed`."""
        self._feed = feed = operands if isinstance(operands, Feed) else None
        operands = feed.first if feed else operands
        self._thinning, self.chains = thinning, chains
        memory, self._commit_every = trace.settings.memory, trace.settings.commit_every
        observe = _sparing(kernel.observe, trace) if trace.settings.keep else kernel.observe
        step, observe = jax.jit(kernel.step), jax.jit(observe)

        def observed_step(carry: Carry, index: jax.Array, operands: PyTree) -> tuple[Carry, Draw]:
            carry, info = step(carry, index, operands)
            return carry, observe(carry, info, operands)

        index = jax.ShapeDtypeStruct((), jnp.int32)
        # Under a mapper, a step gets one chain.
        shapes_of_one = jax.jit(partial(jax.tree.map, lambda x: x[0])).eval_shape
        example = shapes_of_one(carry) if chains.mapper else carry
        self._after, _ = step.eval_shape(example, index, operands)
        if chains.mapper:
            self._after = jax.tree.map(
                lambda x: x.update(shape=(chains.count, *x.shape), sharding=None), self._after
            )
        carry = self.typed(carry)
        example = shapes_of_one(carry) if chains.mapper else carry
        traced = jax.jit(observed_step).trace(example, index, operands)
        _, draw = traced.out_info
        if not jax.tree.leaves(draw[0]):
            raise InvalidInputError("There is nothing to store: the position holds no array.")
        self.fingerprint = fingerprint(traced.jaxpr)
        self.numbers = digest(self.fingerprint.with_constants, operands)
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(draw))
        size *= (chains.count or 1) if chains.mapper else 1
        # Two blocks are in flight, in the quarter of `memory` that the writer leaves.
        self._rows = _fitting(size, memory // (16 if feed else 8))
        self._most_steps = MOST_STEPS
        if feed:
            # Minibatches are held on the host too. XLA would compile a stack of one differently.
            self._most_steps = max(2, _fitting(feed.step_bytes, memory // 32))
            operands = feed.stacked_first(self._most_steps)
        block = _loop(Kernel(step, observe), draw, self._rows, thinning, is_fed=feed is not None)
        trees = traced.in_tree, jax.tree.structure(traced.out_info)
        devices = placement((carry, operands, traced.jaxpr.consts)), jax.config.jax_default_device
        options = self._rows, self._most_steps, thinning, chains, trees, jax.default_backend()
        build = partial(_compiled, block, chains, carry, operands)
        self._block = compiled_once(self.fingerprint, (options, devices), build, remedy)
        self._shardings, of_operands, _ = self._block.input_shardings[0]
        self._operands = operands if feed else placed(operands, of_operands)
        self._pieces = [] if chains.mapper else pieces((carry, self._operands))

    def typed(self, carry: Carry) -> Carry:
        """A first carry in the types that a step gives back."""
        return settled(carry, self._after)

    def restored(self, checkpoint: Json) -> Carry:
        last = checkpoint["steps"] - 1
        if self._feed and self._feed.digest_at(last) != checkpoint.get("minibatch"):
            raise InvalidInputError(
                f"data({last}) is not the minibatch that the run had at that step. Restore the "
                "function, choose another path, or pass overwrite=True."
            )
        if checkpoint.get("pieces", []) != self._pieces:
            _warn(
                "The arrays are split over devices in another way than before. Sampling goes on, "
                "but may round differently from a run that was never stopped."
            )
        return self.carry_of(checkpoint["leaves"])

    def carry_of(self, leaves: Sequence[PyTree]) -> Carry:
        """A carry on its devices, from its arrays."""
        blanks, structure = jax.tree.flatten(self._after)
        if len(leaves) != len(blanks):
            raise InvalidInputError(
                f"The sampler's state has {len(blanks)} arrays, and the run's has "
                f"{len(leaves)}. Restore the kernel, choose another path, or pass overwrite=True."
            )
        return placed(jax.tree.unflatten(structure, leaves), self._shardings)

    def rehearse(self, carry: Carry, index: int) -> tuple[Carry, Draw]:
        """Take step `index` and store nothing. A fed kernel gets its first minibatch."""
        numbers = np.array([index, 1, 0], np.int32)
        carry, buffers = self._block(placed(carry, self._shardings), self._operands, numbers)
        return carry, jax.tree.map(lambda x: self._on_host(x, 1), buffers)

    def run(
        self,
        extend: Sink,
        carry: Carry,
        done: int,
        phases: Sequence[Phase],
        advance: Advance,
        notes: Json | None = None,
    ) -> Carry:
        """Go on from step `done` to the end of `phases`, with `notes` in every checkpoint."""
        width = self.chains.count or 1
        advance(done * width, skipped=True)
        if done >= sum(phase.steps for phase in phases):
            return carry
        carry = self.typed(carry)
        pace = _Pace(min(_LONGEST_BLOCK, self._commit_every / 4))
        trim = Trimmer(sum(leaf.nbytes for leaf in jax.tree.leaves(carry)))

        def store(block: _Block) -> object:
            plan, buffers, state = block
            values, stats = jax.tree.map(lambda x: self._on_host(x, plan.rows), buffers)
            is_over = extend(Exact(values), Exact(stats), plan.warmup, state=state)
            trim()
            pace.note(plan.steps)
            advance(plan.steps * width, "Warming up" if plan.warmup else "Sampling")
            return is_over

        pending = None  # each block is stored while the next is computed
        for plan in self._plans(done, phases, pace):
            try:
                numbers = np.array([plan.start, plan.steps, plan.first_kept], np.int32)
                steps = range(plan.start, plan.start + plan.steps)
                operands, marks = self._operands, {"pieces": self._pieces, **(notes or {})}
                if self._feed:  # while the last block is still running
                    operands, marks["minibatch"] = self._feed.stacked(steps, self._most_steps)
                if pending and self._rows == 1 and jax.default_backend() == "gpu":
                    # A large draw leaves the device before that makes the next.
                    buffers = jax.block_until_ready(jax.tree.map(in_pinned_memory, pending.buffers))
                    pending = pending._replace(buffers=buffers)
                # XLA may hand the carry back in another sharding than it takes.
                carry, buffers = self._block(placed(carry, self._shardings), operands, numbers)
            finally:
                is_over = bool(pending and store(pending))
            state = {"steps": steps.stop, "leaves": jax.tree.leaves(carry), **marks}
            pending = _Block(plan, buffers, state)
            if is_over:
                break
        assert pending is not None
        store(pending)
        return placed(carry, self._shardings)

    def _on_host(self, buffer: jax.Array, rows: int) -> np.ndarray:
        values = np.asarray(buffer)
        if self.chains.mapper:
            return values[:, :rows]
        return values[:rows].swapaxes(0, 1) if self.chains.count else values[:rows]

    def _plans(self, done: int, phases: Sequence[Phase], pace: "_Pace") -> Iterator["_Plan"]:
        end = 0
        for phase in phases:
            begin, end = end, end + phase.steps
            if end > MOST_STEPS:
                raise InvalidInputError(
                    f"{end:,} steps are past the limit of {MOST_STEPS:,} a chain."
                )
            while done < end:
                count = min(end - done, pace.steps, self._most_steps)
                first_kept, rows = MOST_STEPS, 0
                if phase.is_stored:
                    # The last step is kept, so what thinning leaves over goes at the start.
                    first = begin + phase.steps % self._thinning + self._thinning - 1
                    first_kept = max(first - done, (first - done) % self._thinning)
                    count = min(count, first_kept + (self._rows - 1) * self._thinning + 1)
                    rows = len(range(first_kept, count, self._thinning))
                yield _Plan(done, count, first_kept, rows, phase.warmup)
                done += count


def _loop(kernel: Kernel, draw: Draw, rows: int, thinning: int, is_fed: bool) -> Function:
    """A function that takes some steps, and puts those that are kept into `rows` like `draw`."""

    def block(carry: Carry, operands: PyTree, numbers: jax.Array) -> tuple[Carry, Draw]:
        start, count, first_kept = numbers

        # A traced trip count gives one program for every length, so the same bits too.
        def body(offset: jax.Array, looped: tuple[Carry, Draw]) -> tuple[Carry, Draw]:
            own = jax.tree.map(lambda x: x[offset], operands) if is_fed else operands
            carry, info = kernel.step(looped[0], start + offset, own)
            row, rest = jnp.divmod(offset - first_kept, thinning)

            def keep(buffers: Draw) -> Draw:
                seen = kernel.observe(carry, info, own)
                return jax.tree.map(lambda rows, x: rows.at[row].set(x), buffers, seen)

            return carry, jax.lax.cond((row >= 0) & (rest == 0), keep, lambda b: b, looped[1])

        empty = jax.tree.map(lambda x: empty_rows(rows, x), draw)
        return jax.lax.fori_loop(jnp.int32(0), count, body, (carry, empty))

    return block


def _compiled(block: Function, chains: Chains, carry: Carry, operands: PyTree) -> Any:
    def mapped_block(carry: Carry, operands: PyTree, numbers: jax.Array) -> tuple[Carry, Draw]:
        of_carry = partial(block, operands=operands, numbers=numbers)
        return (chains.mapper(of_carry) if chains.mapper else of_carry)(carry)

    compiled = jax.jit(mapped_block).lower(carry, operands, np.zeros(3, np.int32)).compile()
    if not chains.mapper and (sizes := compiled.memory_analysis()):
        needed = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes
        refuse_oversized(needed + 2 * sizes.output_size_in_bytes, chains.count or 1)
    return compiled


def _sparing(observe: Function, trace: ZarrTrace) -> Function:
    """With None for each variable of which nothing is kept, so that XLA does not compute it."""

    @wraps(observe)
    def sparing(*args: PyTree) -> Draw:
        values, stats = observe(*args)
        pairs, structure = jax.tree.flatten_with_path(values)
        names = [dotted((*map(key_of, path),)) for path, _ in pairs]
        kept = kept_as(trace, names)
        leaves = [x if kept.get(n, True) else None for n, (_, x) in zip(names, pairs, strict=True)]
        return jax.tree.unflatten(structure, leaves), stats

    return sparing


def _fitting(row_bytes: int, budget: int) -> int:
    return max(1, min(_MOST_ROWS, min(_LARGEST_BLOCK, budget) // max(row_bytes, 1)))


class _Plan(NamedTuple):
    start: int
    steps: int
    first_kept: int
    rows: int
    warmup: bool


class _Block(NamedTuple):
    plan: _Plan
    buffers: Draw
    state: Json


class _Pace:
    """How many steps fit the time that a block may take. It starts at one, as they may be slow."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._last = seconds, time.perf_counter()
        self.steps = 1

    def note(self, steps: int) -> None:
        before, self._last = self._last, time.perf_counter()
        fitting = int(steps * self._seconds / max(self._last - before, 1e-6))
        self.steps = max(1, min(fitting, 4 * max(steps, self.steps // 4)))
