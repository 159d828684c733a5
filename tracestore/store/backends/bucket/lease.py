"""A lock in a bucket: an object that its holder keeps rewriting, and empties when it is done."""

import json
import random
import threading
import time
import uuid
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from obstore import exceptions
from obstore.store import ObjectStore

from tracestore._utils.threads import start_thread
from tracestore.errors import ChainBusyError, TraceError
from tracestore.store.backends.bucket import conditions
from tracestore.store.backends.bucket.client import Client, ConflictError, Version
from tracestore.store.backends.bucket.conditions import get_whole, version_of
from tracestore.store.backends.sources import LOCKS, MOST_TRIES, PRIVATE, busy, displaced

_CLOCK = f"{PRIVATE}/clock"


class _Seen(NamedTuple):
    version: Version
    modified: float
    token: str | None  # None once it is released
    seconds: float
    text: bytes


class Lease:
    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name
        self._key = f"{LOCKS}/{name}"
        self._seconds = client.lease_seconds
        self._token = uuid.uuid4().hex
        self._version: Version | None = None
        self._renewed = (0.0, 0.0)
        self._is_lost = False
        self._lock = threading.Lock()
        self._released = threading.Event()

    def acquire(self, wait: bool | None) -> None:
        """Take a free or expired lease. A holder is known to live once it is seen to renew."""
        conditions.wants_bare_tags(self._client, self._key)  # or refuses the server
        watched, expiry, refusals = None, 0.0, 0
        while True:
            seen = self._look()
            if seen and seen.token:
                has_renewed, refusals = watched not in (None, seen.version), 0
                if watched != seen.version:
                    watched, expiry = seen.version, time.monotonic() + self._time_left(seen)
                # An outage kept the holder from renewing too, so its time starts again.
                back_at = self._client.connection().retries.back_at
                if time.monotonic() < max(expiry, back_at + seen.seconds):
                    if wait is False or (has_renewed and not wait):
                        raise busy(self._client.url, self._name)
                    time.sleep(random.SystemRandom().uniform(0.02, 0.2))
                    continue
            self._version = seen.version if seen else None
            try:
                self._renew()
                break
            except ConflictError:
                if (refusals := refusals + 1) == MOST_TRIES:  # and never was a holder seen
                    raise
        start_thread(self._keep, "lease")

    def check(self) -> None:
        """Raise unless nobody else can have taken the lease by now."""
        if self._is_fresh() or self._released.is_set():
            return
        with self._lock:
            if not self._is_fresh():
                self._extend()
        if self._is_lost:
            raise ChainBusyError(
                f"{self._client.url}: another writer took over {self._name.replace('-', ' ', 1)} "
                "while this one was paused or cut off. This one stops, and the run is intact."
            )

    def confirm(self) -> None:
        """Raise unless it is still there, as it is not once its run has been removed."""
        seen = self._look()
        if (seen is None or seen.token != self._token) and not self._released.is_set():
            raise displaced(self._client.url)

    def release(self) -> None:
        self._released.set()
        with self._lock, suppress(TraceError):  # it expires by itself
            self._client.call(partial(self._put, body=b""), self._key, writes=True)

    def _put(self, store: ObjectStore, path: str, body: bytes) -> Version:
        condition = conditions.condition_for(self._client, self._key, self._version)
        return conditions.put_over(store, path, body, condition)

    def _is_fresh(self) -> bool:
        # The monotonic clock stands still while a machine sleeps, and the other can be set back.
        age = max(time.monotonic() - self._renewed[0], time.time() - self._renewed[1])
        return age < 0.75 * self._seconds and not self._is_lost

    def _keep(self) -> None:
        while not self._released.wait(self._seconds / 4) and not self._is_lost:
            with self._lock, suppress(TraceError):  # `check` reports it to the writer
                self._extend()

    def _extend(self) -> None:
        if not (self._is_lost or self._released.is_set()):
            try:
                self._renew()
            except ConflictError:
                self._is_lost = True

    def _renew(self) -> None:
        """Raises `ConflictError` if another has it."""
        sent: dict[bytes, tuple[float, float]] = {}

        def put(store: ObjectStore, path: str) -> bytes:
            # An e-tag is a digest of the body, so each renewal must differ from the last.
            body = {"token": self._token, "seconds": self._seconds, "beat": uuid.uuid4().hex}
            text = json.dumps(body).encode()
            sent[text] = time.monotonic(), time.time()
            self._version = self._put(store, path, text)
            return text

        try:
            self._renewed = sent[self._client.call(put, self._key, writes=True)]
        except ConflictError:
            seen = self._look()
            if seen is None or seen.token != self._token or seen.version == self._version:
                raise
            # An earlier try landed, and its answer was lost. It counts from when it was sent.
            self._version, self._renewed = seen.version, sent.get(seen.text, (0.0, 0.0))
            if not self._is_fresh():
                self._renew()

    def _look(self) -> _Seen | None:
        try:
            meta, text = self._client.call(get_whole, self._key)
        except FileNotFoundError:
            return None
        try:
            body = json.loads(text)
            token, seconds = body["token"], float(body["seconds"])
        except (ValueError, KeyError, TypeError):
            token, seconds = "unreadable" if text else None, self._seconds
        return _Seen(version_of(meta), meta["last_modified"].timestamp(), token, seconds, text)

    def _time_left(self, seen: _Seen) -> float:
        """By the server's clock, which counts whole seconds. Ours may be far from it."""

        def server_time(store: ObjectStore, path: str) -> float:
            # Google refuses this just after another waiter's. An older time only adds to the wait.
            with suppress(exceptions.GenericError):
                store.put(path, b"")
            return store.head(path)["last_modified"].timestamp()

        try:
            age = self._client.call(server_time, _CLOCK) - seen.modified
        except FileNotFoundError:
            age = 0
        return min(seen.seconds, seen.seconds + 1 - age)
