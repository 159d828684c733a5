"""Parsed rows in a scratch file, so that a text is parsed once and then read in any order."""

import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

type Places = range | np.ndarray  # of rows


class RawRows:
    def __init__(self, scratch: Path, width: int) -> None:
        self.width, self.count = width, 0
        self._path = scratch / uuid.uuid4().hex

    def append(self, table: np.ndarray) -> None:
        with self._path.open("ab") as stream:
            stream.write(table.tobytes())
        self.count += len(table)

    def mapped(self) -> np.ndarray:
        return np.memmap(self._path, float, "r").reshape(-1, self.width)

    def take(self, places: Places) -> np.ndarray:
        if isinstance(places, range):
            count, offset = len(places) * self.width, 8 * places.start * self.width
            return np.fromfile(self._path, count=count, offset=offset).reshape(-1, self.width)
        return np.asarray(self.mapped()[places])

    def batches(self, places: Places, memory: int) -> Iterator[np.ndarray]:
        step = max(1, memory // (64 * self.width))
        for start in range(0, len(places), step):
            yield self.take(places[start : start + step])
