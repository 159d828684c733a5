"""Lazy results of a PyMC model, for the data that it holds at the time of the call."""

from collections.abc import Iterable, Sequence

import pymc as pm
import xarray as xr
from pymc import Model
from pymc.sampling.forward import observed_dependent_deterministics

from tracestore._utils.aliases import Json, Named
from tracestore.predictive.aliases import Seed
from tracestore.predictive.inputs import Posterior
from tracestore.samplers.pymc.functions import CompileMode
from tracestore.samplers.pymc.request import Request
from tracestore.stats.aliases import Data


def posterior_predictive(
    idata: Data,
    model: Model | None = None,
    *,
    var_names: Sequence[str] | None = None,
    redraw: Sequence[str] = (),
    per_observation: Sequence[str] = (),
    random_seed: Seed = None,
    memory: int | str = "256MB",
    labels: Json | None = None,
    mode: CompileMode = None,
) -> xr.Dataset:
    """Draws of the observed variables. For new data, call `pm.set_data` first.

    Args:
        idata: A path, a tree or a Dataset.
        model: The default is that of the `with` block.
        var_names: The variables to return instead.
        redraw: Free variables to draw anew rather than take from the posterior.
        per_observation: Names of the `pm.Data` that have a row for each observation. Statistics
            then compute a few observations at a time.
        random_seed: With a draw's chain and draw labels, this alone decides its random numbers.
        memory: The budget for the blocks that are computed at once.
        labels: A dict with `coords` and `dims`, on top of the model's.
        mode: PyTensor's, for numba or C.

    Returns:
        A lazy Dataset over chains and draws, with the model's dims. Nothing is stored.

    Raises:
        InvalidInputError: A name is not the model's, or the posterior lacks a variable that is
            needed or has it in another shape.

    Example:
        >>> import pymc as pm
        >>> import tracestore as ts
        >>> from tracestore.samplers.pymc import posterior_predictive
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("mu"), observed=[0.3, -0.1])
        >>> with ts.ZarrTrace("run").writer() as writer:  # stands for a fit
        ...     writer.extend({"mu": [0.1, 0.2, 0.3]})
        >>> posterior_predictive("run", model, random_seed=0)["y"].values.shape
        (1, 3, 2)
    """
    options, model = _options(locals()), pm.modelcontext(model)
    usual = [*model.observed_RVs, *observed_dependent_deterministics(model)]
    return Request(Posterior.of(idata), model, "predictive", usual, **options).dataset()


def log_likelihood(
    idata: Data,
    model: Model | None = None,
    *,
    var_names: Sequence[str] | None = None,
    redraw: Sequence[str] = (),
    per_observation: Sequence[str] = (),
    random_seed: Seed = None,
    memory: int | str = "256MB",
    labels: Json | None = None,
    mode: CompileMode = None,
) -> xr.Dataset:
    """The pointwise log-density of each observed variable.

    Args:
        var_names: Observed variables. The default is all of them.
        idata, model, per_observation, memory, labels, mode: As in `posterior_predictive`.
        redraw, random_seed: Of no use here, as nothing is drawn. `redraw` must be empty.

    Returns:
        A lazy Dataset over chains and draws, with the model's dims. Nothing is stored.

    Raises:
        InvalidInputError: As for `posterior_predictive`.

    Example:
        >>> import pymc as pm
        >>> import tracestore as ts
        >>> from tracestore.samplers.pymc import log_likelihood
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("mu"), observed=[0.3, -0.1])
        >>> with ts.ZarrTrace("run").writer() as writer:  # stands for a fit
        ...     writer.extend({"mu": [0.1, 0.2, 0.3]})
        >>> log_likelihood("run", model)["y"].values[0, 0].round(2)
        array([-0.94, -0.94])
    """
    options, model = _options(locals()), pm.modelcontext(model)
    return Request(Posterior.of(idata), model, "density", model.observed_RVs, **options).dataset()


def deterministics(
    idata: Data,
    model: Model | None = None,
    *,
    var_names: Sequence[str] | None = None,
    redraw: Sequence[str] = (),
    per_observation: Sequence[str] = (),
    random_seed: Seed = None,
    memory: int | str = "256MB",
    labels: Json | None = None,
    mode: CompileMode = None,
) -> xr.Dataset:
    """The `pm.Deterministic` variables, computed again from the draws.

    Args:
        var_names: Deterministics. The default is all of them.
        idata, model, per_observation, memory, labels, mode: As in `posterior_predictive`.
        redraw, random_seed: Of no use here, as nothing is drawn. `redraw` must be empty.

    Returns:
        A lazy Dataset over chains and draws, with the model's dims. Nothing is stored.

    Raises:
        InvalidInputError: As for `posterior_predictive`.

    Example:
        >>> import pymc as pm
        >>> import tracestore as ts
        >>> from tracestore.samplers.pymc import deterministics
        >>> with pm.Model() as model:
        ...     twice = pm.Deterministic("twice", 2 * pm.Normal("mu"))
        >>> with ts.ZarrTrace("run").writer() as writer:  # stands for a fit
        ...     writer.extend({"mu": [0.1, 0.2, 0.3]})
        >>> deterministics("run", model)["twice"].values
        array([[0.2, 0.4, 0.6]])
    """
    options, model = _options(locals()), pm.modelcontext(model)
    return Request(Posterior.of(idata), model, "fixed", model.deterministics, **options).dataset()


def prior_predictive(
    draws: int = 500,
    model: Model | None = None,
    *,
    var_names: Iterable[str] | None = None,
    per_observation: Sequence[str] = (),
    random_seed: Seed = None,
    memory: int | str = "256MB",
    labels: Json | None = None,
    mode: CompileMode = None,
) -> xr.Dataset:
    """One chain of every variable, from the prior.

    Args:
        draws: Its length.
        var_names: The variables to return instead.
        model, per_observation, random_seed, memory, labels, mode: As in `posterior_predictive`.

    Returns:
        A lazy Dataset over chains and draws, with the model's dims. Nothing is stored.

    Raises:
        InvalidInputError: A name is not the model's, or `draws` is not a count.

    Example:
        >>> import pymc as pm
        >>> from tracestore.samplers.pymc import prior_predictive
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("mu"), observed=[0.3, -0.1])
        >>> prior_predictive(10, model, random_seed=0)["y"].values.shape
        (1, 10, 2)
    """
    options, model = _options(locals()), pm.modelcontext(model)
    usual, redraw = [*model.basic_RVs, *model.deterministics], [rv.name for rv in model.free_RVs]
    return Request(
        Posterior.empty(draws), model, "predictive", usual, redraw=redraw, **options
    ).dataset()


def _options(call: Named) -> Json:
    return {name: value for name, value in call.items() if name not in ("idata", "draws", "model")}
