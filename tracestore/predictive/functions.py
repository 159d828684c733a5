"""`ts.predict`: a function of one draw, mapped lazily over a posterior."""

import math
from collections.abc import Mapping, Sequence

import xarray as xr

from tracestore._utils.aliases import PyTree
from tracestore._utils.sizes import parse_memory
from tracestore.errors import InvalidInputError
from tracestore.predictive.aliases import Function, Seed
from tracestore.predictive.blocks import lazy_dataset
from tracestore.predictive.evaluators import Evaluator, NumpyEvaluator, seed_number
from tracestore.predictive.inputs import Posterior
from tracestore.predictive.observations import batches_of
from tracestore.predictive.templates import Template, template_for
from tracestore.stats.aliases import Data
from tracestore.store.write.intake.dimensions import Dims


def predict(
    idata: Data,
    fn: Function,
    *,
    random_seed: Seed = None,
    observations: PyTree = None,
    batch_size: int | None = None,
    args: Sequence[PyTree] = (),
    like: PyTree = None,
    partial: bool = False,
    training: bool = False,
    backend: str = "jax",
    parallel: bool = False,
    group: str = "posterior",
    dims: Dims | None = None,
    coords: Mapping[str, object] | None = None,
    memory: int | str = "256MB",
) -> xr.Dataset:
    """A dask-backed Dataset of `fn(key, draw)` for every draw. No result depends on `memory`.

    Args:
        idata: A path, a tree or a Dataset.
        fn: Takes a key and one draw, nested as it was written. Returns a dict of arrays.
        random_seed: With a draw's chain and draw labels, this alone decides its key.
        observations: An array or a tree of arrays with a row for each observation, or a DataLoader
            or an iterator of such batches. `fn` then takes some rows as its third argument, and
            returns as many along each first axis. A loader is read now, once, and unshuffled.
        batch_size: The rows of a call, for arrays. The default is up to 2,048.
        args: More arguments for `fn`. Unlike arrays in a closure, new ones do not recompile it.
        like: A torch module, a state dict or any pytree. The draw is then a new object of that
            kind, as in `ts.draws`, and `like` itself is left as it is.
        partial, training: As in `ts.draws`.
        backend: `"jax"`; `"numpy"`, whose key is a `numpy.random.Generator`; or `"torch"`, which
            gives tensors and a `torch.Generator`, and keeps no gradients.
        parallel: Call a NumPy or torch function from several threads at once. It must then share
            nothing that it changes, such as a model that it loads weights into.
        group: Which group of a run.
        dims: Dimension names by result, as in ArviZ.
        coords: Labels by dimension.
        memory: The budget for the blocks that are computed at once.

    Returns:
        A variable for each result, over chains and draws. Nothing runs until a value is asked for.

    Raises:
        InvalidInputError: There are no such draws, `like` does not fit them, `fn` needs a variable
            that was not kept, or its results do not have a row for each observation.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run").writer() as writer:
        ...     writer.extend({"slope": [1.0, 2.0, 3.0]})
        >>> x = np.array([0.0, 10.0])
        >>> lazy = ts.predict("run", lambda rng, draw: {"y": draw["slope"] * x}, backend="numpy")
        >>> lazy["y"].mean(("chain", "draw")).values
        array([ 0., 20.])
    """
    if backend not in ("jax", "numpy", "torch"):
        raise InvalidInputError(f'backend={backend!r} is not "jax", "numpy" or "torch".')
    if not callable(fn):
        raise InvalidInputError(f"fn must be a function of a key and a draw, not {fn!r}.")
    posterior = Posterior.of(idata, group)
    if training and parallel and backend == "torch":
        raise InvalidInputError(
            "Dropout has one stream of random numbers for all threads, so with training=True no "
            "seed would hold. Leave parallel out."
        )
    template = template_for(like, posterior, is_partial=partial, training=training)
    if template and template.device and backend == "jax":
        raise InvalidInputError('like holds torch\'s tensors. Pass backend="torch" with it.')
    return mapped(
        posterior,
        fn,
        random_seed=random_seed,
        observations=observations,
        backend=backend,
        memory=memory,
        batch_size=batch_size,
        template=template,
        is_from_user=True,
        overlap_from=0 if parallel else math.inf,
        args=tuple(args),
        dims=dims or {},
        coords=coords or {},
    )


def mapped(
    posterior: Posterior,
    function: Function,
    random_seed: Seed,
    observations: PyTree,
    backend: str,
    memory: int | str,
    *,
    dims: Dims,
    coords: Mapping[str, object],
    batch_size: int | None = None,
    template: Template | None = None,
    args: tuple[PyTree, ...] = (),
    overlap_from: float = 0,
    is_random: bool = True,
    is_from_user: bool = False,
) -> xr.Dataset:
    """`predict` for the adapters too. `Evaluator` explains the last three arguments."""
    budget, seed = parse_memory(memory), seed_number(random_seed)
    if observations is None and batch_size is not None:
        raise InvalidInputError("batch_size counts rows of observations. Pass those too.")
    batches = [] if observations is None else batches_of(observations, batch_size, budget)
    try:
        evaluator = _evaluator_for(backend)(
            function=function,
            posterior=posterior,
            template=template,
            seed=seed,
            args=args,
            example=max(batches, key=len, default=None),
            overlap_from=overlap_from,
            is_random=is_random,
            is_from_user=is_from_user,
        )
    except KeyError as error:
        posterior.require(map(str, error.args))
        raise
    dataset = lazy_dataset(evaluator, batches, budget, dims, coords)
    return dataset.assign_attrs(random_seed=str(seed))


def _evaluator_for(backend: str) -> type[Evaluator]:
    """JAX and torch take seconds to load."""
    if backend == "jax":
        from tracestore.predictive.jitted import JaxEvaluator

        return JaxEvaluator
    if backend == "torch":
        from tracestore.predictive.torched import TorchEvaluator

        return TorchEvaluator
    return NumpyEvaluator
