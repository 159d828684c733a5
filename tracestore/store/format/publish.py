"""Zarr metadata for readers that know nothing of records.

It is derived from the catalog and can always be written again. Its shapes stop at committed
draws, so a stale copy is only ever too short.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tracestore._utils.aliases import Json
from tracestore._utils.workers import finish
from tracestore.store.backends import Folder, Source
from tracestore.store.backends.spellings import canonical
from tracestore.store.format import catalog
from tracestore.store.format.arrays import StoredArray
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.codecs import choose_compressor
from tracestore.store.format.documents import ROOT, UNSEALED, is_sealed, read_text, seal
from tracestore.store.format.inventory import LENGTHS
from tracestore.store.format.label_copies import MENTION, has_copy, needs_copy, put_copy
from tracestore.store.format.labels import TIME_UNITS
from tracestore.store.format.records import Counts, Record
from tracestore.store.format.schema import SAMPLE_DIMS, WEIGHTED, ArraySpec, GroupSpec, weight_stat
from tracestore.store.format.values import plain, unpack

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}
# xarray would change the values of an array that has one of these attributes.
DECODING_ATTRS = {
    *("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "_Encoding"),
    *("units", "calendar", "dtype", "coordinates", "endian"),
}


def sample_coordinate(dim: str, length: int) -> ArraySpec:
    """`chain` or `draw`: 0, 1, 2 and so on, in whole shards, so it can grow without a rewrite."""
    size = (2**10,) if dim == "chain" else (2**16,)
    compressor = choose_compressor("zstd", np.dtype("int64"))
    return ArraySpec(
        dim, dim, (dim,), (length,), "int64", size, size, compressor, role="coordinate"
    )


class Lengths(NamedTuple):
    """What the records said when each was last published, so that a writer reads only its own."""

    counts: list[Counts]  # of each writer, in its shards
    attrs: Json  # that writers added, packed


def read_lengths(source: Source, manifest: Manifest) -> Lengths | None:
    text = read_text(source, LENGTHS) or b""
    if not is_sealed(text) or (body := json.loads(text))["uid"] != manifest.uid:
        return None
    counts = []
    for times, draws, warmup in body["counts"]:
        counts += [Counts(draws, warmup)] * times
    return Lengths(counts, body["attrs"])


def _updated_lengths(folder: Folder, manifest: Manifest, record: Record | None) -> Lengths:
    lengths = record and read_lengths(folder, manifest)
    records = {} if lengths else catalog.load_records(folder, manifest, damaged=set())
    records |= {record.slot: record} if record else {}
    counts, attrs = lengths or ([Counts()] * len(manifest.slots), {})
    for slot, each in records.items():
        counts[slot // manifest.writer_chains] = each.in_shards
    attrs |= catalog.added_attrs(records)
    runs = [(len(list(same)), *pair) for pair, same in itertools.groupby(counts)]
    _put_if_changed(
        folder, LENGTHS, UNSEALED | {"uid": manifest.uid, "counts": runs, "attrs": attrs}
    )
    return Lengths(counts, attrs)


def publish(
    folder: Folder,
    manifest: Manifest | None = None,
    record: Record | None = None,
    *,
    every_node: bool = False,
    switched: Sequence[str] = (),
) -> None:
    """Bring the root's consolidated metadata up to date. Call it under the run's lock.

    Given the `record` that changed, no other is read. Each array's own `zarr.json` is written when
    its group first appears, with `every_node`, and if it is saved in files that were `switched`.
    """
    manifest = manifest or catalog.load_manifest(folder)
    lengths = _updated_lengths(folder, manifest, record) if manifest else Lengths([], {})
    attrs = plain(run_attrs(manifest, lengths.attrs))
    consolidated: Json = {}
    switched = list(map(canonical, switched))
    folders = {key.rpartition("/")[0] for key in switched}
    documents = [key for key in switched if key.startswith(f"{catalog.SAVED}/")]
    changed = {key.rpartition("/")[2].removesuffix(".json") for key in documents}
    groups = [*_groups_of_draws(manifest, lengths)] if manifest else []
    for name in catalog.saved_names(folder):
        if saved := catalog.sound_saved(folder, name):  # one lost group must not stop a sampler
            groups.append((name, saved, True))
    added = [each for name, each, _ in groups if name == catalog.holder_of("sample_stats")]
    has_saved_weights = added and weight_stat(attrs, [spec.name for spec in added[0].variables])
    for name, group, visible in groups:
        if name == "posterior" and has_saved_weights:  # its draws no longer count equally
            folder.remove([f"{name}/{ROOT}"])
            continue
        is_new = not folder.exists(f"{name}/{ROOT}")
        if is_new and not visible:
            continue
        is_posterior = name.removeprefix(WEIGHTED) == "posterior"
        nodes = _group_nodes(name, group, attrs if is_posterior else {})
        if name in catalog.DRAW_FOLDERS:
            _extend_sample_coordinates(folder, name, group)
        is_whole = is_new or (every_node and name in catalog.DRAW_FOLDERS)
        if is_whole or canonical(name) in changed:
            # An empty array has no file to have been switched.
            specs = [
                spec
                for spec in group.arrays
                if is_whole or canonical(f"{name}/{spec.key}") in folders or 0 in spec.shape
            ]
            _put_group(folder, name, replace(group, arrays=tuple(specs)), nodes, is_new)
        if visible:
            consolidated |= nodes
    _put_root(folder, attrs, consolidated)


def read_root(source: Source) -> tuple[Json, Json]:
    """The published attributes, and nodes by path. Both are empty if the file is not sound."""
    text = read_text(source, ROOT) or b""
    if not is_sealed(text):
        return {}, {}
    root = json.loads(text)
    return root["attributes"], root["consolidated_metadata"]["metadata"]


def published_names(source: Source) -> list[str]:
    """The groups that plain readers are shown, found without parsing a root of many arrays."""
    text = read_text(source, ROOT) or b""
    found = re.findall(rb'("[^"/]+"):\{"zarr_format":3,"node_type":"group"', text)
    return list(map(json.loads, found)) if is_sealed(text) else []


def withdraw(folder: Folder, groups: Iterable[str]) -> None:
    """Hide groups from plain readers until the next `publish`."""
    (attrs, nodes), hidden = read_root(folder), set(groups)
    _put_root(folder, attrs, {k: v for k, v in nodes.items() if k.partition("/")[0] not in hidden})


def _put_root(folder: Folder, attrs: Json, nodes: Json) -> None:
    inline = {"kind": "inline", "must_understand": False, "metadata": nodes}
    folder.sync()
    _put_nodes(folder, {"": _group_node(attrs) | {"consolidated_metadata": inline}})
    folder.sync()


def run_attrs(manifest: Manifest | None, added: Json) -> Json:
    """The run's attributes, with the packed ones that writers `added`."""
    if manifest is None:
        return {}
    return {"created_at": manifest.created_at, **unpack(manifest.attrs), **unpack(added)}


def _groups_of_draws(manifest: Manifest, lengths: Lengths) -> Iterator[tuple[str, GroupSpec, bool]]:
    """Each one's folder, its arrays as plain readers get them, and whether the root lists it."""
    for name, warmup, group in manifest.phases():
        # Zarr shapes start at zero, so a chain without draws hides those after it.
        counts = list(itertools.takewhile(bool, (each[warmup] for each in lengths.counts)))
        shape = min(manifest.chains, len(counts) * manifest.writer_chains), min(counts, default=0)
        arrays = [replace(spec, shape=shape + spec.shape[2:]) for spec in group.plain_draws]
        arrays += [*map(sample_coordinate, SAMPLE_DIMS, shape), *group.fixed]
        yield name, replace(group, arrays=tuple(arrays)), bool(counts and group.draws) or not warmup


def _extend_sample_coordinates(folder: Folder, name: str, group: GroupSpec) -> None:
    for spec in group.fixed:
        if spec.name in SAMPLE_DIMS:
            array = StoredArray(folder, name, group.uid, spec)
            for position in np.ndindex(spec.shard_grid):
                if not folder.exists(array.key(position)):
                    (span,) = array.region(position)
                    array.write_shard(position, np.arange(span.start, span.stop))


def _put_group(folder: Folder, name: str, group: GroupSpec, nodes: Json, is_new: bool) -> None:
    """Missing copies of labels, then the nodes that name them, then the group's own node."""
    arrays = {f"{name}/{spec.key}": nodes[f"{name}/{spec.key}"] for spec in group.arrays}
    has_written = False
    for spec in filter(needs_copy, group.fixed):
        path = f"{name}/{spec.key}"
        if is_new or not has_copy(folder, path):
            if not put_copy(folder, StoredArray(folder, name, group.uid, spec)):
                continue
            has_written = True
        arrays[path] = nodes[path] | {"attributes": nodes[path]["attributes"] | MENTION}
    if has_written:
        folder.sync()
    _put_nodes(folder, arrays, is_new)
    folder.sync()  # the group's own file says that the rest are there
    _put_nodes(folder, {name: nodes[name]})


def _put_nodes(folder: Folder, nodes: dict[str, Json], is_new: bool = False) -> None:
    def put(path: str) -> None:
        attributes = {k: v for k, v in nodes[path]["attributes"].items() if k not in UNSEALED}
        node = nodes[path] | {"attributes": UNSEALED | attributes}
        key = f"{path}/{ROOT}".lstrip("/")
        if is_new:
            folder.put(key, seal(node))
        else:
            _put_if_changed(folder, key, node)

    finish(folder.start_puts(put, list(nodes)))


def _put_if_changed(folder: Folder, key: str, body: Json) -> None:
    if read_text(folder, key) != (text := seal(body)):
        folder.put(key, text)


def _group_nodes(path: str, group: GroupSpec, extra_attrs: Json) -> dict[str, Json]:
    """The metadata of a group and its arrays, by path."""
    attrs = extra_attrs | plain(unpack(group.attrs))
    beside_index = [
        spec.key
        for spec in group.fixed
        if spec.role == "coordinate" and spec.dims != (spec.name,) and " " not in spec.key
    ]
    if beside_index:
        attrs["coordinates"] = " ".join(beside_index)
    arrays = {f"{path}/{spec.key}": _array_node(spec, group.keys) for spec in group.arrays}
    return {path: _group_node(attrs), **arrays}


def _group_node(attrs: Json) -> Json:
    return {"zarr_format": 3, "node_type": "group", "attributes": attrs}


def _array_node(spec: ArraySpec, dim_keys: dict[str, str]) -> Json:
    data_type, fill_value = _data_type(np.dtype(spec.dtype))
    codecs: list[Json] = []
    if spec.order:
        codecs.append({"name": "transpose", "configuration": {"order": spec.order}})
    codecs.append({"name": "vlen-utf8", "configuration": {}} if data_type == "string" else _BYTES)
    codecs += [spec.compressor, _CRC32C] if spec.compressor else [_CRC32C]
    sharding = {
        "chunk_shape": spec.chunks,
        "codecs": codecs,
        "index_codecs": [_BYTES, _CRC32C],
        "index_location": "end",
    }
    attrs = {
        f"original_{name}" if name in DECODING_ATTRS else name: value
        for name, value in plain(unpack(spec.attrs)).items()
    }
    if spec.encoding.get("counted"):  # the same bytes, in a type that every reader has
        data_type, attrs = "int64", attrs | _time_attrs(np.dtype(spec.dtype))
    return {
        "zarr_format": 3,
        "node_type": "array",
        "attributes": attrs if spec.key == spec.name else {**attrs, "original_name": spec.name},
        "shape": spec.shape,
        "data_type": data_type,
        "fill_value": fill_value,
        "dimension_names": [dim_keys.get(dim, dim) for dim in spec.dims],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": spec.shards}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }


def _time_attrs(dtype: np.dtype) -> Json:
    units = TIME_UNITS[np.datetime_data(dtype)[0]]
    if dtype.kind == "m":
        return {"units": units, "dtype": dtype.name}
    return {"units": f"{units} since 1970-01-01", "calendar": "proleptic_gregorian"}


def _data_type(dtype: np.dtype) -> tuple[str | Json, object]:
    if dtype.kind == "O":
        return "string", ""
    if dtype.kind in "Mm":
        unit, scale = np.datetime_data(dtype)
        configuration = {"unit": unit, "scale_factor": scale}
        return {"name": f"numpy.{dtype.type.__name__}", "configuration": configuration}, -(2**63)
    return dtype.name, {"b": False, "f": "NaN", "c": ["NaN", "NaN"]}.get(dtype.kind, 0)
