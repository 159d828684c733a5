"""Values that are stored once, in files that are named by their contents.

A variable of such values has, for each draw, only the number of the file of each of its pieces.
"""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracestore._utils.aliases import Shape
from tracestore._utils.pieces import whole
from tracestore.errors import DamagedRunError
from tracestore.store.backends import Folder, Source
from tracestore.store.format.arrays import Indices, Position, StoredArray, draw_arrays
from tracestore.store.format.catalog import Manifest, Records
from tracestore.store.format.codecs import choose_compressor
from tracestore.store.format.records import CONSTANT_NAME, CONSTANTS
from tracestore.store.format.schema import ArraySpec

_CHUNK_VALUES = 2**18


def constant_name(number: int, dtype: str, shape: Shape) -> str:
    return f"{number:016x}-{dtype}-{'x'.join(map(str, shape))}"


def name_for(values: np.ndarray) -> str:
    contents = hashlib.sha256(np.ascontiguousarray(values).view(np.uint8)).digest()
    return constant_name(int.from_bytes(contents[:8]) >> 1, values.dtype.name, values.shape)


def number_in(name: str) -> int:
    return int(name[:16], 16)


def _chunks(shape: Shape) -> Shape:
    """Whole rows, in about equal shares."""
    shares = -(-math.prod(shape) // _CHUNK_VALUES)
    return -(-shape[0] // shares), *shape[1:]


class ConstantFile(StoredArray):
    """One shard. Its stamp has no run's id, so it is copied from run to run as it is."""

    @classmethod
    def named(cls, source: Source, name: str) -> "ConstantFile":
        if not CONSTANT_NAME.fullmatch(name):
            raise DamagedRunError(f"{source.path}: {name!r} names no file of frozen values.")
        _, dtype, sizes = name.split("-")
        shape = tuple(map(int, sizes.split("x")))
        chunks = _chunks(shape)
        shards = shape[0] + -shape[0] % chunks[0], *shape[1:]
        compressor = choose_compressor("lz4", np.dtype(dtype))
        dims = ("",) * len(shape)
        spec = ArraySpec(
            name, name, dims, shape, dtype, chunks, shards, compressor, role="constant"
        )
        return cls(source, CONSTANTS, "", spec)

    def key(self, position: Position = ()) -> str:
        return f"{CONSTANTS}/{self.spec.key}"

    def describe(self, position: Position, last: int | None = None) -> str:
        return f"the frozen values in {self.key()}"


@dataclass(frozen=True, kw_only=True)
class Repeated(StoredArray):
    """A variable as it is read, with the values of its files in each draw."""

    numbers: StoredArray

    @classmethod
    def of(cls, numbers: StoredArray) -> "Repeated":
        piece = tuple(numbers.spec.constant["piece"])
        spec = replace(numbers.spec.shown, chunks=(1, 1, *_chunks(piece)), shards=(1, 1, *piece))
        source, group, uid = numbers.source, numbers.group, numbers.uid
        return cls(source, group, uid, spec, numbers.histories, numbers=numbers)

    def _numbers_of(self, samples: tuple[Indices, ...]) -> np.ndarray:
        return self.numbers.read((*samples, *whole(self.numbers.spec.shape[2:])))

    def _name(self, number: int, cell: Position) -> str:
        region = self.indices((0, 0, *cell), self.spec.shape)[2:]
        return constant_name(int(number), self.spec.dtype, tuple(map(len, region)))

    def files_of(self, chains: Indices, draws: Indices) -> Iterator[tuple[str, int]]:
        """The name of each file that these draws use, and where among them it is first used."""
        numbers = self._numbers_of((chains, draws))
        for cell in np.ndindex(numbers.shape[2:]):
            found, places = np.unique(numbers[:, :, *cell].T, return_index=True)
            for number, place in zip(found, places, strict=True):
                yield self._name(number, cell), int(place) // len(chains)

    def same_in(self, chains: Indices, draws: Indices) -> tuple[str, ...] | None:
        names = tuple(name for name, _ in self.files_of(chains, draws))
        return names if len(names) == math.prod(self.numbers.spec.shape[2:]) else None

    def read(
        self, index: tuple[Indices, ...] | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        assert index is not None  # the records have the number of draws
        result = np.empty(tuple(map(len, index)), self.spec.dtype) if out is None else out
        numbers = self._numbers_of(index[:2])
        axes = list(map(_by_piece, index[2:], self.spec.shards[2:]))
        for parts in itertools.product(*axes):
            cell, inside, places = zip(*parts, strict=True)
            for number in np.unique(own := numbers[:, :, *cell]):
                values = ConstantFile.named(self.source, self._name(number, cell)).read(inside)
                for chain, draw in np.argwhere(own == number):
                    result[chain, draw][places] = values
        return result


def _by_piece(indices: Indices, size: int) -> list[tuple[int, Indices, slice]]:
    """Each stretch of indices that lies in one piece: its number, their places in it and here."""
    if isinstance(indices, range) and len(indices) > 0 and max(indices[0], indices[-1]) < size:
        return [(0, indices, slice(None))]
    pieces, inside = np.divmod(np.asarray(indices, int), size)
    edges = [*np.flatnonzero(np.diff(pieces, prepend=-1)), len(pieces)]
    return [(int(pieces[a]), inside[a:b], slice(a, b)) for a, b in itertools.pairwise(edges)]


def repeated_arrays(source: Source, manifest: Manifest, records: Records) -> list[Repeated]:
    arrays = draw_arrays(source, manifest, records)
    return [Repeated.of(array) for array in arrays if array.spec.constant]


def needed_files(source: Source, manifest: Manifest, records: Records) -> set[str]:
    """The names that these records' draws and checkpoints refer to."""
    names = {name for record in records.values() for name in record.constants}
    for array in repeated_arrays(source, manifest, records):
        for record in records.values():
            draws = range(record.counts[array.is_warmup])
            names.update(name for name, _ in array.files_of(manifest.chains_of(record.slot), draws))
    return names


def stored_files(source: Source) -> list[str]:
    return [
        f"{CONSTANTS}/{name}" for name in filter(CONSTANT_NAME.fullmatch, source.names(CONSTANTS))
    ]


def unused_files(source: Source, manifest: Manifest, records: Records) -> list[str]:
    """Ask only while no writer lives, as one may be about to commit a use."""
    stored = stored_files(source)
    needed = needed_files(source, manifest, records) if stored else set()
    return [key for key in stored if key.rpartition("/")[2] not in needed]


def copy_files(source: Source, names: Iterable[str], target: Folder) -> None:
    """Each is checked as it is read."""
    for name in sorted(names):
        ConstantFile.named(target, name).write(ConstantFile.named(source, name).read())
