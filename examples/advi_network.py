"""PyMC: ADVI draws of a network with its activations, then its posterior predictive.

The data are synthetic. On Linux the whole process is capped at 2 GB.
"""

import resource
import time

import numpy as np
import pymc as pm
import pytensor
from _common import arguments, print_peak_memory
from dask.utils import format_bytes

import tracestore as ts
from tracestore.samplers.pymc import posterior_predictive, sample_approx

options = arguments(__doc__, "advi")
ROWS, STEPS, DRAWS = (2000, 600, 20) if options.small else (19_229, 1500, 5000)
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
pytensor.config.floatX = "float32"

rng = np.random.default_rng(0)
x = rng.normal(size=(ROWS, 65)).astype("f4")
y = (np.tanh(x @ rng.normal(size=(65, 20)) / 8) @ rng.normal(size=(20, 7))).argmax(axis=1)

with pm.Model():
    layer = pm.Data("x", x)
    for number, shape in enumerate([(65, 20), (20, 20), (20, 7)]):
        start = (0.1 * rng.normal(size=shape)).astype("f4")
        output = layer @ pm.Normal(f"w{number}", shape=shape, initval=start)
        layer = pm.Deterministic(f"act{number}", pm.math.tanh(output) if number < 2 else output)
    pm.Categorical("y", logit_p=layer, observed=y)

    narrow = {f"w{number}": np.full(size, 0.01) for number, size in enumerate([1300, 400, 140])}
    adam = pm.adam(learning_rate=0.01)
    approx = pm.fit(STEPS, start_sigma=narrow, obj_optimizer=adam, random_seed=0, progressbar=False)
    started = time.perf_counter()
    trace = ts.ZarrTrace(options.path, overwrite=True)
    idata = sample_approx(approx, DRAWS, trace=trace, random_seed=0)
    print(f"Stored {format_bytes(idata.posterior.nbytes)} in {time.perf_counter() - started:.0f} s")

    started = time.perf_counter()
    ts.save(trace, "posterior_predictive", posterior_predictive(idata, random_seed=0))

agreement = float((ts.open(trace)["posterior_predictive/y"] == y).mean())
print(
    f"Predicted in {time.perf_counter() - started:.0f} s: {agreement:.0%} equal the observed class"
)
print_peak_memory()
