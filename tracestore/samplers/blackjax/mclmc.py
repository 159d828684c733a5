"""The tuning of microcanonical Langevin Monte Carlo as a kernel, which can stop at any step.

The stages are those of `blackjax.mclmc_find_L_and_step_size` (Robnik et al. 2023): the step size,
then the variances too, then the step size under the new metric, and last the decoherence length.
"""

import math
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from tracestore._utils.aliases import Named, PyTree
from tracestore.errors import InvalidInputError
from tracestore.predictive.aliases import Function
from tracestore.samplers.jax.blocks import Carry, Key
from tracestore.samplers.jax.starts import Space
from tracestore.samplers.jax.tuning import Sums

_DESIRED_ENERGY_VAR = 5e-4
_FEWEST_STEPS = 20
_DECAY = 149 / 151  # the step size remembers some 150 steps
_TRUST = 9.0  # how far, as a logarithm, an energy error may be off its target and still count
_L_FACTOR = 0.4
# The autocorrelation is that of so many steps of so many elements, which bounds the checkpoint.
_MOST_STEPS, _MOST_ELEMENTS = 3000, 64


class _Tuning(NamedTuple):
    step_size: jax.Array
    L: jax.Array
    inverse_mass_matrix: jax.Array
    sums: Sums
    history: jax.Array
    weight: jax.Array
    log_errors: jax.Array  # the weighted sum of squared energy errors at a step size of 1
    largest_step: jax.Array


def mclmc_adapted(
    logdensity_fn: Function,
    warmup: int,
    space: Space,
    size: int,
    initial_step_size: float | None,
    parameters: Named,
) -> tuple[Function, Function]:
    """What makes a chain's first carry, and its step. `size` counts a position's elements."""
    if unknown := parameters.keys() - {"desired_energy_var", "integrator"}:
        raise InvalidInputError(
            f"MCLMC's parameters are desired_energy_var and integrator, and not {sorted(unknown)}."
        )
    if size < 2 or warmup < _FEWEST_STEPS:
        raise InvalidInputError(
            f"MCLMC needs 2 or more parameters and a warmup of {_FEWEST_STEPS} or more, and has "
            f"{size} and {warmup}."
        )
    kernel = blackjax.mclmc.build_kernel(**parameters)
    desired = parameters.get("desired_energy_var", _DESIRED_ENERGY_VAR)
    variances_from, metric_at, length_from = (round(warmup * share) for share in (0.3, 0.6, 0.7))
    length = min(warmup - length_from, _MOST_STEPS)
    watched = np.linspace(0, size - 1, min(size, _MOST_ELEMENTS)).astype(int)
    prior_draws = metric_at - variances_from if space.start else 0

    def start(key: Key, position: PyTree) -> Carry:
        key, init_key = jax.random.split(key)
        dtype = ravel_pytree(position)[0].dtype
        metric = jnp.asarray(
            space.start.metric(space.names) if space.start else np.ones(size), dtype
        )
        tuning = _Tuning(
            step_size=jnp.asarray(initial_step_size or size**0.5 / 4, dtype),
            L=jnp.asarray(size**0.5, dtype),
            inverse_mass_matrix=metric,
            sums=Sums.like(metric),
            history=jnp.zeros((length, len(watched)), dtype),
            **_without_memory(dtype),
        )
        return (key, tuning), blackjax.mclmc.init(position, logdensity_fn, init_key)

    def adapted(tuning: _Tuning, flat: jax.Array, info: PyTree, index: jax.Array) -> _Tuning:
        def sizing() -> _Tuning:
            return _resized(tuning, info.energy_change**2 / (size * desired), info.nonans)

        def summing() -> _Tuning:
            return sizing()._replace(sums=tuning.sums.add(flat))

        def rescaling() -> _Tuning:
            metric = tuning.sums.add(flat).revised(tuning.inverse_mass_matrix, prior_draws)
            # No element's step grows, so the first under the new metric is a safe one.
            shrink = jnp.sqrt(jnp.min(tuning.inverse_mass_matrix / metric))
            return tuning._replace(
                step_size=tuning.step_size * shrink,
                inverse_mass_matrix=metric,
                **_without_memory(metric.dtype),
            )

        def watching() -> _Tuning:
            row = (index - warmup) % length
            return tuning._replace(history=tuning.history.at[row].set(flat[watched]))

        def ending() -> _Tuning:
            ess = blackjax.diagnostics.effective_sample_size(watching().history[None])
            times = length / ess
            found = _L_FACTOR * tuning.step_size * jnp.mean(times, where=jnp.isfinite(times))
            return tuning._replace(L=jnp.where(found > 0, found.astype(tuning.L.dtype), tuning.L))

        stages = [sizing, summing, rescaling, sizing, watching, ending, lambda: tuning]
        firsts = [variances_from, metric_at, metric_at + 1, length_from, warmup - 1, warmup]
        return jax.lax.switch((index >= np.array(firsts)).sum(), stages)

    def step(carry: Carry, index: jax.Array, _: PyTree) -> tuple[Carry, PyTree]:
        (key, tuning), state = carry
        used = {"L": tuning.L, "step_size": tuning.step_size}
        state, info = kernel(
            jax.random.fold_in(key, index), state, logdensity_fn, tuning.inverse_mass_matrix, **used
        )
        tuning = adapted(tuning, ravel_pytree(state.position)[0], info, index)
        return ((key, tuning), state), (info, used | {"diverging": ~info.nonans})

    return start, step


def _without_memory(dtype: np.dtype) -> Named:
    values = {"weight": 0.0, "log_errors": -np.inf, "largest_step": np.inf}
    return {name: jnp.asarray(value, dtype) for name, value in values.items()}


def _resized(tuning: _Tuning, ratio: jax.Array, is_finite: jax.Array) -> _Tuning:
    """`ratio` is the squared energy error over its target. It grows as the step's sixth power."""
    log_ratio = jnp.log(ratio.astype(tuning.weight.dtype) + 1e-8)
    is_finite &= jnp.isfinite(log_ratio)
    log_weight = -((log_ratio / _TRUST) ** 2) / 2
    log_error = log_weight + log_ratio - 6 * jnp.log(tuning.step_size)
    log_errors = jnp.logaddexp(tuning.log_errors + math.log(_DECAY), log_error)
    weight = _DECAY * tuning.weight + jnp.exp(log_weight)
    step_size = jnp.minimum(jnp.exp((jnp.log(weight) - log_errors) / 6), tuning.largest_step)
    smaller = 0.8 * tuning.step_size
    return tuning._replace(
        step_size=jnp.where(is_finite, step_size, smaller),
        weight=jnp.where(is_finite, weight, tuning.weight),
        log_errors=jnp.where(is_finite, log_errors, tuning.log_errors),
        largest_step=jnp.where(is_finite, tuning.largest_step, smaller),
    )
