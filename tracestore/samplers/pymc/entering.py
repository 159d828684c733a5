"""What a trace does as `pm.sample` first looks at it, before any default has been filled in."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import xarray as xr
from pymc.sampling import mcmc

from tracestore._utils.aliases import Named
from tracestore.adapter import ZarrTrace
from tracestore.adapter.commits import resumed_commit
from tracestore.errors import InvalidInputError
from tracestore.samplers.pymc import to_nutpie
from tracestore.samplers.pymc.recording import frames

_sample_in_memory = mcmc._sample_external_nuts


@dataclass
class _Diverted:
    """Takes the place of `idata_kwargs`, in a call that PyMC believes to have no trace."""

    trace: ZarrTrace
    given: Named  # the call's arguments, before PyMC has worked on them


def enter(trace: ZarrTrace) -> None:
    given = frames.arguments()
    if given["chains"] is None and (commit := resumed_commit(trace)):
        frames.set_argument("chains", commit.chains)  # or it would follow from the cores
    if given["nuts_sampler"] in ("nutpie", "numpyro", "blackjax"):
        # PyMC refuses a trace for these, and has no hook. All its other checks still apply.
        mcmc._sample_external_nuts = _sample_external_nuts
        frames.set_argument("idata_kwargs", _Diverted(trace, frames.arguments()))
        frames.set_argument("trace", None)


def _sample_external_nuts(*args: object, **options: Any) -> xr.DataTree:
    diverted = options.get("idata_kwargs")
    if not isinstance(diverted, _Diverted):
        return _sample_in_memory(*args, **options)
    trace, given, now = diverted.trace, diverted.given, frames.arguments()
    if now["kwargs"]:
        raise InvalidInputError(
            f"{sorted(now['kwargs'])} cannot be honoured with nuts_sampler="
            f"{options['sampler']!r}. Options of the sampler go in nuts={{...}}."
        )
    if options["sampler"] == "nutpie":
        return to_nutpie.sample(trace, options["model"], given, options["nuts_kwargs"])
    to_jax = import_module("tracestore.samplers.pymc.to_jax")  # which changes JAX's settings
    call = {**now, "idata_kwargs": given["idata_kwargs"]}
    return to_jax.sample(trace, options["model"], call, options["nuts_kwargs"])
