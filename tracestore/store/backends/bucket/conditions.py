"""Conditional puts, and a trial of whether a server honours them."""

import uuid
from contextlib import suppress
from typing import Any

from obstore import exceptions
from obstore.store import ObjectStore

from tracestore.errors import TraceError, WriteError
from tracestore.store.backends.bucket.client import Client, ConflictError, Meta, Version


def version_of(found: Any) -> Version:
    """Of an object's metadata or a put's result. Google goes by `version`, the others by e-tag."""
    e_tag: Version = {"e_tag": found["e_tag"]}
    return e_tag | {"version": found["version"]} if found["version"] else e_tag


def condition_for(client: Client, key: str, version: Version | None) -> Version | None:
    """A version as this server wants it named."""
    return _unquoted(version) if version and wants_bare_tags(client, key) else version


def get_whole(store: ObjectStore, path: str) -> tuple[Meta, bytes]:
    reply = store.get(path)
    return reply.meta, bytes(reply.bytes())


def put_over(
    store: ObjectStore, path: str, body: Any, condition: Version | None, **more: Any
) -> Version:
    """Replace that version, or create the object if there is none to replace."""
    try:
        return version_of(store.put(path, body, mode=condition or "create", **more))
    except FileNotFoundError as error:
        if condition is None:
            raise
        raise exceptions.PreconditionError(*error.args) from None


def wants_bare_tags(client: Client, key: str) -> bool:
    """Some Ceph servers match an e-tag only without its quotes.

    A process asks each server once, with an object beside `key`, and refuses one that fails.
    """
    connection = client.connection()
    if connection.wants_bare_tags is None:
        connection.wants_bare_tags = _try_conditions(client, key)
    return connection.wants_bare_tags


def _try_conditions(client: Client, key: str) -> bool:
    path = f"{client.path(key)}.trial-{uuid.uuid4().hex}"

    def put(condition: Version | None) -> Version | None:
        """The new version, if the put took effect."""
        body = uuid.uuid4().bytes
        with suppress(ConflictError):
            return client.call(
                lambda store, _: put_over(store, path, body, condition), key, writes=True
            )
        with suppress(FileNotFoundError):  # an earlier try may have landed, and its answer be lost
            meta, found = client.call(lambda store, _: get_whole(store, path), key)
            return version_of(meta) if found == body else None
        return None

    def refusal(fault: str) -> WriteError:
        return WriteError(
            f"{client.url}: the server {fault}. Without conditional puts two writers could "
            "replace each other's draws. Upgrade the server, or write to a folder and upload it."
        )

    first = put(None)
    try:
        if first is None:
            raise refusal("refuses to create an object on the condition that it is new")
        if put(None):
            raise refusal("replaces an object that it was told only to create")
        is_bare = put(first) is None
        if is_bare and put(_unquoted(first)) is None:
            raise refusal("refuses to replace an object whose version is named")
        if put(_unquoted(first) if is_bare else first):
            raise refusal("replaces an object although another version is named")
        return is_bare
    finally:
        with suppress(TraceError):
            client.call(lambda store, _: store.delete(path), key, writes=True)


def _unquoted(version: Version) -> Version:
    return version | {"e_tag": (version["e_tag"] or "").strip('"')}
