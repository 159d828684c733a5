"""A file of rows, whether delimited text, Parquet or Feather, as names and batches of numbers."""

import itertools
import re
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from tracestore._utils.text import counted
from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers.parsing import text
from tracestore.formats.importers.parsing.text_files import HEAD_ROWS, Line, Lines, TextFile
from tracestore.formats.importers.tables.arrow_files import Batches, is_arrow, read_batches

type Batch = tuple[np.ndarray, np.ndarray]  # rows of floats, and where each is in the file


class Sheet(ABC):
    names: list[str]
    unit: str  # what the places of rows count

    def __init__(self, file: TextFile) -> None:
        self.file, self.where = file, str(file)  # the latter is the place of the names
        self.title: list[int] = []  # the lines above the names that were passed over
        self.dtypes: list[np.dtype] = []  # of the columns, if the file has types
        self.metadata: dict[bytes, bytes] = {}
        self.exact: set[int] = set()  # 64-bit integers that give their bits, as floats would round
        self.notes: list[str] = []  # on the rows that have been read
        self.doubts: dict[int, str] = {}  # by the position of a column whose role would settle them

    @abstractmethod
    def head(self, position: int) -> list[str]:
        """The first few cells of a column."""

    @abstractmethod
    def batches(self, converters: text.Converters) -> Iterator[Batch]:
        """All rows, with `converters` for the columns that do not hold numbers."""

    def place(self, number: float) -> str:
        return f"{self.file}, {self.unit} {number:.0f}"


@contextmanager
def open_sheet(file: TextFile, memory: int, scratch: Path) -> Iterator[Sheet]:
    if not is_arrow(file):
        yield TextSheet(file, memory)
        return
    try:
        with pa.OSFile(str(file)) as source:
            schema, batches = read_batches(source, memory, scratch)
            yield ArrowSheet(schema, batches, file)
    except pa.ArrowException as error:
        raise InvalidInputError(
            f"{file} cannot be read as a Parquet or Feather table: {error}"
        ) from error


class TextSheet(Sheet):
    unit = "line"

    def __init__(self, file: TextFile, memory: int) -> None:
        super().__init__(file)
        self._memory, start = memory, list(file.head())
        self._gaps = [number for number, line in start if text.is_blank(line)]
        filled = [each for each in start if text.is_filled(each[1])]
        if not filled:
            raise InvalidInputError(f"{file}, line 1: the file is empty.")
        first = next((at for at, (_, line) in enumerate(filled) if text.is_numbers(line)), 1)
        if re.match(r"([,;\t])0(\1+1|$)", filled[0][1]):  # pandas' names for an array's columns
            first = 1
        above = filled[:first] or self._commented_names(start, filled[0])
        row = filled[first][1] if filled[first:] else None
        self._delimiter = text.find_delimiter(above[-1][1], row)
        rows = [self._cells(each) for each in filled[first:][:HEAD_ROWS]]
        width = max(map(len, rows), default=0)
        if row:  # its last cells may be empty
            width = max(width, len(text.split_cells(row, self._delimiter, file)))
        number, header = max(above, key=lambda each: self._likeness(each, width))
        self.where, self._names_line = self.place(number), number
        self.title = [at for at, _ in above if at < number]
        self.names = text.filled_cells(header, self._delimiter, self.where)
        if header.count('"') % 2:
            raise InvalidInputError(
                f"{self.where}: a quote is not closed. Remove it, or the line break in that name."
            )
        filled = [each for each in filled if each[0] > number][:HEAD_ROWS]
        self._head = list(map(self._cells, filled))
        if len(self.names) == 1 and self._delimiter == "," and "," not in header:
            self._find_decimal_commas(filled, is_quoted=header.startswith('"'))
        self._may_mark_thousands = self._delimiter == ";"
        numbers = [number, *(at for at, _ in filled)]
        self._is_double_spaced = all(b - a > 1 for a, b in itertools.pairwise(numbers))
        has_more_cells = max(map(len, self._head), default=0) > len(self.names)
        ends_unnamed = header.rstrip(" ").endswith(self._delimiter)
        if has_more_cells and ends_unnamed and text.is_numbers(row or ""):
            self.names.append("")
        elif self._has_row_names(filled):
            self.names.insert(0, "")

    def _find_decimal_commas(self, rows: list[Line], is_quoted: bool) -> None:
        """A single column shows no delimiter. R quotes row names if it quotes the name."""
        split = [line.strip() for _, line in rows if "," in line]
        if not split or not all(re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", x) for x in split):
            return
        if is_quoted or not self._has_row_names(rows):
            self._delimiter = ";" if is_quoted else "\t"
            self._head = list(map(self._cells, rows))
            if not is_quoted:
                self.doubts[0] = f"{split[0][:40]!r} is read as one number with a decimal comma"

    def _commented_names(self, start: list[Line], row: Line) -> list[Line]:
        """`numpy.savetxt` makes a comment of its header, which has as many cells as a row."""
        self._delimiter = text.find_delimiter(row[1])
        comments = [(at, line.lstrip("# ")) for at, line in start[: row[0]] if "#" in line[:2]]
        width = len(text.split_cells(row[1], self._delimiter, self.file))
        fitting = [each for each in comments if len(self._cells(each)) == width]
        if not fitting:
            raise InvalidInputError(
                f"{self.file}, line {row[0]}: these are numbers. Put a line of column names first."
            )
        if fitting[1:]:
            _warn(f"{self.file}: several comments could be names. Line {fitting[-1][0]} is taken.")
        return fitting[-1:]

    def _cells(self, line: Line) -> list[str]:
        return text.filled_cells(line[1], self._delimiter, self.place(line[0]))

    def _likeness(self, line: Line, width: int) -> tuple[object, ...]:
        """The names fill their line better than a title does, and come before a row of units."""
        cells = [cell for cell in self._cells(line) if cell]
        gaps = bisect(self._gaps, line[0])
        is_text = not any(map(text.is_number, cells))
        place = line[0] if len(cells) == 1 else -line[0]
        return is_text, -abs(width - len(cells)), len(cells) <= width, gaps, place

    def _has_row_names(self, rows: list[Line]) -> bool:
        """R's `write.table` gives them no name. A decimal comma also makes a row one longer."""
        if max(map(len, self._head), default=0) != len(self.names) + 1:
            return False
        widths = [len(text.split_cells(row, self._delimiter, "")) for _, row in rows]
        if min(widths) <= len(self.names):
            return False
        firsts = self.head(0)
        is_count = len(firsts) > 2 and firsts == [str(1 + at) for at in range(len(firsts))]
        is_apart = self._delimiter != "," or rows[0][1].startswith('"')
        return is_count or (is_apart and len(set(firsts)) == len(firsts))

    def head(self, position: int) -> list[str]:
        return [row[position] if position < len(row) else "" for row in self._head]

    def batches(self, converters: text.Converters) -> Iterator[Batch]:
        parser = text.Rows(self.names, self.file, self._delimiter, converters)
        for rows in self._rows():
            if rows:
                self._watch_dots(rows)
                yield parser.parse(rows), np.fromiter(rows, float)

    def _rows(self) -> Iterator[Lines]:
        """In a single column, R leaves an empty cell as an empty line, and pandas quotes it."""
        is_single, blanks, filled_in = len(self.names) == 1, 0, 0
        for lines in self.file.batches(self._memory // 2):
            rows: Lines = {}
            for number, line in lines.items():
                if number <= self._names_line:
                    continue
                if text.is_filled(line) or (line == '""' and is_single):
                    if blanks and is_single and not self._is_double_spaced:
                        rows |= dict.fromkeys(range(number - blanks, number), "nan")
                        filled_in += blanks
                    rows[number], blanks = line, 0
                else:
                    blanks = 0 if text.is_comment(line) else blanks + 1
            yield rows
        if filled_in:
            self.notes.append(f"{counted(filled_in, 'blank row')} of {self.file.name}: NaN")

    def _watch_dots(self, rows: Lines) -> None:
        """Where semicolons divide cells, a dot marks thousands unless some number shows not."""
        for line in rows.items() if self._may_mark_thousands else ():
            for at, cell in enumerate(self._cells(line) if "." in line[1] else ()):
                if re.fullmatch(r"[-+]?[1-9]\d?\d?\.\d{3}", cell):
                    doubt = f"{cell!r} is read with a decimal point, not as thousands"
                    self.doubts.setdefault(at, doubt)
                elif "." in cell and text.is_number(cell):
                    self._may_mark_thousands, self.doubts = False, {}
                    return


class ArrowSheet(Sheet):
    unit = "row"

    def __init__(self, schema: pa.Schema, batches: Batches, file: TextFile) -> None:
        super().__init__(file)
        self.names = [name.strip() for name in schema.names]
        self.metadata = schema.metadata or {}
        self.dtypes = [
            np.dtype(kind.to_pandas_dtype() if _is_numeric(kind) else float)
            for kind in schema.types
        ]
        batches = (batch for batch in batches if len(batch))
        self._first: list[pa.RecordBatch] = []
        while sum(map(len, self._first)) < HEAD_ROWS and (batch := next(batches, None)):
            self._first.append(batch)
        self._batches = itertools.chain(self._first, batches)

    def head(self, position: int) -> list[str]:
        return [cell for batch in self._first for cell in _texts(batch[position][:HEAD_ROWS])]

    def batches(self, converters: text.Converters) -> Iterator[Batch]:
        done = 0
        for batch in self._batches:
            table = np.empty((len(self.names), len(batch)))
            for position, column in enumerate(batch.columns):
                if position in converters:
                    table[position] = list(map(converters[position], _texts(column)))
                elif not _is_numeric(column.type):
                    table[position] = self._parsed(position, _texts(column), done)
                else:
                    table[position] = self._floats(position, column)
            yield np.ascontiguousarray(table.T), np.arange(done, done + len(batch)) + 1.0
            done += len(batch)

    def _floats(self, position: int, column: pa.Array) -> np.ndarray:
        if position in self.exact:
            return column.to_numpy().view(float)
        if self.dtypes[position].kind == "f" and not pa.types.is_boolean(column.type):
            return column.to_numpy(zero_copy_only=False)
        if column.null_count:
            self.dtypes[position] = np.dtype(float)
        return column.cast(pa.float64()).to_numpy(zero_copy_only=False)  # refuses to round

    def _parsed(self, position: int, cells: list[str], done: int) -> list[float | None]:
        numbers = [None if "," in cell else text.number_in(cell) for cell in cells]
        if None in numbers:
            row = numbers.index(None)
            raise text.not_a_number(self.place(done + row + 1), self.names[position], cells[row])
        return numbers


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _texts(column: pa.Array) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in column.to_pylist()]
