"""Trees whose variables keep their names, even names that xarray would read as paths."""

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from tracestore.errors import InvalidInputError
from tracestore.store.format.schema import POINT
from tracestore.store.read.lazy import joined_view, selection_of

type Groups = dict[str, xr.Dataset]


class _SlashedName(str):
    """Equal to the name, but passes `DataTree`'s refusal of names that contain a slash."""

    def __contains__(self, part: object) -> bool:
        return part != "/" and super().__contains__(part)  # type: ignore[operator]


class TreeWithSlashes(xr.DataTree):
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key in self.variables:
            return self.dataset[key]
        return super().__getitem__(key)


def build_tree(
    groups: Mapping[str, xr.Dataset], attrs: Mapping[Any, Any], cls: type[xr.DataTree] = xr.DataTree
) -> xr.DataTree:
    nodes = {}
    for name, dataset in groups.items():
        slashed = {key: _SlashedName(key) for key in map(str, dataset.variables) if "/" in str(key)}
        if slashed or any(key in dataset.variables for key in (".", "..")):
            cls = cls if issubclass(cls, TreeWithSlashes) else TreeWithSlashes
            dataset = dataset.rename_vars(slashed)
        nodes[name] = dataset
    tree = cls(xr.Dataset(attrs=attrs))
    tree.children = {name: cls(dataset) for name, dataset in nodes.items()}  # without a copy
    return tree


def groups_of(tree: xr.DataTree) -> Groups:
    """Each node that has variables, with its path as its name. A lone node may be a posterior."""
    if tree.is_leaf:
        return {tree.name or "posterior": tree.to_dataset().copy()} if tree.data_vars else {}
    nodes = {path: node for path, node in tree.subtree_with_keys if node is not tree}
    # After `tree.posterior = ...`, xarray shows that in front of the node, which it leaves alone.
    for name, shown in vars(tree).items():
        if name in nodes and isinstance(shown, xr.Dataset | xr.DataTree):
            nodes[name] = xr.DataTree(shown) if isinstance(shown, xr.Dataset) else shown
    return {
        path.replace("/", "_"): node.to_dataset().copy()
        for path, node in nodes.items()
        if node.data_vars or POINT in node.coords or (path == "posterior" and "draw" in node.dims)
    }


def in_order_of(given: xr.Dataset, model: xr.Dataset, but: str | None = None) -> xr.Dataset:
    """With its labels in the order of `model`'s. An error names a dimension where they differ."""
    for dim in (dim for dim in given.dims if dim in model.dims and dim != but):
        ours, theirs = given.indexes.get(dim), model.indexes.get(dim)
        if (size := given.sizes[dim]) != model.sizes[dim]:
            raise InvalidInputError(f"{dim!r} has length {size:,}, not {model.sizes[dim]:,}")
        if ours is None or theirs is None or ours.equals(theirs):
            continue
        odd = ours[~ours.isin(theirs) | ours.duplicated()]
        if len(odd):
            raise InvalidInputError(f"{dim!r} has other labels, such as {odd.tolist()[:5]}")
        given = given.isel({dim: ours.get_indexer(theirs)})
    return given


def joined(parts: Sequence[xr.Dataset], dim: str) -> xr.Dataset:
    """End to end along `dim`. What is stored is still read directly, without a graph."""
    whole = xr.concat(
        parts, dim, "minimal", "minimal", "override", join="exact", combine_attrs="drop_conflicts"
    )
    for key, variable in whole.data_vars.variables.items():
        pieces = [part.variables[key] for part in parts]
        stored = [found for x in pieces if x.dims == variable.dims and (found := selection_of(x))]
        if dim in variable.dims and len(stored) == len(parts):
            variable.data = joined_view(stored, variable.get_axis_num(dim), variable)
    return whole
