"""emcee on a cheap likelihood: the tracestore backend beside HDFBackend and memory."""

import emcee
import numpy as np

from tests.benchmarks.harness import report, scratch, seconds
from tracestore import ZarrTrace
from tracestore.samplers.emcee import Backend


def log_prob(walkers):
    return -0.5 * (walkers**2).sum(axis=1)


def sample(backend, walkers, ndim, steps):
    np.random.seed(0)
    sampler = emcee.EnsembleSampler(walkers, ndim, log_prob, vectorize=True, backend=backend)
    sampler.run_mcmc(np.random.randn(walkers, ndim), steps)


def compare(walkers, ndim, steps, target):
    with scratch() as folder:
        backends = {
            "memory": emcee.backends.Backend(),
            "HDFBackend": emcee.backends.HDFBackend(folder / "run.h5"),
            "tracestore": Backend(ZarrTrace(folder / "run")),
        }
        times = {name: seconds(sample, b, walkers, ndim, steps) for name, b in backends.items()}
        chains = [backend.get_chain() for backend in backends.values()]
    assert all(np.array_equal(chain, chains[0]) for chain in chains)
    case = f"{walkers} walkers x {ndim} parameters x {steps} steps"
    detail = ", ".join(f"{name} {time:.2f} s" for name, time in times.items())
    speed_up = times["HDFBackend"] / times["tracestore"]
    report(f"{case}, speed against HDFBackend", speed_up, at_least=target, detail=detail)
    report(f"{case}, time against memory", times["tracestore"] / times["memory"])


def main(steps=5000):
    compare(32, 5, steps, target=10)
    # Here emcee's own loop over walkers takes most of the time, whatever the backend.
    compare(500, 20, steps // 2, target=None)
