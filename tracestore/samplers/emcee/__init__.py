"""A backend for emcee: `EnsembleSampler(..., backend=Backend(trace))`."""

import threading
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tracestore._utils.aliases import PyTree
from tracestore.adapter import Run, Writer, ZarrTrace
from tracestore.errors import InvalidInputError, RunExistsError, _needs_extra, _warn

with _needs_extra("emcee"):
    import emcee

from tracestore.samplers.emcee.resuming import Caller, Moves, caller_of, probe_of
from tracestore.samplers.emcee.stored import Stored, checkpoint
from tracestore.samplers.emcee.walker_schema import ParameterNames, WalkerSchema, columns_by_name

__all__ = ["Backend"]

# emcee does not tell a backend that a loop was left early, so its writer stays open. The next
# backend that the same thread makes for that path closes it, as when a notebook cell is rerun.
_writing: dict[tuple[str, int], "Backend"] = {}


class Backend(emcee.backends.Backend):
    """Stores each walker as a chain, and reads like `emcee.backends.HDFBackend`.

    Args:
        trace: Where to write. A path, in place of a `ZarrTrace`, is opened read-only.
        parameter_names: As in `EnsembleSampler`: one variable a name, in place of `theta`.
        read_only: Refuse to write. Every read then sees the writer's latest commit.
        dtype: What positions and log-probabilities are stored as. The default is float64.

    Raises:
        InvalidInputError: The path cannot be used.

    Example:
        >>> import emcee, numpy as np, tracestore as ts
        >>> from tracestore.samplers.emcee import Backend
        >>> backend = Backend(ts.ZarrTrace("run"))
        >>> sampler = emcee.EnsembleSampler(4, 1, lambda x: -x @ x / 2, backend=backend)
        >>> state = sampler.run_mcmc(np.random.randn(4, 1), 20)
        >>> Backend("run").get_chain(discard=5).shape
        (15, 4, 1)
    """

    def __init__(
        self,
        trace: ZarrTrace | str | PathLike[str],
        *,
        parameter_names: ParameterNames | None = None,
        read_only: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.read_only = read_only or not isinstance(trace, ZarrTrace)
        self._trace = trace if isinstance(trace, ZarrTrace) else ZarrTrace(trace)
        self._names = columns_by_name(parameter_names)
        self._dtype = None if dtype is None else np.dtype(dtype)
        self._started: tuple[int, int] | None = None  # the shape, if this object began the run
        self._writer: Writer | None = None
        self._run: Run | None = None
        self._moves: Moves | None = None  # of the sampler that last wrote through this object
        self._key = str(self._trace.path), threading.get_ident()
        if not self.read_only and (earlier := _writing.get(self._key)):
            earlier.close()

    @property
    def initialized(self) -> bool:
        """Whether there is a run to go on with, so that emcee does not call `reset`."""
        may_continue = self.read_only or self._trace.settings.resume
        return bool(self._started or self._writer or (may_continue and self._stored()))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of walkers and of parameters."""
        if self._started:
            return self._started
        stored = self._with_steps()
        return stored.nwalkers, stored.schema.ndim

    @property
    def iteration(self) -> int:
        """The number of stored steps."""
        if self._writer:
            return self._writer.n_draws
        stored = self._stored()
        return stored.iteration if stored else 0

    @property
    def accepted(self) -> np.ndarray:
        """How many proposals each walker has accepted, over the stored steps."""
        if self._writer and self._counted == self._writer.n_draws:  # or an interrupt came between
            return self._accepted + (self._before.accepted() if self._before else 0)
        stored = self._stored()
        return stored.accepted() if stored else np.zeros(self.shape[0])

    @property
    def random_state(self) -> Any:
        """The state of emcee's generator after the last step, or None before the first."""
        stored = self._stored()
        return stored.latest_state()[1]["random_state"] if stored else None

    def has_blobs(self) -> bool:
        """Whether the log-probability function gave blobs.

        Returns:
            False too while there are no steps.

        Example:
            >>> from tracestore.samplers.emcee import Backend
            >>> Backend("run").has_blobs()
            False
        """
        stored = self._stored()
        return stored is not None and stored.schema.blobs is not None

    def reset(self, nwalkers: int, ndim: int) -> None:
        """Start empty. Steps from an earlier program go only if the trace has `overwrite=True`.

        Args:
            nwalkers: The number of walkers.
            ndim: The number of parameters.

        Raises:
            RunExistsError: The run has such steps, and the trace has no `overwrite=True`.
            InvalidInputError: The backend is read-only, or `parameter_names` do not cover `ndim`.

        Example:
            >>> import tracestore as ts
            >>> from tracestore.samplers.emcee import Backend
            >>> backend = Backend(ts.ZarrTrace("run"))
            >>> backend.reset(4, 1)
            >>> backend.shape
            (4, 1)
        """
        self._check_writable()
        settings = self._trace.settings
        if settings.resume and not self._started and (steps := self.iteration):
            raise RunExistsError(
                f"{self._trace.path}: reset() would discard {steps} steps that resume=True keeps. "
                "Reset only `if not backend.iteration`, or pass overwrite=True."
            )
        shape = int(nwalkers), int(ndim)
        schema = self._new_schema(shape[1])
        schema.check(self._trace.path)
        self.close()
        is_afresh = settings.overwrite or self._is_replacing or (self._started and self.iteration)
        existing = "overwrite" if is_afresh else "refuse"
        self._run = self._begin(shape[0], schema, None, existing=existing)
        self._started = shape

    def grow(self, ngrow: int, blobs: np.ndarray | None) -> None:
        """Open the writer. emcee calls this before it takes steps.

        Args:
            ngrow: How many it will store.
            blobs: The walkers' current blobs, which give their types, or None.

        Raises:
            InvalidInputError: The backend is read-only or was not reset, the blobs are Python
                objects, or the run cannot be resumed exactly.
            RunExistsError, ChainBusyError, WriteError: As for `ZarrTrace.writer`.

        Example:
            >>> import tracestore as ts
            >>> from tracestore.samplers.emcee import Backend
            >>> backend = Backend(ts.ZarrTrace("run"))
            >>> backend.reset(4, 1)
            >>> backend.grow(20, None)
            >>> backend.close()
        """
        self._check_writable()
        self.close()
        if not self.initialized:
            raise InvalidInputError(f"{self._trace.path}: call reset(nwalkers, ndim) first.")
        stored = self._stored()
        if ngrow <= 0 and stored is None:
            return
        nwalkers, ndim = self.shape
        schema = self._new_schema(ndim, stored.schema if stored else None)
        if blobs is not None:
            schema = replace(schema, blobs=np.dtype((blobs.dtype, blobs.shape[1:])))
        schema.check(self._trace.path)
        stop = max(ngrow, 0) + (stored.iteration if stored else 0)
        caller = caller_of(self)
        last = stored.last_sample() if caller and stored else None
        probes = [probe_of(caller, last)] if caller else []
        moves, saved = self._moves_to_resume(caller, stored) if caller and ngrow > 0 else (None, ())
        # A run whose checkpoint was lost goes on from its last step, with fresh random numbers.
        run = self._begin(
            nwalkers,
            schema,
            stop,
            probes=probes,
            existing="overwrite" if self._is_replacing else "resume",
            resumes_from="state" if stored is None or stored.commit.has_state else "draws",
        )
        if ngrow <= 0:  # the run is complete, and has been checked against this density
            return
        self._writer = run.writer(range(nwalkers))
        if moves:
            moves.restore(saved)
        self._run, self._stop, self._moves = run, stop, moves
        self._schema, self._before, self._accepted = schema, stored, np.zeros(nwalkers)
        self._counted = self._writer.n_draws
        self._key = self._key[0], threading.get_ident()
        _writing[self._key] = self

    def save_step(self, state: emcee.State, accepted: np.ndarray) -> None:
        """Store a step, as emcee does with each. The last that `grow` announced closes the writer.

        Args:
            state: The walkers after the step.
            accepted: Whether each walker's proposal was.

        Raises:
            InvalidInputError: The backend is read-only or closed.
            WriteError: Storage refused a write. Committed draws are intact.

        Example:
            >>> import emcee, numpy as np, tracestore as ts
            >>> from tracestore.samplers.emcee import Backend
            >>> backend = Backend(ts.ZarrTrace("run"))
            >>> backend.reset(4, 1)
            >>> backend.grow(1, None)
            >>> backend.save_step(emcee.State(np.zeros((4, 1)), np.zeros(4)), np.ones(4, bool))
            >>> backend.iteration
            1
        """
        self._check_writable()
        writer = self._writer
        if writer is None:
            raise InvalidInputError(
                f"{self._trace.path}: the backend was closed while emcee was sampling. "
                "Go on with a new call of run_mcmc or sample."
            )
        values = self._schema.variables(state.coords, state.blobs)
        stats = {"lp": np.asarray(state.log_prob, self._schema.dtype), "accepted": accepted}
        moves = self._moves.state() if self._moves else None
        saved = checkpoint(state, moves, self._schema.dtype, bool(self._trace.settings.keep))
        writer.append(values, stats, state=saved)
        self._accepted += accepted
        self._counted += 1
        if writer.n_draws == self._stop:
            self.close()

    def close(self) -> None:
        """Commit and release the run. Only a loop that was left early needs it.

        Raises:
            WriteError: Storage refused the last commit.

        Example:
            >>> import emcee, numpy as np, tracestore as ts
            >>> from tracestore.samplers.emcee import Backend
            >>> backend = Backend(ts.ZarrTrace("run"))
            >>> sampler = emcee.EnsembleSampler(4, 1, lambda x: -x @ x / 2, backend=backend)
            >>> state = next(sampler.sample(np.random.randn(4, 1), iterations=1000))
            >>> backend.close()
            >>> backend.iteration
            1
        """
        writer, self._writer = self._writer, None
        if writer:
            _writing.pop(self._key, None)
            writer.close()

    def get_value(self, name: str, flat: bool = False, thin: int = 1, discard: int = 0) -> Any:
        """Load the chosen steps, and no others. `get_chain` and its like call this.

        Args:
            name: `"chain"`, `"log_prob"` or `"blobs"`.
            flat: Merge the axes of steps and walkers.
            thin: Take one step in so many.
            discard: Leave out so many steps at the start.

        Returns:
            An array with the axes (step, walker, ...), or None for blobs if there are none.

        Raises:
            InvalidInputError: The name is another, or there are no steps yet.

        Example:
            >>> import emcee, numpy as np, tracestore as ts
            >>> from tracestore.samplers.emcee import Backend
            >>> backend = Backend(ts.ZarrTrace("run"))
            >>> sampler = emcee.EnsembleSampler(4, 1, lambda x: -x @ x / 2, backend=backend)
            >>> state = sampler.run_mcmc(np.random.randn(4, 1), 20)
            >>> backend.get_value("log_prob", thin=2).shape
            (10, 4)
        """
        if name not in ("chain", "log_prob", "blobs"):
            raise InvalidInputError(f"{name!r} is not one of 'chain', 'log_prob' and 'blobs'.")
        stored = self._with_steps()
        if name == "blobs" and stored.schema.blobs is None:
            return None
        values = stored.read(name, _steps(discard, thin))
        return values.reshape(len(values) * stored.nwalkers, *values.shape[2:]) if flat else values

    def get_last_sample(self) -> emcee.State:
        """Load the newest step, in the sampler's own precision.

        Returns:
            The state from which `run_mcmc` goes on.

        Raises:
            InvalidInputError: There are no steps yet. It is also an `AttributeError`, as in emcee.

        Example:
            >>> import emcee, numpy as np, tracestore as ts
            >>> from tracestore.samplers.emcee import Backend
            >>> backend = Backend(ts.ZarrTrace("run"))
            >>> sampler = emcee.EnsembleSampler(4, 1, lambda x: -x @ x / 2, backend=backend)
            >>> state = sampler.run_mcmc(np.random.randn(4, 1), 20)
            >>> np.array_equal(backend.get_last_sample().coords, state.coords)
            True
        """
        return self._with_steps().last_sample()

    def get_autocorr_time(
        self, discard: int = 0, thin: int = 1, c: float = 5, tol: float = 50, quiet: bool = False
    ) -> np.ndarray:
        """emcee's estimate for each parameter, computed within the trace's `memory`.

        Args:
            discard: Leave out so many steps at the start.
            thin: Take one step in so many.
            c: The window is at least so many autocorrelation times.
            tol: The estimate is trusted if the chain is so many times as long.
            quiet: Log a warning if it is not, in place of raising.

        Returns:
            The integrated autocorrelation time of each parameter, in steps.

        Raises:
            emcee.autocorr.AutocorrError: The chain is too short to trust the estimate.
            InvalidInputError: There are no steps yet. It is also an `AttributeError`, as in emcee.

        Example:
            >>> import emcee, numpy as np, tracestore as ts
            >>> from tracestore.samplers.emcee import Backend
            >>> backend = Backend(ts.ZarrTrace("run"))
            >>> sampler = emcee.EnsembleSampler(4, 1, lambda x: -x @ x / 2, backend=backend)
            >>> state = sampler.run_mcmc(np.random.randn(4, 1), 20)
            >>> backend.get_autocorr_time(quiet=True).shape
            (1,)
        """
        return thin * self._with_steps().integrated_time(_steps(discard, thin), c, tol, quiet)

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        self._stored()  # the copy reads from disk, so commit
        return {**vars(self), "_writer": None, "_moves": None}

    @property
    def _is_replacing(self) -> bool:
        """Steps that `reset` discarded stay on disk until new ones are committed."""
        return self._run is not None and self._run.is_pending

    def _stored(self) -> Stored | None:
        if self._writer:
            self._writer.commit()
        return None if self._is_replacing else Stored.take(self._trace)

    def _with_steps(self) -> Stored:
        if stored := self._stored():
            return stored
        raise _NoStepsError(
            f"{self._trace.path} has no steps yet. Run the sampler with store=True."
        )

    def _moves_to_resume(self, caller: Caller, stored: Stored | None) -> tuple[Moves, PyTree]:
        """The caller's moves, and the state to put back on them. Nothing is changed yet."""
        moves, path = Moves(caller.sampler), self._trace.path
        if self._moves and self._moves.are(moves):
            return self._moves, ()
        if stored is None:
            return moves, ()
        last = stored.last_sample().coords
        if not np.array_equal(last, caller.start.astype(last.dtype)):
            _warn(
                f"{path}: the initial state differs from the last of its {stored.iteration} steps, "
                "so the chains jump there. To go on from that step, use run_mcmc(None, n)."
            )
        return moves, moves.check(stored.latest_state()[1].get("moves"), path)

    def _new_schema(self, ndim: int, stored: WalkerSchema | None = None) -> WalkerSchema:
        """What the constructor left open follows the run that is being continued."""
        default = stored or WalkerSchema(ndim, None, np.dtype(float))
        dtype = default.dtype if self._dtype is None else self._dtype
        return WalkerSchema(ndim, self._names or default.names, dtype)

    def _begin(self, nwalkers: int, schema: WalkerSchema, steps: int | None, **options: Any) -> Run:
        return Run(
            self._trace,
            "emcee",
            chains=nwalkers,
            draws=steps and max(steps, self._trace.settings.draws or 0),
            identity=schema.identity,
            **options,
        )

    def _check_writable(self) -> None:
        if self.read_only:
            raise _ReadOnlyError(
                f"{self._trace.path}: this backend is read-only. To write, give it a ZarrTrace, "
                "with resume=True to continue the run."
            )


class _NoStepsError(InvalidInputError, AttributeError):
    """emcee's own backends raise AttributeError, and its users catch that."""


class _ReadOnlyError(InvalidInputError, RuntimeError):
    """emcee's read-only backend raises RuntimeError."""


def _steps(discard: int, thin: int) -> slice:
    return slice(discard + thin - 1, None, thin)
