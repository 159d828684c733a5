"""A record for chains that have lost theirs, from the stamps on their files."""

from collections.abc import Iterator
from contextlib import suppress

from tracestore.store.backends import CorruptError, Source
from tracestore.store.format.arrays import StoredArray, draw_arrays
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.moment_files import moment_files, parsed
from tracestore.store.format.own_files import own_names
from tracestore.store.format.records import (
    CHECKPOINTS,
    MOMENTS,
    TAILS,
    Counts,
    Edition,
    Record,
    Stint,
    Tail,
)
from tracestore.store.format.shards import ShardReader, Stamp

type Reaches = dict[int, list[int]]  # by tag: how far its files go, in kept draws and in warm-up


def rebuilt_record(source: Source, manifest: Manifest, slot: int) -> Record:
    """It has the draws that every posterior variable holds whole, and no checkpoint."""
    found = [name.rpartition("@")[2].split("-") for name in own_names(source, f"{TAILS}/{slot}")]
    spans = list({range(int(start), int(stop)) for start, stop in found})
    spans.sort(key=lambda span: (span.start, -span.stop))  # from each start, the longest first
    lengths: tuple[list[int], list[int]] = ([], [])
    tails: dict[tuple[bool, int], tuple[int, ...]] = {}
    tags: Reaches = {}
    for array in draw_arrays(source, manifest, {}):
        if array.spec.draw_bytes:
            edges, kind = _edges(array, slot, spans, tags), (array.is_warmup, array.spec.shards[1])
            tails[kind] = max(tails.get(kind, ()), edges, key=len)
            if array.group.endswith("posterior"):
                lengths[array.is_warmup].append(edges[-1])
    editions = sorted(_sound_editions(source, manifest, slot))
    if not lengths[False] and editions:
        lengths[False].append(editions[-1].draws)
    counts = Counts(*(min(each, default=0) for each in lengths))
    return Record(
        slot,
        manifest.uid,
        (*_stints(tags), Stint.after(counts)),
        counts=counts,
        moments=(*editions,),
        lost_checkpoint=bool(own_names(source, f"{CHECKPOINTS}/{slot}")),
        tails=tuple(Tail(*kind, edges) for kind, edges in tails.items() if edges[1:]),
    )


def _sound_editions(source: Source, manifest: Manifest, slot: int) -> Iterator[Edition]:
    files = filter(None, map(parsed, source.files(f"{MOMENTS}/{slot}")))
    for edition in {edition for edition, _ in files}:
        with suppress(CorruptError):
            for array, at in moment_files(source, manifest, Record(slot, "", moments=(edition,))):
                array.with_shard(at, _checked)
            yield edition


def _stints(tags: Reaches) -> Iterator[Stint]:
    """Each ends with its files. Whatever else it wrote may have been taken back."""
    start = [0, 0]
    for tag in sorted(tags, key=lambda tag: (tags[tag], tag)):
        yield Stint(tag, *start)
        start = list(map(max, start, tags[tag]))


def _edges(array: StoredArray, slot: int, spans: list[range], tags: Reaches) -> tuple[int, ...]:
    """How far its sound shards reach, and then each tail file. Their tags are added to `tags`."""

    def held(file: StoredArray, draw: int) -> int:
        try:
            stamps = [file.with_shard(each, _checked) for each in array.positions(slot, draw)]
        except CorruptError:
            return 0
        for stamp in stamps:
            reach = tags.setdefault(stamp.tag, [0, 0])
            reach[array.is_warmup] = max(reach[array.is_warmup], draw + stamp.rows)
        return min(stamp.rows for stamp in stamps)

    edges, rows = [0], array.spec.shards[1]
    while edges[0] % rows == 0 and (more := held(array, edges[0])):
        edges[0] += more
    for span in spans:
        if span.start == edges[-1] and held(array.tail(span), span.start):
            edges.append(span.stop)
    return tuple(edges)


def _checked(reader: ShardReader) -> Stamp:
    reader.check()
    return reader.stamp
