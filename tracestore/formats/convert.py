"""`ts.convert`: another tool's output as a run."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import h5py
import xarray as xr

from tracestore._utils.aliases import Named
from tracestore._utils.sizes import parse_memory
from tracestore.api import open as open_tree
from tracestore.errors import DamagedRunError, InvalidInputError, RunNotFoundError, TraceError
from tracestore.formats.importers import limits
from tracestore.formats.importers.arrays.emcee_hdf5 import read_emcee
from tracestore.formats.importers.arrays.trees import read_tree, write_tree
from tracestore.formats.importers.arrays.weight_files import SUFFIX, read_safetensors
from tracestore.formats.importers.arrays.zarr_stores import read_zarr, read_zipped_zarr
from tracestore.formats.importers.chain_files.coda import find_files, read_coda
from tracestore.formats.importers.chain_files.cosmosis import cosmosis_log
from tracestore.formats.importers.chain_files.dead_points import read_dead_points
from tracestore.formats.importers.chain_files.logs import read_logs
from tracestore.formats.importers.chain_files.phylogenetic_logs import phylogenetic_log
from tracestore.formats.importers.chain_files.roots import DEAD, LIVE, files_of
from tracestore.formats.importers.chain_files.weighted_chains import weighted_log
from tracestore.formats.importers.importing import Import
from tracestore.formats.importers.parsing.text_files import TextFile
from tracestore.formats.importers.stan.posteriordb import read_posteriordb
from tracestore.formats.importers.stan.stan_csv import is_stan, read_stan
from tracestore.formats.importers.stan.stan_groups import Names, StanGroups
from tracestore.formats.importers.tables.arrow_files import is_arrow
from tracestore.formats.importers.tables.table import read_tables
from tracestore.formats.staging import new_run, refuse_overlap
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.backends.paths import Location, Options, PathLike, location, shared_locations
from tracestore.store.backends.scratch import NO_ROOM
from tracestore.store.backends.sources import PRIVATE
from tracestore.store.backends.storage import folder_at, locate

_UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save the sheet as CSV."),
    **dict.fromkeys((".rds", ".rdata", ".rda"), "In R, use write.csv(posterior::as_draws_df(x))."),
    **dict.fromkeys((".tar", ".tar.gz", ".tgz", ".bz2", ".xz", ".zst", ".7z"), "Unpack it first."),
}


def convert(
    source: PathLike | Sequence[PathLike] | xr.DataTree,
    path: PathLike,
    *,
    group: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    memory: int | str = "256MB",
    progress: bool | None = False,
    storage_options: Options = None,
    log_likelihood: Names | bool = None,
    posterior_predictive: Names = None,
    predictions: Names = None,
    observed_data: Named | None = None,
    constant_data: Named | None = None,
    predictions_constant_data: Named | None = None,
    coords: Named | None = None,
    dims: Named | None = None,
) -> xr.DataTree:
    """Import draws into a new run, which appears whole or not at all, and open it.

    Args:
        source: Stan CSV files, tables (text, Parquet or Feather) or another program's logs, with
            text gzipped or not; or one netCDF file, Zarr store, emcee HDF5 file or posteriordb
            zip; or safetensors files, or a folder of them or of a trainer's checkpoints; or any
            tree, lazy or cut, or a run or an archive.
        path: The new run's folder or URL.
        group: Which run of an emcee file that holds several.
        columns: What a table's columns are for, where their names mislead. By a column's or a
            variable's name: "variable", "stat", "chain", "draw", "warmup", "weight", "log_weight"
            or "skip". The tree's `attrs["import_notes"]` says what each was taken for.
        encoding: That of text files, such as `"cp1252"`. UTF-8 and UTF-16 need none.
        overwrite, memory, progress, storage_options: As in `ts.restore`.
        log_likelihood, posterior_predictive, predictions: For Stan, generated quantities that go
            to the group of that name: one, a list, or a dict that renames them.
        observed_data, constant_data, predictions_constant_data: For Stan, a dict of arrays.
        coords, dims: For Stan, labels by dimension, and dimension names by variable.

    Returns:
        The lazy tree of `ts.open`.

    Raises:
        InvalidInputError: The source cannot be read as draws, or is ambiguous.
        RunNotFoundError: There is nothing at `source`.
        RunExistsError: Something is at `path`.

    Example:
        >>> from pathlib import Path
        >>> import tracestore as ts
        >>> _ = Path("draws.csv").write_text("mu,w\\n0.5,2\\n0.7,1\\n")
        >>> list(ts.convert("draws.csv", "run", columns={"w": "weight"}).posterior)
        ['mu']
    """
    stan = StanGroups(
        log_likelihood=log_likelihood,
        posterior_predictive=posterior_predictive,
        predictions=predictions,
        observed_data=observed_data,
        constant_data=constant_data,
        predictions_constant_data=predictions_constant_data,
        coords=coords or {},
        dims=dims or {},
    )
    if isinstance(source, xr.DataTree | xr.Dataset):
        place = location(path, storage_options)
    elif isinstance(source, str | os.PathLike):
        source, place = shared_locations(source, path, options=storage_options)
    else:
        *source, place = shared_locations(*source, path, options=storage_options)
    import_run(source, place, group, overwrite, memory, progress, stan, columns, encoding)
    return open_tree(place)


def import_run(
    source: Any,
    place: Any,
    group: str | None,
    overwrite: bool,
    memory: int | str,
    progress: bool | None,
    stan: StanGroups | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> list[str]:
    """Returns the importer's notes."""
    place, memory, stan = location(place), parse_memory(memory), stan or StanGroups()
    if isinstance(source, xr.DataTree | xr.Dataset) or _is_run(source):
        stan.refuse_any()
        _refuse_columns(columns)
        if isinstance(source, str | os.PathLike):
            refuse_overlap(location(source), place)
        draws = DrawSet.of(source, loads_moments=True)
        with new_run(place, overwrite, draws) as built:
            write_tree(draws, built, memory, progress)
        return []
    encoding = _known_encoding(encoding)
    given = list(map(location, [source] if isinstance(source, str | os.PathLike) else source))
    given = [each for one in given for each in (files_of(one) if isinstance(one, Path) else [one])]
    limits.check_limit(place, "the number of files", len(given), limits.MAX_CHAINS)
    if not given or len(set(given)) < len(given):
        raise InvalidInputError(f"{place}: give at least one file to import, and each only once.")
    for file in given:
        if not (file.exists() if isinstance(file, Path) else folder_at(file).is_file):
            raise RunNotFoundError(f"There is nothing to import at {file}.")
        refuse_overlap(file, place)
    with new_run(place, overwrite) as built, ExitStack() as opened:
        files = [_local(each, built.parent / f"source-{n}") for n, each in enumerate(given)]
        try:
            if _is_rows(files[0]):
                texts = [TextFile(file, encoding=encoding) for file in files]
                found = _read_rows(texts, memory, built.parent, stan, columns or {})
            else:
                stan.refuse_any()
                _refuse_columns(columns)
                found = _read_arrays(files, group, memory, built.parent, opened)
            found.write(built, memory, progress, files[0])
        except InvalidInputError as error:
            error.args = (str(error).replace(str(built), str(files[0])),)
            raise
        except TraceError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            raise InvalidInputError(f"{files[0]} cannot be read as draws: {error}") from error
        stan.move(built, memory)
    return found.notes


def _local(file: Location, scratch: Path) -> Path:
    """Importers seek and read again, so a file in a bucket is fetched first."""
    if isinstance(file, Path):
        return file
    scratch.mkdir()
    with (copy := scratch / file.rpartition("/")[2]).open("wb") as stream:
        stream.writelines(folder_at(file).pieces(""))
    return copy


def _known_encoding(given: str | None) -> str:
    encoding = "utf-8" if given is None else given
    try:
        "".encode(encoding)
    except (LookupError, TypeError):
        raise InvalidInputError(f"{given!r} is not an encoding, such as 'cp1252'.") from None
    return encoding


def _refuse_columns(columns: object) -> None:
    if columns:
        raise InvalidInputError("columns is only for tables. Leave it out.")


def _is_run(source: object) -> bool:
    with suppress(RunNotFoundError, DamagedRunError):
        return isinstance(source, str | os.PathLike) and bool(locate(source))
    return False


def _start_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(4)


def _is_rows(file: Path) -> bool:
    """Whether it is text, Parquet or Feather."""
    for ending, remedy in _UNREAD.items():
        if file.name.lower().endswith(ending):
            raise InvalidInputError(f"{file} is not in a format that can be imported. {remedy}")
    if file.is_dir() or file.suffix == SUFFIX or h5py.is_hdf5(file):
        return False
    return _start_of(file) not in (b"PK\x03\x04", b"CDF\x01", b"CDF\x02")


def _read_rows(
    files: list[TextFile], memory: int, scratch: Path, stan: StanGroups, columns: Mapping[str, str]
) -> Import:
    first, is_text = files[0], not is_arrow(files[0])
    if is_text and is_stan(first, by_names=not columns):
        _refuse_columns(columns)
        return read_stan(files, memory, stan)
    stan.refuse_any()
    if not is_text or (columns and not _is_named_elsewhere(files)):
        return read_tables(files, memory, scratch, columns)
    _refuse_columns(columns)
    return (
        read_dead_points(files, memory, scratch)
        or read_logs(files, cosmosis_log, memory, scratch)
        or read_logs(files, weighted_log, memory, scratch)
        or read_logs(files, phylogenetic_log, memory, scratch)
        or read_coda(files, memory, scratch)
        or read_tables(files, memory, scratch, {})
    )


def _is_named_elsewhere(files: list[TextFile]) -> bool:
    """Whether no line names the columns, so that the files cannot be read as tables."""
    log = weighted_log(files[0])
    is_bare = log is not None and not log.above
    return is_bare or files[0].name.endswith((DEAD, LIVE)) or bool(find_files(files))


def _read_arrays(
    files: list[Path], group: str | None, memory: int, scratch: Path, opened: ExitStack
) -> Import:
    first = files[0]
    is_zarr = (first / "zarr.json").exists() or (first / ".zgroup").exists()
    if not is_zarr and (weights := read_safetensors(files)):
        return weights
    if len(files) > 1:
        raise InvalidInputError(
            f"{first} holds a whole run. Only tables and logs are imported several at once."
        )
    if first.is_dir():
        if (first / PRIVATE).exists() or not is_zarr:
            raise InvalidInputError(
                f"{first} is not another tool's Zarr store, and has no safetensors. For CSV, list "
                "the files."
            )
        return read_zarr(first, memory, scratch)
    if _start_of(first).startswith(b"PK"):
        return read_zipped_zarr(first, memory, scratch) or read_posteriordb(first)
    # As a file object, which takes no lock: one would make a live emcee writer fail.
    if is_hdf5 := h5py.is_hdf5(first):
        file = opened.enter_context(h5py.File(opened.enter_context(first.open("rb"))))
        if found := read_emcee(file, first, group, memory, scratch):
            return found
    opened.close()
    groups = xr.open_groups(first, engine="h5netcdf" if is_hdf5 else "scipy", cache=False)
    for each in groups.values():
        opened.enter_context(each)
    return read_tree(groups, first, memory, scratch)
