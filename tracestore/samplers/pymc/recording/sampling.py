"""What `pm.sample` talks to. Draws are recorded in the parent, so workers touch no storage."""

import copy
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import xarray as xr
from pymc import Model
from pymc.step_methods.arraystep import PopulationArrayStepShared
from pymc.step_methods.compound import BlockedStep, flatten_steps
from pymc.step_methods.hmc.base_hmc import BaseHMC

from tracestore._utils import signals
from tracestore._utils.aliases import Json, Named
from tracestore.adapter import Writer, ZarrTrace
from tracestore.adapter.earlier import METRIC
from tracestore.errors import InvalidInputError
from tracestore.samplers.pymc import starting
from tracestore.samplers.pymc.fit import DENSITIES, Fit
from tracestore.samplers.pymc.probes import Visits, density_probe, values_probe
from tracestore.samplers.pymc.recording import frames, resuming, steps
from tracestore.samplers.pymc.recording.rows import Rows

# By thread. `pm.sample` may raise before its first draw, and then tells a trace nothing.
_unfinished: dict[int, "Sampling"] = {}


def abandon() -> None:
    """Release the chains and the step methods of a call that raised before its first draw."""
    if earlier := _unfinished.pop(threading.get_ident(), None):
        earlier.finish(has_failed=True)


class Sampling:
    """One call of `pm.sample`."""

    def __init__(
        self,
        trace: ZarrTrace,
        *,
        chains: int,
        draws: int,
        tune: int,
        step: BlockedStep,
        model: Model,
        vars: Any,
        test_point: Mapping[str, np.ndarray],
    ) -> None:
        call = frames.arguments()
        options = call["idata_kwargs"] or {}
        abandon()
        self._trace, self._steps = trace, flatten_steps(step)
        self._save_warmup = options.get("save_warmup", trace.settings.save_warmup)
        self.tuning_steps, self.total = tune, tune + draws
        self.posterior = _Fields(draw=np.broadcast_to(0, draws))
        self._fit = fit = Fit(trace, model, options)
        transformed = options.get("include_transformed", False)
        self.rows = Rows(model, vars, test_point, step.stats_dtypes, transformed, trace, fit.shifts)
        fit.densities.require(self.rows.names, self.rows.kept_as)
        is_population = any(isinstance(each, PopulationArrayStepShared) for each in self._steps)
        identity = resuming.identity_of(trace, model, self._steps, call, self.rows.names)
        start = model.initial_point(random_seed=0)  # PyMC's own is jittered anew in each job
        adaptive = starting.Adaptive(model, self._steps)
        earlier = fit.start(chains, adaptive.dense)
        self.metric = adaptive.entries(start)
        density = density_probe(model, start, self._steps[-1])
        self._run = run = fit.begin(
            "pymc",
            chains=chains,
            draws=draws,
            warmup=tune,
            concurrent=1 if is_population else min(call["cores"], chains),
            identity=identity,
            probes=[density, values_probe(self.rows.values, start)],
            attrs={"tuning_steps": tune, "random_seed": identity["random_seed"]},
            start=earlier,
        )
        if earlier:
            starting.move(call["initial_points"], earlier, model)
        # Evaluating a random model between steps would use up its random numbers.
        is_reported = isinstance(self._steps[-1], BaseHMC) or run.is_random
        self.start, self.terms = start, None if is_reported else density.evaluate
        resuming.check_exact(trace, self._steps, call)
        frames.fork_if_unguarded(call)
        self._signals = signals.received
        self.closer = ThreadPoolExecutor(1, "tracestore-closing")
        self.started = time.perf_counter()
        with ExitStack() as opened:
            slots = [range(chains)] if is_population else range(chains)
            writers = [opened.enter_context(run.writer(slot)) for slot in slots]
            fit.store_data(run)  # only now, as a busy chain refuses the call
            self._opened = opened.pop_all()
        # A population moves as one, so one writer commits all its chains together.
        self._teams = [_Team(self, writer, chains if is_population else None) for writer in writers]
        self.straces = [_Chain(self._teams[0 if is_population else i], i) for i in range(chains)]
        # PyMC passes on an interrupt of a population, so that one is replayed to its end.
        self.is_complete = not is_population and all(t.stored >= self.total for t in self._teams)
        schedule = steps.Schedule(
            call["rngs"][0].bit_generator.seed_seq.spawn_key,
            self.total,
            # Members in different processes could not agree on a moment.
            0 if is_population else trace.settings.commit_every / 4,
            [state for team in self._teams for state in team.saved],
            partial(adaptive.warm, earlier) if earlier else None,
        )
        steps.attach(self._steps, schedule)
        if options:  # or PyMC would compute the log-likelihood again, in memory
            others = {key: value for key, value in options.items() if key not in DENSITIES}
            frames.set_argument("idata_kwargs", others)
        kept = self.rows.kept_as
        if all(kept.get(each.name, "draws") in (None, "moments") for each in model.free_RVs):
            frames.set_argument("compute_convergence_checks", False)  # which would find nothing
        _unfinished[threading.get_ident()] = self

    @property
    def was_interrupted(self) -> bool:
        """By a signal. A callback that raises KeyboardInterrupt ends sampling on purpose."""
        return signals.received != self._signals

    def finish(self, has_failed: bool = False) -> None:
        _unfinished.pop(threading.get_ident(), None)
        steps.detach(self._steps)
        self._steps = []  # or a collection frees them on any thread, which BART's sampler refuses
        with self._opened, self.closer:
            for team in self._teams:
                team.close(has_failed)

    @property
    def _sampling_state(self) -> "_Fields":
        lengths = np.array([len(chain) for chain in self.straces])
        return _Fields(draw_idx=lengths, global_warnings=[])

    def to_inferencedata(self, save_warmup: bool = False) -> xr.DataTree:
        save_warmup = save_warmup if self._save_warmup is None else self._save_warmup
        tree = self._fit.finish(self._run, shows_warmup=save_warmup)
        if "posterior" not in tree.children:
            raise InvalidInputError(f"{self._trace.path}: sampling ended before its first draw.")
        return tree


class _Fields(SimpleNamespace):
    """Stands for a Zarr group, whose members PyMC takes by name and as attributes."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


class _Team:
    """The chains of one writer: a single one, or a whole population."""

    def __init__(self, sampling: Sampling, writer: Writer, members: int | None) -> None:
        self.sampling, self.writer, self.members = sampling, writer, members
        state = writer.state or {"chains": [None] * (members or 1), "seconds": 0.0}
        self.saved, self._earlier_seconds = state["chains"], state["seconds"]
        self.stored = self._at_start = writer.n_draws + writer.n_warmup
        self._visits = Visits(state.get("visits", [])[1:], sampling.start, sampling.terms)
        self._closing: Future[None] | None = None
        self._pending: list[tuple[Any, Any, Any]] = []

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self.sampling.started

    def add(self, point: Mapping[str, np.ndarray], stats: Sequence[Any], warmup: bool) -> None:
        rows = self.sampling.rows
        state: Json | None = None
        if found := [each.pop(steps.STATE) for each in stats if steps.STATE in each]:
            copied = {name: np.array(value) for name, value in point.items()}
            state = {"draws": self.stored + 1, "point": copied, "steps": found}
        last = stats[-1] if stats else {}
        self._visits.note(self.stored, point, last)
        values, stat_values, states = rows.values(point), rows.stats(stats), [state]
        if self.members:
            values = copy.deepcopy(values)
            self._pending.append((values, stat_values, state))
            if len(self._pending) < self.members:
                return
            everyone, their_stats, states = map(list, zip(*self._pending, strict=True))
            values, stat_values, self._pending = _stacked(everyone), _stacked(their_stats), []
        checkpoint = state and {
            "chains": states,
            "seconds": self._seconds,
            "visits": self._visits.with_newest(state["point"], last),
            METRIC: self.sampling.metric,
        }
        self.writer.append(values, stat_values, warmup, state=checkpoint)
        self.stored += 1
        if self.stored == self.sampling.total:
            # Its buffers make room for the next chain, and the other workers need not wait.
            self._closing = self.sampling.closer.submit(self._close, False)

    def close(self, has_failed: bool = False) -> None:
        closing, self._closing = self._closing, None
        closing.result() if closing else self._close(has_failed or self.sampling.was_interrupted)

    def _close(self, has_failed: bool) -> None:
        if self.stored > self._at_start:
            self.writer.annotate({"sampling_time": self._seconds})
        self.writer.close(failed=has_failed and self.stored < self.sampling.total)


def _stacked(rows: Sequence[Named]) -> Json:
    return {n: x if x is None else np.stack([row[n] for row in rows]) for n, x in rows[0].items()}


class _Chain:
    """What PyMC records into, and what a `callback` is given as its `trace`."""

    def __init__(self, team: _Team, chain: int) -> None:
        self._team, self.chain = team, chain
        self.varnames = team.sampling.rows.names
        self._to_skip = team.stored

    def __len__(self) -> int:
        return self._team.stored

    def record(self, point: Any, stats: Sequence[Any], *, in_warmup: bool) -> None:
        if self._team.sampling.is_complete:
            raise KeyboardInterrupt  # the one way to make `pm.sample` return early
        if self._to_skip:
            self._to_skip -= 1
        else:
            self._team.add(point, stats, in_warmup)

    def close(self) -> None:
        # After an error, or an interrupt of a population, `pm.sample` never calls again.
        has_failed = isinstance(sys.exception(), Exception | SystemExit)
        if self._team.members or has_failed or isinstance(sys.exception(), GeneratorExit):
            self._team.sampling.finish(has_failed)
        else:
            self._team.close()
