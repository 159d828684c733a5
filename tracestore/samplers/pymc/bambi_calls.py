"""Bambi's own calls on a run, made a block of draws at a time."""

import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed

from tracestore._utils.aliases import Json
from tracestore.adapter import ZarrTrace, unkept
from tracestore.errors import InvalidInputError
from tracestore.samplers.pymc.model import data_datasets
from tracestore.samplers.pymc.options import Source
from tracestore.samplers.pymc.results import SAMPLE_DIMS, store

type Method = Callable[..., Any]

# Not taken from a budget, as each block has a seed of its own. Bambi needs several times this.
_BLOCK_BYTES = 16 * 2**20

_lock = threading.RLock()  # PyTensor builds no two graphs at once


def call(method: Method, args: tuple[Any, ...], options: Json) -> object:
    """In place of `fit`, `predict` or `compute_log_likelihood` of a Bambi model."""
    if method.__name__ == "predict":
        return _in_blocks(method, args, options, "posterior_predictive")
    if method.__name__ == "compute_log_likelihood":
        return _in_blocks(method, args, options, "log_likelihood")
    if options.get("inference_method") == "laplace" and isinstance(options.get("trace"), ZarrTrace):
        raise InvalidInputError(
            "Bambi's Laplace approximation cannot write to a trace. Fit without it, and store the "
            "result with ts.convert(idata, path)."
        )
    return method(*args, **options)


def _in_blocks(method: Method, args: tuple[Any, ...], given: Json, name: str) -> xr.DataTree | None:
    bound = inspect.signature(method).bind(*args, **given)
    bound.apply_defaults()
    options = dict(bound.arguments)
    model, tree, is_in_place = options.pop("self"), options.pop("idata"), options.pop("inplace")
    source = Source.of(tree) if isinstance(tree, xr.DataTree) else None
    if source is None:
        return method(*args, **given)
    posterior = source.groups["posterior"]
    if "__obs__" in posterior.dims:  # an earlier call's, which Bambi replaces too
        posterior = posterior.drop_dims("__obs__")
    try:
        groups = _Blocks(method, model, posterior, options).results(name)
    except KeyError as error:  # Bambi's way of missing a variable
        for omitted in unkept(posterior).values():
            if repr(omitted.name) in str(error):
                omitted.refuse()
        raise
    is_of_the_fit = options["data"] is None and options.get("include_group_specific", True)
    if name in groups and is_in_place and is_of_the_fit:
        if not model.built:
            model.build()
        built, results = model.backend.model, {name: groups[name]}
        data = data_datasets(built)
        stored = store(source.run, results, data, replaces=True, draws=posterior, model=built)
        groups[name] = stored[name]
    tree = tree if is_in_place else tree.copy()
    groups["posterior"] = posterior.assign(groups["posterior"])
    for group, dataset in groups.items():
        tree[group] = xr.DataTree(dataset)
    return None if is_in_place else tree


class _Blocks:
    def __init__(self, method: Method, model: Any, posterior: xr.Dataset, options: Json) -> None:
        self._method, self._model, self._posterior = method, model, posterior
        self._options = options
        if options["data"] is not None:  # as it is now, though results are computed later
            self._options["data"] = options["data"].copy()

    def results(self, name: str) -> dict[str, xr.Dataset]:
        """What Bambi adds to the posterior, and the group `name` if it makes one."""
        chains, draws = (self._posterior.sizes[dim] for dim in SAMPLE_DIMS)
        first = self._call(self._posterior.isel(chain=[0], draw=[0]), name, seed=0)
        draw_bytes = sum(x.nbytes for group in first.values() for x in group.data_vars.values())
        rows = max(1, _BLOCK_BYTES // draw_bytes)
        seed = self._options.get("random_seed")
        if chains * draws <= rows:  # in one call, and so with Bambi's own random numbers
            return self._call(self._posterior, name, seed)
        seeds = np.random.default_rng(seed).integers(2**30, size=(chains, math.ceil(draws / rows)))
        return {group: self._lazy(group, like, rows, seeds) for group, like in first.items()}

    def _lazy(self, group: str, like: xr.Dataset, rows: int, seeds: np.ndarray) -> xr.Dataset:
        """`seeds` has the axes (chain, block)."""
        posterior = self._posterior
        blocks: dict[Any, list[list[da.Array]]] = {key: [[] for _ in seeds] for key in like}
        for chain, number in np.ndindex(seeds.shape):
            start, seed = number * rows, int(seeds[chain, number])
            block = delayed(self._block, pure=False)(group, chain, slice(start, start + rows), seed)
            count = min(rows, posterior.sizes["draw"] - start)
            for key, example in like.data_vars.items():
                shape = (1, count, *example.shape[2:])
                blocks[key][chain].append(da.from_delayed(block[key], shape, example.dtype))
        variables = {
            key: (like[key].dims, da.concatenate([da.concatenate(row, axis=1) for row in grid]))
            for key, grid in blocks.items()
        }
        coords = like.drop_dims(SAMPLE_DIMS).coords.assign({d: posterior[d] for d in SAMPLE_DIMS})
        return xr.Dataset(variables, coords, like.attrs)

    def _block(self, group: str, chain: int, draws: slice, seed: int) -> dict[Any, np.ndarray]:
        made = self._call(self._posterior.isel(chain=[chain], draw=draws), group, seed)[group]
        return {key: variable.values for key, variable in made.data_vars.items()}

    def _call(self, draws: xr.Dataset, name: str, seed: object) -> dict[str, xr.Dataset]:
        options = dict(self._options)
        if "random_seed" in options:
            options["random_seed"] = seed
        if name == "posterior" and "kind" in options:  # which needs no response to be drawn
            options["kind"] = "response_params"
        tree = xr.DataTree.from_dict({"posterior": draws.compute(scheduler="sync")})
        with _lock:
            self._method(self._model, tree, **options)
        made = {group: node.to_dataset() for group, node in tree.children.items()}
        added = [key for key in made["posterior"].data_vars if key not in draws]
        made["posterior"] = made["posterior"][added]
        return {group: each.transpose(*SAMPLE_DIMS, ...) for group, each in made.items()}
