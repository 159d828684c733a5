"""`pm.sample` with a trace, for each of its samplers."""

import os
from collections.abc import Callable, Sequence
from multiprocessing.context import BaseContext
from typing import Any, Literal

import pymc as pm
import xarray as xr
from pymc import Model
from pymc.backends import TraceOrBackend
from pymc.backends.base import MultiTrace
from pymc.initial_point import StartDict
from pymc.step_methods.compound import BlockedStep, CompoundStep
from pymc.util import RandomState
from rich.theme import Theme

from tracestore._utils.aliases import Json
from tracestore.adapter import ZarrTrace
from tracestore.errors import InvalidInputError
from tracestore.samplers.pymc.fit import DENSITIES
from tracestore.samplers.pymc.options import only
from tracestore.samplers.pymc.recording import sampling

_IDATA_KWARGS = ("coords", "dims", "include_transformed", "save_warmup", *DENSITIES)


def sample(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    random_seed: RandomState = None,
    progressbar: bool | str = True,
    progressbar_theme: Theme | str | None = None,
    quiet: bool = False,
    step: BlockedStep | CompoundStep | Sequence[BlockedStep | CompoundStep] | None = None,
    var_names: Sequence[str] | None = None,
    nuts_sampler: Literal["pymc", "nutpie", "numpyro", "blackjax"] | None = None,
    initvals: StartDict | Sequence[StartDict | None] | None = None,
    init: str = "auto",
    jitter_max_retries: int = 10,
    n_init: int = 200_000,
    trace: ZarrTrace | TraceOrBackend | None = None,
    discard_tuned_samples: bool = True,
    compute_convergence_checks: bool = True,
    keep_warning_stat: bool = False,
    return_inferencedata: bool = True,
    idata_kwargs: Json | None = None,
    nuts_sampler_kwargs: Json | None = None,
    callback: Callable[..., object] | None = None,
    mp_ctx: BaseContext | str | None = None,
    blas_cores: int | Literal["auto"] | None = "auto",
    model: Model | None = None,
    backend: str | None = None,
    compile_kwargs: Json | None = None,
    **kwargs: Any,
) -> xr.DataTree | MultiTrace | ZarrTrace:
    """`pm.sample`, which here refuses by name what a trace cannot honour.

    Args:
        draws: Kept draws a chain. More than the run has extend it.
        chains: On resume, the default is the run's number.
        random_seed: A resume needs the same.
        var_names: The variables to store. The default is all.
        nuts_sampler: `"pymc"`, the default with a trace, `"numpyro"`, `"blackjax"` or `"nutpie"`.
        trace: A `ZarrTrace`. Without one this is `pm.sample` itself, in memory.
        discard_tuned_samples: Hide warm-up from the returned tree. The trace decides whether it is
            stored.
        compute_convergence_checks: Have PyMC check the stored draws at the end.
        keep_warning_stat: Refused, as that stat holds Python objects.
        return_inferencedata: With False, return the trace.
        idata_kwargs: `log_likelihood` and `log_prior` are stored after the last draw. It may also
            have `coords`, `dims`, `include_transformed` and `save_warmup`.
        callback: Called after each draw. Its `trace` has only `chain`, `varnames` and a length.
        model, backend, compile_kwargs: What is compiled and how, as in `pm.sample`.
        tune, step, nuts_sampler_kwargs: How chains adapt and move, as in `pm.sample`.
        initvals, init, jitter_max_retries, n_init: How they start, as in `pm.sample`.
        cores, mp_ctx, blas_cores: The workers and their threads, as in `pm.sample`.
        progressbar, progressbar_theme, quiet: What PyMC shows, as in `pm.sample`.
        kwargs: For the step methods, such as `target_accept`.

    Returns:
        The run's lazy tree, or with `return_inferencedata=False` the trace.

    Raises:
        InvalidInputError: An argument cannot be honoured, or a resume has another model, data, seed
            or settings than the run.
        RunExistsError, ChainBusyError, WriteError: As for `ZarrTrace.writer`.

    Example:
        >>> import pymc as pm
        >>> import tracestore as ts
        >>> from tracestore.samplers.pymc import sample
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("mu"), observed=[0.3, -0.1])
        >>> trace = ts.ZarrTrace("run", resume=True)
        >>> idata = sample(20, tune=20, chains=1, model=model, trace=trace, quiet=True)
        >>> idata.posterior["mu"].shape
        (1, 20)
    """
    call = dict(locals())
    call |= call.pop("kwargs")
    if not isinstance(trace, ZarrTrace):
        if isinstance(trace, str | os.PathLike):
            raise InvalidInputError(f"trace is a path. Give ts.ZarrTrace({os.fspath(trace)!r}).")
        return pm.sample(**call)
    if keep_warning_stat:
        raise InvalidInputError("keep_warning_stat cannot be honoured: a run stores no objects.")
    if nuts_sampler in (None, "pymc"):
        only("idata_kwargs", idata_kwargs, _IDATA_KWARGS)
    try:
        return pm.sample(**call)
    except BaseException:
        sampling.abandon()
        raise
