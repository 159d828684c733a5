"""The files of variables that are kept as moments: a fixed number of rows in place of draws."""

import re
from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from tracestore.store.backends import Folder, Source
from tracestore.store.format.arrays import Position, StoredArray
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.records import MOMENTS, Edition, Record

TOTALS = 4  # rows for the mean, the squares about it, the minimum and the maximum; batches follow


def batch_sizes(draws: int, chains: int) -> list[int]:
    """Batches double as a chain grows. A lone chain has more, as it pools them with no others."""
    most = 16 if chains > 1 else 32
    size = 1 << (max(draws - 1, 0) // most).bit_length()
    return [min(size, draws - start) for start in range(0, draws, size)]


def moment_arrays(
    source: Source, manifest: Manifest, slot: int, edition: Edition
) -> list[StoredArray]:
    """Each such variable of one writer's chains, with the axes (chain, row, ...)."""
    chains = len(manifest.chains_of(slot))
    rows = TOTALS + len(batch_sizes(edition.draws, manifest.chains))
    stem, arrays = f"{MOMENTS}/{slot}/{edition.draws}-{edition.uid}", []
    for spec in manifest.groups["posterior"].moments:
        stored = replace(
            spec,
            dtype="float64",
            shape=(chains, rows, *spec.shape[2:]),
            chunks=(chains, rows, *spec.chunks[2:]),
            shards=(chains, rows, *spec.shards[2:]),
        )
        arrays.append(StoredArray(source, stem, edition.uid, stored))
    return arrays


def moment_files(
    source: Source, manifest: Manifest, record: Record
) -> Iterator[tuple[StoredArray, Position]]:
    for edition in record.moments:
        for array in moment_arrays(source, manifest, record.slot, edition):
            yield from ((array, position) for position in np.ndindex(array.spec.shard_grid))


def moment_keys(source: Source, manifest: Manifest, record: Record) -> set[str]:
    return {array.key(position) for array, position in moment_files(source, manifest, record)}


def parsed(key: str) -> tuple[Edition, str] | None:
    """The edition that a file belongs to, and its variable's key."""
    found = re.fullmatch(rf"{MOMENTS}/\d+/(\d+)-([0-9a-f]+)\.(.+)\.c(\.\d+)+", key)
    return (Edition(int(found[1]), found[2]), found[3]) if found else None


def copy_moments(
    source: Source, manifest: Manifest, record: Record, target: Folder, names: Container[str] | None
) -> None:
    for array, position in moment_files(source, manifest, record):
        if names is None or array.spec.name in names:
            values = array.read(array.indices(position, array.spec.shape))
            replace(array, source=target).write_shard(position, values)
