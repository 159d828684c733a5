"""`start_from=` for `HMC` and `NUTS`, whose adaptation is then steered from outside."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer import HMC
from numpyro.infer.hmc_util import _value_and_grad
from numpyro.infer.util import unconstrain_fn

from tracestore._utils.aliases import Json, PyTree
from tracestore.adapter import ZarrTrace
from tracestore.adapter.starts import has_start
from tracestore.predictive.pytrees import leaf_names
from tracestore.samplers.jax.blocks import Carry
from tracestore.samplers.jax.starts import Space, metric_blocks, space_of
from tracestore.samplers.jax.tuning import Tuning, begun, tuned, window_ends
from tracestore.samplers.numpyro.kernel import potential_of
from tracestore.samplers.numpyro.model import Outline


def space_for(
    trace: ZarrTrace, sampler: HMC, arguments: Any, model: Outline, state: PyTree, chains: int
) -> Space:
    """`state` is one chain's usual first state."""
    names = leaf_names(state.z, "z")
    if not has_start(trace):
        return Space(names)
    options: Json = {}
    if sampler.model is not None:
        seeded = handlers.seed(sampler.model, 0)
        options = {
            "shapes": {name: model.sites[name].shape for name in names},
            "unconstrain": jax.jit(lambda draw: unconstrain_fn(seeded, *arguments, draw)),
            "dims": model.dims,
        }
    blocks = metric_blocks(state.adapt_state.inverse_mass_matrix, names)
    dense = [name for members, block in blocks if block.ndim == 2 for name in members]
    potential = potential_of(sampler, arguments)
    return space_of(trace, names, state.z, potential, chains=chains, dense=dense, **options)


@dataclass(frozen=True)
class Steering:
    """What the kernel does not adapt stays as the user gave it."""

    sampler: HMC
    space: Space
    arguments: Any
    warmup: int

    def first_carry(self, state: PyTree, chains: int | slice, is_new: bool) -> Carry:
        """From the usual first state, or from one that is not new, which stays as it is."""
        if is_new:
            state = state._replace(z=self.space.moved(state.z, chains))
        first = partial(self._first, is_new=is_new)
        return (jax.vmap(first) if isinstance(chains, slice) else first)(state)

    def _first(self, state: PyTree, is_new: bool) -> Carry:
        start, usual = self.space.start, state.adapt_state
        assert start is not None
        blocks = [
            jnp.asarray(start.metric(members, block.ndim == 2), block.dtype)
            for members, block in metric_blocks(usual.inverse_mass_matrix, self.space.names)
        ]
        metric = jax.tree.unflatten(jax.tree.structure(usual.inverse_mass_matrix), blocks)
        own = begun(start.step_size or usual.step_size, metric), _roots(metric)
        if is_new:
            potential = potential_of(self.sampler, self.arguments)
            energy, gradient = _value_and_grad(
                potential, state.z, self.sampler._forward_mode_differentiation
            )
            state = self._imposed(own, state)._replace(potential_energy=energy, z_grad=gradient)
        return own, state

    def after_step(self, carry: Carry, index: jax.Array) -> Carry:
        """Of one chain."""
        (before, roots), state = carry
        flat: PyTree = ravel_pytree(state.z)[0]
        if isinstance(metric := before.inverse_mass_matrix, dict):
            flat = {key: ravel_pytree([state.z[name] for name in key])[0] for key in metric}
        target = self.sampler._target_accept_prob
        tuning = tuned(before, flat, state.accept_prob, index, self.warmup, target)
        is_new = (index == window_ends(self.warmup)).any()
        own = tuning, jax.lax.cond(is_new, _roots, lambda _: roots, tuning.inverse_mass_matrix)
        return own, self._imposed(own, state)

    def _imposed(self, own: tuple[Tuning, PyTree], state: PyTree) -> PyTree:
        (tuning, roots), theirs, ours = own, state.adapt_state, {}
        if self.sampler._adapt_step_size:
            ours["step_size"] = tuning.step_size
        if self.sampler._adapt_mass_matrix:
            ours |= {"inverse_mass_matrix": tuning.inverse_mass_matrix, "mass_matrix_sqrt": roots}
        # A later call counts its steps from 0 again, so the state's own count decides.
        chosen = jax.tree.map(
            lambda new, old: jnp.where(state.i <= self.warmup, new.astype(old.dtype), old),
            ours,
            {name: getattr(theirs, name) for name in ours},
        )
        return state._replace(adapt_state=theirs._replace(**chosen))


def _roots(metric: PyTree) -> PyTree:
    """Square roots of the mass matrix, from which momenta are drawn."""
    return jax.tree.map(
        lambda x: x**-0.5 if x.ndim == 1 else jnp.linalg.inv(jnp.linalg.cholesky(x)).T, metric
    )
