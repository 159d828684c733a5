"""Tables with several rows a draw, as tidybayes, ggmcmc and xarray write them, made wide."""

from pathlib import Path

import numpy as np
import pandas as pd

from tracestore.errors import InvalidInputError
from tracestore.formats.importers.parsing import text
from tracestore.formats.importers.parsing.raw_rows import RawRows
from tracestore.formats.importers.parsing.roles import Roles
from tracestore.formats.importers.tables.sheets import Sheet
from tracestore.formats.importers.tables.table_rows import DRAW, LINE, TableRows

_NAMES = "variable", "parameter", "parameters", "variables", "name", "term", "key", "param"
_VALUES = "value", "freq", "estimate"


def text_columns(sheet: Sheet, roles: Roles, known: set[int]) -> set[int]:
    """Those that may turn out to hold names or labels."""
    if roles.place("draw") is None or len(roles.stored) > 1000:
        return set()
    name, value = _name_and_value(roles)
    found = set()
    for at in roles.stored.keys() - {value}:
        numbers = map(text.number_in, sheet.head(at))
        first = next((each for each in numbers if each is None or not np.isnan(each)), np.nan)
        if first is None or at in known or (name is not None and np.isnan(first)):
            found.add(at)
    return found


def _name_and_value(roles: Roles) -> tuple[int, int] | tuple[None, None]:
    places = {name.lower().strip("."): at for at, name in roles.stored.items()}
    name, value = (
        [places[each] for each in names if each in places] for names in (_NAMES, _VALUES)
    )
    return (name[0], value[0]) if name and value else (None, None)


class LongTable:
    """A column labels the rows if every draw has the same values in it.

    `order` and `keys` are those of the sorted rows, and `starts` has the first of each draw.
    """

    def __init__(
        self, rows: TableRows, order: np.ndarray, keys: np.ndarray, starts: np.ndarray
    ) -> None:
        self._rows, self._roles, self._cells = rows, rows.roles, rows.raw.mapped()
        sizes = np.diff(starts, append=len(keys))
        if (sizes != sizes[0]).any():
            raise self._repeated(keys[starts[sizes.argmax()] + 1])
        self._order = order.reshape(len(starts), -1)  # by draw, and by row of a draw
        name, value = _name_and_value(rows.roles)
        self.name = name if name in rows.codes else None  # the column that names variables
        self._value = value if name in rows.codes else None
        self.labels: list[int] = []
        elements = self._find_labels()
        is_grid = elements.max() + 1 == sizes[0] and _is_alike(elements)
        for at in sorted(rows.codes.keys() & rows.roles.stored.keys()):
            self._refuse_stray_words(at, keys[:, LINE], is_grid)
            if at not in self.labels:
                self.labels.append(at)
        if not is_grid:
            raise self._repeated(keys[1])
        # Every draw's rows in the order that the first draw has.
        self._order = np.take_along_axis(self._order, np.argsort(elements)[:, elements[0]], axis=1)

    def widened(self, scratch: Path) -> tuple[RawRows, list[str], dict[str, list[str]]]:
        """A row a draw, the names of its columns, and each variable's dimensions."""
        ticks, parts, names, dims = self._ticks(), [], [], {}
        for at, variable in (self._roles.stored | self._roles.weights).items():
            if at in self.labels:
                continue
            values, is_named = self._cells[self._order, at], at == self._value
            axes = self.labels if is_named else _axes_of(values, ticks)
            kept = _first_of_each(ticks, axes) == np.arange(len(ticks))
            parts.append(values[:, kept])
            for row in ticks[kept].to_dict("records"):
                base = row.pop(self.name) if is_named else variable
                inside = ",".join(row[axis].replace(",", "%2C") for axis in axes if row.get(axis))
                names.append(f"{base}[{inside}]" if inside else base)
            if axes and not is_named:
                dims[variable.removesuffix("__")] = [self._roles.names[axis] for axis in axes]
        wide = RawRows(scratch, len(names))
        wide.append(np.hstack(parts))
        return wide, names, dims

    def _find_labels(self) -> np.ndarray:
        """Returns a number for each row, which is the same for rows with the same labels."""
        order, columns = self._order, self._roles.stored.keys() - {self._value}
        elements = np.zeros(order.shape, int)
        for at in sorted(columns, key=lambda at: (at != self.name, at)):
            own = np.unique(self._cells[order, at], return_inverse=True)[1].reshape(order.shape)
            finer = np.unique(elements * (own.max() + 1) + own, return_inverse=True)[1]
            is_finer, is_text = finer.max() > elements.max(), at in self._rows.codes
            if at == self.name or (is_finer and (is_text or (len(order) > 1 and _is_alike(finer)))):
                self.labels.append(at)
                elements = finer
        return elements

    def _refuse_stray_words(self, at: int, lines: np.ndarray, is_grid: bool) -> None:
        codes, column = self._rows.codes[at], self._roles.names[at]
        words = [cell for cell in codes if text.number_in(cell) is None]
        is_stray = self._order.shape[1] == 1 or len(words) < len(codes) / 2
        if words and (at not in self.labels or (is_stray and not is_grid)):
            line = lines[self._cells[self._order.ravel(), at] == codes[words[0]]].min()
            raise text.not_a_number(self._rows.sheet.place(line), column, words[0])

    def _ticks(self) -> pd.DataFrame:
        """The labels of a draw's rows, by their column's position."""
        ticks, name = pd.DataFrame({at: self._texts(at) for at in self.labels}), self.name
        if name is not None:  # NA is a label, except for an axis that a variable lacks
            for at in {*self.labels} - {name}:
                ticks.loc[(ticks[at] == "NA").groupby(ticks[name]).transform("all"), at] = ""
            ticks[name] = ticks[name].replace(".log_weight", "log_weight__")
        return ticks

    def _texts(self, at: int) -> list[str]:
        """A missing number, as a scalar has among vectors, is empty."""
        column = self._cells[self._order[0], at]
        if at in self._rows.codes:
            texts = list(self._rows.codes[at])
            return [texts[int(code)] for code in column]
        is_whole = all(x.is_integer() for x in column[~np.isnan(column)])
        return ["" if np.isnan(x) else str(int(x) if is_whole else x) for x in column.tolist()]

    def _repeated(self, key: np.ndarray) -> InvalidInputError:
        name = self._roles.names[self._roles.place("draw") or 0]
        return InvalidInputError(
            f"{self._rows.sheet.place(key[LINE])}: draw {key[DRAW]:.0f} comes twice in one chain, "
            "and no column labels the rows of every draw alike. Remove the row, or add a column "
            f"named chain. If {name!r} does not count draws, pass {text.option(name, 'variable')}."
        )


def _is_alike(codes: np.ndarray) -> bool:
    return bool((np.sort(codes) == np.sort(codes[0])).all())


def _first_of_each(ticks: pd.DataFrame, axes: list[int]) -> np.ndarray:
    """For each row of a draw, the first one that has the same labels on these axes."""
    firsts: dict[tuple[str, ...], int] = {}
    return np.array(
        [firsts.setdefault(tuple(own), at) for at, own in enumerate(ticks[axes].values)]
    )


def _axes_of(values: np.ndarray, ticks: pd.DataFrame) -> list[int]:
    """A variable is repeated along the axes that it does not have."""
    axes = list(ticks)
    for axis in list(ticks):
        others = [each for each in axes if each != axis]
        if np.array_equal(values, values[:, _first_of_each(ticks, others)], equal_nan=True):
            axes = others
    return axes
