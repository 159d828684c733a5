"""Folders in which a file or a run is built before it takes its place."""

import errno
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tracestore.errors import TraceError, WriteError
from tracestore.store.backends import locks
from tracestore.store.backends.folder import LocalFolder
from tracestore.store.backends.paths import Location, Remote, location
from tracestore.store.backends.sources import RUN, Folder
from tracestore.store.backends.storage import folder_at

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PARTIAL = ".tracestore-partial"
_LOCK = "lock"


@contextmanager
def scratch_beside(place: Location) -> Iterator[Path]:
    """A hidden folder on the same disk as `place`, or a temporary one if that is a URL.

    Those that killed jobs left for the same place are cleared first.
    """
    parent = _parent(place)
    name = place if isinstance(place, Remote) else place.name
    stem = f"{PARTIAL}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
    for earlier in parent.glob(f"{stem}-*"):
        with suppress(OSError), locks.holding(earlier / _LOCK, wait=False):
            shutil.rmtree(earlier)
    folder = parent / f"{stem}-{uuid.uuid4().hex[:8]}"
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise WriteError(f"Could not write beside {place}: {error.strerror}.") from error
    try:
        with ExitStack() as held:
            with suppress(OSError):  # where there are no locks, nothing is cleared either
                held.enter_context(locks.holding(folder / _LOCK, wait=True))
            yield folder
    except OSError as error:
        if error.errno is None or error.errno not in NO_ROOM:
            raise
        failure = WriteError(
            f"Could not write {place}: {os.strerror(error.errno)}. Make room in {parent}, where it "
            "is built, and run again."
        )
        failure.errno = error.errno
        raise failure from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class _UnsyncedFolder(LocalFolder):
    """For files that are of no use after a crash."""

    def put(self, key: str, parts: bytes | Iterable[bytes]) -> None:
        file = self._file(key)
        with self._changing(key), self._with_parent(file, lambda: file.open("wb")) as opened:
            opened.writelines([parts] if isinstance(parts, bytes) else parts)

    def sync(self) -> None:
        pass


@contextmanager
def shared_scratch(place: Location, is_for_cluster: bool) -> Iterator[Folder]:
    """Scratch space that every worker can write to, if they can all write to `place`."""
    if not (isinstance(place, Remote) and is_for_cluster):
        with scratch_beside(place) as scratch:
            yield _UnsyncedFolder(scratch / "files")
        return
    _clear_abandoned(place)
    with _bucket_scratch(location(f"{place}{PARTIAL}", place.options), wait=None) as folder:
        yield folder


@contextmanager
def _bucket_scratch(place: Location, wait: bool | None) -> Iterator[Folder]:
    folder = folder_at(place)
    with folder.claim(RUN, wait=wait):
        folder.clear("files")  # of a job that was killed
        try:
            yield folder.within("files")
        finally:
            folder.clear("files")
            folder.clear("")  # the lease goes last, and nothing that a newcomer wrote with it


def _clear_abandoned(place: Remote) -> None:
    """The scratch space beside it whose leases have run out."""
    parent = place.rpartition("/")[0]
    with suppress(TraceError):  # the keys may allow nothing outside `place`
        for name in folder_at(location(parent, place.options)).names(""):
            if not name.endswith(PARTIAL):
                continue
            other = location(f"{parent}/{name}", place.options)
            if not folder_at(other).live_claims():
                with suppress(TraceError), _bucket_scratch(other, wait=False):
                    pass


def abandoned_beside(place: Location) -> list[Path]:
    """The scratch folders of killed jobs, for this place or any of its neighbours."""
    found = _parent(place).glob(f"{PARTIAL}-*")
    return sorted(folder for folder in found if not locks.is_held(folder / _LOCK))


def _parent(place: Location) -> Path:
    return Path(tempfile.gettempdir()) if isinstance(place, Remote) else place.parent
