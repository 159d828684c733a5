"""A whole run as netCDF, for ArviZ."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xarray as xr
from dask.callbacks import Callback

from tracestore._utils.scheduling import cores
from tracestore.formats.netcdf_form import flattened
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.format.planner import tile
from tracestore.store.read.lazy import StoredView
from tracestore.store.read.trees import groups_of

# Shuffling gathers the zero bytes of rounded draws, which then take no room.
_COMPRESSION = {"zlib": True, "complevel": 1, "shuffle": True}


class _QuietFile(io.FileIO):
    """HDF5 cannot close a file after a failed write, and crashes at exit. So it is never told."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._noting_failure():
            while rest:
                rest = rest[super().write(rest) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error.with_traceback(None)

    def check(self, *_: Any) -> None:
        if self.failure:
            raise self.failure


def write_netcdf(draws: DrawSet, path: Path, memory: int) -> None:
    with _QuietFile(path, "w+") as file, Callback(pretask=file.check):
        try:
            _write_groups(draws.as_copy().as_tree(), file, memory)
        finally:
            file.check()


def _write_groups(tree: xr.DataTree, file: _QuietFile, memory: int) -> None:
    groups = {
        name: _in_blocks(each, memory // (4 * cores())) for name, each in groups_of(tree).items()
    }
    for name, group in flattened({"": xr.Dataset(attrs=tree.attrs), **groups}).items():
        encoding = {
            key: {**_COMPRESSION, "chunksizes": tile(each.data.chunksize, 2**18)}
            for key, each in group.data_vars.variables.items()
            if each.chunks and each.size and each.ndim
        }
        file.check()
        mode: Any = "a" if name else "w"
        group.to_netcdf(file, mode=mode, group=name or None, engine="h5netcdf", encoding=encoding)


def _in_blocks(group: xr.Dataset, block_bytes: int) -> xr.Dataset:
    """Blocks of whole stored chunks. The group is a copy, so it may be changed."""
    for variable in group.data_vars.variables.values():
        if variable.chunks and variable.size and isinstance(data := variable.data, StoredView):
            count = block_bytes // (data.itemsize * math.prod(data.stored_chunks))
            variable.data = data.rechunk(tile(data.shape, count, data.stored_chunks))
    return group
