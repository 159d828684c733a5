"""LOO of a million observations with nothing stored, and lazy predictive beside the libraries'."""

import time
from functools import partial

import numpy as np

import tracestore as ts
from tests.benchmarks.harness import (
    folder_bytes,
    isolated,
    peak_rss,
    report,
    scratch,
    seconds,
    side_by_side,
)
from tests.stats.examples import write

CAP, SLOPES = 2_000_000_000, 5


def fit(path, rows):
    """A regression's data, and 4 x 1,000 draws from its exact posterior."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, SLOPES), np.float32)
    y = x @ np.ones(SLOPES, "f4") + rng.standard_normal(rows, np.float32)
    covariance = np.linalg.inv(x.T.astype(float) @ x + np.eye(SLOPES))
    return (
        x,
        y,
        write(path, {"b": rng.multivariate_normal(covariance @ (x.T @ y), covariance, (4, 1000))}),
    )


def loo(rows):
    from jax.scipy.stats import norm

    with scratch() as folder:
        x, y, tree = fit(folder, rows)
        lazy = ts.predict(
            tree,
            lambda _, draw, part: norm.logpdf(part[1], part[0] @ draw["b"]),
            observations=(x, y),
        )
        start = time.perf_counter()
        result = ts.loo(lazy)
        return time.perf_counter() - start, peak_rss(), folder_bytes(folder), float(result.p)


def predictive(library, is_ours):
    import jax
    import numpyro
    import pymc as pm

    from tracestore.samplers import numpyro as for_numpyro
    from tracestore.samplers import pymc as for_pymc

    def model(x):
        b = numpyro.sample("b", numpyro.distributions.Normal().expand([SLOPES]))
        numpyro.sample("y", numpyro.distributions.Normal(x @ b))

    with scratch() as folder, pm.Model():
        x, y, tree = fit(folder, 10_000)
        pm.Normal("y", x @ pm.Normal("b", shape=SLOPES), observed=y)
        loaded = tree.compute()
        theirs = numpyro.infer.Predictive(model, {"b": loaded.posterior["b"].values}, batch_ndims=2)
        calls = {
            ("numpyro", False): lambda: jax.block_until_ready(theirs(jax.random.key(0), x)),
            ("numpyro", True): lambda: for_numpyro.posterior_predictive(
                tree, model, args=[x]
            ).compute(),
            ("pymc", False): lambda: pm.sample_posterior_predictive(loaded, progressbar=False),
            ("pymc", True): lambda: for_pymc.posterior_predictive(tree).compute(),
        }
        return seconds(calls[library, is_ours])


def main():
    elapsed, peak, stored, parameters = isolated(loo, 1_000_000, cap=CAP)
    detail = f"(peak {peak / 1e6:.0f} MB, capped at 2 GB; {stored / 1e6:.1f} MB on disk; "
    detail += f"p_loo {parameters:.2f} of {SLOPES})"
    report("PSIS-LOO of 4,000 draws x 1,000,000 observations", elapsed, unit=" s", detail=detail)
    for library in ("numpyro", "pymc"):
        theirs, ours = side_by_side(
            *(partial(isolated, predictive, library, is_ours) for is_ours in (False, True)),
            repeats=7,
        )
        detail = f"({ours:.2f} against {theirs:.2f} s)"
        report(
            f"4,000 x 10,000 predictive draws, time beside {library}",
            ours / theirs,
            at_most=1.25,
            detail=detail,
        )
