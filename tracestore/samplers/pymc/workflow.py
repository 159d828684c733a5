"""PyMC's calls before and after sampling, with results that stream into the run."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pymc as pm
import xarray as xr
from pymc import Model
from pymc.progress_bar import default_progress_theme
from rich.theme import Theme

from tracestore._utils.aliases import Json
from tracestore.adapter import run_of
from tracestore.errors import TraceError, _warn
from tracestore.predictive.aliases import Arrays, Seed
from tracestore.predictive.inputs import Posterior
from tracestore.samplers.pymc.fit import latest_draws, latest_prior
from tracestore.samplers.pymc.model import data_datasets
from tracestore.samplers.pymc.options import Source, check_sample_dims, mode_of, only
from tracestore.samplers.pymc.predictive import log_likelihood, prior_predictive
from tracestore.samplers.pymc.redrawing import roles
from tracestore.samplers.pymc.request import Request
from tracestore.samplers.pymc.results import described, store, unstored
from tracestore.stats.aliases import Data, Groups


def compute_log_likelihood(
    idata: Data,
    *,
    var_names: Sequence[str] | None = None,
    extend_inferencedata: bool = True,
    model: Model | None = None,
    sample_dims: Sequence[str] = ("chain", "draw"),
    progressbar: bool = True,
    backend: str | None = None,
    compile_kwargs: Json | None = None,
) -> xr.DataTree | xr.Dataset:
    """`pm.compute_log_likelihood`, stored as `log_likelihood` in the run that `idata` is from.

    Args:
        idata: A tree, or a run's path or trace. Draws in memory and in no run go to PyMC itself.
        var_names: Observed variables. The default is all of them.
        extend_inferencedata: Add the group to the tree, and replace the run's if it has one.
        model, sample_dims, progressbar, backend, compile_kwargs: As in
            `sample_posterior_predictive`.

    Returns:
        The tree, or without `extend_inferencedata` the group as a Dataset.

    Raises:
        InvalidInputError, WriteError: As for `sample_posterior_predictive`.

    Example:
        >>> import pymc as pm
        >>> import tracestore as ts
        >>> from tracestore.samplers.pymc import compute_log_likelihood
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("mu"), observed=[0.3, -0.1])
        >>> with ts.ZarrTrace("run").writer() as writer:  # stands for a fit
        ...     writer.extend({"mu": [0.1, 0.2, 0.3]})
        >>> idata = compute_log_likelihood(ts.open("run"), model=model, progressbar=False)
        >>> ts.open("run").log_likelihood["y"].shape
        (1, 3, 2)
    """
    arguments = dict(locals())
    if (source := Source.of(idata)) is None:
        return pm.compute_log_likelihood(**arguments)
    model = pm.modelcontext(model)
    check_sample_dims(sample_dims)
    mode = mode_of(backend, compile_kwargs)
    lazy = log_likelihood(source.groups["posterior"], model, var_names=var_names, mode=mode)
    groups = store(
        source.run,
        {"log_likelihood": described(lazy)},
        data_datasets(model),
        replaces=extend_inferencedata,
        draws=source.groups["posterior"],
        model=model,
        progressbar=progressbar,
    )
    if not extend_inferencedata:
        return groups["log_likelihood"]
    return _joined(source, {"log_likelihood": groups["log_likelihood"]}, extends=True)


def sample_posterior_predictive(
    trace: Data,
    model: Model | None = None,
    *,
    var_names: str | list[str] | None = None,
    sample_vars: str | list[str] | None = None,
    freeze_vars: str | list[str] | None = None,
    sample_dims: list[str] | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
    progressbar_theme: Theme | None = default_progress_theme,
    return_inferencedata: bool = True,
    extend_inferencedata: bool = False,
    predictions: bool = False,
    idata_kwargs: Json | None = None,
    backend: str | None = None,
    compile_kwargs: Json | None = None,
) -> xr.DataTree | Arrays:
    """`pm.sample_posterior_predictive`, stored in the run that `trace` is from.

    Args:
        trace: A tree or its posterior, or a run's path or trace. Draws in memory and in no run go
            to PyMC itself.
        model: The default is that of the `with` block.
        var_names: The variables to return. The default is `sample_vars`, or the observed ones.
        sample_vars: Variables to draw anew although the posterior has them.
        freeze_vars: Variables to take from the posterior although their inputs have changed.
        sample_dims: Only chains and draws.
        random_seed: With a draw's chain and draw labels, this alone decides its random numbers.
        progressbar, progressbar_theme: Whether to show one, and its colours.
        return_inferencedata: With False, the result is NumPy arrays by name, and is not stored.
        extend_inferencedata: Add the groups to the tree, and replace the run's if it has them.
        predictions: For new data. The groups are `predictions` and `predictions_constant_data`.
        idata_kwargs: `coords` and `dims`, on top of the model's.
        backend, compile_kwargs: A backend or a `mode`, for numba or C.

    Returns:
        The extended tree, or a new one with `posterior_predictive` and the model's data.

    Raises:
        InvalidInputError: An argument cannot be honoured, a name is not the model's, or the
            posterior lacks a variable that is needed.
        WriteError: Storage refused the result. The run is as it was.

    Example:
        >>> import pymc as pm
        >>> import tracestore as ts
        >>> from tracestore.samplers.pymc import sample_posterior_predictive
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("mu"), observed=[0.3, -0.1])
        >>> with ts.ZarrTrace("run").writer() as writer:  # stands for a fit
        ...     writer.extend({"mu": [0.1, 0.2, 0.3]})
        >>> result = sample_posterior_predictive("run", model, progressbar=False)
        >>> ts.open("run").posterior_predictive["y"].shape
        (1, 3, 2)
    """
    arguments = dict(locals())
    if (source := Source.of(trace)) is None:
        return pm.sample_posterior_predictive(**arguments)
    model = pm.modelcontext(model)
    check_sample_dims(sample_dims)
    labels = only("idata_kwargs", idata_kwargs, ["coords", "dims"])
    mode = mode_of(backend, compile_kwargs)
    _mention_potentials(model)
    returned, redrawn, frozen = roles(model, source.groups, var_names, sample_vars, freeze_vars)
    if not returned:
        return _joined(source, {}, extend_inferencedata) if return_inferencedata else {}
    result = Request(
        Posterior(source.groups["posterior"]),
        model,
        "predictive",
        usual=(),
        var_names=returned,
        redraw=redrawn,
        random_seed=random_seed,
        frozen=frozen,
        labels=labels,
        mode=mode,
        redraw_option="sample_vars",
    ).dataset()
    if not return_inferencedata:
        return _arrays(result)
    name = "predictions" if predictions else "posterior_predictive"
    results, data = {name: described(result)}, data_datasets(model, labels)
    if predictions and "constant_data" in data:
        results["predictions_constant_data"] = data["constant_data"]
    if extend_inferencedata and name in source.groups:
        _warn(f"The tree has a group {name!r} already, which is replaced.")
    groups = store(
        source.run,
        results,
        data={} if predictions else data,
        replaces=extend_inferencedata,
        draws=source.groups["posterior"],
        model=None if predictions else model,
        progressbar=progressbar,
        theme=progressbar_theme,
    )
    return _joined(source, groups, extend_inferencedata)


def sample_prior_predictive(
    draws: int = 500,
    model: Model | None = None,
    var_names: Iterable[str] | None = None,
    random_seed: Seed = None,
    return_inferencedata: bool = True,
    idata_kwargs: Json | None = None,
    backend: str | None = None,
    compile_kwargs: Json | None = None,
) -> xr.DataTree | Arrays:
    """`pm.sample_prior_predictive`, stored in the run that the same model had last or has next.

    Args:
        draws: The length of the one chain.
        var_names: The variables to return. The default is all but the data.
        random_seed: With a draw's number, this alone decides its random numbers.
        model, return_inferencedata, idata_kwargs, backend, compile_kwargs: As in
            `sample_posterior_predictive`.

    Returns:
        A tree with `prior`, `prior_predictive` and the model's data.

    Raises:
        InvalidInputError: An argument cannot be honoured, or a name is not the model's.

    Example:
        >>> import pymc as pm
        >>> from tracestore.samplers.pymc import sample_prior_predictive
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("mu"), observed=[0.3, -0.1])
        >>> sample_prior_predictive(10, model).prior_predictive["y"].shape
        (1, 10, 2)
    """
    model = pm.modelcontext(model)
    labels = only("idata_kwargs", idata_kwargs, ["coords", "dims"])
    _mention_potentials(model)
    mode = mode_of(backend, compile_kwargs)
    result = prior_predictive(
        draws, model, var_names=var_names, random_seed=random_seed, labels=labels, mode=mode
    )
    if not return_inferencedata:
        return {name: values[0] for name, values in _arrays(result).items()}
    result = unstored(described(result))
    observed = [rv.name for rv in model.observed_RVs if rv.name in result]
    parts = {"prior": [key for key in result if key not in observed], "prior_predictive": observed}
    groups = {name: result[keys] for name, keys in parts.items() if keys}
    latest_prior.note(model, groups)
    run = None
    with suppress(TraceError):  # it has been removed or replaced since
        run = run_of(latest_draws.of(model))
    if run is not None:
        store(run, groups, {}, replaces=False)
    # Not as stored: these need no posterior, so they can outlive a run that is sampled again.
    return xr.DataTree.from_dict(groups | data_datasets(model, labels))


def _arrays(result: xr.Dataset) -> Arrays:
    return {str(name): np.asarray(values) for name, values in result.compute().items()}


def _joined(source: Source, groups: Groups, extends: bool) -> xr.DataTree:
    if source.tree is None or not extends:
        return xr.DataTree.from_dict(groups)
    for name, group in groups.items():
        if name not in {"observed_data", "constant_data"} & {*source.groups}:  # those of the fit
            source.tree[name] = xr.DataTree(group)
    return source.tree


def _mention_potentials(model: Model) -> None:
    if model.potentials:
        _warn("Predictive draws take no account of the model's Potentials, so may be biased.")
