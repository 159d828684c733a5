"""Nested sampling: dead points stream, and the live points are the checkpoint."""

import math
import numbers
from dataclasses import asdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from blackjax.ns.integrator import init_integrator, update_integrator

from tracestore._utils.aliases import Json, PyTree
from tracestore._utils.trees import Exact
from tracestore.adapter import Writer, ZarrTrace, check_counts
from tracestore.errors import InvalidInputError
from tracestore.predictive.pytrees import as_plain
from tracestore.samplers.blackjax.populations import begin_run, checked_points
from tracestore.samplers.jax.blocks import MOST_STEPS, Carry, Draw, Kernel, Key, Phase
from tracestore.samplers.jax.driver import as_key
from tracestore.samplers.jax.probes import Density
from tracestore.stats.kernels.evidence import (
    BIRTH,
    DEATH,
    EVIDENCE,
    Integral,
    as_attrs,
    live_counts,
)


class _Course(NamedTuple):
    key: Key
    tolerance: jax.Array  # its log. It is no constant, so that a resume may change it.
    steps: jax.Array
    integrator: Any  # BlackJAX's rough one, which decides when to stop


def sample_nested(
    algorithm: Any,
    live_points: PyTree,
    key: Key,
    *,
    trace: ZarrTrace,
    tolerance: float = 1e-3,
    progress_bar: bool = True,
) -> xr.DataTree:
    """Run a nested sampler until little evidence is left. Step `i` gets `fold_in(key, i)`.

    Args:
        algorithm: Such as `blackjax.nss(logprior, loglikelihood, num_inner_steps, num_delete)`.
        live_points: Independent draws from the prior, along the first axis of each array.
        key: A JAX key or an integer.
        trace: Where the dead points go, and then the last live points, as one chain.
        tolerance: Stop once the live points hold less than this share of the evidence so far.
            A resume with a smaller one goes on from a finished run.
        progress_bar: Whether to show one.

    Returns:
        The lazy, weighted tree. Its stats are `log_weight`, `log_likelihood`,
        `log_likelihood_birth` and `log_prior`, and its attrs have `log_evidence` and
        `log_evidence_error`.

    Raises:
        InvalidInputError: A live point is outside the prior, a likelihood is NaN, or the run at
            the path is another one.

    Example:
        >>> import blackjax, jax, tracestore as ts
        >>> from jax.scipy.stats.norm import logpdf
        >>> from tracestore.samplers.blackjax import sample_nested
        >>> nss = blackjax.nss(logpdf, lambda x: logpdf(x, 1, 0.1), 3, num_delete=20)
        >>> live = jax.random.normal(jax.random.key(0), 200)
        >>> idata = sample_nested(nss, live, 1, trace=ts.ZarrTrace("nested"))
        >>> abs(idata.attrs["log_evidence"] + 1.42) < 3 * idata.attrs["log_evidence_error"]
        True
    """
    check_counts(trace)
    if not (isinstance(tolerance, numbers.Real) and 0 < tolerance < math.inf):
        raise InvalidInputError(f"tolerance={tolerance!r} must be a share above 0, such as 0.001.")
    state = algorithm.init(checked_points(live_points, "live_points"))
    _check_start(state)
    key = as_key(key)
    blank = jax.eval_shape(algorithm.step, key, state)[1].particles
    alive, deleted = len(state.particles.loglikelihood), len(blank.loglikelihood)
    if deleted >= alive:
        raise InvalidInputError(f"num_delete={deleted} leaves none of the {alive} live points.")

    def is_over(course: _Course, state: Any) -> jax.Array:
        levels, integrator = state.particles.loglikelihood, course.integrator
        is_flat = (levels < levels.max()).sum() < deleted  # no point to start a new one from
        return is_flat | ~(integrator.logZ_live - integrator.logZ >= course.tolerance)

    def nested_step(carry: Carry, _: jax.Array, __: PyTree) -> tuple[Carry, PyTree]:
        def go_on(course: _Course, state: Any) -> tuple[Carry, PyTree]:
            state, info = algorithm.step(jax.random.fold_in(course.key, course.steps), state)
            integrator = update_integrator(course.integrator, state.particles, info.particles)
            course = course._replace(steps=course.steps + 1, integrator=integrator)
            return (course, state), (info.particles, True)

        def stay(*carry: PyTree) -> tuple[Carry, PyTree]:
            return carry, (jax.tree.map(jnp.zeros_like, blank), False)

        return jax.lax.cond(is_over(*carry), stay, go_on, *carry)

    def nested_draws(carry: Carry, info: PyTree, _: PyTree) -> Draw:
        (_, state), (dead, has_run) = carry, info
        values, stats = _draws(dead)
        return values, stats | {"ran": has_run, "next": state.particles.loglikelihood.min()}

    limit = np.asarray(math.log(tolerance), state.particles.loglikelihood.dtype)
    course = _Course(key, limit, np.int32(0), init_integrator(state.particles))
    density = Density(lambda points: _held(algorithm.init(points))[1], _held)
    kernel = Kernel(nested_step, nested_draws)
    program, run = begin_run(trace, key, live_points, kernel, (course, state), density=density)
    with run.progress(progress_bar) as advance, run.writer(0) as writer:
        dead = _DeadPoints(writer, alive)
        if writer.state:
            course, state = program.restored(writer.state)
            course = course._replace(tolerance=jnp.asarray(limit))
            if math.isfinite(run.tree().attrs[EVIDENCE]):
                if is_over(course, state):
                    return run.tree()
                writer.annotate(as_attrs(math.nan, math.nan))
                writer.commit(writer.state)
        _, state = program.run(dead.extend, (course, state), 0, [Phase(MOST_STEPS, False)], advance)
        dead.add_live(state.particles)
    return run.tree()


def _held(state: Any) -> tuple[PyTree, Json]:
    live = state.particles
    terms = {"the log prior": live.logdensity, "the log-likelihood": live.loglikelihood}
    return live.position, terms


def _check_start(state: Any) -> None:
    if not hasattr(getattr(state, "particles", None), "loglikelihood_birth"):
        raise InvalidInputError("This is no nested sampler of BlackJAX's, such as blackjax.nss.")
    priors, levels = map(np.asarray, (state.particles.logdensity, state.particles.loglikelihood))
    if priors.ndim != 1 or levels.ndim != 1:
        raise InvalidInputError(
            "The log prior and log-likelihood must each be one number. Sum them."
        )
    if outside := np.count_nonzero(~np.isfinite(priors)):
        raise InvalidInputError(f"{outside} live points are outside the prior. Draw them from it.")
    _check_levels(levels)
    if not np.isfinite(levels).any():
        raise InvalidInputError("The likelihood is zero at every live point. Take more of them.")


def _check_levels(levels: np.ndarray) -> None:
    if not (levels < np.inf).all():
        raise InvalidInputError(
            "The log-likelihood is NaN or +inf at a live point. Give minus infinity where the "
            "likelihood is zero."
        )


def _draws(particles: Any) -> Draw:
    # BlackJAX has NaN for a draw from the prior, for which the field has minus infinity.
    births = particles.loglikelihood_birth
    births = jnp.where(
        jnp.isnan(births), -jnp.inf, jnp.maximum(births, jnp.finfo(births.dtype).min)
    )
    stats = {DEATH: particles.loglikelihood, BIRTH: births, "log_prior": particles.logdensity}
    return as_plain(particles.position, "x"), stats


class _DeadPoints:
    """Takes blocks of steps, and gives the writer their points with the weights."""

    def __init__(self, writer: Writer, alive: int) -> None:
        saved = (writer.state or {}).get("deaths", {})
        self._writer, self._integral = writer, Integral(**saved.get("integral", {}))
        # Points that were born at the newest level count only once the deaths have passed it.
        self._alive, self._level, self._waiting = saved.get("counts", (alive, 0.0, 0))

    def extend(self, values: Exact, stats: Exact, warmup: bool, *, state: Json) -> bool:
        """Whether the run is over."""
        own = dict(stats.tree)
        ran, following = own.pop("ran"), own.pop("next")
        steps, deleted = int(ran.sum()), own[DEATH].shape[1]
        points, own = jax.tree.map(
            lambda x: x[:steps].reshape(steps * deleted, *x.shape[2:]), (values.tree, own)
        )
        levels = own[DEATH].reshape(steps, deleted).max(axis=1)
        births = np.repeat(np.maximum(levels, np.finfo(levels.dtype).min), deleted)
        self._add(points, own, births, following[steps - 1 : steps], state)
        return steps < len(ran)

    def add_live(self, particles: Any) -> None:
        order = np.argsort(np.asarray(particles.loglikelihood), kind="stable")
        points, stats = jax.tree.map(lambda x: np.asarray(x)[order], _draws(particles))
        self._add(points, stats, np.empty(0), np.empty(0))
        self._writer.annotate(self._integral.attrs())

    def _add(
        self,
        points: PyTree,
        stats: Json,
        births: np.ndarray,
        following: np.ndarray,
        state: Json | None = None,
    ) -> None:
        """`following` has the level of the next death, if there is one."""
        deaths, weights = stats[DEATH].astype(float), np.empty(0)
        _check_levels(levels := np.r_[deaths, following])
        if len(deaths):
            if (levels[1:] < levels[:-1]).any():
                raise InvalidInputError("The sampler's points do not die in order of likelihood.")
            births = np.r_[np.full(self._waiting, self._level), births]
            counts = np.r_[live_counts(levels, births, self._alive), 0][: len(deaths) + 1]
            weights = self._integral.add(deaths, counts)
            self._level = float(births[-1]) if len(births) else 0.0
            self._waiting = int(np.count_nonzero(births == self._level))
            self._alive += len(births) - self._waiting - len(deaths)
        if state:
            counted = self._alive, self._level, self._waiting
            state = state | {"deaths": {"integral": asdict(self._integral), "counts": counted}}
        self._writer.extend(Exact(points), stats | {"log_weight": weights}, state=state)
