"""A switch: the document that replaces some of a run's files with staged ones, in one step.

Writing it is the step. The files are moved afterwards, and until then readers see the run through
it. `store/write/switching.py` makes and completes switches.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from tracestore._utils.aliases import Json
from tracestore.errors import DamagedRunError
from tracestore.store.backends.ranges import Ranges
from tracestore.store.backends.sources import MOST_TRIES, PRIVATE, ReplacedError, Source
from tracestore.store.backends.spellings import canonical
from tracestore.store.format import catalog, inventory
from tracestore.store.format.documents import ROOT, copies, get_document, read_text, refuse_newer
from tracestore.store.format.names import is_safe_key

SWITCH = f"{PRIVATE}/switch"
# Format 1's own ways of replacing a run and a saved group.
ERASING, INCOMING = f"{PRIVATE}/erasing", f"{PRIVATE}/incoming"


@dataclass(frozen=True)
class Switch:
    stage: str  # the prefix of the staged files
    added: list[str]
    removed: list[str]
    aside: str | None = None  # the folder that takes the removed files, if they are kept
    into: str = ""  # the prefix that takes the place of `stage`

    def staged(self, key: str) -> str:
        return self.stage + key.removeprefix(self.into)

    @classmethod
    def from_json(cls, body: Json) -> Self:
        switch = cls(**body)
        for key in (*switch.added, *switch.removed, switch.stage, switch.aside or ""):
            if key.startswith("/") or ".." in key.split("/"):
                raise ValueError(f"{key!r} leads out of the run")
        return switch


def unfinished(source: Source) -> list[Switch]:
    """Those that are being completed, or whose process died."""
    names = {f"{PRIVATE}/{name}" for name in source.names(PRIVATE)}
    if names & {*copies(SWITCH)} and (switch := get_document(source, SWITCH, Switch.from_json)):
        return [switch]
    if f"{ERASING}.json" in names:
        return [_erasing(source)]
    return list(_incoming(source)) if INCOMING in names else []


def _erasing(source: Source) -> Switch:
    removed = inventory.draw_files(source)
    with suppress(DamagedRunError):
        for name in filter(is_safe_key, get_document(source, ERASING, lambda b: b["groups"]) or ()):
            removed += inventory.saved_files(source, name)
    return Switch("", [], [*removed, *copies(ERASING)])


def _incoming(source: Source) -> Iterator[Switch]:
    for name in source.names(INCOMING):
        group = catalog.sound_saved(source, name)
        stage = f"{INCOMING}/{name}/{group.uid}" if group else None
        if stage and source.exists(f"{stage}/{ROOT}"):
            added = [name + key.removeprefix(stage) for key in source.files(stage)]
            yield Switch(stage, added, inventory.group_files(source, name, None), into=name)


class Switched(Source):
    """A run as it will be once a switch is complete."""

    def __init__(self, source: Source, switch: Switch) -> None:
        self._source, self._switch = source, switch
        self.path, self.kind = source.path, source.kind

    @cached_property
    def _added(self) -> set[str]:
        return set(map(canonical, self._switch.added))

    @cached_property
    def _hidden(self) -> set[str]:
        return {*map(canonical, self._switch.removed), ROOT} - self._added

    @contextmanager
    def open(self, key: str) -> Iterator[Ranges]:
        if canonical(key) in self._hidden:
            raise FileNotFoundError(key)
        is_staged = canonical(key) in self._added and self._source.exists(self._switch.staged(key))
        try:
            with self._source.open(self._switch.staged(key) if is_staged else key) as file:
                yield file
        except FileNotFoundError:
            if is_staged:
                raise ReplacedError from None
            raise

    def exists(self, key: str) -> bool:
        is_added, is_hidden = canonical(key) in self._added, canonical(key) in self._hidden
        return is_added or (not is_hidden and self._source.exists(key))

    def names(self, folder: str) -> list[str]:
        start = f"{folder}/".lstrip("/")
        names = {n for n in self._source.names(folder) if canonical(start + n) not in self._hidden}
        added = (key.removeprefix(start) for key in self._switch.added if key.startswith(start))
        return sorted(names | {key.partition("/")[0] for key in added})

    def sizes(self, folder: str = "") -> Iterator[tuple[str, int]]:
        found = self._source.sizes(folder)
        return ((key, size) for key, size in found if canonical(key) not in self._hidden)

    def live_claims(self) -> set[str]:
        return self._source.live_claims()

    def each[S, T](self, function: Callable[[S], T], items: Iterable[S]) -> list[T]:
        return self._source.each(function, items)


def current(source: Source) -> Source:
    """The run as readers must see it."""
    for switch in unfinished(source):
        source = Switched(source, switch)
    return source


def steadily[T](source: Source, read: Callable[[Source], T]) -> T:
    """`read` the run's documents, and again if it was replaced meanwhile."""
    refuse_newer(source, read_text(source, ROOT) or b"")
    last_failure = None
    for _ in range(MOST_TRIES):
        view = current(source)
        manifest = read_text(view, copies(catalog.MANIFEST)[0])
        try:
            result = read(view)
        except DamagedRunError as error:
            if (manifest, str(error)) == last_failure:
                raise
            last_failure = manifest, str(error)
            continue
        after = current(source)
        if type(after) is type(view) and read_text(after, copies(catalog.MANIFEST)[0]) == manifest:
            return result
    raise source.too_lively("the run")
