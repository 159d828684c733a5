"""`ts.loo`: PSIS leave-one-out cross-validation in one pass over the observations."""

from collections.abc import Callable
from typing import Any

import arviz_stats
import dask
import dask.array as da
import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_stats.base import array_stats
from arviz_stats.loo.loo_helper import (
    _check_log_jacobian,
    _prepare_loo_inputs,
    _warn_pareto_k,
    _warn_pointwise_loo,
)
from arviz_stats.utils import ELPDDataLOO

from tracestore.errors import InvalidInputError, _warn
from tracestore.stats import labels
from tracestore.stats.aliases import Data
from tracestore.stats.arviz import blockwise, plugin
from tracestore.stats.engine import blocks, passes
from tracestore.stats.inputs import selecting
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.kernels import statistic
from tracestore.store.format.schema import SAMPLE_DIMS
from tracestore.store.read.trees import build_tree


def loo(
    data: Data,
    pointwise: bool | None = None,
    var_name: str | None = None,
    reff: float | None = None,
    log_lik_fn: Callable[..., object] | None = None,
    log_weights: xr.DataArray | None = None,
    pareto_k: xr.DataArray | None = None,
    log_jacobian: xr.DataArray | None = None,
    mixture: bool = False,
    moment_match: bool = False,
    model: object = None,
    *,
    memory: int | str | None = None,
    progress: bool | None = None,
) -> ELPDDataLOO:
    """PSIS-LOO, as `arviz.loo` gives it but with lazy `log_weights`, which it never reads.

    Giving weights, `mixture` or `moment_match` hands the work to ArviZ, since those need them.

    Args:
        data: A path or a tree with a `log_likelihood` group, or that group or variable alone.
        pointwise: Keep each observation's values too. The default is ArviZ's setting.
        var_name: Which log-likelihood, if there are several.
        reff: The draws' relative efficiency. The default is from the posterior, or else 1.
        log_lik_fn: As in ArviZ, a function that computes the log-likelihood.
        log_weights, pareto_k: Smoothed weights and their k, if they are known already.
        log_jacobian: For each observation, the adjustment for a transformed response.
        mixture: Whether the draws are from the mixture of all leave-one-out posteriors.
        moment_match: Improve observations with a high k by moment matching.
        model: The model that moment matching needs.
        memory: The budget for draws and working space. The default is the dask setting
            `tracestore.memory`, or 128 MB a core and at least 512 MB.
        progress: Whether to show a bar. By default a long job in a terminal has one.

    Returns:
        ArviZ's result, with `elpd`, `se` and `p`. `arviz.compare` takes it.

    Raises:
        InvalidInputError: There is no log-likelihood, too few draws, or a weighted group is given.
        RunNotFoundError, DamagedRunError: There is no run at the path, or its draws are damaged.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chains=4).writer(range(4)) as writer:
        ...     writer.extend({"x": np.random.default_rng(0).normal(size=(4, 1000, 3))})
        >>> x = ts.open("run").posterior["x"]
        >>> round(ts.loo(-((x / 10) ** 2) - 1).elpd)
        -3
    """
    with DrawSet.of(data) as draws:
        if draws.is_whole_tree:
            tree = build_tree(draws.equal_groups, draws.attrs)
        else:
            tree = build_tree({"log_likelihood": draws.equal}, {})
            reff = 1.0 if reff is None else reff
        if log_lik_fn is None:
            _warn_if_outdated(tree)
        if log_weights is not None or pareto_k is not None or mixture or moment_match:
            plugin.install()
            with dask.config.set({"tracestore.memory": blocks.budget(memory)}):
                return arviz_stats.loo(
                    tree,
                    pointwise=pointwise,
                    var_name=var_name,
                    reff=reff,
                    log_lik_fn=log_lik_fn,
                    log_weights=log_weights,
                    pareto_k=pareto_k,
                    log_jacobian=log_jacobian,
                    mixture=mixture,
                    moment_match=moment_match,
                    model=model,
                )

        if log_lik_fn is None:
            dataset = _stored_log_likelihood(tree, var_name)
        else:
            computed = _prepare_loo_inputs(tree, var_name, log_lik_fn=log_lik_fn).log_likelihood
            dataset = selecting.select(DrawSet.of(computed).equal, SAMPLE_DIMS)
        ((name, variable),) = dataset.data_vars.variables.items()
        if variable.size == 0:
            raise InvalidInputError(f"The log-likelihood {name!r} is empty: {variable.sizes}.")
        jacobian = _check_log_jacobian(log_jacobian, labels.parameter_dims(variable, SAMPLE_DIMS))
        samples = dataset.sizes["chain"] * dataset.sizes["draw"]
        if reff is None:
            reff = _mean_ess(tree, memory, progress) / samples if dataset.sizes["chain"] > 1 else 1
        request = statistic.loo(samples, reff)
        rows = passes.compute({name: variable}, SAMPLE_DIMS, [request], memory, progress)[name]

    elpd_i, shape, p_loo_i = (
        labels.as_dataset(dataset, SAMPLE_DIMS, {name: row})[name] for row in rows
    )
    if jacobian is not None:
        elpd_i = elpd_i + jacobian.reindex_like(elpd_i).variable
    if pointwise is None:
        pointwise = rcParams["stats.ic_pointwise"]
    result = _result(elpd_i, shape, p_loo_i, samples, pointwise)
    if pointwise:
        result.log_weights = _lazy_weights(dataset[name], reff)
    return result


def _lazy_weights(log_likelihood: xr.DataArray, reff: float) -> xr.DataArray:
    """For what goes on from a result, such as moment matching, and reads a few of them."""

    def smoothed(block: xr.DataArray) -> xr.DataArray:
        return block.azstats.psislw(r_eff=reff, dim=list(SAMPLE_DIMS))[0].astype(float)

    if log_likelihood.chunks is None:  # unnamed, or dask would hash all of it
        whole = da.from_array(log_likelihood.values, chunks=-1, name=False)
        log_likelihood = log_likelihood.copy(data=whole)
    # In ArviZ's order.
    dims = [*labels.parameter_dims(log_likelihood.variable, SAMPLE_DIMS), *SAMPLE_DIMS]
    like = xr.DataArray(np.empty((0,) * len(dims)), dims=dims, name=log_likelihood.name)
    return blockwise.transform(smoothed, log_likelihood, SAMPLE_DIMS, like)


def _warn_if_outdated(tree: xr.DataTree) -> None:
    made, drawn = (tree.children.get(name) for name in ("log_likelihood", "posterior"))
    if made is None:
        return
    reason = made.attrs.get("outdated")
    if drawn is not None and not reason:
        have, total = (
            each.sizes.get("chain", 1) * each.sizes.get("draw", 0) for each in (made, drawn)
        )
        reason = have < total and f"it covers {have:,} of the posterior's {total:,} draws"
    if reason:
        _warn(f"The log-likelihood is not that of this posterior: {reason}. Compute it again.")


def _stored_log_likelihood(tree: xr.DataTree, var_name: str | None) -> xr.Dataset:
    group = DrawSet.of(tree, "log_likelihood").equal
    names = list(group.data_vars)
    if var_name not in names and (var_name is not None or len(names) != 1):
        raise InvalidInputError(f"var_name={var_name!r} must name one log-likelihood of {names}.")
    return selecting.select(group[[var_name or names[0]]], SAMPLE_DIMS)


def _mean_ess(tree: xr.DataTree, memory: int | str | None, progress: bool | None) -> float:
    if "posterior" not in tree.children:
        raise InvalidInputError("There is no posterior to estimate reff from. Give reff.")
    variables = selecting.select(DrawSet.of(tree).equal, SAMPLE_DIMS).data_vars.variables
    sizes = passes.compute(variables, SAMPLE_DIMS, [statistic.ess("mean")], memory, progress)
    return np.concatenate([each.ravel() for each in sizes.values()]).mean()


def _result(
    elpd_i: xr.DataArray, shape: xr.DataArray, p_loo_i: xr.DataArray, samples: int, pointwise: bool
) -> ELPDDataLOO:
    if unfitted := int((shape.isnull() & elpd_i.notnull()).sum()):
        _warn(
            f"{unfitted} of {shape.size} observations of {shape.name!r} have ties in the tail of "
            "their weights. Those weights are not smoothed, and their Pareto k is NaN."
        )
    warning, good_k = _warn_pareto_k(shape, samples)
    elpd, se, p_loo, _ = array_stats.loo_summary(elpd_i.values, p_loo_i.values)
    if pointwise:
        _warn_pointwise_loo(elpd, elpd_i.values)
    by_point: dict[str, Any] = {"elpd_i": elpd_i, "pareto_k": shape} if pointwise else {}
    return ELPDDataLOO(
        elpd=elpd,
        se=se,
        p=p_loo,
        n_samples=samples,
        n_data_points=elpd_i.size,
        scale="log",
        warning=warning,
        good_k=good_k,
        **by_point,
    )
