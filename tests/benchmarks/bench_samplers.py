"""The time of a whole sampling call, compiling included, beside the same call in memory."""

import importlib.util
import time
from functools import partial

import numpy as np

from tests.benchmarks.harness import isolated, report, scratch, side_by_side
from tracestore import ZarrTrace


def regression(is_wide, dtype):
    """Five slopes and a scale. Where it is wide, the 2 MB of fitted means are kept too."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2_000_000 // np.dtype(dtype).itemsize if is_wide else 200, 5))
    return x.astype(dtype), (x @ rng.normal(size=5) + rng.normal(size=len(x))).astype(dtype)


def pymc(trace, is_wide):
    import pymc as pm

    x, y = regression(is_wide, "f8")
    with pm.Model():
        mean = x @ pm.Normal("b", shape=5)
        pm.Normal(
            "y", pm.Deterministic("mean", mean) if is_wide else mean, pm.HalfNormal("s"), observed=y
        )
        sizes = {"draws": 250, "tune": 100, "chains": 2} if is_wide else {"chains": 4}
        pm.sample(**sizes, trace=trace, cores=2, random_seed=0, nuts_sampler="pymc", quiet=True)


def numpyro(trace, is_wide):
    import jax
    import numpyro
    from numpyro import distributions as dist

    from tracestore.samplers.numpyro import MCMC

    def model(x, y):
        mean = x @ numpyro.sample("b", dist.Normal().expand([5]))
        mean = numpyro.deterministic("mean", mean) if is_wide else mean
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("s", dist.HalfNormal())), obs=y)

    warmup, draws, chains = (100, 500, 1) if is_wide else (1000, 1000, 4)
    mcmc = (partial(MCMC, trace=trace) if trace else numpyro.infer.MCMC)(
        numpyro.infer.NUTS(model),
        num_warmup=warmup,
        num_samples=draws,
        num_chains=chains,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), *regression(is_wide, "f4"))
    jax.block_until_ready(mcmc.last_state)


def blackjax(trace, _):
    import blackjax
    import jax

    from tracestore.samplers.blackjax import sample

    algorithm = blackjax.nuts(lambda x: -0.5 * x @ x, 0.2, np.ones(10_000, "f4"))
    key, start = jax.random.key(0), jax.random.normal(jax.random.key(1), (10_000,))
    if trace:
        sample(algorithm, start, key, draws=5000, trace=trace, progress_bar=False)
        return
    kept = {"initial_position": start, "transform": lambda state, info: state.position}
    jax.block_until_ready(blackjax.util.run_inference_algorithm(key, algorithm, 5000, **kept))


def pyro(trace, _):
    import pyro
    import torch
    from pyro import distributions as dist

    from tracestore.samplers.pyro import MCMC

    def model(x, y):
        mean = x @ pyro.sample("b", dist.Normal(torch.zeros(5), 1))
        pyro.sample("y", dist.Normal(mean, pyro.sample("s", dist.HalfNormal(1))), obs=y)

    pyro.set_rng_seed(0)
    make = partial(MCMC, trace=trace) if trace else pyro.infer.MCMC
    make(pyro.infer.NUTS(model), 700, 300, disable_progbar=True).run(
        *map(torch.tensor, regression(False, "f4"))
    )


def timed(name, is_ours, is_wide):
    for module in ("arviz", f"tracestore.samplers.{name}"):
        importlib.import_module(module)
    with scratch(needs=2e9) as folder:
        start = time.perf_counter()
        globals()[name](ZarrTrace(folder / "run") if is_ours else None, is_wide)
        return time.perf_counter() - start


# The shorter a run, the more its time varies, and the more pairs are taken.
CASES = [
    ("pymc", False, "6 parameters", 21),
    ("pymc", True, "2 MB draws", 1),
    ("numpyro", False, "6 parameters", 7),
    ("numpyro", True, "2 MB draws", 1),
    ("blackjax", False, "10,000 parameters", 7),
    ("pyro", False, "6 parameters", 7),
]


def main():
    for name, is_wide, label, pairs in CASES:
        if importlib.util.find_spec(name) is None:
            print(f"  {name} is not installed, so its target is not measured")
            continue
        theirs, ours = side_by_side(
            *(partial(isolated, timed, name, is_ours, is_wide) for is_ours in (False, True)),
            repeats=pairs,
        )
        detail = f"({ours:.2f} against {theirs:.2f} s)"
        report(
            f"{name}, {label}, time beside in memory", ours / theirs, at_most=1.15, detail=detail
        )
