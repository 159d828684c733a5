"""The conformance suite for sampler adapters. It needs no test framework."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal

import cloudpickle
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from tracestore.api import open as open_tree
from tracestore.errors import InvalidInputError, RunExistsError
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.check.verification import verify
from tracestore.store.format.inventory import SET_ASIDE
from tracestore.store.read.status import read_status
from tracestore.store.write.trace import ZarrTrace
from tracestore.store.write.writer import Writer

__all__ = ["check_adapter", "check_edits"]

type _Sample = Callable[[ZarrTrace, int], object]

_COMMIT_EVERY = 0.05
_CLOCKS = ("perf_counter", "process_time")  # stats that differ from run to run


def check_adapter(
    sample: _Sample,
    in_memory: Callable[[int], Mapping[str, ArrayLike]],
    *,
    draws: int = 200,
    resumes: bool | Literal["continue"] = True,
) -> None:
    """Raise `AssertionError` unless an adapter stores its sampler's own draws, whatever happens.

    It compares them with those in memory at a large and a small budget, and after two kills with
    SIGKILL and resumes. It also checks that a finished run is neither replaced nor changed.

    Args:
        sample: `sample(trace, draws)` runs the adapter with a fixed seed. It also runs in other
            processes, to which cloudpickle takes it.
        in_memory: `in_memory(draws)` gives the same sampler's draws without tracestore: some or
            all posterior variables by name, each with the axes (chain, draw, ...).
        draws: Kept draws a chain.
        resumes: If not, the adapter must refuse `resume=True`. With `"continue"` it must too, and
            with `resume="continue"` it must keep every committed draw, repeat none, and record
            its seams.

    Raises:
        AssertionError: With what is wrong.

    Example:
        >>> import numpy as np
        >>> from tracestore.adapter import Run
        >>> from tracestore.testing import check_adapter
        >>> def in_memory(draws):
        ...     return {"x": np.random.default_rng(0).normal(size=(1, draws))}
        >>> def sample(trace, draws):
        ...     run = Run(trace, "noise", chains=1, draws=draws, resumes_from=None)
        ...     with run.writer(0) as writer:
        ...         writer.extend({"x": in_memory(draws)["x"][0]})
        ...     return run.tree()
        >>> check_adapter(sample, in_memory, resumes=False)
    """
    with tempfile.TemporaryDirectory(prefix="tracestore-") as temporary:
        whole, small, killed = (Path(temporary, name) for name in ("whole", "small", "killed"))
        sample(ZarrTrace(whole), draws)
        is_finished = read_status(whole).state == "finished"
        _expect(is_finished, "The run is not finished. Close each writer.")
        _expect(bool(verify(whole)), "The run does not verify.")
        tree, expected = open_tree(whole), in_memory(draws)
        names = {*expected} if isinstance(expected, Mapping) else set()
        stored = DrawSet.of(tree).counted
        known = {*map(str, stored.data_vars)}
        _expect(set() < names <= known, f"in_memory must give a dict with some of {sorted(known)}.")
        _expect(stored.sizes["draw"] == draws, f"The run does not have {draws} draws.")
        for name, values in expected.items():
            message = f"{name!r} differs from the draws in memory."
            np.testing.assert_array_equal(stored[name], values, message)
        budget = max(2**12, stored.nbytes // 10)
        sample(ZarrTrace(small, memory=budget), draws)
        _compare(tree, small, "at a small budget", "No draw may depend on memory.")
        _refuses(sample, ZarrTrace(small), draws, RunExistsError, "to sample over a finished run")
        if resumes is not True:
            _refuses(sample, ZarrTrace(small, resume=True), draws, InvalidInputError, "to resume")
        if not resumes:
            return
        trace = ZarrTrace(killed, resume=resumes, memory=budget, commit_every=_COMMIT_EVERY)
        if resumes == "continue":
            _check_continued(sample, trace, tree, min(names))
            return
        for after in (0, draws // 2):
            _run_until_killed(sample, trace, draws, after)
        hint = "Is all in the state, and are the steps counted right?"
        for occasion in ("after a kill and a resume", "after resuming a finished run"):
            sample(trace, draws)
            _compare(tree, killed, occasion, hint)
        _expect(not (killed / SET_ASIDE).exists(), "A resume began again, for want of a state.")


def _check_continued(sample: _Sample, trace: ZarrTrace, whole: xr.DataTree, name: str) -> None:
    def stored() -> list[np.ndarray]:
        trees = (
            open_tree(trace, chains=chain) for chain in range(whole["posterior"].sizes["chain"])
        )
        return [np.asarray(tree["posterior"][name])[0] for tree in trees]

    draws, earlier = whole["posterior"].sizes["draw"], []
    for after in (0, draws // 2):
        _run_until_killed(sample, trace, draws, after)
        earlier.append(stored())
    sample(trace, draws)
    before, status, tree = _files(Path(trace)), read_status(trace), open_tree(trace)
    _expect(status.state == "finished" and bool(verify(trace)), "The run is not whole at the end.")
    sizes = [{name: dict(node.sizes) for name, node in x.children.items()} for x in (whole, tree)]
    _expect(sizes[0] == sizes[1], f"The groups are {sizes[1]} after kills, and not {sizes[0]}.")
    for chain, values in enumerate(stored()):
        for old in (each[chain] for each in earlier):
            np.testing.assert_array_equal(values[: len(old)], old, "Committed draws have changed.")
            is_marked = len(old) in (0, draws, *status.seams.get(chain, ()))
            _expect(is_marked, f"The seam before draw {len(old)} of chain {chain} is not recorded.")
        rows = values.reshape(draws, -1)
        moves = rows[1:][(rows[1:] != rows[:-1]).any(axis=1)]
        _expect(len(np.unique(moves, axis=0)) == len(moves), f"Chain {chain} repeats its draws.")
    sample(trace, draws)
    _expect(_files(Path(trace)) == before, "Going on with a finished run changed it.")


def check_edits(
    sample: _Sample,
    edits: Mapping[str, _Sample],
    *,
    draws: int = 20,
    resume: Literal[True, "continue"] = True,
) -> dict[str, str]:
    """Raise `AssertionError` unless an adapter refuses every edited model, and no other.

    Each edit must be refused on the finished run and when it asks for more draws, and leave every
    file as it was. The model itself must then resume, in this process and in a new one.

    Args:
        sample: `sample(trace, draws)` runs the adapter, as in `check_adapter`.
        edits: By a name for each edit, the same with a model that computes other numbers.
        draws: Kept draws a chain in the first call.
        resume: What the traces get.

    Returns:
        The message of each refusal, so that you can check what it names.

    Raises:
        AssertionError: With what is wrong.

    Example:
        >>> from functools import partial
        >>> from tracestore.adapter import Probe, Run
        >>> from tracestore.testing import check_edits
        >>> def sample(trace, draws, scale=1.0):
        ...     probe = Probe(lambda x: {"the model": scale * x}, [0.5, 2.0])
        ...     run = Run(trace, "line", chains=1, draws=draws, probes=[probe])
        ...     with run.writer(0) as writer:
        ...         for step in range(writer.n_draws, draws):
        ...             writer.append({"x": scale * step}, state=step)
        >>> list(check_edits(sample, {"scale": partial(sample, scale=2.0)}))
        ['scale']
    """
    with tempfile.TemporaryDirectory(prefix="tracestore-") as temporary:
        path, refusals = Path(temporary, "run"), {}
        sample(ZarrTrace(path, resume=resume), draws)
        before = _files(path)
        for name, edited in edits.items():
            for asked in (draws, 2 * draws):
                trace = ZarrTrace(path, resume=resume)
                what = f"the edit {name!r} with {asked} draws"
                refusals[name] = _refuses(edited, trace, asked, InvalidInputError, what)
            _expect(_files(path) == before, f"Refusing the edit {name!r} changed the run.")
        try:
            sample(ZarrTrace(path, resume=resume), draws + 1)
        except InvalidInputError as error:
            raise AssertionError(f"The adapter refused the unedited model: {error}") from error
        status, said = _in_new_process(partial(sample, ZarrTrace(path, resume=resume), draws + 2))
        _expect(status == 0, f"The unedited model did not resume in a new process.\n{said}")
        length = open_tree(path)["posterior"].sizes["draw"]
        _expect(length == draws + 2, f"The run has {length} draws, and not {draws + 2}.")
    return refusals


def _files(folder: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _compare(expected: xr.DataTree, path: Path, occasion: str, hint: str) -> None:
    found = open_tree(path)
    _expect({*found.children} == {*expected.children}, f"The groups differ {occasion}.")
    for group, node in expected.children.items():
        theirs = found.children[group].variables
        for name, variable in node.variables.items():
            if not (str(name).startswith(_CLOCKS) or variable.equals(theirs.get(name))):
                message = f"{name!r} of {group} differs {occasion}. {hint}"
                np.testing.assert_array_equal(theirs.get(name), variable, message)  # says where
                raise AssertionError(message)


def _refuses(
    sample: _Sample, trace: ZarrTrace, draws: int, kind: type[Exception], what: str
) -> str:
    try:
        sample(trace, draws)
    except kind as refusal:
        return str(refusal)
    raise AssertionError(f"The adapter did not refuse {what}.")


def _in_new_process(call: Callable[[], object]) -> tuple[int, str]:
    """Its exit status and the end of what it said. It has a process group of its own."""
    job = subprocess.run(
        [sys.executable, "-c", f"import pickle, sys, {__name__}; pickle.load(sys.stdin.buffer)()"],
        input=cloudpickle.dumps(call),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )
    return job.returncode, job.stderr.decode(errors="replace")[-3000:]


def _run_until_killed(sample: _Sample, trace: ZarrTrace, draws: int, after: int) -> None:
    status, said = _in_new_process(partial(_sample_and_die, sample, trace, draws, after))
    _expect(status == -signal.SIGKILL, f"The job ended before it could be killed.\n{said}")
    while read_status(trace).state == "running":
        time.sleep(0.01)
    _expect(bool(verify(trace)), "The run does not verify after a kill.")


def _sample_and_die(sample: _Sample, trace: ZarrTrace, draws: int, after: int) -> None:
    """Once a chain has `after` draws and a commit, kill the process group at some later moment."""
    kill = threading.Timer(random.SystemRandom().uniform(0, 0.02), os.killpg, (0, signal.SIGKILL))
    is_doomed = False

    def watched(add: Callable[..., None]) -> Callable[..., None]:
        def add_and_watch(writer: Writer, *arguments: object, **options: object) -> None:
            nonlocal is_doomed
            add(writer, *arguments, **options)
            if not is_doomed and writer.n_draws >= after:
                time.sleep(_COMMIT_EVERY)  # so that a timed commit comes, however fast the sampler
                is_doomed = any(not each.is_empty for each in read_status(trace).records.values())
                if is_doomed:
                    kill.start()
            if writer.n_draws >= after + draws // 4:
                os.killpg(0, signal.SIGKILL)

        return add_and_watch

    for name in ("append", "extend"):
        setattr(Writer, name, watched(getattr(Writer, name)))
    sample(trace, draws)
