"""Summaries and LOO from disk, beside ArviZ and BlackJAX with the draws in memory."""

import os
import warnings
from unittest import mock

import numpy as np
import xarray as xr

import tracestore as ts
from tests.benchmarks.harness import isolated, report, scratch, seconds

CHAINS, DRAWS = 4, 1000


def write_run(path, parameters, draws=DRAWS, correlation=0.3):
    """Float32 chains with unit variance and the given lag-1 autocorrelation."""
    trace = ts.ZarrTrace(path, chains=CHAINS, draws=draws)
    rng = np.random.default_rng(0)
    step = max(1, 4_000_000 // parameters)
    for chain in range(CHAINS):
        previous = rng.standard_normal(parameters, np.float32)
        with trace.writer(chain=chain) as writer:
            for start in range(0, draws, step):
                block = rng.standard_normal((min(step, draws - start), parameters), np.float32)
                block *= (1 - correlation**2) ** 0.5
                for draw in block:
                    draw += correlation * previous
                    previous = draw
                writer.extend({"x": block})


def best(function, *args, repeats=3):
    return min(seconds(function, *args) for _ in range(repeats))


def arviz_seconds(function, tree):
    """The faster of ArviZ's two modules. The plug-in is out of the way."""
    import arviz as az

    times = []
    for module in ("base", "numba"):
        with az.rc_context({"stats.module": module}):
            times.append(best(function, tree, repeats=2))
    return min(times)


def blackjax_seconds(draws):
    """R-hat with bulk and tail ESS, which is only part of a summary, compiled beforehand."""
    import jax
    from blackjax import diagnostics

    @jax.jit
    def diagnose(x):
        return diagnostics.rhat(x), diagnostics.ess_bulk(x), diagnostics.ess_tail(x)

    draws = jax.numpy.asarray(draws)
    return best(lambda: jax.block_until_ready(diagnose(draws)), repeats=2)


def first_call(path):
    summary = ts.summary
    return seconds(summary, path)


def compare(label, ours, theirs, peer="ArviZ", at_least=None):
    detail = f"({ours * 1e3:.3f} ms each against {theirs * 1e3:.2f} ms)"
    report(f"{label}, speed beside {peer}", theirs / ours, at_least=at_least, detail=detail)


def main(parameters=20_000, in_slice=100):
    import arviz as az

    warnings.simplefilter("ignore", UserWarning)  # Pareto k of made-up likelihoods
    with scratch(needs=3 * 4 * CHAINS * DRAWS * parameters) as folder:
        write_run(folder / "tiny", 2)
        with mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(folder / "cache")):
            cold, warm = (isolated(first_call, str(folder / "tiny")) for _ in range(2))
        report("first ts.summary ever, which compiles", cold, unit=" s")
        report("first ts.summary of a later process", warm, unit=" s")

        for correlation, target in ((0.3, 50), (0.99, 25)):
            path = folder / f"run-{correlation}"
            write_run(path, parameters, correlation=correlation)
            part = ts.open(path).isel(x_dim_0=slice(in_slice)).compute()
            stock = arviz_seconds(az.summary, part) / in_slice
            ours = best(ts.summary, path) / parameters
            compare(f"ts.summary at autocorrelation {correlation}", ours, stock, at_least=target)
            np.testing.assert_allclose(ts.summary(part), az.summary(part), rtol=1e-3, atol=1e-6)
            if correlation == 0.3:
                lazy = best(lambda run: az.summary(ts.open(run)), path, repeats=2) / parameters
                compare("az.summary on the lazy tree", lazy, stock, at_least=10)
                peer = blackjax_seconds(part.posterior["x"].values) / in_slice
                compare("ts.summary", ours, peer, "BlackJAX's R-hat and ESS alone")

        path = folder / "tiny"
        effects = ts.open(folder / "run-0.3").posterior["x"].rename(x_dim_0="observation")
        ts.save(path, "log_likelihood", xr.Dataset({"y": -0.5 * (0.3 * effects - 1) ** 2}))
        part = ts.open(path).isel(observation=slice(5 * in_slice)).compute()
        stock = arviz_seconds(az.loo, part) / part.log_likelihood.sizes["observation"]
        compare("ts.loo", best(ts.loo, path) / parameters, stock, at_least=15)
        np.testing.assert_allclose(ts.loo(part).elpd_i, az.loo(part).elpd_i, rtol=1e-4)
