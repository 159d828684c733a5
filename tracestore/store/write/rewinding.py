"""Going back to an earlier draw. Those that follow are set aside, as a small run inside the run."""

import itertools
from contextlib import suppress
from dataclasses import replace

from tracestore._utils.digests import sized_digest
from tracestore._utils.pieces import whole
from tracestore._utils.text import counted
from tracestore._utils.workers import finish
from tracestore.errors import DamagedRunError, _warn
from tracestore.store.backends import CorruptError, Folder, Source
from tracestore.store.format.arrays import Position, StoredArray, draw_arrays
from tracestore.store.format.catalog import Manifest, kind_of, load_records
from tracestore.store.format.constants import copy_files, needed_files, repeated_arrays
from tracestore.store.format.inventory import SET_ASIDE
from tracestore.store.format.publish import publish
from tracestore.store.format.records import Counts, Record, Stint
from tracestore.store.format.schema import BASE
from tracestore.store.format.values import pack
from tracestore.store.write.base import base_attrs
from tracestore.store.write.switching import locked
from tracestore.store.write.tails import fold_tails, rewrite_last_shards


def draws_text(counts: Counts) -> str:
    """As in "12 draws and 1 warm-up draw"."""
    phases = [(counts.draws, "draw"), (counts.warmup, "warm-up draw")]
    return " and ".join(counted(number, noun) for number, noun in phases if number)


def go_back(folder: Folder, manifest: Manifest, old: Record, start: Counts) -> Record:
    """The record, not yet saved, of a writer that goes on from `start`. It has no tails."""
    if start != old.counts:
        _set_aside(folder, manifest, old, start)
    fold_tails(folder, manifest, old)
    history = (*old.history, Stint.after(start))
    record = replace(old, history=history, serial=old.serial + 1, counts=start, tails=())
    record = replace(record, moments=tuple(x for x in old.moments if x.draws <= start.draws))
    if old.checkpoint_counts.draws > start.draws:
        record = replace(record, checkpoint=None, checkpoint_counts=Counts())
    if start != old.counts:
        with locked(folder):  # no metadata may reach past the cut
            publish(folder, manifest, record, every_node=True)
    return record


def drop_uncommitted(folder: Folder, manifest: Manifest, record: Record) -> None:
    """No file may keep such draws: a rebuilt record would join them to those that come next.

    Shards are looked for by name, as a listing would have those of every writer.
    """

    def cut(array: StoredArray) -> list[str]:
        with suppress(CorruptError, DamagedRunError):  # left to whoever needs its draws
            rewrite_last_shards(array, record)
        rows, found = array.spec.shards[1], []
        start = record.counts[array.is_warmup] + rows - 1
        for draw in itertools.count(start, 2 * rows):  # two may have been on their way at once
            positions = (array.positions(record.slot, each) for each in (draw, draw + rows))
            more = list(filter(folder.exists, map(array.key, itertools.chain(*positions))))
            if not more:
                break
            found += more
        return found

    arrays = draw_arrays(folder, manifest, {record.slot: record})
    folder.remove(key for keys in folder.each(cut, arrays) for key in keys)


def _set_aside(folder: Folder, manifest: Manifest, record: Record, start: Counts) -> None:
    """Copy a writer's committed draws from `start` on. They are durable when this returns.

    The folder is named after the commit, so after a crash the next resume builds the same one.
    """
    warmup = record.counts.warmup - start.warmup if manifest.saves_warmup else 0
    counts = Counts(record.counts.draws - start.draws, warmup)
    if not any(counts):
        return
    chains = manifest.chains_of(record.slot)
    name = f"{SET_ASIDE}/chain-{record.slot}-{record.tag:x}-{record.serial}"
    folder.clear(name)
    unmoved, digests = _unmoved(folder, manifest, record) if start.draws else ([], set())
    aside, own = folder.within(name), _manifest_of_part(manifest, chains, start, unmoved)
    attrs = {name: value for name, value in record.attrs.items() if name.startswith(BASE)}
    attrs |= base_attrs(digests)
    part = Record(0, own.uid, (Stint.after(Counts()),), counts=counts, closed=True, attrs=attrs)
    sources = {
        (x.group, x.spec.key): x for x in draw_arrays(folder, manifest, {record.slot: record})
    }
    pairs = [(sources[x.group, x.spec.key], x) for x in draw_arrays(aside, own, {0: part})]

    def copy(shard: tuple[StoredArray, StoredArray, Position]) -> None:
        source, target, position = shard
        first, shape = start[target.is_warmup], target.spec.shape
        _, draws, *rest = target.indices(position, (0, counts[target.is_warmup], *shape[2:]))
        values = source.read((chains, range(first + draws.start, first + draws.stop), *rest))
        target.write_shard(position, values)

    shards = [
        (source, target, position)
        for source, target in pairs
        for draw in range(0, counts[target.is_warmup], target.spec.shards[1])
        for position in target.positions(0, draw)
    ]
    finish(aside.start_puts(copy, shards))
    part.save(aside)
    make_readable(folder, manifest, aside, own)
    _warn(
        f"{folder.path}: chain {record.slot} goes on from draw {start.draws:,}, which takes back "
        f"{draws_text(counts)}. That part is set aside in {folder.path}/{name}, for ts.open."
    )


def _unmoved(source: Source, manifest: Manifest, record: Record) -> tuple[list[str], set[str]]:
    """The frozen variables whose one value stays in the run, and the digests of that base."""
    samples = manifest.chains_of(record.slot), range(record.counts.draws)
    arrays = repeated_arrays(source, manifest, {record.slot: record})
    same = {x.spec.key: x for x in arrays if not x.is_warmup and x.same_in(*samples)}
    first = samples[0][:1], range(1)
    values = (x.read((*first, *whole(x.spec.shape[2:])))[0, 0] for x in same.values())
    names = [spec.name for spec in manifest.groups["posterior"].variables if spec.key in same]
    return names, {*map(sized_digest, values)}


def _manifest_of_part(
    manifest: Manifest, chains: range, start: Counts, unmoved: list[str]
) -> Manifest:
    """For one writer's chains alone. Moments have no draws to set aside."""
    summed = [spec.name for spec in manifest.groups["posterior"].moments]
    groups = {}
    for kind, group in manifest.groups.items():
        group = group.without(summed + unmoved) if kind == "posterior" else group
        draws = [replace(spec, shape=(len(chains), *spec.shape[1:])) for spec in group.draws]
        groups[kind] = group.with_draws(draws)
    place = {"chain": chains.start, "draw": start.draws, "warmup_draw": start.warmup}
    return replace(
        manifest,
        chains=len(chains),
        writer_chains=len(chains),
        groups=groups,
        attrs=manifest.attrs | pack({f"first_{name}": at for name, at in place.items()}),
        keep=manifest.keep | dict.fromkeys(summed),
        origin={},
    )


def make_readable(source: Source, manifest: Manifest, aside: Folder, own: Manifest) -> None:
    """Give draws that were set aside their labels and their `own` manifest, so that they open."""
    for name, _, group in own.phases():
        uid = manifest.groups[kind_of(name)].uid
        for spec in group.fixed:
            labels = StoredArray(source, name, uid, spec).read()
            StoredArray(aside, name, group.uid, spec).write(labels)
    if repeated_arrays(aside, own, {}):
        copy_files(source, needed_files(aside, own, load_records(aside, own)), aside)
    own.save(aside)
    publish(aside, own, every_node=True)
