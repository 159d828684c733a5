"""Which variables a posterior predictive returns, takes from the posterior, and draws anew.

The rules are PyMC's, and so are the functions that apply them.
"""

import xarray as xr
from pymc import Model
from pymc.sampling import forward
from pytensor.graph.fg import FunctionGraph

from tracestore.adapter import unkept
from tracestore.samplers.pymc.options import Names, listed


def roles(
    model: Model,
    groups: dict[str, xr.Dataset],
    var_names: Names,
    sample_vars: Names,
    freeze_vars: Names,
) -> tuple[list[str], list[str], list[str]]:
    """The variables to return, the free ones to draw anew, and the deterministics to freeze."""
    posterior, empty, absent = groups["posterior"], xr.Dataset(), unkept(groups["posterior"])
    stored = {v.name: v for v in (*model.free_RVs, *model.deterministics) if v.name in posterior}
    drawable = [v.name for v in (*model.basic_RVs, *model.deterministics)]
    sampled = listed("sample_vars", sample_vars, drawable)
    frozen = listed("freeze_vars", freeze_vars, [name for name in stored if name not in sampled])
    returned = sampled if var_names is None else listed("var_names", var_names, model.named_vars)
    if var_names is None and sample_vars is None:
        fitted = [model[name] for name in groups.get("observed_data", empty) if name in model]
        following = forward.observed_dependent_deterministics(model, fitted)
        returned = list(dict.fromkeys(v.name for v in (*model.observed_RVs, *fitted, *following)))
    free = {rv.name: rv for rv in model.free_RVs}
    kept = [rv for name, rv in free.items() if name in stored and name not in sampled + frozen]

    constants = groups.get("constant_data", empty)
    coords = {str(k): v.values for each in (constants, posterior) for k, v in each.coords.items()}
    data = {str(name): values.values for name, values in constants.items()}
    unchanged = forward._build_constant_data(data, coords, model)
    seeds, random, known = {model[name] for name in sampled}, {*model.basic_RVs}, {*stored.values()}
    volatile = forward._compute_volatile_vars(
        FunctionGraph(outputs=[*(model[name] for name in returned), *kept], clone=False),
        vars_in_trace=known,
        rvs=random,
        constant_data=unchanged,
        volatile_vars=seeds,
        freeze_vars={*kept, *(model[name] for name in frozen)},
    )
    forward._maybe_warn_implicit_freeze(
        auto_frozen=kept,
        volatile_closure=volatile,
        volatile_vars=seeds,
        rv_set=random,
        vars_in_trace_set=known,
        constant_data=unchanged,
        model=model,
        trace_coords=coords,
    )
    return (
        returned,
        [name for name in free if name in sampled or not (name in stored or name in absent)],
        [name for name, v in stored.items() if name not in free and v not in volatile],
    )
