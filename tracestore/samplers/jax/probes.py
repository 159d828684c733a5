"""A JAX program as a resume evaluates it: by repeating steps, and by its density if it has one."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracestore._utils.aliases import Json, Named, PyTree
from tracestore._utils.tensors import is_key
from tracestore._utils.trees import Exact
from tracestore.adapter import Commit, Graph, Known, Probe
from tracestore.adapter.probes import (
    DENSITY,
    MOST_RECALLED,
    SURVEYED,
    points_around,
    spread_of,
    value_of,
)
from tracestore.predictive.pytrees import leaf_names
from tracestore.samplers.jax.blocks import Carry, Chains, Phase, Program

_NAMES = "the model or the kernel", "the model's data or constants"
_INDICES: Sequence[int] = 0, 97, 10_007  # late ones too, as a schedule may begin alike
_OPAQUE_STEPS = 8  # a point, where a callback may decide a step and no digest covers it


class Density(NamedTuple):
    """What an algorithm's state says of the model, for one chain."""

    at: Callable[[PyTree], Named]  # the terms at a position
    held: Callable[[PyTree], tuple[PyTree, Named]]  # a state's position, and what it has of them


def graph_of(program: Program, library: str) -> Graph:
    return Graph(
        operations=program.fingerprint.structure,
        numbers=program.numbers,
        libraries=sorted({"jax", library}),
        is_whole=not program.fingerprint.is_opaque,
        names=_NAMES,
    )


def named_leaves(tree: PyTree) -> dict[str, PyTree]:
    return dict(zip(leaf_names(tree, "x"), jax.tree.leaves(tree), strict=True))


def position_at(point: Named, like: PyTree) -> PyTree:
    """The reverse of `named_leaves`."""
    leaves = [jnp.asarray(point[name]) for name in leaf_names(like, "x")]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def steps_probe(program: Program, carry: Carry, starts: int = 3, length: int = 1) -> Probe:
    """`length` steps from the first carry, several times and with other random numbers.

    A kernel without a density needs more than one, as a start of zeros can hide most of it.
    """
    found, indices = program.fingerprint, _INDICES[:starts]
    if found.is_opaque and length > 1:  # it may look its steps up in a table
        length, indices = _OPAQUE_STEPS, range(0, starts * _OPAQUE_STEPS, _OPAQUE_STEPS)

    def evaluate(point: Json) -> Named:
        moved = program.carry_of(point["state"])
        for step in range(length):
            moved, (values, stats) = program.rehearse(moved, int(point["index"]) + step)
        state = [leaf for leaf in jax.tree.leaves(moved) if not is_key(leaf)]
        return {
            **{f"{value_of(name)} after a step": x for name, x in named_leaves(values).items()},
            **{f"the stat {name!r} after a step": x for name, x in named_leaves(stats).items()},
            **{f"array {number} of the sampler's state": x for number, x in enumerate(state)},
        }

    leaves = jax.tree.leaves(program.typed(carry))
    return Probe(
        evaluate,
        [{"index": index, "state": leaves} for index in indices],
        is_conclusive=not found.has_decisions,
        may_be_random=found.is_opaque,
        takes_steps=True,
        name="steps",
    )


def replay_probe(
    program: Program, carry: Carry, chain: int, phases: Sequence[Phase], is_conclusive: bool
) -> Probe:
    """For a run without points, where its digests leave a doubt: sample its first draw again."""
    found = program.fingerprint

    def replay(leaves: Sequence[PyTree]) -> Named:
        first: Json = {}

        def take(values: Exact, stats: Exact, warmup: bool, *, state: Json) -> bool:
            blocks = named_leaves(values.tree)
            if program.chains.count is None:
                blocks = {name: x[None] for name, x in blocks.items()}
            if not (warmup or first) and all(x.shape[1] for x in blocks.values()):
                first.update({name: x[:, 0] for name, x in blocks.items()})
            return bool(first)

        program.run(take, program.carry_of(leaves), 0, phases, lambda *_, **__: None)
        return _first_terms(first)

    def recall(commit: Commit) -> Iterator[Known]:
        is_in_doubt = found.is_opaque or commit.identity.get(_NAMES[0]) != found.structure
        if is_in_doubt and commit.chain == chain and commit.draws and not commit.manifest.probes:
            stored = _first_terms(commit.draw(0).values)
            yield Known(replay, jax.tree.leaves(program.typed(carry)), stored, is_conclusive)

    return Probe(replay, [], recall, is_conclusive=False, may_be_random=False, name="replay")


def _first_terms(values: Named) -> Named:
    return {f"the first draw of {name!r}": value for name, value in values.items()}


def density_probe(program: Program, density: Density, state: PyTree) -> Probe:
    """Around the position of the first `state`, and where each checkpoint has it."""
    first, _ = density.held(chain_of(program.chains, state))
    start = named_leaves(first)

    def evaluate(point: Named) -> Named:
        return density.at(position_at(point, first))

    def recall(commit: Commit) -> Iterator[Known]:
        for saved in saved_chains(program, commit):
            position, terms = density.held(saved)
            yield Known(evaluate, named_leaves(position), terms)

    def survey(commit: Commit) -> Iterator[Known]:
        for values, stats in spread_of(commit, SURVEYED):
            if "lp" in stats and values.keys() == start.keys():
                yield Known(evaluate, values, {DENSITY: stats["lp"]})

    may_be_random = program.fingerprint.is_opaque
    return Probe(evaluate, points_around(start), recall, survey, may_be_random=may_be_random)


def chain_of(chains: Chains, state: PyTree, chain: int = 0) -> PyTree:
    """On the host, as the chains may be split over devices."""
    if chains.count is None:
        return state
    return jax.tree.map(lambda x: x if is_key(x) or not np.ndim(x) else np.asarray(x)[chain], state)


def saved_chains(program: Program, commit: Commit) -> Iterator[PyTree]:
    """The checkpoint's state of each of a writer's first chains."""
    if commit.has_state:
        state = program.carry_of(commit.state()["leaves"])[1]
        for chain in range(min(program.chains.count or 1, MOST_RECALLED)):
            yield chain_of(program.chains, state, chain)
