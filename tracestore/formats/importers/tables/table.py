"""Tables of draws, as text, Parquet or Feather, with an account of what each column became."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tracestore._utils.text import counted, listed, printable, spanned
from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers.importing import Import
from tracestore.formats.importers.limits import MAX_COLUMNS, check_chains, check_limit
from tracestore.formats.importers.parsing import spelling
from tracestore.formats.importers.parsing.chain_columns import sides_of
from tracestore.formats.importers.parsing.columns import Block, Columns, labelled_columns, target_of
from tracestore.formats.importers.parsing.roles import Roles, find_roles
from tracestore.formats.importers.parsing.text import NotANumberError, option
from tracestore.formats.importers.parsing.text_files import TextFile
from tracestore.formats.importers.tables.description import Description
from tracestore.formats.importers.tables.long_tables import LongTable, text_columns
from tracestore.formats.importers.tables.sheets import Sheet, open_sheet
from tracestore.formats.importers.tables.table_rows import LINE, TableRows, starts_of

_TAKEN_FOR = {
    "chain": "the chain",
    "draw": "the draw",
    "warmup": "the mark of warm-up",
    "weight": "weights, stored as the stat 'log_weight'",
    "log_weight": "log weights, stored as the stat 'log_weight'",
    "skip": "left out",
    "labels": "labels",
    "names": "the names of variables",
}


def read_tables(
    files: Sequence[TextFile], memory: int, scratch: Path, given: Mapping[str, str]
) -> Import:
    tables: list[_Table] = []
    chains: list[tuple[TableRows, Columns, float]] = []
    for file in files:
        tables.append(table := _read_table(file, memory, scratch, given, next(iter(tables), None)))
        labels = table.rows.chain_labels()
        chains += [(table.rows, columns, label) for columns in table.sides for label in labels]
        check_chains(file, len(chains))
    doubts = {doubt: table.sheet.file for table in reversed(tables) for doubt in table.doubts()}
    for doubt, where in doubts.items():
        _warn(f"{where}: {doubt}")

    def blocks(chain: int) -> Iterator[Block]:
        rows, columns, label = chains[chain]
        for is_warmup in (True, False):
            for batch in rows.raw.batches(rows.phases.get((label, is_warmup), range(0)), memory):
                yield columns.split(batch, is_warmup)

    first = tables[0]
    draws = max(len(rows.phases.get((label, False), ())) for rows, _, label in chains) or None
    if first.description:
        attrs = first.description.attrs
        return Import(len(chains), blocks, draws, columns=first.sides[0], attrs=attrs)
    if all(table.sheet.dtypes for table in tables):
        _keep_types(tables)
    notes = [*first.notes(), *(note for table in tables for note in table.sheet.notes)]
    for note in notes:
        logging.getLogger("tracestore").info("%s: %s", printable(files[0]), printable(note))
    return Import(len(chains), blocks, draws, columns=first.sides[0], notes=notes)


def _read_table(
    file: TextFile, memory: int, scratch: Path, given: Mapping[str, str], first: "_Table | None"
) -> "_Table":
    """It starts again if a column that began with NA turns out to hold labels."""
    labels: set[int] = set()
    while True:
        with open_sheet(file, memory, scratch) as sheet:
            _refuse_other_columns(sheet, first and first.sheet.names != sheet.names)
            table = _Table(sheet, given, by_names=bool(given or (first and not first.description)))
            try:
                table.read(scratch, labels)
            except NotANumberError as error:
                places = {at for at, name in enumerate(sheet.names) if name == error.column}
                if not (late := {at for at in places - labels if {*sheet.head(at)} == {"NA"}}):
                    remedy = f"leave the column out with {option(error.column, 'skip')}"
                    raise InvalidInputError(f"{error} Mend the cell, or {remedy}.") from None
                labels |= late
            else:
                _refuse_other_columns(sheet, first and first.stored != table.stored)
                return table


def _refuse_other_columns(sheet: Sheet, differs: object) -> None:
    if differs:
        raise InvalidInputError(f"{sheet.where}: the columns differ from the first file's.")


class _Table:
    """One file. `sides` has its columns: once, or once for each chain if those lie side by side."""

    def __init__(self, sheet: Sheet, given: Mapping[str, str], by_names: bool) -> None:
        check_limit(sheet.where, "the number of columns", len(sheet.names), MAX_COLUMNS)
        self.sheet = sheet
        self.description = None if by_names else Description.of(sheet)
        self.stored: dict[int, str] = {}
        if self.description:
            index = {0: "chain", 1: "draw"}
            self.roles = Roles(sheet.where, sheet.names, given=index, special=index)
            self.sides = [self.description.columns(sheet)]
        else:
            self.roles = find_roles(sheet.names, sheet.head, given, sheet.where)
            self.stored = stored = self.roles.stored | self.roles.weights
            sides = [{at: stored[at] for at in side if at in stored} for side in self.roles.sides]
            self.sides = [labelled_columns(side, sheet.where) for side in sides or [stored]]

    def read(self, scratch: Path, labels: set[int]) -> None:
        """`labels` has the columns that are known to hold some."""
        self.rows = rows = TableRows(self.sheet, self.roles, scratch)
        rows.read(text_columns(self.sheet, self.roles, labels))
        has_text = bool(rows.codes.keys() & self.roles.stored.keys())
        if rows.is_in_order and not has_text:
            return
        order, keys = rows.sorted_keys()
        starts = starts_of(keys[:, :LINE])
        if has_text or len(starts) < len(keys):
            self._widen(LongTable(rows, order, keys, starts), scratch)
            order, keys = np.arange(len(starts)), keys[starts]
        rows.arrange(order, keys)

    def _widen(self, long: LongTable, scratch: Path) -> None:
        self.rows.raw, names, dims = long.widened(scratch)
        self.sheet.dtypes = []
        self.roles.special |= {at: "names" if at == long.name else "labels" for at in long.labels}
        self.stored = dict(enumerate(names))
        sides = sides_of(names) if self.roles.place("chain") is None else []
        if sum(map(len, sides)) < len(names):
            sides = [self.stored]
        self.sides = [labelled_columns(side, self.sheet.where) for side in sides]
        for name, own in dims.items():
            self.sides[0].name_dims(name, own)

    def doubts(self) -> Iterator[str]:
        """The guesses that the user should hear of."""
        roles = self.roles
        yield from roles.doubts
        at = roles.place("draw")
        if self.rows.oddity and at is not None and roles.is_guess(at):  # it may be a parameter
            name = roles.names[at]
            yield (
                f"{name!r} orders the draws and is not stored, although it {self.rows.oddity}. "
                f"Confirm that with {option(name, 'draw')}, or give it the role 'variable'."
            )
        if roles.place("warmup") is None and self._adapts_at_first():
            yield (
                "'stepsize__' changes at first, so warm-up may be among the draws, or several "
                "chains. Add a column named warmup, with 1 in those rows."
            )
        at = next((at for at in self.sheet.doubts if at in roles.stored), None)
        if at is not None and at not in roles.given:
            name = roles.names[at]
            yield (
                f"in {name!r}, {self.sheet.doubts[at]}. Confirm that with "
                f"{option(name, 'variable')}, or write every number as in 1234.5, under a name of "
                "its own."
            )

    def _adapts_at_first(self) -> bool:
        """CmdStanPy and cmdstanr put warm-up rows first, and do not mark them."""
        at = next((at for at, name in self.stored.items() if name == "stepsize__"), None)
        places = next(iter(self.rows.phases.values()))
        if at is None or len(places) < 4:
            return False
        sizes = self.rows.raw.take(np.array([*places[:2], *places[-2:]]))[:, at]
        return bool(sizes[0] != sizes[1] and sizes[2] == sizes[3])

    def notes(self) -> Iterator[str]:
        roles, columns = self.roles, self.sides[0]
        by_role: dict[str, dict[str, None]] = {}
        for at, role in sorted(roles.special.items()):
            by_role.setdefault(role, {})[roles.names[at]] = None
        for role, names in by_role.items():
            yield f"{listed(names)}: {_TAKEN_FOR.get(role, f'{role}, not stored')}"
        stats: dict[str, str] = {}
        arrays: dict[str, str] = {}
        for at, name in roles.stored.items():
            variable, column = spelling.parts_of(name)[0], roles.names[at]
            if at not in roles.special and (target := target_of(variable)).is_stat:
                stats.setdefault(target.name, f"{column!r}: the stat {target.name!r}")
            elif "[" in name and "[" not in column:
                arrays.setdefault(variable, f"{column!r} and its like: the array {variable!r}")
        yield from (*stats.values(), *arrays.values())
        variables = [each.name for each in columns.targets.values() if not each.is_stat]
        yield f"{counted(len(variables), 'variable')}: {listed(variables)}"
        if columns.partial:
            yield f"{listed(sorted(columns.partial))}: NaN for elements with no column"
        if roles.place("draw") in self.rows.codes:
            yield "The draws have names, and are in the order in which those first appear"
        if len(self.sides) > 1:
            yield "The number at one end of each name: the chain"
        elif roles.place("chain") is None:
            yield "No column gives the chain, so each file is one chain"
        if self.sheet.title:
            yield f"Line {spanned(self.sheet.title)}: a title, not stored"
        if self.rows.means:
            yield f"{counted(self.rows.means, 'row')}: a variational fit's mean, not stored"


def _keep_types(tables: list[_Table]) -> None:
    """Give each variable the type that holds its columns in every file."""
    first = tables[0]
    for key, target in first.sides[0].targets.items():
        positions = np.stack([side.positions[key] for side in first.sides])
        is_whole = positions.shape[-1] == 1 and positions.min() >= 0
        if is_whole and target.dtype is None and positions.flat[0] in first.roles.stored:
            dtypes = {table.sheet.dtypes[at] for table in tables for at in positions.flat}
            for side in (side for table in tables for side in table.sides):
                side.targets[key] = target._replace(dtype=np.result_type(*dtypes))
