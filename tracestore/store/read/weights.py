"""Weighted draws, which carry their weights and the ends of their chains as plain coordinates.

A run stores the weights as a stat. A tree has `log_weight` on each group that follows the
posterior, and those groups have `weighted_` before their names.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from tracestore.errors import InvalidInputError
from tracestore.store.format.catalog import KINDS
from tracestore.store.format.provenance import follows_posterior
from tracestore.store.format.schema import (
    BIRTH,
    LOG_WEIGHT,
    POINT,
    SAMPLE_DIMS,
    WEIGHTED,
    weight_stat,
)
from tracestore.store.read.picking import Picks, picked
from tracestore.store.read.trees import Groups

POINTS = f"{WEIGHTED}posterior"
_POINTS_A_CHAIN = 10**9
_DISPLACED = "log_weight_"  # what a tree calls another variable that has the weights' name
NESTED = "dead_points"  # the attribute of weights whose draws come in order of their likelihood
_MARKS = "weighted", "weighted_by"  # format 2 put these attributes on groups and variables
_OWN = "own_log_weight"  # and this coordinate on predictions for chains of unequal length


@dataclass(frozen=True, eq=False)
class Weights:
    """The weights of a group's draws. The arrays are by chain and draw."""

    logs: np.ndarray
    is_real: np.ndarray  # false outside a chain
    is_nested: bool = False

    @classmethod
    def of(cls, group: xr.Dataset) -> Self:
        is_real = real_draws(group)
        logs = np.where(is_real, np.asarray(values_by_sample(group, LOG_WEIGHT), float), -np.inf)
        is_unusable = np.isnan(logs) | np.isposinf(logs)
        if is_unusable.any():
            chain, draw = np.argwhere(is_unusable)[0]
            raise InvalidInputError(
                f"{LOG_WEIGHT} is {logs[chain, draw]} at chain {group['chain'].values[chain]}, "
                f"draw {group['draw'].values[draw]}. Weighted draws need one real number a draw "
                "in sample_stats, or minus infinity for no weight. If that stat is no importance "
                "weight, say so with attrs={'weighted': 0}."
            )
        if not (logs > -np.inf).any():
            raise InvalidInputError(f"No draw has any weight: none has a finite {LOG_WEIGHT}.")
        return cls(logs, is_real, is_nested(group))

    @classmethod
    def equal(cls, chains: int, draws: int, among: int) -> Self:
        """Of the first few `among` so many chains, as a resample may have only one."""
        is_real = np.zeros((max(chains, among), draws), bool)
        is_real[:chains] = True
        return cls(np.where(is_real, 0.0, -np.inf), is_real)

    @cached_property
    def values(self) -> np.ndarray:
        """Those of the real draws, chain after chain. They sum to 1."""
        values = np.exp(self.logs[self.is_real] - self.logs.max())
        return values / values.sum()

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.is_real.sum(axis=1)

    @cached_property
    def kish(self) -> float:
        return float(1 / (self.values @ self.values))

    @property
    def by_chain(self) -> list[np.ndarray]:
        """The `values` of each chain that has draws."""
        return np.split(self.values, np.cumsum(self.lengths[self.lengths > 0])[:-1])

    def picks(self, places: np.ndarray) -> Picks:
        """The draws at these places among the `values`."""
        chains, draws = np.nonzero(self.is_real)
        return Picks(chains[places], draws[places])


def posterior_of(groups: Groups) -> xr.Dataset:
    """The posterior with every point, which is the weighted one if there is one."""
    return groups.get(POINTS, groups.get("posterior", xr.Dataset()))


def is_weighted(data: xr.Dataset | xr.DataArray) -> bool:
    if LOG_WEIGHT not in data.coords:
        return False
    along = data.coords[LOG_WEIGHT]  # a model's own labels may have that name too
    return "draw" in along.dims or "draw" in along.coords


def is_nested(group: xr.Dataset) -> bool:
    return is_weighted(group) and NESTED in group.variables[LOG_WEIGHT].attrs


def is_sampled(name: str, group: xr.Dataset) -> bool:
    """Whether a group has the posterior's chains and draws as axes."""
    return {*SAMPLE_DIMS} <= {*group.dims} and follows_posterior(name)


def is_points(name: str, group: xr.Dataset) -> bool:
    """Whether a group has weighted draws of the posterior, and so gets a resample."""
    return is_sampled(name, group) and is_weighted(group)


def refuse_weighted(data: xr.Dataset | xr.DataArray) -> None:
    if is_weighted(data):
        raise InvalidInputError(
            "These draws are weighted, and treating them as equal would give wrong statistics. "
            "ts.summary, ts.moments, ts.rhat and ts.diagnose use the weights. For anything else, "
            f"take the group without {WEIGHTED!r} in its name, or ts.resample."
        )


def real_draws(group: xr.Dataset) -> np.ndarray:
    if POINT in group.coords:
        return values_by_sample(group, POINT) >= 0
    return np.ones([group.sizes[dim] for dim in SAMPLE_DIMS], bool)


def values_by_sample(group: xr.Dataset, name: str) -> np.ndarray:
    return group.variables[name].set_dims({dim: group.sizes[dim] for dim in SAMPLE_DIMS}).values


def with_ends(group: xr.Dataset, is_real: np.ndarray) -> xr.Dataset:
    """With its points numbered by their labels, and no weight outside the real ones."""
    chains, draws = (_numbers(group, dim) for dim in SAMPLE_DIMS)
    points = np.where(is_real, chains[:, None] * _POINTS_A_CHAIN + draws, -1)
    coords: dict[str, Any] = {POINT: (SAMPLE_DIMS, points)}
    if is_weighted(group):
        logs = values_by_sample(group, LOG_WEIGHT)
        logs = logs if is_real.all() else np.where(is_real, logs, -np.inf)
        coords[LOG_WEIGHT] = SAMPLE_DIMS, logs, group.variables[LOG_WEIGHT].attrs
    return group.assign_coords(coords)


def numbers_in_copy(is_real: np.ndarray) -> np.ndarray:
    """Of the points, once the chains that have draws and their draws are counted from 0."""
    chains, draws = np.cumsum(is_real.any(axis=1)) - 1, np.cumsum(is_real, axis=1) - 1
    return np.where(is_real, chains[:, None] * _POINTS_A_CHAIN + draws, -1)


def _numbers(group: xr.Dataset, dim: str) -> np.ndarray:
    labels = group.get_index(dim)
    are_numbers = labels.dtype.kind == "i" and labels.is_unique and (labels >= 0).all()
    return np.asarray(labels if are_numbers else range(len(labels)), np.int64)


def padded(group: xr.Dataset, is_real: np.ndarray, draws: np.ndarray) -> xr.Dataset:
    """Each chain's real draws under the first labels of `draws`, and its last under the rest."""
    lengths, steps = is_real.sum(axis=1)[:, None], np.arange(len(draws))
    ends = np.cumsum(lengths, axis=0)
    places = np.minimum(ends - lengths + steps, ends - 1)
    picks = Picks(*(each[places] for each in np.nonzero(is_real)))
    return with_ends(picked(group, picks, group["chain"].values, draws), steps < lengths)


def is_denied(groups: Groups, attrs: Mapping[Any, Any]) -> bool:
    """Whether the user has said that `log_weight` is no importance weight."""
    own = groups["posterior"].attrs if "posterior" in groups else {}
    return any(np.array_equal(each.get("weighted", 1), 0) for each in (attrs, own))


def with_coordinate_weights(groups: Groups, attrs: Mapping[Any, Any]) -> Groups:
    """The groups as a tree names them, without resamples for those that are new to it."""
    groups = _without_folder_names(groups, attrs)
    stats = groups.get("sample_stats", xr.Dataset())
    marks = groups.get("posterior", stats).attrs
    if is_denied(groups, attrs):
        return groups
    stat = weight_stat({**stats.attrs, **attrs, **marks}, stats.data_vars)
    has_lost_weights = stat is None and {*_MARKS} <= {*marks}
    weighs_resample = POINT in stats.coords and bool((stats[POINT] >= 0).all())
    found: Groups = {}
    for name, group in groups.items():
        group = group.rename({_OWN: LOG_WEIGHT}) if _OWN in group.coords else group
        plain_name = name.removeprefix(WEIGHTED)
        if is_sampled(name, group) and not is_weighted(group):
            is_from_resample = POINT in group.coords and real_draws(group).all()
            if has_lost_weights or (stat and (weighs_resample or not is_from_resample)):
                group = _with_stat(name, group, stats, stat)
        elif stat and weighs_resample and name != plain_name:
            continue  # the new weights are of the resample
        if not is_points(name, group):
            found[name] = group
        elif name != plain_name and POINT in group.coords:
            found.setdefault(name, group)
        else:
            found[WEIGHTED + plain_name] = _unmarked(with_ends(group, real_draws(group)))
    return found


def _without_folder_names(groups: Groups, attrs: Mapping[Any, Any]) -> Groups:
    """A plain reader of a run has the prefix on groups whose weights are still a stat."""
    stats = groups.get(f"{WEIGHTED}sample_stats", xr.Dataset())
    if "posterior" in groups or is_weighted(stats) or not weight_stat(attrs, stats.data_vars):
        return groups
    return {
        name if is_weighted(group) else name.removeprefix(WEIGHTED): group
        for name, group in groups.items()
    }


def _with_stat(name: str, group: xr.Dataset, stats: xr.Dataset, stat: str | None) -> xr.Dataset:
    """The weights are matched by label. They are NaN where there is none."""
    labels = {dim: group.get_index(dim) for dim in SAMPLE_DIMS}
    logs, attrs = np.full([*map(len, labels.values())], np.nan), {}
    if stat and {*stats[stat].dims} == {*SAMPLE_DIMS} and stats[stat].dtype.kind in "iuf":
        known = stats[stat].transpose(*SAMPLE_DIMS).compute()
        differing = {dim: at for dim, at in labels.items() if not at.equals(known.get_index(dim))}
        known = known.assign_coords({dim: known.get_index(dim) for dim in differing})
        logs, attrs = known.reindex(differing).values, known.attrs
        group = group.drop_vars(stat) if name == "sample_stats" else group
    if LOG_WEIGHT in group.variables:
        group = group.rename({LOG_WEIGHT: _DISPLACED})
    attrs = attrs | {NESTED: 1} if BIRTH in stats else attrs
    unlabelled = {dim: at for dim, at in labels.items() if dim not in group.indexes}
    return group.assign_coords({**unlabelled, LOG_WEIGHT: (SAMPLE_DIMS, logs, attrs)})


def without_marks(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in attrs.items() if key not in _MARKS}


def _unmarked(group: xr.Dataset) -> xr.Dataset:
    group = group.copy()
    group.attrs = without_marks(group.attrs)
    for variable in group.data_vars.variables.values():
        variable.attrs = without_marks(variable.attrs)
    return group


def with_stat_weights(points: Groups, attrs: Mapping[Any, Any]) -> tuple[Groups, np.ndarray]:
    """Weighted groups, named without the prefix, as a run stores them; and each chain's length."""
    groups = {
        WEIGHTED + name if is_weighted(group) and name not in KINDS else name: _from_start(group)
        for name, group in points.items()
    }
    posterior = groups["posterior"]
    labels = posterior.coords.to_dataset()[[*SAMPLE_DIMS]]
    stats = groups.get("sample_stats", labels)
    if not all(stats.get_index(dim).equals(labels.get_index(dim)) for dim in SAMPLE_DIMS):
        groups[f"{WEIGHTED}other_sample_stats"], stats = stats, labels
    stats = stats.drop_vars([LOG_WEIGHT, POINT], errors="ignore")
    stat = attrs.get("weighted_by", LOG_WEIGHT)
    if stat != LOG_WEIGHT:
        stats = _with_own_name(stats)
    groups["sample_stats"] = stats.assign({stat: posterior.variables[LOG_WEIGHT]})
    groups["posterior"] = _with_own_name(posterior.drop_vars([LOG_WEIGHT, POINT]))
    return groups, real_draws(posterior).sum(axis=1)


def _with_own_name(group: xr.Dataset) -> xr.Dataset:
    return group.rename({_DISPLACED: LOG_WEIGHT}) if _DISPLACED in group else group


def _from_start(group: xr.Dataset) -> xr.Dataset:
    """Without chains that are empty, and with the real draws of the others first."""
    if not is_weighted(group) or (is_real := real_draws(group)).all():
        return group
    chains = np.flatnonzero(is_real.any(axis=1))
    draws = group["draw"].values[: is_real.sum(axis=1).max()]
    return padded(group.isel(chain=chains), is_real[chains], draws)
