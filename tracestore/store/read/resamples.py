"""The draws that count equally, which a tree shows beside each weighted group."""

import math

import numpy as np
import xarray as xr

from tracestore.errors import InvalidInputError, _warn
from tracestore.store.format.schema import LOG_WEIGHT, MOST_EFFECTIVE, POINT, SAMPLE_DIMS
from tracestore.store.read.picking import Picks, picked
from tracestore.store.read.weights import POINTS, Weights, is_weighted, real_draws, values_by_sample

# The label of a chain that is picked from all, so that no selection of chains passes for one.
POOLED = -1
_SHORTEST = 1 / 3  # of the mean length. A shorter chain would cost the others most of their draws.
_BATCHES = 32
_LEAST_BURN_IN = 20  # draws, so that one heavy first draw does not shorten a resample
# What a resample records of its points, as attributes of `point_id`, so that a change is noticed.
POINT_COUNT, _CHECKSUM, SPARE_DRAWS = "points", "checksum", "spare_draws"


def systematic(
    weights: np.ndarray, count: int, generator: np.random.Generator, *, is_nested: bool
) -> np.ndarray:
    """Places among the weights, in their order and with copies side by side."""
    totals = np.cumsum(weights)
    marks = (generator.random() + np.arange(count)) / count * totals[-1]
    places = np.minimum(totals.searchsorted(marks, "right"), totals.searchsorted(totals[-1]))
    if not is_nested:
        return places
    # Dead points come by likelihood, a trend that is no correlation.
    distinct, copies = np.unique(places, return_counts=True)
    order = generator.permutation(len(distinct))
    return np.repeat(distinct[order], copies[order])


def resample_at(
    points: xr.Dataset, picks: Picks, chains: np.ndarray, draws: np.ndarray, kish: float
) -> xr.Dataset:
    # A resample's own stat of that name weighs it anew, and stays.
    points = points.drop_vars(LOG_WEIGHT) if is_weighted(points) else points
    result = picked(points, picks, chains, draws).copy()
    for variable in result.data_vars.variables.values():
        variable.attrs[MOST_EFFECTIVE] = kish
    return result


def resample_of(points: xr.Dataset) -> xr.Dataset:
    """The same weights always give the same picks. Weights that cannot be used give none."""
    try:
        weights = Weights.of(points)
    except InvalidInputError:
        return points.drop_vars(LOG_WEIGHT).isel(draw=slice(0))
    return weighted_resample(points, weights, points, have_fair_shares(weights))


def warn_of_empty_posterior(tree: xr.DataTree) -> None:
    """Says why, if it is the weights that cannot be used."""
    if not {"posterior", POINTS} <= {*tree.children}:
        return
    if tree["posterior"].sizes.get("draw") == 0 and tree[POINTS].sizes["draw"]:
        try:
            Weights.of(tree[POINTS].to_dataset())
        except InvalidInputError as error:
            _warn(f"The posterior is empty. {error}")


def weighted_resample(
    group: xr.Dataset, weights: Weights, points: xr.Dataset, by_chain: bool
) -> xr.Dataset:
    """Of a group that has these `weights`. Its draws take the first labels of the `points`."""
    labels = points["draw"].values
    generator, lengths = np.random.default_rng(0), weights.lengths[weights.lengths > 0]
    if by_chain:
        count = int(np.clip(weights.kish / len(lengths) + 1e-6, 1, min(*lengths, len(labels))))
        if not weights.is_nested:
            count = _in_step(count, min(_most_picks(own, len(own)) for own in weights.by_chain))
        places = [
            start + systematic(own, count, generator, is_nested=weights.is_nested)
            for start, own in zip(np.cumsum(lengths) - lengths, weights.by_chain, strict=True)
        ]
        picks = weights.picks(np.stack(places))
        chains = group["chain"].values[weights.lengths > 0]
    else:
        # Early draws of all chains come first, so that a cut takes from each.
        progress = np.concatenate([np.arange(length) / length for length in lengths])
        count = int(np.clip(weights.kish + 1e-6, 1, len(labels)))
        if not weights.is_nested:
            in_order = weights.values[np.argsort(progress, kind="stable")]
            count = _in_step(count, _most_picks(in_order, len(labels)))
        pool = systematic(weights.values, count, generator, is_nested=False)
        picks = weights.picks(pool[None, np.argsort(progress[pool], kind="stable")])
        chains = np.array([POOLED])
    return with_record(resample_at(group, picks, chains, labels[:count], weights.kish), points)


def with_record(resample: xr.Dataset, points: xr.Dataset) -> xr.Dataset:
    record = {
        POINT_COUNT: int(real_draws(points).sum()),
        _CHECKSUM: _checksum(points),
        SPARE_DRAWS: points.sizes["draw"] - resample.sizes["draw"],
    }
    return resample.assign_coords({POINT: (SAMPLE_DIMS, values_by_sample(resample, POINT), record)})


def is_made_from(resample: xr.Dataset, points: xr.Dataset) -> bool:
    """Whether it was picked from just these points, with these weights."""
    record = resample[POINT].attrs
    if record.get(POINT_COUNT) != real_draws(points).sum():
        return False
    return math.isclose(record[_CHECKSUM], _checksum(points), rel_tol=1e-11)


def _checksum(points: xr.Dataset) -> float:
    """A weighted mean that other weights move, and another order or a common offset does not."""
    weights = Weights.of(points)
    return float(weights.values @ (values_by_sample(points, POINT)[weights.is_real] % 101))


def _most_picks(weights: np.ndarray, length: int) -> float:
    """With more, the early ones of `length` draws would be picked more often than they number.

    Plain xarray cuts as many draws from the resample as from the points, and would leave those.
    """
    draws = np.arange(1, len(weights) + 1) * length / len(weights)
    shares_a_draw = np.cumsum(weights) / weights.sum() / draws
    is_long_enough = draws >= max(_LEAST_BURN_IN, length / 20)
    return 1 / shares_a_draw.max(initial=1 / length, where=is_long_enough)


def _in_step(count: int, most: float) -> int:
    """Weights that lean to the early draws only by chance cost none."""
    return count if most > 0.95 * count else int(most)


def have_fair_shares(weights: Weights) -> bool:
    """Whether chance, and perhaps the chains' lengths, explain their shares of the weight."""
    chains = weights.by_chain
    shares = np.array([own.sum() for own in chains])
    if shares.min() < np.finfo(float).eps:
        return False
    lengths = np.array([len(own) for own in chains])
    expected = [np.full(len(chains), 1 / len(chains))]
    if lengths.min() >= _SHORTEST * lengths.mean():
        expected.append(lengths / lengths.sum())
    # The most that other shares can move a mean, squared and in variances.
    shift = min(((each - shares) ** 2 / shares).sum() for each in expected)
    # By chance that is chi-squared. Allow four standard deviations over its mean.
    degrees, errors = len(chains) - 1, np.array([_relative_error(own) for own in chains])
    chance = (degrees + 4 * np.sqrt(2 * degrees)) * (errors**2).mean() / len(chains)
    return bool(shift <= max(chance, 1 / weights.kish))  # or within the Monte Carlo error


def _relative_error(weights: np.ndarray) -> float:
    """Of a chain's share. Batches see autocorrelation, and the cap keeps a trend from passing."""
    weights = weights / weights.mean()
    independent = weights.std() / np.sqrt(len(weights))
    starts = np.unique(np.arange(_BATCHES) * len(weights) // _BATCHES)
    excesses = np.add.reduceat(weights - 1, starts)
    return float(np.clip(np.linalg.norm(excesses) / len(weights), independent, 3 * independent))
