"""The report's text and layout. All that comes from a run goes through `_text`."""

import base64
import html
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence

import matplotlib
import numpy as np
import xarray as xr
from arviz_base import rcParams
from dask.utils import format_bytes

from tracestore._utils.aliases import Json
from tracestore._utils.text import printable
from tracestore.errors import TraceWarning
from tracestore.report import figures
from tracestore.stats.diagnostics.diagnosis import Diagnosis
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.inputs.parameters import Parameters
from tracestore.stats.kernels import statistic
from tracestore.stats.kernels.evidence import ERROR, EVIDENCE
from tracestore.stats.labels import row_labels
from tracestore.store.format.schema import SAMPLE_DIMS
from tracestore.store.read.status import Status

_MOST_ROWS = 64
_MOST_OF_A_VARIABLE = 10
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2733; background: #fff;
  max-width: 940px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h3 { margin: 1rem 0 0; font-size: 1rem }
h2 { margin-top: 2rem; font-size: 1.2rem; border-bottom: 1px solid #dde2e8 }
img { width: 100% } .quiet { color: #5b6875; font-weight: normal }
#verdict { padding: .2rem 1rem; border-left: 5px solid #2e7d4f; background: #eef7f1 }
#verdict.failed { border-color: #c0392b; background: #fcf0ee }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem 1.2rem .15rem 0; text-align: left; vertical-align: top; min-width: 5em }
</style>"""


@matplotlib.rc_context(figures.STYLE)
def page(draws: DrawSet, found: Diagnosis, status: Status) -> str:
    chosen = Parameters.of(draws)
    name = _text(status.path.rpartition("/")[2])
    findings = [f"<li>{_text(problem)}" for problem in found.problems]
    findings += [f'<li class="quiet">{_text(note)}' for note in found.notes]
    parts = [
        f"{_HEAD}<title>{name}</title><h1>{name}</h1>",
        f'<p class="quiet">{_text(status.describe())}</p>',
        f'<div id="verdict" class="{"passed" if found.ok else "failed"}">',
        f"<p><b>{_text(found.verdict)}</b></p><ul>{''.join(findings)}</ul></div>",
        *_weights(chosen),
        *_estimates(draws, chosen),
        *_variables(found),
        *_worst(chosen, found),
        *_sampler(chosen, found),
        *_provenance(status),
    ]
    return "\n".join([*parts, "</html>"])


def _text(value: object) -> str:
    return html.escape(printable(value, 400))


def _image(svg: bytes, description: str) -> str:
    encoded = base64.b64encode(svg).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded}">'


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(f"<th>{header}" for header in headers)]
    lines += ["".join(f"<td>{_text(cell)}" for cell in row) for row in rows]
    return f"<table>{''.join(f'<tr>{line}' for line in lines)}</table>"


def _number(value: float | None, digits: int = 0) -> str:
    return "–" if value is None or math.isnan(value) else f"{value:,.{digits}f}"


def _estimates(draws: DrawSet, chosen: Parameters) -> Iterator[str]:
    mass = rcParams["stats.ci_prob"]
    requests = statistic.summary_columns("stats", "eti", mass, False)
    names = [*dict.fromkeys([*draws.dataset.data_vars, *draws.moments.data_vars])]
    rows = []
    for name in names[: figures.MOST_VARIABLES]:
        labels = chosen.dataset.get(name, chosen.dataset.get(f"{name}.real"))
        if labels is None:  # it was left out, with a warning
            continue
        some = Parameters.of(draws, var_names=[name], coords=_first_labels(labels))
        with warnings.catch_warnings(action="ignore", category=TraceWarning):  # as in the verdict
            _, results = some.summary(requests)
        for part, result in results.items():
            figures_by_row = result.reshape(len(result), -1).T
            labelled = zip(row_labels(some.dataset, part, SAMPLE_DIMS), figures_by_row, strict=True)
            rows += [[label, *_to_the_spread(*row)] for label, row in labelled]
    total = sum(math.prod(x.shape[2:]) for x in chosen.dataset.data_vars.variables.values())
    yield "<h2>Estimates</h2>"
    if len(rows) < total:
        shown = f"{len(rows):,} of {total:,} parameters"
        yield f'<p class="quiet">{shown}. <code>tracestore summary</code> has them all.</p>'
    yield _table(["parameter", "mean", "sd", f"{mass:.0%} from", "to"], rows)


def _first_labels(variable: xr.DataArray) -> Json:
    """Those of a corner of the variable that has a few parameters."""
    labels, room = {}, _MOST_OF_A_VARIABLE
    for dim in reversed([dim for dim in variable.dims if dim not in SAMPLE_DIMS]):
        if variable.sizes[dim] > room:
            labels[str(dim)] = variable.get_index(dim)[:room].unique()
        room = max(1, room // max(1, variable.sizes[dim]))
    return labels


def _to_the_spread(mean: float, sd: float, *interval: float) -> list[str]:
    """With the digits that show two of the standard deviation's."""
    digits = 1 - math.floor(math.log10(sd)) if 0 < sd < math.inf else 3
    values = mean, sd, *interval
    if not -6 <= digits <= 8:
        return ["–" if math.isnan(value) else f"{value:.4g}" for value in values]
    return [_number(value, max(0, digits)) for value in values]


def _variables(found: Diagnosis) -> Iterator[str]:
    ranked = found.variables.sort_values(["non_finite", "max_rhat", "low_ess"], ascending=False)
    shown = ranked.head(figures.MOST_VARIABLES)
    yield "<h2>R-hat and ESS by variable</h2>"
    total = len(found.variables)
    some = f"The worst {len(shown)} of {total:,} variables. " if len(shown) < total else ""
    yield f'<p class="quiet">{some}Range, middle half and median, with the threshold dashed.</p>'
    yield _image(figures.spread(found, list(shown.index)), "The spread of R-hat and ESS")
    columns = {"parameters": 0, "high_rhat": 0, "low_ess": 0, "max_rhat": 3, "min_ess_bulk": 0}
    headers = "variable", "parameters", "high R-hat", "low ESS", "highest R-hat", "lowest bulk ESS"
    rows = (
        [name, *(_number(row[column], digits) for column, digits in columns.items())]
        for name, row in shown.iterrows()
    )
    yield _table(headers, rows)


def _worst(chosen: Parameters, found: Diagnosis) -> Iterator[str]:
    chains, most = chosen.dataset["chain"].values.tolist(), figures.MOST_CHAINS
    yield "<h2>The worst parameters</h2>"
    if chosen.weights is None:
        some = f" The first {most} chains are drawn." if len(chains) > most else ""
        yield f'<p class="quiet">Chains that agree have flat ranks.{some}</p>'
    worst = zip(found.worst.iterrows(), found._worst_places, strict=True)
    for (label, row), (name, index) in worst:
        figures_text = f"R-hat {_number(row['rhat'], 3)}, bulk ESS {_number(row['ess_bulk'])}"
        yield f'<h3>{_text(label)} <span class="quiet">{figures_text}</span></h3>'
        if (part := chosen.part_of(name)) is None:
            yield '<p class="quiet">Only its moments were kept, so it has no plot.</p>'
            continue
        draws = part.variables[name][:, :, *index].values.astype(float)
        if part.weights is None:
            yield _image(figures.trace_and_ranks(draws, chains), "Trace and rank plots")
            continue
        weights = part.weights.values
        yield f'<p class="quiet">mean {draws.ravel()[weights > 0] @ weights[weights > 0]:.4g}</p>'
        yield _image(figures.weighted_histogram(draws.ravel(), weights), "A histogram")


def _weights(chosen: Parameters) -> Iterator[str]:
    if chosen.weights is None:
        return
    attrs = chosen.source.attrs
    yield "<h2>The weights</h2>"
    if math.isfinite(evidence := attrs.get(EVIDENCE, math.nan)):
        yield f"<p>Log evidence: {evidence:.3f} ± {_number(attrs.get(ERROR), 3)}</p>"
    yield _image(figures.weights_by_draw(chosen.weights.values), "Where the weight lies")


def _sampler(chosen: Parameters, found: Diagnosis) -> Iterator[str]:
    if found.divergences is None and found.bfmi is None:
        return
    stats = chosen.source.group("sample_stats").dataset
    diverging, energy = (
        np.atleast_3d(stats[name].values) if name in stats else None
        for name in ("diverging", "energy")
    )
    yield "<h2>Divergences and energy</h2>"
    first_energy = None if energy is None else energy[:, :, 0].astype(float)
    yield _image(figures.sampler(diverging, first_energy), "Divergences by draw, and energy")
    checks = [(found.divergences, 0), (found.max_treedepth, 0), (found.bfmi, 2)]
    rows = (
        [chain, *(_number((check or {}).get(chain), digits) for check, digits in checks)]
        for chain in chosen.dataset["chain"].values[:_MOST_ROWS].tolist()
    )
    yield _table(["chain", "divergences", "at the depth limit", "E-BFMI"], rows)


def _provenance(status: Status) -> Iterator[str]:
    facts = {"path": status.path, "size": format_bytes(status.stored_bytes), **status.attrs}
    if status.kept:
        facts = {"keeps": status.kept, **facts}
    if status.manifest:
        facts |= {"created_at": status.manifest.created_at, **status.manifest.identity}
    rows = [
        (key, value if isinstance(value, str) else json.dumps(value))
        for key, value in facts.items()
    ]
    yield "<h2>Provenance</h2>"
    yield _table([], rows[:_MOST_ROWS])
