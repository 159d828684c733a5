"""Rows of numbers as a program logs them. Each program's module says what its columns hold."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from tracestore._utils.aliases import Json
from tracestore._utils.text import listed
from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers.importing import Import
from tracestore.formats.importers.limits import check_chains
from tracestore.formats.importers.parsing import text
from tracestore.formats.importers.parsing.columns import Block, is_stat, labelled_columns
from tracestore.formats.importers.parsing.raw_rows import RawRows
from tracestore.formats.importers.parsing.text_files import TextFile
from tracestore.store.format.schema import DEATH, LOG_WEIGHT
from tracestore.store.read.weights import NESTED

type _Recognise = Callable[[TextFile], Log | None]

_RISING = (
    "above that of the row before. Give each run its own file, with its rows in order, and "
    "remove those that a resumed job wrote twice."
)


@dataclass
class Log:
    file: TextFile
    delimiter: str
    above: list[str]  # the lines above the first row
    first_row: str = ""
    program: str = ""
    names: list[str] = field(default_factory=list)  # as written
    stored: dict[int, str] = field(default_factory=dict)  # as `labelled_columns` reads them
    replicate: int | None = None  # the column that tells chains apart
    walkers: int = 1  # chains whose rows take turns
    kept: slice = field(default_factory=lambda: slice(None))  # of a chain's rows
    is_nested: bool = False
    evidence: Json = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, file: TextFile) -> Self:
        """With no more than where its rows of numbers start, and what divides their cells."""
        above: list[str] = []
        for _, line in file.head():
            if text.is_filled(line) and (text.is_numbers(line) or re.match(r"\s*[\d.]+\s", line)):
                return cls(file, _delimiter_of(line), above, line)
            above.append(line)
        return cls(file, ",", above)

    @property
    def width(self) -> int:
        return len(self.cells(self.first_row))

    def cells(self, line: str) -> list[str]:
        return text.filled_cells(self._tidied(line), self.delimiter, self.file)

    def tables(
        self, names: list[str], memory: int, unread: Sequence[int] = ()
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of rows, with their lines."""
        converters = dict.fromkeys(unread, lambda _: math.nan)
        parser = text.Rows(names, self.file, self.delimiter, converters)
        for lines in self.file.batches(memory):
            rows = {
                number: self._tidied(line)
                for number, line in lines.items()
                if number > len(self.above) and text.is_filled(line)
            }
            if rows:
                yield parser.parse(rows), np.fromiter(rows, int)

    def _tidied(self, line: str) -> str:
        """Without the padding of Fortran, BEAST and spreadsheets."""
        if self.delimiter == " ":
            return " ".join(line.replace('"', " ").strip(",; \t").split())
        return line.strip(self.delimiter + " ")


def _delimiter_of(row: str) -> str:
    """Programs write spaces or tabs, and a spreadsheet puts in its own."""
    if marks := [mark for mark in ";|" if mark in row.strip(" \t;")]:
        return marks[0]
    return " " if len(row.replace(", ", ",").strip('",').split()) > 1 else ","


def read_logs(
    files: Sequence[TextFile], recognise: _Recognise, memory: int, scratch: Path
) -> Import | None:
    """None if the files are of another kind."""
    if (first := recognise(files[0])) is None:
        return None
    if first.is_nested and files[1:]:
        raise InvalidInputError(f"{files[0]} is a whole nested run. Import one at a time.")
    columns = labelled_columns(first.stored, str(first.file))
    chains: list[RawRows] = []
    for number, file in enumerate(files):
        if (log := recognise(file) if number else first) is None:
            raise InvalidInputError(f"{file} is not a {first.program} log, as {files[0]} is.")
        if log.names != first.names:
            raise InvalidInputError(
                f"{file}: the columns differ from those of {files[0]}. Import the runs of one "
                "analysis at a time."
            )
        log.stored = first.stored
        chains += _parsed_chains(log, memory, scratch)
        check_chains(file, len(chains))
    places = [range(rows.count)[first.kept] for rows in chains]

    def blocks(chain: int) -> Iterator[Block]:
        for batch in chains[chain].batches(places[chain], memory):
            block = columns.split(batch)
            _derive(block.stats)
            yield block

    for warning in first.warnings:
        _warn(f"{first.file}: {warning}")
    stats = [first.names[at] for at, name in first.stored.items() if is_stat(name)]
    notes = [f"{first.program}'s columns of stats: {listed(stats)}"]
    if len(chains) > len(files):
        notes.append(f"the replicates or walkers: {len(chains):,} chains")
    if first.is_nested:
        columns.attrs["sample_stats"] = {LOG_WEIGHT: {NESTED: 1}}
    else:
        notes.append("every row: a draw, burn-in included")
    attrs, draws = {"inference_library": first.program, **first.evidence}, max(map(len, places))
    return Import(len(chains), blocks, draws, attrs=attrs, columns=columns, notes=notes)


def _parsed_chains(log: Log, memory: int, scratch: Path) -> list[RawRows]:
    def check(lines: np.ndarray, at: int, is_sound: np.ndarray, rule: str) -> None:
        if not is_sound.all():
            line = lines[is_sound.argmin()]
            raise InvalidInputError(f"{log.file}, line {line}: {log.names[at]} is not {rule}")

    places = {name: at for at, name in log.stored.items()}
    unread = [at for at in range(len(log.names)) if at not in log.stored and at != log.replicate]
    chains = defaultdict[float, RawRows](lambda: RawRows(scratch, len(log.names)))
    done, last = 0, dict[float, float]()  # the iteration of each chain
    for table, lines in log.tables(log.names, memory, unread):
        labels = np.arange(done, done + len(table)) % log.walkers
        if (at := log.replicate) is not None:
            labels = table[:, at]
            check(lines, at, labels == np.rint(labels), "a whole number.")
        if (at := places.get("weight__")) is not None:
            is_weight = np.isfinite(table[:, at]) & (table[:, at] >= 0)
            check(lines, at, is_weight, "a number from zero up, as weights are.")
        for label in np.unique(labels):
            check_chains(log.file, len(chains))
            rows = table[labels == label]
            if (at := places.get("iteration__")) is not None:
                steps = np.diff(rows[:, at], prepend=last.get(label, -math.inf))
                check(lines[labels == label], at, steps > 0, _RISING)
                last[label] = rows[-1, at]
            chains[label].append(rows)
        done += len(table)
    if not done:
        line = max(1, len(log.above))
        raise InvalidInputError(f"{log.file}, line {line}: the file ends with no draws.")
    return [chains[label] for label in sorted(chains)]


def _derive(stats: dict[str, np.ndarray]) -> None:
    """Our stats from the programs' own. Importance sampling weighs a weighted chain again."""
    with np.errstate(divide="ignore"):
        logs = [np.log(stats.pop(name)) for name in ("weight", "old_weight") if name in stats]
    logs += [stats.pop(name) for name in (LOG_WEIGHT, "old_log_weight") if name in stats]
    if logs:
        stats[LOG_WEIGHT] = np.sum(logs, axis=0)
    if "minuslogpost" in stats:
        stats["lp"] = -stats.pop("minuslogpost")
    if "minus2loglike" in stats:
        stats[DEATH] = -stats.pop("minus2loglike") / 2
    if "LnL" in stats and "LnPr" in stats:
        stats["lp"] = stats["LnL"] + stats["LnPr"]
