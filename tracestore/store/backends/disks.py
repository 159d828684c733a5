"""Getting bytes onto a disk cheaply: large files past the page cache, many small ones at once."""

import ctypes
import errno
import itertools
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from tracestore._utils.workers import Pool, finish
from tracestore.store.backends import locks

with suppress(ImportError):  # on Windows
    import fcntl

_STRETCH = 2**21  # bytes to a write: a huge page, and a multiple of any disk's sectors
_PARTS_A_WRITE = 3  # those of one chunk
_MANY = 64  # files, from which on one flush of the file system may stand in for their fsyncs
_WORTH_AN_FSYNC = 2**20  # bytes that a disk writes in about the time that one takes
_senders = Pool(8)  # not the pool that encodes, whose tasks wait for these


def is_plain_disk(path: Path) -> bool:
    """Whether it is on a local file system of Linux whose `syncfs` is as good as an fsync of all.

    FUSE, for one, takes that call and does nothing, and before Linux 5.8 it hid failed writes.
    """
    return is_on(path, b"ext4|xfs|tmpfs")


def is_on(path: Path, file_systems: bytes) -> bool:
    """Whether it is on one of these file systems, given as a pattern, under Linux 5.8 or later."""
    if sys.platform != "linux" or not locks.EXIST:
        return False
    if [*map(int, re.findall(r"\d+", os.uname().release))] < [5, 8]:
        return False
    try:
        device, mounts = os.stat(path).st_dev, Path("/proc/self/mountinfo").read_bytes()
    except OSError:
        return False
    line = rb"^\d+ \d+ %d:%d .* - (%s) " % (os.major(device), os.minor(device), file_systems)
    return re.search(line, mounts, re.MULTILINE) is not None


def shares_a_flush(path: Path, files: int) -> bool:
    """Whether to use `flushed`, which also waits for what other programs have left unwritten."""
    return files >= _MANY and is_plain_disk(path) and _unwritten() < files * _WORTH_AN_FSYNC


def _unwritten() -> int:
    sizes = re.findall(rb"\n(?:Dirty|Writeback): +(\d+)", Path("/proc/meminfo").read_bytes())
    return 1024 * sum(map(int, sizes))


@contextmanager
def flushed(path: Path) -> Iterator[None]:
    """On leaving, make everything on a folder's file system durable."""
    descriptor = os.open(path, os.O_RDONLY)  # first, as it learns of the failures that follow
    try:
        yield
        _syncfs(descriptor)
        sync_folder(path)  # ext4 without a journal writes some blocks after it empties the cache
    finally:
        os.close(descriptor)


def _syncfs(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))


def sync_folder(folder: Path | str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):  # since removed, or a parent that is not ours
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # such a file system has no way to
            raise
    finally:
        os.close(descriptor)


def write_parts(descriptor: int, parts: Iterable[bytes], run: Path) -> None:
    """Fill a new file of a run. One that is shorter than a stretch takes a single write."""
    parts, first, size = iter(parts), [], 0
    for part in parts:
        first.append(part)
        if (size := size + len(part)) > _STRETCH:
            parts = itertools.chain(_drained(first), parts)
            if is_on(run, b"tmpfs"):
                return _write_in_place(descriptor, parts)
            return _stream(descriptor, parts, is_plain_disk(run))
    return _write(descriptor, memoryview(b"".join(first)))


def _drained(parts: list[bytes]) -> Iterator[bytes]:
    while parts:
        yield parts.pop(0)


def _write_in_place(descriptor: int, parts: Iterable[bytes]) -> None:
    """A RAM disk has nothing to wait for, so gathering the parts first would only copy them."""
    for batch in itertools.batched(parts, _PARTS_A_WRITE):
        written = os.writev(descriptor, batch)
        if written < sum(map(len, batch)):
            _write(descriptor, memoryview(b"".join(batch))[written:])


def _stream(descriptor: int, parts: Iterable[bytes], is_direct: bool) -> None:
    """Have the disk start on each stretch while the next is encoded, instead of at the fsync.

    The page cache costs more processor time than all of encoding, so a local disk is given the
    stretches directly. That takes memory which starts at a page.
    """
    memory = mmap.mmap(-1, 2 * _STRETCH, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # a kernel, or a build of Python, without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    stretch, spare = memoryview(memory)[:_STRETCH], memoryview(memory)[_STRETCH:]
    is_direct, filled = is_direct and _set_direct(descriptor, True), 0
    if sys.platform == "linux":  # open(2): a fork during a direct write may corrupt the data
        memory.madvise(mmap.MADV_DONTFORK)
    sending: list[Future[None]] = []
    try:
        for part in (memoryview(each) for each in parts):
            while len(part) >= (room := _STRETCH - filled):
                stretch[filled:], part = part[:room], part[room:]
                finish(sending)
                sending = [_senders.submit(_send, os.dup(descriptor), stretch, is_direct)]
                stretch, spare, filled = spare, stretch, 0
            stretch[filled : filled + len(part)] = part
            filled += len(part)
    finally:
        finish(sending)
        if sys.platform == "linux":  # a traceback may keep it, and a later child would unmap it
            memory.madvise(mmap.MADV_DOFORK)
    if is_direct:
        _set_direct(descriptor, False)
    _write(descriptor, stretch[:filled])


def _send(descriptor: int, stretch: memoryview, is_direct: bool) -> None:
    """The descriptor is its own: after an interrupt, the caller's number may be another file's."""
    try:
        _write(descriptor, stretch)
        if not is_direct and hasattr(os, "posix_fadvise"):
            # Linux answers this advice by starting to write the dirty pages (mm/fadvise.c).
            start = os.lseek(descriptor, 0, os.SEEK_CUR) - _STRETCH
            os.posix_fadvise(descriptor, start, _STRETCH, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def _set_direct(descriptor: int, is_direct: bool) -> bool:
    """Whether that changed anything. A file system may refuse."""
    if sys.platform == "linux":
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if bool(flags & os.O_DIRECT) != is_direct:
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETFL, flags ^ os.O_DIRECT)
                return True
    return False


def _write(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except OSError as error:
            # A direct write that is cut off within a sector is refused without the true reason.
            if error.errno != errno.EINVAL or not _set_direct(descriptor, False):
                raise
