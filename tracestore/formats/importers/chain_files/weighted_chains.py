"""The chains of GetDist, Cobaya, PolyChord, MultiNest and UltraNest.

A row has a weight, a log density and the parameters. A header or a file beside it names them.
"""

import re

from tracestore.errors import InvalidInputError
from tracestore.formats.importers.chain_files.logs import Log
from tracestore.formats.importers.chain_files.roots import DEAD, Root
from tracestore.formats.importers.parsing.text_files import TextFile

_NAME = re.compile(r"(.*?)(([_.]\d+|_equal_weights|)\.txt|post_equal_weights\.dat)(?:\.gz)?")
_HEADER = re.compile(r'(?:"?#"?|[\s,;])*("?weight\W+(minuslogpost|logl)\b.*)', re.IGNORECASE)
_PLUS_OR_MINUS = r"[:=](?=[^\n]*\d\s*\+/-)", r"\d\s*\+/-"  # what is before each number


def weighted_log(file: TextFile) -> Log | None:
    log, name = Log.of(file), _NAME.fullmatch(file.name)
    root = Root(file.parent, name[1] if name else file.stem)
    for line in log.above:
        if header := _HEADER.match(line):
            log.names = log.cells(header[1])
            log.stored = dict(enumerate(log.names))
            if log.first_row and len(log.names) != log.width:
                return None
            return _ultranest(log) if header[2].lower() == "logl" else _cobaya(log, root)
    if not name:
        return None
    whole = Root(file.parent, name[1] + (name[3] or ""))
    return _unnamed(log, whole if whole.file(".paramnames") or whole.file("stats.dat") else root)


def _unnamed(log: Log, root: Root) -> Log | None:
    """The files beside it tell the program, and so what the second column is."""
    first, last = ["weight__", "minus2loglike__"], []
    ending = log.file.name.removeprefix(root.name)
    is_equal, polychords = ending.startswith("post_"), root.evidence(".stats", *_PLUS_OR_MINUS)
    if is_equal or root.file("stats.dat"):
        log.program, log.evidence = "MultiNest", root.evidence("stats.dat", *_PLUS_OR_MINUS)
        log.is_nested = not is_equal
        if is_equal:
            first, last = [], ["log_likelihood__"]
    elif (polychords or root.file(DEAD)) and not ending[1].isdigit():
        log.program, log.evidence, log.is_nested = "PolyChord", polychords, True
    elif root.file(".paramnames"):
        log.program, first = "GetDist", ["weight__", "minuslogpost__"]
    else:
        return None
    names = root.names() or [f"x[{at}]" for at in range(log.width - len(first + last))]
    log.stored = dict(enumerate(first + names + last))
    log.names = [name.removesuffix("__") for name in log.stored.values()]
    if log.width not in (0, len(log.names)):
        raise InvalidInputError(
            f"{log.file}, line {len(log.above) + 1}: there are {log.width} numbers, and its "
            f"parameters' names call for {len(log.names)}."
        )
    return log


def _cobaya(log: Log, root: Root) -> Log:
    for at, name in enumerate(log.names):
        if at < 2 or name.lower().partition("__")[0] in ("minuslogprior", "chi2"):
            log.stored[at] = f"{name.lower() if at < 2 else name}__"
        elif quoted := re.fullmatch(r"_\['(.*)'\]", name):  # by our export
            log.stored[at] = quoted[1]
    log.program, log.evidence = "Cobaya", root.evidence(".logZ", "logZ:", "logZstd:")
    log.is_nested = bool(log.evidence)
    found = re.search(r"(?m)^ {4}temperature: *(\d+\.?\d*)", root.text(".updated.yaml"))
    if found and float(found[1]) != 1:
        log.warnings.append(
            f"it was sampled at a temperature of {found[1]}, so these draws are wider than the "
            "posterior. Cool them with Cobaya first."
        )
    return log


def _ultranest(log: Log) -> Log:
    if log.file.name.startswith("weighted_post_untransformed"):
        raise InvalidInputError(
            f"{log.file} has points of the unit cube. Import weighted_post.txt."
        )
    log.stored |= {0: "weight__", 1: "log_likelihood__"}
    log.program, log.is_nested = "UltraNest", True
    if (folder := log.file.absolute().parent).name == "chains":
        info = Root(folder.parent, "info/")
        log.evidence = info.evidence("results.json", '"logz":', '"logzerr":')
    return log
