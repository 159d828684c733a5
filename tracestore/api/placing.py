"""Whether a run takes a result, and under which name, by the draws that it was made from."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from tracestore.errors import InvalidInputError, RunExistsError, _warn
from tracestore.store.backends import Location, folder_at
from tracestore.store.format.catalog import (
    DRAW_GROUPS,
    KINDS,
    holder_of,
    resample_holder_of,
    saved_names,
)
from tracestore.store.format.provenance import follows_posterior
from tracestore.store.format.schema import LOG_WEIGHT, MOMENTS_GROUP, POINT, SAMPLE_DIMS, WEIGHTED
from tracestore.store.read.lazy import selection_of
from tracestore.store.read.origins import origin_of
from tracestore.store.read.picking import is_picked_from
from tracestore.store.read.reader import Snapshot, read_snapshot
from tracestore.store.read.resampled_groups import is_resampled, without_resamples
from tracestore.store.read.reweighting import STATS, have_same_weights
from tracestore.store.read.trees import Groups, groups_of, in_order_of
from tracestore.store.read.weights import POINTS, is_points, is_sampled, is_weighted, posterior_of

# Groups that take more variables only with all chains and draws, with the groups that show them.
TAKE_DRAWS = {name: name for name in DRAW_GROUPS}
TAKE_DRAWS |= {resample_holder_of(kind): kind for kind in KINDS}


@dataclass(frozen=True)
class Places:
    """The run is opened only if the result has to do with its draws or its groups."""

    run: Location
    data: xr.Dataset | None = None  # if this is all that is saved, the run is opened only in part

    @cached_property
    def _snapshot(self) -> Snapshot:
        if not folder_at(self.run).is_run:
            return Snapshot({}, {}, [])
        return read_snapshot(self.run, beside=self.data)

    @property
    def stored(self) -> Groups:
        """With added variables apart from the sampler's own, and weights as a stat."""
        return self._snapshot.groups

    @cached_property
    def shown(self) -> Groups:
        return self._snapshot.shown()

    def find(self, name: str, data: xr.Dataset, append: bool) -> tuple[str, xr.Dataset]:
        """The name to store it under, and the data as they are stored."""
        if not (isinstance(name, str) and "draw" in data.dims and follows_posterior(name)):
            return name, data
        ours, theirs = origin_of(self.stored.get("posterior")), origin_of(data)
        if ours and theirs and not ours.has_draws_of(theirs):
            raise InvalidInputError(
                f"{self.run}: this was made from other draws than the run's: those of another run, "
                "a join or ts.resample. Compute it from ts.open of this run, or make a run of "
                "those draws with ts.convert."
            )
        if not is_sampled(name, data):
            return name, data
        has_weights = is_weighted(posterior_of(self.shown))
        if has_weights and not (is_weighted(data) or POINT in data.coords):
            data = self._with_points(data)
        plain_name = name.removeprefix(WEIGHTED)
        held = self.stored.get(plain_name)
        # Such a group takes the run's weights when it is opened.
        is_bare = plain_name in KINDS or (append and held is not None and POINT not in held.coords)
        if not is_weighted(data):
            joins_points = has_weights and (is_bare or (append and WEIGHTED + name in self.stored))
            return resample_holder_of(name) if joins_points and append else name, data
        if plain_name == "sample_stats" and not has_weights:
            return plain_name, data.drop_vars(POINT, errors="ignore").reset_coords(LOG_WEIGHT)
        if is_bare:
            return plain_name, data.drop_vars([LOG_WEIGHT, POINT], errors="ignore")
        return WEIGHTED + plain_name, data

    def _with_points(self, data: xr.Dataset) -> xr.Dataset:
        """Bare values are known by their number."""
        for group in (self.shown["posterior"], posterior_of(self.shown)):
            if all(data.sizes[dim] == group.sizes[dim] for dim in SAMPLE_DIMS):
                known = group.coords.variables
                names = [name for name in (*SAMPLE_DIMS, LOG_WEIGHT, POINT) if name in known]
                return data.assign_coords({n: known[n] for n in names if n not in data.coords})
        raise InvalidInputError(
            f"{self.run} is weighted, and this has the draws of neither its posterior nor its "
            f"{WEIGHTED}posterior. Keep the coordinates of the group that it was made from."
        )

    def rival(self, name: str, data: xr.Dataset) -> str | None:
        """The saved group, if any, that is weighted where this is not, or the other way round."""
        other = name.removeprefix(WEIGHTED) if is_weighted(data) else f"{WEIGHTED}{name}"
        if other == name or name in KINDS or other not in saved_names(folder_at(self.run)):
            return None
        return other if is_weighted(data) or is_weighted(self.stored.get(other, data)) else None


def gained(places: Places, tree: xr.DataTree) -> Iterator[tuple[str, xr.Dataset]]:
    """What a tree of the run has and the run lacks, as `Places.find` gives it."""
    run, stored = places.run, places.stored
    if "posterior" in tree.children:
        ours, theirs = origin_of(stored.get("posterior")), origin_of(tree)
        if not (ours and theirs and ours.uid == theirs.uid):
            raise InvalidInputError(
                f"The tree's posterior is not that of {run}. ts.convert makes a run of a tree, and "
                "ts.save(path, name, data) saves one of its groups."
            )
    for shown_name, group in without_resamples(groups_of(tree)).items():
        has_weights = shown_name in (POINTS, STATS) and is_points(shown_name, group)
        points = places.shown.get(POINTS) if has_weights and POINT in group else None
        if points is not None and not have_same_weights(group, points):
            raise InvalidInputError(
                f"{run}: the tree's {shown_name} has another {LOG_WEIGHT} than the run, whose "
                "weights are not replaced. ts.convert makes a run of the tree."
            )
        name, dataset = places.find(shown_name, group, append=True)
        if name == MOMENTS_GROUP and name in stored:
            continue
        held = stored.get(holder_of(name), xr.Dataset())
        sampled = stored.get(TAKE_DRAWS.get(name, ""), xr.Dataset())
        own = [key for key in dataset.data_vars if key in sampled]
        if changed := [key for key in own if not holds(sampled, dataset, key)]:
            _warn(f"{run}: the tree's {changed[:10]} of {shown_name} are not saved. Rename them.")
        same = own + [key for key in dataset.data_vars if holds(held, dataset, key)]
        if len(same) < len(dataset.data_vars):
            yield name, dataset.drop_vars(same)


def holds(held: xr.Dataset, given: xr.Dataset, name: Hashable) -> bool:
    """Whether the run has a variable already, with these labels. The tree may show only a part."""
    if name not in held.data_vars:
        return False
    ours, theirs = held[name], given[name]
    if is_resampled("", given) and is_picked_from(theirs.variable, ours.variable):
        return True  # what a cut has left of it, with its draws numbered anew
    labels = {dim: theirs.indexes[dim] for dim in theirs.dims if dim in theirs.indexes}
    labels |= {
        dim: theirs[dim].values
        for dim in ours.dims
        if dim in theirs.coords and dim not in theirs.dims
    }
    try:
        ours = ours.sel({d: at for d, at in labels.items() if not ours.get_index(d).equals(at)})
        shown = (
            theirs.variable if theirs.dims == ours.dims else theirs.variable.transpose(*ours.dims)
        )
    except (KeyError, ValueError):
        return False
    known = ours.coords.variables
    for key in theirs.coords.keys() - {POINT, LOG_WEIGHT}:
        if key not in known or not known[key].broadcast_equals(theirs[key].variable):
            return False
    one, other = selection_of(ours.variable), selection_of(shown)
    if one and other and (one.array.uid, one.array.spec) == (other.array.uid, other.array.spec):
        return all(map(np.array_equal, one.index, other.index))
    return ours.variable.equals(shown)


def fitted(places: Places, name: str, new: xr.Dataset, overwrite: bool) -> xr.Dataset:
    """The `new` variables with their labels in the order of the group that they will join."""
    run, old = places.run, places.stored.get(holder_of(name), xr.Dataset())
    if name in TAKE_DRAWS:
        new = _as_draws(places, name, new)
    if (taken := [key for key in new.data_vars if key in old.data_vars]) and not overwrite:
        raise RunExistsError(
            f"{run}: {name} already has another {taken[0]!r}. Pass overwrite=True to replace it."
        )
    now, then = (_tags(each) for each in (places.stored.get("posterior"), new))
    if follows_posterior(name) and not then.items() <= now.items():
        raise InvalidInputError(
            f"{run}: this was made from other draws than the run has now. Open it again."
        )
    if not (others := [key for key in old.data_vars if key not in taken]):
        return new
    try:
        new = in_order_of(new, old[others])
        if POINT in old and POINT in new and not old.variables[POINT].equals(new.variables[POINT]):
            raise InvalidInputError("they were made from another resample")
    except InvalidInputError as error:
        raise InvalidInputError(
            f"{run}: this does not fit {others[:10]} of {name}: {error}. If those are outdated, "
            "save them all again in one call, or remove them with ts.drop."
        ) from None
    return new


def _tags(dataset: xr.Dataset | None) -> dict[int, int]:
    origin = origin_of(dataset)
    return dict(origin.basis["tags"]) if origin and origin.basis else {}


def _as_draws(places: Places, name: str, new: xr.Dataset) -> xr.Dataset:
    run, kind = places.run, TAKE_DRAWS[name]
    if kind not in KINDS or "posterior" not in places.stored:
        raise InvalidInputError(f"{run}: only a run's kept draws take more variables, not {name}.")
    groups = places.stored if name == kind else places.shown
    sampled = groups.get(kind, groups["posterior"].coords.to_dataset())
    for key, variable in new.data_vars.variables.items():
        if key in places.stored.get(kind, sampled.coords):
            raise InvalidInputError(f"{run}: {key!r} is the sampler's own. Choose another name.")
        if not {*SAMPLE_DIMS} <= {*variable.dims}:
            raise InvalidInputError(
                f"{run}: {key!r} has dimensions {variable.dims}, and {kind} needs chain and draw."
            )
    try:
        return in_order_of(new, sampled).transpose(*SAMPLE_DIMS, ...).drop_attrs(deep=False)
    except InvalidInputError as error:
        raise InvalidInputError(f"{run}: this does not fit {kind}: {error}.") from None
