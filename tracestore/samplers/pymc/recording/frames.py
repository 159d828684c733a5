"""The arguments of a running `pm.sample`, which tells a trace neither its seed nor its cores."""

import ctypes
import inspect
import multiprocessing
import sys
from contextlib import suppress
from traceback import walk_stack
from types import FrameType

from pytensor.compile.mode import get_mode
from pytensor.link.jax.linker import JAXLinker

from tracestore._utils.aliases import Named
from tracestore.errors import InvalidInputError
from tracestore.samplers._pymc_link import is_pymc_sample


def _frame() -> FrameType:
    for frame, _ in walk_stack(sys._getframe(1)):
        if is_pymc_sample(frame):
            return frame
    raise InvalidInputError("init_trace is for pm.sample. Use pm.sample(trace=trace).")


def arguments() -> Named:
    """With the defaults that it has filled in so far, and its other local variables."""
    return dict(_frame().f_locals)


def set_argument(name: str, value: object) -> None:
    """As a debugger would. The caller's own objects stay as they are."""
    frame = _frame()
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # where f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def fork_if_unguarded(call: Named) -> None:
    """Workers that are not forked would run a script without a `__main__` guard all over again."""
    is_jax = isinstance(get_mode(call["compile_kwargs"].get("mode")).linker, JAXLinker)
    if sys.platform != "linux" or is_jax or call["mp_ctx"].get_start_method() == "fork":
        return
    with suppress(OSError, TypeError):  # a notebook or a prompt has no script to run again
        if "__main__" not in inspect.getsource(sys.modules["__main__"]):
            set_argument("mp_ctx", multiprocessing.get_context("fork"))
