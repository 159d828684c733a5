"""Lazy results of a NumPyro model, and draws from a guide."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import xarray as xr
from numpyro import handlers
from numpyro.primitives import Messenger

from tracestore._utils.aliases import Named, PyTree
from tracestore.adapter import ZarrTrace
from tracestore.errors import InvalidInputError
from tracestore.predictive.aliases import Function, Seed
from tracestore.predictive.functions import mapped
from tracestore.predictive.inputs import DrawBlock, Posterior
from tracestore.predictive.splitting import decline, splits
from tracestore.samplers.jax.blocks import Carry, Kernel, Key
from tracestore.samplers.jax.driver import Job
from tracestore.samplers.numpyro.model import is_factor, outline
from tracestore.stats.aliases import Data

type Model = Function


def posterior_predictive(
    idata: Data,
    model: Model,
    *,
    args: Sequence[object] = (),
    kwargs: Named | None = None,
    var_names: Sequence[str] | None = None,
    per_observation: Sequence[str] = (),
    random_seed: Seed = None,
    dims: Named | None = None,
    coords: Named | None = None,
    memory: int | str = "256MB",
) -> xr.Dataset:
    """Draws of the observed sites, and of any site that the posterior lacks.

    Args:
        idata: A path, a tree or a Dataset.
        model: The model's function.
        args, kwargs: The model's arguments, which may be new data. Observed values are not used.
        var_names: The sites to return instead.
        per_observation: Names of the model's arguments that have a row for each observation.
            Statistics then compute a few observations at a time.
        random_seed: With a draw's chain and draw labels, this alone decides its random numbers.
        dims, coords: Dimension names by site, in place of its plates', and labels by dimension.
        memory: The budget for the blocks that are computed at once.

    Returns:
        A lazy Dataset over chains and draws, with the model's dims. Nothing is stored.

    Raises:
        InvalidInputError: A name is not the model's, or the posterior lacks a variable that is
            needed or has it in another shape.

    Example:
        >>> import numpyro
        >>> from numpyro.distributions import Normal
        >>> import tracestore as ts
        >>> from tracestore.samplers.numpyro import posterior_predictive
        >>> def model(y):
        ...     numpyro.sample("y", Normal(numpyro.sample("mu", Normal())), obs=y)
        >>> with ts.ZarrTrace("run").writer() as writer:  # stands for a fit
        ...     writer.extend({"mu": [0.1, 0.2, 0.3]})
        >>> posterior_predictive("run", model, args=(None,), random_seed=0)["y"].values.shape
        (1, 3)
    """
    request = _Request("predictive", model, args, kwargs or {}, var_names, per_observation)
    return request.dataset(Posterior.of(idata), random_seed, dims or {}, coords or {}, memory)


def log_likelihood(
    idata: Data,
    model: Model,
    *,
    args: Sequence[object] = (),
    kwargs: Named | None = None,
    var_names: Sequence[str] | None = None,
    per_observation: Sequence[str] = (),
    random_seed: Seed = None,
    dims: Named | None = None,
    coords: Named | None = None,
    memory: int | str = "256MB",
) -> xr.Dataset:
    """The pointwise log-density of each observed site.

    Args:
        args, kwargs: The model's arguments, with the observed data.
        var_names: Observed sites. The default is all of them.
        idata, model, per_observation, dims, coords, memory: As in `posterior_predictive`.
        random_seed: Of no use here, as nothing is drawn.

    Returns:
        A lazy Dataset over chains and draws, with the model's dims. Nothing is stored.

    Raises:
        InvalidInputError: As for `posterior_predictive`.

    Example:
        >>> import numpyro
        >>> from numpyro.distributions import Normal
        >>> import tracestore as ts
        >>> from tracestore.samplers.numpyro import log_likelihood
        >>> def model(y):
        ...     numpyro.sample("y", Normal(numpyro.sample("mu", Normal())), obs=y)
        >>> with ts.ZarrTrace("run").writer() as writer:  # stands for a fit
        ...     writer.extend({"mu": [0.1, 0.2, 0.3]})
        >>> print(f"{log_likelihood('run', model, args=(0.3,))['y'].max():.2f}")
        -0.92
    """
    request = _Request("log_likelihood", model, args, kwargs or {}, var_names, per_observation)
    return request.dataset(Posterior.of(idata), random_seed, dims or {}, coords or {}, memory)


def deterministics(
    idata: Data,
    model: Model,
    *,
    args: Sequence[object] = (),
    kwargs: Named | None = None,
    var_names: Sequence[str] | None = None,
    per_observation: Sequence[str] = (),
    random_seed: Seed = None,
    dims: Named | None = None,
    coords: Named | None = None,
    memory: int | str = "256MB",
) -> xr.Dataset:
    """The deterministic sites, computed again from the draws.

    Args:
        args, kwargs: The model's arguments.
        var_names: Deterministic sites. The default is all of them.
        idata, model, per_observation, dims, coords, memory: As in `posterior_predictive`.
        random_seed: Of no use here, as nothing is drawn.

    Returns:
        A lazy Dataset over chains and draws, with the model's dims. Nothing is stored.

    Raises:
        InvalidInputError: As for `posterior_predictive`.

    Example:
        >>> import numpyro
        >>> from numpyro.distributions import Normal
        >>> import tracestore as ts
        >>> from tracestore.samplers.numpyro import deterministics
        >>> def model():
        ...     numpyro.deterministic("twice", 2 * numpyro.sample("mu", Normal()))
        >>> with ts.ZarrTrace("run").writer() as writer:  # stands for a fit
        ...     writer.extend({"mu": [0.1, 0.2, 0.3]})
        >>> print(deterministics("run", model)["twice"].values)
        [[0.2 0.4 0.6]]
    """
    request = _Request("deterministic", model, args, kwargs or {}, var_names, per_observation)
    return request.dataset(Posterior.of(idata), random_seed, dims or {}, coords or {}, memory)


def prior_predictive(
    model: Model,
    draws: int = 500,
    *,
    args: Sequence[object] = (),
    kwargs: Named | None = None,
    var_names: Sequence[str] | None = None,
    per_observation: Sequence[str] = (),
    random_seed: Seed = None,
    dims: Named | None = None,
    coords: Named | None = None,
    memory: int | str = "256MB",
) -> xr.Dataset:
    """One chain of every site, from the prior.

    Args:
        draws: The chain's length.
        args, kwargs: The model's arguments. Observed values are not used.
        var_names: The sites to return instead.
        model, per_observation, random_seed, dims, coords, memory: As in `posterior_predictive`.

    Returns:
        A lazy Dataset over chains and draws, with the model's dims. Nothing is stored.

    Raises:
        InvalidInputError: A name is not the model's, or `draws` is not a count.

    Example:
        >>> import numpyro
        >>> from numpyro.distributions import Normal
        >>> from tracestore.samplers.numpyro import prior_predictive
        >>> def model(y):
        ...     numpyro.sample("y", Normal(numpyro.sample("mu", Normal())), obs=y)
        >>> prior_predictive(model, 10, args=(None,), random_seed=0)["y"].values.shape
        (1, 10)
    """
    request = _Request("prior", model, args, kwargs or {}, var_names, per_observation)
    return request.dataset(Posterior.empty(draws), random_seed, dims or {}, coords or {}, memory)


class _Unobserved(Messenger):
    """Has observed sites drawn anew, in the shape of their data."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["is_observed"] and not is_factor(msg):
            fn, shape = msg["fn"], jnp.shape(msg["value"])
            batch = jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
            msg.update(fn=fn.expand(batch), value=None, is_observed=False)


@dataclass
class _Request:
    kind: Literal["predictive", "log_likelihood", "deterministic", "prior"]
    model: Model
    args: Sequence[object]
    kwargs: Named
    var_names: Sequence[str] | None
    per_observation: Sequence[str]

    def dataset(
        self, posterior: Posterior, seed: Seed, dims: Named, coords: Named, memory: int | str
    ) -> xr.Dataset:
        model = outline(self.model, self.args, self.kwargs)
        sites, latent, stored = model.sites, model.latent, posterior.shapes
        posterior.require(latent)
        drawn = [name for name in latent if name not in stored]
        self._given = {name for name in latent if name in stored}
        for name in self._given:
            if stored[name] != sites[name].shape:
                raise InvalidInputError(
                    f"{name!r} has shape {stored[name]} in the posterior and {sites[name].shape} "
                    "in the model. To draw it anew, drop it from the posterior that you pass."
                )
        self._is_random = self.kind in ("predictive", "prior")
        if drawn and not self._is_random:
            raise InvalidInputError(
                f"The posterior lacks {drawn[0]!r}, and the model's arguments give it no data."
            )
        observed = [name for name, site in sites.items() if site.is_observed]
        usual = {
            "predictive": [*observed, *drawn],
            "log_likelihood": observed,
            "deterministic": [name for name, site in sites.items() if site.is_deterministic],
            "prior": list(sites),
        }[self.kind]
        self._names = usual if self.var_names is None else list(self.var_names)
        allowed = sites if self._is_random else usual
        if not self._names or not set(self._names) <= set(allowed):
            raise InvalidInputError(f"Choose var_names among {list(allowed)}, not {self._names}.")
        own = model.dims
        if self.kind == "log_likelihood":  # a density has no event axes
            own = {name: axes[: len(axes) - sites[name].event_axes] for name, axes in own.items()}
        return mapped(
            posterior,
            self._evaluate,
            seed,
            observations=self._split(posterior, drawn),
            backend="jax",
            memory=memory,
            dims={**own, **dims},
            coords=coords,
        )

    def _trace(self, key: Key, draw: PyTree, data: Named, fixed: Named) -> Any:
        call = inspect.signature(self.model).bind(*self.args, **self.kwargs)
        call.arguments.update(data)
        model = _Unobserved(self.model) if self._is_random else self.model
        values = {name: draw[name] for name in self._given} | dict(fixed)
        given = handlers.substitute(model, values)
        return handlers.trace(handlers.seed(given, key)).get_trace(*call.args, **call.kwargs)

    def _evaluate(self, key: Key, draw: PyTree, data: Named | None = None) -> dict[str, Any]:
        sites = self._trace(key, draw, data or {}, {})
        if self.kind == "log_likelihood":
            return {name: sites[name]["fn"].log_prob(sites[name]["value"]) for name in self._names}
        return {name: sites[name]["value"] for name in self._names}

    def _split(self, posterior: Posterior, drawn: list[str]) -> dict[str, Any] | None:
        given = inspect.signature(self.model).bind(*self.args, **self.kwargs).arguments
        if unknown := [name for name in self.per_observation if name not in given]:
            raise InvalidInputError(
                f"per_observation has {unknown[0]!r}, which is not among {list(given)}."
            )
        data = {name: given[name] for name in self.per_observation if given[name] is not None}
        if not data:
            return None
        if shared := [name for name in drawn if name not in self._names]:
            decline(f"{shared[0]!r} would be drawn again for each part")
            return None
        first, key = DrawBlock(posterior, slice(1), slice(1)), jax.random.key(0)
        draw = {name: first[name][0] for name in self._given}
        if not self._is_random:
            return data if splits(lambda part: self._evaluate(key, draw, part), data) else None

        # Random numbers differ between a part and the whole, but their densities must not.
        def densities(part: Named) -> dict[str, Any]:
            sites = self._trace(key, draw, part["data"], part["values"])
            return {
                name: site["fn"].log_prob(site["value"]) if "fn" in site else site["value"]
                for name, site in sites.items()
                if name in self._names
            }

        values, count = self._evaluate(key, draw), len(next(iter(data.values())))
        if odd := [name for name, x in values.items() if x.shape[:1] != (count,)]:
            decline(f"{odd[0]!r} does not have the observations as its first axis")
            return None
        return data if splits(densities, {"data": data, "values": values}) else None


def sample_guide(
    guide: Model,
    params: Named,
    key: Key,
    *,
    draws: int,
    trace: ZarrTrace,
    model: Model | None = None,
    args: Sequence[object] = (),
    kwargs: Named | None = None,
    progress_bar: bool = True,
) -> xr.DataTree:
    """Store draws from a fitted SVI guide.

    Args:
        guide: The guide's function, or an autoguide.
        params: `SVIRunResult.params`.
        key: A JAX key or an integer.
        draws: The length of a chain.
        trace: Where the draws go.
        model: Gives deterministic sites, dims and observed data. An autoguide knows its own.
        args, kwargs: The arguments of the guide and the model.
        progress_bar: Whether to show one.

    Returns:
        The lazy tree of `ts.open`.

    Raises:
        InvalidInputError: An argument cannot be used, or a resume has another guide, fit or key
            than the run.
        RunExistsError, ChainBusyError, WriteError: As for `ZarrTrace.writer`.

    Example:
        >>> import numpyro
        >>> from numpyro.distributions import Normal
        >>> import tracestore as ts
        >>> from tracestore.samplers.numpyro import sample_guide
        >>> def guide():
        ...     numpyro.sample("mu", Normal(numpyro.param("loc", 0.0)))
        >>> idata = sample_guide(guide, {"loc": 1.0}, 0, draws=10, trace=ts.ZarrTrace("run"))
        >>> idata.posterior["mu"].shape
        (1, 10)
    """
    model, keywords = model or getattr(guide, "model", None), kwargs or {}

    def latents(function: Model, key: Key, values: Named) -> dict[str, Any]:
        run = handlers.seed(handlers.substitute(function, {**params, **values}), key)
        return {
            name: site["value"]
            for name, site in handlers.trace(run).get_trace(*args, **keywords).items()
            if site["type"] in ("sample", "deterministic")
            and not (site.get("is_observed") or site.get("infer", {}).get("is_auxiliary"))
        }

    def step(carry: Carry, index: jax.Array, _: PyTree) -> tuple[Carry, PyTree]:
        guide_key, model_key = jax.random.split(jax.random.fold_in(carry[0], index))
        values = latents(guide, guide_key, {})
        return carry, latents(model, model_key, values) if model else values

    kernel = Kernel(step, lambda carry, values, _: (values, {}))
    job = Job(trace=trace, draws=draws, progress_bar=progress_bar, attrs={"method": "variational"})
    return job.run(
        "numpyro", kernel, lambda *carry: carry, (), key, model=outline(model, args, keywords)
    )
