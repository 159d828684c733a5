"""Reading parts of a file in few requests."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np


class Ranges(ABC):
    """Parts of one version of a file, for one thread. Neighbours come in one request."""

    largest_request = 2**20
    largest_gap = 0  # bytes that are cheaper to fetch and drop than to ask around

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def fetch(self, start: int, end: int) -> bytes: ...

    def whole(self, check_size: Callable[[int], None]) -> bytes:
        check_size(size := self.size())
        return self.fetch(0, size)

    def tail(self, length: int) -> tuple[int, bytes]:
        """The file's size, and up to `length` bytes from its end."""
        size = self.size()
        return size, self.fetch(max(0, size - length), size) if size else b""

    def read(self, spans: Sequence[tuple[int, int]]) -> Iterator[tuple[int, np.ndarray]]:
        """The bytes at each offset and length with its number, from first in the file to last."""
        waiting = deque(sorted((start, start + size, n) for n, (start, size) in enumerate(spans)))
        while waiting:
            parts = [waiting.popleft()]
            first, last, _ = parts[0]
            while (
                waiting
                and waiting[0][0] <= last + self.largest_gap
                and waiting[0][1] <= first + self.largest_request
            ):
                parts.append(waiting.popleft())
                last = max(last, parts[-1][1])
            held = np.frombuffer(self.fetch(first, last), np.uint8)
            yield from ((n, held[start - first : end - first]) for start, end, n in parts)
            del held  # so that the next request takes its place in memory


class DiskRanges(Ranges):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def fetch(self, start: int, end: int) -> bytes:
        if hasattr(os, "pread"):  # one call, not two: each has to win the GIL back
            data = os.pread(self._file.fileno(), end - start, start)
        else:
            self._file.seek(start)
            data = self._file.read(end - start)
        is_short = 0 < len(data) < end - start  # Linux gives at most 2 GB a call
        return data + self.fetch(start + len(data), end) if is_short else data
