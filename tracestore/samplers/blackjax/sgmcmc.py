"""Stochastic-gradient MCMC: minibatches, schedules, and the arguments that each sampler takes."""

import inspect
import numbers
from collections.abc import Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any, Never

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from tracestore._utils.aliases import Named, PyTree
from tracestore.adapter import ZarrTrace, check_counts
from tracestore.errors import InvalidInputError, _warn
from tracestore.predictive.aliases import Function
from tracestore.samplers.blackjax.states import kernel_of
from tracestore.samplers.jax.blocks import Carry, Key
from tracestore.samplers.jax.devices import rows_of
from tracestore.samplers.jax.driver import Cycle, Job
from tracestore.samplers.jax.feed import Feed

type Schedule = float | Function  # a number, or a function of the step's index

_STEP_SIZE_STOCH = 1e-3  # the default of BlackJAX's contour kernel, which its step leaves out


def sample_sgmcmc(
    algorithm: Any,
    position: PyTree,
    key: Key,
    *,
    data: PyTree | Function,
    step_size: Schedule,
    draws: int,
    trace: ZarrTrace,
    batch_size: int | None = None,
    temperature: Schedule | None = None,
    cycle: tuple[int, int] | None = None,
    parameters: Named | None = None,
    warmup: int = 0,
    save_warmup: bool = False,
    thinning: int = 1,
    chains: int | None = None,
    chain: int | None = None,
    chain_batch: int | None = None,
    progress_bar: bool = True,
    **unknown: Never,
) -> xr.DataTree:
    """Stochastic-gradient MCMC. Steps count from 0, with those of the warm-up.

    Args:
        algorithm: `blackjax.sgld(gradient_estimator)`, `sghmc`, `sgnht`, `csgld` or one like them.
            The draws of `csgld` are weighted.
        position, key, draws, trace: As in `sample`.
        data: A tree of arrays with one row an observation, from which each chain draws `batch_size`
            rows with replacement. Or a function that gives a step's minibatch, for all chains. It
            is called on the host with an `int`, which alone must decide the result.
        step_size: A number, or a JAX function of the step. For `csgld` it is `step_size_diff`.
        batch_size: Rows in a minibatch, unless `data` is a function.
        temperature: A number, or a JAX function of the step. The default is 1, or the one that
            `functools.partial` gave the step.
        cycle: `(explore, sample)`: so many steps at temperature 0 of which none is kept, then so
            many that are, over and over. A `step_size` that is a number falls from there to 0
            along a cosine in each cycle. `warmup` must be whole cycles.
        parameters: The step's other arguments by name, as numbers or JAX functions of the step.
            `csgld` has `step_size_stoch`, which is 0.001 by default.
        warmup, save_warmup, thinning, chains, chain, chain_batch, progress_bar: As in `sample`.
        unknown: Refused, with a pointer to `parameters`.

    Returns:
        The lazy tree of `ts.open`. Its stats have `step_size`, and whatever else has a schedule.

    Raises:
        InvalidInputError, RunExistsError, ChainBusyError, WriteError: As for `sample`.

    Example:
        >>> import blackjax
        >>> import jax.numpy as jnp
        >>> import tracestore as ts
        >>> from tracestore.samplers.blackjax import sample_sgmcmc
        >>> sgld = blackjax.sgld(lambda x, batch: 100 * (batch.mean() - x))
        >>> idata = sample_sgmcmc(
        ...     sgld, jnp.zeros(1), 0, data=jnp.ones(100), batch_size=10, step_size=1e-3,
        ...     draws=100, trace=ts.ZarrTrace("run"),
        ... )
        >>> idata.posterior["x"].shape
        (1, 100, 1)
    """
    check_counts(trace, batch_size=(batch_size, 1))
    if not hasattr(algorithm, "step"):
        raise InvalidInputError("algorithm must be built first, as in blackjax.sgld(gradient).")
    if unknown:
        raise InvalidInputError(
            f"There is no option {min(unknown)!r}. Arguments of the step go in parameters=."
        )
    if callable(data) == (batch_size is not None):
        raise InvalidInputError(
            "Give data as arrays with a batch_size, or as a function of the step without one."
        )
    rows = 0 if callable(data) else _rows(data)
    cycle = None if cycle is None else _checked_cycle(cycle, trace)
    if temperature is None:
        temperature = getattr(algorithm.step, "keywords", {}).get("temperature", 1.0)
    schedules = _schedules(step_size, temperature, cycle, parameters or {})
    zeta = _zeta(algorithm.step)

    def start(key: Key, position: PyTree) -> Carry:
        key, init_key = jax.random.split(key)
        state = algorithm.init(position, init_key)
        if _is_contour(state) and zeta is None:
            _warn(
                "The contour sampler's draws need weights, and none are stored, as its zeta cannot "
                "be found. Give blackjax.csgld(...) itself, or wrap its step with functools.wraps."
            )
        return key, state

    def step(carry: Carry, index: jax.Array, data: PyTree) -> tuple[Carry, PyTree]:
        batch_key, step_key = jax.random.split(jax.random.fold_in(carry[0], index))
        if batch_size:
            chosen = jax.random.randint(batch_key, (batch_size,), 0, rows)
            data = jax.tree.map(lambda leaf: rows_of(leaf, chosen), data)
        values = {name: _at(index, name, each) for name, each in schedules.items()}
        args, kwargs = _arguments(algorithm.step, values, _is_contour(carry[1]))
        state = algorithm.step(step_key, carry[1], data, *args, **kwargs)
        stats = {n: x for n, x in values.items() if n == "step_size" or callable(schedules[n])}
        if _is_contour(state) and zeta is not None:
            stats["log_weight"] = zeta * jnp.log(state.energy_pdf[state.energy_idx])
        return (carry[0], state), (None, stats)

    job = Job(
        trace=trace,
        draws=draws,
        warmup=warmup,
        save_warmup=save_warmup,
        thinning=thinning,
        chains=chains,
        chain=chain,
        chain_batch=chain_batch,
        progress_bar=progress_bar,
    )
    kernel, operands = kernel_of(step, position), Feed(data) if callable(data) else data
    return job.run("blackjax", kernel, start, position, key, operands, cycle=cycle)


def _rows(data: PyTree) -> int:
    lengths = {np.shape(x)[:1] if hasattr(x, "shape") else () for x in jax.tree.leaves(data)}
    if not lengths or () in lengths:
        raise InvalidInputError(
            "data must be arrays with one row an observation, or a function from a step to its "
            f"minibatch. This {type(data).__name__} is neither."
        )
    if len(lengths) != 1 or (0,) in lengths:
        raise InvalidInputError(
            f"Every array of data needs the same rows, but they have {lengths}."
        )
    return lengths.pop()[0]


def _checked_cycle(cycle: Any, trace: ZarrTrace) -> Cycle:
    if np.shape(cycle) != (2,) or None in cycle:
        raise InvalidInputError(f"cycle={cycle!r} must be two numbers of steps: (explore, sample).")
    check_counts(trace, **{"cycle[0]": (cycle[0], 0), "cycle[1]": (cycle[1], 1)})
    return Cycle(*map(int, cycle))


def _schedules(step_size: Any, temperature: Schedule, cycle: Cycle | None, others: Named) -> Named:
    if twice := others.keys() & {"step_size", "step_size_diff", "temperature"}:
        raise InvalidInputError(f"Give {min(twice)} as step_size= or temperature=, not parameters.")
    schedules = {"step_size": step_size, "temperature": temperature}
    for name, value in schedules.items():
        is_number = isinstance(value, numbers.Real | np.ndarray | jax.Array)
        is_own = isinstance(value, Mapping | tuple)  # such as a size for each layer
        if not (callable(value) or is_own or (is_number and np.all(np.greater_equal(value, 0)))):
            raise InvalidInputError(
                f"{name}={value!r} must be a number, 0 or more, or a function of the step."
            )
    if cycle:
        period = sum(cycle)

        def cosine(index: jax.Array) -> jax.Array:
            # As (1 + cos) / 2, it would round to 0 before a long cycle ends.
            return jnp.cos(index % period / period * jnp.pi / 2) ** 2 * step_size

        def cooled(index: jax.Array) -> jax.Array:
            is_exploring = index % period < cycle.explore
            return jnp.where(is_exploring, 0.0, _at(index, "temperature", temperature))

        schedules = {"step_size": step_size if callable(step_size) else cosine}
        schedules["temperature"] = cooled
    return {**schedules, **others}


def _at(index: jax.Array, name: str, schedule: Schedule) -> PyTree:
    try:
        return schedule(index) if callable(schedule) else schedule
    except jax.errors.JAXTypeError as error:
        raise InvalidInputError(
            f"The function given as {name} is compiled, so its step is a JAX array. Use jnp.where "
            "for `if`, jnp for math and NumPy, and jnp.asarray(table)[step] for a table."
        ) from error


def _is_contour(state: PyTree) -> bool:
    return {"energy_pdf", "energy_idx"} <= {*getattr(type(state), "_fields", ())}


def _zeta(step: Function) -> Any:
    """The exponent of the contour sampler's weights, which BlackJAX keeps only in a closure."""
    with suppress(TypeError, ValueError):
        inner = inspect.unwrap(step)
        return inspect.getclosurevars(getattr(inner, "func", inner)).nonlocals.get("zeta")
    return None


def _arguments(step: Function, values: Named, is_contour: bool) -> tuple[list[Any], Named]:
    """What follows the minibatch: by name, or in BlackJAX's order if the step has other names."""
    signature, named = inspect.signature(step), dict(values)
    taken = signature.parameters
    usual = ["step_size", "temperature"]
    if is_contour or "step_size_diff" in taken:
        usual = ["step_size_diff", "step_size_stoch", "temperature"]
        named["step_size_diff"] = named.pop("step_size")
        if getattr(taken.get("step_size_stoch"), "default", Parameter.empty) is Parameter.empty:
            named.setdefault("step_size_stoch", _STEP_SIZE_STOCH)
    kinds = {each.kind for each in taken.values()}
    places = [n for n, each in taken.items() if each.kind <= Parameter.POSITIONAL_OR_KEYWORD][3:]
    args = []
    for at, name in enumerate(usual):
        if name in taken or name not in named:
            continue
        if at < len(places) and places[at] not in named:
            if at and not name.startswith(places[at].lower()):
                _warn(f"The step takes no {name} by name, so its {places[at]!r} gets that value.")
            named[places[at]] = named.pop(name)
        elif Parameter.VAR_POSITIONAL in kinds:
            args.append(named.pop(name))
        elif name == "temperature" and isinstance(named[name], float) and named[name] == 1:
            del named[name]
    if args or Parameter.POSITIONAL_ONLY in kinds:
        args = [named.pop(name) for name in places if name in named] + args
    try:
        signature.bind(None, None, None, *args, **named)
    except TypeError as error:
        raise InvalidInputError(
            f"The algorithm's step takes ({', '.join(taken)}), and is given a key, a state, a "
            f"minibatch and {', '.join(values)}: {error}. Other arguments go in parameters=, and "
            "samplers without minibatches to blackjax.sample."
        ) from error
    return args, named
