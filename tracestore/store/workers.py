"""Threads that encode and write.

`concurrent.futures` stops taking work before `atexit` runs, where open writers must still commit.
"""

import os
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

# More than the cores, as some are always waiting on fsync.
_THREADS = min(8, (os.cpu_count() or 1) + 2)


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._tasks.put((future, function, args))
            self._unfinished += 1
            if self._threads < min(_THREADS, self._unfinished):
                threading.Thread(target=self._serve, name="tracestore-io", daemon=True).start()
                self._threads += 1
        return future

    def _serve(self) -> None:
        while True:
            try:
                self._run(*self._tasks.get(timeout=1.0))
            except queue.Empty:
                # Idle threads leave, so that a later fork finds none.
                with self._lock:
                    if self._tasks.empty():
                        self._threads -= 1
                        return

    def _run(self, future: Future[Any], function: Callable[..., Any], args: Any) -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._unfinished -= 1


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)
submit = _pool.submit


def finish(futures: Iterable[Future[Any]]) -> list[Any]:
    """Wait for all of them, so that nothing is still running when the first error is raised."""
    futures = list(futures)
    wait(futures)
    return [future.result() for future in futures]


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    return finish([submit(function, item) for item in items])
