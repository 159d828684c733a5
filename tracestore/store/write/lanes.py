"""Which part of each variable a process writes: all of it, unless several share the chain."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracestore._utils.aliases import PyTree, Shape
from tracestore._utils.pieces import Region, whole
from tracestore._utils.teams import PATIENCE
from tracestore._utils.tensors import to_numpy
from tracestore.errors import InvalidInputError
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.constants import number_in
from tracestore.store.format.schema import ArraySpec
from tracestore.store.write.frozen import Frozen
from tracestore.store.write.intake.draws import Given, Leaf
from tracestore.store.write.intake.keeping import narrowed

type Holdings = dict[tuple[str, str], list[Region]]  # of one process, by kind and variable


class Lane(NamedTuple):
    """A part of a variable that fills whole files."""

    kind: str
    spec: ArraySpec
    region: Region  # of the variable's own axes
    stored: Region  # the same, or for frozen values the place of their file's number
    is_on_gpu: bool = False

    def columns(self) -> Iterator[Shape]:
        """Where its shards lie along the variable's own axes."""
        axes = zip(self.stored, self.spec.shards[2:], strict=True)
        return itertools.product(*(range(x.start // n, -(-x.stop // n)) for x, n in axes))

    def block(self, leaf: Leaf, frozen: Frozen) -> PyTree:
        """What goes into the buffer, as (chain, draw, ...)."""
        spec = self.spec
        if spec.constant:
            names = [frozen.name(x, spec.constant["dtype"]) for x in leaf.draws(self.region)]
            numbers = np.full(math.prod(leaf.shape[:2]), [*map(number_in, names)])
            return numbers.reshape(*leaf.shape[:2], *map(len, self.stored))
        block = leaf.block(self.region)
        return narrowed(spec.name, to_numpy(block), np.dtype(spec.dtype)) if spec.given else block


def holdings_of(given: Given) -> Holdings:
    return {(kind, name): leaf.regions for kind in given for name, leaf in given[kind].items()}


def lanes_for(
    manifest: Manifest, given: Given, holdings: Sequence[Holdings], rank: int
) -> list[Lane]:
    """Of a piece that several processes hold, the first writes it."""
    lanes = []
    for kind, group in manifest.groups.items():
        for spec in group.taken:
            owners: dict[Region, int] = {}
            for other, held in enumerate(holdings):
                for region in held[kind, spec.name]:
                    owners.setdefault(region, other)
            if [*owners] != [whole(spec.shown.shape[2:])]:
                _check_fill_files(spec, [*owners], is_alone=len(holdings) == 1)
            for region in (region for region, owner in owners.items() if owner == rank):
                if spec.constant:
                    lanes += _constant_lanes(kind, spec, region)
                else:
                    lanes.append(Lane(kind, spec, region, region, given[kind][spec.name].is_on_gpu))
    return lanes


def _constant_lanes(kind: str, spec: ArraySpec, region: Region) -> list[Lane]:
    """One for each piece in the region, as each has a file of its own."""
    piece, lanes = spec.constant["piece"], []
    cuts = [
        [axis[at : at + size] for at in range(0, len(axis), size)]
        for axis, size in zip(region, piece, strict=True)
    ]
    for part in itertools.product(*cuts):
        place = [axis.start // size for axis, size in zip(part, piece, strict=True)]
        lanes.append(Lane(kind, spec, part, tuple(range(at, at + 1) for at in place)))
    return lanes


def _check_fill_files(spec: ArraySpec, regions: list[Region], is_alone: bool) -> None:
    shape = spec.shown.shape[2:]
    files: Shape = spec.constant["piece"] if spec.constant else spec.shards[2:]
    is_covered = sum(math.prod(map(len, region)) for region in regions) == math.prod(shape)
    if not is_covered and is_alone:
        raise InvalidInputError(
            f"Other processes hold parts of {spec.name!r}, and they have not opened this chain. "
            f"Every process must call trace.writer alike, within {PATIENCE:.0f} seconds of the "
            "first: put a barrier before it."
        )
    if spec.role == "moments" and 0 not in shape:
        raise InvalidInputError(
            f"{spec.name!r} is split over processes, so it cannot be kept as moments."
        )
    is_aligned = all(
        axis.start % step == 0 and (axis.stop % step == 0 or axis.stop == size)
        for region in regions
        for axis, step, size in zip(region, files, shape, strict=True)
    )
    if not (is_covered and is_aligned):
        pieces = [tuple(map(len, region)) for region in regions[:8]]
        raise InvalidInputError(
            f"{spec.name!r} is split into pieces of {pieces}, which do not fill the run's files of "
            f"{tuple(files)}. Split it evenly, and as it was at the run's first draw."
        )
