"""CmdStan's CSV output, read once from start to end, so that a pipe serves as well as a file."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np

from tracestore._utils.aliases import Json, Named, Shape
from tracestore._utils.scheduling import cores
from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers.importing import Import
from tracestore.formats.importers.limits import MAX_HEADER_CHARACTERS, check_limit
from tracestore.formats.importers.parsing import text
from tracestore.formats.importers.parsing.columns import Block, Columns, is_stat, stan_columns
from tracestore.formats.importers.parsing.roles import misread
from tracestore.formats.importers.parsing.text_files import Lines, TextFile, read_lines
from tracestore.formats.importers.stan.stan_groups import StanGroups

_SETTING = re.compile(r"(\s*)(\w+)\s*(?:=(.*))?")
_TITLE_LINES = 5  # that someone may have put above the column names
_MOST_THREADS = 4
_STANS_COMMENT = re.compile(
    r"stan_version|by Stan|method = (sample|optimize|variational|pathfinder|laplace|generate_q)"
)


def is_stan(file: TextFile, by_names: bool) -> bool:
    """By Stan's own comments, or failing those by names that are all as Stan writes them."""
    titles, lines = 0, (line for _, line in file.head())
    for line in lines:
        if text.is_comment(line) and _STANS_COMMENT.search(line):
            return True
        if text.is_filled(line) and "lp__" in line.lower():
            return by_names and _has_stans_names(line, next(filter(text.is_filled, lines), ""))
        titles += text.is_filled(line)
        if titles > _TITLE_LINES:
            break
    return False


def _has_stans_names(header: str, row: str) -> bool:
    delimiter = text.find_delimiter(header)
    try:
        names = text.filled_cells(header, delimiter, "")
        stan_columns(names, "")
        has_row_names = len(text.filled_cells(row, delimiter, "")) > len(names)
        # Without its indices, no name of Stan's would be taken for anything else in a table.
        variables = [*dict.fromkeys(name.partition(".")[0] for name in names)]
        return "lp__" in map(str.lower, names) and not has_row_names and not misread(variables)
    except InvalidInputError:
        return False


def read_stan(files: Sequence[TextFile], memory: int, groups: StanGroups) -> Import:
    threads = min(len(files), cores(), _MOST_THREADS)  # parsing releases the GIL
    memory //= threads
    with files[0].stream() as stream:
        first = StanCsv(stream, files[0], memory, encoding=files[0].encoding)
    groups.check(first.shapes, {})

    def blocks(chain: int) -> Iterator[Block]:
        file, rows = files[chain], Counter[bool]()  # by whether they are warm-up
        with file.stream() as stream:
            csv = StanCsv(stream, file, memory, like=first, encoding=file.encoding)
            if csv.method == "optimize":
                _warn(
                    f"{file} holds a mode, not draws from a posterior. It is stored as if it did."
                )
            if csv.method in ("diagnose", "log_prob"):
                raise InvalidInputError(f"{csv.here}: Stan's {csv.method} method gives no draws.")
            if csv.names != first.names:
                raise InvalidInputError(
                    f"{csv.here}: the columns differ from those of {files[0]}. Import the chains "
                    "of one fit at a time."
                )
            for block in csv.blocks():
                rows[block.warmup] += len(next(iter(block.values.values())))
                yield block
        if not rows.total():
            raise InvalidInputError(f"{csv.here}: the file ends with no draws.")
        if csv.n_draws not in (None, rows[False]):
            _warn(f"{file} has {rows[False]} draws, where its header announces {csv.n_draws}.")

    return Import(
        chains=len(files),
        blocks=blocks,
        draws=first.n_draws,
        threads=threads,
        coords=dict(groups.coords),
        dims=groups.posterior_dims,
        attrs=first.attrs,
        groups=groups.data(),
    )


class StanCsv:
    """Making one reads up to the column names. `blocks` reads the rest.

    Args:
        stream: Binary. Open a pipe with `buffering=0`, and rows are handed on as they arrive.
        name: What messages call the stream.
        memory: The budget for a block on its way through.
        like: Another chain's file, whose column names need not be parsed again.

    Attributes:
        settings: The header's values by dotted path, as in `"sample.adapt.delta"`.
        names: The column names.
        n_warmup: Warm-up rows that the header announces.
        n_draws: Kept rows that the header announces, or None.
        inverse_metric: The rows of the adapted one, once `blocks` has passed them.
    """

    def __init__(
        self,
        stream: IO[bytes],
        name: object,
        memory: int = 2**26,
        like: "StanCsv | None" = None,
        encoding: str = "utf-8",
    ) -> None:
        self.name = name
        self._batches = read_lines(stream, name, memory, encoding)
        self._line = 0
        self.inverse_metric: list[np.ndarray] = []
        self._is_in_metric = False
        comments, header = self._read_header()
        self.settings = _parse_settings(comments)
        delimiter = text.find_delimiter(header)
        self.names = text.filled_cells(header, delimiter, self.here)
        self._parser = text.Rows(self.names, name, delimiter)
        if like and like.names == self.names:
            self._columns: Columns = replace(like._columns, where=self.here)
        else:
            self._columns = stan_columns(self.names, self.here)
        self.method = self._setting("method") or ("sample" if self._setting("warmup") else "")
        self.n_warmup, self.n_draws = self._announced()
        self._max_depth = self._count("max_depth", "max_treedepth")

    @property
    def attrs(self) -> Json:
        """Provenance, as attributes of a run."""
        parts = [self._setting(f"stan_version_{part}") for part in ("major", "minor", "patch")]
        attrs = {
            "inference_library": "stan",
            "inference_library_version": ".".join(filter(None, parts)),
            "model": self._setting("model"),
            "method": self.method,
            "seed": self._setting("seed"),
            "sampled_at": self._setting("start_datetime"),
            "stan_settings": self.settings,
        }
        return {key: value for key, value in attrs.items() if value}

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of one draw of each variable, without the sampler's statistics."""
        positions = self._columns.positions
        return {name: each.shape[:-1] for name, each in positions.items() if not is_stat(name)}

    def blocks(self) -> Iterator[Block]:
        """Draws in order, as `writer.extend(*block)` takes them."""
        done, warmup = 0, self.n_warmup
        marks = mean_marks(self.names)
        # Before those columns were added, only its place told a variational fit's mean.
        skipped = int(self.method == "variational" and not marks)
        for rows, adaptation_ended in self._rows():
            rows, skipped = rows[skipped:], max(0, skipped - len(rows))
            rows = rows[rows[:, marks].any(axis=1)] if marks else rows
            cut = max(0, warmup - done)
            for part, is_warmup in ((rows[:cut], True), (rows[cut:], False)):
                if len(part):
                    yield self._block(part, is_warmup)
            done += len(rows)
            if adaptation_ended:
                if done > warmup:
                    raise InvalidInputError(
                        f"{self.here}: adaptation ends after {done} rows, but the "
                        f"header announces {warmup} of warm-up. Restore the file's own header, "
                        "and keep each chain in a file of its own."
                    )
                warmup = done

    def _block(self, rows: np.ndarray, warmup: bool) -> Block:
        block = self._columns.split(rows, warmup)
        if self._max_depth and "tree_depth" in block.stats:
            block.stats["reached_max_treedepth"] = block.stats["tree_depth"] >= self._max_depth
        return block

    def _rows(self) -> Iterator[tuple[np.ndarray, bool]]:
        """Parsed rows, and whether the end of adaptation follows them."""
        for batch in self._batches:
            rows: Lines = {}
            for self._line, line in batch.items():
                if text.is_comment(line):
                    if "Adaptation terminated" in line[:40]:
                        yield self._parser.parse(rows), True
                        rows = {}
                    self._read_metric(line)
                elif not text.is_blank(line):
                    rows[self._line] = line
            yield self._parser.parse(rows), False

    def _read_metric(self, comment: str) -> None:
        if self._is_in_metric:
            try:
                self.inverse_metric.append(np.array(comment.partition("#")[2].split(","), float))
            except ValueError:
                self._is_in_metric = False
        self._is_in_metric |= "lements of inverse mass matrix" in comment[:60]

    def row_of(self, values: Named) -> np.ndarray:
        """One draw in the order of `names`, with NaN for what is not given."""
        row = np.full(len(self.names), np.nan)
        for name, value in values.items():
            positions = self._columns.positions[name]
            row[positions[..., 0]] = np.real(value)
            if positions.shape[-1] == 2:
                row[positions[..., 1]] = np.imag(value)
        return row

    def _read_header(self) -> tuple[list[str], str]:
        comments: list[str] = []
        size = 0
        for batch in self._batches:
            for self._line, line in list(batch.items()):
                del batch[self._line]
                if text.is_filled(line):
                    below = itertools.islice(batch.values(), _TITLE_LINES)
                    is_title = "__" not in line and any("lp__" in each for each in below)
                    if not is_title:
                        self._batches = itertools.chain([batch], self._batches)
                        return comments, line
                size += len(line) + 1
                check_limit(self.here, "the header's size", size, MAX_HEADER_CHARACTERS)
                comments.append(line)
        raise InvalidInputError(
            f"{self.here}: the file ends with no column names and no draws. "
            "Stan may have failed before it began; see its output."
        )

    def _announced(self) -> tuple[int, int | None]:
        if self.method != "sample":
            return 0, None
        thin = self._count("thin") or 1
        warmup = self._count("num_warmup", "warmup") or 0
        draws = self._count("num_samples")
        # The fixed-parameter sampler has no warm-up and no step size, whatever the header says.
        is_saved = (self._setting("save_warmup") or "").lower() in ("1", "true")
        saved = -(-warmup // thin) if is_saved and "stepsize__" in self.names else 0
        return saved, None if draws is None else -(-draws // thin)

    def _setting(self, *names: str) -> str | None:
        found = (value for key, value in self.settings.items() if key.rpartition(".")[2] in names)
        return next(found, None)

    def _count(self, *names: str) -> int | None:
        value = self._setting(*names)
        if value is not None and not re.fullmatch(r"[0-9]{1,12}", value):
            raise InvalidInputError(
                f"{self.name}: the header has {names[0]} = {value[:40]!r}, which is not a count. "
                "Restore the file's own header."
            )
        return None if value is None else int(value)

    @property
    def here(self) -> str:
        return f"{self.name}, line {max(self._line, 1)}"


def mean_marks(names: list[str]) -> list[int]:
    """The columns that are all zero in the row of a variational fit's mean, which is no draw."""
    marks = [at for at, name in enumerate(names) if name.lower() in ("log_p__", "log_g__")]
    return marks if len(marks) == 2 else []


def _parse_settings(comments: list[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    sections: list[tuple[int, str]] = []
    for comment in comments:
        # A spreadsheet quotes a comment, and pads it to the width of the table.
        match = _SETTING.fullmatch(comment.partition("#")[2].rstrip('\t ,;"'))
        if match is None:
            continue
        indent, key, value = len(match[1]), match[2], match[3]
        sections = [section for section in sections[:8] if section[0] < indent]
        if value is None:
            sections.append((indent, key[:40]))
        else:
            path = ".".join([*(name for _, name in sections), key])
            settings.setdefault(path, value.removesuffix("(Default)").strip())
    return settings
