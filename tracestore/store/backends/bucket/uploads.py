"""Writing one object: whole and on a condition, or in parts."""

import uuid
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import suppress

from obstore.store import ObjectStore

from tracestore._utils.workers import Pool
from tracestore.errors import ReadError, WriteError
from tracestore.store.backends.bucket.client import Client, ConflictError, Version
from tracestore.store.backends.bucket.conditions import condition_for, put_over, version_of

LARGEST_HELD = 32 * 2**20  # of a file that can be read as it is sent
_SMALLEST_PART = 8 * 2**20
_MOST_CONFLICTS = 8
_MARK = "tracestore"  # the name of the object's metadata that holds the mark

# obstore asks for the next piece on a thread that may make no request of its own.
_feeders = Pool(16)


class Upload:
    """Its object bears a random mark, by which a write whose answer was lost is recognised.

    `check` is called before anything is sent, and raises unless the writer still may write.
    """

    def __init__(self, client: Client, key: str, check: Callable[[], None]) -> None:
        self._client, self._key, self._check = client, key, check
        self._mark = uuid.uuid4().hex

    def whole(
        self, body: memoryview, version: Version | None, confirm: Callable[[], None]
    ) -> Version | None:
        """`version` is a guess. Before any other is replaced, `confirm` is called."""

        def put(store: ObjectStore, path: str) -> Version:
            # After the version was read: while the lease holds, that was no successor's.
            self._check()
            return put_over(store, path, body, condition, attributes={_MARK: self._mark})

        for _ in range(_MOST_CONFLICTS):
            condition = condition_for(self._client, self._key, version)
            try:
                return self._client.call(put, self._key, writes=True)
            except ConflictError as error:
                refusal = str(error)
            version, is_ours = self._look()
            if is_ours:
                return version
            confirm()
        if version is None:  # as where Azure has a folder of that name
            raise WriteError(refusal)
        raise WriteError(
            f"{self._client.url}: something else keeps replacing {self._key}. Stop it, and resume."
        )

    def in_parts(self, pieces: Iterable[Buffer], size: int) -> Version | None:
        """obstore has no condition for this. Parts are as small as the service allows."""
        part = max(_SMALLEST_PART, -(-size // self._client.service.most_parts))
        failures: list[Exception] = []

        def checked() -> Iterator[Buffer]:
            for piece in pieces:
                self._check()
                yield piece
            self._check()

        def fed() -> Iterator[Buffer]:
            source = checked()
            try:
                while (piece := _feeders.submit(next, source, None).result()) is not None:
                    yield piece
            except Exception as error:
                failures.append(error)
                raise WriteError("The upload is given up.") from None

        def put(store: ObjectStore, path: str) -> Version:
            self._check()
            at_once = max(1, LARGEST_HELD // part)
            mark = {_MARK: self._mark}
            return version_of(
                store.put(path, fed(), attributes=mark, chunk_size=part, max_concurrency=at_once)
            )

        try:
            return self._client.call(put, self._key, writes=True, in_parts=True)
        except WriteError:
            if failures:  # the source's or the lease's, and not the service's
                raise failures[0] from None
            with suppress(ReadError):
                version, is_ours = self._look()
                if is_ours:
                    return version
            raise

    def _look(self) -> tuple[Version | None, bool]:
        def head(store: ObjectStore, path: str) -> tuple[Version, bool]:
            reply = store.get(path, options={"head": True})
            return version_of(reply.meta), reply.attributes.get(_MARK) == self._mark

        with suppress(FileNotFoundError):
            return self._client.call(head, self._key)
        return None, False
