"""Running a user's function on a block of draws: compiled with JAX, or one by one with NumPy."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from tracestore.errors import InvalidInputError
from tracestore.predictive.blocks import Output
from tracestore.predictive.compiled import compiled_once, fingerprint
from tracestore.predictive.inputs import Draws, Posterior, resolved
from tracestore.predictive.pytrees import leaf_names
from tracestore.store.draws import storable_dtype, walk

type Function = Callable[..., Any]


def seed_number(seed: Any) -> int:
    """A seed as an integer: given as one, as a key or a generator, or left to chance."""
    if isinstance(seed, jax.Array) and not jnp.issubdtype(seed.dtype, jnp.integer):
        seed = jax.random.key_data(seed)
    if isinstance(seed, int | np.integer) and seed >= 0:
        return int(seed)
    try:
        given = np.asarray(seed).tolist() if isinstance(seed, jax.Array) else seed
        return int(np.random.default_rng(given).integers(2**63))
    except (TypeError, ValueError):
        raise InvalidInputError(
            f"random_seed={seed!r} must be an integer from 0, a JAX key or a NumPy generator."
        ) from None


class JaxEvaluator:
    def __init__(
        self,
        function: Function,
        posterior: Posterior,
        seed: int,
        data: Any,
        args: Any,
        remedy: str | None,
    ) -> None:
        """`data` is a tile of observations, or None."""
        self._function, self._posterior, self._args, self._remedy = (
            function,
            posterior,
            args,
            remedy,
        )
        self._is_tiled = data is not None
        self._seed = np.random.SeedSequence(seed).generate_state(2)
        self._blank = {
            name: jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(posterior.dtypes[name]))
            for name, shape in posterior.shapes.items()
        }
        numbers = np.zeros(3, np.uint32)
        traced = self._one.trace(self._blank, self._seed, numbers, data, args)
        if not traced.out_info:
            raise InvalidInputError("The function returns no array.")
        self.outputs = {
            name: Output(info.shape, storable_dtype(name, info.dtype))
            for name, info in traced.out_info.items()
        }
        jaxpr = getattr(traced.jaxpr, "jaxpr", traced.jaxpr)
        used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
        self.needed = [
            name for name, is_used in zip(sorted(self._blank), used, strict=False) if is_used
        ]
        self._fingerprint = fingerprint(traced.jaxpr)
        self._signature = str(traced.in_tree), str(traced.out_tree), jax.default_backend()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_one"}

    @cached_property
    def _one(self) -> Any:
        function, nested, is_tiled = self._function, self._posterior.nested, self._is_tiled

        def one(draw: dict[str, Any], seed: Any, numbers: Any, data: Any, args: Any) -> Any:
            key = jax.random.wrap_key_data(seed, impl="threefry2x32")
            for number in numbers:
                key = jax.random.fold_in(key, number)
            result = function(key, nested(draw.__getitem__), *[data] * is_tiled, *args)
            return dict(zip(leaf_names(result, "x"), jax.tree.leaves(result), strict=True))

        return jax.jit(one)

    def _compile(self, *example: Any) -> Any:
        def block(inputs: Any, seed: Any, numbers: Any, count: Any, data: Any, args: Any) -> Any:
            # Not vmap, whose rounding depends on how many draws it is given.
            def body(row: Any, results: Any) -> Any:
                draw = {
                    name: inputs[name][row]
                    if name in inputs
                    else jnp.zeros(blank.shape, blank.dtype)
                    for name, blank in self._blank.items()
                }
                made = self._one(draw, seed, numbers[row], data, args)
                return {
                    n: rows.at[row].set(made[n].astype(rows.dtype)) for n, rows in results.items()
                }

            empty = {
                n: jnp.empty((len(numbers), *o.shape), o.dtype) for n, o in self.outputs.items()
            }
            return jax.lax.fori_loop(jnp.int32(0), count, body, empty)

        return jax.jit(block).lower(*example).compile()

    def __call__(self, draws: Draws, rows: int, tile: int, data: Any) -> dict[str, np.ndarray]:
        def padded(values: np.ndarray) -> np.ndarray:
            missing = [(0, rows - len(draws)), *[(0, 0)] * (values.ndim - 1)]
            return np.pad(values, missing) if rows > len(draws) else values

        inputs = {name: padded(draws[name]) for name in self.needed}
        numbers = padded(np.insert(draws.numbers, 2, tile, axis=1))
        arguments = inputs, self._seed, numbers, np.int32(len(draws)), data, self._args
        options = rows, self._signature
        program = compiled_once(
            self._fingerprint, options, lambda: self._compile(*arguments), self._remedy
        )
        return {
            name: np.asarray(values)[: len(draws)] for name, values in program(*arguments).items()
        }


class NumpyEvaluator:
    def __init__(
        self, function: Function, posterior: Posterior, seed: int, data: Any, args: Any
    ) -> None:
        """The function is tried on the first draw, as nothing else tells its shapes."""
        self._function, self._seed, self._args = function, seed, args
        self._names = posterior.nested(str)
        first = Draws(posterior, slice(1), slice(1))
        made = {name: np.asarray(value) for name, value in self._one(first, 0, 0, data).items()}
        if not made:
            raise InvalidInputError("The function returns no array.")
        self.outputs = {n: Output(x.shape, storable_dtype(n, x.dtype)) for n, x in made.items()}
        self.needed = first.used

    def _one(self, draws: Draws, row: int, tile: int, data: Any) -> dict[str, Any]:
        place = (*draws.numbers[row].tolist(), tile)
        generator = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=place))
        given = () if data is None else (data,)
        result = self._function(generator, resolved(self._names, draws, row), *given, *self._args)
        return (
            {name: value for name, _, value in walk(result)}
            if hasattr(result, "keys")
            else {"x": result}
        )

    def __call__(self, draws: Draws, rows: int, tile: int, data: Any) -> dict[str, np.ndarray]:
        results = {n: np.empty((len(draws), *o.shape), o.dtype) for n, o in self.outputs.items()}
        for row in range(len(draws)):
            made = self._one(draws, row, tile, data)
            for name in made.keys() | results.keys():
                value, first = np.asarray(made.get(name)), self.outputs.get(name)
                if (
                    not first
                    or value.shape != first.shape
                    or not np.can_cast(value.dtype, first.dtype)
                ):
                    raise InvalidInputError(
                        f"For chain and draw {draws.numbers[row]}, {name!r} is {value.dtype} "
                        f"of shape {value.shape}, but at first it was {first or 'absent'}."
                    )
                results[name][row] = value
        return results
