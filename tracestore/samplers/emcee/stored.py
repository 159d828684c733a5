"""A stored ensemble in emcee's own shapes: its steps, read a block at a time, and its state."""

import logging
from typing import Any

import emcee
import numpy as np
from emcee import autocorr

from tracestore._utils.aliases import Json, PyTree
from tracestore.adapter import Commit, ZarrTrace, last_commit, widened
from tracestore.api import open as open_tree
from tracestore.errors import DamagedRunError, InvalidInputError
from tracestore.samplers.emcee.walker_schema import WalkerSchema, blob_fields


def checkpoint(state: emcee.State, moves: Json | None, dtype: np.dtype, has_keep: bool) -> PyTree:
    """Usually just the generator's state. The step is added if the run does not store it whole."""
    more: Json = {"moves": moves} if moves else {}
    if has_keep or dtype.itemsize < state.coords.itemsize:
        more |= {"chain": state.coords, "log_prob": state.log_prob}
    if has_keep and state.blobs is not None:
        more["blob_fields"] = dict(blob_fields(state.blobs))
    return {"random_state": state.random_state, **more} if more else state.random_state


class Stored:
    """One commit of an emcee run. A writer may go on meanwhile."""

    def __init__(self, trace: ZarrTrace, commit: Commit) -> None:
        if commit.identity.get("sampler") != "emcee":
            raise InvalidInputError(
                f"{trace.path} was not written by the emcee backend. Read it with ts.open, or "
                "choose another path."
            )
        self._trace, self._memory, self.commit = trace, trace.settings.memory, commit
        self.schema = WalkerSchema.from_identity(commit.identity)
        self.nwalkers, self.iteration = commit.chains, commit.draws

    @classmethod
    def take(cls, trace: ZarrTrace) -> "Stored | None":
        """None while the run has no steps."""
        return cls(trace, commit) if (commit := last_commit(trace)) else None

    def latest_state(self) -> tuple["Stored", Json]:
        """The checkpoint, with the commit that it belongs to."""
        try:
            saved = self.commit.state()
        except DamagedRunError:
            newer = Stored.take(self._trace)  # a live writer removes old checkpoints
            if newer is None or newer.iteration == self.iteration:
                raise
            return newer.latest_state()
        return self, saved if isinstance(saved, dict) else {"random_state": saved}

    def last_sample(self) -> emcee.State:
        """From the `checkpoint`, and from the last step what that leaves out."""
        stored, saved = self.latest_state()

        def last(name: str) -> np.ndarray:
            return saved[name] if name in saved else stored.read(name, slice(-1, None))[0]

        if "blob_fields" in saved:
            saved["blobs"] = np.zeros(self.nwalkers, self.schema.blobs)
            for key, field in blob_fields(saved["blobs"]):
                field[...] = saved["blob_fields"][key]
        blobs = None if self.schema.blobs is None else last("blobs")
        return emcee.State(last("chain"), last("log_prob"), blobs, saved["random_state"])

    def read(self, name: str, steps: slice) -> np.ndarray:
        """`"chain"`, `"log_prob"` or `"blobs"`, with axes (step, walker, ...)."""
        tree, schema = open_tree(self._trace), self.schema
        shape = len(range(self.iteration)[steps]), self.nwalkers
        group = tree["sample_stats" if name == "log_prob" else "posterior"].dataset
        targets: list[tuple[str, np.ndarray, Any]]
        if name == "chain":
            result = np.empty((*shape, schema.ndim), schema.dtype)
            targets = [(key, result, columns) for key, columns in schema.columns.items()]
        elif name == "blobs":
            result = np.zeros(shape, schema.blobs)
            targets = [(key, field, ...) for key, field in blob_fields(result)]
        else:
            result = np.empty(shape, schema.dtype)
            targets = [("lp", result, ...)]
        for key, target, columns in targets:
            stored = widened(group, key).data[:, : self.iteration][:, steps]
            for block in _blocks(len(target), target[:1].nbytes, self._memory):
                target[block, :, columns] = np.asarray(stored[:, block]).swapaxes(0, 1)
        return result

    def accepted(self) -> np.ndarray:
        stored = open_tree(self._trace)["sample_stats"]["accepted"].data[:, : self.iteration]
        total = np.zeros(self.nwalkers)
        for block in _blocks(self.iteration, self.nwalkers, self._memory):
            total += np.asarray(stored[:, block]).sum(axis=1)
        return total

    def integrated_time(self, steps: slice, c: float, tol: float, quiet: bool) -> np.ndarray:
        """What `emcee.autocorr.integrated_time` gives, without the whole chain in memory."""
        posterior = open_tree(self._trace)["posterior"].dataset
        length = len(range(self.iteration)[steps])
        times = np.empty(self.schema.ndim)
        for name, columns in self.schema.columns.items():
            stored = widened(posterior, name).data[:, : self.iteration][:, steps]
            indices = np.atleast_1d(np.arange(len(times))[columns])
            for block in _blocks(len(indices), 8 * length * self.nwalkers, self._memory):
                part = stored[..., block] if stored.ndim == 3 else stored
                taus = 2.0 * np.cumsum(_mean_autocorrelation(part, self._memory), axis=1) - 1.0
                times[indices[block]] = [tau[autocorr.auto_window(tau, c)] for tau in taus]
        if too_slow := np.count_nonzero(tol * times > length):
            message = (
                f"{self._trace.path}: {length} steps are under {tol} autocorrelation times for "
                f"{too_slow} parameter(s), so the estimate is unreliable. Run a longer chain.\n"
                f"tau: {times}"
            )
            if not quiet:
                raise autocorr.AutocorrError(times, message)
            logging.getLogger(autocorr.__name__).warning(message)
        return times


def _mean_autocorrelation(stored: Any, memory: int) -> np.ndarray:
    """From (walker, step[, parameter]) to (parameter, lag)."""
    nwalkers, length = stored.shape[:2]
    total = np.zeros((stored.shape[2] if stored.ndim == 3 else 1, length))
    for block in _blocks(nwalkers, total.nbytes, memory):
        for walker in np.asarray(stored[block]):
            total += [autocorr.function_1d(series) for series in np.atleast_2d(walker.T)]
    return total / nwalkers


def _blocks(count: int, item_bytes: int, memory: int) -> list[slice]:
    size = max(1, memory // 4 // max(item_bytes, 1))
    return [slice(start, start + size) for start in range(0, count, size)]
