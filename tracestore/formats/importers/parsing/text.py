"""The cells and numbers of delimited text, with errors that name the line."""

import csv
import re
import shlex
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracestore.errors import InvalidInputError
from tracestore.formats.importers.limits import MAX_COLUMNS, check_limit

_MISSING = "", "na", "n/a", "#n/a", "<na>", "missing", "null", "none"
_WORDS = {"true": "1", "false": "0", **dict.fromkeys(_MISSING, "nan")}
_DELIMITERS = "\t;,| "  # a line that has several is divided by the first: the others are in cells
_PADDING = " \t\xa0"
_MINUS = "\N{MINUS SIGN}"  # as spreadsheets write it in some languages
_AS_FLOAT = str.maketrans(f",_{_MINUS}", ".?-")
_FORTRAN = r"^([-+]?\d?\.\d{7,})([-+]\d{3})$"  # it leaves out the E of a three-digit exponent

type Converters = Mapping[int, Callable[[str], float]]  # for columns of text, by position


class NotANumberError(InvalidInputError):
    column = ""


def is_filled(line: str) -> bool:
    return line[:1].isdigit() or not (is_blank(line) or is_comment(line))


def is_blank(line: str) -> bool:
    """Spreadsheets save an empty row as its delimiters."""
    return re.fullmatch(r'[\s,;"]*', line) is not None


def is_comment(line: str) -> bool:
    """Also the line by which a spreadsheet names its delimiter, but not its `#N/A` or `#NUM!`."""
    return re.match(r'[\s"]*#(?!N/A|[A-Z/0]+[!?])|"?sep=."?$', line) is not None


def is_numbers(line: str) -> bool:
    """Whether most of it is, whatever divides them."""
    bare = re.sub(r"\[[^][]*\]?|\([^()]*\)?", "x", line[:2000])
    words = re.findall(r'[^\s,;|"]+', bare)
    return 2 * sum(number_in(word) is not None for word in words) > len(words)


def find_delimiter(header: str, row: str | None = None) -> str:
    """What divides the column names. Given a row, only a mark that it has too."""
    bare = re.sub(r'"[^"]*"?', "x", header[:10_000].strip(" "))
    marks = [x for x in _DELIMITERS if x in bare and (row is None or x in row.strip(" "))]
    if not marks and row and row.startswith('"'):  # a single name, and R's row names
        return find_delimiter(row)
    return marks[0] if marks else ","


def split_cells(line: str, delimiter: str, where: object) -> list[str]:
    line = line.strip(" ") if delimiter == " " else line
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error as error:
        raise InvalidInputError(f"{where}: this is not a row of a table ({error}).") from error


def filled_cells(line: str, delimiter: str, where: object) -> list[str]:
    """Without the empty cells that a spreadsheet adds at the end."""
    if "\0" in line:
        raise InvalidInputError(f"{where}: this is not text, nor another format that can be read.")
    check_limit(where, "the number of columns", line.count(delimiter) + 1, MAX_COLUMNS)
    # Many tools write `m[1,2]` without quotes, so what is in brackets is hidden from the reader.
    line = re.sub(r'\[[^]["]*\]', lambda match: match[0].replace(delimiter, "\0"), line)
    cells = [cell.replace("\0", delimiter).strip() for cell in split_cells(line, delimiter, where)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def natural_order(name: object) -> str:
    """A key that sorts `chain 2` before `chain 10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))


def option(name: str, role: str) -> str:
    """How a user says what a table's column is for."""
    return f"columns={ ({name: role})!r} (--column {shlex.quote(f'{name}={role}')})"


@dataclass
class Rows:
    """Parses the rows of one file, which keeps to one decimal mark."""

    names: list[str]
    file: object
    delimiter: str = ","
    converters: Converters = field(default_factory=dict)
    _decimal: str = ""  # until a number shows it

    def parse(self, rows: dict[int, str]) -> np.ndarray:
        """A table of correctly rounded numbers, from lines by their number."""
        width = len(self.names)
        if not rows:
            return np.empty((0, width))
        if not self.converters and self._decimal != ",":
            texts = pa.array(rows.values(), pa.string())
            if (numbers := _clean_numbers(texts, width, self.delimiter)) is not None:
                if not self._decimal and any("." in row for row in rows.values()):
                    self._decimal = "."
                return numbers
        cells: list[str] = []
        converted: list[float] = []
        for line, row in rows.items():
            own = self._split(row, line)
            for position, convert in self.converters.items():
                converted.append(convert(own[position].strip()))
                own[position] = "0"
            cells += own
        numbers = self._numbers(pa.array(cells, pa.string()), list(rows)).reshape(-1, width)
        numbers[:, [*self.converters]] = np.reshape(converted, (len(rows), -1))
        return numbers

    def _split(self, row: str, line: int) -> list[str]:
        where, width = f"{self.file}, line {line}", len(self.names)
        cells = split_cells(row, self.delimiter, where)
        if len(cells) < width or any(map(str.strip, cells[width:])):
            is_split = len(cells) > width and self.delimiter == ","
            cause = "Decimal commas would do that: use points, or" if is_split else "Please"
            raise InvalidInputError(
                f"{where}: the row is ragged, with {len(cells)} values for {width} columns. "
                f"{cause} mend or remove the row."
            )
        return cells[:width]

    def _numbers(self, written: pa.Array, lines: list[int]) -> np.ndarray:
        written = pc.utf8_trim(written, _PADDING)
        cells = pc.replace_substring(written, _MINUS, "-")
        if self._has_decimal_commas(cells):
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        if (numbers := _cast(cells)) is None:
            word = pc.index_in(pc.ascii_lower(cells), pa.array(list(_WORDS)))
            cells = pc.coalesce(pa.array(list(_WORDS.values())).take(word), cells)
            cells = pc.replace_substring_regex(cells, _FORTRAN, r"\1E\2")
            numbers = _cast(cells)
        if numbers is not None:
            return numbers.to_numpy().copy()
        cell = bisect_left(range(len(cells)), True, key=lambda at: _cast(cells[: at + 1]) is None)
        row, column = divmod(cell, len(self.names))
        text, name = written[cell].as_py(), self.names[column]
        where = f"{self.file}, line {lines[row]}"
        if re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?", text, re.ASCII):
            raise InvalidInputError(
                f"{where}, column {name!r}: {text[:40]!r} may have a thousands mark, or the file "
                "mixes decimal commas and points. Write every number as in 1234.5."
            )
        raise not_a_number(where, name, text)

    def _has_decimal_commas(self, cells: pa.Array) -> bool:
        """The first mark that the file shows decides. Without semicolons, `1,234` shows none."""
        if not self._decimal:
            comma = r"^[-+]?\d*,\d+([eE][-+]?\d+)?$"
            doubtful = "^$" if self.delimiter == ";" else r"^[-+]?[1-9]\d?\d?,\d\d\d$"
            commas = cells.filter(pc.match_substring_regex(cells, comma))
            if pc.match_substring_regex(commas, doubtful).false_count:
                self._decimal = ","
            elif pc.match_substring(cells, ".").true_count:
                self._decimal = "."
        return self._decimal == ","


def not_a_number(row: str, column: str, text: str) -> NotANumberError:
    error = NotANumberError(
        f"{row}, column {column!r}: {text[:40]!r} is not a number, and draws are numbers."
    )
    error.column = column
    return error


def _clean_numbers(rows: pa.Array, width: int, delimiter: str) -> np.ndarray | None:
    """The table, if every row is `width` bare numbers.

    `pyarrow.csv` has a cost for each column, and is five times slower with 10,000 of them.
    """
    cells = pc.split_pattern(rows, delimiter)
    is_even = (cells.value_lengths().to_numpy() == width).all()
    numbers = _cast(cells.flatten()) if is_even else None
    return None if numbers is None else numbers.to_numpy().reshape(-1, width).copy()


def _cast(cells: pa.Array) -> pa.Array | None:
    """None unless every cell is a bare number."""
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", cell) is not None


def number_in(cell: str) -> float | None:
    """What one cell most likely holds, or None for text."""
    try:
        return float(_WORDS.get(cell.lower(), cell).translate(_AS_FLOAT))
    except ValueError:
        return None


def is_formula(cell: str) -> bool:
    return cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))


def spreadsheet_safe(cell: object) -> str:
    """A label that a spreadsheet shows as text, and never runs as a formula."""
    label = str(cell)
    return f"'{label}" if is_formula(label) else label
