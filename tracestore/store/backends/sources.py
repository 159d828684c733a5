"""What every place that holds a run can do: `Source` to read it, and `Folder` to change it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from tracestore._utils.workers import Pool
from tracestore.errors import ChainBusyError, InvalidInputError, ReadError, WriteError
from tracestore.store.backends.paths import Location
from tracestore.store.backends.ranges import Ranges
from tracestore.store.backends.spellings import Spellings

PRIVATE = "_tracestore"  # the folder of everything that is not Zarr
LOCKS = f"{PRIVATE}/locks"
SCRATCH = f"{PRIVATE}/tmp"
RUN = "run"  # the claim on what all writers share

MOST_TRIES = 100
PIECE_BYTES = 2**22  # of a file that is not held whole


class CorruptError(Exception):
    """Bytes that fail a check. Callers add which variable and draws they belong to."""


class ReplacedError(Exception):
    """A file was replaced between two reads of it. Open it again."""


class Pieces(Iterable[bytes]):
    """A file of any size, which can be read again and so need never be held whole.

    A bucket may put it without a condition, so its key must be one that no other writer uses.
    """

    def __init__(self, size: Callable[[], int], read: Callable[[], Iterator[bytes]]) -> None:
        self.size, self._read = size, read

    def __iter__(self) -> Iterator[bytes]:
        return self._read()


class Source(ABC):
    """A key finds its file in any spelling. A listing has the spelling that is stored."""

    kind = "run"
    path: Location

    @abstractmethod
    def open(self, key: str) -> AbstractContextManager[Ranges]:
        """One version of a file. Opening or reading it may raise `FileNotFoundError`."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What a folder holds; nothing if it is absent."""

    @abstractmethod
    def exists(self, key: str) -> bool:
        """Whether there is such a file."""

    @abstractmethod
    def sizes(self, folder: str = "") -> Iterator[tuple[str, int]]:
        """The key and the stored bytes of every file under a folder. A link counts as a file."""

    def live_claims(self) -> set[str]:
        """The names that live writers hold. No lock is taken, so none is disturbed."""
        return set()

    @property
    def is_run(self) -> bool:
        return bool(self.names(PRIVATE))

    def files(self, folder: str = "") -> list[str]:
        return [key for key, _ in self.sizes(folder)]

    def each[S, T](self, function: Callable[[S], T], items: Iterable[S]) -> list[T]:
        """Map a function that reads, concurrently where reads are slow to answer."""
        return list(map(function, items))

    def using[T](self, key: str, use: Callable[[Ranges], T]) -> T:
        for _ in range(MOST_TRIES):
            try:
                with self.open(key) as file:
                    return use(file)
            except ReplacedError:
                continue
        raise self.too_lively(key)

    def too_lively(self, what: str) -> ReadError:
        return ReadError(
            f"{self.path}: {what} is rewritten faster than it can be read. Try again, or have "
            "the writer commit less often."
        )

    def read(self, key: str, limit: int | None = None) -> bytes | None:
        def check(size: int) -> None:
            if limit is not None and size > limit:
                raise InvalidInputError(
                    f"{self.path}: {key} is past the limit of {limit >> 20} MiB for metadata."
                )

        try:
            return self.using(key, lambda file: file.whole(check))
        except FileNotFoundError:
            return None

    def pieces(self, key: str) -> Pieces:
        def read() -> Iterator[bytes]:
            with self.open(key) as file:
                size = file.size()
                for start in range(0, size, PIECE_BYTES):
                    yield file.fetch(start, min(size, start + PIECE_BYTES))

        return Pieces(lambda: self.using(key, lambda file: file.size()), read)


class Folder(Source):
    """A file is whole or absent as soon as `put` returns, and durable once `sync` has.

    Every change first makes sure that the claims which this object took still hold at its path.

    Attributes:
        owner: The claim under which it writes.
        prefix: What goes before every key.
        pool: The threads for its writes.
    """

    pool: Pool

    def __init__(self, path: Location, owner: str = RUN, prefix: str = "") -> None:
        self.path, self.owner, self.prefix = path, owner, prefix
        self._spellings = Spellings(path, SCRATCH)

    def __reduce__(self) -> tuple[type, tuple[Location, str, str]]:
        return type(self), (self.path, self.owner, self.prefix)

    def within(self, folder: str) -> Self:
        """One of its folders, under the same claims."""
        inner = copy.copy(self)  # which goes by `__reduce__`, and so has no claims yet
        vars(inner).update(vars(self), prefix=f"{self.prefix}{folder}/")
        return inner

    def spelled(self, key: str) -> str:
        """A key with the prefix, as it is stored."""
        return self._spellings.of(self.prefix + key, self._entries)

    @abstractmethod
    def _entries(self, folder: str) -> list[str]:
        """What a folder holds, given as it is stored."""

    @abstractmethod
    def put(self, key: str, parts: bytes | Iterable[bytes]) -> None: ...

    def start_puts[T](self, write: Callable[[T], None], items: Sequence[T]) -> list[Future[None]]:
        """In the background, call a function that puts a file here for each item.

        No file need be there until all the futures are done, so that many can share the waiting.
        """
        return [self.pool.submit(write, item) for item in items]

    @abstractmethod
    def move(self, key: str, destination: str) -> None:
        """Move a file. It is at one place or at both, and never at neither."""

    @abstractmethod
    def remove(self, keys: Iterable[str]) -> None:
        """Remove those of the files that are there. A link goes without its target."""

    def clear(self, folder: str) -> None:
        self.remove(self.files(folder))

    @abstractmethod
    def sync(self) -> None: ...

    @property
    def is_file(self) -> bool:
        """Whether its own path names a file."""
        return self.exists("")

    @property
    @abstractmethod
    def is_folder(self) -> bool:
        """Whether its own path names a folder."""

    def adopt(self, built: Path) -> bool:
        """Make its own path that local folder, if one rename can do so."""
        return False

    @abstractmethod
    def upload(self, file: Path) -> None:
        """Make its own path that local file, at once and durably. The file may be used up."""

    @abstractmethod
    def find_runs(self) -> Iterator[Location]:
        """Run folders and `.zip` files at or under its path, in order. Runs are not entered."""

    @abstractmethod
    def free_bytes(self) -> float: ...

    @abstractmethod
    def claim(self, name: str, *, wait: bool | None = None) -> AbstractContextManager[None]:
        """Exclude all others, or raise `ChainBusyError`.

        With `wait=None` it waits only for as long as it takes to learn if the holder lives.
        """

    @abstractmethod
    def claimed_names(self) -> list[str]:
        """The claims that may have a holder."""


def busy(run: Location, name: str) -> ChainBusyError:
    return ChainBusyError(
        f"{run}: {name.replace('-', ' ', 1)} has a live writer. Close it or wait for its process "
        "to end; a dead writer's lock goes by itself."
    )


def displaced(run: Location) -> WriteError:
    return WriteError(
        f"{run} was moved, removed or replaced while it was being written. This writer stops, and "
        "leaves alone whatever is there now. If the run was moved, resume it in its new place."
    )
