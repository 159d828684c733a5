"""Cutting chains and draws from all groups alike. A resample, with its own numbers, must follow."""

import numbers
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, Self

import numpy as np
import xarray as xr

from tracestore.errors import InvalidInputError
from tracestore.store.format.provenance import follows_posterior
from tracestore.store.format.schema import POINT, SAMPLE_DIMS
from tracestore.store.read import weights
from tracestore.store.read.lazy import as_key
from tracestore.store.read.resampled_groups import (
    has_resample,
    is_result,
    refitted,
    without_cut_points,
)
from tracestore.store.read.reweighting import reweighted
from tracestore.store.read.trees import Groups, TreeWithSlashes, build_tree

type Indexers = Mapping[Any, Any]


def _keeping_type(method: Callable[..., Any]) -> Any:
    """xarray's gives a plain tree, and a user's function may have cut each group by its labels."""

    @wraps(method)
    def keeping(self: xr.DataTree, *args: Any, **options: Any) -> Any:
        result = method(self, *args, **options)
        if not (isinstance(result, xr.DataTree) and has_resample(_of(result))):
            return result
        groups = without_cut_points(reweighted(_of(result)))
        others = result.drop_nodes({*result.children} - {*groups}).to_dict()
        nodes = others | {f"/{name}": group for name, group in groups.items()}
        return type(self).from_dict(nodes, name=result.name)

    return keeping


class WeightedTree(TreeWithSlashes):
    """Chains and draws are selected from the points, and the resample follows."""

    map_over_datasets = _keeping_type(xr.DataTree.map_over_datasets)
    filter = _keeping_type(xr.DataTree.filter)
    match = _keeping_type(xr.DataTree.match)
    _binary_op = _keeping_type(xr.DataTree._binary_op)  # every operator calls it

    def sel(
        self,
        indexers: Indexers | None = None,
        method: str | None = None,
        tolerance: Any = None,
        drop: bool = False,
        **by_name: Any,
    ) -> Self:
        select = partial(xr.DataTree.sel, method=method, tolerance=tolerance, drop=drop)
        return self._selected(select, {**(indexers or {}), **by_name}, drop)

    def isel(
        self,
        indexers: Indexers | None = None,
        drop: bool = False,
        missing_dims: Any = "raise",
        **by_name: Any,
    ) -> Self:
        select = partial(xr.DataTree.isel, drop=drop, missing_dims=missing_dims)
        return self._selected(select, {**(indexers or {}), **by_name}, drop)

    def _selected(self, select: Callable[..., Any], indexers: Indexers, drop: bool) -> Self:
        chain = indexers.get("chain", slice(None))
        if not isinstance(chain, slice) and np.ndim(chain) == 0:
            one = self._selected(select, {**indexers, "chain": np.atleast_1d(chain)}, drop)
            return xr.DataTree.isel(one, chain=0, drop=drop)
        cuts = {dim: at for dim, at in indexers.items() if dim in SAMPLE_DIMS}
        if not (cuts and all(map(_keeps_axis, cuts, cuts.values())) and has_resample(_of(self))):
            return select(self, indexers)
        tree = select(self, {dim: at for dim, at in indexers.items() if dim not in cuts})
        groups = reweighted(_of(tree))
        results = [n for n, group in groups.items() if is_result(group) and follows_posterior(n)]
        tree = tree.drop_nodes(results, errors="ignore")
        for name, node in tree.children.items():
            node.dataset = groups[name]
        cut = select(tree, cuts)
        groups = refitted(groups | _of(cut))
        cut.children = {
            name: cut.children[name] if name in cut.children else type(self)(group)
            for name, group in groups.items()
        }
        return cut


def _of(tree: xr.DataTree) -> Groups:
    return {name: node.to_dataset() for name, node in tree.children.items()}


def _keeps_axis(dim: str, at: Any) -> bool:
    return isinstance(at, slice) or (np.ndim(at) == 1 and getattr(at, "dims", (dim,)) == (dim,))


def shown_tree(groups: Groups, attrs: Mapping[Any, Any]) -> xr.DataTree:
    cls = WeightedTree if weights.POINTS in groups else xr.DataTree
    return build_tree(groups, attrs, cls)


def without_burn_in(groups: Groups, burn: float, longest: int = 0) -> Groups:
    """`burn` is a number of draws, or a share of each chain.

    Chains that are shown to one length all lose the share of the `longest`, so none has any left.
    """
    is_count = isinstance(burn, numbers.Integral) and not isinstance(burn, bool)
    if not isinstance(burn, numbers.Real) or not (burn >= 0 if is_count else 0 <= burn < 1):
        raise InvalidInputError(
            f"burn={burn!r} must be a whole number of draws, or a share from 0 to below 1."
        )
    posterior = weights.posterior_of(groups)
    if not burn or not weights.is_sampled("posterior", posterior):
        return groups
    is_real = weights.real_draws(posterior)
    lengths = is_real.sum(axis=1, keepdims=True)
    counts = burn if is_count else np.floor(burn * np.maximum(lengths, longest) + 1e-9)
    is_kept = is_real & (np.cumsum(is_real, axis=1) > counts)
    if is_real.any() and not is_kept.any():
        message = f"burn={burn!r} leaves nothing of chains of {lengths.max():,}."
        if longest > lengths.max():
            message += f" The longest has {longest:,}: leave out the short ones with chains=[...]."
        raise InvalidInputError(message)
    burnt_draws = posterior.get_index("draw")[~is_kept.any(axis=0)]
    found, has_weights = dict(groups), weights.is_weighted(posterior)
    for name, group in groups.items():
        if has_weights and is_result(group):
            continue  # its labels count picks
        if has_weights and weights.is_points(name, group):
            points = weights.values_by_sample(group, POINT)
            is_burnt = np.isin(points, weights.values_by_sample(posterior, POINT)[~is_kept])
            group = weights.with_ends(group, weights.real_draws(group) & ~is_burnt)
            # Results know the points by the numbers that they had.
            group = group.assign_coords({POINT: (SAMPLE_DIMS, np.where(is_burnt, -1, points))})
        if "draw" in group.dims and follows_posterior(name):
            kept = np.flatnonzero(~group.get_index("draw").isin(burnt_draws))
            found[name] = group.isel(draw=as_key(kept))
    return refitted(found) if has_resample(groups) else found
