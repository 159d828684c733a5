"""nutpie. Its draws pass through a small store of its own, and into the run, while it samples."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr

from tracestore._utils.aliases import Json
from tracestore.adapter import Run, Start, ZarrTrace, check_counts, kept_as, saves_warmup
from tracestore.adapter.seams import SEED, SeamedChain, seed_of
from tracestore.adapter.starts import has_start
from tracestore.errors import InvalidInputError, _needs_extra

with _needs_extra("nutpie"):
    import nutpie

    from tracestore.samplers.nutpie.calls import Job, run_calls
    from tracestore.samplers.nutpie.compiled import can_start_anywhere, probe_of, variable_names

__all__ = ["sample"]

_EVENTS = "nutpie's store has them as lists of events, and a run has a row for each draw"
# Each with the value that asks for nothing, and why no other can be honoured.
_REFUSED = {
    "blocking": (True, "this call moves the draws into the run"),
    "return_raw_trace": (False, "the result is the run's tree"),
    "zarr_store": (None, "the draws go to the trace"),
    "store_divergences": (False, _EVENTS),
    "store_mass_matrix": (False, _EVENTS),
}


def sample(
    model: Any,
    *,
    trace: ZarrTrace,
    chains: int = 4,
    seed: int | None = None,
    save_warmup: bool = True,
    compile_kwargs: Json | None = None,
    **options: Any,
) -> xr.DataTree:
    """`nutpie.sample` into a run. With `resume="continue"`, chains go on from their last draws.

    Args:
        model: A compiled nutpie model, or a PyMC model, whose data are then stored too.
        trace: Where the draws go.
        chains, seed, save_warmup: As in nutpie.
        compile_kwargs: For `nutpie.compile_pymc_model`, if the model is PyMC's.
        options: `draws`, `tune`, `cores` and nutpie's other arguments. `blocking=False`,
            `return_raw_trace`, `zarr_store`, `store_divergences` and `store_mass_matrix` are
            refused.

    Returns:
        The lazy tree of `ts.open`.

    Raises:
        InvalidInputError: An option cannot be honoured, the trace has `resume=True`, or the run
            has another model, data, seed or settings.
        RunExistsError, ChainBusyError, WriteError: As for `ZarrTrace.writer`.

    Example:
        >>> import pymc as pm
        >>> import tracestore as ts
        >>> from tracestore.samplers.nutpie import sample
        >>> with pm.Model() as model:
        ...     x = pm.Normal("x")
        >>> idata = sample(model, draws=100, seed=1, trace=ts.ZarrTrace("run"), progress_bar=False)
        >>> idata.posterior["x"].shape
        (4, 100)
    """
    check_counts(trace, chains=(chains, 1), draws=(options.get("draws"), 1))
    check_counts(trace, tune=(options.get("tune"), 0), cores=(options.get("cores"), 1))
    for name, (usual, reason) in _REFUSED.items():
        if bool(value := options.pop(name, usual)) != bool(usual):
            raise InvalidInputError(f"{name}={value!r} cannot be honoured: {reason}. Leave it out.")
    settings = trace.settings
    if settings.resume != "continue":  # a refusal should cost no compilation
        Run(trace, "nutpie", chains=chains, draws=None, resumes_from="last draw", start=None)
    compiled, fit, start = model, None, None
    if hasattr(model, "observed_RVs"):
        from tracestore.samplers.pymc.fit import Fit

        fit = Fit(trace, model, idata_kwargs={})
        start = fit.start(chains)
        compiled = nutpie.compile_pymc_model(model, **compile_kwargs or {})
    elif has_start(trace):
        raise InvalidInputError(
            "start_from needs the PyMC model itself, as a compiled one cannot unconstrain a draw."
        )
    if settings.resume and not can_start_anywhere(compiled):
        raise InvalidInputError(
            "nutpie cannot begin a chain of a Stan model at a given draw. Leave out resume, or "
            "use tracestore.samplers.stan."
        )
    if settings.keep:
        kept_as(trace, variable_names(compiled))
    job = _job(compiled, seed_of(trace, seed), options, settings.memory, start)
    given = {n: x for n, x in job.options.items() if n != "cores" and not n.startswith("progress")}
    identity = {SEED: job.seed, "tune": job.tune, **given}
    identity["save_warmup"] = saves_warmup(trace, save_warmup)
    if fit:
        job = replace(job, stored=fit.uncentred_block)
    stat_dims = {name: ["unconstrained_parameter"] for name in job.wide_stats}
    transformed = [name for name in compiled.reparameterized_names or () if name.endswith("__")]
    moved = transformed if options.get("store_unconstrained") else []
    begin = fit.begin if fit else partial(Run, trace)
    run = begin(
        "nutpie",
        chains=chains,
        draws=job.draws,
        warmup=job.tune,
        save_warmup=save_warmup,
        identity=identity,
        probes=[probe_of(compiled, job.seed)] if can_start_anywhere(compiled) else [],
        coords=compiled.coords,
        dims={**(compiled.dims or {}), **stat_dims},
        attrs={"random_seed": job.seed, "tuning_steps": job.tune},
        groups={"unconstrained_posterior": {name: name for name in moved}},
        resumes_from="last draw",
        concurrent=chains,
        start=start,
    )
    if fit:
        fit.store_data(run)
    with ExitStack() as held:
        scratch = held.enter_context(run.scratch())
        own = [SeamedChain(held.enter_context(run.writer(n)), n) for n in range(chains)]
        # One call for all chains shows nutpie's own bar.
        shows = options.get("progress_bar", True) and any(map(job.origin, own))
        advance = held.enter_context(run.progress(shows))
        advance(sum(each.writer.n_warmup + each.writer.n_draws for each in own), skipped=True)
        run_calls(job, own, options.get("cores") or os.cpu_count() or 1, scratch, advance)
    run.separate_groups()
    return fit.finish(run, shows_warmup=True) if fit else run.tree()


def _job(compiled: Any, seed: Any, options: Json, memory: int, start: Start | None) -> Job:
    """nutpie's default lengths depend on the sampler and on its adaptation."""
    kinds = {"mclmc": nutpie._lib.PyMclmcSettings}
    kind = kinds.get(options.get("sampler", ""), nutpie._lib.PyNutsSettings)
    adaptations = {"low_rank": kind.LowRank, "flow": kind.Flow}
    usual = adaptations.get(options.get("adaptation", ""), kind.Diag)(0).as_dict()["settings"]
    given = {name: value for name, value in options.items() if value is not None}
    tune = given.pop("tune", given.pop("num_tune", usual["num_tune"]))
    draws = given.pop("draws", given.pop("num_draws", usual["num_draws"]))
    return Job(compiled, tune, draws, seed, given, memory, start)
