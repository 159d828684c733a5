"""Peak memory growth while sampling 0.4 GB and 4 GB, beside PyMC's and nutpie's own stores."""

import shutil

import numpy as np

from tests.benchmarks.harness import isolated, peak_rss, report, reset_peak_rss, scratch, seconds
from tracestore import ZarrTrace

MEMORY, WIDTH = 256_000_000, 250_000
PEERS = ("PyMC in memory", "PyMC's ZarrTrace", "nutpie's zarr_store")


def sampler(name):
    import nutpie
    import pymc as pm
    from pymc.backends.zarr import ZarrTrace as PyMCZarr
    from zarr.storage import LocalStore

    with pm.Model() as model:
        pm.Deterministic("x", pm.Normal("m") * np.random.default_rng(0).normal(size=WIDTH))
    options = {"tune": 20, "chains": 2, "cores": 1}

    def with_pymc(path, draws):
        stores = {
            "ours": lambda: ZarrTrace(path, memory=MEMORY),
            PEERS[1]: lambda: PyMCZarr(LocalStore(path)),
        }
        trace = stores.get(name, lambda: None)()
        pm.sample(draws, model=model, trace=trace, nuts_sampler="pymc", quiet=True, **options)

    def with_nutpie(path, draws):
        store = nutpie.zarr_store.LocalStore(path, mkdir=True)
        nutpie.sample(compiled, draws=draws, zarr_store=store, progress_bar=False, **options)

    compiled = nutpie.compile_pymc_model(model) if name == PEERS[2] else None
    return with_nutpie if compiled else with_pymc


def growth(name, draws):
    sample = sampler(name)
    with scratch(needs=2 * draws * WIDTH * 8) as folder:
        sample(str(folder / "first"), 2)  # loads and compiles
        shutil.rmtree(folder / "first", ignore_errors=True)
        baseline = reset_peak_rss()
        elapsed = seconds(sample, str(folder / "run"), draws)
        return peak_rss() - baseline, elapsed


def main():
    short, (long, elapsed) = isolated(growth, "ours", 100)[0], isolated(growth, "ours", 1000)
    detail = f"({long / 1e6:.0f} MB, in {elapsed:.0f} s)"
    report("growth at 4 GB, beside memory=256MB", long / MEMORY, at_most=2, detail=detail)
    report(
        "growth at ten times the draws",
        long / short,
        at_most=1.1,
        detail=f"(from {short / 1e6:.0f} MB)",
    )
    for name in PEERS:
        grown, elapsed = isolated(growth, name, 1000)
        report(
            f"growth of {name}, beside ours",
            grown / long,
            detail=f"({grown / 1e6:.0f} MB, in {elapsed:.0f} s)",
        )
