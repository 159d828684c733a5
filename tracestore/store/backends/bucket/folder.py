"""A run in a bucket. A put is conditional, so a stale writer replaces nothing."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import tenacity
from obstore.store import ObjectStore

from tracestore._utils.workers import requests
from tracestore.errors import WriteError, _refused_write
from tracestore.store.backends.bucket import uploads
from tracestore.store.backends.bucket.client import Client, Meta, Request, Version
from tracestore.store.backends.bucket.lease import Lease
from tracestore.store.backends.bucket.objects import ObjectRanges
from tracestore.store.backends.folder import LocalFolder
from tracestore.store.backends.paths import Remote, location
from tracestore.store.backends.sources import LOCKS, PIECE_BYTES, PRIVATE, RUN, Folder, Pieces

_MOST_VERSIONS_KEPT = 2**16
_COPY_SECONDS = 600


class BucketFolder(Folder):
    path: Remote
    pool = requests

    def __init__(self, path: Remote, owner: str = RUN, prefix: str = "") -> None:
        super().__init__(path, owner, prefix)
        self._client = Client(path)
        self._leases: list[Lease] = []
        self._versions: dict[str, Version | None] = {}  # only of objects that this folder put

    def _entries(self, folder: str) -> list[str]:
        found = self._client.call(lambda store, path: store.list_with_delimiter(path), folder)
        paths = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
        return list(map(_name, paths))

    def _call[T](self, request: Request[T], key: str, *, writes: bool = False) -> T:
        return self._client.call(request, self.spelled(key), writes=writes)

    def open(self, key: str) -> AbstractContextManager[ObjectRanges]:
        return nullcontext(ObjectRanges(self._client, self.spelled(key)))

    def _head(self, key: str) -> Meta | None:
        with suppress(FileNotFoundError):
            return self._call(lambda store, path: store.head(path), key)
        return None

    def exists(self, key: str) -> bool:
        is_whole_bucket = not self._client.path(self.prefix + key)
        return not is_whole_bucket and self._head(key) is not None

    @property
    def is_folder(self) -> bool:
        return not self._client.prefix or self._holds_files("")

    def _listing(self, folder: str) -> tuple[list[str], dict[str, Meta]]:
        """The names of a folder's folders, and the metadata of its objects by name."""
        found = self._call(lambda store, path: store.list_with_delimiter(path), folder)
        folders = list(map(_name, found["common_prefixes"]))
        if self._client.service.keeps_empty_folders:
            keys = [f"{folder}/{name}".lstrip("/") for name in folders]
            folders = list(itertools.compress(folders, self.each(self._holds_files, keys)))
        own = self._client.path(self.spelled(folder))  # the object that a console makes for it
        objects = {_name(meta["path"]): meta for meta in found["objects"] if meta["path"] != own}
        return folders, objects

    def _holds_files(self, folder: str) -> bool:
        """With a hierarchical namespace a folder outlasts its files, and cannot be deleted."""
        return self._call(lambda store, path: any(store.list(path, chunk_size=1)), folder)

    def names(self, folder: str) -> list[str]:
        folders, objects = self._listing(folder)
        return sorted({*folders, *objects})

    def sizes(self, folder: str = "") -> Iterator[tuple[str, int]]:
        top = self._client.path(self.spelled(""))
        found = self._call(lambda store, path: store.list(path).collect(), folder)
        # Consoles and mounts make an empty object for each folder.
        folders = {meta["path"].rpartition("/")[0] for meta in found}
        folders.add(self._client.path(self.spelled(folder)))
        for meta in found:
            if meta["size"] or meta["path"] not in folders:
                yield meta["path"].removeprefix(top).lstrip("/"), meta["size"]

    def live_claims(self) -> set[str]:
        oldest = time.time() - self._client.lease_seconds - 1
        return {
            name
            for name, meta in self._listing(LOCKS)[1].items()
            if meta["size"] and meta["last_modified"].timestamp() > oldest
        }

    def each[S, T](self, function: Callable[[S], T], items: Iterable[S]) -> list[T]:
        return requests.map(function, items)

    def put(self, key: str, parts: bytes | Iterable[bytes]) -> None:
        key = self.spelled(key)
        upload = uploads.Upload(self._client, key, self.sync)
        version = self._versions.pop(key, None)
        if isinstance(parts, Pieces) and (size := parts.size()) > uploads.LARGEST_HELD:
            self._confirm()
            version = upload.in_parts(parts, size)
        elif len(body := _joined(parts)) > self._client.service.largest_put:
            self._confirm()
            pieces = [body[at : at + PIECE_BYTES] for at in range(0, len(body), PIECE_BYTES)]
            version = upload.in_parts(pieces, len(body))
        else:
            version = upload.whole(body, version, self._confirm)
        if len(self._versions) > _MOST_VERSIONS_KEPT:
            self._versions.clear()
        self._versions[key] = version

    def upload(self, file: Path) -> None:
        self.put("", LocalFolder(file).pieces(""))

    def move(self, key: str, destination: str) -> None:
        target = self.spelled(destination)

        def copy(store: ObjectStore, path: str) -> None:
            self.sync()  # before each try, as copying and deleting have no condition
            store.copy(path, self._client.path(target))

        self._versions.pop(target, None)
        try:
            self._call(copy, key, writes=True)
        except WriteError:
            meta = self._head(key)
            if meta is None or meta["size"] <= self._client.service.largest_put:
                raise
            self.put(destination, self.pieces(key))
        if self._client.service.copies_late:
            self._await_copy(key, destination)
        self._delete([key])

    def _await_copy(self, key: str, destination: str) -> None:
        """obstore does not give a copy's status. One that is pending or has failed is empty."""
        size = ObjectRanges(self._client, self.spelled(key)).size()
        try:
            tenacity.Retrying(
                retry=tenacity.retry_if_result(lambda meta: not meta or meta["size"] != size),
                wait=tenacity.wait_exponential(0.05, max=5),
                stop=tenacity.stop_after_delay(_COPY_SECONDS),
            )(self._head, destination)
        except tenacity.RetryError:
            reason = "the server has not finished copying it"
            raise _refused_write(self.path, destination, reason) from None

    def remove(self, keys: Iterable[str]) -> None:
        for batch in itertools.batched(keys, 1000):
            self._confirm()
            groups = list(itertools.batched(batch, self._client.service.most_deleted))
            for group, were_there in zip(groups, self.each(self._delete, groups), strict=True):
                if not were_there and len(group) > 1:  # an absent file hides others' failures
                    self.each(self._delete, [[key] for key in group])

    def _delete(self, keys: Sequence[str]) -> bool:
        """Whether all were there. They must fit one request.

        Of several requests obstore abandons the rest when one fails. They may still arrive, and
        delete a file that has been put since.
        """
        stored = list(map(self.spelled, keys))

        def delete(store: ObjectStore, _: str) -> bool:
            self.sync()
            with suppress(FileNotFoundError):
                store.delete(list(map(self._client.path, stored)))
                return True
            return False

        for key in stored:
            self._versions.pop(key, None)
        return self._call(delete, keys[0], writes=True)

    def sync(self) -> None:
        """A put is durable on return. What is left to know is that this writer still may write."""
        for lease in list(self._leases):
            lease.check()

    def _confirm(self) -> None:
        """Before touching what this folder did not put, which may be a newcomer's."""
        self.sync()
        for lease in self._leases[:1]:
            lease.confirm()

    def free_bytes(self) -> float:
        return float("inf")

    @contextmanager
    def claim(self, name: str, *, wait: bool | None = None) -> Iterator[None]:
        lease, process = Lease(self._client, name), os.getpid()
        self._confirm()
        lease.acquire(wait)
        self._leases.append(lease)
        try:
            yield
        finally:
            if process == os.getpid():
                self._leases.remove(lease)
                lease.release()

    def claimed_names(self) -> list[str]:
        return [_name(key) for key, size in self.sizes(LOCKS) if size]

    def find_runs(self) -> Iterator[Remote]:
        folders, objects = self._listing("")
        if PRIVATE in folders:
            yield self.path
            return
        for name in sorted({*folders, *objects}):
            child = location(f"{self.path}/{name}", self.path.options)
            assert isinstance(child, Remote)
            if name in folders:
                yield from BucketFolder(child).find_runs()
            elif name.lower().endswith(".zip"):
                yield child


def _joined(parts: bytes | Iterable[bytes]) -> memoryview:
    body = bytearray()
    for part in [parts] if isinstance(parts, bytes) else parts:
        body += part
    return memoryview(body)


def _name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
