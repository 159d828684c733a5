"""A sampler's state as one file: a JSON header, the bytes of its arrays, and a checksum."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import google_crc32c
import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore.errors import DamagedRunError
from tracestore.store.backends import CorruptError, Folder, Pieces, Source
from tracestore.store.backends.sources import PIECE_BYTES, ReplacedError
from tracestore.store.format.codecs import SOUND, without_checksum
from tracestore.store.format.constants import ConstantFile
from tracestore.store.format.records import CHECKPOINTS, Record
from tracestore.store.format.state_values import StatePacker, StateUnpacker


def checkpoint_key(record: Record, process: int = 0) -> str:
    key = f"{CHECKPOINTS}/{record.slot}/{record.checkpoint}"
    return f"{key}.{process}" if process else key


def checkpoint_keys(record: Record) -> set[str]:
    return {checkpoint_key(record, process) for process in record.processes}


def _sum_of(record: Record, process: int) -> int | None:
    return (record.checkpoint_sum, *record.checkpoint_others)[process]


class Checkpoint:
    """A state that is known to be storable."""

    def __init__(self, state: PyTree) -> None:
        packer = StatePacker(state)
        self._packed, self._arrays = packer.pack(state, "state"), packer.arrays
        self._constants = tuple(sorted(packer.constants))

    def read_back(self) -> PyTree:
        """What a resume would get, but on the CPU and not to be changed."""
        unpacker = StateUnpacker(map(_raw, self._arrays))
        return unpacker.unpack(json.loads(json.dumps(self._packed)))

    def save(self, folder: Folder, record: Record, process: int = 0) -> Record:
        """Put it as the checkpoint of this commit, and return the record that refers to it."""
        record, checksum = replace(record, checkpoint=record.serial), 0
        sizes = [array.nbytes for array in self._arrays]
        header = json.dumps({"sizes": sizes, "state": self._packed}).encode()
        header = len(header).to_bytes(8, "little") + header

        def checksummed() -> Iterator[bytes]:
            nonlocal checksum
            checksum = 0
            for piece in itertools.chain([header], self._pieces()):
                checksum = google_crc32c.extend(checksum, piece)
                yield piece
            yield checksum.to_bytes(4, "little")

        # No successor uses this name: it takes the next serial to begin, and saves no state then.
        size = len(header) + sum(sizes) + 4
        folder.put(checkpoint_key(record, process), Pieces(lambda: size, checksummed))
        return replace(
            record,
            checkpoint_sum=checksum,
            checkpoint_others=(),
            checkpoint_constants=self._constants,
        )

    def _pieces(self) -> Iterator[bytes]:
        for raw in map(_raw, self._arrays):
            for start in range(0, len(raw), PIECE_BYTES):
                yield raw[start : start + PIECE_BYTES].tobytes()


def _raw(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


@contextmanager
def _naming_damage(source: Source, record: Record) -> Iterator[None]:
    try:
        yield
    except (CorruptError, FileNotFoundError, ReplacedError) as error:
        cause = error if isinstance(error, CorruptError) else "the file is missing"
        raise DamagedRunError(
            f"{source.path}: the checkpoint of chain {record.slot} is damaged: {cause}. "
            "The draws are not affected. ts.repair drops the checkpoint."
        ) from error


def read_checkpoint(source: Source, record: Record, process: int = 0) -> bytes:
    """The checked file of a record's checkpoint."""
    with _naming_damage(source, record):
        stored = source.read(checkpoint_key(record, process))
        if stored is None:
            raise CorruptError("the file is missing")
        without_checksum(stored, "the file")
        if record.checkpoint_sum is None:  # format 1
            header, _ = _header(stored)
            is_ours = header.get("owner") == [record.uid, record.slot, record.checkpoint]
        else:
            is_ours = _checksum(stored) == _sum_of(record, process)
        if not is_ours:
            raise CorruptError("the file belongs to another commit")
    return stored


def load_checkpoint(source: Source, record: Record) -> PyTree:
    if record.checkpoint is None:
        return None
    return unpack_checkpoint(source, read_checkpoint(source, record))


def unpack_checkpoint(source: Source, stored: bytes, like: PyTree = None) -> PyTree:
    """`like` is the fresh state, if the result is only to be put into that."""
    header, start = _header(stored)
    edges = itertools.pairwise(itertools.accumulate(header["sizes"], initial=start))
    buffers = (memoryview(stored)[low:high] for low, high in edges)
    unpacker = StateUnpacker(buffers, lambda name: ConstantFile.named(source, name).read(), like)
    return unpacker.unpack(header["state"])


def copy_checkpoint(source: Source, record: Record, target: Folder) -> Record:
    """The record that refers to the copy, in whichever run that is."""
    if record.checkpoint is None:
        return record
    if record.checkpoint_sum is None:  # format 1
        record = replace(record, checkpoint_sum=_checksum(read_checkpoint(source, record)))
    for process in record.processes:
        _copy_state(source, record, process, target)
    return record


def _copy_state(source: Source, record: Record, process: int, target: Folder) -> None:
    stored = source.pieces(key := checkpoint_key(record, process))

    def size() -> int:
        with _naming_damage(source, record):
            return stored.size()

    def checked() -> Iterator[bytes]:
        checksum, end = 0, b""
        with _naming_damage(source, record):
            for piece in stored:
                checksum, end = google_crc32c.extend(checksum, piece), end[-4:] + piece[-4:]
                yield piece
            if checksum != SOUND:
                raise CorruptError("the file fails its checksum")
            if _checksum(end) != _sum_of(record, process):
                raise CorruptError("the file belongs to another commit")

    try:
        target.put(key, Pieces(size, checked))
    except DamagedRunError:
        target.remove([key])  # scratch space keeps what it was given until then
        raise


def _header(stored: bytes) -> tuple[dict[str, PyTree], int]:
    end = 8 + int.from_bytes(stored[:8], "little")
    return json.loads(stored[8:end]), end


def _checksum(stored: bytes) -> int:
    return int.from_bytes(stored[-4:], "little")
