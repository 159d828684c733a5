"""CODA, as JAGS and BUGS write it. An index names the rows that each monitor has in every chain.

A chain's file has one monitor after another, so it is parsed into a raw file and read from there
by draws. Monitors may have begun at different iterations, or be thinned differently.
"""

import itertools
import math
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from tracestore._utils.text import listed
from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers import limits
from tracestore.formats.importers.chain_files.logs import Log
from tracestore.formats.importers.importing import Import
from tracestore.formats.importers.parsing import text
from tracestore.formats.importers.parsing.columns import Block, labelled_columns
from tracestore.formats.importers.parsing.raw_rows import RawRows
from tracestore.formats.importers.parsing.text_files import TextFile

type Index = list[tuple[str, range]]  # each monitor's name, and its rows from 0

_MARK = r'"?(?:\s*[,;|]\s*|\s+)"?'
_INDEX_ROW = re.compile(rf'\s*"?([^\W\d][\w.]*(?:\[[^]]*\])?){_MARK}(\d+){_MARK}(\d+)[\s",;]*')
_CHAIN_ROW = re.compile(rf'\s*"?\d+{_MARK}([-+\d.,eE]+|NA|-?Inf|NaN)[\s",;]*')
# CODAindex.txt and CODAchain1.txt, codaIndex.txt and coda1.txt, or out.ind and out1.out.
_INDEX_NAME = re.compile(r"(.*?)(?:index(0?)\.\w+|\.ind)(?:\.gz)?", re.IGNORECASE)
_CHAIN_ENDING = r"(?:chain(\d*)\.\w+|(\d+)\.txt|(\d*)\.out)(?:\.gz)?"
_CHAIN_NAME = re.compile(r".*coda\d+\.txt|.*chain\d+\.txt|.*\.out", re.IGNORECASE)


class _Monitor(NamedTuple):
    name: str
    rows: range
    iterations: range  # counted from the chain's `origin`


@dataclass(frozen=True)
class _Chain:
    file: Path
    raw: RawRows  # of an iteration and a value
    index_file: Path
    origin: int  # chains that ran apart may have had burn-ins of different lengths

    def schedule(self, name: str, rows: range) -> _Monitor:
        """From a monitor's first two rows. `read` holds the others to that."""
        pair = self.raw.take(rows[:2])[:, 0]
        step = pair[-1] - pair[0] if rows[1:] else 1
        if not (step >= 1 and np.isfinite(pair).all()):
            raise self._misfit(name, rows)
        first, step = int(pair[0]) - self.origin, int(step)
        return _Monitor(name, rows, range(first, first + step * len(rows), step))

    def read(self, monitors: Sequence[_Monitor], wanted: range) -> np.ndarray:
        """A row for each iteration, and a column for each monitor."""
        table = np.empty((len(wanted), len(monitors)))
        for column, (name, rows, iterations) in enumerate(monitors):
            first, last = iterations.index(wanted[0]), iterations.index(wanted[-1])
            found, values = self.raw.take(rows[first : last + 1]).T
            expected = np.arange(wanted[0], wanted[-1] + 1, iterations.step) + self.origin
            if not np.array_equal(found, expected):
                raise self._misfit(name, rows)
            table[:, column] = values[:: max(1, wanted.step // iterations.step)]
        return table

    def _misfit(self, name: str, rows: range) -> InvalidInputError:
        return InvalidInputError(
            f"{self.file}: {self.index_file} gives rows {rows.start + 1} to {rows.stop} to "
            f"{name!r}, but their iterations do not rise in equal steps, the same in every chain. "
            "Check that the files are from one run, and that no row was moved or removed."
        )


def read_coda(files: Sequence[TextFile], memory: int, scratch: Path) -> Import | None:
    """None if the files are of another kind."""
    if (found := find_files(files)) is None:
        return None
    index_file, index, chain_files = found
    chains = [_parsed(file, index_file, index, memory, scratch) for file in chain_files]
    monitors = _distinct([chains[0].schedule(name, rows) for name, rows in index])
    common = _common_iterations(monitors, index_file)
    names = [monitor.name for monitor in monitors]
    notes = [f"the chains: {listed(file.name for file in chain_files)}"]
    if "deviance" in names and names[1:]:
        names[names.index("deviance")] = "deviance__"
        notes.append("'deviance': the stat 'deviance'")
    columns = labelled_columns(dict(enumerate(names)), str(index_file))
    if columns.partial:
        notes.append(f"{listed(sorted(columns.partial))}: monitored in part, and NaN elsewhere")
    # A monitor that is thinned less has rows between the common ones, and those are read too.
    widest = max(common.step // monitor.iterations.step for monitor in monitors)
    step = max(1, memory // (128 * (len(monitors) + 4 * widest)))

    def blocks(number: int) -> Iterator[Block]:
        for start in range(0, len(common), step):
            wanted, chain = common[start : start + step], chains[number]
            block = columns.split(chain.read(monitors, wanted))
            block.stats["iteration"] = np.array(wanted) + chain.origin
            yield block

    longer: dict[range, list[_Monitor]] = {}
    for monitor in monitors:
        if monitor.iterations != common:
            longer.setdefault(monitor.iterations, []).append(monitor)
    groups = {}
    for number, alike in enumerate(longer.values(), 1):
        groups[f"monitors_{number}"] = _whole(chains, alike, step)
        notes.append(f"{listed(x.name for x in alike)}: whole in the group 'monitors_{number}'")
    if longer:
        first, last = common[0] + chains[0].origin, common[-1] + chains[0].origin
        _warn(
            f"{index_file}: the monitors differ in length or thinning. The posterior has the "
            f"{len(common):,} iterations from {first:,} to {last:,} that all share. The longer "
            f"ones are whole in {listed(groups)}."
        )
    return Import(len(chains), blocks, len(common), columns=columns, groups=groups, notes=notes)


def _parsed(file: TextFile, index_file: Path, index: Index, memory: int, scratch: Path) -> _Chain:
    raw = RawRows(scratch, 2)
    # Its lines are short, and each costs far more memory than its characters.
    for table, _ in Log.of(file).tables(["iteration", "value"], memory // 4):
        raw.append(table)
    if raw.count < (needed := max(rows.stop for _, rows in index)):
        raise InvalidInputError(
            f"{file} has {raw.count:,} rows, and {index_file} counts {needed:,}. The file is "
            "cut short, or is from another run."
        )
    if unnamed := raw.count - sum(len(rows) for _, rows in index):
        _warn(f"{file}: {index_file} names no monitor for {unnamed:,} rows, which are left out.")
    _, first_rows = index[0]
    origin = raw.take(first_rows[:1])[0, 0]
    return _Chain(file, raw, index_file, int(origin) if math.isfinite(origin) else 0)


def _distinct(monitors: list[_Monitor]) -> list[_Monitor]:
    """A node may be monitored by itself and with its array. The longer record stands for both."""
    longest: dict[str, _Monitor] = {}
    for monitor in monitors:
        if len(monitor.rows) > len(longest.setdefault(monitor.name, monitor).rows):
            longest[monitor.name] = monitor
    return list(longest.values())


def _common_iterations(monitors: list[_Monitor], index_file: Path) -> range:
    common = monitors[0].iterations
    for own, name in {each.iterations: each.name for each in monitors}.items():
        shared = list(itertools.islice((each for each in common if each in own), 2))
        if not shared:
            raise InvalidInputError(
                f"{index_file}: {name!r} shares no iteration with the monitors above it, so they "
                "are not joint draws. Check that the chains are those of this index, or import "
                "them with a copy of it that lacks that line."
            )
        common = range(shared[0], min(common[-1], own[-1]) + 1, shared[-1] - shared[0] or 1)
        common = common if shared[1:] else common[:1]
    return common


def _whole(chains: list[_Chain], monitors: list[_Monitor], step: int) -> xr.Dataset:
    """Monitors that have the same iterations, numbered as in the first chain."""
    iterations = monitors[0].iterations

    def block(block_id: tuple[int, ...] = ()) -> np.ndarray:
        chain, start = chains[block_id[0]], block_id[1] * step
        return chain.read(monitors, iterations[start : start + step])[None]

    shape = len(chains), len(iterations), len(monitors)
    chunks = da.core.normalize_chunks((1, step, -1), shape)
    values = da.map_blocks(block, chunks=chunks, meta=np.empty((0, 0, 0)), name=uuid.uuid4().hex)
    coords = {
        "chain": range(len(chains)),
        "iteration": np.array(iterations) + chains[0].origin,
        "monitor": [monitor.name for monitor in monitors],
    }
    return xr.Dataset({"value": (list(coords), values)}, coords)


def find_files(files: Sequence[TextFile]) -> tuple[TextFile, Index, list[TextFile]] | None:
    """The index and the chains in order. A kind that is not given is sought beside the other."""
    first, is_named = files[0], _CHAIN_NAME.fullmatch(files[0].name)
    named = (file for file in files if file == first or _INDEX_NAME.fullmatch(file.name))
    if not (is_named or _is_chain(first) or any(map(_is_index, named))):
        return None
    indexes = [file for file in files if _is_index(file)]
    chains = [file for file in files if file not in indexes]
    indexes = indexes or [x for x in first.parent.iterdir() if _belongs(first, x) and _is_index(x)]
    if not indexes and not (is_named and _is_chain(first)):
        return None
    if not indexes:
        raise InvalidInputError(
            f"{first} looks like a chain in CODA's format, whose names are in an index file "
            "such as CODAindex.txt. Give that too."
        )
    index = _read_index(indexes[0])
    for other in indexes[1:]:
        if _read_index(other) != index:
            raise InvalidInputError(
                f"{other} has other monitors than {indexes[0]}. Import one index at a time."
            )
    for file in chains:
        if not _is_chain(file):
            raise InvalidInputError(
                f"{file} does not begin as a chain of {indexes[0]} does, with an iteration and a "
                "value. Leave it out, or remove any title and any other column."
            )
    chains = chains or [x for each in indexes for x in each.parent.iterdir() if _belongs(x, each)]
    if not chains:
        raise InvalidInputError(
            f"{indexes[0]} is a CODA index, but no chain such as CODAchain1.txt is beside it. Give "
            "the chains' files too."
        )
    limits.check_chains(indexes[0], len(chains))
    return indexes[0], index, sorted(set(chains), key=text.natural_order)


def _first_rows(file: TextFile) -> list[str]:
    """Only so much of each as a row of CODA could be."""
    rows = (row[:2000] for _, row in file.lines() if text.is_filled(row))
    return list(itertools.islice(rows, 2)) or [""]


def _is_index(file: TextFile) -> bool:
    """A table's title may look like a row of an index, but then its next row does not."""
    fits = [bool(_INDEX_ROW.fullmatch(row)) for row in _first_rows(file)]
    return all(fits) or (any(fits) and bool(_INDEX_NAME.fullmatch(file.name)))


def _is_chain(file: TextFile) -> bool:
    return bool(_CHAIN_ROW.fullmatch(_first_rows(file)[0]))


def _belongs(chain: TextFile, index: TextFile) -> bool:
    """JAGS has monitors of all chains together in chain 0, which has an index of its own."""
    if not (named := _INDEX_NAME.fullmatch(index.name)):
        return False
    found = re.fullmatch(re.escape(named[1]) + _CHAIN_ENDING, chain.name, re.IGNORECASE)
    return found is not None and ("0" in found.groups()) == bool(named[2])


def _read_index(file: TextFile) -> Index:
    index: Index = []
    for number, row in file.lines():
        if not text.is_filled(row):
            continue
        found = _INDEX_ROW.fullmatch(row) if len(row) < 2000 else None
        if not found or not 0 < int(found[2]) <= int(found[3]) < 2**50:
            raise InvalidInputError(
                f"{file}, line {number}: {row.strip()[:60]!r} is not a row of a CODA index, "
                "which has a name, its first row and its last."
            )
        name = re.sub(r'(?<=\d)[\s",;]+(?=\d)', ",", found[1])  # where a spreadsheet split it
        index.append((name, range(int(found[2]) - 1, int(found[3]))))
        limits.check_limit(file, "the number of monitors", len(index), limits.MAX_COLUMNS)
    for (one, rows), (other, next_rows) in itertools.pairwise(sorted(index, key=lambda x: x[1][0])):
        if next_rows.start < rows.stop:
            raise InvalidInputError(f"{file}: {one!r} and {other!r} have the same rows. Mend it.")
    return index
