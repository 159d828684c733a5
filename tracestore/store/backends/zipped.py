"""A run in a zip file, which lies in a folder or a bucket.

Only the zip's directory is kept. Each member is read from an opening of its own, so no position is
shared between threads (`zipfile` loses it in Python 3.12.1) and no file stays open.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from tracestore.errors import DamagedRunError
from tracestore.store.backends.ranges import Ranges
from tracestore.store.backends.sources import PRIVATE, SCRATCH, CorruptError, Source
from tracestore.store.backends.spellings import Spellings

_HEADER = struct.Struct("<4s22xHH")  # of a member: its mark, and the lengths of what follows


class ZipSource(Source):
    kind = "archive"

    def __init__(self, container: Source) -> None:
        """`container` has the zip's own path, which is its key ""."""
        self._container, self.path = container, container.path
        self._starts: dict[str, int] = {}
        self._spellings = Spellings(self.path, SCRATCH)

    def __reduce__(self) -> tuple[type, tuple[Source]]:
        return type(self), (self._container,)

    @cached_property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        try:
            return _of_the_run(self._container.using("", _directory))
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
            raise DamagedRunError(
                f"{self.path} is not a whole zip file ({error}). Copy the archive again."
            ) from error

    @cached_property
    def _folders(self) -> dict[str, set[str]]:
        folders: dict[str, set[str]] = {}
        for key in self._members:
            while key:
                key, _, name = key.rpartition("/")
                folders.setdefault(key, set()).add(name)
        return folders

    def _stored(self, key: str) -> str:
        return self._spellings.of(key, lambda folder: self._folders.get(folder, ()))

    @contextmanager
    def open(self, key: str) -> Iterator[Ranges]:
        if (member := self._members.get(self._stored(key))) is None:
            raise FileNotFoundError(key)
        with self._container.open("") as file:
            if key not in self._starts:
                self._starts[key] = _start_of(member, file)
            stored = _Window(file, self._starts[key], member.compress_size)
            is_plain = member.compress_type == zipfile.ZIP_STORED
            yield stored if is_plain else _Inflated(stored, member)

    def names(self, folder: str) -> list[str]:
        return sorted(self._folders.get(self._stored(folder), ()))

    def exists(self, key: str) -> bool:
        return self._stored(key) in self._members

    def sizes(self, folder: str = "") -> Iterator[tuple[str, int]]:
        start = f"{self._stored(folder)}/".lstrip("/")
        return ((key, m.compress_size) for key, m in self._members.items() if key.startswith(start))


def _directory(file: Ranges) -> dict[str, zipfile.ZipInfo]:
    try:
        return zipfile.ZipFile(_AsFile(file)).NameToInfo
    except zipfile.BadZipFile as error:
        if isinstance(error.__context__, OSError):  # `zipfile` takes a failed read for a bad file
            raise error.__context__ from None
        raise


def _of_the_run(members: dict[str, zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    """The files by their keys. `zip -r` puts the run's own path before them, and lists folders."""
    files = {name: each for name, each in members.items() if not name.endswith("/")}
    tops = {name.partition(f"{PRIVATE}/")[0] for name in files if f"/{PRIVATE}/" in f"/{name}"}
    tops = {top for top in tops if "__MACOSX/" not in top}  # where Finder puts files' attributes
    top = min(tops, key=len, default="")
    if not all(each.startswith(top) for each in tops):
        return {}  # of several runs, none is the one
    return {name.removeprefix(top): each for name, each in files.items() if name.startswith(top)}


def _start_of(member: zipfile.ZipInfo, file: Ranges) -> int:
    offset = max(0, member.header_offset)
    header = file.fetch(offset, offset + _HEADER.size)
    mark, *lengths = _HEADER.unpack(header.ljust(_HEADER.size))
    if mark != b"PK\x03\x04":
        raise CorruptError("the zip has no such member at its place")
    return offset + _HEADER.size + sum(lengths)


class _AsFile(io.RawIOBase):
    """As much of a file as `zipfile` needs to read a directory."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self._size, self._position = ranges.size(), 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = max(start, self._size if size < 0 else min(self._size, start + size))
        return self._ranges.fetch(start, self._position) if self._position > start else b""


class _Window(Ranges):
    def __init__(self, file: Ranges, start: int, size: int) -> None:
        self._file, self._offset, self._size = file, start, size
        self.largest_request, self.largest_gap = file.largest_request, file.largest_gap

    def size(self) -> int:
        return self._size

    def fetch(self, start: int, end: int) -> bytes:
        return self._file.fetch(self._offset + start, self._offset + end) if end > start else b""


class _Inflated(Ranges):
    """A member of an archive that somebody has zipped again, with compression."""

    def __init__(self, stored: Ranges, member: zipfile.ZipInfo) -> None:
        self._stored, self._member = stored, member

    @cached_property
    def _content(self) -> bytes:
        packed = io.BytesIO(self._stored.fetch(0, self._stored.size()))
        try:
            return zipfile.ZipExtFile(packed, "r", self._member).read(self.size())
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise CorruptError(f"the file cannot be read ({error})") from error

    def size(self) -> int:
        return self._member.file_size

    def fetch(self, start: int, end: int) -> bytes:
        return self._content[start:end]
