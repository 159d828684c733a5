"""Checkpoints of PyMC's step methods, which may be running in other processes.

A step sends its state out among its stats. On resume it answers the first calls with the saved
point, since `pm.sample` always counts from zero, and takes up the saved state after the last.
"""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from pymc.step_methods.compound import BlockedStep
from pymc.step_methods.state import DataClassState
from pymc.util import RandomGeneratorState

from tracestore._utils.aliases import Json
from tracestore.samplers.pymc.recording import unsaved

STATE = "_tracestore_state"
_CLASS = "state class"


@dataclass
class Schedule:
    """Shared by the steps of one chain in one process, so that all save at the same draw."""

    first_key: tuple[int, ...]  # the spawn key of chain 0's generator
    total: int
    interval: float
    saved: list[Any]  # each chain's checkpoint, or None
    before_first: Callable[[int, BlockedStep, Json], None] | None  # a step's place, it and a point
    saved_at: float = 0.0
    is_due: bool = False
    last: dict[int, int] = field(default_factory=dict)  # by chain, the call that was last judged

    def wants_state(self, chain: int, calls: int) -> bool:
        if self.last.get(chain) != calls:
            self.last[chain], now = calls, time.monotonic()
            self.is_due = calls == self.total or now - self.saved_at >= self.interval
            self.saved_at = now if self.is_due else self.saved_at
        return self.is_due


def attach(steps: list[BlockedStep], schedule: Schedule) -> None:
    detach(steps)
    for position, step in enumerate(steps):
        step.__class__ = _checkpointed(step.__class__)
        step._tracestore = _Cursor(schedule, position)


def detach(steps: list[BlockedStep]) -> None:
    for step in steps:
        if vars(step).pop("_tracestore", None):
            step.__class__ = type(step).__base__


@dataclass
class _Cursor:
    schedule: Schedule
    position: int
    chain: int = 0
    calls: int = 0
    at_first: unsaved.Fingerprints | None = None  # before the first real step in this process


@cache
def _checkpointed(base: Any) -> type:
    def setup_chain(self: Any, rng: np.random.Generator, tune: int, draws: int) -> None:
        schedule = self._tracestore.schedule
        key = rng.bit_generator.seed_seq.spawn_key  # type: ignore[attr-defined]
        chain = key[len(schedule.first_key) - 1] - schedule.first_key[-1]
        self._tracestore = _Cursor(schedule, self._tracestore.position, chain)
        base.setup_chain(self, rng, tune, draws)

    def step(self: Any, point: dict[str, np.ndarray]) -> tuple[Any, list[Json]]:
        cursor = self._tracestore
        cursor.calls += 1
        saved = cursor.schedule.saved[cursor.chain]
        if saved is not None and cursor.calls <= saved["draws"]:
            own = saved["steps"][cursor.position]
            if cursor.calls == saved["draws"]:
                vars(self).update(own["counters"])
                self.sampling_state = _from_plain(own["state"], self.sampling_state)
            return {name: saved["point"][name] for name in point}, list(map(dict, own["stats"]))
        if cursor.calls == 1 and cursor.schedule.before_first:
            cursor.schedule.before_first(cursor.position, self, point)
        if cursor.at_first is None:
            cursor.at_first = unsaved.fingerprints(self)
        point, stats = base.step(self, point)
        if cursor.schedule.wants_state(cursor.chain, cursor.calls):
            state = _snapshot(self, stats, cursor.at_first)
            stats = stats or [{}]
            stats[0][STATE] = state
        return point, stats

    namespace = {"setup_chain": setup_chain, "step": step, "__module__": __name__}
    return type(base)(base.__name__, (base,), namespace)


def _snapshot(step: BlockedStep, stats: list[Json], at_first: unsaved.Fingerprints) -> Json:
    state = _state_of(step)
    return {
        "state": _to_plain(state),
        "unsaved": unsaved.left_out(step, state, at_first),
        # Counters that PyMC's own state leaves out, such as that of divergences.
        "counters": _numbers(vars(step)),
        "stats": list(map(_numbers, stats)),  # what a progress bar shows meanwhile
    }


def _state_of(step: BlockedStep) -> Any:
    """Without HMC's list of every acceptance rate, which grows with the run and steers nothing."""
    adaptation = getattr(step, "step_adapt", None)
    if adaptation is None or not hasattr(adaptation, "_tuned_stats"):
        return step.sampling_state
    rates, adaptation._tuned_stats = adaptation._tuned_stats, []
    try:
        return step.sampling_state
    finally:
        adaptation._tuned_stats = rates


def _numbers(values: Json) -> Json:
    return {name: value for name, value in values.items() if unsaved.is_number(value)}


def _to_plain(state: Any) -> Json:
    plain = {_CLASS: type(state).__name__}
    for entry in dataclasses.fields(state):
        value = getattr(state, entry.name)
        if isinstance(value, DataClassState):
            value = _to_plain(value)
        if not entry.metadata.get("frozen") and unsaved.can_store(value):
            plain[entry.name] = value
    return plain


def _from_plain(plain: Any, fresh: Any) -> Any:
    """`fresh` supplies the frozen fields, which are settings rather than state."""
    if isinstance(fresh, RandomGeneratorState):
        return RandomGeneratorState(*plain)
    if not isinstance(plain, dict) or _CLASS not in plain:
        return plain
    fields = {
        name: _from_plain(value, getattr(fresh, name, None))
        for name, value in plain.items()
        if name != _CLASS
    }
    if fresh is not None:
        return dataclasses.replace(fresh, **fields)
    return {cls.__name__: cls for cls in DataClassState.__subclasses__()}[plain[_CLASS]](**fields)
