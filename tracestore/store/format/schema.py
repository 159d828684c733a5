"""What a stored array and a stored group are: names, shapes and layout."""

import math
import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tracestore._utils.aliases import Json
from tracestore.store.format.codecs import ChunkCodec, Compressor
from tracestore.store.format.names import is_safe_key

SAMPLE_DIMS = ("chain", "draw")
MAX_CHUNKS_A_SHARD = 2**26
# The start of attributes with the digests of weights that the draws leave out. Each set has one of
# its own, so that chains and joins on different bases keep them all.
BASE = "base_digests_"
OUTLINE = "nested_containers"  # the attribute of a group that has its draws' `Outline`
# Variables that are kept as moments are shown in a group of their own, with these coordinates.
MOMENTS_GROUP, MOMENT_LABELS = "posterior_moments", ("moment", "draws", "first_half", "batches")
NOT_STORED = "not_stored"  # the attribute of a posterior that says what it has no draws of
PADDED = "padded"  # the attribute of an imported variable that is NaN where its file had no column
ROUNDED_FROM = "rounded_from"  # the attribute of a narrowed variable, with its sampler's type
SEAMS = "seams_of_chain_"  # with its number, the attribute that lists the draws after its seams
SHOWN_AS = "shown_as"  # the attribute of a sampled variable that lists its own groups and names
LOG_WEIGHT = "log_weight"  # the stat of a run, and the coordinate of a tree's weighted groups
POINT = "point_id"  # the coordinate that says which point a draw is; -1 outside a weighted chain
WEIGHTED = "weighted_"  # before the name of a group whose draws count unequally
MOST_EFFECTIVE = "effective_draws"  # the attribute of a resampled variable that caps its ESS
# The stats of a nested sampler's dead points.
DEATH, BIRTH = "log_likelihood", "log_likelihood_birth"


def weight_stat(attrs: Mapping[Any, Any], stats: Collection[Any]) -> str | None:
    """The stat that holds the log of each draw's importance weight, if one does."""
    # nutpie's MCLMC calls its change of energy a log weight.
    is_nutpies = attrs.get("inference_library") == "nutpie" or "fisher_distance" in stats
    name = attrs.get("weighted_by", LOG_WEIGHT)
    if np.array_equal(attrs.get("weighted", 1), 0) or (is_nutpies and "energy_change" in stats):
        return None
    return name if isinstance(name, str) and name in stats else None


@dataclass(frozen=True)
class ArraySpec:
    name: str
    key: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]  # (chains, 0, ...) for draws, whose length the records hold
    dtype: str  # a NumPy name; "object" is text
    chunks: tuple[int, ...]
    shards: tuple[int, ...]
    compressor: Compressor
    order: tuple[int, ...] | None = None  # the transpose codec, if any
    role: str = "data"  # "draws", "moments", "data", "coordinate", or "tied" to its key's draws
    attrs: Json = field(default_factory=dict)  # packed
    encoding: Json = field(default_factory=dict)  # how labels regain their type
    uid: str = ""  # in place of the group's, if it joined the group later
    given: str = ""  # the type that the sampler gives, if `keep` narrows it
    # Of frozen values: their `shape` and `dtype`, and the shape of a `piece`. The array itself then
    # has the numbers of their files.
    constant: Json = field(default_factory=dict)

    @cached_property
    def shown(self) -> "ArraySpec":
        """With the shape and type in which it is read."""
        if not self.constant:
            return self
        shape = *self.shape[:2], *self.constant["shape"]
        return replace(self, shape=shape, dtype=self.constant["dtype"], constant={})

    @cached_property
    def codec(self) -> ChunkCodec:
        return ChunkCodec(self.chunks, np.dtype(self.dtype), self.compressor, self.order)

    @cached_property
    def chunks_per_shard(self) -> tuple[int, ...]:
        return tuple(shard // chunk for shard, chunk in zip(self.shards, self.chunks, strict=True))

    @property
    def shard_grid(self) -> tuple[int, ...]:
        return tuple(-(-size // shard) for size, shard in zip(self.shape, self.shards, strict=True))

    @property
    def draw_bytes(self) -> int:
        """The size of one draw of one chain."""
        return math.prod(self.shape[2:]) * np.dtype(self.dtype).itemsize

    def shard_key(self, position: tuple[int, ...]) -> str:
        return f"{self.key}/" + ".".join(["c", *map(str, position)])

    def to_json(self) -> Json:
        body = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return {name: value for name, value in body.items() if value or name != "constant"}

    @classmethod
    def from_json(cls, body: Json) -> Self:
        if not is_safe_key(body["key"]):
            raise ValueError(f"{body['key']!r} is not an array key")
        values: Json = {k: tuple(v) if isinstance(v, list) else v for k, v in body.items()}
        spec = cls(**values)
        is_regular = all(
            0 < c <= s and s % c == 0 for c, s in zip(spec.chunks, spec.shards, strict=True)
        )
        if not is_regular or math.prod(spec.chunks_per_shard) > MAX_CHUNKS_A_SHARD:
            raise ValueError(f"{spec.name!r} has no valid layout")
        return spec


@dataclass(frozen=True)
class GroupSpec:
    uid: str  # stamped on every shard, so that a file from elsewhere is never taken for data
    arrays: tuple[ArraySpec, ...]
    keys: dict[str, str]  # storage keys of the dimensions
    attrs: Json = field(default_factory=dict)  # packed
    basis: Any = field(default_factory=dict)  # see `provenance`; format 1 has None

    @cached_property
    def draws(self) -> tuple[ArraySpec, ...]:
        return tuple(spec for spec in self.arrays if spec.role == "draws")

    @cached_property
    def moments(self) -> tuple[ArraySpec, ...]:
        return tuple(spec for spec in self.arrays if spec.role == "moments")

    @cached_property
    def tied(self) -> tuple[ArraySpec, ...]:
        return tuple(spec for spec in self.arrays if spec.role == "tied")

    @cached_property
    def plain_draws(self) -> tuple[ArraySpec, ...]:
        """Those that any reader of Zarr is shown."""
        return tuple(spec for spec in self.draws if not spec.constant)

    @cached_property
    def taken(self) -> tuple[ArraySpec, ...]:
        """What a writer takes of each draw."""
        return self.draws + self.moments

    @cached_property
    def fixed(self) -> tuple[ArraySpec, ...]:
        return tuple(spec for spec in self.arrays if spec.role in ("data", "coordinate"))

    @property
    def variables(self) -> tuple[ArraySpec, ...]:
        return tuple(spec for spec in self.arrays if spec.role != "coordinate")

    def without(self, names: Collection[str | None]) -> Self:
        """Less these arrays, and the labels that only they had a use for."""
        left = [spec for spec in self.arrays if spec.name not in names]
        owned = {spec.key for spec in left if spec.role != "tied"}
        for at, spec in enumerate(left):
            if spec.key not in owned:  # a tied variable, which takes over the files
                left[at] = self.storage_of(spec)
                owned.add(spec.key)
        used = {dim for spec in left if spec.role != "coordinate" for dim in spec.dims}
        unused = {dim for spec in self.variables for dim in spec.dims} - used
        return replace(self, arrays=tuple(spec for spec in left if unused.isdisjoint(spec.dims)))

    def storage_of(self, spec: ArraySpec) -> ArraySpec:
        """A tied variable with the layout of the draws that it shares."""
        if spec.role != "tied":
            return spec
        stored = next(each for each in self.draws if each.key == spec.key)
        return replace(stored, name=spec.name, dims=spec.dims, attrs=spec.attrs)

    def with_draws(self, draws: Iterable[ArraySpec]) -> Self:
        """With another layout of its draws, and so another identity."""
        new = {spec.key: spec for spec in draws}
        arrays = (new[spec.key] if spec.role == "draws" else spec for spec in self.arrays)
        return self.renewed(arrays=tuple(arrays))

    def as_met_by(self, names: Collection[Any], dims: Collection[Any]) -> Self:
        """With these variables, and only enough of the others to have their labels of `dims`."""
        others = {spec.name: spec for spec in self.variables if spec.name not in names}
        examples = {tuple(d for d in spec.dims if d in dims): name for name, spec in others.items()}
        return self.without(others.keys() - examples.values())

    def renewed(self, **changes: Any) -> Self:
        """With another identity, so that no reader takes its files for those that it opened."""
        return replace(self, uid=uuid.uuid4().hex, **changes)

    def to_json(self) -> Json:
        body = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return body | {"arrays": [spec.to_json() for spec in self.arrays]}

    @classmethod
    def from_json(cls, body: Json) -> Self:
        if not body["uid"].isalnum():
            raise ValueError(f"{body['uid']!r} is not a group id")
        arrays = tuple(map(ArraySpec.from_json, body["arrays"]))
        return cls(body["uid"], arrays, body["keys"], body["attrs"], body.get("basis"))
