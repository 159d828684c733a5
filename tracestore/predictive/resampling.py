"""`ts.resample`: equally weighted draws from weighted ones."""

from typing import Any

import numpy as np
import xarray as xr

from tracestore.errors import InvalidInputError, _warn
from tracestore.predictive.inputs import checked_draws
from tracestore.stats.aliases import Data
from tracestore.stats.arviz import plugin
from tracestore.stats.inputs import importance
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.format.schema import LOG_WEIGHT, POINT, SAMPLE_DIMS, WEIGHTED
from tracestore.store.read.origins import Origin
from tracestore.store.read.resampled_groups import called, is_result
from tracestore.store.read.resamples import resample_at, systematic
from tracestore.store.read.trees import build_tree
from tracestore.store.read.weights import (
    Weights,
    is_sampled,
    is_weighted,
    posterior_of,
    without_marks,
)


def resample(data: Data, draws: int | None = None, *, random_seed: Any = None) -> xr.DataTree:
    """Equally weighted draws, picked from all draws of all chains in proportion to their weights.

    The picks keep their order, and copies of a draw stay side by side. So an ESS of the result
    sees both the source's correlation and the copies, and is capped at Kish's effective size.
    Groups are matched to the posterior by label. One that lacks some of its draws is left out.

    Args:
        data: A path or a tree with weighted draws, or a weighted group.
        draws: Draws a chain. By default all chains together get Kish's effective size.
        random_seed: Whatever `numpy.random.default_rng` takes.

    Returns:
        A lazy tree with as many chains as the source.

    Raises:
        InvalidInputError: There are no weights, one is NaN, or all are zero.

    Example:
        >>> import numpy as np, tracestore as ts
        >>> x = np.random.default_rng(0).uniform(-5, 5, 4000)
        >>> with ts.ZarrTrace("weighted").writer() as writer:
        ...     writer.extend({"x": x}, {"log_weight": -(x**2) / 2})
        >>> ts.resample("weighted", 500, random_seed=0).posterior["x"].shape
        (1, 500)
    """
    with DrawSet.of(data) as source:
        if not (source.is_weighted or is_weighted(posterior_of(source.groups))):
            raise InvalidInputError(
                "There are no weights. A posterior counts equally as it is, and so does whatever "
                "is predicted from it."
            )
        groups = source.points
    posterior = groups[source.name.removeprefix(WEIGHTED)]
    weights, chains = Weights.of(posterior), posterior["chain"].values
    importance.warn_of_doubts(weights, posterior)
    if draws is None:
        draws = max(1, int(weights.kish / len(chains) + 1e-6))
    draws = checked_draws(draws, len(chains))
    generator = np.random.default_rng(random_seed)
    places = systematic(weights.values, len(chains) * draws, generator, is_nested=weights.is_nested)
    picks = weights.picks(places.reshape(len(chains), draws))
    origin = Origin.derived([source.origin])
    result = {}
    for name, group in groups.items():
        if not is_sampled(name, group):
            result[name] = group
        elif is_result(group):
            _warn(
                f"{called(name, group)} is left out: it was made from the resample in posterior. "
                f"Compute it from {WEIGHTED}posterior, or from this result."
            )
        elif (points := _at_points(group, posterior)) is None:
            _warn(f"The group {name!r} is left out: it lacks some draws of the posterior.")
        else:
            name = name if source.is_whole_tree else "posterior"
            result[name] = resample_at(points, picks, chains, np.arange(draws), weights.kish)
            origin.mark(result[name])
    plugin.install()
    return build_tree(result, without_marks(source.attrs))


def _at_points(group: xr.Dataset, posterior: xr.Dataset) -> xr.Dataset | None:
    """The group with just the posterior's points, if it has them all with the same weights."""
    wanted = {dim: posterior.get_index(dim) for dim in SAMPLE_DIMS}
    try:
        group = group.sel({d: at for d, at in wanted.items() if not at.equals(group.get_index(d))})
    except KeyError:
        return None
    if not (
        is_weighted(group) and group[LOG_WEIGHT].variable.equals(posterior[LOG_WEIGHT].variable)
    ):
        return None
    return group.drop_vars(POINT)
