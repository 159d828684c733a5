"""BlackJAX's window adaptation as a kernel, so that it can stop and go on at any step."""

from typing import Any

import jax
import jax.numpy as jnp
from blackjax.adaptation.metric_recipes import lookup_recipe
from blackjax.adaptation.staged_adaptation import _make_engine, build_schedule
from jax.flatten_util import ravel_pytree

from tracestore._utils.aliases import Named, PyTree
from tracestore.predictive.aliases import Function
from tracestore.samplers.jax.blocks import Carry, Key
from tracestore.samplers.jax.starts import Space
from tracestore.samplers.jax.tuning import begun, tuned


def window_adapted(
    algorithm: Any,
    logdensity_fn: Function,
    warmup: int,
    space: Space,
    *,
    is_mass_matrix_diagonal: bool = True,
    initial_step_size: float = 1.0,
    target_acceptance_rate: float = 0.8,
    parameters: Named | None = None,
) -> tuple[Function, Function]:
    """What makes a chain's first carry, and its step."""
    recipe = lookup_recipe("welford_diag" if is_mass_matrix_diagonal else "welford_dense")
    init, update, final = _make_engine(
        recipe.build_core(), target_acceptance_rate=target_acceptance_rate
    )
    earlier = space.start
    kernel, schedule, extra = algorithm.build_kernel(), build_schedule(warmup), parameters or {}

    def start(key: Key, position: PyTree) -> Carry:
        tuning = init(position, initial_step_size)
        if earlier:
            metric = earlier.metric(space.names, not is_mass_matrix_diagonal)
            dtype = ravel_pytree(position)[0].dtype
            tuning = begun(earlier.step_size or initial_step_size, jnp.asarray(metric, dtype))
        return (jax.random.split(key), tuning), algorithm.init(position, logdensity_fn)

    def step(carry: Carry, index: jax.Array, _: PyTree) -> tuple[Carry, PyTree]:
        (keys, tuning), state = carry
        is_warmup = index < warmup
        key = jax.random.fold_in(keys[1 - is_warmup], jnp.where(is_warmup, index, index - warmup))
        step_size = tuning.step_size
        if not earlier:
            step_size = jnp.where(is_warmup, step_size, final(tuning)[0])
        state, info = kernel(
            key, state, logdensity_fn, step_size, tuning.inverse_mass_matrix, **extra
        )
        seen = state.position, state.logdensity_grad, info.acceptance_rate
        if earlier:
            flat = ravel_pytree(state.position)[0]
            tuning = tuned(
                tuning, flat, info.acceptance_rate, index, warmup, target_acceptance_rate
            )
        else:
            tuning = jax.lax.cond(
                is_warmup, lambda: update(tuning, schedule[index], *seen, index), lambda: tuning
            )
        more = {"step_size": step_size}
        if hasattr(info, "num_trajectory_expansions"):
            deepest = extra.get("max_num_doublings", 10)
            more["reached_max_treedepth"] = info.num_trajectory_expansions >= deepest
        return ((keys, tuning), state), (info, more)

    return start, step
