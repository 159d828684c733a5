"""When a writer takes its sampler's state, and whether that state can be trusted."""

import sys
import threading
import time
from collections.abc import Callable

from tracestore._utils import signals
from tracestore._utils.aliases import PyTree
from tracestore._utils.pieces import numpy_type
from tracestore._utils.states import PlainState, is_deferred
from tracestore.errors import InvalidInputError
from tracestore.store.format.checkpoints import Checkpoint
from tracestore.store.write.base import Base
from tracestore.store.write.frozen import Frozen
from tracestore.store.write.intake.draws import LARGE_TENSOR
from tracestore.store.write.intake.states import Mirrored, has_moved_on, mirrored, proved
from tracestore.store.write.ledger import Ledger
from tracestore.store.write.pipeline import Pipeline

# A function for the state after so many steps, its thread, and the interruptions before that draw.
type Unasked = tuple[Callable[[], PyTree], int, threading.Thread, object]


class Checkpointing:
    """Takes the states of one writer. The first is read back, and later ones are only copied.

    Attributes:
        unasked: What came with the last draw, if that was a function which has not been called.
    """

    def __init__(self, ledger: Ledger, frozen: Frozen, base: Base) -> None:
        self._ledger, self._frozen, self._base = ledger, frozen, base
        self.unasked: Unasked | None = None
        self._due = 0.0  # when a function is next called
        self._is_proved = False  # whether a state has been read back
        self._mirrored: Mirrored = {}  # by the last state that a function gave

    def is_due(self, draws: int) -> bool:
        """Whether to ask for the state that follows so many draws."""
        if self._ledger.processes > 1:  # their clocks differ, so they ask as they commit
            return False
        return draws == self._ledger.settings.draws or time.monotonic() >= self._due

    def _plain(self, state: PyTree, *, is_copied: bool) -> PlainState:
        self._base.look_again()
        with self._frozen.taking("state"):
            return PlainState(state, is_copied=is_copied, file_of=self._file_of)

    def _file_of(self, tensor: PyTree, is_frozen: bool) -> str | None:
        """Only the first state adds files. An average of weights is frozen too, and yet moves."""
        if type(tensor) is not sys.modules["torch"].Tensor or tensor.is_meta:
            return None
        if is_frozen and not self._is_proved and tensor.numel() >= LARGE_TENSOR:
            return self._frozen.name(tensor, numpy_type(tensor.dtype).name)
        return self._frozen.known_name(tensor)

    def take(self, state: PyTree, pipeline: Pipeline) -> None:
        """For a commit that comes before the state changes again, so nothing is copied."""
        plain = self._plain(state, is_copied=False)
        self._mirrored = mirrored(plain.tree, pipeline.last_draw())
        checkpoint = Checkpoint(plain.tree) if self._is_proved else self._proved(plain)
        if self._ledger.manifest is None:
            raise InvalidInputError("A checkpoint needs a draw before it. Add one first.")
        pipeline.mark(checkpoint)
        self.unasked = None

    def add_with(self, state: PyTree, add: Callable[[], object], pipeline: Pipeline) -> None:
        """Add draws, and copy their state. A later commit packs it, unless a newer one has come."""
        pipeline.awaits_state, self.unasked = True, None
        try:
            if is_deferred(state):
                self._add_and_ask(state, add, pipeline)
            else:
                plain = self._plain(state, is_copied=True)
                copied = plain.tree if self._is_proved else self._proved(plain)
                add()
                pipeline.mark(copied)
        finally:
            pipeline.awaits_state = False

    def _add_and_ask(
        self, function: Callable[[], PyTree], add: Callable[[], object], pipeline: Pipeline
    ) -> None:
        is_first = not pipeline.is_started
        add()
        pipeline.start()
        try:
            plain = self._plain(function(), is_copied=True)
            pipeline.mark(plain.tree if self._is_proved else self._proved(plain))
            self._mirrored = mirrored(plain.tree, pipeline.last_draw())
        except Exception as error:
            if is_first:  # a draw without a checkpoint would be made twice by a resume
                pipeline.fail(error)
            raise
        self._due = time.monotonic() + self._ledger.settings.commit_every / 4

    def ask_at_close(self, pipeline: Pipeline) -> str | None:
        """Take the state that the last draw came with. Return what was wrong with it, if anything.

        A sampler that was broken off may be in the middle of a step, whose state follows no draw.
        """
        if self.unasked is None:
            return None
        function, steps, thread, interruptions = self.unasked
        is_stepping = thread is not threading.current_thread() and thread.is_alive()
        is_broken_off = (
            interruptions != signals.interruptions()
            or signals.is_in_handler()
            or isinstance(sys.exception(), StopIteration)
        )
        if steps != pipeline.steps or is_stepping or is_broken_off:
            return None
        try:
            state = self._plain(function(), is_copied=False).tree
            if has_moved_on(state, pipeline.last_draw(), self._mirrored):
                return "it has changed since the last draw"
            pipeline.mark(Checkpoint(state))
        except Exception as error:  # the program may have let go of what the function needs
            return f"asking for it raised {error!r}"
        return None

    def _proved(self, plain: PlainState) -> Checkpoint:
        checkpoint = proved(plain)
        self._base.add_modules(plain.modules)
        self._is_proved = True
        return checkpoint
