"""NumPyro: five sites of 365 x 3,300, in ten consecutive runs that continue one chain."""

import gc

import jax
import numpyro
import numpyro.distributions as dist
from _common import arguments, count_compiles, peak_memory, print_peak_memory
from dask.utils import format_bytes

from tracestore import ZarrTrace
from tracestore.samplers.numpyro import MCMC

options = arguments(__doc__, "sites")
DAYS, PLACES, DRAWS = (12, 30, 10) if options.small else (365, 3300, 100)


def model() -> None:
    with numpyro.plate("day", DAYS, dim=-2), numpyro.plate("place", PLACES, dim=-1):
        for site in range(5):
            numpyro.sample(f"site{site}", dist.Normal(site, 1.0))


kernel = numpyro.infer.NUTS(model, max_tree_depth=2)
trace = ZarrTrace(options.path, overwrite=True)
mcmc = MCMC(kernel, num_warmup=20, num_samples=DRAWS, trace=trace, progress_bar=False)
key, compiles = jax.random.key(0), count_compiles()
for run in range(10):
    idata = mcmc.run(key)
    mcmc.post_warmup_state = mcmc.last_state
    key = mcmc.post_warmup_state.rng_key
    gc.collect()
    print(
        f"Run {run}: {len(compiles)} compiles, {len(jax.live_arrays())} live arrays, "
        f"{len(gc.get_objects())} objects, peak {format_bytes(peak_memory())}",
        flush=True,
    )
    compiles.clear()
print(f"Posterior: {format_bytes(idata.posterior.nbytes)}, {idata.posterior.sizes['draw']} draws")
print_peak_memory()
