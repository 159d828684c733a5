"""New weights that a user has given a tree's points or their stats, which the rest must follow."""

import numpy as np
import xarray as xr

from tracestore.errors import InvalidInputError, _warn
from tracestore.store.format.catalog import resample_holder_of
from tracestore.store.format.schema import LOG_WEIGHT, POINT, SAMPLE_DIMS, WEIGHTED
from tracestore.store.read.resampled_groups import (
    has_resample,
    has_results,
    shared_points,
    with_resamples,
    without_resamples,
)
from tracestore.store.read.resamples import POINT_COUNT, is_made_from
from tracestore.store.read.trees import Groups
from tracestore.store.read.weights import POINTS, is_points, real_draws, values_by_sample

STATS = f"{WEIGHTED}sample_stats"


def reweighted(groups: Groups) -> Groups:
    """Groups that have the old weights get the new, and the resamples are made anew."""
    weighted = {n: each for n, each in groups.items() if is_points(n, each) and POINT in each}
    if POINTS not in weighted:
        return groups
    record = groups["posterior"][POINT].attrs if has_resample(groups) else {}
    is_old = {
        name: is_made_from(groups["posterior"], group)
        for name, group in weighted.items()
        if real_draws(group).sum() == record.get(POINT_COUNT)  # after a cut there is no telling
    }
    changed = [weighted[name] for name in (POINTS, STATS) if is_old.get(name) is False]
    is_clear = is_old.get(POINTS) or is_old.get(STATS) or STATS not in weighted
    if not (is_clear or have_same_weights(weighted[POINTS], weighted[STATS])):
        raise InvalidInputError(
            f"{POINTS} and {STATS} differ in {LOG_WEIGHT}. Give both the weights that you mean."
        )
    if not changed:
        return groups
    if has_results(groups):
        _warn("The new weights give another resample, so what was made from the old is outdated.")
    old = [weighted[name] for name in is_old if is_old[name]]
    found = {}
    for name, group in without_resamples(groups).items():
        if name in weighted and old and have_same_weights(group, old[0]):
            found[name] = _with_weights_of(group, changed[0])
        elif WEIGHTED + name not in weighted:
            found[name] = group
        elif group.data_vars:
            found[resample_holder_of(name)] = group
    return with_resamples(found)


def have_same_weights(one: xr.Dataset, other: xr.Dataset) -> bool:
    """At the points that both have, and but for a common offset."""
    if one.variables[LOG_WEIGHT].equals(other.variables[LOG_WEIGHT]):
        return True
    ours, theirs = (
        values_by_sample(group, LOG_WEIGHT)[places]
        for group, places in zip((one, other), shared_points(one, other), strict=True)
    )
    ours, theirs = (logs - logs[np.isfinite(logs)][:1].sum() for logs in (ours, theirs))
    return np.allclose(ours, theirs, equal_nan=True)


def _with_weights_of(group: xr.Dataset, source: xr.Dataset) -> xr.Dataset:
    ours, theirs = shared_points(group, source)
    logs = np.where(real_draws(group), np.nan, -np.inf)
    logs[ours] = values_by_sample(source, LOG_WEIGHT)[theirs]
    return group.assign_coords({LOG_WEIGHT: (SAMPLE_DIMS, logs, group[LOG_WEIGHT].attrs)})
