"""What a resume needs of the sampler, which emcee shows to no backend: its density and moves."""

import sys
from collections.abc import Iterator, Sequence
from traceback import walk_stack
from typing import NamedTuple

import emcee
import numpy as np
from emcee import moves

from tracestore._utils.aliases import Json, Named
from tracestore.adapter import Commit, Known, Probe, digest
from tracestore.adapter.probes import DENSITY, value_of
from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers.arrays.emcee_hdf5 import blob_fields
from tracestore.samplers._shared.snapshots import Snapshot, restored, snapshot, unsaved

_WALKERS, _RECALLED_WALKERS = 4, 32
_STATELESS = moves.StretchMove, moves.DEMove, moves.DESnookerMove, moves.WalkMove, moves.KDEMove


class Caller(NamedTuple):
    sampler: emcee.EnsembleSampler
    start: np.ndarray  # the walkers that its call begins with


def caller_of(backend: object) -> Caller | None:
    """The sampler whose `sample` is calling this backend."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code is emcee.EnsembleSampler.sample.__code__:
            sampler, state = frame.f_locals["self"], frame.f_locals["state"]
            return Caller(sampler, state.coords) if sampler.backend is backend else None
    return None


def probe_of(caller: Caller, last: emcee.State | None) -> Probe:
    """The density at a few walkers. `last` is the run's newest step."""

    def evaluate(walkers: np.ndarray) -> Named:
        return _terms(*caller.sampler.compute_log_prob(np.array(walkers)))

    def recall(commit: Commit) -> Iterator[Known]:
        accepted = commit.draw().stats.get("accepted")
        if last is None or accepted is None:
            return
        # One that has never moved may have a density that the user gave with the first state.
        first = commit.draw(0).stats.get("lp", last.log_prob)
        has_moved = accepted | (first != last.log_prob.astype(first.dtype))
        if len(moved := np.flatnonzero(has_moved)[:_RECALLED_WALKERS]) > 1:
            blobs = None if last.blobs is None else last.blobs[moved]
            yield Known(evaluate, last.coords[moved], _terms(last.log_prob[moved], blobs))

    return Probe(evaluate, [caller.start[:_WALKERS]], recall)


def _terms(densities: np.ndarray, blobs: np.ndarray | None) -> Named:
    """On a scale where a walker far out in a tail hides no other."""
    fields = () if blobs is None else blob_fields(blobs)
    return {DENSITY: np.arcsinh(densities)} | {value_of(name): field for name, field in fields}


class Moves:
    """Those of a sampler's moves that may change as it runs."""

    def __init__(self, sampler: emcee.EnsembleSampler) -> None:
        self._moves = [move for move in sampler._moves if type(move) not in _STATELESS]
        self._others = sampler, sampler.backend, sampler._random
        self._first = self._taken()
        self._start = digest(self._first)

    def are(self, other: "Moves") -> bool:
        return [*map(id, self._moves)] == [*map(id, other._moves)]

    def state(self) -> Json | None:
        if not self._moves:
            return None
        now = self._taken()
        lost = [
            path
            for move, own, first in zip(self._moves, now, self._first, strict=True)
            for path in unsaved(own, first, type(move).__name__)
        ]
        return {"start": self._start, "now": now, "unsaved": lost}

    def check(self, saved: Json | None, path: object) -> Sequence[Snapshot]:
        """What to `restore` in order to go on from a `state`. Nothing is changed yet."""
        if saved is None or digest(saved["now"]) == self._start:
            return ()
        if saved["unsaved"] and self._moves:
            raise InvalidInputError(
                f"{path} cannot be resumed exactly: {', '.join(saved['unsaved'][:5])} changed "
                "during sampling, and could not be saved. Keep a move's state in attributes that "
                "are numbers, arrays, or lists and dicts of these. overwrite=True starts again."
            )
        if saved["start"] == self._start:
            return saved["now"]
        _warn(  # emcee lets a chain go on with other moves
            f"{path}: the moves differ from those that began the run, whose state is left behind."
        )
        return ()

    def restore(self, saved: Sequence[Snapshot]) -> None:
        for each, move in zip(saved, self._moves, strict=False):
            restored(each, move)

    def _taken(self) -> list[Snapshot]:
        return [snapshot(move, *self._others) for move in self._moves]
