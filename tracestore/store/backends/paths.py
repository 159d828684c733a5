"""What people give as a path: a local one, or the URL of object storage."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tracestore.errors import InvalidInputError

type PathLike = str | os.PathLike[str]
type Options = Mapping[str, Any] | None

_SCHEMES = ("s3", "s3a", "gs", "az", "adl", "azure", "abfs", "abfss")
_MANGLED_URL = re.compile(rf"(?:^|[/\\])({'|'.join(_SCHEMES)}|https?|file):[/\\]", re.IGNORECASE)


class Remote(str):
    """A URL that carries its storage options, which no text made from it shows."""

    options: dict[str, Any]


type Location = Path | Remote


def location(path: PathLike, storage_options: Options = None) -> Location:
    """A URL, or an absolute path, so that a later `chdir` changes nothing."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidInputError(f"{path!r} is not a path. Give a string or a pathlib.Path.")
    text = os.fspath(path)
    if "://" in text:
        url = urlsplit(text)
        if url.scheme != "file":
            return _remote(text, storage_options)
        text = unquote(url.path)
    if mangled := _MANGLED_URL.search(text):
        raise InvalidInputError(
            f"This path has a folder '{mangled[1]}:', which is what pathlib makes of a URL. Give "
            f"the URL as a string that starts with {mangled[1]}://."
        )
    if storage_options:
        raise InvalidInputError(f"{text} is local, so it takes no storage_options.")
    return Path(text).expanduser().absolute()


def _remote(text: str, storage_options: Options) -> Remote:
    url = urlsplit(text)
    if url.scheme not in _SCHEMES:
        raise InvalidInputError(
            f"{url.scheme}:// storage is not supported. Use a folder, s3://, gs:// or az://."
        )
    has_password = "@" in text and ":" in url.netloc  # one with a slash ends the host early
    has_user = "@" in url.netloc and not url.scheme.startswith("abfs")  # there it is a container
    if has_password or has_user or url.query:
        raise InvalidInputError(
            f"This {url.scheme}:// URL holds credentials or a query, which would show in messages. "
            "Pass them in storage_options or the environment."
        )
    if url.fragment:
        raise InvalidInputError(
            f"This {url.scheme}:// URL holds a '#', which ends a URL's path. Choose another name."
        )
    remote = Remote(text.rstrip("/"))
    remote.options = dict(storage_options or getattr(text, "options", {}))
    return remote


def shared_locations(*paths: PathLike, options: Options) -> list[Location]:
    """Places, with the storage options going to whichever is a URL."""
    places = list(map(location, paths))
    has_url = any(isinstance(place, Remote) for place in places)
    return [
        location(place, options) if isinstance(place, Remote) or not has_url else place
        for place in places
    ]


def path_within(inner: Location, outer: Location) -> str | None:
    """The key of one place in another, through links too. It is "" if they are the same."""
    if isinstance(inner, Remote) or isinstance(outer, Remote):
        below, top = (f"{each}/".replace("s3a://", "s3://", 1) for each in (inner, outer))
        return below.removeprefix(top).rstrip("/") if below.startswith(top) else None
    real = inner.resolve()
    for parent in (real, *real.parents):
        with suppress(OSError):
            if parent.samefile(outer):
                return "/".join(real.relative_to(parent).parts)
    return None
