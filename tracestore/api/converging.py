"""`ts.until_converged`: extend a run until its diagnostics meet a target."""

import math
import numbers
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass

import xarray as xr

from tracestore._utils.text import listed
from tracestore.errors import (
    InvalidInputError,
    NotResumableWarning,
    RunNotFoundError,
    UnequalChainsWarning,
    _warn,
)
from tracestore.stats.aliases import Data, Names
from tracestore.stats.diagnostics.diagnosis import Diagnosis
from tracestore.store.backends import Location
from tracestore.store.read.origins import origin_of
from tracestore.store.read.status import Chains, read_status
from tracestore.store.write.settings import Settings
from tracestore.store.write.trace import observer

_FEWEST_DRAWS = 100  # a chain, under which R-hat and ESS are too noisy to stop on
_LEAST_ESS = 400
_MARGIN = 1.15  # on the estimated length, as each round pays for the sampler's start
_LEAST_GROWTH = 1.25
# Under this ESS the estimate of the length is too rough to go there in one round.
_TELLING_ESS, _CAUTIOUS_GROWTH = 200, 4
_QUICKLY_READ = 20_000_000  # values
_REASONS = {
    "max_draws": "max_draws was reached",
    "max_seconds": "max_seconds was reached",
    "non_finite": "some draws are NaN or infinite, which more cannot mend",
    "problems": "its diagnosis has problems that more draws cannot mend",
    "interrupted": "the sampler was interrupted",
}


def until_converged(
    sample: Callable[[int], xr.DataTree],
    *,
    ess: float | None = None,
    rhat: float = 1.01,
    var_names: Names = None,
    draws: int = 1000,
    max_draws: int = 100_000,
    max_seconds: float | None = None,
    memory: int | str | None = None,
    progress: bool = True,
) -> xr.DataTree:
    """Sample more and more, until `diagnose` finds no problem or a limit is reached.

    Args:
        sample: Given a number of draws a chain, it runs a sampler to that length on a trace with
            `resume=True` or `"continue"`, and returns its tree.
        ess: The least bulk and tail ESS, over all chains together. The default is 100 a chain,
            and 400 at least.
        rhat: The highest R-hat.
        var_names: The variables to judge. The default is all.
        draws: The length to start with.
        max_draws: The longest that a chain may get.
        max_seconds: For this call. Rounds are sized to end within it, and none is broken off.
        memory: The budget for the diagnostics, as in `summary`.
        progress: Whether to print a line after each round.

    Returns:
        The last tree. Its attribute `converged` is 1 or 0, and `stop_reason` is `"converged"`,
        `"max_draws"`, `"max_seconds"`, `"non_finite"`, `"interrupted"`, or `"problems"` for others
        that more draws cannot mend, such as divergences. All but the first warn.

    Raises:
        InvalidInputError: A target or limit is out of range, or `sample` does not extend one run,
            with `resume=True`, to the length that it is given.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> def sample(draws):  # such as pm.sample(draws, random_seed=1, trace=trace)
        ...     with ts.ZarrTrace("run", chains=4, resume=True).writer(range(4)) as writer:
        ...         rng = writer.state or np.random.default_rng(0)
        ...         while writer.n_draws < draws:
        ...             writer.append({"x": rng.normal(size=4)}, state=rng)
        ...     return ts.open("run")
        >>> ts.until_converged(sample, ess=1000, draws=100).attrs["stop_reason"]
        'converged'
    """
    _check(sample, _LEAST_ESS if ess is None else ess, rhat, draws, max_draws, max_seconds)
    rounds, asked = _Rounds(sample), min(draws, max_draws)
    judge = _Judge(ess, rhat, var_names, memory)
    deadline = time.monotonic() + (max_seconds or math.inf)
    while True:
        started = time.monotonic()
        tree = rounds.run(asked)
        if not rounds.was_interrupted and (planned := rounds.unfinished(max_draws)):
            tree = rounds.run(planned)  # what a killed job had set out to do
        if rounds.was_interrupted:
            return _ended(tree, "interrupted", None)
        length = rounds.length  # the tree has fewer draws if `sample` cuts a burn-in
        far_off = judge.if_still_far_off(tree) if length < max_draws else None
        found = judge.whole(tree) if far_off is None else far_off
        if progress:
            highest, lowest = _extremes(found)
            mixing = f", R-hat {highest:.3f} for {rhat:g}" if found.chains > 1 else ""
            text = f"{length:,} draws a chain: ESS {lowest:,.0f} of {found._least_ess:g}{mixing}"
            print(text, file=sys.stderr)
        if far_off is None and (reason := _reason_to_stop(found)):
            return _ended(tree, reason, found)
        if length >= max_draws:
            return _ended(tree, "max_draws", found)
        asked = min(max(math.ceil(length * _growth(found)), _FEWEST_DRAWS), max_draws)
        if max_seconds:
            # A round that only opened a finished run says little of the sampler's pace.
            now, added = time.monotonic(), rounds.added or length * (_LEAST_GROWTH - 1)
            pace = (now - started) / added if rounds.added else (deadline - now) / added
            fitting = int((deadline - now) / pace) if now < deadline else 0
            if fitting < min(asked - length, max(1, length // 20)):
                return _ended(tree, "max_seconds", found if far_off is None else judge.whole(tree))
            asked = min(asked, length + fitting)
        rounds.added = 0


def _check(
    sample: object, ess: float, rhat: float, draws: int, max_draws: int, max_seconds: float | None
) -> None:
    if not callable(sample):
        raise InvalidInputError(
            f"sample must be a function of the number of draws, not a {type(sample).__name__}."
        )
    for name, value, kind, floor in (
        ("ess", ess, numbers.Real, 0),
        ("rhat", rhat, numbers.Real, 1),
        ("draws", draws, numbers.Integral, 0),
        ("max_draws", max_draws, numbers.Integral, 0),
        ("max_seconds", 1 if max_seconds is None else max_seconds, numbers.Real, 0),
    ):
        if not (isinstance(value, kind) and float(value) > floor):
            noun = "whole number" if kind is numbers.Integral else "number"
            raise InvalidInputError(f"{name}={value!r} must be a {noun} above {floor}.")


def _extremes(found: Diagnosis) -> tuple[float, float]:
    """The highest R-hat and the lowest ESS, which is zero if nothing moves."""
    lowest = found.variables[["min_ess_bulk", "min_ess_tail"]].min().min()
    return found.variables["max_rhat"].max(), 0.0 if math.isnan(lowest) else lowest


def _reason_to_stop(found: Diagnosis) -> str | None:
    if found.non_finite_chains:
        return "non_finite"
    if found.draws < _FEWEST_DRAWS:
        return None
    if found.is_approximate or found.copied_chains:
        return "problems"
    highest, lowest = _extremes(found)
    if lowest < found._least_ess or highest > found.thresholds["rhat_max"]:
        return None
    return "converged" if found.ok else "problems"


def _growth(found: Diagnosis) -> float:
    """ESS grows with the draws, and R-hat's excess over 1 falls with them."""
    highest, lowest = _extremes(found)
    by_ess = found._least_ess / lowest * _MARGIN if lowest > 0 else math.inf
    by_rhat = (highest - 1) / (found.thresholds["rhat_max"] - 1) * _MARGIN
    if lowest < _TELLING_ESS or found.draws < _FEWEST_DRAWS:
        by_ess = min(by_ess, _CAUTIOUS_GROWTH)
    return max(_LEAST_GROWTH, by_ess, min(by_rhat, _CAUTIOUS_GROWTH))


def _failing(found: Diagnosis) -> list[str]:
    """Those of the worst parameters that miss a target, or have no ESS."""
    limits, worst = found.thresholds, found.worst
    is_short = worst[["ess_bulk", "ess_tail"]].min(axis=1) < found._least_ess
    is_unmixed = worst["rhat"] > limits["rhat_max"]
    return [*worst.index[is_short | is_unmixed | worst["ess_bulk"].isna()]]


def _ended(tree: xr.DataTree, reason: str, found: Diagnosis | None) -> xr.DataTree:
    tree.attrs |= {"converged": int(reason == "converged"), "stop_reason": reason}
    if reason != "converged":
        text = f"The run has not converged, and {_REASONS[reason]}."
        if found is not None and reason == "problems":
            text += f" {' '.join(found.problems)}"
        elif found is not None and reason == "non_finite":
            text += f" They are in {listed([*found.variables.query('non_finite > 0').index])}."
        elif found is not None:
            highest, lowest = _extremes(found)
            text += f" At {found.draws:,} draws a chain, ESS is down to {lowest:,.0f}"
            text += "" if math.isnan(highest) else f" and R-hat up to {highest:.3f}"
            text += f". The worst are {listed(names)}." if (names := _failing(found)) else "."
            if found.draws < _FEWEST_DRAWS:
                text += f" No verdict rests on under {_FEWEST_DRAWS}."
        _warn(text)
    return tree


@dataclass
class _Judge:
    """Diagnoses of one run as it grows."""

    ess: float | None
    rhat: float
    var_names: Names
    memory: int | str | None
    last: Diagnosis | None = None

    def _diagnose(self, data: Data, chains: int, var_names: Names = None) -> Diagnosis:
        from tracestore.stats.diagnostics.diagnose import ESS_A_CHAIN, diagnose  # loads ArviZ

        ess = self.ess or max(_LEAST_ESS, ESS_A_CHAIN * chains)
        return diagnose(
            data,
            var_names=var_names,
            rhat_max=self.rhat,
            ess_threshold=ess,
            worst=5,
            memory=self.memory,
        )

    def whole(self, tree: xr.DataTree) -> Diagnosis:
        from tracestore.stats.diagnostics import findings

        chains = max(group.sizes.get("chain", 1) for group in tree.children.values())
        found = self.last = self._diagnose(tree, chains, self.var_names)
        if found._unjudged:
            raise InvalidInputError(
                f"{findings.unjudged(found)} Return the whole tree from sample, or give var_names."
            )
        if found._rounded_flat:
            _warn(findings.rounded_flat(found))
        return found

    def if_still_far_off(self, tree: xr.DataTree) -> Diagnosis | None:
        """That of the last worst parameter, if it alone sets the next length of a large run."""
        last = self.last
        if last is None or not last._worst_places or last.ess_kish is not None:
            return None
        name, index = last._worst_places[0]
        variable = tree["posterior"].data_vars.get(name)
        if (
            variable is None
            or last.parameters * last.chains * variable.sizes["draw"] < _QUICKLY_READ
        ):
            return None
        place = dict(zip(last.rhat[name].dims, index, strict=True))
        found = self._diagnose(variable.isel(place, drop=True), last.chains)
        is_far_off = 0 < _extremes(found)[1] < _TELLING_ESS and _growth(found) == _CAUTIOUS_GROWTH
        return found if is_far_off else None


class _Rounds:
    """Calls of the user's function, which must all extend one run."""

    def __init__(self, sample: Callable[[int], xr.DataTree]) -> None:
        self._sample, self.added, self.was_interrupted = sample, 0, False
        self.length = 0  # of the run's shortest chain
        self._place: Location | None = None
        self._before: int | None = None  # the length that this round found

    def _chains(self) -> list[Chains]:
        with suppress(RunNotFoundError):
            return read_status(self._place).writers if self._place else []
        return []

    def _begins(self, settings: Settings) -> None:
        if self._before is not None:
            return
        if not settings.resume:
            raise InvalidInputError(
                f"{settings.path}: until_converged extends a run, so its trace needs resume=True, "
                'or for nutpie and CmdStan resume="continue".'
            )
        if self._place not in (None, settings.path):
            raise InvalidInputError(
                f"sample wrote to {self._place}, and now to {settings.path}. Keep to one run."
            )
        self._place = settings.path
        self._before = min((each.counts.draws for each in self._chains()), default=0)

    def run(self, draws: int) -> xr.DataTree:
        self._before = None
        context = copy_context()
        context.run(observer.set, self._begins)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnequalChainsWarning)
            warnings.simplefilter("error", NotResumableWarning)
            try:
                tree = context.run(self._sample, draws)
            except NotResumableWarning as warning:
                raise InvalidInputError(str(warning)) from None
        if not isinstance(tree, xr.DataTree) or not (origin := origin_of(tree)) or not origin.place:
            raise InvalidInputError(
                "sample must give its sampler trace=ZarrTrace(path, resume=True), and return the "
                "run's tree, such as ts.open(trace)."
            )
        self._place = self._place or origin.place
        chains = self._chains()
        self.length = length = min((each.counts.draws for each in chains), default=0)
        self.added += length - (length if self._before is None else self._before)
        self.was_interrupted = length < draws
        if self.was_interrupted and all(each.state == "finished" for each in chains):
            raise InvalidInputError(
                f"sample({draws}) left {length:,} draws a chain. It must sample to the length that "
                "it is given, after any thinning."
            )
        return tree

    def unfinished(self, most: int) -> int:
        """The length that some chain has or was to have, if another falls short of it."""
        chains = self._chains()
        length = max(max(each.counts.draws, min(each.expected.draws, most)) for each in chains)
        return length if any(each.counts.draws < length for each in chains) else 0
