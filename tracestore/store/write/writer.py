"""What a sampler holds: `append`, `extend` and `commit` for one chain or a range of chains."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Self

from tracestore._utils import signals
from tracestore._utils.aliases import Named, PyTree
from tracestore._utils.restoring import restored
from tracestore._utils.states import is_deferred
from tracestore.errors import InvalidInputError, _warn
from tracestore.store.format.records import Counts
from tracestore.store.format.values import pack
from tracestore.store.write.base import Base
from tracestore.store.write.checkpointing import Checkpointing
from tracestore.store.write.feeding import Feeder
from tracestore.store.write.frozen import Frozen
from tracestore.store.write.intake.draws import Leaves
from tracestore.store.write.intake.rows import fill_row
from tracestore.store.write.ledger import Ledger
from tracestore.store.write.pipeline import Pipeline
from tracestore.store.write.settings import is_count
from tracestore.store.write.tallies import stored_sums


class Writer:
    """Made by `ZarrTrace.writer`. Use it in a `with` block. Threads that share it take turns.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", resume=True).writer(identity={"seed": 0}) as writer:
        ...     rng = writer.state or np.random.default_rng(0)
        ...     while writer.n_draws < 100:
        ...         writer.append({"x": rng.normal()}, state=rng)
    """

    def __init__(self, ledger: Ledger, chain: int | range, identity: Named | None) -> None:
        self._ledger, self._chain = ledger, chain
        self._frozen, self._base = Frozen(ledger.put_constant), Base(identity or {})
        self._feeder = Feeder(ledger, self._frozen, self._base, isinstance(chain, range))
        self._states = Checkpointing(ledger, self._frozen, self._base)
        self._pipeline = Pipeline(ledger, self._base)
        self._turn = threading.RLock()
        self._closed = self._has_raised = False
        self._attrs: dict[str, object] = {}
        self._older_error = sys.exception()
        ledger.fetch_checkpoint()
        signals.watch(self, signals.Duties(self._rescue, self._end, self._disown))

    @cached_property
    def state(self) -> PyTree:
        """The sampler state of the newest checkpoint, or None."""
        return self._ledger.load_state()

    @property
    def n_draws(self) -> int:
        """Draws in each of the writer's chains, without warm-up."""
        return self._pipeline.counts.draws

    @property
    def n_warmup(self) -> int:
        """Warm-up draws in each of the writer's chains."""
        return self._pipeline.counts.warmup

    def append(
        self,
        values: PyTree,
        stats: PyTree = None,
        warmup: bool = False,
        *,
        state: PyTree = None,
    ) -> None:
        """Add one draw. It is copied, and refused whole if it does not fit.

        Args:
            values: Arrays or numbers by name, in dicts that may be nested. Or a network: a torch
                module or its state dict, a Flax or Equinox model, or any registered pytree.
            stats: The sampler's own, under ArviZ's names.
            warmup: Whether it is a warm-up draw.
            state: What the sampler needs to go on after this draw. It is copied, and the next
                commit saves it. If that is costly, give a function that returns it. This is called
                a few times in each `commit_every`, at the last expected draw, and by `close`.

        Raises:
            InvalidInputError: Names, shapes or types do not fit the first draw's, the state would
                not come back whole, or the writer is closed.
            WriteError: Storage refused a write. Committed draws are intact.

        Example:
            >>> import tracestore as ts
            >>> with ts.ZarrTrace("run").writer() as writer:
            ...     writer.append({"x": 0.5, "layer": {"w": [1.0, 2.0]}}, {"lp": -1.0})
            >>> list(ts.open("run").posterior)
            ['x', 'layer.w']
        """
        if state is None:
            with self._turn:
                pipeline = self._pipeline
                count = pipeline.count
                for_values, for_stats, has_no_stats = pipeline.moulds
                if (
                    warmup is pipeline.warmup
                    and count < pipeline.unlocked_until
                    and fill_row(for_values, values, count)
                    and (has_no_stats if stats is None else fill_row(for_stats, stats, count))
                ):
                    pipeline.count = count + 1
                    return
            self._add(values, stats, warmup, is_block=False)
        elif is_deferred(state) and not self._states.is_due(self.n_draws + 1):
            with self._turn:
                thread, interruptions = threading.current_thread(), signals.interruptions()
                self._states.unasked = None  # also if the draw is refused: the state has moved on
                Writer.append(self, values, stats, warmup)
                self._pipeline.start()
                self._states.unasked = state, self._pipeline.steps, thread, interruptions
        else:
            with self._operation():
                add = partial(Writer.append, self, values, stats, warmup)
                self._states.add_with(state, add, self._pipeline)

    def extend(
        self,
        values: PyTree,
        stats: PyTree = None,
        warmup: bool = False,
        *,
        state: PyTree = None,
    ) -> None:
        """Add a block of draws. It is copied, and refused whole if it does not fit.

        Args:
            values, stats: As in `append`, with the draws along the first axis or, for a range of
                chains, the second.
            warmup: Whether they are warm-up draws.
            state: As in `append`, after the last of them. A block of no draws, in the right shapes,
                can bring one.

        Raises:
            InvalidInputError, WriteError: As for `append`.

        Example:
            >>> import tracestore as ts
            >>> with ts.ZarrTrace("run").writer() as writer:
            ...     writer.extend({"x": [1.0, 2.0, 3.0]})
            >>> writer.n_draws
            3
        """
        add = partial(self._add, values, stats, warmup, is_block=True, has_state=state is not None)
        if state is None:
            add()
        else:
            with self._operation():
                self._states.add_with(state, add, self._pipeline)

    def restore(self, like: PyTree) -> PyTree:
        """The newest checkpoint, in the classes of a fresh state.

        Args:
            like: What is given as `state`, as it is at the start of a run. torch's modules,
                optimisers, generators and tensors are filled in place. Other parts are made anew.

        Returns:
            The state to go on from, which is `like` itself if there is no checkpoint.

        Raises:
            InvalidInputError: `like` has other parts or shapes than the checkpoint.

        Example:
            >>> import tracestore as ts
            >>> for job in range(2):
            ...     with ts.ZarrTrace("run", resume=True).writer() as writer:
            ...         state = writer.restore({"steps": 0})
            ...         writer.append({"x": 0.5}, state={"steps": state["steps"] + 1})
            >>> state["steps"] == 1
            True
        """
        if self._ledger.record is None or self._ledger.record.checkpoint is None:
            return like
        with self._operation():
            return restored(like, self._ledger.load_state(like))

    def rewind(self, draws: int) -> None:
        """Go back to where a trainer's own checkpoint is. Later draws are set aside.

        A checkpoint of the run that lies past that draw is dropped.

        Args:
            draws: The draws to keep in each of the writer's chains, without warm-up.

        Raises:
            InvalidInputError: The run has fewer draws, or moments that cannot be cut there.
            WriteError: Storage refused a write.

        Example:
            >>> import tracestore as ts
            >>> with ts.ZarrTrace("run").writer() as writer:
            ...     writer.extend({"x": [1.0, 2.0]})
            >>> with ts.ZarrTrace("run", resume=True).writer() as writer:
            ...     writer.rewind(2)  # with fewer, a warning says where the others are
            ...     writer.append({"x": 3.0})
            >>> writer.n_draws
            3
        """
        with self._operation():
            ledger, pipeline = self._ledger, self._pipeline
            held = self.n_draws
            if ledger.record and not pipeline.is_started:
                held = ledger.record.counts.draws  # also those past the checkpoint
            if not is_count(draws, 0, 2**62):
                raise InvalidInputError(f"rewind takes a whole number, 0 or more, not {draws!r}.")
            if draws > held:
                raise InvalidInputError(
                    f"Cannot go back to draw {draws:,} of a chain that has {held:,}. Count from "
                    "the step at which sampling began, and commit before a trainer saves."
                )
            if ledger.record is None or draws == held == self.n_draws:
                return
            if pipeline.is_started:
                pipeline.commit()
            stored_sums(ledger, int(draws))  # which may refuse
            if ledger.record.checkpoint_counts.draws > draws > 0:
                _warn(f"{ledger.folder.path}: the run's checkpoint, of a later draw, is dropped.")
            self._renew_pipeline(Counts(int(draws), ledger.record.counts.warmup))
            self._pipeline.start()
            vars(self).pop("state", None)

    def annotate(self, attrs: Named) -> None:
        """Add attributes that were not known at the start. `commit` and `close` store them.

        Args:
            attrs: Numbers, text or arrays by name.

        Raises:
            InvalidInputError: A value cannot be stored without pickling.

        Example:
            >>> import tracestore as ts
            >>> with ts.ZarrTrace("run").writer() as writer:
            ...     writer.append({"x": 0.5})
            ...     writer.annotate({"sampling_time": 1.5})
            >>> ts.open("run").attrs["sampling_time"]
            1.5
        """
        pack(attrs, where="attrs")
        self._attrs.update(attrs)

    def commit(self, state: PyTree = None) -> None:
        """Make every draw so far durable and visible, without waiting for `commit_every`.

        Args:
            state: A checkpoint to save with them, as in `append`.

        Raises:
            InvalidInputError: The state cannot be stored or comes before any draw, or the writer is
                closed.
            WriteError: Storage refused a write. Committed draws are intact.

        Example:
            >>> import tracestore as ts
            >>> with ts.ZarrTrace("run").writer() as writer:
            ...     writer.append({"x": 0.5})
            ...     writer.commit()
            ...     print(ts.open("run").posterior.sizes["draw"])
            1
        """
        with self._operation():
            if state is not None:
                state = state() if is_deferred(state) else state
                self._states.take(state, self._pipeline)
            if self._pipeline.is_started:
                self._pipeline.commit(attrs=self._attrs)
                self._ledger.publish(wait=True)
            if state is not None:
                self.state = state

    def close(self, *, failed: bool | None = None) -> None:
        """Commit, with the last draw's state, and release the chain. Closing twice does nothing.

        Args:
            failed: Whether sampling broke off. The run is then not finished, and replaces no other
                unless it has committed before. The default is whether an exception is on its way.

        Raises:
            WriteError: Storage refused the last commit. The chain is released all the same.

        Example:
            >>> import tracestore as ts
            >>> writer = ts.ZarrTrace("run").writer()
            >>> writer.append({"x": 0.5})
            >>> writer.close()
        """
        error = sys.exception()
        is_raising = error is not self._older_error and _is_failure(error)
        self._end(is_raising if failed is None else failed)

    def _end(self, has_failed: bool) -> None:
        with signals.uninterrupted(), self._turn:
            try:
                if not self._closed:
                    self._closed = True
                    self._commit_last(has_failed)
            finally:
                self._renew_pipeline(self._pipeline.counts)
                self._older_error = None
                self._frozen.release()
                self._ledger.release()
                signals.forget(self)  # again if closed: another thread could not reset handlers

    def _renew_pipeline(self, start: Counts) -> None:
        """Stop and free the pipeline. The new one is idle, and counts on from `start`."""
        self._pipeline.stop()
        old, self._ledger.start = self._pipeline, start
        self._pipeline = Pipeline(self._ledger, self._base)
        self._states.unasked = None
        old.release()

    def _commit_last(self, has_failed: bool) -> None:
        ledger, pipeline = self._ledger, self._pipeline
        ledger.crew.slots.discard(ledger.chains.start)
        problem = None
        if not pipeline.is_started:
            ledger.close_unused(has_failed)
        else:
            pipeline.stop()
            if self._has_raised:
                return
            if has_failed and ledger.would_destroy:
                _warn(
                    f"{ledger.folder.path} stays as it was: the sampling that was to replace it "
                    "ended before its first commit."
                )
                return
            if not has_failed:
                problem = self._states.ask_at_close(pipeline)
            pipeline.commit(attrs=self._attrs, closed=True, failed=has_failed)
        ledger.publish(wait=True, is_closing=True)
        if problem:
            _warn(
                f"{ledger.folder.path}: the final state was not saved, as {problem}. Every draw "
                "is stored, but a resume makes those since the last checkpoint again. To prevent "
                "that, call writer.commit(state) after the last draw."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(_is_failure(error))

    def __repr__(self) -> str:
        status, path = "closed" if self._closed else "open", self._ledger.folder.path
        return f"<{status} writer of {path}, chain={self._chain}, {self.n_draws} draws>"

    def _add(
        self, values: PyTree, stats: PyTree, warmup: bool, is_block: bool, has_state: bool = False
    ) -> Leaves:
        """The careful path, for whatever fits no mould. It returns the variables."""
        with self._operation():
            given = self._feeder.take_apart(values, stats, is_block)
            self._feeder.feed(self._pipeline, given, bool(warmup), is_block, has_state)
            return given["posterior"]

    def _rescue(self) -> None:
        if self._pipeline.is_started and not self._ledger.would_destroy:
            self._pipeline.commit_unasked(on_time=False)

    def _disown(self) -> None:
        """Close the writer in a forked child, which has neither the lock nor the threads."""
        self._closed, self._turn = True, threading.RLock()
        self._pipeline = Pipeline(self._ledger, self._base)
        self._ledger.disown()

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidInputError(
                f"{self._ledger.folder.path}: The writer is closed, or belongs to a parent "
                "process. Open another."
            )

    @contextmanager
    def _operation(self) -> Iterator[None]:
        """Around a call: it raises what failed in the background, and names the run in errors."""
        with signals.uninterrupted(), self._turn:
            try:
                self._check_open()
                if self._pipeline.failure is not None:
                    raise self._pipeline.failure
                yield
            except BaseException as error:
                self._has_raised = self._pipeline.failure is not None
                path = str(self._ledger.folder.path)
                if isinstance(error, InvalidInputError) and path not in str(error):
                    error.args = (f"{path}: {error}",)
                raise


def _is_failure(error: BaseException | None) -> bool:
    is_orderly = isinstance(error, GeneratorExit | StopIteration)
    return not (error is None or is_orderly or (isinstance(error, SystemExit) and not error.code))
