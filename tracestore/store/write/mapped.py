"""Knowing that memory has not changed without reading it, where it is mapped from a file.

Pretrained weights usually are. Linux gives a process its own copy of such a page at the first
write, by whatever means, and tells which pages are still the file's: see proc_pid_pagemap(5).
"""

import mmap
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracestore.store.backends import disks

# The top three bits of a page's entry say: in memory, swapped out, and part of a file.
_ABSENT, _OF_THE_FILE = 0b000, 0b101
_CLOCK_TICK = 0.1  # seconds at most, within which a second change may leave a file its time


class MappedFile(NamedTuple):
    """A stretch of memory that showed this version of a file, and nothing else."""

    address: int
    size: int
    path: Path
    version: tuple[int, ...]

    def is_unchanged(self) -> bool:
        with suppress(OSError):
            pages = _pages(self.address, self.size)
            is_unwritten = bool(((pages == _OF_THE_FILE) | (pages == _ABSENT)).all())
            return is_unwritten and _version(self.path) == self.version
        return False


def mapped_file(address: int, size: int) -> MappedFile | None:
    """Of memory that has just been read, if it is all a file's and the system can say so."""
    with suppress(OSError):
        is_mapped = (_pages(address, size) == _OF_THE_FILE).any()
        path = _private_file(address, size) if is_mapped else None
        if path and _settle(path):
            found = MappedFile(address, size, path, _version(path))
            return found if found.is_unchanged() else None
    return None


def _pages(address: int, size: int) -> np.ndarray:
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    entries = np.empty(last + 1 - first, np.uint64)
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        file.seek(first * entries.itemsize)
        if file.readinto(entries.data) != entries.nbytes:
            raise OSError("the page map is cut short")
    return entries >> 61


def _private_file(address: int, size: int) -> Path | None:
    """A write to a shared mapping makes no copy, and so leaves no sign."""
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, permissions, *_, path = line.rstrip(b"\n").split(maxsplit=5)
            start, stop = (int(edge, 16) for edge in span.split(b"-"))
            if start <= address and address + size <= stop:
                is_private_file = permissions.endswith(b"p") and path.startswith(b"/")
                return Path(os.fsdecode(path)) if is_private_file else None
    return None


def _settle(path: Path) -> bool:
    """Have any later write to the file change its time. Return whether that can be relied on.

    A write through a shared mapping does so only if the page was clean, and on a RAM disk never.
    """
    if not disks.is_on(path, b"ext4|xfs") or time.time() - path.stat().st_ctime < _CLOCK_TICK:
        return False
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return True


def _version(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
