"""The dead points of PolyChord and anesthetic.

A row has the parameters, the log-likelihood and that of the point's birth.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers.chain_files.logs import Log
from tracestore.formats.importers.chain_files.roots import DEAD, LIVE, Root
from tracestore.formats.importers.importing import Import
from tracestore.formats.importers.parsing.columns import Block, labelled_columns
from tracestore.formats.importers.parsing.raw_rows import RawRows
from tracestore.formats.importers.parsing.text_files import TextFile
from tracestore.stats.kernels.evidence import integrate
from tracestore.store.format.schema import BIRTH, DEATH

LOG_ZERO = -1e30  # PolyChord's minus infinity


def read_dead_points(files: Sequence[TextFile], memory: int, scratch: Path) -> Import | None:
    """None if the files are of another kind. Several roots are independent runs, and are merged."""
    if not all(file.name.endswith((DEAD, LIVE)) for file in files):
        return None
    roots = {Root(x.parent, x.name.removesuffix(DEAD).removesuffix(LIVE)): x for x in files}
    names = next(iter(roots)).names()
    if odd := [file for root, file in roots.items() if root.names() != names]:
        raise InvalidInputError(f"{odd[0]}: the parameters differ from those of {files[0]}.")
    names = names or [f"x[{at}]" for at in range(Log.of(files[0]).width - 2)]
    raw, levels = RawRows(scratch, len(names) + 2), []
    for root in roots:
        for table in _points(root, [*names, DEATH, BIRTH], memory):
            raw.append(table)
            levels.append(np.where(table[:, -2:] <= LOG_ZERO, -np.inf, table[:, -2:]))
    if not levels or not names:
        raise InvalidInputError(f"{files[0]} has no points with parameters and two likelihoods.")
    deaths, births = np.vstack(levels).T
    births[np.isnan(births)] = -np.inf  # BlackJAX's mark of a draw from the prior
    order = np.flatnonzero(deaths > births)
    if len(order) < len(deaths):
        _warn(
            f"{files[0]}: {len(deaths) - len(order):,} of {len(deaths):,} points do not lie above "
            "the likelihood of their birth, and are left out, as anesthetic leaves them out."
        )
    if not len(order):
        raise InvalidInputError(
            f"{files[0]}: the last two columns must be the death and the birth."
        )
    order = order[np.argsort(deaths[order], kind="stable")]
    log_weight, attrs = integrate(deaths[order], births[order])
    columns = labelled_columns(dict(enumerate(names)), str(files[0]))
    stats = {DEATH: deaths[order], BIRTH: births[order], "log_weight": log_weight}

    def blocks(_: int) -> Iterator[Block]:
        span = slice(0)
        for batch in raw.batches(order, memory):
            span = slice(span.stop, span.stop + len(batch))
            block = columns.split(batch)
            yield Block(block.values, block.stats | {name: x[span] for name, x in stats.items()})

    return Import(1, blocks, len(order), columns=columns, attrs=attrs)


def _points(root: Root, names: list[str], memory: int) -> Iterator[np.ndarray]:
    """The dead ones, and then those of the live ones that are not among them."""
    live = root.file(LIVE)
    alive = [table for table, _ in Log.of(live).tables(names, memory)] if live else []
    unseen = {row.tobytes(): row for table in alive for row in table}
    lowest = min((table[:, -2].min() for table in alive), default=np.inf)
    for table, _ in Log.of(root.folder / (root.name + DEAD)).tables(names, memory):
        for row in table[table[:, -2] >= lowest]:
            unseen.pop(row.tobytes(), None)
        yield table
    if unseen:
        yield np.stack(list(unseen.values()))
