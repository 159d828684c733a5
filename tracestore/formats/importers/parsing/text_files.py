"""A text file's lines, by their number. All importers decode their text here."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, Self

from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers.limits import (
    MAX_HEADER_CHARACTERS,
    MAX_LINE_CHARACTERS,
    check_limit,
)
from tracestore.formats.importers.parsing.text import is_filled, is_numbers

HEAD_ROWS = 20
# How decoders say that bytes are lacking. Read as UTF-8, a code page's last letter does so too.
_CUT = "truncated data", "unexpected end of data"
_MOST_TITLE_LINES = 200
# Lines, their cells and their numbers are held at once, beside the writer's share of the budget.
_MEMORY_PER_CHARACTER = 64

type Line = tuple[int, str]
type Lines = dict[int, str]


class TextFile(Path):
    """A path with an encoding, which the files that are found beside it share."""

    def __init__(self, *segments: Any, encoding: str = "utf-8") -> None:
        super().__init__(*segments)
        self.encoding = encoding

    def with_segments(self, *segments: Any) -> Self:
        return type(self)(*segments, encoding=self.encoding)

    def stream(self) -> IO[bytes]:
        opener: Any = gzip.open if self.suffix.lower() == ".gz" else open
        return opener(self, "rb")

    def batches(self, memory: int, *, has_draws: bool = True) -> Iterator[Lines]:
        with self.stream() as stream:
            yield from read_lines(stream, self, memory, self.encoding, has_draws=has_draws)

    def lines(self) -> Iterator[Line]:
        """Every line, for names and settings. Draws are read by `batches`."""
        for batch in self.batches(2**22, has_draws=False):
            yield from batch.items()

    def head(self) -> Iterator[Line]:
        """The lines down to the first few rows, which tell the format."""
        comments = size = filled = rows = 0
        for number, line in self.lines():
            yield number, line
            if is_filled(line):
                size, filled, rows = size + len(line), filled + 1, rows + is_numbers(line)
            elif not filled:
                comments += len(line) + 1
                where = f"{self}, line {number}"
                check_limit(where, "the header's size", comments, MAX_HEADER_CHARACTERS)
            is_large = size > 2**16 and (rows > 2 or filled > HEAD_ROWS)
            is_long = filled == _MOST_TITLE_LINES or number > MAX_HEADER_CHARACTERS
            if is_large or is_long or rows == HEAD_ROWS:
                return


def read_lines(
    stream: IO[bytes], name: object, memory: int, encoding: str = "utf-8", *, has_draws: bool = True
) -> Iterator[Lines]:
    """The lines that each read completes, without their endings."""
    size = min(2**22, max(2**12, memory // _MEMORY_PER_CHARACTER))
    pending: list[str] = []
    ends = deque[str](maxlen=HEAD_ROWS)
    held, number, above = 0, 1, ""
    try:
        for text in _decoded(stream, size, encoding):
            *lines, rest = text.split("\n")
            longest = held + len(lines[0] if lines else rest)
            check_limit(f"{name}, line {number}", "the line's length", longest, MAX_LINE_CHARACTERS)
            if lines:
                lines[0] = "".join([*pending, lines[0]])
                for above in filter(is_filled, lines[-2 * HEAD_ROWS :]):
                    ends.append(above[-200:])
                yield dict(enumerate(lines, number))
                pending, held, number = [], 0, number + len(lines)
            pending.append(rest)
            held += len(rest)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InvalidInputError(
            f"{name}, line {number}: this is not a whole gzip file ({error}). Copy it again."
        ) from error
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        if error.reason in _CUT and error.encoding != "utf-8":
            raise InvalidInputError(
                f"{name}, line {number}: the file ends in the middle of a character, so it is cut "
                "short. Copy it again, or remove its last line."
            ) from error
        raise InvalidInputError(
            f"{name}, line {number}: this is not {error.encoding.upper()} text. Name its encoding, "
            'as in encoding="cp1252" (--encoding cp1252) for Western Windows, or save it as UTF-8.'
        ) from error
    last = "".join(pending)
    if has_draws and is_filled(last):
        is_kept = _is_written_alike(last, above, ends)
        fate = "kept, as it is written like those above" if is_kept else "left out"
        _warn(
            f"{name}, line {number}: the last row has no line ending, so it may be cut short, as "
            f"when a job is running or was killed. It is {fate}. If it is whole, end the line."
        )
        last = last if is_kept else ""
    if last:
        yield {number: last}


def _is_written_alike(row: str, above: str, ends: Iterable[str]) -> bool:
    """Where a last column has the same digits in every row, a cut would leave it fewer."""

    def forms(line: str) -> list[str]:
        return re.findall(r'[^\s,;|"]+', re.sub(r"\d", "0", re.sub("[-+]", "", line)))

    usual = {form for end in ends if is_numbers(end) for form in forms(end)[-1:]}
    return len(forms(row)) == len(forms(above)) and usual == {*forms(row)[-1:]}


def _decoded(stream: IO[bytes], size: int, encoding: str) -> Iterator[str]:
    """UTF-16 and a byte-order mark speak for themselves. `encoding` is for any other file."""
    start = stream.read(size)
    marked = json.detect_encoding(start)
    chunks = chain([start], iter(partial(stream.read, size), b""))
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for text in codecs.iterdecode(chunks, encoding if marked == "utf-8" else marked):
        yield newlines.decode(text)
    yield newlines.decode("", final=True)
