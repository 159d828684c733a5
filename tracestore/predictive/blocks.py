"""A function of one draw as dask arrays, in blocks of draws and of observations."""

import math
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from tracestore._utils.scheduling import cores
from tracestore._utils.sizes import check_fits
from tracestore.predictive.aliases import Arrays, Function
from tracestore.predictive.evaluators import Evaluator
from tracestore.predictive.observations import Batch, count_of
from tracestore.predictive.passes import Pass, block_bytes, cache_bytes
from tracestore.stats.engine.blocks import spans
from tracestore.store.format.schema import SAMPLE_DIMS
from tracestore.store.read.averaging import Sum
from tracestore.store.read.loading import LazyArray
from tracestore.store.write.intake.dimensions import Dims, label_axes, own_dims

type Job = tuple[Evaluator, Pass]

_LARGEST_COLUMN = 16 * 2**20  # all draws of one block's observations, which statistics hold


def lazy_dataset(
    evaluator: Evaluator,
    batches: list[Batch],
    memory: int,
    dims: Dims,
    coords: Mapping[str, object],
) -> xr.Dataset:
    posterior = evaluator.posterior
    shapes = {name: output.shape for name, output in evaluator.outputs.items()}
    if batches:
        shapes = {name: (count_of(batches), *shape[1:]) for name, shape in shapes.items()}
        dims = {name: own_dims(dims.get(name, ())) or ["observation"] for name in shapes}
    # A dimension takes the posterior's labels, unless new data gave it another length.
    plain = label_axes(shapes, dims, {})[1].sizes
    known = {dim: index for dim, index in posterior.coords.items() if plain.get(dim) == len(index)}
    named, labels = label_axes(shapes, dims, {**known, **coords})
    arrays = _arrays(evaluator, batches, memory)
    variables = {name: ((*SAMPLE_DIMS, *named[name]), arrays[name]) for name in arrays}
    dataset = xr.Dataset(variables, labels.coords).assign_coords(
        posterior.sample_coords | posterior.point_coords
    )
    dataset.variables["draw"].encoding = posterior.draw_encoding
    return dataset


def _plan(evaluator: Evaluator, batches: list[Batch], memory: int) -> tuple[Pass, int]:
    """The pass over the draws, and the batches of observations in a block."""
    posterior, needed = evaluator.posterior, evaluator.needed
    made, samples = max(1, evaluator.output_bytes), math.prod(posterior.shape)
    check_fits(made, "The results of one draw")
    passing = partial(Pass, posterior, needed, memory, is_on_device=evaluator.is_on_device)
    if not batches:
        return passing(made), 1
    if samples * posterior.draw_bytes(needed) <= cache_bytes(memory):
        plan = passing(made, is_repeated=True)
        width = min(plan.fitting // plan.rows, _LARGEST_COLUMN // (samples * made))
    else:  # each block of observations would read the draws again
        width = min(len(batches), memory // 2 // made)
        plan = passing(made * max(1, width))
    return plan, max(1, width)


def _arrays(evaluator: Evaluator, batches: list[Batch], memory: int) -> dict[str, LazyArray]:
    plan, width = _plan(evaluator, batches, memory)
    columns = [batches[span] for span in spans(len(batches), width)]
    name, job, posterior = f"predict-{uuid.uuid4().hex}", (evaluator, plan), evaluator.posterior
    # A sum holds no results. So one call can take all draws, if the columns keep every core busy.
    read = math.prod(posterior.shape) * posterior.draw_bytes(evaluator.needed)
    is_whole = len(columns) > cores() and read <= block_bytes(memory)
    summed = [[slice(0, size)] for size in posterior.shape] if is_whole else plan.spans

    def sums(variable: str, skips_nan: bool) -> LazyArray:
        label = f"{name}-{'nansum' if skips_nan else 'sum'}"
        blocks = _blocks(label, partial(_sums, skips_nan), job, summed, columns)
        return _picked(blocks, evaluator, variable)

    values = _blocks(name, _values, job, plan.spans, columns)
    arrays = {variable: _picked(values, evaluator, variable) for variable in evaluator.outputs}
    if all(output.dtype.kind != "c" for output in evaluator.outputs.values()):
        for variable, array in arrays.items():
            array.summed_by = array.name, partial(sums, variable)
    return arrays


def _blocks(
    name: str, compute: Function, job: Job, spans: list[list[slice]], columns: list[list[Batch]]
) -> da.Array:
    """Over chains, draws and any observations. Each block is a dict of all results."""
    chunks = [tuple(span.stop - span.start for span in axis) for axis in spans]
    # Tasks read their own draws. As a shared input, dask would hold them for every other block.
    shared = DataNode((f"{name}-function", 0), job)
    data = [DataNode((f"{name}-observations", at), each) for at, each in enumerate(columns)]
    if columns:
        chunks.append(tuple(map(count_of, columns)))
    tasks: dict[Any, Any] = {node.key: node for node in (shared, *data)}
    for index in np.ndindex(*map(len, chunks)):
        key, chains, draws = (name, *index), spans[0][index[0]], spans[1][index[1]]
        batches: object = TaskRef(data[index[2]].key) if columns else []
        tasks[key] = Task(key, compute, TaskRef(shared.key), batches, chains, draws)
    return da.Array(tasks, name, tuple(chunks), meta=np.empty((0,) * len(chunks), object))


def _picked(blocks: da.Array, evaluator: Evaluator, variable: str) -> LazyArray:
    output = evaluator.outputs[variable]
    uncut = output.shape[blocks.ndim - 2 :]
    name = f"{blocks.name}-{list(evaluator.outputs).index(variable)}"
    picks: dict[Any, Task] = {}
    for index in np.ndindex(blocks.numblocks):
        key = name, *index, *(0 for _ in uncut)
        picks[key] = Task(key, dict.__getitem__, TaskRef((blocks.name, *index)), variable)
    graph = HighLevelGraph.from_collections(name, picks, [blocks])  # type: ignore[list-item]
    meta = np.empty((0,) * (2 + len(output.shape)), output.dtype)
    return LazyArray(graph, name, (*blocks.chunks, *((size,) for size in uncut)), meta=meta)


def _values(job: Job, batches: list[Batch], chains: slice, draws: slice) -> Arrays:
    evaluator, plan = job
    for batch in batches:
        batch.check()
    with plan.turns:
        block = plan.block(chains, draws)
        shape, results = block.shape, evaluator.values(block, batches)
        del block  # before the next takes its turn
    return {name: values.reshape(*shape, *values.shape[1:]) for name, values in results.items()}


def _sums(skips_nan: bool, job: Job, batches: list[Batch], *region: slice) -> dict[str, Sum]:
    evaluator, plan = job
    for batch in batches:
        batch.check()
    with plan.turns:
        sums = evaluator.sums(plan.block(*region), batches)
        if skips_nan and any(np.isnan(each.total).any() for each in sums.values()):
            return evaluator.sums_without_nan(plan.block(*region), batches)
    return sums
