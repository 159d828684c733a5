"""PyMC's arguments as our functions take them, or refused by name."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import xarray as xr
from pymc.pytensorf import resolve_backend_compile_kwargs
from pytensor.compile.mode import get_mode
from pytensor.link.basic import JITLinker
from pytensor.link.numba.linker import NumbaLinker

from tracestore import api
from tracestore._utils.aliases import Json, Named
from tracestore.adapter import run_of
from tracestore.api.opening import RunLike
from tracestore.errors import InvalidInputError, TraceError
from tracestore.samplers.pymc.functions import CompileMode
from tracestore.stats.aliases import Groups

type Names = str | Iterable[str] | None


class Source(NamedTuple):
    """Draws that are lazy or in a run. PyMC is left to deal with any others."""

    tree: xr.DataTree | None  # the one to extend
    groups: Groups
    run: RunLike | None

    @classmethod
    def of(cls, given: object) -> "Source | None":
        if isinstance(given, str | os.PathLike):
            given = api.open(given)
        if isinstance(given, xr.DataTree) and not (given.is_leaf and given.data_vars):
            tree, groups = given, {name: node.to_dataset() for name, node in given.children.items()}
            if "posterior" not in groups:
                raise InvalidInputError(f"There is no posterior among the groups {list(groups)}.")
        elif isinstance(given, xr.DataTree | xr.Dataset):
            dataset = given.to_dataset() if isinstance(given, xr.DataTree) else given
            tree, groups = None, {"posterior": dataset}
        else:
            return None
        posterior = groups["posterior"]
        if any(variable.chunks is not None for variable in posterior.variables.values()):
            return cls(tree, groups, run_of(posterior))
        with suppress(TraceError):  # loaded draws outlive their run
            if (run := run_of(posterior)) is not None:
                return cls(tree, groups, run)
        return None


def listed(option: str, names: Names, allowed: Iterable[str]) -> list[str]:
    names = [names] if isinstance(names, str) else names
    chosen = [] if names is None else list(dict.fromkeys(names))
    if unknown := [name for name in chosen if name not in allowed]:
        raise InvalidInputError(f"{option} has {unknown}. Choose among {list(allowed)}.")
    return chosen


def only(option: str, given: Named | None, allowed: Iterable[str]) -> Json:
    if others := sorted(set(given or ()) - set(allowed)):
        raise InvalidInputError(
            f"{option} has {others}, which cannot be honoured here. It may have {list(allowed)}."
        )
    return dict(given or {})


def check_sample_dims(sample_dims: Sequence[str] | None) -> None:
    if sample_dims is not None and list(sample_dims) != ["chain", "draw"]:
        raise InvalidInputError(
            f"sample_dims={sample_dims!r} cannot be honoured, as a run has chains and draws. "
            "Choose some with idata.sel or idata.isel, or call PyMC's own function."
        )


def mode_of(backend: str | None, compile_kwargs: Json | None) -> CompileMode:
    given = only("compile_kwargs", compile_kwargs, ["mode"])
    mode = resolve_backend_compile_kwargs(backend, given).get("mode")
    linker = get_mode(mode).linker
    if mode is not None and isinstance(linker, JITLinker) and not isinstance(linker, NumbaLinker):
        named = f"backend={backend!r}" if backend else "The mode in compile_kwargs"
        raise InvalidInputError(
            f'{named} cannot be honoured, as each draw has a NumPy generator. Use "numba" or "c".'
        )
    return mode
