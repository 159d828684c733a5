"""Cutting variables into blocks of parameters that fit a budget. Nothing here reads a draw."""

import itertools
import math
from collections.abc import Hashable, Iterator

import dask
import xarray as xr

from tracestore._utils.scheduling import cores
from tracestore._utils.sizes import memory_limit, parse_memory
from tracestore.stats.aliases import SampleDims
from tracestore.stats.kernels import BATCH_VALUES
from tracestore.store.backends.paths import Remote
from tracestore.store.read.lazy import selection_of

type Tile = dict[Hashable, slice]

_MEMORY_A_CORE, _FEWEST_CORES = 128_000_000, 4
# Larger blocks are no faster, and leave cores idle at the end.
LARGEST_BLOCK = 32 << 20
_MANY_FILES, _LEAST_READ, _AMPLE_READ = 256, 256 << 10, 4 << 20
FAN = 64  # files that a slab is read from, on the way through scratch space
# Reading less than this from each file costs more than that way does.
_LEAST_LOCAL_READ, _LEAST_REMOTE_READ = 64 << 10, 1 << 20
_WORTH_TRANSPOSING = 4 << 20
# Our reader fills a block in place. Others may hold it as stored, decoded and joined at once.
_OUR_COPIES, _OTHERS_COPIES, _TRANSPOSED_COPIES = 1.5, 3, 1.1
# The kernels' sorted copies, ranks, scores and spectra, for each value in a batch.
_SCRATCH_BYTES = 96
_LEAST_BATCH = 1 << 15


def budget(memory: int | str | None) -> int:
    """Bytes that an analysis may use. ArviZ's calls have no argument for it, hence the setting."""
    if memory is None:
        memory = dask.config.get("tracestore.memory", None)
    if memory is None:
        return min(_MEMORY_A_CORE * max(_FEWEST_CORES, cores()), memory_limit() // 3)
    return parse_memory(memory)


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class Geometry:
    """How a variable's parameters lie in its source, and so what is cheap to read together."""

    def __init__(
        self, variable: xr.Variable, sample_dims: SampleDims, is_transposed: bool = False
    ) -> None:
        self.sizes = {dim: size for dim, size in variable.sizes.items() if dim not in sample_dims}
        self.samples = math.prod(variable.sizes[dim] for dim in sample_dims)
        self.parameters = math.prod(self.sizes.values())
        self.itemsize = variable.dtype.itemsize
        self._is_lazy, self._stored = variable.chunks is not None, selection_of(variable)
        copies = (
            _TRANSPOSED_COPIES if is_transposed else _OUR_COPIES if self._stored else _OTHERS_COPIES
        )
        self._held = math.ceil(copies * self.itemsize)
        chunk, file = _grain(variable)
        # What one chunk of the source spans, and what one file does.
        self.grain = {dim: max(1, min(chunk.get(dim, 1), n)) for dim, n in variable.sizes.items()}
        self.file = {dim: max(1, min(file.get(dim, n), n)) for dim, n in variable.sizes.items()}
        self.column = math.prod(self.grain[dim] for dim in self.sizes)
        # A block of a large run crosses hundreds of files, and should not nibble at each.
        self.files = math.prod(-(-variable.sizes[dim] // self.file[dim]) for dim in sample_dims)
        self.efficient_bytes = self.files * _LEAST_READ if self.files > _MANY_FILES else 0
        # Opening each file holds the interpreter lock, so it should give much.
        self.ample_bytes = min(max(LARGEST_BLOCK, self.files * _AMPLE_READ), 4 * LARGEST_BLOCK)

    def is_worth_transposing(self, most: int) -> bool:
        """Whether blocks of `most` parameters would read chunks often, or many files in crumbs."""
        parameter = self.samples * self.itemsize
        if not self._is_lazy or self.parameters * parameter < _WORTH_TRANSPOSING:
            return False
        if not self._stored:
            return self.files > 1 and self.column > 2 * most
        is_remote = isinstance(self._stored.array.source.path, Remote)
        least = _LEAST_REMOTE_READ if is_remote else _LEAST_LOCAL_READ
        is_crumbled = self.files > 2 * FAN and most * parameter < self.files * least
        return self.column > 2 * most or (is_crumbled and self.parameters > 4 * most)

    def least_share(self, parameters: int | None = None) -> int:
        """What one worker needs for so many parameters, or else for a whole column of chunks."""
        values = (parameters or self.column) * self.samples
        return self._held * values + _SCRATCH_BYTES * min(values, max(_LEAST_BATCH, self.samples))

    def batch_within(self, share: int) -> int:
        """Values for a call of the kernels. Large calls are faster, but a whole column comes first:
        each part of a cut one decodes or computes its chunks again. So does a wide block over many
        files, as each block reads the index of each file.
        """
        wide = min(self._held * self.efficient_bytes // self.itemsize, share * 7 // 8)
        spare = share - max(self._held * self.column * self.samples, wide)
        return max(_LEAST_BATCH, min(BATCH_VALUES, spare // _SCRATCH_BYTES))

    def parameters_within(self, share: int) -> int:
        """The parameters in the largest block that one worker can take, and at least one."""
        values = max(
            share // (self._held + _SCRATCH_BYTES),
            (share - _SCRATCH_BYTES * max(self.batch_within(share), self.samples)) // self._held,
        )
        return max(1, values // max(1, self.samples))

    def parameters_in(self, size: int) -> int:
        """How many parameters take `size` bytes, and at least a column of chunks."""
        return max(self.column, size // max(1, self.samples * self.itemsize))

    def block_shape(self, most: int) -> dict[Hashable, int]:
        """A block of at most `most` parameters, made of whole chunks if one fits."""
        shape, sizes = [self.grain[dim] for dim in self.sizes], list(self.sizes.values())
        if self.column > most:
            for axis, edge in enumerate(shape):
                pieces = -(-edge // max(1, most * edge // math.prod(shape)))
                shape[axis] = -(-edge // pieces)
        else:
            for axis in reversed(range(len(shape))):
                room = most // (math.prod(shape) // shape[axis])
                # An axis that fits is taken whole, although its last chunk is short.
                fitting = sizes[axis] if sizes[axis] <= room else room - room % shape[axis]
                shape[axis] = max(1, fitting)
        return dict(zip(self.sizes, shape, strict=True))

    def tiles(self, shape: dict[Hashable, int]) -> Iterator[Tile]:
        """Blocks of that shape which cover the parameters, in C order."""
        edges = [spans(size, shape[dim]) for dim, size in self.sizes.items()]
        return (dict(zip(self.sizes, tile, strict=True)) for tile in itertools.product(*edges))


def _grain(variable: xr.Variable) -> tuple[dict[Hashable, int], dict[Hashable, int]]:
    """What a chunk of the source spans, and what a file does."""
    if stored := selection_of(variable):
        chunk, file = (
            zip(variable.dims, x, strict=True) for x in (stored.stored_chunks, stored.files)
        )
        return dict(chunk), dict(file)
    found = {} if variable._in_memory else variable.encoding.get("preferred_chunks", {})
    found = found if variable.chunks is None else variable.chunksizes
    sizes = {dim: size if isinstance(size, int) else max(size) for dim, size in found.items()}
    return sizes, sizes
