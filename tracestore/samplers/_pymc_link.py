"""What lets `pm.sample` take a `ZarrTrace`. It lies apart, so importing PyMC loads no adapter."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import FrameType, ModuleType

from tracestore.adapter import ZarrTrace
from tracestore.errors import InvalidInputError

_ADAPTER = "tracestore.samplers.pymc"

# What `pm.sample` asks of a trace once `init_trace` has run.
_FORWARDED = {"straces", "tuning_steps", "posterior", "_sampling_state", "to_inferencedata"}
_WITHOUT_TRACE = {
    "sample_smc": "Its particles are all in memory: store them with ts.convert(idata, path).",
    "fit": "Fit without it, and then call tracestore.samplers.pymc.sample_approx(approx, trace=).",
}


def link(pymc: ModuleType) -> None:
    """Make every trace an instance of the private class that `pm.sample` tests for."""
    marker = getattr(pymc.backends, "_ZarrTraceBase", None)
    if marker and not issubclass(ZarrTrace, PyMCTrace):
        ZarrTrace.__bases__ = (*ZarrTrace.__bases__, PyMCTrace, marker)
        for name, remedy in _WITHOUT_TRACE.items():
            function = getattr(pymc, name)
            refusing = _refusing_a_trace(function, remedy)
            setattr(pymc, name, refusing)
            setattr(sys.modules[function.__module__], name, refusing)  # where pickle looks for it


def link_bambi(bambi: ModuleType) -> None:
    """Its `predict` and `compute_log_likelihood` have no hook, and would load every draw."""
    for name in ("fit", "predict", "compute_log_likelihood"):
        setattr(bambi.Model, name, _handed_over(getattr(bambi.Model, name)))


def _refusing_a_trace(function: Callable[..., object], remedy: str) -> Callable[..., object]:
    @wraps(function)
    def refusing(*args: object, **options: object) -> object:
        if isinstance(options.get("trace"), ZarrTrace):
            raise InvalidInputError(f"pm.{function.__name__} cannot write to a trace. {remedy}")
        return function(*args, **options)

    return refusing


def _handed_over(method: Callable[..., object]) -> Callable[..., object]:
    @wraps(method)
    def handed_over(*args: object, **options: object) -> object:
        return import_module(f"{_ADAPTER}.bambi_calls").call(method, args, options)

    return handed_over


def is_pymc_sample(frame: FrameType) -> bool:
    """By its module and name, as `pm.sample` itself may have been wrapped or replaced."""
    module = frame.f_globals.get("__name__")
    return module == "pymc.sampling.mcmc" and frame.f_code.co_name == "sample"


class PyMCTrace:
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A failing `isinstance` reads this: the only sign of `pm.sample` before it sets chains."""
        if is_pymc_sample(sys._getframe(1)):
            import_module(f"{_ADAPTER}.entering").enter(self)
        return type(self)

    def init_trace(self, **arguments: object) -> None:
        self._pymc = import_module(f"{_ADAPTER}.recording.sampling").Sampling(self, **arguments)

    def split_warmup_groups(self) -> None:
        self._pymc.finish()

    def __getattr__(self, name: str) -> object:
        if name in _FORWARDED and "_pymc" in vars(self):
            return getattr(self._pymc, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_pymc"}
