"""A Pyro model's sites: what a run stores of them, and how a resume evaluates them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_feasible
from pyro.infer.mcmc.util import initialize_model
from pyro.poutine.util import site_is_subsample
from torch.distributions import biject_to

from tracestore._utils.aliases import Json, Named
from tracestore.adapter import Commit, Graph, Known, Probe, ZarrTrace, digest, kept_as
from tracestore.adapter.probes import DENSITY, density_of, points_around, spread_of, value_of
from tracestore.errors import InvalidInputError
from tracestore.samplers.pyro.chain import random_numbers_kept

_RECALLED_DRAWS = 6


class Sites:
    """Those of a kernel's model with these arguments. A potential has none.

    Attributes:
        observed, latent: The values of such sites, at some point.
        deterministic: Such sites among `names`, each with whether any of it is kept.
    """

    def __init__(
        self,
        kernel: Any,
        args: Sequence[object],
        kwargs: Named,
        trace: ZarrTrace,
        names: Sequence[str] | None,
    ) -> None:
        self.kernel, self.args, self.kwargs = kernel, args, kwargs
        self.first = _first_sites(kernel.model, args, kwargs) if kernel.model is not None else {}
        self.observed, self.latent, computed = {}, {}, []
        for name, site in self.first.items():
            if site["infer"].get("_deterministic"):
                computed.append(name)
            elif not site["is_observed"]:
                self.latent[name] = site["value"]
            elif not site["infer"].get("is_auxiliary"):
                self.observed[name] = site["value"]
        storable = [*self.latent, *computed]
        if self.first and (unknown := set(names or ()) - set(storable)):
            raise InvalidInputError(f"save_params has {sorted(unknown)}, which the model does not.")
        names = names or storable
        kept = kept_as(trace, names) if self.first else {}
        self.deterministic = {n: bool(kept.get(n, True)) for n in computed if n in names}
        self._probed = [n for n in (*self.latent, *self.deterministic) if kept.get(n, True)]

    def dims(self) -> Named:
        return {name: _plates(site) for name, site in self.first.items()}

    def graph(self) -> Graph:
        """Pyro builds no program, so this is no more than the sites and their priors at a point."""
        kinds = [(name, type(site["fn"]), site["value"].shape) for name, site in self.first.items()]
        priors = [self.first[name]["fn"].log_prob(value) for name, value in self.latent.items()]
        data = digest(self.args, self.kwargs, self.observed)
        return Graph(
            digest(kinds, priors), data, ["pyro-ppl", "torch"], names=("the model", "the data")
        )

    def probe(self, initial_params: Named | None) -> Probe:
        """`initial_params` are those of one chain, and needed only with a potential."""
        if self.kernel.model is None:
            self._like = dict(initial_params or {})  # a tensor of each latent's type and device
            return Probe(self._potential, points_around(self._like), self._recall)
        self._like = self.latent
        start = {name: _unconstrained_zero(self.first[name]) for name in self.latent}
        return Probe(self._terms, points_around(start), self._recall)

    def _tensors(self, point: Named) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(x).to(self._like[name]) for name, x in point.items()}

    def _potential(self, point: Named) -> Named:
        with torch.no_grad():
            return {DENSITY: -self.kernel.potential_fn(self._tensors(point))}

    def _terms(self, point: Named) -> Named:
        def value(site: Named) -> torch.Tensor:
            distribution, given = site["fn"], point[site["name"]]
            if distribution.has_enumerate_support:
                choices = distribution.enumerate_support()
                return choices[int(given) % len(choices)]
            unconstrained = torch.tensor(given).to(self._like[site["name"]])
            return biject_to(distribution.support)(unconstrained)

        terms, sites = {}, self._traced(InitMessenger(value)(self.kernel.model))
        for name in self.first:
            site = sites[name]
            if not site["infer"].get("_deterministic"):
                terms[density_of(name)] = site["log_prob"]
        return terms | self._values(sites)

    def _values(self, sites: Named) -> Json:
        return {value_of(name): sites[name]["value"] for name in self._probed}

    def _traced(self, model: Any) -> Named:
        with torch.no_grad(), pyro.validation_enabled(False), poutine.block():
            trace = poutine.trace(model).get_trace(*self.args, **self.kwargs)
            trace.compute_log_prob()
        return trace.nodes

    def _recall(self, commit: Commit) -> Iterator[Known]:
        sampled = [name for name in self._like if not self._is_enumerated(name)]
        for stored, stats in spread_of(commit, _RECALLED_DRAWS):
            if "lp" not in stats or not stored.keys() >= set(sampled):
                return
            point = {name: stored.pop(name) for name in sampled}
            expected = {value_of(name): value for name, value in stored.items()}
            dtype = np.result_type(*point.values())  # the stat was widened to a Python float
            yield Known(self._at_draw, point, expected | {DENSITY: stats["lp"].astype(dtype)})

    def _is_enumerated(self, name: str) -> bool:
        return name in self.first and self.first[name]["fn"].has_enumerate_support

    def _at_draw(self, point: Named) -> Named:
        """What the sampler would store at these constrained values."""
        kernel, latent, terms = self.kernel, self._tensors(point), {}
        potential, transforms = kernel.potential_fn, kernel.transforms or {}
        if kernel.model is not None:
            terms = self._values(self._traced(poutine.condition(kernel.model, latent)))
            with pyro.validation_enabled(False), poutine.block():
                _, potential, transforms, _ = initialize_model(
                    kernel.model,
                    self.args,
                    self.kwargs,
                    transforms=kernel.transforms,
                    max_plate_nesting=kernel._max_plate_nesting,
                    initial_params=latent,
                )
        position = {n: transforms[n](x) if n in transforms else x for n, x in latent.items()}
        with torch.no_grad(), pyro.validation_enabled(False), poutine.block():
            return terms | {DENSITY: -potential(position)}


def _unconstrained_zero(site: Named) -> torch.Tensor:
    """For a site that is summed out, the number of one of its values."""
    if site["fn"].has_enumerate_support:
        return torch.tensor(0)
    return torch.zeros_like(biject_to(site["fn"].support).inv(site["value"]))


def _first_sites(model: Any, args: Sequence[object], kwargs: Named) -> dict[str, Any]:
    """The model's sites at a fixed point, found without using up the caller's random numbers."""
    with random_numbers_kept(), torch.no_grad(), poutine.block():
        torch.default_generator.manual_seed(0)
        started = InitMessenger(init_to_feasible)(model)
        nodes = poutine.trace(started).get_trace(*args, **kwargs).nodes
    return {
        n: site
        for n, site in nodes.items()
        if site["type"] == "sample" and not site_is_subsample(site)
    }


def _plates(site: Named) -> list[str | None]:
    shape = site["value"].shape
    events = 0 if site["infer"].get("_deterministic") else site["fn"].event_dim
    dims: list[str | None] = [None] * len(shape)
    for frame in site["cond_indep_stack"]:
        axis = len(shape) - events + frame.dim if frame.vectorized else -1
        if axis >= 0 and shape[axis] == frame.size:
            dims[axis] = frame.name
    return dims
