"""The careful way into a writer's buffers: draws are taken apart, checked and cut into lanes."""

from collections.abc import Sequence

import numpy as np
from dask.utils import format_bytes

from tracestore._utils.aliases import PyTree
from tracestore._utils.tensors import to_numpy
from tracestore.errors import DamagedRunError, InvalidInputError, ReadError, _warn
from tracestore.store.format.arrays import StoredArray, draw_arrays
from tracestore.store.format.catalog import KINDS, Manifest
from tracestore.store.write.agreement import OWN_LOOP, SAMPLER
from tracestore.store.write.base import Base
from tracestore.store.write.frozen import Frozen
from tracestore.store.write.intake.dimensions import Axes
from tracestore.store.write.intake.draws import Given, check_conforms, common_length, flatten
from tracestore.store.write.intake.rows import NO_MOULDS, Moulds, mould_of
from tracestore.store.write.lanes import holdings_of, lanes_for
from tracestore.store.write.ledger import Ledger
from tracestore.store.write.pipeline import Pipeline


class Feeder:
    def __init__(self, ledger: Ledger, frozen: Frozen, base: Base, has_chain_axis: bool) -> None:
        self._ledger, self._frozen, self._base = ledger, frozen, base
        self._chain_axis = len(ledger.chains) if has_chain_axis else None
        self._makes_moulds = False
        self._stored: dict[str, set[str]] = {}  # the run's variables before this writer, by kind
        settings, groups = ledger.settings, ledger.manifest.groups if ledger.manifest else {}
        for kind in KINDS:
            specs = groups[kind].variables if kind in groups else ()
            ledger.crew.axes.setdefault(kind, Axes(settings.dims, settings.coords)).recall(specs)
            self._stored[kind] = {spec.name for spec in specs}

    def take_apart(self, values: PyTree, stats: PyTree, is_block: bool) -> Given:
        axes, keep = self._ledger.crew.axes, self._ledger.settings.keep
        stats = {} if stats is None else stats
        given = {
            kind: flatten(tree, self._chain_axis, is_block, axes[kind], rules, self._stored[kind])
            for kind, tree, rules in [("posterior", values, keep), ("sample_stats", stats, None)]
        }
        if not given["posterior"]:
            if names := given["posterior"].names:
                keep.check(names)
            raise InvalidInputError("A draw needs at least one variable.")
        return given

    def feed(
        self, pipeline: Pipeline, given: Given, warmup: bool, is_block: bool, has_state: bool
    ) -> None:
        """A block of no draws counts only if it `has_state`, which needs a run to be saved in."""
        ledger, length = self._ledger, common_length(given)
        if not (length or has_state):
            return
        manifest = ledger.manifest or ledger.establish(given)
        check_conforms(given["posterior"], manifest.groups["posterior"], "variables")
        check_conforms(given["sample_stats"], manifest.groups.get("sample_stats"), "stats")
        if not pipeline.is_started:
            _warn_of_shortage(ledger, manifest)
        if length and warmup and not manifest.saves_warmup:
            pipeline.skip(length)
        if length and (ledger.stores_warmup or not warmup):
            pipeline.add(self._blocks(pipeline, manifest, given, warmup), length, warmup)
            has_moulds = self._makes_moulds and not is_block
            pipeline.moulds = self._moulds(pipeline, given) if has_moulds else NO_MOULDS

    def _blocks(
        self, pipeline: Pipeline, manifest: Manifest, given: Given, warmup: bool
    ) -> list[PyTree]:
        """One for each of the pipeline's lanes, which its first draw lays out."""
        ledger, lanes = self._ledger, pipeline.lanes
        if lanes is None:
            lanes = lanes_for(manifest, given, ledger.holdings(holdings_of(given)), ledger.rank)
        with self._frozen.taking("draw"):
            blocks = [lane.block(given[lane.kind][lane.spec.name], self._frozen) for lane in lanes]
        if not (pipeline.is_started or warmup):
            _check_goes_on(ledger, blocks)
        if pipeline.lanes is None:
            pipeline.lay_out(lanes)
            self._base.add_first_draw(given["posterior"])
            posterior = manifest.groups["posterior"]
            is_plain = not (posterior.tied or any(spec.constant for spec in posterior.draws))
            self._makes_moulds = is_plain and ledger.processes == 1
        return blocks

    def _moulds(self, pipeline: Pipeline, given: Given) -> Moulds:
        chains = slice(None) if self._chain_axis else 0
        rows = {(x.lane.kind, x.lane.spec.name): x.filling[:, chains] for x in pipeline.tracks}
        values, stats = (
            mould_of(leaves.tree, ((x, rows.get((kind, name))) for name, x in leaves.given.items()))
            for kind, leaves in given.items()
        )
        return values, stats, not given["sample_stats"]


def _warn_of_shortage(ledger: Ledger, manifest: Manifest) -> None:
    """Warn once if the expected draws will not fit the disk, or the open writers `memory`."""
    settings, crew = ledger.settings, ledger.crew
    specs = [spec for group in manifest.groups.values() for spec in group.draws]
    to_come = max(0, (settings.draws or 0) - ledger.start.draws)
    if ledger.stores_warmup:
        to_come += max(0, settings.warmup - ledger.start.warmup)
    needed = to_come * manifest.chains * sum(spec.draw_bytes for spec in specs)
    free = ledger.folder.free_bytes()
    # An open writer has no buffers until its first draw: PyMC opens all, and fills `cores` of them.
    chains = min(len(crew.slots), settings.concurrent or len(crew.slots)) * manifest.writer_chains
    # Two draws a chain are allowed whatever the budget.
    buffered = 2 * chains * sum(spec.draw_bytes * (spec.shards[1] - 1) for spec in specs)
    buffered //= ledger.processes
    if needed > free:
        message = (
            f"the run needs up to {format_bytes(needed)} before compression, but the disk has "
            f"{format_bytes(int(free))} free."
        )
    elif buffered > 1.5 * settings.memory:
        message = (
            f"the run's chunks need {format_bytes(buffered)} of buffers, more than memory="
            f"{format_bytes(settings.memory)}. They were fixed at its first draw, by chunks= "
            "or by the memory and the writers open then. Keep fewer writers open at once."
        )
    else:
        return
    if not crew.has_warned:
        crew.has_warned = True
        _warn(f"{settings.path}: {message}")


def _check_goes_on(ledger: Ledger, blocks: Sequence[PyTree]) -> None:
    """Notice a resumed loop that has begun again. `blocks` are its first draws, by lane."""
    manifest, record, identity = ledger.manifest, ledger.record, ledger.settings.identity
    is_plain = not identity or identity.get(SAMPLER) == OWN_LOOP
    if not (is_plain and manifest and record and ledger.start.draws > 1) or manifest.keep:
        return
    if ledger.processes > 1 or len(blocks) > sum(len(g.taken) for g in manifest.groups.values()):
        return  # the blocks are pieces
    arrays = draw_arrays(ledger.folder, manifest, {record.slot: record})
    pairs = list(zip(arrays, blocks, strict=False))[: len(manifest.groups["posterior"].draws)]
    try:
        if not _repeats_first(ledger, sorted(pairs, key=lambda pair: pair[0].spec.draw_bytes)):
            return
    except (DamagedRunError, ReadError):  # which are for a reader, or the next write, to report
        return
    message = (
        f"{ledger.folder.path}: draw {ledger.start.draws:,} of chain {record.slot} is its first "
        "draw again, so the loop has started over. Take up writer.state or call writer.restore, "
        "and give state= with every draw."
    )
    if identity:
        raise InvalidInputError(f"{message} A run without a checkpoint needs overwrite=True.")
    _warn(message)


def _repeats_first(ledger: Ledger, pairs: Sequence[tuple[StoredArray, PyTree]]) -> bool:
    """Only real numbers with many digits that have moved since are no coincidence."""

    def stored(array: StoredArray, draw: int) -> np.ndarray:
        return array.read((ledger.chains, range(draw, draw + 1), *map(range, array.spec.shape[2:])))

    is_telling = False
    for array, block in pairs:
        if not np.array_equal(first := stored(array, 0), to_numpy(block[:, :1])):
            return False
        if first.dtype.kind == "f" and (np.round(first, 3) != first).any() and not is_telling:
            is_telling = not np.array_equal(first, stored(array, ledger.start.draws - 1))
    return is_telling
