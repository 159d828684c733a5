"""Reading parts of one object."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

from obstore.store import ObjectStore

from tracestore.store.backends.bucket.client import Client, ConflictError
from tracestore.store.backends.ranges import Ranges
from tracestore.store.backends.sources import ReplacedError

if TYPE_CHECKING:
    from obstore import GetOptions

_LARGEST_WHOLE = 64 * 2**20


class ObjectRanges(Ranges):
    """Every request after the first names the version, so parts of two are never mixed."""

    largest_request, largest_gap = 8 * 2**20, 2**18

    def __init__(self, client: Client, key: str) -> None:
        self._client, self._key = client, key
        self._version: GetOptions = {}

    def _get(
        self, options: "GetOptions", check_size: Callable[[int], object] = int
    ) -> tuple[int, bytes]:
        def get(store: ObjectStore, path: str) -> tuple[int, bytes]:
            reply = store.get(path, options=options | self._version)
            meta = reply.meta
            check_size(meta["size"])
            is_wanted = "range" in options or meta["size"] <= _LARGEST_WHOLE
            data = bytes(reply.bytes()) if is_wanted else b""
            self._version = {"if_match": meta["e_tag"]}
            return meta["size"], data

        try:
            return self._client.call(get, self._key)
        except ConflictError:
            raise ReplacedError from None

    def size(self) -> int:
        meta = self._client.call(lambda store, path: store.head(path), self._key)
        self._version = {"if_match": meta["e_tag"]}
        return meta["size"]

    def whole(self, check_size: Callable[[int], None]) -> bytes:
        size, data = self._get({}, check_size)
        if size <= _LARGEST_WHOLE:
            return data
        held = io.BytesIO()  # in ranges, so that no request times out, and a failure repeats one
        for start in range(0, size, self.largest_request):
            held.write(self.fetch(start, min(size, start + self.largest_request)))
        return held.getvalue()

    def tail(self, length: int) -> tuple[int, bytes]:
        if self._client.service.reads_from_end:
            try:
                return self._get({"range": {"suffix": length}})
            except FileNotFoundError:
                raise
            except OSError:  # an empty object has no range to give
                if self.size():
                    raise
                return 0, b""
        return super().tail(length)

    def fetch(self, start: int, end: int) -> bytes:
        return self._get({"range": (start, end)})[1]
