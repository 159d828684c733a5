"""Keeping a tree's resamples, and what was computed from them, in step with its points."""

import hashlib
from collections.abc import Hashable
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
import xarray as xr

from tracestore._utils.text import listed
from tracestore.store.format.catalog import resample_holder_of
from tracestore.store.format.provenance import OUTDATED, follows_posterior
from tracestore.store.format.schema import MOST_EFFECTIVE, POINT, SAMPLE_DIMS, WEIGHTED
from tracestore.store.read.lazy import selection_of
from tracestore.store.read.picking import Picks, is_picked_from, picked_variable
from tracestore.store.read.resamples import (
    POOLED,
    SPARE_DRAWS,
    have_fair_shares,
    is_made_from,
    resample_at,
    resample_of,
    weighted_resample,
    with_record,
)
from tracestore.store.read.trees import Groups
from tracestore.store.read.weights import (
    POINTS,
    Weights,
    is_points,
    is_sampled,
    is_weighted,
    numbers_in_copy,
    real_draws,
    values_by_sample,
)

_MOST_THINNING = 100
_MOST_COMPARED = 16 * 2**20  # bytes of a variable
_OTHER_RESAMPLE = "it was made from another resample than this posterior"
_KEPT = "kept_picks"  # a digest of them, in a copy whose results give it its resample


def with_resamples(groups: Groups) -> Groups:
    """Each weighted group gets its resample, which what was computed from one must match."""
    found: Groups = {}
    for name, group in groups.items():
        plain_name = name.removeprefix(WEIGHTED)
        if plain_name not in groups and is_points(name, group):
            found[plain_name] = _kept_resample(group, groups)
    shown = found.get("posterior")
    found |= groups
    for name, group in groups.items():
        if shown is not None and is_result(group) and not _has_points_of(group, shown):
            found[name] = _outdated(group)
    return _with_added(found)


def _kept_resample(points: xr.Dataset, groups: Groups) -> xr.Dataset:
    """The picks that a copy's results have kept, or else the usual ones."""
    for name, result in groups.items():
        if not is_resampled(name, result):
            continue
        numbers, record = values_by_sample(result, POINT), result[POINT].attrs
        if record.get(_KEPT) == _digest(numbers) and is_made_from(result, points):
            chains, draws = shared_points(result, points)[1]
            picks = Picks(chains.reshape(numbers.shape), draws.reshape(numbers.shape))
            kish = Weights.of(points).kish
            kept = resample_at(points, picks, result["chain"].values, result["draw"].values, kish)
            return kept.assign_coords({POINT: (SAMPLE_DIMS, numbers, record)})
    return resample_of(points)


def _digest(numbers: np.ndarray) -> str:
    return hashlib.blake2s(numbers.astype("<i8").tobytes(), digest_size=8).hexdigest()


def with_kept_picks(groups: Groups, resample: xr.Dataset) -> Groups:
    """`DrawSet.points`, with the results of the `resample` numbered as a copy numbers its draws."""
    points = groups["posterior"]
    is_real, chains = real_draws(points), points.get_index("chain")
    results = {name: group for name, group in groups.items() if is_resampled(name, group)}
    if not (results and is_resampled("", resample) and is_made_from(resample, points)):
        return groups
    if not (chains.is_unique and resample.get_index("draw").is_unique):
        return groups
    numbers = numbers_in_copy(is_real)
    picked_numbers = numbers[shared_points(resample, points)[1]]
    coords = {
        "chain": chains[is_real.any(axis=1)].get_indexer(resample.get_index("chain")),
        "draw": np.arange(resample.sizes["draw"]),
        POINT: (SAMPLE_DIMS, picked_numbers.reshape(resample.sizes["chain"], -1)),
    }
    copied_points = points.assign_coords({POINT: (SAMPLE_DIMS, numbers)})
    copy = with_record(xr.Dataset(coords=coords), copied_points)
    copy[POINT].attrs[_KEPT] = _digest(copy[POINT].values)
    found = dict(groups)
    for name, group in results.items():
        if _has_points_of(group, resample):
            places = {d: resample.get_index(d).get_indexer(group[d].values) for d in SAMPLE_DIMS}
            found[name] = group.assign_coords(copy.isel(places).coords)
    return found


def is_result(group: xr.Dataset) -> bool:
    """Whether a group's draws, of whatever shape, are picks of a resample."""
    return POINT in group.coords and not is_weighted(group)


def _outdated(result: xr.Dataset) -> xr.Dataset:
    return result.assign_attrs({OUTDATED: _OTHER_RESAMPLE} | result.attrs)


def _with_added(groups: Groups) -> Groups:
    found = dict(groups)
    for name, group in groups.items():
        added = groups.get(resample_holder_of(name))
        if added is not None and OUTDATED not in added.attrs and is_result(group):
            with suppress(ValueError):  # it has only some of the draws
                found[name] = group.merge(added, compat="override", join="exact")
                del found[resample_holder_of(name)]
    return found


def without_resamples(groups: Groups) -> Groups:
    """Of each resample, only the variables that were added to it or changed in it."""
    found = dict(groups)
    for name, resample in groups.items():
        points = groups.get(WEIGHTED + name, xr.Dataset())
        if is_weighted(points) and is_resample_of(resample, points):
            found[name] = resample[own_variables(resample, points)]
    return found


def called(name: str, group: xr.Dataset) -> str:
    """A group in a message. Users do not know the one that holds what they have added."""
    if name.endswith("-added"):
        return f"What was added to the draws ({listed(group.data_vars)})"
    return f"The group {name!r}"


def is_resampled(name: str, group: xr.Dataset) -> bool:
    """Whether a group is a resample, or was computed from one."""
    return is_result(group) and is_sampled(name, group)


def has_resample(groups: Groups) -> bool:
    points = groups.get(POINTS, xr.Dataset())
    return is_weighted(points) and is_resample_of(groups.get("posterior", xr.Dataset()), points)


def has_results(groups: Groups) -> bool:
    """Whether anything would be lost or outdated by another resample."""
    own = without_resamples(groups).items()
    return any(is_resampled(name, group) and OUTDATED not in group.attrs for name, group in own)


def refitted(groups: Groups) -> Groups:
    """After a cut of the points, new resamples. Those that have results keep the picks left."""
    found, is_free = dict(groups), not has_results(groups)
    for name, group in groups.items():
        if not (is_resampled(name, group) and WEIGHTED + name in groups):
            continue
        if is_free:
            points = groups[WEIGHTED + name]
            new = resample_of(points.drop_vars({*points.data_vars} - {*group.data_vars}))
            labels = group.drop_dims(SAMPLE_DIMS).coords
            found[name] = new.assign_coords(labels).assign_attrs(group.attrs)
        else:
            found[name] = _picks_left(group, groups[POINTS])
    for name, group in groups.items():
        if is_result(group) and WEIGHTED + name not in groups and follows_posterior(name):
            found[name] = _result_left(group, found["posterior"], groups[POINTS])
    return _with_added(found)


def _result_left(result: xr.Dataset, posterior: xr.Dataset, points: xr.Dataset) -> xr.Dataset:
    """An outdated one stays whole, as its points may have had other numbers."""
    if _has_points_of(result, posterior):
        result = result.copy()
        if result.attrs.get(OUTDATED) == _OTHER_RESAMPLE:  # it was made after this same cut
            del result.attrs[OUTDATED]
        return result
    if OUTDATED in result.attrs or not is_sampled("", result):
        return _outdated(result)
    left = _picks_left(result, points)
    if _has_points_of(left, posterior):
        return left
    # It had only some of the picks. These labels line up with no others.
    return left.assign_coords(draw=np.arange(-left.sizes["draw"], 0))


def _picks_left(resample: xr.Dataset, points: xr.Dataset) -> xr.Dataset:
    """Those among the points are a resample of them, once its chains have one length again."""
    is_left = np.isin(values_by_sample(resample, POINT), points[POINT])
    if not is_left.any():
        return resample.isel(draw=slice(0))
    weights = Weights.of(points)
    chains = points.get_index("chain")[weights.lengths > 0]
    has_chains = chains.isin(resample["chain"].values[is_left.any(axis=1)]).all()
    left = Weights(np.where(is_left, 0.0, -np.inf), is_left)
    return weighted_resample(resample, left, points, has_chains and have_fair_shares(weights))


def _has_points_of(group: xr.Dataset, resample: xr.Dataset) -> bool:
    ours = group[POINT]
    if not ours.size:
        return not resample[POINT].size
    if ours.equals(resample[POINT]):
        return True
    try:
        theirs = resample[POINT].sel({dim: ours[dim] for dim in SAMPLE_DIMS})
    except (KeyError, pd.errors.InvalidIndexError):  # a label is missing or repeated
        return False
    return ours.variable.broadcast_equals(theirs.variable)


def is_resample_of(resample: xr.Dataset, points: xr.Dataset) -> bool:
    """Whether it still stands for all the points, as it does after a selection of a whole tree."""
    if not all(POINT in each.coords and is_sampled("", each) for each in (resample, points)):
        return False
    chains, draws = (resample.get_index(dim) for dim in SAMPLE_DIMS)
    if not len(draws):
        return True
    has_draws = real_draws(points).any(axis=1)
    has_chains = POOLED in chains or points.get_index("chain")[has_draws].isin(chains).all()
    labels = points.get_index("draw")
    has_end = len(labels) - len(draws) <= resample[POINT].attrs.get(SPARE_DRAWS, np.inf)
    return bool(has_chains and has_end and labels[labels <= draws.max()].isin(draws).all())


def without_cut_points(groups: Groups) -> Groups:
    """For a plain `DataTree`, whose resample may have chains or ends that the points have lost."""
    if not has_resample(groups):
        return groups
    picks = groups["posterior"][POINT].values.ravel()
    chains = [np.sort(own[own >= 0]) for own in values_by_sample(groups[POINTS], POINT)]
    # Thinning alone takes up to a step off a chain's end, and leaves the resample right.
    step = min((np.diff(own).min(initial=_MOST_THINNING) for own in chains), default=1)
    starts = np.sort([own[0] for own in chains if len(own)])
    stops = np.sort([own[-1] + max(step, 1) for own in chains if len(own)])
    is_cut = starts.searchsorted(picks, "right") == stops.searchsorted(picks, "right")
    return refitted(groups) if is_cut.any() else groups


def own_variables(resample: xr.Dataset, points: xr.Dataset) -> list[Hashable]:
    """Those that were added to a resample or changed in it."""
    relabelled = {
        dim
        for dim in {*resample.dims} & {*points.dims} - {*SAMPLE_DIMS}
        if not resample.get_index(dim).equals(points.get_index(dim))
    }
    shared = cache(lambda: shared_points(resample, points))

    def is_own(name: Hashable, variable: xr.Variable) -> bool:
        source = points.variables.get(name)
        if source is None or {*source.dims} != {*variable.dims} or relabelled & {*variable.dims}:
            return True
        if not {*SAMPLE_DIMS} <= {*variable.dims}:
            return not variable.broadcast_equals(source)
        if is_picked_from(variable, source) or not variable.size:
            return False
        if selection_of(variable) and MOST_EFFECTIVE in variable.attrs and not selection_of(source):
            return False  # it is the points that were changed, or loaded
        step = -(-variable.nbytes // _MOST_COMPARED)
        ours, theirs = (
            picked_variable(each, Picks(chains[None, ::step], draws[None, ::step])).compute()
            for each, (chains, draws) in zip((variable, source), shared(), strict=True)
        )
        return not ours.equals(theirs.transpose(*ours.dims))

    return [name for name, each in resample.data_vars.variables.items() if is_own(name, each)]


def shared_points(resample: xr.Dataset, points: xr.Dataset) -> list[tuple[np.ndarray, ...]]:
    """The chain and draw positions, in each of the two, of the resample's points that both have."""
    ours, theirs = (values_by_sample(each, POINT) for each in (resample, points))
    order = np.argsort(theirs, axis=None)
    places = np.flatnonzero(np.isin(ours, theirs))
    matches = order[theirs.ravel().searchsorted(ours.ravel()[places], sorter=order)]
    return [np.unravel_index(places, ours.shape), np.unravel_index(matches, theirs.shape)]
