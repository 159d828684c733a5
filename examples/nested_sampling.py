"""JAX: nested sampling with a reflective slice step, streamed in batches of varying size.

The likelihood is a unit Gaussian, and the prior is uniform on a box, so the evidence is known.
"""

from typing import Any

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
from _common import arguments, print_peak_memory

import tracestore as ts

options = arguments(__doc__, "nested")
DIMENSIONS, LIVE = (2, 400) if options.small else (10, 4000)
WALKERS, HALF_WIDTH, TRAJECTORIES, STEPS = 25, 10.0, 12, 10


def log_likelihood(x: Any) -> Any:
    return -0.5 * jnp.sum(x**2, axis=-1) - DIMENSIONS / 2 * np.log(2 * np.pi)


def is_inside(x: Any, level: Any) -> Any:
    return (log_likelihood(x) > level) & jnp.all(jnp.abs(x) < HALF_WIDTH)


def reflective_slice(key: Any, x: Any, level: Any, scale: Any) -> Any:
    """Fly straight, and bounce off the likelihood's contour where the next point is outside."""

    def fly(_: Any, state: Any) -> Any:
        x, velocity = state
        ahead = x + velocity
        normal = jax.grad(log_likelihood)(ahead)
        bounced = velocity - 2 * normal * (velocity @ normal) / (normal @ normal)
        # Bouncing only where the reverse path would too keeps the points uniform.
        may_bounce = is_inside(ahead + bounced, level)
        cases = [is_inside(ahead, level), may_bounce]
        return jnp.select(cases, [ahead, ahead + bounced], x), jnp.select(
            cases, [velocity, bounced], -velocity
        )

    def trajectory(x: Any, key: Any) -> Any:
        return jax.lax.fori_loop(0, STEPS, fly, (x, scale * jax.random.normal(key, x.shape)))[
            0
        ], None

    return jax.lax.scan(trajectory, x, jax.random.split(key, TRAJECTORIES))[0]


replace = jax.jit(jax.vmap(reflective_slice, (0, 0, None, None)))
rng = np.random.default_rng(0)
live = rng.uniform(-HALF_WIDTH, HALF_WIDTH, (LIVE, DIMENSIONS)).astype("f4")
log_volume, log_evidence, iteration = 0.0, -np.inf, 0
with ts.ZarrTrace(options.path, overwrite=True).writer() as writer:
    while True:
        levels = np.asarray(log_likelihood(live), float)
        order = np.argsort(levels)
        is_last = log_volume + levels.max() < log_evidence - 7
        dead = order if is_last else order[: rng.integers(1, WALKERS + 1)]
        volumes = log_volume - np.cumsum(np.r_[0, 1 / (LIVE - np.arange(len(dead)))])
        log_weight = levels[dead] + volumes[:-1] + np.log1p(-np.exp(np.diff(volumes)))
        writer.extend({"x": live[dead]}, {"log_likelihood": levels[dead], "log_weight": log_weight})
        log_volume, log_evidence = volumes[-1], np.logaddexp.reduce([log_evidence, *log_weight])
        if is_last:
            break
        keys = jax.random.split(jax.random.key(iteration := iteration + 1), WALKERS)
        starts = live[rng.choice(order[len(dead) :], WALKERS)]
        live[dead] = np.asarray(replace(keys, starts, levels[dead[-1]], 0.3 * live.std()))[
            : len(dead)
        ]

idata = ts.open(options.path)
stored = float(da.log(da.exp(idata.sample_stats["log_weight"].data).sum()))
exact = -DIMENSIONS * np.log(2 * HALF_WIDTH)
error = np.sqrt((-exact - DIMENSIONS / 2 * np.log(2 * np.pi * np.e)) / LIVE)
print(f"{idata.posterior.sizes['draw']:,} dead points in {iteration + 1:,} batches")
print(f"Log-evidence from the store: {stored:.3f} +- {error:.3f}, exactly {exact:.3f}")
print(ts.summary(ts.resample(idata, random_seed=0), kind="stats").head(2))
print_peak_memory()
