"""`nuts_sampler="numpyro"` and `"blackjax"`: PyMC's start and seed, on our JAX adapters."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import jax
import xarray as xr
from pymc import Model
from pymc.sampling.jax import (
    _get_batched_jittered_initial_points,
    get_jaxified_graph,
    get_jaxified_logp,
)
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pymc.util import _get_seeds_per_chain, get_default_varnames

from tracestore._utils.aliases import Json, Named, PyTree
from tracestore.adapter import Graph, Probe, Run, ZarrTrace, kept_as, saves_warmup
from tracestore.adapter.commits import resumed_commit
from tracestore.errors import InvalidInputError
from tracestore.samplers._shared.identities import strategy_digest
from tracestore.samplers.jax.driver import Job
from tracestore.samplers.jax.starts import Space
from tracestore.samplers.pymc.centring import uncentred
from tracestore.samplers.pymc.fit import DENSITIES, Fit
from tracestore.samplers.pymc.model import variables_named
from tracestore.samplers.pymc.options import only
from tracestore.samplers.pymc.probes import density_probe, variables_probe
from tracestore.samplers.pymc.recording.resuming import initvals_digest

_IDATA_KWARGS = ("coords", "dims", "save_warmup", *DENSITIES)
# They say how PyMC transforms all draws at once, which is never done here.
_NEEDLESS = ("postprocessing_backend", "postprocessing_vectorize", "postprocessing_chunks")
_WINDOW_OPTIONS = ("is_mass_matrix_diagonal", "initial_step_size")


def sample(trace: ZarrTrace, model: Model, call: Named, nuts: Named) -> xr.DataTree:
    """`call` has the locals of `pm.sample`, and `nuts` its options for the sampler."""
    tree = _Call(trace, model, call, nuts).sample()
    has_draws = any(rv.name in tree.posterior for rv in model.free_RVs)
    if call["compute_convergence_checks"] and has_draws:
        warnings = run_convergence_checks(tree, model)
        if not call["quiet"]:
            log_warnings(warnings)
    return tree


class _Call:
    """One call. Positions are lists of unconstrained arrays, as in PyMC's own."""

    def __init__(self, trace: ZarrTrace, model: Model, call: Named, nuts: Named) -> None:
        self._trace, self._model, self._call = trace, model, call
        self._library, self._chains = call["nuts_sampler"], call["chains"]
        self._tune = 1000 if call["tune"] is None else call["tune"]
        options = only("idata_kwargs", call["idata_kwargs"], _IDATA_KWARGS)
        asked = options.get("save_warmup", not call["discard_tuned_samples"])
        self._saves_warmup = saves_warmup(trace, asked)
        self._nuts = {name: value for name, value in nuts.items() if name not in _NEEDLESS}
        self._target = self._nuts.pop("target_accept", 0.8)
        self._jitter = self._nuts.pop("jitter", True)
        commit = resumed_commit(trace)
        self._earlier = commit.identity if commit else {}
        self._method = self._chain_method(self._nuts.pop("chain_method", "parallel"))
        chosen = variables_named(model, call["var_names"])
        keeps_transformed = self._nuts.pop("keep_untransformed", False)
        self._variables = list(get_default_varnames(chosen, keeps_transformed))
        self._names = [variable.name for variable in self._variables]
        self._kept = kept_as(trace, self._names)
        self._fit = Fit(trace, model, options)
        self._fit.densities.require(self._names, self._kept)
        (seed,) = _get_seeds_per_chain(int(call["random_seed_list"][0]), 1)
        self._seed = int(seed)
        if call["random_seed"] is None:  # so that a script without one resumes too
            self._seed = self._earlier.get("the seed that PyMC drew", self._seed)

    def _chain_method(self, asked: str) -> str:
        """Each rounds in its own way, so a resume keeps the one that stood in for `parallel`."""
        usual = ("parallel", "vectorized", "sequential")
        if asked not in usual:
            raise InvalidInputError(f"chain_method={asked!r} is not one of {usual}.")
        if asked != "parallel" or self._chains == 1:
            return asked
        otherwise = "sequential" if self._library == "numpyro" else "vectorized"
        has_devices = jax.local_device_count() >= self._chains
        if self._earlier.get("chain_method") == "parallel" and not has_devices:
            raise InvalidInputError(
                f"{self._trace.path} has each of its {self._chains} chains on a device of its own, "
                f"and JAX now has {jax.local_device_count()}. On a CPU, sample before anything "
                "else in the script uses JAX."
            )
        is_parallel = has_devices and self._earlier.get("chain_method") != otherwise
        return "parallel" if is_parallel else otherwise

    def sample(self) -> xr.DataTree:
        is_numpyro = self._library == "numpyro"
        density = get_jaxified_logp(self._model, negative_logp=not is_numpyro)  # a misnamed sign
        position = _get_batched_jittered_initial_points(
            self._model,
            self._chains,
            self._call["initvals"],
            self._seed,
            logp_fn=density,
            jitter=self._jitter,
        )
        constrain = get_jaxified_graph(self._model.value_vars, self._variables)

        def values(position: Sequence[PyTree]) -> Json:
            draw = dict(zip(self._names, constrain(*position), strict=True))
            return uncentred(self._fit.shifts, draw)

        run = self._with_numpyro if is_numpyro else self._with_blackjax
        run(density, values, position, jax.random.PRNGKey(self._seed))
        return self._fit.finish(self._run, shows_warmup=self._saves_warmup)

    def _space(self, is_dense: bool) -> Space:
        names = [rv.name for rv in self._model.free_RVs]
        return Space(names, self._fit.start(self._chains, dense=names if is_dense else ()))

    def _with_numpyro(self, potential: Any, values: Any, position: PyTree, key: PyTree) -> None:
        adapter = import_module("tracestore.samplers.numpyro")  # an extra of its own
        nuts = import_module("numpyro.infer").NUTS
        mcmc = adapter.MCMC(
            nuts(potential_fn=potential, target_accept_prob=self._target, **self._nuts),
            trace=self._trace,
            num_warmup=self._tune,
            num_samples=self._call["draws"],
            num_chains=self._chains,
            postprocess_fn=values,
            chain_method=self._method,
            progress_bar=bool(self._call["progressbar"]),
            save_warmup=self._saves_warmup,
        )
        space = self._space(is_dense=bool(self._nuts.get("dense_mass")))
        mcmc._begin, mcmc._space_for = self._begin, lambda *_: space
        keys = jax.random.split(key, self._chains) if self._chains > 1 else key
        mcmc.run(keys, init_params=position)

    def _with_blackjax(self, density: Any, values: Any, position: PyTree, key: PyTree) -> None:
        windows = import_module("tracestore.samplers.blackjax.windows")  # an extra of its own
        states = import_module("tracestore.samplers.blackjax.states")
        parameters = dict(self._nuts)
        if (name := parameters.pop("algorithm", "nuts")) not in ("nuts", "hmc"):
            raise InvalidInputError(f'algorithm={name!r} is not "nuts" or "hmc".')
        if self._tune < 1:
            raise InvalidInputError("BlackJAX's adaptation needs a tune of 1 or more.")
        algorithm = getattr(import_module("blackjax"), name)
        options = {name: parameters.pop(name) for name in _WINDOW_OPTIONS if name in parameters}
        space = self._space(is_dense=not options.get("is_mass_matrix_diagonal", True))
        start, step = windows.window_adapted(
            algorithm,
            density,
            self._tune,
            space,
            target_acceptance_rate=self._target,
            parameters=parameters,
            **options,
        )
        job = Job(
            trace=self._trace,
            draws=self._call["draws"],
            warmup=self._tune,
            save_warmup=self._saves_warmup,
            chains=self._chains if self._chains > 1 else None,
            chain_batch=1 if self._method == "sequential" else None,
            mapper=jax.pmap if self._method == "parallel" else None,
            progress_bar=bool(self._call["progressbar"]),
            begin=self._begin,
            space=space,
        )
        held = states.density_from(lambda x: algorithm.init(x, density))
        kernel = states.kernel_of(step, stored=values)
        job.run("blackjax", kernel, start, position, key, density=held)

    def _begin(
        self,
        trace: ZarrTrace,
        library: str,
        *,
        identity: Json,
        probes: Sequence[Probe],
        graph: Graph,
        attrs: Json,
        dims: object,
        **options: Any,
    ) -> Run:
        """The adapter's run, described in the model's terms."""
        model, call = self._model, self._call
        start = model.initial_point(random_seed=0)
        stored = [each for each in self._variables if self._kept.get(each.name, True)]
        # PyMC's terms have names, so the adapter's own density only checks where the chains are.
        theirs = [
            probe if probe.takes_steps else replace(probe, points=[], name="sampler's density")
            for probe in probes
        ]
        own = {
            "the sampler": f"pymc with {library}",
            "the seed that PyMC drew": self._seed,
            "initvals": initvals_digest(model, call["initvals"], self._chains),
            "chain_method": self._method,
            "target_accept": self._target,
            "jitter": self._jitter,
            **{name: _comparable(value) for name, value in self._nuts.items()},
            "var_names": self._names,
        }
        # The start follows from these, and moves with any edit that a probe could name.
        identity = {name: value for name, value in identity.items() if name != "init_params"}
        self._run = self._fit.begin(
            library,
            identity=identity | own,
            probes=[density_probe(model, start), variables_probe(model, stored, start), *theirs],
            libraries=graph.libraries,
            attrs=attrs | {"tuning_steps": self._tune},
            **options,
        )
        self._fit.store_data(self._run)
        return self._run


def _comparable(option: object) -> object:
    return strategy_digest(option) if callable(option) else option
