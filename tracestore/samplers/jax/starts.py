"""`start_from=` for positions that are JAX trees."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracestore._utils.aliases import Json, PyTree
from tracestore.adapter import Start, ZarrTrace, start_of
from tracestore.adapter.earlier import METRIC, Point, metric_entry
from tracestore.adapter.starts import filled
from tracestore.predictive.aliases import Function


class Space(NamedTuple):
    """The names that a position's arrays have as draws, in JAX's order, and where they begin."""

    names: Sequence[str]
    start: Start | None = None

    def named(self, position: PyTree) -> dict[str, PyTree]:
        return dict(zip(self.names, jax.tree.leaves(position), strict=True))

    def moved(self, usual: PyTree, chains: int | slice) -> PyTree:
        """A slice is for a position with a leading chain axis."""
        if self.start is None:
            return usual
        return _like(usual, self.start.position(chains, self.named(usual)))

    def metric_notes(
        self, carry: PyTree, position: PyTree, tuning_of: Function, has_axis: bool
    ) -> Json:
        """Where in a checkpoint a later run finds `tuning_of(carry).inverse_mass_matrix`."""
        shapes = {name: x.shape[has_axis:] for name, x in self.named(position).items()}
        leaves, structure = jax.tree.flatten(carry)
        places = tuning_of(jax.tree.unflatten(structure, range(len(leaves)))).inverse_mass_matrix
        entries = []
        for names, place in metric_blocks(places, self.names):
            if shapes.keys() >= {*names}:
                own = {name: shapes[name] for name in names}
                is_dense = leaves[place].ndim - has_axis == 2
                entries.append(metric_entry(["leaves", place], own, is_dense))
        return {METRIC: entries}


def space_of(
    trace: ZarrTrace,
    names: Sequence[str],
    usual: PyTree,
    density: Function,
    *,
    chains: int,
    dense: Collection[str] = (),
    **options: Any,
) -> Space:
    """`usual` is one chain's position. `options` are for `start_of`, and may have other shapes."""
    named = Space(names).named(usual)
    evaluate = jax.jit(jax.value_and_grad(density, allow_int=True))

    def is_valid(point: Point) -> bool:
        results = jax.tree.leaves(evaluate(_like(usual, filled(point, named))))
        return all(np.isfinite(x).all() for x in results if x.dtype != jax.dtypes.float0)

    options = {"shapes": {name: np.shape(x) for name, x in named.items()}, **options}
    return Space(names, start_of(trace, chains=chains, is_valid=is_valid, dense=dense, **options))


def _like(position: PyTree, point: Point) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(position), map(jnp.asarray, point.values()))


def metric_blocks(metric: PyTree, names: Sequence[str]) -> list[tuple[Sequence[str], PyTree]]:
    """Each with the names of its variables, in JAX's order."""
    return sorted(metric.items()) if isinstance(metric, dict) else [(names, metric)]
