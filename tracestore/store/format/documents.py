"""JSON files that carry their own checksum. Those that cannot be rebuilt are kept twice."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import google_crc32c

from tracestore._utils.aliases import Json
from tracestore.errors import DamagedRunError, InvalidInputError
from tracestore.store.backends import CorruptError, Folder, Source

FORMAT = 3
ROOT = "zarr.json"
UNSEALED = {"tracestore_crc32c": "00000000", "tracestore_format": FORMAT}
MAX_DOCUMENT_BYTES = 256 * 2**20

_CHECKSUM = re.compile(rb'"tracestore_crc32c":"([0-9a-f]{8})"')
_VERSION = re.compile(rb'"tracestore_format":\s*(\d{1,9})')


def seal(body: Json) -> bytes:
    """JSON for a body that holds `UNSEALED`, with the checksum filled in."""
    return _sealed(json.dumps(body, separators=(",", ":"), allow_nan=False).encode())


def is_sealed(text: bytes) -> bool:
    return _CHECKSUM.search(text) is not None and _sealed(text) == text


def _sealed(text: bytes) -> bytes:
    blank = _CHECKSUM.sub(b'"tracestore_crc32c":"00000000"', text, count=1)
    return _CHECKSUM.sub(b'"tracestore_crc32c":"%08x"' % google_crc32c.value(blank), blank, count=1)


def version_of(text: bytes) -> int:
    return int(found[1]) if (found := _VERSION.search(text)) else 0


def refuse_newer(source: Source, text: bytes) -> None:
    if version_of(text) > FORMAT:
        raise InvalidInputError(
            f"{source.path} has format version {version_of(text)}, and this tracestore reads up "
            f"to version {FORMAT}. Upgrade tracestore."
        )


def read_text(source: Source, key: str) -> bytes | None:
    """A metadata file's bytes: none if it is absent, and empty if it cannot be read."""
    try:
        return source.read(key, MAX_DOCUMENT_BYTES)
    except CorruptError:
        return b""


def copies(name: str) -> tuple[str, str]:
    return f"{name}.json", f"{name}.copy.json"


def put_document(folder: Folder, name: str, body: Json) -> None:
    """Make everything put so far durable, and only then the document that refers to it."""
    folder.sync()
    text = seal({**UNSEALED, **body})
    for key in reversed(copies(name)):
        folder.put(key, text)
    folder.sync()


def _parsed[T](text: bytes, parse: Callable[[Json], T]) -> T:
    return parse({k: v for k, v in json.loads(text).items() if k not in UNSEALED})


_parsed_once: Callable[..., Any] = lru_cache(2)(_parsed)


def get_document[T](
    source: Source, name: str, parse: Callable[[Json], T], *, is_shared: bool = False
) -> T | None:
    """A result that `is_shared` must not be changed, and is not parsed again from the same text."""
    found = False
    for key in copies(name):
        text = read_text(source, key)
        found |= text is not None
        if text and is_sealed(text):
            refuse_newer(source, text)
            try:
                return _parsed_once(text, parse) if is_shared else _parsed(text, parse)
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                continue
    if found:
        raise DamagedRunError(
            f"{source.path}: {name}.json and its copy are both damaged. "
            "ts.verify lists the damage, and ts.repair keeps what is sound."
        )
    return None
