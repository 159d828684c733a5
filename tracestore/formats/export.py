"""`ts.export`: a run in another tool's format."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import dask
import xarray as xr

from tracestore._utils.scheduling import on_threads
from tracestore._utils.sizes import parse_memory
from tracestore.api.opening import RunLike
from tracestore.errors import InvalidInputError, RunExistsError
from tracestore.formats.exporters.netcdf import write_netcdf
from tracestore.formats.exporters.table import write_csv, write_parquet, write_posterior
from tracestore.formats.exporters.weight_files import write_safetensors
from tracestore.formats.exporters.weighted_chains import Files, chain_files, dead_birth_files
from tracestore.formats.importers.chain_files.roots import DEAD, LIVE
from tracestore.formats.staging import new_file, refuse_existing, refuse_overlap
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.backends import Location, Options, PathLike, location, shared_locations
from tracestore.store.read.origins import run_of

_WRITERS = {
    "netcdf": write_netcdf,
    "csv": write_csv,
    "parquet": write_parquet,
    "posterior": write_posterior,
}
# Formats of several files, each with the endings of any that its readers would take along.
_SETS: dict[str, tuple[Callable[[DrawSet, int], Files], str]] = {
    "getdist": (partial(chain_files, is_cobayas=False), r"_\d+\.txt"),
    "cobaya": (partial(chain_files, is_cobayas=True), r"\.\d+\.txt"),
    "dead-birth": (dead_birth_files, f"({DEAD}|{LIVE})"),
}
_FORMATS = *_WRITERS, "safetensors", *_SETS
_SUFFIXES = {".nc": "netcdf", ".csv": "csv", ".parquet": "parquet", DEAD: "dead-birth"}


def export(
    path: RunLike,
    destination: PathLike,
    *,
    format: str | None = None,
    overwrite: bool = False,
    memory: int | str = "256MB",
    storage_options: Options = None,
) -> Location:
    """Write a run for another tool. A file appears whole or not at all.

    Args:
        path: A run, an archive, a trace or a tree.
        destination: The file or folder. For the last three formats, how their files' names start.
        format: `"netcdf"` (all groups), `"csv"`, `"parquet"`, `"posterior"` (a CSV for R),
            `"safetensors"` (a folder with a file a draw), `"getdist"`, `"cobaya"` or
            `"dead-birth"`. By default the destination's ending decides:
            `.nc`, `.csv`, `.parquet` or `_dead-birth.txt`.
        overwrite: Replace what is there.
        memory: The budget for the draws that are held at once.
        storage_options: For a URL, as in `ZarrTrace`.

    Returns:
        The file or the root, which `ts.convert` reads back.

    Raises:
        RunExistsError: The destination exists.
        InvalidInputError: The format is unknown, or cannot hold these draws.

    Example:
        >>> import numpy as np, tracestore as ts
        >>> with ts.ZarrTrace("run").writer() as writer:
        ...     writer.extend({"x": np.arange(5.0)})
        >>> ts.export("run", "run.nc").name
        'run.nc'
    """
    if isinstance(path, xr.DataTree):
        origin, place = run_of(path), location(destination, storage_options)
    else:
        origin, place = shared_locations(path, destination, options=storage_options)
    format, budget = _checked_format(format, place), parse_memory(memory)
    if format in _WRITERS:
        _check_place(origin, place, overwrite, destination)
    elif not isinstance(place, Path):
        raise InvalidInputError(f"{place}: {format} files are written to a local folder only.")
    source = path if isinstance(path, xr.DataTree) else origin or path
    draws = DrawSet.of(source, loads_moments=format == "netcdf")
    with draws, dask.config.set(scheduler=on_threads):
        if isinstance(place, Path) and format in _SETS:
            root = place.with_name(re.sub(rf"({DEAD}|\.txt|\.paramnames)$", "", place.name))
            files_of, endings = _SETS[format]
            _write_set(files_of(draws, budget), endings, root, origin, overwrite)
            return root
        if isinstance(place, Path) and format == "safetensors":
            if origin:
                refuse_overlap(origin, place, may_lie_inside=True)
            write_safetensors(draws, place, budget, overwrite)
            return place
        with new_file(place, overwrite) as built:
            _WRITERS[format](draws, built, budget)
    return place


def _checked_format(format: str | None, place: Location) -> str:
    known = ", ".join(_FORMATS)
    if format is None:
        for suffix, found in _SUFFIXES.items():
            if str(place).lower().endswith(suffix):
                return found
        raise InvalidInputError(
            f"{place} must end in .nc, .csv or .parquet, or come with a format: {known}. "
            "For a zip, use ts.archive."
        )
    if format not in _FORMATS:
        raise InvalidInputError(f"format={format!r} is not one of: {known}.")
    return format


def _check_place(
    origin: Location | None, place: Location, overwrite: bool, given: PathLike = ""
) -> None:
    if origin:
        refuse_overlap(origin, place, may_lie_inside=True)
    refuse_existing(place, overwrite, given)


def _write_set(
    files: Files, endings: str, root: Path, origin: Location | None, overwrite: bool
) -> None:
    """No file takes its place until all are written. Then those of an earlier export go."""
    places = {root.with_name(root.name + ending): write for ending, write in files.items()}
    siblings = [*root.parent.iterdir()] if root.parent.is_dir() else []
    stale = set()
    for each in siblings:  # GetDist would read these as chains, and they are no earlier export's
        found_as = re.fullmatch(re.escape(root.name) + r"(_\d+)?\.txt", each.name)
        if found_as and (not found_as[1] or each.with_suffix(".paramnames").exists()):
            raise RunExistsError(f"{each} would be read with these files. Choose another root.")
    for _, pattern in _SETS.values():
        found = {
            each for each in siblings if re.fullmatch(re.escape(root.name) + pattern, each.name)
        }
        if found and pattern != endings:
            raise RunExistsError(
                f"{min(found)} is of another format, and would be read with these files' names. "
                "Choose another root."
            )
        stale |= found
    for place in [*places, *stale]:
        _check_place(origin, place, overwrite)
    with ExitStack() as pending:
        for place, write in places.items():
            write(pending.enter_context(new_file(place, overwrite)))
    for place in stale - places.keys():
        place.unlink()
