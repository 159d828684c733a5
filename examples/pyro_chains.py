"""Pyro: a regression on four parallel chains, and a model of 100 sites of 100 values."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import pyro
import pyro.distributions as dist
import torch
from _common import arguments, print_peak_memory

from tracestore import ZarrTrace
from tracestore.samplers.pyro import MCMC


def regression(x: torch.Tensor, y: torch.Tensor) -> None:
    beta = pyro.sample("beta", dist.Normal(0, 1).expand([3]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(1))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def many_sites() -> None:
    for site in range(100):
        pyro.sample(f"site{site}", dist.Normal(torch.zeros(100), 1).to_event(1))


class TimedHMC(pyro.infer.HMC):
    seconds, first_call = 0.0, None

    def sample(self, params: Any) -> Any:
        started = time.perf_counter()
        self.first_call = self.first_call or started
        params = super().sample(params)
        self.seconds += time.perf_counter() - started
        return params


@contextmanager
def watched() -> Iterator[None]:
    """Print the most open files and shared memory files in each half of a run."""
    seen, stop, me = [], threading.Event(), psutil.Process()

    def look() -> None:
        while not stop.wait(0.2):
            files = [
                each.info["num_fds"] or 0
                for each in psutil.process_iter(["ppid", "num_fds"])
                if me.pid in (each.pid, each.info["ppid"])
            ]
            seen.append((max(files), len(list(Path("/dev/shm").glob("torch*")))))

    threading.Thread(target=look, daemon=True).start()
    yield
    stop.set()
    for name, half in (("first", seen[: len(seen) // 2]), ("second", seen[len(seen) // 2 :])):
        files, shared = map(max, zip((0, 0), *half, strict=True))
        print(
            f"In the {name} half: at most {files} open files a process, {shared} in shared memory"
        )


if __name__ == "__main__":
    options = arguments(__doc__, "pyro")
    warmup, draws, long = (30, 30, 30) if options.small else (1000, 4000, 10_000)
    pyro.set_rng_seed(0)
    x = torch.randn(200, 3)
    y = x @ torch.tensor([1.0, -2.0, 0.5]) + 0.3 * torch.randn(200)
    trace = ZarrTrace(options.path / "regression", overwrite=True)
    kernel = pyro.infer.NUTS(regression, jit_compile=True, ignore_jit_warnings=True)
    mcmc = MCMC(kernel, draws, warmup, num_chains=4, trace=trace)
    with watched():
        mcmc.run(x, y)
    mcmc.summary()
    print_peak_memory("Peak memory of a chain's process", children=True)

    fixed = {"step_size": 0.1, "num_steps": 3, "adapt_step_size": False, "adapt_mass_matrix": False}
    timed = TimedHMC(many_sites, jit_compile=not options.small, ignore_jit_warnings=True, **fixed)
    with watched():
        MCMC(timed, long, 0, trace=ZarrTrace(options.path / "sites", overwrite=True)).run()
        total = time.perf_counter() - timed.first_call
    print(
        f"Recording took {total / timed.seconds - 1:.1%} of the {timed.seconds:.0f} s of sampling"
    )
    print_peak_memory()
