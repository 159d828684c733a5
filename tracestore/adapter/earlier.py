"""Reading an earlier run in the terms of a new model: its draws, its metric and its step size."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem

import numpy as np
import pandas as pd

from tracestore._utils.aliases import Named, PyTree
from tracestore.adapter.commits import commits
from tracestore.errors import InvalidInputError, TraceError
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.format.schema import SAMPLE_DIMS
from tracestore.store.read.origins import run_of
from tracestore.store.write.intake.dimensions import own_dims

type Shapes = Mapping[str, tuple[int, ...]]
type Point = dict[str, np.ndarray]

METRIC = "metric"  # the entry of a checkpoint that says where in it the inverse mass matrix is


class Earlier:
    """An earlier run, of which about `wanted` draws are read. The rest describes the new model."""

    def __init__(
        self, source: DrawSet, shapes: Shapes, dims: Named, coords: Named, wanted: int
    ) -> None:
        if "posterior" not in source.groups and "warmup_posterior" in source.groups:
            source = source.group("warmup_posterior")
            group = source.dataset.isel(draw=slice(source.dataset.sizes["draw"] // 2, None))
        elif source.is_weighted:
            from tracestore.predictive.resampling import resample  # which loads ArviZ

            each = math.ceil(wanted / source.counted.sizes["chain"])
            group = resample(source.counted, each, random_seed=0)["posterior"].to_dataset()
        else:
            group = source.dataset
        self._source, self._shapes, self._dims, self._coords = source, shapes, dims, coords
        self._found = {
            name: group[name]
            for name, shape in shapes.items()
            if name in group.data_vars
            and {*SAMPLE_DIMS} <= {*group[name].dims}
            and group[name].ndim == len(shape) + 2
            and group[name].size
        }
        if not self._found:
            raise InvalidInputError(
                f"it has draws of {[*group.data_vars][:10]}, and none of these has the name and "
                f"the number of axes of one of {[*shapes][:10]}."
            )
        self._places = {name: self._match(name) for name in self._found}
        self._chains, length = group.sizes["chain"], group.sizes["draw"]
        self._draws = range(length)[::-1][:: max(1, self._chains * length // wanted)]
        self.count = self._chains * len(self._draws)

    def draws(self, memory: int) -> Iterator[Point]:
        """`count` draws, each chain's latest first. What the run does not have is NaN."""
        size = sum(8 * math.prod(x.shape[2:]) for x in self._found.values())
        rows = max(1, memory // size)
        width = max(1, rows // len(self._draws))  # short chains are read several at a time
        for chain in range(0, self._chains, width):
            for first in range(0, len(self._draws), rows):
                draws = self._draws[first : first + rows][::-1]
                part = {
                    "chain": slice(chain, chain + width),
                    "draw": slice(draws.start, draws.stop, draws.step),
                }
                block = {
                    name: variable.variable.isel(part).transpose(*SAMPLE_DIMS, ...).values[:, ::-1]
                    for name, variable in self._found.items()
                }
                for at in np.ndindex(min(width, self._chains - chain), len(draws)):
                    known = {name: self._aligned(name, rows[at]) for name, rows in block.items()}
                    yield {
                        name: known[name] if name in known else np.full(shape, np.nan)
                        for name, shape in self._shapes.items()
                    }

    def step_size(self) -> float | None:
        """The one that Hamiltonian chains ended with. Those of other samplers mean other things."""
        stats = self._source.stats
        # PyMC goes on reporting its last trial as step_size.
        names = [name for name in ("step_size_bar", "step_size") if name in stats]
        is_hamiltonian = "diverging" in stats and "energy_change" not in stats
        if not (names and is_hamiltonian and "draw" in stats[names[0]].dims):
            return None
        found = float(np.median(stats[names[0]].isel(draw=-1).values))
        return found if 0 < found < math.inf else None

    def variances(self) -> Point:
        """The diagonal of the inverse mass matrix in a checkpoint, by variable."""
        state: PyTree = None
        with suppress(TraceError):  # the draws will do
            place = run_of(self._source.dataset)
            commit = next(commits(place), None) if place else None
            state = commit.state() if commit else None
        found: Point = {}
        for block in state.get(METRIC, ()) if isinstance(state, dict) else ():
            matrix = np.asarray(reduce(getitem, block["at"], state), float)
            diagonal = np.diagonal(matrix, 0, -2, -1) if block["is_dense"] else matrix
            shapes = dict(zip(block["names"], map(tuple, block["shapes"]), strict=True))
            found |= unravelled(diagonal.reshape(-1, diagonal.shape[-1]).mean(axis=0), shapes)
        for name, variable in self._found.items():
            if name in found and found[name].shape == variable.shape[2:]:
                found[name] = self._aligned(name, found[name])
        return found

    def _match(self, name: str) -> tuple[list[int], list[np.ndarray]]:
        """The old axis for each new one, and on it the old place of each new label, or -1."""
        variable, shape = self._found[name], self._shapes[name]
        old = [dim for dim in variable.dims if dim not in SAMPLE_DIMS]
        new = [*own_dims(self._dims.get(name, ())), *[None] * len(shape)][: len(shape)]
        order = [old.index(dim) for dim in new] if {*old} == {*new} else [*range(len(old))]
        places = [
            _places(variable.get_index(old[axis]), self._coords.get(dim or ""), size)
            for axis, dim, size in zip(order, new, shape, strict=True)
        ]
        return order, places

    def _aligned(self, name: str, old: np.ndarray) -> np.ndarray:
        order, places = self._places[name]
        values = np.array(old, float).transpose(order)
        for axis, at in enumerate(places):
            values = values.take(at, axis)
            values[(slice(None),) * axis + (at < 0,)] = np.nan
        return values


def _places(old: pd.Index, labels: object, size: int) -> np.ndarray:
    """By position where one side has no labels, or merely numbers them."""
    by_position = np.where(np.arange(size) < len(old), np.arange(size), -1)
    if labels is None or not old.is_unique:
        return by_position
    new = labels if isinstance(labels, pd.Index) else pd.Index(list(np.asarray(labels, object)))
    if len(new) != size:
        return by_position
    found = old.get_indexer(new)
    if (found < 0).all():  # a file gives dates and numbers back as text
        found = old.map(str).get_indexer(new.map(str))
    is_numbered = any(each.equals(pd.RangeIndex(len(each))) for each in (old, new))
    return by_position if is_numbered and (found < 0).all() else found


def unravelled(flat: np.ndarray, shapes: Shapes) -> Point:
    """The variables that lie end to end along the last axis."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = zip(shapes.items(), np.split(flat, ends[:-1], axis=-1), strict=True)
    return {name: part.reshape((*flat.shape[:-1], *shape)) for (name, shape), part in parts}


def metric_entry(at: list[str | int], shapes: Shapes, is_dense: bool) -> Named:
    """One block of an inverse mass matrix, for the list under `METRIC` in a state that is a dict.

    Args:
        at: The keys that lead from the state to the block, which may have a leading chain axis.
        shapes: Its unconstrained variables in order, under the names that their draws have.
        is_dense: Whether it is a matrix, and not only the diagonal.
    """
    sizes = [[*map(int, shape)] for shape in shapes.values()]
    return {"at": at, "names": [*shapes], "shapes": sizes, "is_dense": is_dense}
