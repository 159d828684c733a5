"""Durable changes to a run's folder. Every write of the store goes through here."""

import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tracestore.errors import TraceError, WriteError
from tracestore.store.sources import PRIVATE, FolderSource
from tracestore.store.workers import in_parallel

SCRATCH = f"{PRIVATE}/tmp"


class Folder(FolderSource):
    """A file is whole or absent as soon as `put` returns, and durable once `sync` has."""

    def __init__(self, path: Path, owner: str) -> None:
        super().__init__(path)
        self._owner = owner
        self._scratch = path / SCRATCH / owner
        self._lock = threading.Lock()
        self._known: set[Path] = set()
        self._unsynced: set[Path] = set()

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return Folder, (self.path, self._owner)

    def put(self, key: str, parts: bytes | Iterable[bytes]) -> None:
        target = self.path / key
        temporary = self._scratch / uuid.uuid4().hex
        with self._reported(key):
            self._make(self._scratch)
            self._make(target.parent)
            try:
                with open(temporary, "wb", buffering=2**18) as file:
                    file.writelines([parts] if isinstance(parts, bytes) else parts)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(temporary, target)
            except BaseException:
                temporary.unlink(missing_ok=True)
                raise
        self._changed(target.parent)

    def make(self, key: str) -> None:
        with self._reported(key):
            self._make(self.path / key)

    def move(self, key: str, destination: str) -> None:
        with self._reported(destination):
            os.replace(self.path / key, self.path / destination)
        self._changed((self.path / key).parent, (self.path / destination).parent)

    def delete(self, key: str) -> None:
        """Remove a file or a tree, if it is there. A link goes without its target."""
        target = self.path / key
        with self._reported(key):
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
                self._known.clear()
            elif os.path.lexists(target):
                os.unlink(target)
            else:
                return
        self._changed(target.parent)

    def clear_scratch(self) -> None:
        """Drop what a dead owner left half written."""
        self.delete(f"{SCRATCH}/{self._owner}")

    def sync(self) -> None:
        with self._lock:
            folders, self._unsynced = self._unsynced, set()
        with self._reported("its folders"):
            in_parallel(_sync_folder, folders)

    def _make(self, folder: Path) -> None:
        if folder in self._known:
            return
        folder.mkdir(parents=True, exist_ok=True)
        # Whoever made the parents may not have synced them.
        self._changed(*folder.parents[: len(folder.relative_to(self.path).parts) + 1])
        self._known.add(folder)

    def _changed(self, *folders: Path) -> None:
        with self._lock:
            self._unsynced.update(folders)

    @contextmanager
    def _reported(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, TraceError):
                raise
            failure = WriteError(
                f"{self.path}: could not write {what}: {error.strerror or error}. Committed draws "
                "are intact. Make room or mend the cause, then run again with resume=True."
            )
            failure.errno = error.errno
            raise failure from error


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):  # since removed, or a parent that is not ours
        return
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
