"""Draws and runs that the statistics tests share."""

from scipy.signal import lfilter

import tracestore as ts


def autoregressive(rng, shape, correlation):
    """Chains of shape (chain, draw, ...) with the given lag-1 autocorrelation."""
    return lfilter([1], [1, -correlation], rng.normal(size=shape), axis=1)


def write(path, posterior, stats=None, **options):
    """Store arrays of shape (chain, draw, ...) as a run, and open it."""
    chains, draws = next(iter(posterior.values())).shape[:2]
    trace = ts.ZarrTrace(path, chains=chains, draws=draws, **options)
    with trace.writer(chain=range(chains)) as writer:
        writer.extend(posterior, stats=stats)
    return ts.open(path)
