"""One call of a sampler: its description, its writers and its result."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import current_process
from pathlib import Path
from typing import Literal

import xarray as xr

from tracestore._utils.aliases import Named
from tracestore._utils.progress import Advance, progress_bar
from tracestore.adapter.commits import commits
from tracestore.adapter.options import check_counts, saves_warmup
from tracestore.adapter.probes import Graph, Probe
from tracestore.adapter.recognition import compare, record_of
from tracestore.adapter.starts import START_GROUP, STARTED_FROM, Start, as_dataset
from tracestore.api import open as open_tree
from tracestore.errors import InvalidInputError
from tracestore.store.backends.scratch import scratch_beside
from tracestore.store.format.schema import SHOWN_AS
from tracestore.store.read.reader import open_run
from tracestore.store.read.status import read_status
from tracestore.store.write.agreement import SAMPLER, as_identity
from tracestore.store.write.dropping import drop_from
from tracestore.store.write.groups import save_group
from tracestore.store.write.trace import ZarrTrace
from tracestore.store.write.writer import Writer


class Run:
    """One call of a sampler. Making it starts or checks the run, so a refusal costs no sampling.

    It can be pickled, to open writers in other processes.

    Args:
        trace: The user's trace. Its `coords`, `dims` and `attrs` take precedence over these.
        library: The sampler's name. If a distribution is called so, its version is recorded.
        chains: Chains in the run.
        draws: Kept draws a chain, if known.
        warmup: Warm-up draws a chain.
        save_warmup: Whether writers store the draws that they get with `warmup=True`, or only count
            them. The trace's own choice takes precedence.
        identity: All that decides the draws, such as the seed, the model and the data, by names
            that a user knows. A resume is refused if any differs. Arrays count by a `digest`.
        probes: The model's functions. A new run keeps what they give at a few points, and a resume
            is refused if they give other numbers there.
        graph: Digests of the model's program, which show changes that are too small for a probe.
        coords: Labels by dimension.
        dims: Dimension names by variable.
        attrs: Attributes of the run, such as `random_seed`.
        groups: For variables that belong in another group than the posterior: by that group, a dict
            from their names there to those that writers get. See `separate_groups`.
        resumes_from: What a chain needs in order to go on: its `"state"`, or only the number of its
            `"draws"`. With `"last draw"` its state gives valid draws but not the same ones, so
            only `resume="continue"` is taken. With None, any resume is refused.
        chain: The one that this call samples, if other calls sample the rest.
        concurrent: Writers that will take draws at once in one process, and share `memory`.
        existing: `"resume"`, `"overwrite"` or `"refuse"`, in place of what the trace says. A call
            that adds to the draws of an earlier one resumes.
        start: What `start_of` gave, which the run keeps. Without it, `start_from` is refused.

    Attributes:
        is_random: Whether a probe gave other numbers when it was evaluated again.

    Raises:
        InvalidInputError: An argument cannot be used, or a resume has another model, `identity`
            or other settings than the run.
        RunExistsError: The path has draws and the trace neither resumes nor overwrites, or it has
            files that are not a run.
        ChainBusyError: Another writer has a chain.

    Example:
        >>> import numpy as np
        >>> from tracestore.adapter import Run, ZarrTrace
        >>> trace = ZarrTrace("run", resume=True)
        >>> run = Run(trace, "walk", chains=1, draws=100, identity={"the seed": 0})
        >>> with run.progress() as advance, run.writer(0) as writer:
        ...     x, rng = writer.state or (0.0, np.random.default_rng(0))
        ...     for _ in run.steps(writer.n_draws, advance):
        ...         x += rng.normal()
        ...         writer.append({"x": x}, state=(x, rng))
        >>> idata = run.tree()
    """

    def __init__(
        self,
        trace: ZarrTrace,
        library: str,
        *,
        chains: int,
        draws: int | None,
        warmup: int = 0,
        save_warmup: bool = True,
        identity: Named | None = None,
        probes: Sequence[Probe] = (),
        graph: Graph | None = None,
        coords: Named | None = None,
        dims: Named | None = None,
        attrs: Named | None = None,
        groups: Mapping[str, Mapping[str, str]] | None = None,
        resumes_from: Literal["state", "draws", "last draw"] | None = "state",
        chain: int | None = None,
        concurrent: int = 1,
        existing: Literal["resume", "overwrite", "refuse"] | None = None,
        start: Start | Literal["unsupported"] | None = "unsupported",
    ) -> None:
        check_counts(trace, chains=(chains, 1), warmup=(warmup, 0), concurrent=(concurrent, 1))
        if resumes_from not in ("state", "draws", "last draw", None):
            raise InvalidInputError(
                f'resumes_from={resumes_from!r} is not "state", "draws", "last draw" or None.'
            )
        if existing not in ("resume", "overwrite", "refuse", None):
            raise InvalidInputError(
                f'existing={existing!r} is not "resume", "overwrite" or "refuse".'
            )
        if trace.settings.resume and resumes_from is None:
            raise InvalidInputError(
                f"{trace.path}: {library} does not give out its sampler's state, so its runs "
                "cannot be resumed. Leave out resume; overwrite=True starts again."
            )
        if resumes_from == "last draw" and trace.settings.resume not in (False, None, "continue"):
            raise InvalidInputError(
                f"{trace.path}: {library} does not give out its sampler's state, so its runs "
                'cannot be resumed exactly. With resume="continue", each chain goes on from its '
                "last draw with other random numbers."
            )
        if not all(isinstance(each or {}, Mapping) for each in (identity, coords, dims, attrs)):
            raise InvalidInputError("identity, coords, dims and attrs must each be a dict.")
        if start == "unsupported" and trace.settings.start_from is not None:
            raise InvalidInputError(
                f"{trace.path}: this sampler of {library} cannot start from an earlier run. Leave "
                "out start_from, and give it a first position in its own way."
            )
        provenance = {"inference_library": library}
        if isinstance(start, Start):
            provenance[STARTED_FROM] = start.source
        with suppress(PackageNotFoundError):
            provenance["inference_library_version"] = version(library)
        _check_not_reimported()
        digests = graph.digests if graph else {}
        self._trace, self._chain = trace, chain
        self._chains = chains if chain is None else 1
        self._steps = warmup + (draws or 0)
        self._places: dict[str, list[tuple[str, str]]] = {}
        for group, names in (groups or {}).items():
            for name, given in names.items():
                self._places.setdefault(given, []).append((group, name))
        marks = {given: {SHOWN_AS: json.dumps(places)} for given, places in self._places.items()}
        described = {SAMPLER: library, **digests, **(identity or {})}
        if self._places:
            described["the variables in other groups"] = self._places
        self._recording = trace._begin(
            chains,
            draws,
            chain,
            coords=coords or {},
            dims=dims or {},
            attrs={**provenance, **(attrs or {})},
            warmup=warmup,
            stores_warmup=saves_warmup(trace, save_warmup),
            identity=as_identity(described),
            advisory=frozenset(digests),
            variable_attrs={"posterior": marks},
            exact=resumes_from in ("state", "last draw"),
            concurrent=concurrent,
            resume=existing == "resume" if existing else trace.settings.resume,
            overwrite=existing == "overwrite" if existing else trace.settings.overwrite,
        )
        if isinstance(start, Start) and not self._recording.manifest:
            self.add_group(START_GROUP, as_dataset(start))
        self.is_random = self._recognise(probes, graph) if probes or graph else False

    def _recognise(self, probes: Sequence[Probe], graph: Graph | None) -> bool:
        """Hold the model to the run's, or record it in a new run. Returns whether it is random."""
        if manifest := self._recording.manifest:
            found = compare(manifest, probes, graph, commits(self._trace, self._chain), self._chain)
            found.enforce(self._trace.path)
            return bool(found.random)
        record = record_of(probes, graph, self._chain)
        self._recording.keep_probes(record)
        return bool(record["random"])

    def add_group(self, name: str, data: Named | xr.Dataset) -> None:
        """Store a model's data, each group whole in one call. A resumed run keeps what it has.

        Args:
            name: Such as `"observed_data"` or `"constant_data"`.
            data: A Dataset, or arrays by name, which take the run's `dims` and `coords`.

        Raises:
            InvalidInputError: The name cannot be a group's, or the data do not fit their labels.
            WriteError: Storage refused a write.

        Example:
            >>> from tracestore.adapter import Run, ZarrTrace
            >>> run = Run(ZarrTrace("run"), "walk", chains=1, draws=3)
            >>> run.add_group("observed_data", {"y": [0.3, -0.1]})
        """
        self._recording.add_group(name, data)

    def writer(self, chain: int | range = 0) -> Writer:
        """Open a chain for writing.

        Args:
            chain: Its number, or a range of chains that move as one.

        Returns:
            A `Writer`, whose `state` is where a resume goes on.

        Raises:
            InvalidInputError, RunExistsError, ChainBusyError, WriteError: As for
                `ZarrTrace.writer`.

        Example:
            >>> from tracestore.adapter import Run, ZarrTrace
            >>> run = Run(ZarrTrace("run"), "walk", chains=1, draws=3)
            >>> with run.writer(0) as writer:
            ...     writer.append({"x": 0.5}, state=0.5)
        """
        return self._recording.writer(chain)

    def progress(
        self, show: bool = True, total: int | None = None
    ) -> AbstractContextManager[Advance]:
        """A progress bar, on standard error.

        Args:
            show: Whether to draw it.
            total: Its steps. The default is the warm-up and draws of all of this call's chains.

        Returns:
            A context manager that yields `advance(steps)`.

        Example:
            >>> from tracestore.adapter import Run, ZarrTrace
            >>> run = Run(ZarrTrace("run"), "walk", chains=1, draws=3)
            >>> with run.progress() as advance:
            ...     advance(3)
        """
        total = self._chains * self._steps if total is None else total
        return progress_bar("Sampling", total or None, show, stays=True)

    def steps(self, done: int, advance: Advance) -> Iterator[int]:
        """Go through the steps that a chain has left, and move the bar.

        Args:
            done: The steps that are stored already, with those of the warm-up.
            advance: What `progress` yields.

        Returns:
            The numbers of the other steps, counted from the start of the warm-up.

        Example:
            >>> from tracestore.adapter import Run, ZarrTrace
            >>> run = Run(ZarrTrace("run"), "walk", chains=1, draws=3)
            >>> with run.progress() as advance:
            ...     print(list(run.steps(1, advance)))
            [1, 2]
        """
        advance(min(done, self._steps), skipped=True)
        for step in range(done, self._steps):
            yield step
            advance(1)

    def scratch(self) -> AbstractContextManager[Path]:
        """A folder for a sampler's own files, on the run's disk if it has one.

        Returns:
            A context manager that yields it and removes it. After a kill, the next job does.

        Example:
            >>> from tracestore.adapter import Run, ZarrTrace
            >>> with Run(ZarrTrace("run"), "walk", chains=1, draws=3).scratch() as folder:
            ...     print(folder.is_dir())
            True
        """
        return scratch_beside(self._trace.path)

    def separate_groups(self) -> None:
        """Move the variables of `groups` out of the posterior's files, once the writers are closed.

        `ts.open` shows them in their groups anyway, and now plain Zarr readers do too. As no draw
        can be added afterwards, nothing moves if the trace resumes or the run is unfinished.

        Raises:
            WriteError: Storage refused a write.

        Example:
            >>> from tracestore.adapter import Run, ZarrTrace
            >>> groups = {"log_likelihood": {"y": "log_lik"}}
            >>> run = Run(ZarrTrace("run"), "walk", chains=1, draws=1, groups=groups)
            >>> with run.writer(0) as writer:
            ...     writer.append({"x": 0.5, "log_lik": -1.0})
            >>> run.separate_groups()
            >>> list(run.tree().log_likelihood)
            ['y']
        """
        settings = self._trace.settings
        if settings.resume or self.is_pending or not self._places:
            return
        if read_status(settings.path).state != "finished":  # it may yet be continued
            return
        tree = open_run(settings.path, warns=False)
        groups = {group for places in self._places.values() for group, _ in places}
        for name, node in tree.children.items():
            if name.removeprefix("warmup_") in groups:
                dataset = node.to_dataset()
                save_group(settings.path, name, dataset, memory=settings.memory, overwrite=True)
        drop_from(settings.path, "posterior", [*self._places])

    @property
    def is_pending(self) -> bool:
        """Whether the path still has the run that this one replaces at its first commit."""
        return self._recording.is_pending

    def tree(self) -> xr.DataTree:
        """Open the run, once its writers are closed.

        Returns:
            The lazy tree of `ts.open`, which is what a sampler returns.

        Raises:
            InvalidInputError: Nothing was committed, so the run that was to be replaced is still
                there.

        Example:
            >>> from tracestore.adapter import Run, ZarrTrace
            >>> run = Run(ZarrTrace("run"), "walk", chains=1, draws=3)
            >>> with run.writer(0) as writer:
            ...     writer.extend({"x": [1.0, 2.0, 3.0]})
            >>> run.tree().posterior["x"].shape
            (1, 3)
        """
        if self.is_pending:
            raise InvalidInputError(
                f"{self._trace.path}: sampling ended before its first commit, so the run that it "
                "was to replace is still there."
            )
        return open_tree(self._trace, chains=self._chain)


def _check_not_reimported() -> None:
    """A worker that is not forked imports the main script first, and so would sample again."""
    if getattr(current_process(), "_inheriting", False):
        raise InvalidInputError(
            "A worker process is running the script again, and has come to the call that started "
            'it. Put that call under `if __name__ == "__main__":`, as Python asks of any script '
            "that starts processes."
        )
