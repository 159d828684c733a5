"""CosmoSIS' chains. Comments hold the names first, then settings, and after the rows, results."""

import math
import re

from tracestore.formats.importers.chain_files.logs import Log
from tracestore.formats.importers.parsing import text
from tracestore.formats.importers.parsing.text_files import TextFile
from tracestore.stats.kernels.evidence import as_attrs

_SETTING = re.compile(r'"?#(\w+)=([^\s#";,]+(?:,\d+)?)')
_NAMES = re.compile(r"(?!.*=|##).*(post|like|prior|weight)\b", re.IGNORECASE)
_OUTPUTS = "weight", "log_weight", "old_weight", "old_log_weight", "old_post", "old_like"
_STATS = {"post": "lp__", "prior": "log_prior__", "like": "log_likelihood__"}
_STATS |= {name: f"{name}__" for name in _OUTPUTS}
_ENSEMBLES = "emcee", "zeus", "kombine"
_NESTED = "multinest", "polychord", "dynesty", "nautilus"
_WITHOUT_DRAWS = re.compile("apriori|fisher|grid|gridmax|list|maxlike|minuit|snake|star")


def cosmosis_log(file: TextFile) -> Log | None:
    log = Log.of(file)
    settings = {found[1]: found[2] for line in log.above if (found := _SETTING.match(line))}
    header = next(filter(_NAMES.match, log.above), None)
    if not (header and (sampler := settings.get("sampler"))):
        return None
    log.program, log.names = "CosmoSIS", log.cells(header.replace("#", ""))
    log.stored = {at: _STATS.get(name.lower(), name) for at, name in enumerate(log.names)}
    log.walkers = max(1, int(settings.get("walkers", 1))) if sampler in _ENSEMBLES else 1
    log.is_nested = sampler in _NESTED
    if _WITHOUT_DRAWS.fullmatch(sampler):
        log.warnings.append(f"the points of {sampler!r} are not draws from the posterior.")
    _read_results(log)
    return log


def _read_results(log: Log) -> None:
    """A nested sampler may write all its points several times, and the last `nsample` count."""
    results, rows = {}, 0
    for number, line in log.file.lines():
        if number > len(log.above) and text.is_filled(line):
            rows += 1
        elif rows and (found := _SETTING.match(line)):
            results[found[1]] = text.number_in(found[2])
            if found[1] == "nsample" and log.is_nested:
                log.kept = slice(max(0, rows - int(found[2])), rows)
    value, error = results.get("log_z"), results.get("log_z_error")
    if value is not None or log.is_nested:  # NaN says that it has not finished
        log.evidence = as_attrs(*(math.nan if each is None else each for each in (value, error)))
