"""The parameter logs of MrBayes, BEAST 1 and 2, and RevBayes: a row a sampled state."""

import re
from collections import Counter
from typing import NamedTuple

from tracestore._utils.text import listed
from tracestore.errors import InvalidInputError
from tracestore.formats.importers.chain_files.logs import Log
from tracestore.formats.importers.parsing import spelling, text
from tracestore.formats.importers.parsing.text_files import TextFile


class _Program(NamedTuple):
    name: str
    densities: dict[str, str]  # the stat of each such column, by its name in lower case
    fewest: int  # densities that tell a log without its comments


_TRACERS = {"posterior": "lp", "joint": "lp", "likelihood": "likelihood", "prior": "prior"}
_MRBAYES = {"lnl": "LnL", "lnlike": "LnL", "lnpr": "LnPr", "lnprior": "LnPr"}
_PROGRAMS = {  # by the column that counts states
    "gen": _Program("MrBayes", _MRBAYES, 1),
    "state": _Program("BEAST", _TRACERS, 2),
    "sample": _Program("BEAST", _TRACERS, 2),
    "iteration": _Program("RevBayes", _TRACERS, 3),
}
_COUNTER = re.compile(rf'(?:^ *|[\t,;|])"?(?:{"|".join(_PROGRAMS)})"?(?:[\s,;|]|$)', re.IGNORECASE)
_SIGNATURE = re.compile(r'[ "]*(?:\[ID: \d+\]|#.*(?:BEAST|spec="+beast\.)|#RevBayes)')


def phylogenetic_log(file: TextFile) -> Log | None:
    """By the column that counts states, and the program's own comments or its densities."""
    lines, above, is_signed = (line for _, line in file.head()), [], False
    for header in lines:
        above.append(header)
        has_counter = _COUNTER.search(header) if is_signed else _COUNTER.match(header)
        if has_counter and not text.is_comment(header):
            rows = list(filter(text.is_filled, lines))[:3]
            return _named(Log(file, text.find_delimiter(header, *rows[:1]), above), rows, is_signed)
        if header.upper().startswith("#NEXUS"):
            raise InvalidInputError(
                f"{file} is a NEXUS file, of trees or data. Import the log of the parameters, "
                "which ends in .p for MrBayes and in .log for BEAST."
            )
        is_signed |= bool(_SIGNATURE.match(header))
    return None


def _named(log: Log, rows: list[str], is_signed: bool) -> Log | None:
    file, header = log.file, log.above[-1]
    names = log.names = log.cells(header)
    folded = [name.lower().replace(" ", "_") for name in names]
    counter = next((at for at, name in enumerate(folded) if name in _PROGRAMS), None)
    if counter is None or {"chain", ".chain"} & {*folded}:
        return None
    program = _PROGRAMS[folded[counter]]
    if program.name == "MrBayes" and "$acc" in header:
        raise InvalidInputError(f"{file} has MrBayes's diagnostics. Import its .p files instead.")
    cells = list(map(log.cells, rows))
    has_row_names = any(len(row) > len(names) for row in cells) or header.startswith(('""', ","))
    if not is_signed and (has_row_names or len(program.densities.keys() & folded) < program.fewest):
        return None
    log.program, log.stored = program.name, {counter: "iteration__"}
    log.replicate = folded.index("replicate_id") if "replicate_id" in folded else None
    words = [at for at, own in enumerate(zip(*cells, strict=False)) if all(map(_is_word, own))]
    unstored, seen = {counter, log.replicate, *words}, Counter({"draw": 1})
    numeric = [at for at in range(len(names)) if at not in unstored]
    has_variables = any(folded[at] not in program.densities for at in numeric)
    for at in numeric:
        stat = program.densities.get(folded[at]) if has_variables else None
        name = names[at] if program.name == "RevBayes" else spelling.escaped(names[at])
        if stat and f"{stat}__" not in seen:
            name = f"{stat}__"
        seen[name] += 1  # BEAST logs a column twice if it is asked to
        log.stored[at] = name if seen[name] == 1 else f"{spelling.escaped(name)} ({seen[name]})"
    if left_out := [name for at, name in enumerate(names) if at in words and at != counter]:
        log.warnings.append(f"{listed(left_out)}: text, which is left out.")
    log.warnings.append(
        f"{program.name} logs its burn-in and does not mark it, so every row is stored as a draw. "
        "Cut it before any summary, as in ts.open(path, burn=0.25)."
    )
    return log


def _is_word(cell: str) -> bool:
    """Such as a trait's state at the root, or a tree."""
    return text.number_in(cell) is None and bool(re.match(r"[^\W\d]|[{[]|\(.*:", cell))
