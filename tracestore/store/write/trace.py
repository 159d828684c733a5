"""`ZarrTrace`: where a run goes, and how."""

import html
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal

import xarray as xr

from tracestore._utils.aliases import Named
from tracestore._utils.sizes import parse_memory
from tracestore._utils.teams import team_for
from tracestore._utils.text import shape_text
from tracestore.errors import (
    DamagedRunError,
    InvalidInputError,
    RunNotFoundError,
    TraceError,
    _warn,
)
from tracestore.store.backends import Location, PathLike, folder_at, locate_writable, location
from tracestore.store.format.catalog import load_manifest, saved_names
from tracestore.store.read.status import Variable, read_status
from tracestore.store.write.agreement import as_chains
from tracestore.store.write.groups import check_name, is_derived, save_group
from tracestore.store.write.intake.dimensions import Dims
from tracestore.store.write.intake.keeping import Keep
from tracestore.store.write.overwriting import Ownership
from tracestore.store.write.recording import Recording
from tracestore.store.write.settings import Settings
from tracestore.store.write.writer import Writer

# Told of each trace that is about to be written to, which it may refuse.
observer = ContextVar[Callable[[Settings], object]]("observer", default=id)


class Extensible:
    """A library that calls a trace itself gets its methods from a base class put before this."""


class ZarrTrace(Extensible):
    """A place on disk for a sampler's draws. Making one touches nothing.

    Args:
        path: The run's folder, or an `s3://`, `gs://` or `az://` URL.
        chains: Chains in the run. Samplers fill it in; otherwise 1.
        draws: Expected draws a chain. A hint for chunk sizes and free space, never a limit.
        resume: True goes on exactly where each chain stopped, or is refused. `"continue"` is the
            same where that can be. CmdStan and nutpie then go on from each chain's last draw, with
            other random numbers, and the run records the seam.
        overwrite: Replace an existing run, at the new one's first commit. Other files stay.
        start_from: An earlier run, as a path, a trace or a tree, whose positions, metric and step
            size the warm-up starts from. It is read only when a chain begins.
        memory: All buffers of this trace in this process, in bytes or as in `"256MB"`.
        commit_every: Seconds between commits: the most work that a crash may cost.
        coords: Labels by dimension, as in ArviZ.
        dims: Dimension names by variable, as in ArviZ.
        attrs: Attributes of the run.
        chunks: Draws a chunk, or a chunk shape `(draws, *axes)`, or a dict of these by variable.
        compressor: `"auto"`, `"lz4"`, `"zstd"`, None or a zarr codec, or a dict by variable.
        keep: By a variable's name or a glob: None to store nothing of it, a narrower type such as
            `"float16"`, `"moments"` for those of `ts.moments` alone, or `"draws"`, the default.
        save_warmup: False counts and checkpoints warm-up but stores none of its draws, and True
            stores them. By default the sampler decides.
        load_below: As in `ts.open`, for the tree that the sampler returns.
        storage_options: For a URL: obstore's options, and `lease_seconds`.

    Attributes:
        settings: For adapters: `chains`, `draws`, `resume`, `overwrite`, `start_from`, `memory` in
            bytes, `commit_every` and `save_warmup`. They cannot be changed.

    Raises:
        InvalidInputError: An argument cannot be used, or both `resume` and `overwrite` are given.

    Example:
        >>> import tracestore as ts
        >>> trace = ts.ZarrTrace("run", resume=True, dims={"x": ["axis"]})
        >>> with trace.writer() as writer:  # or give a sampler trace=trace
        ...     writer.append({"x": [0.5, 1.5]})
        >>> ts.open(trace).posterior["x"].dims
        ('chain', 'draw', 'axis')
    """

    def __init__(
        self,
        path: PathLike,
        *,
        chains: int | None = None,
        draws: int | None = None,
        resume: bool | Literal["continue"] = False,
        overwrite: bool = False,
        start_from: PathLike | xr.DataTree | None = None,
        memory: int | str = "256MB",
        commit_every: float = 30.0,
        coords: Named | None = None,
        dims: Dims | None = None,
        attrs: Named | None = None,
        chunks: Any = None,
        compressor: Any = "auto",
        keep: Named | None = None,
        save_warmup: bool | None = None,
        load_below: int | str | None = None,
        storage_options: Named | None = None,
    ) -> None:
        self.settings = Settings(
            path=location(path, storage_options),
            chains=chains,
            draws=draws,
            resume=resume,
            overwrite=overwrite,
            start_from=start_from,
            memory=parse_memory(memory),
            commit_every=commit_every,
            coords={} if coords is None else coords,
            dims={} if dims is None else dims,
            attrs={} if attrs is None else attrs,
            chunks=chunks,
            compressor=compressor,
            load_below=parse_memory(load_below, "load_below") if load_below else None,
            keep=Keep(keep),
            save_warmup=save_warmup,
            stores_warmup=save_warmup is not False,
        )
        self._ownership = Ownership()
        self._recording = Recording(self.settings, self._ownership)

    @property
    def path(self) -> Location:
        """The run's folder, as an absolute path, or its URL."""
        return self.settings.path

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        return f"<ZarrTrace {str(self.path)!r}: {self._described()[0]}>"

    def _repr_html_(self) -> str:
        text, variables = self._described()
        rows = [
            (each.spec.name, each.spec.dtype, shape_text(each.shape), shape_text(each.spec.chunks))
            for each in variables
            if each.is_of_posterior
        ][:50]
        cells = ["<th>variable<th>dtype<th>shape<th>chunk"] * bool(rows)
        cells += ["".join(f"<td>{html.escape(cell)}" for cell in row) for row in rows]
        return (
            f"<p><b>ZarrTrace</b> {html.escape(str(self.path))}<br>{html.escape(text)}</p>"
            f"<table>{''.join(f'<tr>{row}' for row in cells)}</table>"
        )

    def _described(self) -> tuple[str, list[Variable]]:
        try:
            status = read_status(self.path)
            return status.describe(), status.variables
        except RunNotFoundError:
            return "not started", []
        except (TraceError, OSError):
            return "cannot be read", []

    def writer(self, chain: int | range = 0, *, identity: Named | None = None) -> Writer:
        """Open a chain for a sampler of your own.

        If all processes of a `torch.distributed` or `jax.distributed` job open the same chain,
        they write it together, and must make the same calls.

        Args:
            chain: Its number, or a range of chains that move as one. Their values then have a
                leading chain axis.
            identity: What decides the draws, by name, such as the data, the seed and the step
                size. A resume with anything else is refused. Arrays, tensors and tables count by
                their contents, and a function only by its name.

        Returns:
            A `Writer`, for use in a `with` block.

        Raises:
            InvalidInputError: The chain is outside the run, or the trace's settings or the
                `identity` are not the run's.
            RunExistsError: The path has draws and the trace neither resumes nor overwrites, or it
                has files that are not a run.
            ChainBusyError: Another writer has a chain.
            WriteError: Storage refused a write.

        Example:
            >>> import tracestore as ts
            >>> with ts.ZarrTrace("run", chains=2).writer(range(2)) as writer:
            ...     writer.append({"x": [0.5, 1.5]})  # one draw of each chain
            >>> ts.open("run").posterior["x"].shape
            (2, 1)
        """
        observer.get()(self.settings)
        if self.settings.start_from is not None:
            raise InvalidInputError(
                f"{self.path}: a bare writer cannot honour start_from, as your loop chooses its "
                "own start. Leave it out, or use start_of and Run of tracestore.adapter."
            )
        if team := team_for(str(self.path), as_chains(self.settings, chain)):
            return self._recording.joint_writer(team, chain, identity)
        return self._recording.writer(chain, identity)

    def _begin(
        self, chains: int, draws: int | None, chain: int | None = None, **given: Any
    ) -> Recording:
        """Start or check the run, with what a sampler or an importer adds to the settings."""
        own = self.settings
        observer.get()(own)
        if own.chains not in (None, chains):
            raise InvalidInputError(
                f"{self.path}: the trace has chains={own.chains}, but the sampler runs {chains}. "
                "Leave chains out of ZarrTrace."
            )
        for name in ("coords", "dims", "attrs"):
            given[name] = {**given.get(name, {}), **getattr(own, name)}
        settings = replace(own, chains=chains, draws=own.draws if draws is None else draws, **given)
        if settings.overwrite and chain is None:
            self._ownership.renew()
        recording = Recording(settings, self._ownership)
        recording.prepare(None if chain is None else range(chain, chain + 1))
        return recording

    def _save(self, name: str, dataset: xr.Dataset, memory: int, overwrite: bool) -> None:
        """Saving never replaces the run. Data that is not from its draws also goes to the next."""
        folder = folder_at(self.path)
        if folder.is_file:
            locate_writable(self.path)
        check_name(self.path, name)
        is_for_next = self.settings.overwrite and not is_derived(name, dataset)
        with suppress(DamagedRunError):
            manifest = load_manifest(folder)
            is_for_next &= not (manifest and self._ownership.owns(manifest))
        if is_for_next:
            self._ownership.groups[name] = dataset.copy(deep=True)
            if self._recording.is_writing_beside:
                return
            if name in saved_names(folder) and not overwrite:
                _warn(
                    f"{self.path} keeps its own {name!r} until this trace samples a run in its "
                    "place, which gets the new one. To replace it now, save with overwrite=True."
                )
                return
        save_group(self.path, name, dataset, memory=memory, overwrite=overwrite)
