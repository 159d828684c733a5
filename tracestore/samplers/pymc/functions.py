"""A PyMC model compiled into a function of one draw, whose data are inputs."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor
from pymc import Model
from pymc.logprob.basic import conditional_logp
from pymc.pytensorf import compile as compile_graph
from pymc.pytensorf import find_rng_nodes
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS
from pytensor.link.numba.dispatch.basic import numba_njit

from tracestore._utils.aliases import Named

type CompileMode = Mode | str | None
type OfDraw = Callable[[np.random.Generator | None, Named], dict[str, np.ndarray]]

_compiled: weakref.WeakKeyDictionary[Any, dict[Any, "Compiled"]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class Compiled:
    """Data are inputs, so `pm.set_data` neither recompiles it nor changes an earlier result.

    Attributes:
        needed: The given variables that the outputs depend on.
        shared: The model's containers of data and of dimension lengths, in the order of inputs.
    """

    def __init__(
        self,
        model: Model,
        outputs: dict[str, Variable],
        given: Mapping[str, Variable],
        mode: CompileMode,
    ) -> None:
        self.names = list(outputs)
        reached = list(ancestors(outputs.values(), blockers=given.values()))
        seen, generators = set(reached), find_rng_nodes(list(outputs.values()))
        self.needed = [name for name, variable in given.items() if variable in seen]
        self.shared = [v for v in reached if isinstance(v, SharedVariable) and v not in generators]
        containers = [pytensor.shared(np.random.default_rng()) for v in generators if v in seen]
        originals = [*(given[name] for name in self.needed), *self.shared]
        inputs = [variable.type() for variable in originals]
        self._types = [variable.type for variable in inputs]
        replaced = [*originals, *(v for v in generators if v in seen)]
        graph = clone_replace(
            list(outputs.values()), dict(zip(replaced, inputs + containers, strict=True))
        )
        with model:
            function = compile_graph(
                inputs, graph, mode=mode, on_unused_input="ignore", accept_inplace=True
            )
        self.caller, self.is_random = Caller(function, containers), bool(containers)

    def fixing(self, values: Named, data: Sequence[Any]) -> OfDraw:
        """The function of a draw, with all else converted to the inputs' types only once."""
        given = [*map(values.get, self.needed), *data]
        fixed = [
            x if x is None else kind.filter(x, allow_downcast=True)
            for kind, x in zip(self._types, given, strict=True)
        ]
        varying = [(at, name) for at, name in enumerate(self.needed) if name not in values]

        def of_draw(generator: np.random.Generator | None, draw: Named) -> dict[str, np.ndarray]:
            inputs = fixed.copy()
            for at, name in varying:
                inputs[at] = self._types[at].filter(draw[name], allow_downcast=True)
            if generator is None and self.is_random:
                generator = np.random.default_rng(0)
            return dict(zip(self.names, self.caller(inputs, generator), strict=True))

        return of_draw

    def __call__(
        self, generator: np.random.Generator | None, draw: Named, data: Sequence[Any] | None = None
    ) -> dict[str, np.ndarray]:
        if data is None:
            data = [each.get_value(borrow=True) for each in self.shared]
        return self.fixing({}, data)(generator, draw)


class Caller:
    """Calls a function from any thread, with a new generator in each of its `containers`.

    Attributes:
        is_parallel: Whether calls run at the same time. Otherwise they wait for one another.
    """

    def __init__(self, function: Any, containers: Sequence[SharedVariable]) -> None:
        function.trust_input = True
        self._function, self._containers = function, list(containers)
        implicit = [each.variable for each in function.maker.inputs if each.implicit]
        self._order = [self._containers.index(variable) for variable in implicit]
        self._kernel = _without_gil(function)
        self.is_parallel = self._kernel is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self._function, self._containers)

    def __call__(
        self, inputs: Sequence[Any], generator: np.random.Generator | None
    ) -> Sequence[Any]:
        streams = [generator]
        if generator and len(self._containers) > 1:
            streams += generator.spawn(len(self._containers) - 1)
        if self._kernel:
            results = self._kernel(*inputs, *(streams[index] for index in self._order))
            return results[: len(self._function.outputs)]  # the advanced generators follow
        with _lock:  # the function has one set of buffers
            for container, stream in zip(self._containers, streams, strict=False):
                container.set_value(stream, borrow=True)
            return self._function(*inputs)


def _without_gil(function: Any) -> Any:
    """The function's numba kernel, which keeps no state, or None.

    PyTensor gives a kernel a cache key only if it knows how to compile every Op in it. An Op that
    is written in Python may keep state of its own, so it must not be entered twice.
    """
    source = getattr(getattr(function.vm, "jit_fn", None), "py_func", None)
    if source is None or source not in CACHED_SRC_FUNCTIONS:
        return None
    CACHED_SRC_FUNCTIONS[source] += "_nogil"  # numba's own key leaves that option out
    return numba_njit(source, final_function=True, cache=True, nogil=True)


def interpreted(
    model: Model,
    outputs: Callable[[], dict[str, Variable]],
    given: Mapping[str, Variable],
    mode: Mode,
) -> OfDraw:
    """For too few calls to repay a compiler. Nothing is built before the first."""

    @cache
    def compiled(mode: Mode | None) -> Compiled:
        return Compiled(model, outputs(), given, mode)

    def of_draw(generator: np.random.Generator | None, draw: Named) -> dict[str, np.ndarray]:
        try:
            return compiled(mode)(generator, draw)
        except NotImplementedError:  # an Op that exists only for numba or C
            return compiled(None)(generator, draw)

    return of_draw


def forward(
    model: Model, names: Sequence[str], given: Sequence[str], mode: CompileMode = None
) -> Compiled:
    """The named variables, with the `given` ones fixed and the other random ones drawn."""
    known = _compiled.setdefault(model, {})
    if (key := ("forward", mode, *names, None, *given)) not in known:
        outputs = {name: model[name] for name in names}
        known[key] = Compiled(model, outputs, {name: model[name] for name in given}, mode)
    return known[key]


def density(model: Model, names: Sequence[str], mode: CompileMode = None) -> Compiled:
    """The pointwise log-density of the named variables, given the values of all random ones."""
    known = _compiled.setdefault(model, {})
    if (key := ("density", mode, *names)) not in known:
        resizable = {rv for rv in model.observed_RVs if rv.name in names}
        values = {
            rv: rv.type.clone(shape=(None,) * rv.ndim)() if rv in resizable else rv.type()
            for rv in model.basic_RVs
        }
        terms = conditional_logp(values, warn_rvs=False)
        outputs = {name: terms[values[model[name]]] for name in names}
        given = {rv.name: value for rv, value in values.items()}
        known[key] = Compiled(model, outputs, given, mode)
    return known[key]
