"""Finding a file whose name a copy has spelled otherwise.

macOS and sync tools compose or decompose accents. `zip` does not mark its names as UTF-8, so
Python and Windows read them as code page 437.
"""

import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress

from tracestore.errors import InvalidInputError
from tracestore.store.backends.paths import Location


def restored(name: str) -> str:
    """A file's name as it was before any copies, if that had its accents composed."""
    with suppress(UnicodeError):
        while not name.isascii():  # each misreading made it longer
            name = unicodedata.normalize("NFC", name).encode("cp437").decode()
    return unicodedata.normalize("NFC", name) if unicodedata.is_normalized("NFD", name) else name


def canonical(key: str) -> str:
    """The same text for all spellings of a key. Compare listed keys with computed ones by this."""
    if key.isascii():
        return key
    return unicodedata.normalize("NFD", "/".join(map(restored, key.split("/"))))


def without(keys: Iterable[str], others: Iterable[str]) -> list[str]:
    """The keys that are no spelling of any of the `others`."""
    excluded = set(map(canonical, others))
    return [key for key in keys if canonical(key) not in excluded]


class Spellings:
    """How one place spells keys. A folder is listed once, and only for a name that is not ASCII.

    A name in two spellings is refused, as either may be stale, unless it is in the `scratch`.
    """

    def __init__(self, place: Location, scratch: str) -> None:
        self._place, self._scratch = place, scratch
        self._folders: dict[str, dict[str, list[str]]] = {}

    def of(self, key: str, names: Callable[[str], Iterable[str]]) -> str:
        """The key under which a file is, or would be put. `names` lists a folder."""
        if key.isascii():
            return key
        folder, slash, name = key.rpartition("/")
        folder = self.of(folder, names)
        if not name.isascii():
            if (listed := self._folders.get(folder)) is None:
                listed = {}
                for each in names(folder):
                    listed.setdefault(canonical(each), []).append(each)
                self._folders[folder] = listed
            found = listed.get(canonical(name), [name])
            if len(found) > 1 and folder != self._scratch:
                self.forget()
                both = " and ".join(ascii(folder + slash + each) for each in sorted(found))
                raise InvalidInputError(
                    f"{self._place} has one name in several spellings, {both}, as when a copy "
                    "from another system is copied back over a run. Copy the newer run into an "
                    "empty folder, or move the older spelling out of this one."
                )
            name = name if name in found else found[0]
        return folder + slash + name

    def forget(self) -> None:
        self._folders.clear()
