"""Who may write. POSIX record locks end with their process and are not inherited by a fork."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import fasteners

from tracestore.errors import ChainBusyError, WriteError
from tracestore.store.sources import PRIVATE

LOCKS = f"{PRIVATE}/locks"
_RUN = "run"

# Record locks do not tell threads apart, and closing any handle on the file releases them.
_in_process: dict[Path, threading.Lock] = {}
os.register_at_fork(after_in_child=_in_process.clear)


@contextmanager
def claim(run: Path, name: str, *, wait: bool = False) -> Iterator[None]:
    path = (run / LOCKS / name).resolve()
    busy = ChainBusyError(
        f"{run}: {name.replace('-', ' ', 1)} has a live writer. Close it or wait for its process "
        "to end; a dead writer's lock goes by itself."
    )
    with ExitStack() as held:
        local = _in_process.setdefault(path, threading.Lock())
        if not local.acquire(blocking=wait):
            raise busy
        held.callback(local.release)
        shared = fasteners.InterProcessLock(path)
        try:
            acquired = shared.acquire(blocking=wait, delay=0.002, max_delay=0.02)
        except (OSError, threading.ThreadError) as error:
            raise WriteError(
                f"{run}: could not take a lock ({error}). Writing needs a writable folder on a "
                "file system with POSIX locks."
            ) from error
        if not acquired:
            shared.lockfile.close()
            raise busy
        held.callback(shared.release)
        yield


def run_lock(run: Path) -> AbstractContextManager[None]:
    """Held briefly, to change what all writers share: the manifest and the published view."""
    return claim(run, _RUN, wait=True)


def ensure_idle(run: Path) -> None:
    """Raise if anything is being written. Call it under `run_lock`, which every claim awaits."""
    for name in os.listdir(run / LOCKS):
        if name != _RUN:
            with claim(run, name):
                pass
