"""A NumPyro model as a resume evaluates it: each site's log density and value."""

import itertools
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

import jax
from numpyro import handlers
from numpyro.infer import HMC, BarkerMH
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import compute_log_probs, unconstrain_fn
from numpyro.util import nested_attrgetter

from tracestore._utils.aliases import Json, Named, PyTree
from tracestore.adapter import Commit, Known, Probe
from tracestore.adapter.probes import (
    DENSITY,
    SURVEYED,
    density_of,
    points_around,
    spread_of,
    value_of,
)
from tracestore.predictive.aliases import Function
from tracestore.predictive.compiled import compiled_once, fingerprint
from tracestore.samplers.jax.blocks import Program
from tracestore.samplers.jax.probes import chain_of, named_leaves, position_at, saved_chains
from tracestore.samplers.numpyro.kernel import potential_of
from tracestore.samplers.numpyro.model import Outline

_UNOPTIMISED = {"xla_backend_optimization_level": 0}  # it is called a handful of times


def sites_probe(
    sampler: MCMCKernel,
    arguments: tuple[Any, Any],
    model: Outline,
    program: Program,
    state: PyTree,
    *,
    omitted: Collection[str],
    stores_sites: bool,
) -> Probe | None:
    """Of a kernel that has been started. None if it shows neither a model nor a potential.

    Nothing is kept of the `omitted` sites, which may be too large to compute. Without
    `stores_sites`, a function of the user's decides what is stored.
    """
    potential = sampler._potential_fn if isinstance(sampler, BarkerMH) else None
    if isinstance(sampler, HMC):
        potential = potential_of(sampler, arguments)
    if not (model.sites or potential):
        return None
    first = chain_of(program.chains, nested_attrgetter(sampler.sample_field)(state))
    points = points_around(named_leaves(first))

    def total(point: Named) -> Json:
        return {DENSITY: -potential(position_at(point, first))} if potential else {}

    def by_site(point: Named) -> Json:
        position = position_at(point, first)
        values = sampler.postprocess_fn(*arguments)(position)
        latent = {name: values[name] for name in position if name in values}
        seeded = handlers.seed(sampler.model, 0)
        densities, _ = compute_log_probs(seeded, *arguments, latent, sum_log_prob=False)
        terms = {density_of(name): density for name, density in densities.items()}
        terms |= {value_of(name): x for name, x in values.items() if name not in omitted}
        # Where one is summed out, the sites show only one of its values.
        is_summed_out = any(name not in latent for name in model.latent)
        return terms | total(point) if is_summed_out else terms

    @jax.jit
    def total_at_draw(values: Named) -> Json:
        if model.sites:
            values = unconstrain_fn(handlers.seed(sampler.model, 0), *arguments, values)
        return total(values)

    compiled_total = _compiled(total, points[0])

    def recall(commit: Commit) -> Iterator[Known]:
        for saved in saved_chains(program, commit) if potential else ():
            density = {DENSITY: -saved.potential_energy}
            yield Known(compiled_total, named_leaves(saved.z), density, stores_sites)
        if stores_sites and not commit.manifest.probes:
            yield from _deterministics(commit, sampler, arguments, model)

    def survey(commit: Commit) -> Iterator[Known]:
        for values, stats in spread_of(commit, SURVEYED if potential else 0):
            if stores_sites and "lp" in stats and values.keys() >= points[0].keys():
                draw = {name: values[name] for name in points[0]}
                yield Known(total_at_draw, draw, {DENSITY: stats["lp"]})

    return Probe(
        _compiled(by_site if model.sites else total, points[0], _UNOPTIMISED),
        points,
        recall,
        survey,
        # Any other kernel may hold a part of the model, as a Gibbs step does.
        is_conclusive=potential is not None,
        may_be_random=program.fingerprint.is_opaque,
    )


def _compiled(function: Function, example: Named, options: Json | None = None) -> Function:
    """It is compiled at its first call, unless an equal program has been."""

    @cache
    def program() -> Function:
        traced = jax.jit(function).trace(example)
        trees = traced.in_tree, jax.tree.structure(traced.out_info)
        found = fingerprint(traced.jaxpr)
        return compiled_once(found, trees, lambda: traced.lower().compile(options), remedy=None)

    return lambda point: program()(jax.device_get(point))  # a chain may be on any device


def _deterministics(
    commit: Commit, sampler: MCMCKernel, arguments: tuple[Any, Any], model: Outline
) -> Iterator[Known]:
    """For a run without points: the deterministic sites of its last draw."""
    stored = {name: value[0] for name, value in commit.draw().values.items()}
    made = [name for name, site in model.sites.items() if site.is_deterministic]
    expected = {value_of(name): stored.pop(name) for name in made if name in stored}
    seeds = itertools.count()  # a site that is not stored is drawn, and so shows as random
    args, kwargs = arguments

    def evaluate(latent: Named) -> Named:
        given = handlers.substitute(handlers.seed(sampler.model, next(seeds)), latent)
        sites = handlers.trace(given).get_trace(*args, **kwargs)
        return {value_of(name): sites[name]["value"] for name in made}

    if expected:
        yield Known(evaluate, stored, expected, is_conclusive=False)
