"""Where a run stands, from its metadata and its divergences. Nothing here loads xarray."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tracestore._utils.aliases import Json
from tracestore._utils.text import counted, listed, spanned
from tracestore.errors import DamagedRunError
from tracestore.store.backends.paths import PathLike
from tracestore.store.backends.sources import SCRATCH, Source
from tracestore.store.backends.spellings import canonical
from tracestore.store.backends.storage import locate
from tracestore.store.format import catalog
from tracestore.store.format.arrays import draw_arrays
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.inventory import SET_ASIDE, STAGED
from tracestore.store.format.moment_files import TOTALS, batch_sizes, parsed
from tracestore.store.format.own_files import own_files
from tracestore.store.format.records import Counts, Record
from tracestore.store.format.schema import MOMENTS_GROUP, SEAMS, ArraySpec
from tracestore.store.format.switches import steadily

MEANINGS = {
    "running": "a writer is at work",
    "finished": "every chain was closed with all its draws",
    "stopped": "it was closed short of its draws, or by an exception; a resume continues it",
    "interrupted": "a writer died, or this was copied from a live run; a resume continues a run",
    "empty": "nothing has been committed",
    "damaged": "some metadata cannot be read; ts.verify lists the damage",
}
_KEPT = {None: "nothing of", "moments": "only the moments of"}


class Chains(NamedTuple):
    """One writer's chains, which move together."""

    numbers: range
    state: str  # one of MEANINGS
    counts: Counts
    expected: Counts  # zero where unknown
    committed_at: float | None
    has_checkpoint: bool

    @property
    def label(self) -> str:
        first, last = self.numbers[0], self.numbers[-1]
        return str(first) if first == last else f"{first}-{last}"


class Variable(NamedTuple):
    group: str
    spec: ArraySpec
    shape: tuple[int, ...]  # for draws, as long as the longest chain
    values: int  # committed ones

    @property
    def is_of_posterior(self) -> bool:
        return catalog.kind_of(self.group) == "posterior" and not self.group.startswith("warmup_")

    @property
    def raw_bytes(self) -> int:
        return self.values * np.dtype(self.spec.dtype).itemsize

    @property
    def compressor(self) -> str:
        codec = self.spec.compressor or {"name": "none", "configuration": {}}
        return codec["configuration"].get("cname", codec["name"])


@dataclass(frozen=True)
class Status:
    source: Source
    manifest: Manifest | None
    records: dict[int, Record]
    writers: list[Chains]
    state: str

    @property
    def path(self) -> str:
        return str(self.source.path)

    @property
    def kind(self) -> str:
        return self.source.kind

    @property
    def chains(self) -> int:
        return self.manifest.chains if self.manifest else 0

    @property
    def parameters(self) -> int:
        return sum(math.prod(spec.shown.shape[2:]) for spec in self.posterior)

    @property
    def posterior(self) -> tuple[ArraySpec, ...]:
        return self.manifest.groups["posterior"].taken if self.manifest else ()

    @property
    def committed_at(self) -> float | None:
        return max((each.committed_at for each in self.writers if each.committed_at), default=None)

    def draws_text(self, warmup: bool = False) -> str:
        """Draws a chain, and how many are expected if more are."""
        counts = [each.counts[warmup] for each in self.writers]
        expected = max((each.expected[warmup] for each in self.writers), default=0)
        is_short = min(counts, default=0) < expected
        return f"{spanned(counts)} of {expected:,}" if is_short else spanned(counts)

    def describe(self) -> str:
        if self.manifest is None:
            return f"{self.state}, no draws"
        has_warmup = any(each.counts.warmup for each in self.writers)
        warmup = f" after {self.draws_text(warmup=True)} of warm-up" if has_warmup else ""
        return (
            f"{self.state}, {counted(self.chains, 'chain')} x {self.draws_text()} draws{warmup}, "
            f"{counted(self.parameters, 'parameter')} in {counted(len(self.posterior), 'variable')}"
        )

    @property
    def kept(self) -> str:
        """What the run has less of than every draw. Empty if there is nothing of the kind."""
        names: dict[str, list[str]] = {}
        rounded = {spec.name: spec.dtype for spec in self.posterior if spec.given}
        for name, choice in (rounded | self.manifest.unstored).items() if self.manifest else ():
            names.setdefault(_KEPT.get(choice, f"{choice} for"), []).append(name)
        if frozen := [spec.name for spec in self.posterior if spec.constant]:
            names["one copy of the frozen"] = frozen
        parts = [f"{how} {listed(each)}" for how, each in names.items()]
        has_warmup = any(each.counts.warmup for each in self.writers)
        if self.manifest and has_warmup and not self.manifest.saves_warmup:
            parts.append("no warm-up draws")
        return "; ".join(parts)

    @cached_property
    def attrs(self) -> Json:
        """The run's attributes as strict JSON."""
        layers = self.manifest.attrs if self.manifest else {}, catalog.added_attrs(self.records)
        return {key: value for layer in layers for key, value in _as_json(layer).items()}

    @property
    def seams(self) -> dict[int, list[int]]:
        """By chain, the draws with which its sampler went on after losing its state."""
        found = {chain: self.attrs.get(f"{SEAMS}{chain}") for chain in range(self.chains)}
        return {
            chain: np.ravel(draws).tolist() for chain, draws in found.items() if draws is not None
        }

    @property
    def sampler(self) -> str | None:
        parts = (self.attrs.get(f"inference_library{suffix}") for suffix in ("", "_version"))
        return " ".join(str(part) for part in parts if part) or None

    @cached_property
    def variables(self) -> list[Variable]:
        """Those of every group that `ts.open` shows, without coordinates."""
        found = []
        for name, warmup, group in self.manifest.phases() if self.manifest else ():
            longest = max(each.counts[warmup] for each in self.writers)
            draws = sum(each.counts[warmup] * len(each.numbers) for each in self.writers)
            for spec in group.draws if longest or not warmup else ():
                own, copies = spec.shown.shape[2:], 1 if spec.constant else draws
                shown = replace(spec.shown, chunks=(), shards=()) if spec.constant else spec
                shape = (self.chains, longest, *own)
                found.append(Variable(name, shown, shape, copies * math.prod(own)))
        rows = [len(batch_sizes(each.counts.draws, self.chains)) for each in self.writers]
        for spec in (spec for spec in self.posterior if spec.role == "moments"):
            shape = self.chains, TOTALS + max(rows), *spec.shape[2:]
            summed = replace(spec, dtype="float64", chunks=(), shards=())
            found.append(Variable(MOMENTS_GROUP, summed, shape, math.prod(shape)))
        for name, saved in catalog.saved_groups(self.source).items():
            found += [Variable(name, s, s.shape, math.prod(s.shape)) for s in saved.variables]
        return found

    @cached_property
    def divergences(self) -> int | None:
        """Of every chain to its own end. None if they were not recorded, or cannot be read."""
        for array in draw_arrays(self.source, self.manifest, self.records) if self.manifest else ():
            is_stat = catalog.kind_of(array.group) == "sample_stats" and not array.is_warmup
            if is_stat and array.spec.name == "diverging":
                own = tuple(map(range, array.spec.shape[2:]))  # one for each of several steps
                spans = ((each.numbers, range(each.counts.draws), *own) for each in self.writers)
                flags = (array.read(span).reshape(-1, math.prod(map(len, own))) for span in spans)
                with suppress(DamagedRunError):
                    return sum(int((each > 0).any(axis=1).sum()) for each in flags)
        return None

    @cached_property
    def leftovers(self) -> dict[str, str]:
        """What lies in the run without being part of it, by its path."""
        source = self.source
        found: dict[str, str] = {}
        live = source.live_claims()
        for folder, meaning in (
            (SET_ASIDE, "set aside; delete it once you are sure"),
            (STAGED, "half built by a job that was killed; the next writer clears it"),
            (SCRATCH, "half written by a job that was killed; its successor clears it"),
        ):
            names = {key.split("/")[2] for key in own_files(source, folder)} - live
            found |= {f"{source.path}/{folder}/{name}": meaning for name in sorted(names)}
        return found

    @property
    def stored_bytes(self) -> int:
        return self._folder_bytes.total()

    def stored_bytes_of(self, variable: Variable) -> int:
        return self._folder_bytes[canonical(f"{variable.group}/{variable.spec.key}")]

    @cached_property
    def _folder_bytes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for key, size in self.source.sizes():
            summed = parsed(key := canonical(key))
            sizes[f"{MOMENTS_GROUP}/{summed[1]}" if summed else key.rpartition("/")[0]] += size
        return sizes


def read_status(path: PathLike) -> Status:
    return steadily(locate(path), _status)


def _status(source: Source) -> Status:
    # Asked before and after, so that a writer which starts or closes meanwhile is not called dead.
    live = _live_slots(source)
    manifest = catalog.load_manifest(source)
    if manifest is None:
        return Status(source, None, {}, [], "running" if live else "empty")
    damaged: set[int] = set()
    records = catalog.load_records(source, manifest, damaged=damaged)
    live |= _live_slots(source)

    # A chain that has not started is expected to match the others.
    planned = max((record.expected for record in records.values()), default=Counts())
    writers = []
    for slot in manifest.slots:
        record = records.get(slot) or Record(slot, "", expected=planned, closed=True)
        state = "damaged" if slot in damaged else "running" if slot in live else _idle_state(record)
        counts, expected, has_checkpoint = record.counts, record.expected, record.checkpoint
        numbers, time = manifest.chains_of(slot), record.time or None
        writers.append(Chains(numbers, state, counts, expected, time, has_checkpoint is not None))
    return Status(source, manifest, records, writers, _overall({each.state for each in writers}))


def _live_slots(source: Source) -> set[int]:
    numbers = (name.removeprefix("chain-") for name in source.live_claims())
    return {int(number) for number in numbers if number.isdecimal()}


def _idle_state(record: Record) -> str:
    if not record.closed:
        return "interrupted"
    if record.is_empty:
        return "empty"
    is_complete = record.counts.draws >= max(1, record.expected.draws)
    return "finished" if is_complete and not record.failed else "stopped"


def _overall(states: set[str]) -> str:
    for state in ("damaged", "running", "interrupted"):
        if state in states:
            return state
    return states.pop() if len(states) == 1 else "stopped"


def _as_json(packed: Json) -> Json:
    if not _has_packed_types(packed):
        return packed
    from tracestore.store.format.values import plain, unpack  # loads pandas, which takes a second

    return plain(unpack(packed))


def _has_packed_types(packed: Any) -> bool:
    if isinstance(packed, dict):
        return any(key.startswith("$") or _has_packed_types(item) for key, item in packed.items())
    return isinstance(packed, list) and any(map(_has_packed_types, packed))
