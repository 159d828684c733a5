"""`sample(nuts_sampler="nutpie")`: PyMC's arguments in nutpie's terms, with PyMC's seed."""

from collections.abc import Mapping
from importlib import import_module

import xarray as xr
from dask.system import CPU_COUNT
from pymc import Model
from pymc.util import get_random_generator

from tracestore import api
from tracestore._utils.aliases import Json, Named
from tracestore.adapter import ZarrTrace, kept_as
from tracestore.adapter.commits import resumed_commit
from tracestore.errors import InvalidInputError
from tracestore.samplers.pymc.fit import DENSITIES, Densities
from tracestore.samplers.pymc.options import only

# Each with the one value that nutpie can honour.
_FIXED = {
    "step": None,
    "callback": None,
    "mp_ctx": None,
    "init": "auto",
    "return_inferencedata": True,
}


def sample(trace: ZarrTrace, model: Model, call: Named, nuts: Named) -> xr.DataTree:
    """`call` has the named arguments of `pm.sample`, and `nuts` its options for the sampler."""
    adapter = import_module("tracestore.samplers.nutpie")  # by name, as it imports this package
    for name, value in _FIXED.items():
        if call[name] != value:
            raise InvalidInputError(f'{name} cannot be honoured with nuts_sampler="nutpie".')
    asked = only("idata_kwargs", call["idata_kwargs"], DENSITIES)
    densities = Densities(trace, model, asked)
    kept = kept_as(trace, [each.name for each in model.unobserved_value_vars])
    densities.require(call["var_names"], kept)
    options = _sampling_options(trace, call, nuts)
    adapter.sample(model, trace=trace, compile_kwargs=_compile_options(call), **options)
    densities.store()
    return api.open(trace)


def _sampling_options(trace: ZarrTrace, call: Named, nuts: Named) -> Json:
    own = {**(call["nuts_sampler_kwargs"] or {}), **nuts}
    cores = call["cores"] or min(4, CPU_COUNT)
    seed = int(get_random_generator(call["random_seed"]).spawn(1)[0].integers(2**30))
    begun = resumed_commit(trace)
    usual_chains = begun.chains if begun else max(2, cores)
    return {
        "draws": call["draws"],
        "tune": 1 if call["tune"] == 0 else call["tune"],
        "chains": usual_chains if call["chains"] is None else call["chains"],
        "cores": cores,
        "seed": None if call["random_seed"] is None else seed,
        "save_warmup": not call["discard_tuned_samples"],
        "progress_bar": bool(call["progressbar"]) and not call["quiet"],
        **{"maxdepth" if name == "max_treedepth" else name: value for name, value in own.items()},
    }


def _compile_options(call: Named) -> Json:
    if not isinstance(call["initvals"], Mapping | None):
        raise InvalidInputError("nutpie takes one dict of initvals, and not one for each chain.")
    if call["backend"] not in (None, "numba", "jax"):
        raise InvalidInputError(f'backend={call["backend"]!r} is not nutpie\'s "numba" or "jax".')
    given = {name: call[name] for name in ("var_names", "backend")}
    given |= {"initial_points": call["initvals"], **(call["compile_kwargs"] or {})}
    return {name: value for name, value in given.items() if value is not None}
