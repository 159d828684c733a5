"""Running a user's function on a block of draws as one JAX program."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from tracestore._utils.aliases import PyTree
from tracestore._utils.tensors import to_numpy
from tracestore._utils.trees import map_leaves
from tracestore.errors import InvalidInputError
from tracestore.predictive.compiled import compiled_once, fingerprint, placement
from tracestore.predictive.evaluators import Evaluator, Take, calls_for
from tracestore.predictive.inputs import DrawBlock
from tracestore.predictive.nesting import filled
from tracestore.predictive.observations import Batch, rows_of
from tracestore.predictive.pytrees import leaf_names
from tracestore.stats.engine.blocks import spans

type Traced = dict[str, jax.Array]

_CALL_BYTES = 4 * 2**20
_DEVICE_BYTES = 64 * 2**20  # of one array for all draws that an accelerator takes at once
_WIDEST_VMAP = 256
_LARGE_OFFSET, _FEW_STEPS = 1e3, 5e-6  # the latter is about 50 steps of float32


def _keys(seed: np.ndarray, numbers: np.ndarray, tile: int) -> np.ndarray:
    """A key's two words for each chain and draw. In the program, `fold_in` is slow to compile."""
    mixed = seed
    for part in (numbers.view(np.uint64)[:, 0], np.uint64(tile)):
        mixed = mixed + part  # then SplitMix64's finaliser, which is one to one
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB
        mixed ^= mixed >> 31
    return mixed[:, None].view(np.uint32)


def _extremes(values: np.ndarray) -> np.ndarray:
    """The lowest and the highest along the first axis."""
    rows = np.atleast_1d(values)
    return np.stack([np.fmin.reduce(rows), np.fmax.reduce(rows)])


def _spoilt(values: PyTree, least_spread: float = 1e-13) -> np.ndarray:
    """JAX has 32 bits by default, in which large counts wrap and dates lose their spread."""
    if not (isinstance(values, np.ndarray) and values.size and values.dtype.kind in "iuf"):
        return np.empty(0)
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    if narrow == values.dtype:
        return np.empty(0)
    low, high = _extremes(values)
    if narrow.kind != "f":
        return high[(low < np.iinfo(narrow).min) | (high > np.iinfo(narrow).max)]
    with np.errstate(all="ignore"):
        spread = (high - low) / abs(high)
    return high[(abs(high) > _LARGE_OFFSET) & (spread >= least_spread) & (spread < _FEW_STEPS)]


def _check_fits_jax(what: str, values: PyTree) -> None:
    if (spoilt := _spoilt(values)).size:
        narrow = jax.dtypes.canonicalize_dtype(values.dtype)
        raise InvalidInputError(
            f"{what} has values near {spoilt[0]:.10g} that JAX's {narrow} cannot hold. "
            'Pass backend="numpy", or first call jax.config.update("jax_enable_x64", True).'
        )


def _equations(program: Any) -> Iterator[Any]:
    for equation in program.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            yield from _equations(inner) if hasattr(inner, "eqns") else ()


def _largest(atoms: list[Any]) -> int:
    return max((4 * math.prod(getattr(atom.aval, "shape", ())) for atom in atoms), default=0)


def _vmap_width(program: Any, draw_bytes: int) -> int:
    """How many draws go through `vmap` together. Only shapes decide, as it changes the rounding.

    A processor gains only where draws share a large factor of a product, such as a design matrix.
    """
    equations = list(_equations(program))
    own = max(1, draw_bytes, _largest([atom for each in equations for atom in each.outvars]))
    products = [each for each in equations if each.primitive.name == "dot_general"]
    shared = _largest([atom for each in products for atom in each.invars])
    if jax.default_backend() != "cpu":
        shared = max(shared, _DEVICE_BYTES)
    if program.effects or shared < 8 * own:
        return 1
    return min(_WIDEST_VMAP, 2 ** round(math.log2(shared / own)))


class JaxEvaluator(Evaluator):
    def __post_init__(self, example: Batch | None) -> None:
        # The setting may be this thread's alone.
        self._has_x64 = jax.dtypes.canonicalize_dtype(float) == np.dtype(np.float64)
        for leaf in jax.tree.leaves(self.args):
            self._check("args", leaf)
        self._fitting: set[str] = set()  # variables of which all draws are known to fit JAX's types
        self.is_on_device = jax.default_backend() != "cpu"
        self._batch_size = len(example) if example else 0
        self._seed = np.random.SeedSequence(self.seed).generate_state(1, np.uint64)
        dtypes = self.posterior.dtypes
        self._blank = {
            name: jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtypes[name]))
            for name, shape in self.posterior.shapes.items()
        }
        data = example.placed(self._padded) if example else None
        traced = self._one.trace(self._blank, np.zeros(2, np.uint32), data, self.args)
        self._declare(traced.out_info, example)
        jaxpr = getattr(traced.jaxpr, "jaxpr", traced.jaxpr)
        used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
        self.needed = [
            name for name, is_used in zip(sorted(self._blank), used, strict=False) if is_used
        ]
        self._fingerprint = fingerprint(traced.jaxpr)
        self._width = _vmap_width(jaxpr, self.posterior.draw_bytes(self.needed))
        if self._fingerprint.callbacks:
            self._width = 1  # or they would be called for the draws that fill a batch up
        self._signature = (
            str(traced.in_tree),
            str(jax.tree.structure(traced.out_info)),
            jax.default_backend(),
            placement(self.args),
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_one", "_fixed")}

    @cached_property
    def _fixed(self) -> Traced:
        names = self.posterior.fixed.intersection(self.needed)
        return {name: jax.device_put(self.posterior.fixed_value(name)) for name in names}

    def _check(self, what: str, values: PyTree) -> None:
        if self.is_from_user:
            _check_fits_jax(what, values)

    def _check_draws(self, name: str, values: np.ndarray, step: int) -> None:
        """A block can only raise doubt. All draws decide, as the budget sets the blocks."""
        if not self.is_from_user or name in self._fitting:
            return
        if _spoilt(values, least_spread=0).size:
            chains, draws = self.posterior.shape
            found = _extremes(values)
            for region in itertools.product(spans(chains, 1), spans(draws, step)):
                found = _extremes(np.concatenate([found, self.posterior.read(name, *region)[0]]))
            _check_fits_jax(repr(name), found)
            self._fitting.add(name)

    def _padded(self, data: PyTree) -> PyTree:
        """A short batch repeats its last observation, so that all have one shape."""

        def padded(leaf: PyTree) -> jax.Array:
            leaf = to_numpy(leaf)
            self._check("observations", leaf)
            if leaf.ndim and len(leaf) < self._batch_size:
                leaf = rows_of(leaf, np.minimum(np.arange(self._batch_size), len(leaf) - 1))
            return jax.device_put(leaf)

        return map_leaves(padded, data)

    @cached_property
    def _one(self) -> jax.stages.Wrapped:
        function, is_tiled = self.function, bool(self._batch_size)
        nested = self.template or partial(filled, self.posterior.skeleton)

        def one(draw: Traced, words: jax.Array, data: PyTree, args: PyTree) -> Traced:
            key = jax.random.wrap_key_data(words, impl="threefry2x32")
            given = nested(lambda place: draw[place.name][place.at])
            args = (data, *args) if is_tiled else args
            result = function(key, given, *args)
            return dict(zip(leaf_names(result, "x"), jax.tree.leaves(result), strict=True))

        return jax.jit(one)

    def _compile(self, is_summed: bool, *example: PyTree) -> jax.stages.Compiled:
        width = self._width

        def block(
            inputs: Traced, keys: jax.Array, count: int, fixed: Traced, data: PyTree, args: PyTree
        ) -> Traced:
            unused = {name: jnp.zeros(x.shape, x.dtype) for name, x in self._blank.items()}

            def one(moving: Traced, key: jax.Array) -> Traced:
                return self._one(unused | fixed | moving, key, data, args)

            def body(step: jax.Array, results: Traced) -> Traced:
                start = step * width
                if width == 1:
                    made = one({name: x[step] for name, x in inputs.items()}, keys[step])
                    made = {name: x[None] for name, x in made.items()}
                else:
                    cut = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=width)
                    made = jax.vmap(one)(*jax.tree.map(cut, (inputs, keys)))
                if is_summed:
                    real = jnp.minimum(count - start, width)
                    return {name: _added(results[name], made[name], real) for name in made}
                update = jax.lax.dynamic_update_slice_in_dim
                return {n: update(x, made[n].astype(x.dtype), start, 0) for n, x in results.items()}

            if is_summed:
                with jax.enable_x64(True):
                    empty = {n: jnp.zeros(o.shape, np.float64) for n, o in self.outputs.items()}
            else:
                empty = {
                    n: jnp.empty((len(keys), *o.shape), o.dtype) for n, o in self.outputs.items()
                }
            return jax.lax.fori_loop(jnp.int32(0), (count + width - 1) // width, body, empty)

        return jax.jit(block).lower(*example).compile()

    def _run(self, draws: DrawBlock, batches: list[Batch], take: Take, is_summed: bool) -> None:
        # Small calls reuse XLA's buffers. Mapping fresh ones can cost more than filling them.
        size = self.posterior.draw_bytes(self.needed) + (0 if is_summed else self.output_bytes)
        rows = max(1, min(draws.usual_length, _CALL_BYTES // max(size, 1)))
        rows += -rows % self._width
        with jax.enable_x64(self._has_x64):
            moving = {name: draws[name] for name in self.needed if name not in self._fixed}
            for name, values in moving.items():
                self._check_draws(name, values, draws.usual_length)
            for span in spans(len(draws), rows):
                count = span.stop - span.start
                padded = span if count == rows else np.arange(rows) % count + span.start
                inputs = jax.device_put(rows_of(moving, padded))
                for batch, part in calls_for(batches):
                    results = self._call(inputs, draws.numbers[padded], count, batch, is_summed)
                    real = slice(len(batch)) if batch else ...
                    for name, result in results.items():
                        made = np.asarray(result)
                        take(name, span, part, made[real] if is_summed else made[:count, real])

    def _call(
        self, inputs: Traced, numbers: np.ndarray, count: int, batch: Batch | None, is_summed: bool
    ) -> Traced:
        """For the first `count` of the draws. The others only give all calls one shape."""
        keys = _keys(self._seed, numbers, batch.number if batch else 0)
        data = batch.placed(self._padded) if batch else None
        arguments = inputs, keys, np.int32(count), self._fixed, data, self.args
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(data))
        options = len(keys), is_summed, shapes, tuple(sorted(self._fixed)), self._signature
        build = partial(self._compile, is_summed, *arguments)
        remedy = "pass the data in `args` or `observations`" if self.is_from_user else None
        return compiled_once(self._fingerprint, options, build, remedy)(*arguments)


def _added(total: jax.Array, values: jax.Array, count: jax.Array) -> jax.Array:
    """Add the first `count` values in float64, so that no budget shows in a mean."""

    def add_row(row: jax.Array, total: jax.Array) -> jax.Array:
        return total + values[row].astype(np.float64)

    with jax.enable_x64(True):
        if len(values) > 1 and jax.default_backend() == "cpu":  # where a loop beats XLA's sum
            return jax.lax.fori_loop(jnp.zeros_like(count), count, add_row, total)
        is_real = jnp.arange(len(values)).reshape(-1, *[1] * total.ndim) < count
        return total + jnp.where(is_real, values.astype(np.float64), 0).sum(0)
