"""A run's manifest, planned from its first draw."""

import datetime
import json
import math
import numbers
import uuid
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from tracestore._utils.sizes import check_fits
from tracestore.errors import InvalidInputError
from tracestore.store.backends import Folder
from tracestore.store.format import planner
from tracestore.store.format.arrays import StoredArray
from tracestore.store.format.catalog import Manifest, kind_of
from tracestore.store.format.codecs import choose_compressor
from tracestore.store.format.schema import (
    MOMENT_LABELS,
    OUTLINE,
    ROUNDED_FROM,
    SAMPLE_DIMS,
    WEIGHTED,
    ArraySpec,
    GroupSpec,
    weight_stat,
)
from tracestore.store.format.values import pack, plain
from tracestore.store.write.groups import fixed_arrays, keys_for
from tracestore.store.write.intake.dimensions import AXES, label_axes
from tracestore.store.write.intake.draws import Given, Leaf, Leaves
from tracestore.store.write.intake.keeping import AS_MOMENTS
from tracestore.store.write.settings import Settings


class Plan(NamedTuple):
    manifest: Manifest
    labels: dict[str, list[tuple[ArraySpec, np.ndarray]]]  # the coordinates, by kind

    def write(self, folder: Folder) -> None:
        arrays = [
            (StoredArray(folder, name, group.uid, spec), values)
            for name, _, group in self.manifest.phases()
            for spec, values in self.labels[kind_of(name)]
        ]
        folder.pool.map(lambda pair: pair[0].write(pair[1]), arrays)
        self.manifest.save(folder)


class _Variable(NamedTuple):
    """A leaf of the first draw, and how it is stored."""

    kind: str
    leaf: Leaf
    dtype: np.dtype
    is_summed: bool = False  # kept as moments
    is_frozen: bool = False
    tied_to: str | None = None

    @property
    def draw_bytes(self) -> int:
        """What one chain's draw takes of this process's buffers."""
        return 8 if self.is_frozen or self.tied_to else self.leaf.held_values * self.dtype.itemsize


def plan_run(
    settings: Settings,
    first: Given,
    *,
    chains: int,
    writer_chains: int,
    writers: int,
    uid: str | None = None,
    begun_by: str = "",
) -> Plan:
    """The run for a first draw. `writers` is how many share the memory budget."""
    posterior, stats = first["posterior"], first.get("sample_stats", Leaves())
    is_weighted = _is_weighted(settings, stats)
    settings.keep.check(posterior.names)
    keep = settings.keep.choices(posterior.names)
    if is_weighted and AS_MOMENTS in keep.values():
        raise InvalidInputError(
            "These draws are weighted, and moments would count them all alike. Keep them as draws."
        )
    variables = [*_posterior_variables(settings, posterior)]
    variables += [_Variable("sample_stats", leaf, leaf.dtype) for leaf in stats.values()]
    _check_overrides(settings, {*keep, *posterior, *stats})
    budget = int(settings.memory * planner.BUFFER_SHARE / writers)
    warmup = settings.warmup if settings.stores_warmup else 0
    longest = max(settings.draws, warmup) if settings.draws else None
    rows = planner.plan_rows([x.draw_bytes * writer_chains for x in variables], budget, longest)
    groups, coordinates = {}, {}
    for kind, leaves in first.items():
        if not leaves:
            continue
        # A statistic that shares a variable's name does not share its dimensions.
        named = {
            n: x for n, x in settings.dims.items() if leaves is posterior or n not in posterior
        }
        shapes = {name: leaf.shape[2:] for name, leaf in leaves.items()}
        dims, labels = label_axes(shapes, named, settings.coords)
        keys = keys_for(labels, [*SAMPLE_DIMS, *leaves])
        specs = [
            _spec(settings, each, dims[each.leaf.name], keys, count, chains, writer_chains)
            for each, count in zip(variables, rows, strict=True)
            if each.kind == kind
        ]
        coordinates[kind] = fixed_arrays(labels, keys)
        specs += [spec for spec, _ in coordinates[kind]]
        dim_keys = {str(dim): keys[str(dim)] for dim in labels.dims}
        has_outline = leaves is posterior and leaves.outline
        attrs = {OUTLINE: json.dumps(leaves.outline)} if has_outline else {}
        groups[kind] = GroupSpec(uid or uuid.uuid4().hex, tuple(specs), dim_keys, attrs)
    manifest = Manifest(
        chains=chains,
        writer_chains=writer_chains,
        groups=groups,
        created_at=datetime.datetime.now(datetime.UTC).isoformat(),
        identity=plain(settings.identity),
        labels=settings.labels,
        attrs=pack({"tracestore_version": version("tracestore"), **settings.attrs}),
        begun_by=begun_by,
        keep=keep,
        saves_warmup=settings.stores_warmup,
        prefix=WEIGHTED if is_weighted else "",
        probes=settings.probes,
    )
    return Plan(manifest, coordinates)


def _posterior_variables(settings: Settings, leaves: Leaves) -> Iterator[_Variable]:
    """Frozen weights are stored once, as are tied ones that are kept alike."""
    keep, frozen, ties = settings.keep, {*leaves.frozen()}, leaves.ties()
    dtypes = keep.dtypes({name: leaf.dtype for name, leaf in leaves.items()})
    for name, leaf in leaves.items():
        is_frozen = name in settings.constants or (name in frozen and keep.allows_once(name))
        is_tied = name in ties and keep.allows_once(name) and keep.of(name) == keep.of(ties[name])
        is_summed, tied_to = keep.of(name) == AS_MOMENTS, ties[name] if is_tied else None
        yield _Variable("posterior", leaf, dtypes[name], is_summed, is_frozen, tied_to)


def _spec(
    settings: Settings,
    variable: _Variable,
    dims: tuple[str, ...],
    keys: Mapping[str, str],
    rows: int,
    chains: int,
    writer_chains: int,
) -> ArraySpec:
    leaf, name, dtype = variable.leaf, variable.leaf.name, variable.dtype
    shape, held_values, constant = leaf.shape[2:], leaf.held_values, {}
    wider = leaf.dtype.name if dtype != leaf.dtype else ""
    if variable.is_summed and (taken := {name, *dims} & {*MOMENT_LABELS}):
        raise InvalidInputError(
            f"Moments are labelled by {taken.pop()!r}, so {name!r} cannot be kept as moments. "
            "Rename that variable or dimension."
        )
    if variable.is_frozen:  # the array has the number of each piece's file
        constant = {"shape": [*shape], "dtype": leaf.dtype.name, "piece": [*leaf.piece]}
        shape = tuple(-(-size // n) for size, n in zip(shape, leaf.piece, strict=True))
        dtype, wider, held_values = np.dtype(np.int64), "", math.prod(shape)
        chunk = writer_chains, rows, *(1 for _ in shape)
        chunking, compressor = planner.Chunking(chunk, chunk), choose_compressor("zstd", dtype)
    elif variable.is_summed:
        chunking, compressor = planner.plan_moments(shape, rows, writer_chains), None
    else:
        chunking = _chunking(settings, variable, rows, chains, writer_chains)
        chunking = planner.fitted_to_pieces(chunking, shape, leaf.piece)
        compressor = choose_compressor(_chosen(settings.compressor, name, "auto"), dtype)
    held = f"{name!r} of shape {shape}, in chunks of {chunking.shards[1]:,} draws,"
    check_fits(math.prod(chunking.shards[:2]) * held_values * dtype.itemsize, held)
    return ArraySpec(
        name=name,
        key=keys[variable.tied_to or name],
        dims=(*SAMPLE_DIMS, *dims),
        shape=(chains, 0, *shape),
        dtype=dtype.name,
        chunks=chunking.chunks,
        shards=chunking.shards,
        compressor=compressor,
        role="tied" if variable.tied_to else "moments" if variable.is_summed else "draws",
        attrs=pack(settings.variable_attrs.get(variable.kind, {}).get(name, {}))
        | ({"nested_path": json.dumps(leaf.path)} if leaf.path != (name,) else {})
        | ({AXES: "\n".join(leaf.axes)} if leaf.axes[1:] else {})
        | ({ROUNDED_FROM: wider} if wider else {}),
        given=wider,
        constant=constant,
    )


def _is_weighted(settings: Settings, stats: Leaves) -> bool:
    if (named := settings.attrs.get("weighted_by")) and named not in (*stats, "log_weight"):
        raise InvalidInputError(f"attrs has weighted_by={named!r}, but the draw has no such stat.")
    return weight_stat(settings.attrs, stats) is not None


def _chunking(
    settings: Settings, variable: _Variable, rows: int, chains: int, writer_chains: int
) -> planner.Chunking:
    name, shape, itemsize = variable.leaf.name, variable.leaf.shape[2:], variable.dtype.itemsize
    choice = _chosen(settings.chunks, name, None)
    if isinstance(choice, numbers.Integral) and int(choice) > 0:
        rows = int(choice)
    elif choice is not None:
        return planner.plan_override(name, choice, shape, itemsize, writer_chains)
    return planner.plan_draws(
        shape,
        itemsize,
        rows=rows,
        writer_chains=writer_chains,
        chains=chains,
        draws=settings.draws,
        is_deep=choice is not None,
    )


def _chosen(option: Any, name: str, default: Any) -> Any:
    return option.get(name, default) if isinstance(option, Mapping) else option


def _check_overrides(settings: Settings, names: set[str]) -> None:
    for label, option in (("chunks", settings.chunks), ("compressor", settings.compressor)):
        if isinstance(option, Mapping) and (unknown := [key for key in option if key not in names]):
            raise InvalidInputError(
                f"{label} has a setting for {unknown[0]!r}, which is not among the variables "
                f"({', '.join(map(repr, sorted(names)[:10]))})."
            )
