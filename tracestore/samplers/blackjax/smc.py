"""Tempered sequential Monte Carlo, with a commit at each stage."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from tracestore._utils.aliases import Json, PyTree
from tracestore._utils.trees import Exact
from tracestore.adapter import Writer, ZarrTrace, check_counts, saves_warmup
from tracestore.errors import InvalidInputError, _warn
from tracestore.predictive.pytrees import as_plain
from tracestore.samplers.blackjax.populations import begin_run, checked_points
from tracestore.samplers.jax.blocks import Carry, Draw, Kernel, Key, Phase
from tracestore.samplers.jax.driver import as_key
from tracestore.stats.kernels.evidence import as_attrs

_FEW_FAMILIES = 5


def sample_smc(
    algorithm: Any,
    particles: PyTree,
    key: Key,
    *,
    trace: ZarrTrace,
    temperatures: Sequence[float] | None = None,
    save_warmup: bool = False,
    progress_bar: bool = True,
) -> xr.DataTree:
    """Temper particles from the prior to the posterior. Stage `i` gets `fold_in(key, i)`.

    Args:
        algorithm: `blackjax.adaptive_tempered_smc(...)` or `blackjax.tempered_smc(...)`, also
            inside `inner_kernel_tuning` or `pretuning`.
        particles: Independent draws from the prior, along the first axis of each array.
        key: A JAX key or an integer.
        trace: Where the last stage goes, as one chain.
        temperatures: For `tempered_smc`, the likelihood's exponent at each stage. They rise to 1.
        save_warmup: Keep the earlier stages too, one after another in `warmup_posterior`.
        progress_bar: Whether to show one.

    Returns:
        The lazy, weighted tree. Its stats are `log_weight`, `stage` and `temperature`, and its
        attrs have `log_evidence`, `log_evidence_error` and `temperatures`.

    Raises:
        InvalidInputError: The temperature stops rising, a weight is NaN, or the run at the path is
            another one.

    Example:
        >>> import blackjax, jax, tracestore as ts
        >>> from jax.scipy.stats.norm import logpdf
        >>> from tracestore.samplers.blackjax import sample_smc
        >>> smc = blackjax.adaptive_tempered_smc(
        ...     logpdf, lambda x: logpdf(x, 1, 0.1), blackjax.mala.build_kernel(),
        ...     blackjax.mala.init, blackjax.smc.extend_params({"step_size": 0.02}),
        ...     blackjax.smc.resampling.systematic, target_ess=0.5,
        ... )
        >>> prior = jax.random.normal(jax.random.key(0), 1000)
        >>> idata = sample_smc(smc, prior, 1, trace=ts.ZarrTrace("smc"))
        >>> abs(idata.attrs["log_evidence"] + 1.42) < 3 * idata.attrs["log_evidence_error"]
        True
    """
    check_counts(trace)
    schedule = None if temperatures is None else _checked_schedule(temperatures)
    state = algorithm.init(checked_points(particles, "particles"))
    if not {"weights", "tempering_param"} <= set(getattr(_inner(state), "_fields", ())):
        raise InvalidInputError(
            "This is neither blackjax.adaptive_tempered_smc nor blackjax.tempered_smc."
        )

    def smc_step(carry: Carry, index: jax.Array, schedule: PyTree) -> tuple[Carry, PyTree]:
        key, state = carry
        given = {} if schedule is None else {"tempering_param": schedule[index]}
        try:
            state, info = algorithm.step(jax.random.fold_in(key, index), state, **given)
        except TypeError as error:
            if "tempering_param" not in str(error):
                raise
            raise InvalidInputError(
                "tempered_smc needs temperatures=[..., 1.0], and adaptive_tempered_smc takes none."
            ) from error
        return (key, state), getattr(info, "smc_info", info)

    def smc_draws(carry: Carry, info: Any, _: PyTree) -> Draw:
        inner = _inner(carry[1])
        stats = {"weights": inner.weights, "temperature": inner.tempering_param}
        stats |= {"ancestors": info.ancestors, "increment": info.log_likelihood_increment}
        return as_plain(inner.particles, "x"), stats

    key, save_warmup = as_key(key), saves_warmup(trace, save_warmup)
    kernel, carry = Kernel(smc_step, smc_draws), (key, state)
    program, run = begin_run(
        trace, key, particles, kernel, carry, operands=schedule, save_warmup=save_warmup
    )
    last = None if schedule is None else len(schedule)
    with run.progress(progress_bar, last) as advance, run.writer(0) as writer:
        stages = _Stages(writer, len(_inner(state).weights), last, save_warmup)
        carry = program.restored(writer.state) if writer.state else carry
        advance(len(stages.account.temperatures), skipped=True)
        while not stages.is_over:
            done = len(stages.account.temperatures)
            phases = [Phase(done + 1, False)]
            carry = program.run(stages.extend, carry, done, phases, lambda *_, **__: None)
            advance(1, f"Temperature {stages.account.temperatures[-1]:.3g}")
    if stages.account.left < _FEW_FAMILIES:
        _warn(
            f"The particles descend from about {stages.account.left:.0f} of the first ones, so "
            "log_evidence_error may be too small. Take more, or compare several runs."
        )
    return run.tree()


def _inner(state: Any) -> Any:
    return _inner(state.sampler_state) if hasattr(state, "sampler_state") else state


def _checked_schedule(temperatures: Sequence[float]) -> jax.Array:
    values = np.asarray(temperatures, float)
    is_rising = values.ndim == 1 and len(values) and (np.diff(values, prepend=0) >= 0).all()
    if not (is_rising and abs(values[-1] - 1) < 1e-6):
        raise InvalidInputError(
            "temperatures must rise from 0 or more to 1, where the particles follow the posterior."
        )
    return jnp.asarray(np.r_[values[:-1], 1])


class _Account(NamedTuple):
    temperatures: list[float]
    sums: np.ndarray  # of the stages' log evidence, and of its two variances
    families: np.ndarray  # each particle's first ancestor
    left: float  # the effective number of families


class _Stages:
    """Takes one stage at a time, commits it, and keeps the account of the evidence."""

    def __init__(self, writer: Writer, count: int, last: int | None, keeps_all: bool) -> None:
        self._writer, self._last, self._keeps_all = writer, last, keeps_all
        saved = (writer.state or {}).get("stages")
        first = _Account(temperatures=[], sums=np.zeros(3), families=np.arange(count), left=count)
        self.account = _Account(**saved) if saved else first

    @property
    def is_over(self) -> bool:
        if self._last is not None:
            return len(self.account.temperatures) == self._last
        return max(self.account.temperatures, default=0) >= 1

    def extend(self, values: Exact, stats: Exact, warmup: bool, *, state: Json) -> None:
        points, seen = jax.tree.map(lambda x: x[0], (values.tree, stats.tree))
        before = self.account
        stage, temperature = len(before.temperatures), float(seen["temperature"])
        weights = seen["weights"].astype(float)
        if not (np.isfinite(weights).all() and np.isfinite(seen["increment"])):
            raise InvalidInputError(
                f"Stage {stage} has weights that are NaN. The log-likelihood must be finite at "
                "every particle: move a hard limit into the prior."
            )
        if self._last is None and not temperature > max(before.temperatures, default=0):
            raise InvalidInputError(
                f"The temperature stopped rising at {temperature:.3g}. Lower target_ess, or look "
                "for particles of zero likelihood."
            )
        families, spread, left = _lineage(before.families, seen["ancestors"], weights)
        sums = before.sums + np.array([float(seen["increment"]), *spread])
        log_evidence, *variances = sums
        temperatures = [*before.temperatures, temperature]
        self.account = _Account(temperatures, sums, families, left)
        with np.errstate(divide="ignore"):  # with the evidence, so that runs can be pooled
            own = {"log_weight": np.log(weights / weights.sum()) + log_evidence}
        own["stage"] = np.full(len(weights), stage)
        own["temperature"] = np.full(len(weights), temperature)
        rows = slice(None) if self.is_over or self._keeps_all else slice(0)
        points, own = jax.tree.map(lambda x: x[rows], (points, own))
        state = state | {"stages": self.account._asdict()}
        if self.is_over:  # the last state must not be committed without the evidence
            self._writer.extend(Exact(points), own)
            attrs = as_attrs(log_evidence, math.sqrt(max(0, *variances)))
            self._writer.annotate(attrs | {"temperatures": temperatures})
        else:
            self._writer.extend(Exact(points), own, warmup=True, state=state)
        self._writer.commit(state if self.is_over else None)


def _lineage(
    families: np.ndarray, ancestors: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, tuple[float, float], float]:
    """Each particle's first ancestor, two variances of the stage's log evidence, and the effective
    number of families.

    The first is how far weighting has concentrated the families (Lee and Whiteley 2018, with the
    noise that resampling really added). It sees poor mixing. The second assumes perfect mixing.
    """
    count = len(weights)
    # Waste-free SMC keeps the resampled particles, and then every step of each one's chain.
    parents = np.r_[ancestors, np.repeat(ancestors, count // len(ancestors) - 1)]
    families, weights = families[parents], weights / weights.sum()
    before, after = (
        np.square(np.bincount(families, each)).sum()
        for each in (np.full(count, 1 / count), weights)
    )
    ideal = weights @ weights - 1 / count
    found = math.log((1 - before) / (1 - after)) if max(before, after) < 1 - 1e-9 else ideal
    return families, (found, ideal), float(1 / after)
