"""A PyMC model as a resume evaluates it: each term of its density, and each stored variable."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from pymc import Model
from pymc.blocking import DictToArrayBijection
from pymc.step_methods.compound import BlockedStep
from pymc.step_methods.hmc.base_hmc import BaseHMC
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable

from tracestore._utils.aliases import Json, Named
from tracestore.adapter import Commit, Known, Probe
from tracestore.adapter.probes import DENSITY, Evaluate, density_of, points_around, value_of
from tracestore.samplers.pymc.functions import interpreted

type Point = Mapping[str, np.ndarray]  # unconstrained

# For a handful of calls, compiling would take far longer than it saves.
_INTERPRETED = Mode(linker="py", optimizer="minimum_compile")
_MOST_BYTES = 64_000  # of the visits in a checkpoint
_FREE, _COSTLY = 32, 5  # visits, if the sampler reports their density and if it must be computed


def density_probe(
    model: Model, start: Point, step: BlockedStep | None = None, without: Collection[Variable] = ()
) -> Probe:
    """`step` is the last of a draw, whose log density is that of the draw itself."""

    def terms() -> dict[str, Variable]:
        free = [rv for rv in model.free_RVs if rv not in without]
        variables = [*free, *model.observed_RVs, *model.potentials]
        pairs = zip(variables, model.logp(variables, sum=False), strict=True)
        return {density_of(variable.name): term for variable, term in pairs}

    evaluate = _interpreted(model, terms)

    def visited(commit: Commit, part: slice) -> Iterator[Known]:
        if step is None or not commit.has_state:
            return
        saved = commit.state()
        first = saved["chains"][0]
        stats = first["steps"][-1]["stats"][0] if first["steps"][-1]["stats"] else {}
        newest = {"point": first["point"], "density": stats.get("model_logp")}
        only = [newest] if _has_density(stats) else []
        for visit in saved.get("visits", only)[part]:  # earlier releases kept none
            if visit.get("is_computed"):
                yield Known(partial(_total, evaluate), visit["point"], {DENSITY: visit["density"]})
            elif isinstance(step, BaseHMC):
                yield Known(_density_by(step), visit["point"], {DENSITY: visit["density"]})

    left_out = {model.rvs_to_values[rv].name for rv in model.free_RVs if rv in without}
    points = points_around({name: x for name, x in start.items() if name not in left_out})
    recall, survey = (partial(visited, part=part) for part in (slice(6), slice(6, None)))
    return Probe(evaluate, points, recall, survey)


class Visits:
    """Some points that a chain has been at, with their log density. Each step has the same chance.

    `terms` give the density, for a sampler that reports none.
    """

    def __init__(self, saved: Sequence[Json], start: Point, terms: Evaluate | None) -> None:
        size = sum(value.nbytes for value in start.values())
        self._room = min(_COSTLY if terms else _FREE, _MOST_BYTES // max(1, size))
        self._kept, self._terms = list(saved), terms

    def note(self, step: int, point: Point, stats: Named) -> None:
        place = zlib.crc32(step.to_bytes(8)) % (step + 1)
        if len(self._kept) < self._room:
            place = len(self._kept)
        if place < self._room and (self._terms or _has_density(stats)):
            visit = {"point": {name: np.array(value) for name, value in point.items()}}
            self._kept[place : place + 1] = [visit | {"density": stats.get("model_logp")}]

    def with_newest(self, point: Point, stats: Named) -> list[Json]:
        """For a checkpoint. Only now is a density computed, as most points are soon replaced."""
        visits = [{"point": point, "density": stats.get("model_logp")}, *self._kept]
        if self._terms is None:
            return visits if _has_density(stats) else visits[1:]
        for visit in visits:
            if not visit.get("is_computed"):
                visit |= {"density": None, "is_computed": True}
                with suppress(Exception):  # the sampler must not stop if only we cannot evaluate it
                    visit["density"] = _total(self._terms, visit["point"])[DENSITY]
        return visits


def _has_density(stats: Named) -> bool:
    """Plain HMC reports the density of its proposal, also of one that it has rejected."""
    return "model_logp" in stats and bool(stats.get("accepted", True))


def _total(terms: Evaluate, point: Point) -> Named:
    with np.errstate(all="ignore"):
        return {DENSITY: sum(np.sum(term) for term in terms(point).values())}


def values_probe(values: Callable[[Point], Named], start: Point) -> Probe:
    """`values` is what makes a stored draw of a point."""

    def evaluate(point: Point) -> Named:
        return {value_of(name): value for name, value in values(point).items()}

    def recall(commit: Commit) -> Iterator[Known]:
        stored = {value_of(name): value[0] for name, value in commit.draw().values.items()}
        if stored and commit.has_state:
            yield Known(evaluate, commit.state()["chains"][0]["point"], stored, is_conclusive=False)

    return Probe(evaluate, points_around(start), recall, is_conclusive=False, name="values")


def variables_probe(model: Model, variables: Sequence[Variable], start: Point) -> Probe:
    """For a sampler that computes the stored variables in its own way."""
    evaluate = _interpreted(model, lambda: {value_of(each.name): each for each in variables})
    return Probe(evaluate, points_around(start), is_conclusive=False, name="values")


def _interpreted(model: Model, outputs: Callable[[], dict[str, Variable]]) -> Evaluate:
    given = {value.name: value for value in model.value_vars}
    function = interpreted(model, outputs, given, _INTERPRETED)
    # Fresh random numbers, so that a minibatch or a simulator shows as random.
    return lambda point: function(np.random.default_rng(), point)


def _density_by(step: BaseHMC) -> Callable[[Point], Named]:
    """The sampler's own function, which rounds as it did for the stored draws."""
    moved: Sequence[str] = step.var_names

    def evaluate(point: Point) -> Named:
        function = step._logp_dlogp_func
        function.set_extra_values({name: np.array(value) for name, value in point.items()})
        raveled = DictToArrayBijection.map({name: point[name] for name in moved})
        return {DENSITY: function(raveled)[0]}

    return evaluate
