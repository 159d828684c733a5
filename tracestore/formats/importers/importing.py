"""What every importer produces, and how that becomes a run."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xarray as xr

from tracestore._utils.aliases import Json, Named
from tracestore._utils.progress import progress_bar
from tracestore.errors import InvalidInputError
from tracestore.formats.importers.parsing.columns import Block, Columns
from tracestore.store.write.agreement import IMPORTED
from tracestore.store.write.groups import is_derived
from tracestore.store.write.trace import ZarrTrace


@dataclass
class Import:
    """`blocks(chain)` gives draws. With `together` it gets the range of all chains instead."""

    chains: int
    blocks: Callable[[Any], Iterator[Block]]
    draws: int | None = None
    together: bool = False
    threads: int = 1  # chains that are read at once
    coords: Json = field(default_factory=dict)
    dims: Named = field(default_factory=dict)
    attrs: Json = field(default_factory=dict)
    variable_attrs: Mapping[str, Named] = field(default_factory=dict)
    constants: frozenset[str] = frozenset()  # variables that are stored once
    groups: Mapping[str, xr.Dataset] = field(default_factory=dict)
    columns: Columns | None = None  # of a file of rows, which give coords, dims and attributes
    notes: list[str] = field(default_factory=list)  # what was taken for what, for the user

    def write(self, path: Path, memory: int, progress: bool | None, where: object) -> None:
        """Store everything in a new run. `where` is what messages call the source."""
        if columns := self.columns:
            self.coords, self.dims = columns.coords, columns.dims
            self.variable_attrs = columns.attrs
        recording = ZarrTrace(path, memory=memory)._begin(
            chains=self.chains,
            draws=self.draws,
            identity=IMPORTED,
            concurrent=self.threads,
            coords=self.coords,
            dims=self.dims,
            attrs=self.attrs | {"import_notes": self.notes} if self.notes else self.attrs,
            variable_attrs=self.variable_attrs,
            constants=self.constants,
        )
        derived = {name: each for name, each in self.groups.items() if is_derived(name, each)}
        for name in self.groups.keys() - derived:
            recording.add_group(name, self.groups[name])
        has_failed = threading.Event()

        def copy(slot: Any) -> int:
            with recording.writer(slot) as writer:
                for block in self.blocks(slot):
                    if has_failed.is_set():
                        break
                    before = writer.n_draws
                    writer.extend(block.values, block.stats, block.warmup)
                    advance(writer.n_draws - before)
                return writer.n_draws + writer.n_warmup

        slots: list[Any] = [range(self.chains)] if self.together else list(range(self.chains))
        total = len(slots) * (self.draws or 0) or None
        with (
            progress_bar("Importing", total, progress) as advance,
            ThreadPoolExecutor(self.threads) as pool,
        ):
            try:
                stored = sum(pool.map(copy, slots))
            finally:
                has_failed.set()
        for name, dataset in derived.items():
            recording.add_group(name, dataset)
        if not stored:
            raise InvalidInputError(f"{where} has no draws.")
