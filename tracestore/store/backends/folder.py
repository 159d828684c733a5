"""A run in a folder of a local or shared file system."""

import errno
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tracestore._utils.workers import disk
from tracestore.errors import RunNotFoundError, TraceError, WriteError, _refused_write
from tracestore.store.backends import disks, locks, sources
from tracestore.store.backends.disks import sync_folder
from tracestore.store.backends.ranges import DiskRanges
from tracestore.store.backends.sources import LOCKS, PRIVATE, RUN, SCRATCH, CorruptError, Folder

_TEMPORARY = re.compile("[0-9a-f]{32}")


class _Batch(threading.local):
    files: list[tuple[str, str]] | None = None  # that await one flush, and the names they then get


class LocalFolder(Folder):
    path: Path
    pool = disk

    def __init__(self, path: Path, owner: str = RUN, prefix: str = "") -> None:
        super().__init__(path, owner, prefix)
        self._claims: dict[Path, dict[str, os.stat_result]] = {}  # each lock and its folder
        self._known: set[str] = set()
        self._unsynced: set[str] = set()
        self._batch = _Batch()
        self._syncing = threading.Lock()

    def _name(self, key: str) -> str:
        """For what is done to every file, as a `Path` costs more than most system calls."""
        return f"{self.path}/{self.spelled(key)}".rstrip("/")

    def _entries(self, folder: str) -> list[str]:
        return _listing(f"{self.path}/{folder}".rstrip("/"))

    def _file(self, key: str) -> Path:
        return Path(self._name(key))

    @contextmanager
    def open(self, key: str) -> Iterator[DiskRanges]:
        try:
            with _afresh(lambda name: open(name, "rb", buffering=0), self._name(key)) as file:
                yield DiskRanges(file)
        except (IsADirectoryError, NotADirectoryError) as error:
            raise CorruptError(f"the file cannot be read ({error})") from error
        except OSError as error:
            if error.errno == errno.ESTALE:  # on NFS, another machine has replaced it
                raise sources.ReplacedError from error
            raise

    def names(self, folder: str) -> list[str]:
        return sorted(_listing(self._name(folder)))

    def exists(self, key: str) -> bool:
        try:
            return bool(_afresh(os.stat, self._name(key)))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def sizes(self, folder: str = "") -> Iterator[tuple[str, int]]:
        top = self._file(folder)
        if folder and top.is_symlink():
            yield folder, 0
            return
        for parent, _, names in top.walk():
            inside = parent.relative_to(self._file("")).as_posix()
            for name in names:
                with suppress(FileNotFoundError):  # a live writer's temporary file
                    yield f"{inside}/{name}".removeprefix("./"), (parent / name).lstat().st_size

    def live_claims(self) -> set[str]:
        return {name for name in self.names(LOCKS) if locks.is_held(self.path / LOCKS / name)}

    @property
    def is_run(self) -> bool:
        return self.exists(PRIVATE)

    def put(self, key: str, parts: bytes | Iterable[bytes]) -> None:
        temporary = f"{self.path}/{SCRATCH}/{self.owner}/{os.urandom(16).hex()}"
        with self._changing(key):
            try:
                with self._with_parent(temporary, lambda: open(temporary, "wb", 0)) as file:
                    parts = [parts] if isinstance(parts, bytes) else parts
                    disks.write_parts(file.fileno(), parts, self.path)
                    if self._batch.files is not None:
                        self._batch.files.append((temporary, self._name(key)))
                        return
                    os.fsync(file.fileno())
                self._check_claims()
                self._rename(temporary, self._name(key))
            except BaseException:
                Path(temporary).unlink(missing_ok=True)
                raise

    def start_puts[T](self, write: Callable[[T], None], items: Sequence[T]) -> list[Future[None]]:
        if not disks.shares_a_flush(self.path, len(items)):
            return super().start_puts(write, items)
        return [self.pool.submit(self._put_together, write, items)]

    def _put_together[T](self, write: Callable[[T], None], items: Sequence[T]) -> None:
        """As in `put`, no file gets its name before its bytes are durable."""
        files = self._batch.files = []
        try:
            with self._changing("its files"), disks.flushed(self.path):
                for item in items:
                    write(item)
            with self._changing("its files"):  # a run that comes later has none of them to rename
                for temporary, target in files:
                    self._rename(temporary, target)
        except BaseException:
            for temporary, _ in files:
                Path(temporary).unlink(missing_ok=True)
            raise
        finally:
            self._batch.files = None

    def move(self, key: str, destination: str) -> None:
        with self._changing(destination):
            self._rename(self._name(key), self._name(destination))
        self._unsynced.add(os.path.dirname(self._name(key)))

    def _rename(self, file: str, target: str) -> None:
        self._with_parent(target, lambda: os.replace(file, target))
        parent = above = os.path.dirname(target)
        if parent not in self._known:  # whoever made the parents may not have synced them
            for _ in range(target.count("/", len(str(self.path)))):
                self._unsynced.add(above := os.path.dirname(above))
            self._known.add(parent)
        self._unsynced.add(parent)

    def _with_parent[T](self, file: Path | str, make: Callable[[], T]) -> T:
        try:
            return make()
        except FileNotFoundError:
            self._check_claims()
        os.makedirs(parent := os.path.dirname(file), exist_ok=True)
        self._known.discard(parent)
        return make()

    def remove(self, keys: Iterable[str]) -> None:
        parents: set[Path] = set()
        for key in keys:
            file = self._file(key)
            with self._changing(key), suppress(FileNotFoundError, NotADirectoryError):
                if file.is_symlink() or not file.is_dir():
                    os.unlink(file)
                    self._unsynced.add(str(file.parent))
            if not key.startswith(PRIVATE):  # where other writers may be about to put a file
                parents.update(file.parents[: key.count("/")])
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):  # unless it is empty
                os.rmdir(parent)
                self._spellings.forget()

    def clear(self, folder: str) -> None:
        with self._changing(folder), suppress(FileNotFoundError):
            shutil.rmtree(self._file(folder))
            self._unsynced.add(os.path.dirname(self._name(folder)))

    def sync(self) -> None:
        # In turns, or one thread would return while another still syncs its folders.
        with self._syncing, self._changing("its folders"):
            folders = self._unsynced.copy()
            self._unsynced.difference_update(folders)
            if disks.shares_a_flush(self.path, len(folders)):
                with disks.flushed(self.path):
                    return
            disk.map(sync_folder, folders)

    @property
    def is_file(self) -> bool:
        return self._file("").is_file()

    @property
    def is_folder(self) -> bool:
        return self.path.is_dir()

    def adopt(self, built: Path) -> bool:
        if is_vacant := not os.path.lexists(self.path):
            (built / LOCKS).mkdir(exist_ok=True)  # a full disk would refuse it to `ts.drop`
            built.rename(self.path)
            sync_folder(self.path.parent)
        return is_vacant

    def upload(self, file: Path) -> None:
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
        file.replace(self.path)
        sync_folder(self.path.parent)

    def find_runs(self) -> Iterator[Path]:
        if not self.path.exists():
            raise RunNotFoundError(f"There is nothing at {self.path}: the path does not exist.")
        if self.is_file:
            yield self.path
        for folder, subfolders, names in self.path.walk():
            if PRIVATE in subfolders:
                subfolders.clear()
                yield folder
                continue
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            yield from (folder / name for name in sorted(names) if name.lower().endswith(".zip"))

    def free_bytes(self) -> float:
        with self._changing("a draw"):
            return shutil.disk_usage(self.path).free

    @contextmanager
    def claim(self, name: str, *, wait: bool | None = None) -> Iterator[None]:
        file = self.path / LOCKS / name
        if not locks.EXIST:
            raise WriteError(
                f"{self.path}: writing a run to a folder needs POSIX locks, which Windows lacks. "
                "Use WSL, or a bucket. Opening, analysing and exporting work here."
            )
        with ExitStack() as held:
            self._check_claims()
            try:
                if not file.parent.is_dir():
                    file.parent.mkdir(parents=True, exist_ok=True)
                    self._unsynced.add(str(self.path))  # a run's mark, which no file may precede
                lock = held.enter_context(locks.holding(file, bool(wait)))
                self._claims[file] = {
                    str(file): os.fstat(lock),
                    str(file.parent): file.parent.stat(),
                }
            except BlockingIOError:
                raise sources.busy(self.path, name) from None
            except OSError as error:
                raise WriteError(
                    f"{self.path}: could not take a lock ({error.strerror}). Writing needs a "
                    "writable folder on a file system with POSIX locks."
                ) from error
            held.callback(self._claims.pop, file)
            self._spellings.forget()  # others may have replaced folders meanwhile
            half_written = filter(_TEMPORARY.fullmatch, self.names(f"{SCRATCH}/{name}"))
            self.remove(f"{SCRATCH}/{name}/{each}" for each in half_written)  # by a dead holder
            yield

    def claimed_names(self) -> list[str]:
        return self.names(LOCKS)

    def _check_claims(self) -> None:
        """A lock file that is held open keeps its inode, so no newcomer's can have the same.

        A copy made of hard links has that very file, but in another folder.
        """
        for held in list(self._claims.values()):
            try:
                is_same = all(os.path.samestat(os.stat(name), was) for name, was in held.items())
            except (FileNotFoundError, NotADirectoryError):
                is_same = False
            if not is_same:
                raise sources.displaced(self.path)

    @contextmanager
    def _changing(self, what: str) -> Iterator[None]:
        self._check_claims()
        try:
            yield
        except OSError as error:
            if isinstance(error, TraceError):
                raise
            self._check_claims()
            failure = _refused_write(self.path, what, error.strerror or error)
            failure.errno = error.errno
            raise failure from error


def _listing(folder: str) -> list[str]:
    try:
        return _afresh(os.listdir, folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _afresh[T](look: Callable[[str], T], file: str) -> T:
    """An NFS client remembers that a name was absent, until the folder above it is opened."""
    with suppress(FileNotFoundError):
        return look(file)
    with suppress(PermissionError):
        _afresh(os.scandir, os.path.dirname(file)).close()
    return look(file)
