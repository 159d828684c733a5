"""Requests to a bucket: retried where that may help, and reported without secrets."""

import math
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from obstore import exceptions
from obstore.store import ObjectStore, from_url

from tracestore.errors import InvalidInputError, ReadError, TraceError, WriteError, _refused_write
from tracestore.store.backends.bucket.failures import Failure, scrubbed
from tracestore.store.backends.bucket.retries import Retries
from tracestore.store.backends.paths import Remote

if TYPE_CHECKING:  # these exist only in obstore's stubs
    from obstore import ObjectMeta, UpdateVersion

type Request[T] = Callable[[ObjectStore, str], T]
type Meta = ObjectMeta
type Version = UpdateVersion

LEASE_SECONDS = 60.0
_OF_THE_CLIENT = "allow_http", "timeout", "connect_timeout", "proxy_url"
_ALLOW_HTTP = "AWS_ALLOW_HTTP", "AZURE_ALLOW_HTTP", "GOOGLE_ALLOW_HTTP"


class ConflictError(WriteError):
    """An object is not in the state that a request named."""


class Service(NamedTuple):
    """Where the three services differ."""

    most_parts: int  # of one upload
    largest_put: int  # in one request, and no service copies less
    most_deleted: int  # by one request
    reads_from_end: bool = True
    keeps_empty_folders: bool = False
    copies_late: bool = False  # it may answer first, and the copy is empty until it is done


_S3 = Service(10_000, 5 * 10**9, 1000)
_GOOGLE = Service(10_000, 5 * 10**9, 1)  # it takes larger puts, but they cannot be resumed
_AZURE = Service(
    50_000, 5000 * 2**20, 256, reads_from_end=False, keeps_empty_folders=True, copies_late=True
)


def service_of(scheme: str) -> Service:
    return {"s3": _S3, "s3a": _S3, "gs": _GOOGLE}.get(scheme.lower(), _AZURE)


class _Connection:
    wants_bare_tags: bool | None = None  # once the server's conditions have been tried

    def __init__(self, bucket: str, options: dict[str, Any]) -> None:
        self._bucket, self._options = bucket, dict(options)
        self.retries = Retries(bucket, self._options.pop("retry_config", None) or {})
        # obstore's 30 s covers a whole transfer, which a large shard on a slow link exceeds.
        given = {name: self._options.pop(name) for name in _OF_THE_CLIENT if name in options}
        given |= self._options.get("client_options") or {}
        # Any client_options hide those of the environment from obstore.
        if any(os.environ.get(name, "").lower() in ("1", "true") for name in _ALLOW_HTTP):
            given.setdefault("allow_http", True)
        self._options["client_options"] = {"timeout": timedelta(minutes=10), **given}
        self.store = from_url(bucket, retry_config={"max_retries": 0}, **self._options)

    @cached_property
    def store_for_parts(self) -> ObjectStore:
        return from_url(self._bucket, retry_config=self.retries.for_parts(), **self._options)


# Never freed: in a forked child that would close connections which the parent still polls.
_connections: dict[str, _Connection] = {}
_lock = threading.Lock()
_owner: int | None = None


class Client:
    def __init__(self, url: Remote) -> None:
        self.url = url
        scheme, _, rest = url.partition("://")
        bucket, _, self.prefix = rest.partition("/")
        self.service = service_of(scheme)
        self._bucket = f"{scheme}://{bucket}"
        self._options = dict(url.options)
        self.lease_seconds = _seconds(self._options.pop("lease_seconds", LEASE_SECONDS))
        self._identity = repr((self._bucket, sorted(self._options.items())))

    def path(self, key: str) -> str:
        return f"{self.prefix}/{key}".strip("/")

    def connection(self) -> _Connection:
        global _owner
        if _owner not in (None, os.getpid()):
            raise InvalidInputError(
                f"{self.url}: this process was forked from one that had used object storage, whose "
                'client would hang here. Start workers with the "spawn" or "forkserver" method.'
            )
        with _lock:
            _owner = os.getpid()
            if self._identity not in _connections:
                _connections[self._identity] = self._connect()
            return _connections[self._identity]

    def _connect(self) -> _Connection:
        try:
            return _Connection(self._bucket, self._options)
        except (exceptions.BaseError, ValueError, TypeError, AttributeError) as error:
            reason = scrubbed(error, self._options)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which cannot be imported
                raise
            reason = "one of them belongs in client_options"
        raise InvalidInputError(f"{self.url}: storage_options are not valid: {reason}")

    def call[T](
        self, request: Request[T], key: str, *, writes: bool = False, in_parts: bool = False
    ) -> T:
        """`request(store, path)`, which must be safe to repeat.

        A failed condition raises `ConflictError`, and reading what is absent `FileNotFoundError`.
        """
        connection = self.connection()
        store = connection.store_for_parts if in_parts else connection.store

        def attempt() -> T | Failure:
            try:
                return request(store, self.path(key))
            except TraceError:
                raise
            except (exceptions.BaseError, OSError, ValueError) as error:
                return Failure(error, self._options)

        result = connection.retries.run(attempt, self.lease_seconds / 4)
        if not isinstance(result, Failure):
            return result
        if result.is_missing and not writes:
            raise FileNotFoundError(key)
        refusal = str(_refused_write(self.url, key or "the object", result.reason))
        if result.is_conflict and (writes or result.status == 412):
            raise ConflictError(refusal)
        if writes:
            raise WriteError(refusal)
        raise ReadError(f"{self.url}: could not read {key or 'the listing'}: {result.reason}.")


def _seconds(given: Any) -> float:
    try:
        if 0 < (seconds := float(given)) < math.inf:
            return seconds
    except (TypeError, ValueError):
        pass
    raise InvalidInputError(f"lease_seconds={given!r} must be a number above zero.")
