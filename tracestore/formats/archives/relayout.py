"""An archive's files: the run's own format, in chunks that hold many draws of few parameters."""

import bisect
import datetime
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import NamedTuple

import google_crc32c
import numcodecs
import numpy as np

from tracestore._utils.aliases import Json, Shape
from tracestore.errors import InvalidInputError, _warn
from tracestore.store.backends import Folder, Source
from tracestore.store.format import catalog
from tracestore.store.format.arrays import Indices, StoredArray, draw_arrays
from tracestore.store.format.catalog import Manifest, Records
from tracestore.store.format.planner import plan_fixed, tile
from tracestore.store.format.provenance import OUTDATED, Basis, basis_of, is_prior, why_outdated
from tracestore.store.format.records import Counts, Record, Stint
from tracestore.store.format.schema import SAMPLE_DIMS, WEIGHTED, ArraySpec, GroupSpec, weight_stat
from tracestore.store.format.values import pack, unpack
from tracestore.store.write.agreement import PARTIAL

_DRAWS_A_CHUNK = 2048
_ADDED = catalog.holder_of("posterior"), catalog.resample_holder_of("posterior")


@dataclass(frozen=True)
class Choices:
    var_names: Sequence[str] | None
    thin: int
    warmup: bool
    mantissa_bits: int | None

    @property
    def is_full(self) -> bool:
        return self == Choices(None, 1, True, None)

    def counts(self, counts: Counts) -> Counts:
        return Counts(-(-counts.draws // self.thin), -(-counts.warmup // self.thin) * self.warmup)


class Shard(NamedTuple):
    """One shard of the archive, and where its values come from."""

    source: StoredArray
    target: StoredArray
    position: Shape
    shape: Shape  # of the target, as far as this shard's chains go
    picks: Mapping[str, Indices]  # what is kept along some dimensions
    mantissa_bits: int | None = None
    divisor: int = 1  # of draw labels

    def origin(self) -> tuple[Indices, ...]:
        """Its indices in the source."""
        picks, own = self.picks, self.target.indices(self.position, self.shape)
        spans = zip(self.target.spec.dims, own, strict=True)
        return tuple(picks[dim][x.start : x.stop] if dim in picks else x for dim, x in spans)

    def write(self, values: np.ndarray) -> int:
        """Store these, and return their digest."""
        if self.divisor > 1:  # the label of a single draw that is not kept lines up with no other
            values[...] = np.where(values % self.divisor, -1, values // self.divisor)
        if self.mantissa_bits is not None and values.dtype.kind == "f":
            values = _rounded(values, self.mantissa_bits)
        self.target.write_shard(self.position, values)
        return _digest(values)

    def digest_in(self, archive: Source) -> int:
        written = replace(self.target, source=archive)
        return _digest(written.read(written.indices(self.position, self.shape)))


def _digest(values: np.ndarray) -> int:
    if values.dtype.kind == "O":
        return google_crc32c.value(ascii(values.tolist()).encode())
    return google_crc32c.value(values.ravel().view(np.uint8))


def _rounded(values: np.ndarray, bits: int) -> np.ndarray:
    info = np.finfo(values.dtype)
    if bits >= info.nmant:
        return values
    rounded = np.asarray(numcodecs.BitRound(bits).encode(values.copy())).view(values.dtype)
    rounded = rounded.reshape(values.shape)
    # The error bound would not hold for any others.
    is_normal = np.isfinite(values) & np.isfinite(rounded) & (abs(values) >= info.tiny)
    return np.where(is_normal, rounded, values)


def _compressor(dtype: str) -> Json:
    size = 1 if dtype == "object" else np.dtype(dtype).itemsize
    settings = {"cname": "zstd", "clevel": 1, "shuffle": "bitshuffle", "blocksize": 2**20}
    return {"name": "blosc", "configuration": {**settings, "typesize": size}}


@dataclass(frozen=True)
class Relayout:
    source: Source
    target: Folder
    choices: Choices
    shard_bytes: int

    def stage_metadata(self, manifest: Manifest, records: Records) -> Iterator[Shard]:
        """Write the archive's documents, and give the shards that they call for."""
        choices, archived = self.choices, self._manifest(manifest, records)
        archived.save(self.target)
        kept = {slot: self._record(record, archived) for slot, record in records.items()}
        for record in kept.values():
            record.save(self.target)
        phases = zip(manifest.phases(), archived.phases(), strict=True)
        for (folder, _, source), (name, _, group) in phases:
            for spec in group.fixed:
                old = StoredArray(self.source, folder, source.uid, spec)
                yield from _all_shards(old, StoredArray(self.target, name, group.uid, spec), {})
        sources = {(x.group, x.spec.key): x for x in draw_arrays(self.source, manifest, records)}
        for new in draw_arrays(self.target, archived, kept):
            kind = catalog.kind_of(new.group)
            bits = choices.mantissa_bits if kind == "posterior" else None
            picks = {"draw": range(0, 2**62, choices.thin)}
            old = sources[manifest.folder_of(kind, new.is_warmup), new.spec.key]
            for slot, record in kept.items():
                shape = (manifest.chains, record.counts[new.is_warmup], *new.spec.shape[2:])
                for draw in range(0, shape[1], new.spec.shards[1]):
                    for position in new.positions(slot, draw):
                        yield Shard(old, new, position, shape, picks, bits)
        before, after = basis_of(manifest, records), basis_of(archived, kept)
        for name, saved in catalog.saved_groups(self.source).items():
            if name in _ADDED and choices.var_names is not None:
                unwanted = {spec.name for spec in saved.variables} - {*choices.var_names}
                saved = saved.without(unwanted)
            if saved.arrays and (choices.warmup or "warmup_" not in name):
                group = yield from self._saved(name, saved)
                if choices.thin > 1:
                    group = _rebased(group, after, why_outdated(name, saved, records, before))
                catalog.put_saved(self.target, name, group)

    def _manifest(self, manifest: Manifest, records: Records) -> Manifest:
        choices = self.choices
        known = [spec.name for spec in manifest.groups["posterior"].variables]
        wanted = known if choices.var_names is None else choices.var_names
        added = (catalog.load_saved(self.source, name) for name in _ADDED)
        others = [spec.name for group in added if group for spec in group.variables]
        if not {*wanted} & {*known} or not {*wanted} <= {*known, *others}:
            raise InvalidInputError(
                f"{self.source.path}: choose var_names among {(known + others)[:50]}, with a "
                f"sampled one, not {list(wanted)}."
            )
        longest = max((max(choices.counts(each.counts)) for each in records.values()), default=0)
        dropped, origin, groups = set(known) - set(wanted), {}, {}
        for kind, group in manifest.groups.items():
            origin[kind] = manifest.origin.get(kind) or group.to_json()
            kept = group.without(dropped) if kind == "posterior" else group
            shapes = ((spec.shape[0], longest, *spec.shape[2:]) for spec in kept.draws)
            groups[kind] = kept.with_draws(map(self._relaid, kept.draws, shapes))
        bits = choices.mantissa_bits
        provenance = {
            "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
            "tracestore_version": version("tracestore"),
            **vars(choices),
            "max_relative_error": 0.0 if bits is None else 2.0 ** -(bits + 1),
        }
        if "archive" in manifest.attrs:  # what an earlier archive lost stays on record
            provenance["earlier"] = unpack(manifest.attrs["archive"])
        identity = manifest.identity if choices.is_full else PARTIAL
        manifest = replace(manifest, groups=groups, origin=origin, identity=identity, begun_by="")
        stats = [spec.name for spec in groups.get("sample_stats", groups["posterior"]).draws]
        if "sample_stats" in groups and weight_stat(unpack(manifest.attrs), stats):
            manifest = replace(manifest, prefix=WEIGHTED)  # which formats 1 and 2 lack
        return replace(manifest, attrs=manifest.attrs | {"archive": pack(provenance)})

    def _record(self, record: Record, archived: Manifest) -> Record:
        # Thinning renumbers the draws, so they are no longer those of the chain's history.
        history = (Stint.after(Counts()),) if self.choices.thin > 1 else record.history
        counts, expected = map(self.choices.counts, (record.counts, record.expected))
        record = replace(record, uid=archived.uid, history=history, tails=())
        if not self.choices.is_full:
            record = replace(record, checkpoint=None, checkpoint_counts=Counts())
        return replace(record, counts=counts, expected=expected)

    def _saved(self, name: str, group: GroupSpec) -> Generator[Shard, None, GroupSpec]:
        """Thinning goes by the draws' labels, so that the group keeps the posterior's draws."""
        thin, new = 1 if is_prior(name) else self.choices.thin, group.renewed(arrays=())
        arrays = [StoredArray(self.source, name, group.uid, spec) for spec in group.arrays]
        labels = next((each for each in arrays if _numbers_draws(each.spec) and thin > 1), None)
        picks: dict[str, Indices] = {"draw": range(0, 2**62, thin)}
        if labels is not None and labels.spec.shape:
            picks = {labels.spec.dims[0]: (chosen := np.flatnonzero(labels.read() % thin == 0))}
            if not len(chosen):
                _warn(f"{self.source.path}: thin={thin} keeps none of the draws that {name!r} has.")
        specs = []
        for array in arrays:
            sizes = zip(array.spec.dims, array.spec.shape, strict=True)
            shape = tuple(bisect.bisect_left(picks[d], n) if d in picks else n for d, n in sizes)
            specs.append(self._relaid(array.spec, shape))
            copy = StoredArray(self.target, name, new.uid, specs[-1])
            yield from _all_shards(array, copy, picks, divisor=thin if array is labels else 1)
        return replace(new, arrays=tuple(specs))

    def _relaid(self, spec: ArraySpec, shape: Shape) -> ArraySpec:
        """Shards are made of the source's chunk columns, so that each is decoded once."""
        spec = replace(spec, compressor=_compressor(spec.dtype), uid="")
        if spec.dims[:2] != SAMPLE_DIMS:
            return replace(spec, shape=shape)
        itemsize, unit = np.dtype(spec.dtype).itemsize, spec.chunks[2:]
        chains = spec.shards[0]
        fitting = self.shard_bytes // (chains * math.prod(unit) * itemsize)
        rows = min(_DRAWS_A_CHUNK, fitting)
        rows = max(1, min(shape[1], max(spec.chunks[1], rows - rows % spec.chunks[1])))
        block = (chains, rows, *tile(shape[2:], fitting // rows, unit))
        chunks, shards = plan_fixed(shape, itemsize, block, 2, is_deep=True)
        order = (*range(2, len(shape)), 0, 1) if len(shape) > 2 else None
        shape = spec.shape if spec.role == "draws" else shape
        return replace(spec, shape=shape, chunks=chunks, shards=shards, order=order)


def _numbers_draws(spec: ArraySpec) -> bool:
    return spec.name == "draw" and len(spec.shape) <= 1 and np.dtype(spec.dtype).kind in "iu"


def _rebased(group: GroupSpec, basis: Basis, outdated: str | None) -> GroupSpec:
    """The group as one of the thinned draws. If it was outdated, it says so from now on."""
    if outdated:
        return replace(group, basis={}, attrs=pack({OUTDATED: outdated}) | group.attrs)
    has_draws = any("draw" in spec.dims for spec in group.arrays)
    return replace(group, basis=basis if group.basis or (group.basis is None and has_draws) else {})


def _all_shards(
    old: StoredArray, new: StoredArray, picks: Mapping[str, Indices], divisor: int = 1
) -> Iterator[Shard]:
    for position in np.ndindex(new.spec.shard_grid):
        yield Shard(old, new, position, new.spec.shape, picks, divisor=divisor)
