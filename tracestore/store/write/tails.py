"""Where a commit puts the draws of a shard that is not full, so that it costs what is new.

The shard is written again only once it has doubled. Newer draws go to tail files, which are merged
as they pile up. A draw is so written a few times at most, and a reader opens a few dozen files.
"""

from tracestore.store.backends import Source
from tracestore.store.format.arrays import StoredArray, draw_arrays
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.checkpoints import checkpoint_keys
from tracestore.store.format.moment_files import moment_keys
from tracestore.store.format.records import Record

SMALL_FILE = 4096  # bytes of draws, under which a shard costs no more than a tail file
_FANOUT = 8


def next_edges(edges: tuple[int, ...], count: int, rows: int, small: int) -> tuple[int, ...]:
    """The edges of a `Tail` that reaches `count`. Only what follows the last but one is new.

    A shard of up to `small` draws is always written again.
    """
    first = count - count % rows
    in_shard = edges[0] - first if edges else 0
    if count - first >= 2 * in_shard or count - first <= small:
        return (count,)
    for last in range(1, len(edges)):
        if count - edges[last - 1] >= _FANOUT * (edges[last] - edges[last - 1]):
            return (*edges[:last], count)
    return (*edges, count)


def passing_files(source: Source, manifest: Manifest, record: Record) -> set[str]:
    """The tails, moments and checkpoint of a record, which a later commit may supersede."""
    tails = {
        array.tail(span).key(position)
        for array in (draw_arrays(source, manifest, {}) if record.tails else ())
        for span in record.spans(array.is_warmup, array.spec.shards[1])
        for position in array.positions(record.slot, span.start)
    }
    return tails | moment_keys(source, manifest, record) | checkpoint_keys(record)


def fold_tails(source: Source, manifest: Manifest, record: Record) -> None:
    """Put their draws into the shards."""
    for array in draw_arrays(source, manifest, {record.slot: record}):
        if record.spans(array.is_warmup, array.spec.shards[1]):
            rewrite_last_shards(array, record)


def rewrite_last_shards(array: StoredArray, record: Record) -> None:
    """Make a variable's unfinished shards hold the record's draws, and no others."""
    count, rows = record.counts[array.is_warmup], array.spec.shards[1]
    shape = array.spec.shape[0], count, *array.spec.shape[2:]
    for position in array.positions(record.slot, count) if count % rows else ():
        has_tails = record.spans(array.is_warmup, rows)
        if has_tails or array.with_shard(position, lambda shard: shard.stamp.rows) > count % rows:
            array.write_shard(position, array.read(array.indices(position, shape)))
