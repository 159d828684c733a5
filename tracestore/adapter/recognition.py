"""Whether a model is the one that a run began with, judged by what it computes."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version

import numpy as np

from tracestore._utils.aliases import Json, Named, PyTree
from tracestore._utils.tensors import is_key, to_numpy, without_keys
from tracestore.adapter.commits import Commit
from tracestore.adapter.probes import MOST_RECALLED, Evaluate, Graph, Probe
from tracestore.adapter.sketches import Sketch, Sketches, nudged, sketches_of
from tracestore.adapter.streams import global_rewinds, private_rewinds
from tracestore.errors import InvalidInputError, _warn
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.values import pack, unpack

_MOST_POINT_BYTES = 256_000
_REPEATED_POINTS = 2  # those that a new run evaluates twice
_NUDGES, _SCATTER_FACTOR = 3, 16
_MOST_NAMED = 5


@dataclass
class Comparison:
    """Each term is under the name that its probe gave it.

    Attributes:
        changed: The terms that differ, each with what to say of it.
        random: Those that differ from one evaluation to the next, and so could not be compared.
        has_points: Whether the model was compared at points that the run keeps.
        is_conclusive: Whether what was compared stands for the whole model.
        is_rewritten: Whether the model's operations differ, though it may compute the same.
        is_upgraded: Whether one of its libraries has another version than at first.
    """

    graph: Graph | None
    changed: dict[str, str] = field(default_factory=dict)
    random: dict[str, None] = field(default_factory=dict)
    has_points: bool = False
    is_conclusive: bool = False
    is_rewritten: bool = False
    is_upgraded: bool = False
    error: Exception | None = None

    def enforce(self, path: object) -> None:
        """Refuse another model, and say what could not be checked of this one."""
        remedy = "Restore it, choose another path, or pass overwrite=True to replace the run."
        if self.changed:
            raise InvalidInputError(
                f"{path} was started with another model or other data: "
                f"{_some(self.changed.values(), '; ')}. {remedy}"
            ) from self.error
        if self.is_rewritten and not (self.is_upgraded or (self.is_conclusive and not self.random)):
            raise InvalidInputError(
                f"{path} was started with another model or kernel: the code has changed, and the "
                f"run holds too little to show that it computes the same. {remedy}"
            )
        is_transparent = self.graph is not None and self.graph.is_whole
        if self.random:
            _warn(
                f"{path}: the model is random by design, so the resume could not check "
                f"{_some(self.random, ', ')}. A change to that would go unnoticed."
            )
        elif not (self.is_conclusive or self.has_points or is_transparent):
            _warn(
                f"{path} holds no log density to check the model against, so a change inside one "
                "of its functions would go unnoticed."
            )
        elif self.is_rewritten:
            cause = "a library was upgraded" if self.is_upgraded else "the model's code has changed"
            _warn(
                f"{path}: {cause}. It gives the same numbers at the points and draws that were "
                "compared, so the run goes on. An edit that matters only elsewhere would not show."
            )

    def add(self, evaluate: Evaluate, point: PyTree, expected: Sketches, is_recalled: bool) -> bool:
        """Compare at one point, and say whether any term could be. A draw need not have all."""
        try:
            found = sketches_of(evaluate(point))
        except Exception as error:
            self.changed["an error"] = f"it raises {error!r} at a point where it gave numbers"
            self.error = error
            return False
        if not is_recalled:
            self.changed |= {name: f"{name} is new" for name in found if name not in expected}
            self.changed |= {name: f"{name} is gone" for name in expected if name not in found}
        shared = [name for name in found if name in expected and name not in self.random]
        odd = [name for name in shared if not found[name].is_close(expected[name])]
        odd = [name for name in odd if name not in self.changed]
        if odd and is_recalled:  # nothing has recorded whether these are random
            self.random |= dict.fromkeys(_varying(evaluate, point, found))
            odd = [name for name in odd if name not in self.random]
        scatter = _scatter(evaluate, point, found) if odd else {}
        for name in odd:
            if not found[name].is_close(expected[name], scatter[name]):
                self.changed[name] = _described(name, expected[name], found[name])
        return bool(shared)


def record_of(probes: Sequence[Probe], graph: Graph | None, chain: int | None) -> Json:
    """What a new run keeps of its model."""
    random: list[str] = []
    with _undisturbed(probes, random):
        results = {probe.name: _results(probe, random) for probe in probes}
    versions = _versions(graph.libraries if graph else ())
    return pack({"results": results, "random": random, "versions": versions, "chain": chain})


def _results(probe: Probe, random: list[str]) -> Json:
    size = sum(without_keys(leaf).nbytes for _, leaf in _leaves(probe.points))
    stored = _mapped(_on_host, probe.points) if size <= _MOST_POINT_BYTES else None
    terms: list[Json | None] = []
    for point in stored or probe.points:  # in the form that a resume will have them in
        try:
            found = sketches_of(probe.evaluate(point))
        except Exception:  # outside the model's domain, or a fault that the sampler will report
            terms.append(None)
            continue
        if probe.may_be_random and sum(each is not None for each in terms) < _REPEATED_POINTS:
            random += [n for n in _varying(probe.evaluate, point, found) if n not in random]
        terms.append({name: list(sketch) for name, sketch in found.items()})
    return {"points": stored, "terms": terms}


def compare(
    manifest: Manifest,
    probes: Sequence[Probe],
    graph: Graph | None,
    commits: Iterable[Commit],
    chain: int | None = None,
) -> Comparison:
    """Evaluate the model where the run did: at its stored points, and where its chains are."""
    record = unpack(manifest.probes)
    found = Comparison(graph, random=dict.fromkeys(record.get("random", ())))
    attrs = unpack(manifest.attrs)
    own = {attrs.get("inference_library"): attrs.get("inference_library_version")}
    then = record.get("versions", own)
    now = _versions(graph.libraries if graph else ())
    found.is_upgraded = any(then.get(name) not in (None, each) for name, each in now.items())
    of_model = [probe for probe in probes if not probe.takes_steps]
    if found.is_upgraded and any(probe.is_conclusive for probe in of_model):
        probes = of_model
    if graph:
        operations, numbers = (manifest.identity.get(name) for name in graph.names)
        found.is_rewritten = operations != graph.operations
    with _undisturbed(probes, found.random):
        for probe in probes:
            stored = record.get("results", {}).get(probe.name)
            # Points that were too large to store may have depended on the chain.
            is_usable = stored and (stored["points"] is not None or record["chain"] == chain)
            if is_usable and not found.changed:
                _compare_points(found, probe, stored)
        if not found.changed:
            _compare_draws(found, probes, commits)
    if graph and not (found.changed or found.is_rewritten) and numbers != graph.numbers:
        found.changed["numbers"] = "a number in the model's data or constants has changed"
    return found


def _compare_points(found: Comparison, probe: Probe, stored: Json) -> None:
    points = stored["points"] or probe.points
    if points and probe.points and (reshaped := _reshaped(points[0], probe.points[0])):
        found.changed |= reshaped
        return
    for point, terms in zip(points, stored["terms"], strict=False):
        if terms is not None:
            expected = {name: Sketch(*fields) for name, fields in terms.items()}
            found.add(probe.evaluate, point, expected, is_recalled=False)
            found.has_points = True
            found.is_conclusive |= probe.is_conclusive


def _compare_draws(found: Comparison, probes: Sequence[Probe], commits: Iterable[Commit]) -> None:
    was_checked = found.is_conclusive and not found.random
    for commit in itertools.islice(commits, MOST_RECALLED):
        sources = [probe.recall for probe in probes]
        sources += [probe.survey for probe in probes if found.is_rewritten]
        for known in itertools.chain.from_iterable(source(commit) for source in sources if source):
            if found.add(known.evaluate, known.point, sketches_of(known.terms), is_recalled=True):
                found.is_conclusive |= known.is_conclusive
            if found.changed:
                return
    if was_checked:  # the points have checked what the draws could not
        found.random.clear()


def _reshaped(old: PyTree, new: PyTree) -> dict[str, str]:
    """The variables of a point that have come, gone or changed their shape."""
    was, now = ({path: np.shape(leaf) for path, leaf in _leaves(each)} for each in (old, new))
    changes = {path: f"the variable {path!r} is new" for path in now if path not in was}
    for path, shape in was.items():
        if path not in now:
            changes[path] = f"the variable {path!r} is gone"
        elif shape != now[path]:
            changes[path] = f"the shape of {path or 'a point'!r} was {shape} and is now {now[path]}"
    return changes


def _varying(evaluate: Evaluate, point: PyTree, first: Sketches) -> list[str]:
    """The terms that a second evaluation does not repeat."""
    try:
        second = sketches_of(evaluate(point))
    except Exception:
        return list(first)
    return [name for name, each in first.items() if not each.is_close(second.get(name, each))]


def _scatter(evaluate: Evaluate, point: PyTree, found: Sketches) -> dict[str, float]:
    """How far rounding can move each term, which is far for an ill-conditioned model."""
    scatter, rng = dict.fromkeys(found, 0.0), np.random.default_rng(0)
    for _ in range(_NUDGES):
        with suppress(Exception):  # the point lies on the edge of the model's domain
            nearby = _mapped(lambda leaf: nudged(leaf, rng), point)
            for name, sketch in sketches_of(evaluate(nearby)).items():
                distance = sketch.distance(found[name])
                # One that has become random or infinite must not pass as merely imprecise.
                if distance < 1e-3 * found[name].norm or found[name].precision > 1e-10:
                    scatter[name] = max(scatter[name], _SCATTER_FACTOR * distance)
    return scatter


def _described(name: str, was: Sketch, now: Sketch) -> str:
    if was.shape != now.shape:
        return f"{name} had the shape {tuple(was.shape)} and now has {tuple(now.shape)}"
    if len(now.sums) > 1 or was.non_finite or now.non_finite:
        return f"{name} has changed"
    return f"{name} has changed, at one point from {was.sums[0]:.12g} to {now.sums[0]:.12g}"


@contextmanager
def _undisturbed(probes: Sequence[Probe], random: Iterable[str]) -> Iterator[None]:
    """`random` is filled meanwhile. What a model says of odd points is not for the user."""
    rewinds = global_rewinds()
    private = private_rewinds() if any(probe.may_be_random for probe in probes) else []
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        # A private generator may be another thread's, so it is touched only for a reason.
        for rewind in rewinds + (private if any(random) else []):
            rewind()


def _versions(libraries: Sequence[str]) -> Named:
    found = {}
    for name in libraries:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _leaves(point: PyTree, path: str = "") -> Iterator[tuple[str, PyTree]]:
    if isinstance(point, dict | list | tuple):
        for key, part in point.items() if isinstance(point, dict) else enumerate(point):
            yield from _leaves(part, f"{path}.{key}" if path else str(key))
    else:
        yield path, point if hasattr(point, "nbytes") else np.asarray(point)


def _mapped(function: Callable[[PyTree], PyTree], point: PyTree) -> PyTree:
    if isinstance(point, dict):
        return {name: _mapped(function, part) for name, part in point.items()}
    if isinstance(point, list | tuple):
        return [_mapped(function, part) for part in point]
    return function(point)


def _on_host(leaf: PyTree) -> PyTree:
    return leaf if is_key(leaf) else to_numpy(leaf)


def _some(parts: Iterable[str], separator: str) -> str:
    parts = list(parts)
    more = [f"and {len(parts) - _MOST_NAMED:,} more"] if len(parts) > _MOST_NAMED else []
    return separator.join([*parts[:_MOST_NAMED], *more])
