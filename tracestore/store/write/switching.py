"""Build beside, then switch: the one way in which anything stored is replaced.

New files are staged inside the run. One document then makes them current, and whoever next holds
the run's lock moves them into place if their maker could not.
"""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from tracestore._utils import signals
from tracestore.errors import ChainBusyError, ReadError, RunExistsError, TraceError
from tracestore.store.backends import PRIVATE, RUN, Folder
from tracestore.store.backends.spellings import canonical, restored, without
from tracestore.store.format.documents import ROOT, copies, put_document, read_text, refuse_newer
from tracestore.store.format.inventory import STAGED, next_aside
from tracestore.store.format.own_files import is_claim, own_files
from tracestore.store.format.publish import publish, withdraw
from tracestore.store.format.switches import INCOMING, SWITCH, Switch, unfinished

_HIDDEN = "lost+found", "desktop.ini", "thumbs.db"  # besides the names that start with a dot


def visible_names(folder: Folder) -> list[str]:
    return [name for name in folder.names("") if name[0] != "." and name.lower() not in _HIDDEN]


@contextmanager
def locked(folder: Folder, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock on what all writers share, and first complete any unfinished switch."""
    with signals.uninterrupted(), folder.claim(RUN, wait=wait):
        settle(folder)
        yield


@contextmanager
def entered(folder: Folder) -> Iterator[None]:
    """`locked`, at the start of a job: it takes an empty folder, and clears what dead jobs left."""
    found = visible_names(folder)
    with suppress(ReadError):  # a bucket's keys may allow only what is under the path
        if not found and folder.is_file:
            raise RunExistsError(f"{folder.path} is a file. A run is written to a folder.")
    # Asked second: another writer may be starting, and it makes that folder first.
    if found and not folder.is_run:
        raise RunExistsError(
            f"{folder.path} is not a tracestore run and is not empty (it holds {found[0]!r}). "
            "Choose a new or empty folder; overwrite=True replaces only runs."
        )
    refuse_newer(folder, read_text(folder, ROOT) or b"")
    with locked(folder):
        clear_dead_stages(folder)
        yield


def clear_dead_stages(folder: Folder) -> None:
    """Call it under the lock, once every switch is complete."""
    for name in filter(is_claim, folder.names(STAGED)):
        claim = nullcontext() if name == RUN else folder.claim(restored(name), wait=False)
        with suppress(ChainBusyError), claim:
            folder.clear(f"{STAGED}/{name}")
    folder.clear(INCOMING)


def ensure_idle(folder: Folder, may_live: Callable[[str], bool] = lambda name: False) -> None:
    """Raise if anything is being written. Call it under the lock, as every claim is made.

    A caller that holds its own claim says so in `may_live`. Until then, that one may be another's.
    """
    for name in filter(is_claim, map(restored, folder.claimed_names())):
        if name != RUN and not may_live(name):
            with folder.claim(name):
                pass


@contextmanager
def staged(folder: Folder) -> Iterator[Folder]:
    """A place for new files, under the keys that they will have. Hold the folder's own claim."""
    top = f"{STAGED}/{folder.owner}"
    folder.clear(top)
    stage = folder.within(f"{top}/{uuid.uuid4().hex}")
    prefix, process = stage.prefix, os.getpid()
    try:
        yield stage
    finally:
        with suppress(TraceError):  # the next job clears it
            is_ours = process == os.getpid()  # a forked child comes here when it drops the writer
            if is_ours and all(each.stage != prefix for each in unfinished(folder)):
                folder.clear(top)


def switch(
    folder: Folder, stage: Folder | None, removed: Iterable[str], *, set_aside: bool = False
) -> str | None:
    """Replace files with all that are staged, under the lock. Return the set-aside folder."""
    added, removed = own_files(stage) if stage else [], list(dict.fromkeys(removed))
    for key in (*added, *removed):
        folder.spelled(key)  # which refuses a name in two spellings, while nothing has changed
    vacated = {PRIVATE, *map(_top, removed)}
    for name in {*map(_top, added)} - vacated:
        if folder.within(name).is_file:
            raise RunExistsError(f"{folder.path} has a file {name!r} where a group goes. Move it.")
    aside = next_aside(folder) if set_aside else None
    _complete(folder, Switch(stage.prefix if stage else "", added, removed, aside))
    return aside


def settle(folder: Folder) -> None:
    for each in unfinished(folder):
        _complete(folder, each)


def _complete(folder: Folder, plan: Switch) -> None:
    """Move a switch's files into place. A process that died may have moved any of them."""
    put_document(folder, SWITCH, vars(plan))
    staged_files = {*map(canonical, folder.files(plan.stage.rstrip("/")) if plan.stage else ())}
    coming = [key for key in plan.added if canonical(plan.staged(key)) in staged_files]
    staying = set(plan.added) - set(coming if plan.aside else ())
    going = without(plan.removed, staying)
    if groups := {*map(_top, plan.removed)} - {PRIVATE}:  # a group that only gains stays in view
        withdraw(folder, groups)

    def set_aside(key: str) -> None:
        target = f"{plan.aside}/{key}"
        # A bucket's copy that was cut short is empty.
        if folder.exists(key) and not (folder.exists(target) and folder.pieces(target).size()):
            folder.move(key, target)

    # Metadata goes first, so that no plain reader meets an array of old and new files.
    for is_metadata in (True, False):
        keys = [key for key in going if key.endswith(ROOT) == is_metadata]
        folder.each(set_aside, keys if plan.aside else ())
        folder.remove(keys)
        folder.sync()
    folder.each(lambda key: folder.move(plan.staged(key), key), coming)
    publish(folder, switched=plan.added)
    folder.remove(copies(SWITCH))
    folder.sync()


def _top(key: str) -> str:
    return key.partition("/")[0]
