"""dask.distributed: chains as tasks that resume when retried, and analysis on the workers."""

from typing import Any

import jax
import jax.numpy as jnp
from _common import arguments, print_peak_memory
from distributed import Client, LocalCluster

import tracestore as ts
from tracestore.samplers.jax import sample

CHAINS = 4


def run_chain(path: Any, chain: int, size: int) -> None:
    def step(key: Any, x: Any) -> tuple[Any, None]:
        return 0.6 * x + 0.8 * jax.random.normal(key, x.shape), None

    trace = ts.ZarrTrace(path, chains=CHAINS, resume=True, memory="64MB")
    sample(
        step,
        jnp.zeros(size),
        0,
        draws=1000,
        warmup=50,
        chain=chain,
        trace=trace,
        progress_bar=False,
    )


def log_likelihood(key: Any, draw: Any, y: Any) -> dict[str, Any]:
    return {"y": jax.scipy.stats.norm.logpdf(y, 0.05 * draw["x"][0])}


if __name__ == "__main__":
    options = arguments(__doc__, "cluster")
    path, size = options.path.absolute(), 10 if options.small else 20_000
    local = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**local) as cluster, Client(cluster) as client:
        client.gather([client.submit(run_chain, path, chain, size) for chain in range(CHAINS)])
        idata = ts.open(path)
        print(ts.summary(idata).head(3))
        lazy = ts.predict(idata, log_likelihood, observations=jnp.linspace(-2, 2, size))
        ts.save(path, "log_likelihood", lazy, overwrite=True)
        print(f"elpd_loo: {ts.loo(path).elpd:.1f}")
        print("Archived to", ts.archive(path, path.with_suffix(".zip"), overwrite=True))
    print_peak_memory("Peak memory of the client")
