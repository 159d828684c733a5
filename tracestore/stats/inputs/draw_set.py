"""`DrawSet`: the draws that a user passed, and all that is known of them. It reads no draw."""

import json
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from tracestore._utils.text import listed
from tracestore.errors import InvalidInputError, RunNotFoundError, _warn
from tracestore.stats.aliases import Data
from tracestore.store.backends import PathLike
from tracestore.store.format.catalog import KINDS, resample_holder_of
from tracestore.store.format.schema import LOG_WEIGHT, MOMENTS_GROUP, POINT, WEIGHTED
from tracestore.store.read import weights
from tracestore.store.read.cutting import shown_tree, without_burn_in
from tracestore.store.read.lazy import is_constant
from tracestore.store.read.origins import MODEL, Origin, origin_of
from tracestore.store.read.reader import open_groups
from tracestore.store.read.resampled_groups import (
    has_resample,
    has_results,
    is_resample_of,
    own_variables,
    with_kept_picks,
    with_resamples,
    without_cut_points,
)
from tracestore.store.read.resamples import resample_of
from tracestore.store.read.reweighting import reweighted
from tracestore.store.read.trees import Groups, groups_of
from tracestore.store.read.weights import POINTS, is_points, is_weighted, posterior_of


@dataclass(frozen=True, eq=False)
class DrawSet:
    """Statistics, predictions, exports and joins take this, and never ask what was passed.

    As a context manager, it closes a file that it has opened.
    """

    groups: Groups  # as a tree names them, though a weighted one may lack its resample
    attrs: Mapping[Any, Any]
    name: str = "posterior"  # of the group that was asked for
    is_whole_tree: bool = True  # or only that group was passed
    path: PathLike | None = None  # that was passed, where a sampler may still be at work
    file: xr.DataTree | None = None

    @classmethod
    def of(cls, data: Data, group: str = "posterior", *, loads_moments: bool = False) -> Self:
        """A path may hold our run, or another tool's Zarr or netCDF."""
        if isinstance(data, str | os.PathLike):
            try:
                groups, attrs = open_groups(data, loads_moments=loads_moments)
            except RunNotFoundError as not_ours:
                file = _open_foreign(data, not_ours)
                return replace(cls.of(file, group), file=file)
            return cls(groups, attrs, group, path=data)
        if isinstance(data, xr.DataArray):
            data = data.to_dataset(name="x" if data.name is None else data.name)
        if isinstance(data, xr.Dataset):
            return replace(cls.of_groups({"posterior": data}, {}), is_whole_tree=False)
        if not isinstance(data, xr.DataTree):
            from arviz_base import convert_to_datatree  # which opening a run does not need

            data = convert_to_datatree(data, group=group)
        if not data.is_leaf:
            return cls.of_tree(data, group)
        if data.parent is None:
            return cls.of(data.to_dataset()) if data.data_vars else cls({}, data.attrs, group)
        # One group of a tree. Another tool keeps its weights in the stats beside it.
        name, whole = str(data.name), cls.of_groups(groups_of(data.parent), data.parent.attrs)
        own = name if name in whole.groups else WEIGHTED + name
        groups = {key: each for key, each in whole.groups.items() if key in (own, MOMENTS_GROUP)}
        return cls(groups, {}, name, is_whole_tree=False)

    @classmethod
    def of_tree(cls, tree: xr.DataTree, name: str = "posterior") -> Self:
        return cls.of_groups(without_cut_points(reweighted(groups_of(tree))), tree.attrs, name)

    @classmethod
    def of_groups(cls, groups: Groups, attrs: Mapping[Any, Any], name: str = "posterior") -> Self:
        found = cls(weights.with_coordinate_weights(groups, attrs), attrs, name)
        if POINTS not in found.groups:
            return found
        if not is_weighted(found.groups[POINTS]):
            if "posterior" not in found.groups:
                raise InvalidInputError(
                    f"This tree has {POINTS} without its weights. Open its run with ts.open."
                )
        elif weights.is_denied(groups, attrs):
            groups, lengths = weights.with_stat_weights(found.points, attrs)
            for kind in KINDS:
                groups[kind] = groups[kind].isel(draw=slice(lengths.min()))
            return cls(groups, attrs, name)
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.file is not None:
            self.file.close()

    def group(self, name: str) -> Self:
        return replace(self, name=name)

    @cached_property
    def dataset(self) -> xr.Dataset:
        """The group that was asked for. It is weighted only if it was named or given as such."""
        if self.name in self.groups:
            return self.groups[self.name]
        if (points := self.groups.get(WEIGHTED + self.name)) is None:
            raise InvalidInputError(
                f"There is no group {self.name!r}. The groups are: "
                f"{', '.join(self.groups) or 'none'}."
            )
        return resample_of(points) if self.is_whole_tree else points

    @cached_property
    def counted(self) -> xr.Dataset:
        """What statistics take: the weighted points if the group stands for some, or the group."""
        points = self.groups.get(WEIGHTED + self.name)
        if points is None or not is_weighted(points):
            return self.dataset
        if self.name not in self.groups:
            return points
        if not is_resample_of(self.dataset, points):
            return self.dataset
        dropped = [
            name
            for name, variable in points.data_vars.variables.items()
            if name not in self.dataset.variables and "preferred_chunks" in variable.encoding
        ]
        return points.drop_vars(dropped)

    @property
    def is_weighted(self) -> bool:
        return is_weighted(self.counted)

    @cached_property
    def own(self) -> list[Hashable]:
        """The variables that only a resample has as they are, and not its points."""
        resample = self.groups.get(self.name)
        if resample is None or not self.is_weighted or is_weighted(resample):
            return []
        return own_variables(resample, self.counted)

    @property
    def equal(self) -> xr.Dataset:
        """The group, for what cannot take weights."""
        weights.refuse_weighted(self.dataset)
        if not self.dataset.sizes.get("draw", 1) and self.is_weighted:
            weights.Weights.of(self.counted)  # raises, unless only a cut has left no resample
            return resample_of(self.counted)
        return self.dataset

    @property
    def equal_groups(self) -> Groups:
        """All groups of a tree, for what cannot take weights."""
        names = {name.removeprefix(WEIGHTED) for name in self.groups}
        return {name: self.group(name).dataset for name in names}

    @cached_property
    def moments(self) -> xr.Dataset:
        """What stands for the variables of a posterior that were kept as moments."""
        is_posterior = self.name.removeprefix(WEIGHTED) == "posterior"
        return self.groups.get(MOMENTS_GROUP, xr.Dataset()) if is_posterior else xr.Dataset()

    def constant(self, name: Hashable) -> bool:
        """Whether a variable was stored once, and has that one value in all these draws."""
        dataset = self.dataset if name in self.own else self.counted
        return name in dataset.variables and is_constant(dataset.variables[name])

    @property
    def has_spare_moments(self) -> bool:
        """Whether the draws alone have lost chains, so that labels may no longer pair the two."""
        chains = posterior_of(self.groups).sizes.get("chain", np.inf)
        return self.moments.sizes.get("chain", 0) > chains

    @property
    def stats(self) -> xr.Dataset:
        """The sampler's own, of the draws that statistics take."""
        name = self.name.removeprefix(WEIGHTED).replace("posterior", "sample_stats")
        name = WEIGHTED + name if self.is_weighted else name
        return self.groups.get(name, xr.Dataset()) if name.endswith("stats") else xr.Dataset()

    @property
    def origin(self) -> Origin | None:
        return origin_of(posterior_of(self.groups))

    @cached_property
    def points(self) -> Groups:
        """All that a copy needs: each weighted group, under the name and in place of its resample.

        Variables that were added to a resample are in a group of their own.
        """
        if self.has_spare_moments:
            raise InvalidInputError(
                f"{MOMENTS_GROUP} has more chains than the posterior. Choose chains from the whole "
                "tree, as with ts.open(path, chains=[...]), or drop that group."
            )
        found = _with_chain_axis(self.groups)
        whole = replace(self, groups=dict(found))
        for name, points in whole.groups.items():
            if not (name.startswith(WEIGHTED) and is_points(name, points)):
                continue
            part = whole.group(name.removeprefix(WEIGHTED))
            if not part.is_weighted or any(each in points for each in part.own):
                raise InvalidInputError(
                    f"{part.name} has been cut or changed, and {name} has not. Change both alike, "
                    f"or go on with one of them: drop the groups that start with {WEIGHTED!r}, or "
                    "their resamples."
                )
            found[part.name] = part.counted
            del found[name]
            if part.own:
                found[resample_holder_of(part.name)] = part.dataset[part.own]
        if not is_weighted(posterior_of(self.groups)):
            for name, group in found.items():
                if not is_weighted(group):
                    found[name] = group.drop_vars(POINT, errors="ignore")
        return found

    def as_tree(self, burn: float = 0) -> xr.DataTree:
        """Resamples are made anew, unless they have results."""
        groups = self.groups
        keeps_picks = has_results(groups) and (has_resample(groups) or not burn)
        if is_weighted(posterior_of(groups)) and not keeps_picks:
            groups = weights.with_coordinate_weights(self.points, self.attrs)
        return shown_tree(without_burn_in(with_resamples(groups), burn), self.attrs)

    def as_stored(self) -> tuple[Groups, np.ndarray | None]:
        """The groups with any weights as a stat, and then the length of each chain."""
        if is_weighted(posterior_of(self.groups)):
            points = with_kept_picks(self.points, self.groups.get("posterior", xr.Dataset()))
            return weights.with_stat_weights(points, self.attrs)
        groups = {
            WEIGHTED + name if is_points(name, group) else name: group
            for name, group in self.points.items()
        }
        return groups, None

    def as_table(self, kinds: Sequence[str] = KINDS) -> tuple[Groups, np.ndarray | None]:
        """As stored, unless the resample alone has been cut or changed."""
        names = [prefix + kind for prefix in ("", WEIGHTED) for kind in kinds]
        groups = _with_chain_axis(
            {name: self.groups[name] for name in names if name in self.groups}
        )
        table = replace(self, groups=groups)
        if table.is_weighted and not any(name in table.counted for name in table.own):
            if table.own:
                _warn(
                    f"{listed(table.own)} are left out, as only the resample has them. Compute "
                    f"them from {POINTS}, or export ts.open(...).posterior alone."
                )
            return table.as_stored()
        if is_weighted(posterior_of(self.groups)):
            _warn(
                f"posterior has been cut or changed, and {POINTS} has not. The export "
                "has that resample, without the other points and the weights."
            )
        return groups | {"posterior": table.dataset}, None

    def as_copy(self) -> Self:
        """With an attribute for what only its origin knows, which a copy will not have."""
        name = POINTS if POINTS in self.groups else "posterior"
        if not (self.origin and self.origin.model):
            return self
        posterior = self.groups[name].assign_attrs({MODEL: json.dumps(self.origin.model)})
        return replace(self, groups=self.groups | {name: posterior})


def _open_foreign(path: PathLike, not_ours: RunNotFoundError) -> xr.DataTree:
    try:
        if os.path.isdir(path):
            from tracestore.store.read.foreign_zarr import open_zarr_groups  # loads zarr

            return xr.DataTree.from_dict(open_zarr_groups(Path(path)))
        if os.path.isfile(path):
            return xr.open_datatree(path, cache=False)
    except (FileNotFoundError, ValueError) as error:
        raise not_ours from error
    raise not_ours


def _with_chain_axis(groups: Groups) -> Groups:
    """As they were before `sel(chain=0)` took the posterior's away."""
    chosen = [
        name for name, each in groups.items() if "chain" in each.coords and not each["chain"].ndim
    ]
    if not {"posterior", POINTS} & {*chosen}:
        return dict(groups)
    found = dict(groups)
    for name in chosen:
        along = [key for key in (LOG_WEIGHT, POINT) if key in groups[name].coords]
        found[name] = groups[name].reset_coords(along).expand_dims("chain").set_coords(along)
    return found
