"""Chains of a JAX kernel that takes a key, from their arguments to a finished run."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from tracestore._utils.aliases import Json, Named, PyTree
from tracestore._utils.digests import is_opaque
from tracestore._utils.pieces import is_spread
from tracestore._utils.tensors import without_keys
from tracestore.adapter import Run, ZarrTrace, check_counts, digest, saves_warmup
from tracestore.errors import InvalidInputError
from tracestore.predictive.aliases import Function
from tracestore.samplers._shared.identities import comparable
from tracestore.samplers.jax.blocks import Carry, Chains, Kernel, Key, Phase, Program
from tracestore.samplers.jax.devices import chains_of, split_alike
from tracestore.samplers.jax.feed import Feed
from tracestore.samplers.jax.probes import (
    Density,
    density_probe,
    graph_of,
    replay_probe,
    steps_probe,
)
from tracestore.samplers.jax.starts import Space

type Slot = Any  # one chain's number, or a range of chains that move together


def as_key(key: Key) -> Key:
    return jax.random.key(int(key)) if isinstance(key, numbers.Integral) else key


def seed_of(key: Key) -> list[int] | str:
    """A key as a run records it."""
    words = np.asarray(without_keys(key))
    return words.tolist() if words.ndim == 1 else digest(words)


def batches(chains: int, size: int) -> list[range]:
    return [range(start, min(start + size, chains)) for start in range(0, chains, size)]


class Cycle(NamedTuple):
    """Steps of which none is kept, then steps that are. They repeat from step 0."""

    explore: int
    sample: int


@dataclass(frozen=True, kw_only=True)
class Job:
    trace: ZarrTrace
    draws: int
    warmup: int = 0
    save_warmup: bool = False
    thinning: int = 1
    chains: int | None = None
    chain: int | None = None
    chain_batch: int | None = None
    progress_bar: bool = True
    mapper: Function | None = None  # such as pmap, in place of vmap
    begin: Callable[..., Run] = Run  # a library in front of the kernel adds its own description
    attrs: Named | None = None
    space: Space | None = None  # with None, `start_from` is refused

    def __post_init__(self) -> None:
        check_counts(self.trace, draws=(self.draws, 1), warmup=(self.warmup, 0))
        check_counts(self.trace, chain=(self.chain, 0), thinning=(self.thinning, 1))
        check_counts(self.trace, chains=(self.chains, 1), chain_batch=(self.chain_batch, 1))
        if self.chain is not None and self.chain >= self.total:
            raise InvalidInputError(
                f"chain={self.chain} is outside {self.total} chain(s). Set chains."
            )

    @property
    def total(self) -> int:
        return self.chains or self.trace.settings.chains or 1

    @property
    def has_axis(self) -> bool:
        return self.chain is None and (self.chains is not None or self.total > 1)

    def one_chain(self, state: PyTree) -> PyTree:
        state = self._checked(state)
        return jax.tree.map(lambda x: x[0], state) if self.has_axis else state

    def _checked(self, state: PyTree) -> PyTree:
        state = as_arrays(state, "start")
        for path, leaf in jax.tree.leaves_with_path(state):
            if self.has_axis and leaf.shape[:1] != (self.total,):
                raise InvalidInputError(
                    f"With {self.total} chains every array of the start needs a leading axis of "
                    f"that length, but start{jax.tree_util.keystr(path)} has shape {leaf.shape}."
                )
        return state

    def run(
        self,
        library: str,
        kernel: Kernel,
        start: Function,
        state: PyTree,
        key: Key,
        operands: PyTree | Feed = (),
        *,
        model: Any = None,
        density: Density | None = None,
        cycle: Cycle | None = None,
    ) -> xr.DataTree:
        """`start(key, state)` makes one chain's first carry. `model` is a NumPyro outline."""
        save_warmup = saves_warmup(self.trace, self.save_warmup)
        warming, sampling = self._phases(cycle, save_warmup)
        total, has_axis = self.total, self.has_axis
        key = as_key(key)
        keys = jax.random.split(key, total) if total > 1 else key[None]
        state = self._checked(state)
        operands = operands if isinstance(operands, Feed) else as_arrays(operands, "args")
        size = min(self.chain_batch or total, total)
        slots: list[Slot] = batches(total, size) if has_axis else [self.chain or 0]
        if has_axis:
            kernel = kernel if self.mapper else kernel.vmapped()
            start = (self.mapper or jax.vmap)(start)
        moved = state
        if self.space:
            moved = self.space.moved(state, slice(None) if has_axis else slots[0])

        def prepared(slot: Slot) -> tuple[Program, Carry]:
            if has_axis:
                carry = split_alike(start(*split_alike(chains_of((keys, moved), slot))))
            else:
                carry = start(keys[slot], moved)
            program = Program(
                kernel,
                carry,
                operands,
                Chains(len(slot), self.mapper) if has_axis else Chains(),
                thinning=self.thinning,
                trace=self.trace,
                remedy="pass the data in `args` rather than in a closure",
            )
            return program, carry

        program, carry = prepared(slots[0])
        phases = warming + sampling
        if density and all(hasattr(carry[1], name) for name in ("position", "logdensity")):
            probes = [density_probe(program, density, carry[1]), steps_probe(program, carry)]
        else:  # BlackJAX's kernels without a density follow its gradient at every step
            probes = [steps_probe(program, carry, length=3)]
            is_conclusive = library != "jax" or probes[0].is_conclusive
            probes.append(replay_probe(program, carry, self.chain or 0, phases, is_conclusive))
        data = {"the data": digest(operands.first if isinstance(operands, Feed) else operands)}
        run = self.begin(
            self.trace,
            library,
            chains=total,
            draws=self.draws,
            warmup=sum(phase.steps // self.thinning for phase in warming if phase.is_stored),
            save_warmup=save_warmup,
            chain=self.chain,
            identity={
                **comparable(self.trace, data),
                "the key": seed_of(key),
                "warmup": self.warmup,
                "save_warmup": save_warmup,
                "thinning": self.thinning,
                "chain_batch": size if has_axis else None,
                **({"cycle": list(cycle)} if cycle else {}),
            },
            probes=probes,
            graph=graph_of(program, library),
            attrs={"random_seed": seed_of(key), "thinning": self.thinning, **(self.attrs or {})},
            dims=model.dims if model else None,
            start=self.space.start if self.space else "unsupported",
        )
        if model:
            model.store_data(run)
        steps = sum(phase.steps for phase in phases) * (total if has_axis else 1)
        notes = {"start": digest(state)}
        if is_opaque(state):  # such as an NNX module, which only JAX can look into
            notes["start's leaves"] = digest(jax.tree.leaves(state))
        metric: Json = {}
        if self.space and isinstance(carry[0], tuple):  # it begins with keys and a tuning
            metric = self.space.metric_notes(carry, state, lambda x: x[0][1], has_axis)
        with run.progress(self.progress_bar, steps) as advance:
            for slot in slots:
                if slot is not slots[0]:
                    program, carry = prepared(slot)
                with run.writer(slot) as writer:
                    saved = writer.state or {"steps": 0, **notes}
                    if any(saved.get(name, note) != note for name, note in notes.items()):
                        raise InvalidInputError(
                            f"{self.trace.path} was started from another initial state. Restore "
                            "it, choose another path, or pass overwrite=True."
                        )
                    carry = program.restored(saved) if writer.state else carry
                    done = saved["steps"]
                    program.run(writer.extend, carry, done, phases, advance, notes | metric)
        return run.tree()

    def _phases(self, cycle: Cycle | None, save_warmup: bool) -> tuple[list[Phase], list[Phase]]:
        """Those of the warm-up, and those that follow."""
        if cycle is None:
            steps = self.draws * self.thinning
            return [Phase(self.warmup, True, save_warmup)], [Phase(steps, False)]
        (kept, unused), period = divmod(cycle.sample, self.thinning), sum(cycle)
        if not kept:
            raise InvalidInputError(
                f"thinning={self.thinning} keeps none of a cycle's {cycle.sample} sampling steps."
            )
        if self.warmup % period:
            raise InvalidInputError(
                f"warmup={self.warmup} must be whole cycles of {period} steps, such as "
                f"{self.warmup + -self.warmup % period}."
            )

        def cycles(count: int, draws: int, warmup: bool) -> list[Phase]:
            drawing = Phase(draws * self.thinning, warmup, save_warmup or not warmup)
            return [Phase(cycle.explore + unused, warmup, False), drawing] * count

        whole, rest = divmod(self.draws, kept)
        sampling = cycles(whole, kept, False) + cycles(min(rest, 1), rest, False)
        return cycles(self.warmup // period, kept, True), sampling


def as_arrays(tree: PyTree, name: str) -> PyTree:
    def convert(path: jax.tree_util.KeyPath, leaf: PyTree) -> jax.Array:
        if is_spread(leaf):
            raise InvalidInputError(
                f"{name}{jax.tree_util.keystr(path)} is spread over several processes, and this "
                "sampler runs in one. Step in a loop of your own, and give trace.writer each draw."
            )
        try:
            return jnp.asarray(leaf)
        except (TypeError, ValueError) as error:
            raise InvalidInputError(
                f"{name}{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, and JAX takes "
                "only arrays of numbers. Of an Equinox model, give the first part of "
                "eqx.partition(model, eqx.is_inexact_array), and combine them in your function."
            ) from error

    return jax.tree.map_with_path(convert, tree)
