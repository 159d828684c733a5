"""A table's rows, checked against their columns' roles and sorted into chains."""

import math
import re
from collections.abc import Callable, Container, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from tracestore.errors import InvalidInputError
from tracestore.formats.importers.limits import check_chains
from tracestore.formats.importers.parsing import text
from tracestore.formats.importers.parsing.raw_rows import Places, RawRows
from tracestore.formats.importers.parsing.roles import COUNT, EMPTY, ROW_NAMES, Roles, phase_of
from tracestore.formats.importers.stan.stan_csv import mean_marks
from tracestore.formats.importers.tables.sheets import Sheet

CHAIN, WARMUP, DRAW, LINE = range(4)  # the keys of a row
_UNEVEN = "counts unevenly"

type Phase = tuple[float, bool]  # a chain's label, and whether these rows are its warm-up


class Codes(dict[str, float]):
    """A number for each text of a column."""

    def __missing__(self, cell: str) -> float:
        return self.setdefault(cell, len(self))


class TableRows:
    """Rows in order need no memory: all that is kept is where each phase starts and ends."""

    def __init__(self, sheet: Sheet, roles: Roles, scratch: Path) -> None:
        self.sheet, self.roles = sheet, roles
        self.raw, self._keys = RawRows(scratch, len(sheet.names)), RawRows(scratch, 4)
        self.is_in_order = True
        self.phases: dict[Phase, Places] = {}
        self.oddity = ""  # why the column of draws may be no index
        self.codes: dict[int, Codes] = {}  # by the position of a column that holds text
        self.means = 0  # rows that were a variational fit's mean
        self._strides: set[float] = set()  # some of the steps from one draw to the next
        self._last = np.full((1, 4), np.nan)

    def read(self, texts: Container[int]) -> None:
        """`texts` has the columns that may hold labels."""
        converters = {at: f for at in range(self.raw.width) if (f := self._converter(at, texts))}
        marks = mean_marks(self.sheet.names)
        weights = [at for at, role in self.roles.special.items() if role == "weight"]
        for table, lines in self.sheet.batches(converters):
            if marks and not (is_draw := table[:, marks].any(axis=1)).all():
                self.means += int((~is_draw).sum())
                table, lines = table[is_draw], lines[is_draw]
            keys = self._keys_of(table, lines)
            if self.is_in_order and len(keys):
                self._follow(keys)
            with np.errstate(divide="ignore"):
                table[:, weights] = np.log(table[:, weights])
            self.raw.append(table)
            self._keys.append(keys)
        if not self.raw.count:
            raise InvalidInputError(f"{self.sheet.where}: there are column names, but no draws.")

    def sorted_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """The places of the rows in order, and their keys in that order."""
        keys = self._keys.take(range(self._keys.count))
        order = np.lexsort((keys[:, DRAW], keys[:, WARMUP], keys[:, CHAIN]))
        return order, keys[order]

    def arrange(self, order: np.ndarray, keys: np.ndarray) -> None:
        """Divide what `sorted_keys` gives into phases."""
        self.phases = {}
        for phase, start, stop in _stretches(keys):
            self.phases[phase] = order[start:stop]
            check_chains(self.sheet.where, len(self.phases) // 2)
        steps = np.diff(keys, axis=0)
        steps = steps[~steps[:, :DRAW].any(axis=1)]  # within a phase
        draws, strides = keys[:, DRAW], steps[:, DRAW]
        is_count = len(draws) >= 10 and draws.min() in (0, 1) and (strides == 1).all()
        is_shared = len(np.unique(draws)) < len(draws)  # by several chains
        is_index = is_count or is_shared or (steps[:, LINE] > 0).all()
        self.oddity = "" if is_index else "is out of order"
        if len(np.unique(strides)) > 1:
            self.oddity = _UNEVEN

    def chain_labels(self) -> list[float]:
        """In their order, which for texts is that of the numbers in them."""
        labels = sorted({label for label, _ in self.phases})
        at = self.roles.place("chain")
        if at is None or at not in self.codes:
            return labels
        texts = list(self.codes[at])
        return sorted(labels, key=lambda code: text.natural_order(texts[int(code)]))

    def _converter(self, at: int, texts: Container[int]) -> Callable[[str], float] | None:
        """What makes a number of a cell, if the column does not hold numbers."""
        role = self.roles.special.get(at)
        if role == "skip":
            return lambda _: 0.0
        if role is None and at in texts:
            return self.codes.setdefault(at, Codes()).__getitem__
        if role is None or None not in map(text.number_in, self.sheet.head(at)[:1]):
            return None
        if role not in ("chain", "draw"):
            return {"warmup": phase_of, ROW_NAMES: lambda _: 0.0}.get(role)
        codes = self.codes.setdefault(at, Codes())
        if role == "draw":
            return lambda cell: codes[cell] if cell else math.nan
        return lambda cell: codes[re.sub(r"^\((\d+), \d+\)$", r"\1", cell)] if cell else math.nan

    def _keys_of(self, table: np.ndarray, lines: np.ndarray) -> np.ndarray:
        for at, role in self.roles.special.items():
            is_sound, rule = self._rule(role, table[:, at], table)
            if not is_sound.all():
                where, name = self.sheet.place(lines[is_sound.argmin()]), self.roles.names[at]
                raise InvalidInputError(
                    f"{where}: {name!r} is taken for {role!r}, but here it is not {rule}. Mend "
                    f"the row, or pass {text.option(name, 'variable')}."
                )
        keys = np.zeros((len(lines), 4))
        keys[:, DRAW] = keys[:, LINE] = lines
        for key, role in ((CHAIN, "chain"), (WARMUP, "warmup"), (DRAW, "draw")):
            if (place := self.roles.place(role)) is not None:
                keys[:, key] = table[:, place]
        return keys

    def _rule(self, role: str, column: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, str]:
        """Which cells of a column suit its role, and what the role asks of them."""
        if role in ("chain", "draw", COUNT):
            return np.isfinite(column) & (column == np.rint(column)), "a whole number"
        if role == "warmup" and not (is_flag := (column == 0) | (column == 1)).all():
            return is_flag, "true or false"
        if role == "warmup":  # chains that lie side by side share their rows' phase
            return column == table[:, self.roles.place(role)], "the same in every chain"
        if role == "weight":
            return np.isfinite(column) & (column >= 0), "a number from zero up"
        if role == "log_weight":
            return column < np.inf, "a number, or minus infinity"
        return np.isnan(column) | (role != EMPTY), "empty"

    def _follow(self, keys: np.ndarray) -> None:
        """Extend the phases. Rows are in order while draws rise and no phase comes back."""
        steps, self._last = np.diff(keys, axis=0, prepend=self._last), keys[-1:]
        strides = steps[~steps[:, :DRAW].any(axis=1), DRAW]
        self.is_in_order = bool((strides > 0).all())
        self._strides.update(np.unique(strides)[:2])
        self.oddity = _UNEVEN if len(self._strides) > 1 else ""
        for phase, start, stop in _stretches(keys):
            rows = range(self.raw.count + start, self.raw.count + stop)
            earlier = self.phases.get(phase)
            if earlier is not None and earlier[-1] + 1 != rows.start:
                self.is_in_order = False
                return
            self.phases[phase] = rows if earlier is None else range(earlier[0], rows.stop)
        check_chains(self.sheet.file, len(self.phases) // 2)


def _stretches(keys: np.ndarray) -> Iterator[tuple[Phase, int, int]]:
    """The start and the stop of each stretch of rows that have one phase."""
    for start, stop in pairwise(np.append(starts_of(keys[:, :DRAW]), len(keys))):
        yield (keys[start, CHAIN], bool(keys[start, WARMUP])), int(start), int(stop)


def starts_of(keys: np.ndarray) -> np.ndarray:
    """The rows whose keys differ from those above."""
    return np.flatnonzero(np.diff(keys, axis=0, prepend=np.nan).any(axis=1))
