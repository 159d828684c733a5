"""Filling an archive's shards: straight from the run, or more cheaply through scratch space."""

import itertools
import math
import uuid
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.array.core import slices_from_chunks
from dask.callbacks import Callback
from dask.task_spec import Task

from tracestore._utils.scheduling import cores, scheduler
from tracestore.formats.archives.relayout import Shard
from tracestore.stats.engine.blocks import Geometry, Tile
from tracestore.stats.engine.transposing import Transpose, transpose
from tracestore.store.format.schema import SAMPLE_DIMS
from tracestore.store.read.lazy import as_stored, lazy_view

_MOST_TASKS = 2000

type Written = list[tuple[Shard, int]]  # with a digest of each one's values


def copy_shards(shards: Sequence[Shard], budget: int, advance: Callable[[int], None]) -> Written:
    written: Written = []
    left: list[Shard] = []
    for _, group in itertools.groupby(shards, lambda shard: (id(shard.target), shard.position[:2])):
        if transposed := _transposed(row := list(group), budget, advance):
            written += transposed
        else:
            left += row
    size = -(-len(left) // _MOST_TASKS) or 1
    calls = [partial(_copy, batch) for batch in itertools.batched(left, size)]
    digests = itertools.chain.from_iterable(run(calls, lambda _: advance(size)))
    return written + list(zip(left, digests, strict=True))


def run(calls: Sequence[Callable[[], Any]], advance: Callable[[int], None]) -> Any:
    name = f"archive-{uuid.uuid4().hex}"
    graph = {(name, i): Task((name, i), call) for i, call in enumerate(calls)}
    with Callback(posttask=lambda *_: advance(1)):
        return scheduler(cores())(graph, list(graph))


def _copy(shards: Sequence[Shard]) -> list[int]:
    return [shard.write(shard.source.read(shard.origin())) for shard in shards]


def _transposed(row: Sequence[Shard], budget: int, advance: Callable[[int], None]) -> Written:
    """Write shards that have the same draws, or none of them if they are better read directly."""
    first, spec = row[0], row[0].target.spec
    if len(row) < 2 or spec.dims[:2] != SAMPLE_DIMS or np.dtype(spec.dtype).kind not in "biufc":
        return []
    view = lazy_view(first.source, (*first.origin()[:2], *map(range, first.shape[2:])))
    variable = as_stored(xr.Variable(spec.dims, view, first.source.spec.attrs))
    if not Geometry(variable, SAMPLE_DIMS).is_worth_transposing(math.prod(spec.shards[2:])):
        return []
    shards, digests = {shard.position[2:]: shard for shard in row}, {}

    def write(_: Hashable, tile: Tile, array: da.Array) -> None:
        writes = {}
        for region in slices_from_chunks(array.chunks):
            axes = zip(tile.values(), region[2:], spec.shards[2:], strict=True)
            place = tuple((at.start + span.start) // step for at, span, step in axes)
            writes[place] = dask.delayed(shards[place].write, pure=False)(array[region])
        digests.update(dask.compute(writes, scheduler=scheduler(cores()))[0])
        advance(len(writes))

    block = dict[Hashable, int](zip(spec.dims[2:], spec.shards[2:], strict=True))
    plan = Transpose(variable, SAMPLE_DIMS, block, budget // cores())
    transpose({spec.name: plan}, cores(), write)
    return [(shard, digests[place]) for place, shard in shards.items() if digests]
