"""Read-only access to a run's files, in a folder or in a zip."""

import os
import zipfile
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from tracestore.errors import DamagedRunError, InvalidInputError, RunNotFoundError

type PathLike = str | os.PathLike[str]

PRIVATE = "_tracestore"


class Source(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    @abstractmethod
    def open(self, key: str) -> IO[bytes]:
        """A seekable file, or `FileNotFoundError`."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What a folder holds; nothing if it is absent."""

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    def read(self, key: str) -> bytes | None:
        try:
            with self.open(key) as file:
                return file.read()
        except FileNotFoundError:
            return None


class FolderSource(Source):
    def open(self, key: str) -> IO[bytes]:
        return open(f"{self.path}/{key}", "rb", buffering=0)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.path / folder))
        except FileNotFoundError:
            return []

    def exists(self, key: str) -> bool:
        return (self.path / key).exists()


class ZipSource(Source):
    @cached_property
    def _zip(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(self.path)
        except zipfile.BadZipFile as error:
            raise DamagedRunError(
                f"{self.path} is not a whole zip file ({error}). Copy the archive again."
            ) from error

    @cached_property
    def _folders(self) -> dict[str, set[str]]:
        folders: dict[str, set[str]] = {}
        for key in self._zip.namelist():
            while key:
                key, _, name = key.rstrip("/").rpartition("/")
                folders.setdefault(key, set()).add(name)
        return folders

    def open(self, key: str) -> IO[bytes]:
        try:
            return self._zip.open(key)
        except KeyError:
            raise FileNotFoundError(key) from None

    def names(self, folder: str) -> list[str]:
        return sorted(self._folders.get(folder, ()))

    def exists(self, key: str) -> bool:
        folder, _, name = key.rpartition("/")
        return name in self._folders.get(folder, ())


def local_path(path: PathLike) -> Path:
    """The absolute path for a path or a `file://` URL, so that a later `chdir` changes nothing."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidInputError(f"{path!r} is not a path. Give a string or a pathlib.Path.")
    text = os.fspath(path)
    if "://" in text:
        url = urlsplit(text)
        if url.scheme != "file":
            raise InvalidInputError(
                f"{url.scheme}:// storage is not supported. Use a local or mounted folder."
            )
        text = url2pathname(url.path)
    return Path(text).expanduser().absolute()


def locate(path: PathLike) -> Source:
    """The run at `path`, which must exist."""
    location = local_path(path)
    if not location.exists():
        raise RunNotFoundError(f"There is no run at {location}: the path does not exist.")
    source: Source = FolderSource(location)
    if location.is_file():
        with location.open("rb") as file:
            if file.read(2) == b"PK":
                source = ZipSource(location)
    if not source.exists(PRIVATE):
        raise RunNotFoundError(
            f"{location} is not a tracestore run or archive: it has no {PRIVATE} folder."
        )
    return source
