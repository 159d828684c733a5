"""Real samplers writing their own formats, each in a process that may be killed part-way.

Run as `python -m tests.formats.producers NAME FOLDER`. Each finishes one run, and is killed in a
second that has the same seed, so the first holds the right answer for both.
"""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

TUNE, DRAWS = 40, 70


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def model():
    import pymc as pm

    with pm.Model(coords={"school": ["a", "b", "c"]}) as built:
        sigma = pm.HalfNormal("sigma")
        theta = pm.Normal("theta", dims="school")
        pm.Normal("y", theta, sigma, observed=[0.5, -1.0, 2.0], dims="school")
    return built


def pymc(folder):
    import pymc as pm
    from pymc.backends.zarr import ZarrTrace
    from zarr.storage import LocalStore

    def kill(trace, draw):
        if (draw.chain, draw.draw_idx) == (1, TUNE + 25):
            die()

    for name, callback in (("whole", None), ("killed", kill)):
        store = LocalStore(folder / f"{name}.zarr")
        pm.sample(
            DRAWS,
            tune=TUNE,
            chains=3,
            cores=1,
            random_seed=1,
            model=model(),
            trace=ZarrTrace(store, draws_per_chunk=20, include_transformed=True),
            callback=callback,
            progressbar=False,
            compute_convergence_checks=False,
        )


def nutpie(folder):
    import nutpie

    compiled = nutpie.compile_pymc_model(model())
    options = {"tune": TUNE, "chains": 2, "cores": 2, "seed": 1, "progress_bar": False}

    def store(name):
        return nutpie.zarr_store.LocalStore(str(folder / name), mkdir=True)

    nutpie.sample(compiled, draws=DRAWS, zarr_store=store("whole.zarr"), **options)
    nutpie.sample(
        compiled, draws=DRAWS, zarr_store=store("cold.zarr"), save_warmup=False, **options
    )
    running = nutpie.sample(
        compiled, draws=50_000, zarr_store=store("killed.zarr"), blocking=False, **options
    )
    while running and not all(
        (folder / f"killed.zarr/posterior/theta/c/{c}/8").exists() for c in (0, 1)
    ):
        time.sleep(0.001)
    die()


def _log_prob(x):
    return -0.5 * x @ x, x.sum(), int(x[0] > 0)


def emcee(folder):
    import emcee

    for name in ("whole", "killed"):
        np.random.seed(1)
        backend = emcee.backends.HDFBackend(folder / f"{name}.h5", name="runs/first fit")
        blobs = [("total", float), ("is_positive", int)]
        sampler = emcee.EnsembleSampler(8, 3, _log_prob, backend=backend, blobs_dtype=blobs)
        for _ in sampler.sample(np.random.randn(8, 3), iterations=DRAWS):
            if name == "killed" and sampler.iteration == 25:
                die()


if __name__ == "__main__":
    {"pymc": pymc, "nutpie": nutpie, "emcee": emcee}[sys.argv[1]](Path(sys.argv[2]))
