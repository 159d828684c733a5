"""NumPyro: `MCMC` with `trace=`."""

from tracestore.errors import _needs_extra

with _needs_extra("numpyro"):
    from tracestore.samplers._numpyro_mcmc import MCMC

__all__ = ["MCMC"]
