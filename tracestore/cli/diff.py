"""`diff`: how two runs were set up differently, and which parameters came out differently."""

import heapq
import math
from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import xarray as xr

from tracestore._utils.aliases import Json
from tracestore._utils.text import shape_text
from tracestore.cli.display import console, print_json, table
from tracestore.errors import InvalidInputError
from tracestore.stats import labels
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.inputs.parameters import Parameters
from tracestore.stats.kernels import statistic
from tracestore.store.format.catalog import holder_of
from tracestore.store.format.schema import SAMPLE_DIMS
from tracestore.store.read.status import Status, read_status

_CLOCKS = ("created_at", "sampling_time", "sampled_at")


def diff(arguments: Namespace) -> None:
    paths = arguments.first, arguments.second
    ours, theirs = (dict(_settings(read_status(path))) for path in paths)
    settings = [
        {"name": name, "first": ours.get(name), "second": theirs.get(name)}
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    compared, moved = _moved(paths, arguments.var, arguments.worst, arguments.memory)
    if arguments.json:
        for row in moved:
            row["moved"] = row["moved"] if math.isfinite(row["moved"]) else None
        print_json({"settings": settings, "parameters_compared": compared, "parameters": moved})
        return
    shown, digits = console(), ("", ".4g", ".4g", ".2g", "+.1f")
    rows = [["-" if cell is None else cell for cell in row.values()] for row in settings]
    shown.print(table(["setting", *paths], rows) if rows else "No setting differs.")
    shown.print(
        f"\nParameters compared: {compared:,}. Each has moved by so many times the Monte Carlo "
        f"error of the difference; chance alone gives up to about {_by_chance(compared):.0f}.\n"
    )
    headers = ["parameter", "first mean", "second mean", "error", "moved"]
    rows = [list(map(format, row.values(), digits)) for row in moved]
    shown.print(table(headers, rows, right=headers[1:]))


def _by_chance(count: int) -> float:
    """About the largest of so many standard normal values."""
    return max(2, math.sqrt(2 * math.log(2 * max(count, 1))))


def _settings(status: Status) -> Iterator[tuple[str, object]]:
    yield "chains", status.chains
    yield "draws", status.draws_text()
    yield "keeps", status.kept or None
    yield from _flat(status.manifest.identity if status.manifest else {})
    yield from _flat({name: x for name, x in status.attrs.items() if name not in _CLOCKS})
    for variable in status.variables:
        if variable.is_of_posterior or variable.group == holder_of("posterior"):
            spec = variable.spec
            yield f"variable {spec.name}", f"{spec.dtype} {shape_text(spec.shape[2:])}".strip()


def _flat(settings: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in settings.items():
        is_nested = isinstance(value, dict)
        yield from _flat(value, f"{prefix}{name}.") if is_nested else [(prefix + name, value)]


def _moved(
    paths: tuple[str, str], names: list[str] | None, most: int, memory: str | None
) -> tuple[int, list[Json]]:
    """How many parameters both runs have, by name and label, and those that moved most."""
    runs = [DrawSet.of(path) for path in paths]
    own = [{name: {*x.dims} for name, x in run.dataset.data_vars.variables.items()} for run in runs]
    shared = [name for name in own[0] if own[0][name] == own[1].get(name)]
    if unknown := [name for name in names or () if name not in shared]:
        raise InvalidInputError(
            f"The two runs do not both have {unknown[0]!r}, with the same dims."
        )
    if not shared:
        return 0, []
    estimates = []
    for run in runs:
        chosen = Parameters.of(run, var_names=[*map(str, names or shared)], memory=memory)
        found = chosen.compute(
            {("mean",): statistic.point("mean"), ("mcse_mean",): statistic.mcse()}
        )
        estimates.append(labels.as_dataset(chosen.dataset, SAMPLE_DIMS, found, ["_estimate"]))
    first, second = xr.align(*estimates, join="inner")
    labelled = first.isel(_estimate=0, missing_dims="ignore")
    compared = 0
    rows: list[Json] = []
    for name in (name for name in first.data_vars if name in second):
        before, ours = first[name].values
        after, theirs = second[name].transpose(*first[name].dims).values
        with np.errstate(all="ignore"):
            error = np.hypot(ours, theirs)
            moved = np.where(after == before, 0, (after - before) / error)
        known = np.flatnonzero(~np.isnan(moved) & np.isfinite(error))
        compared += len(known)
        for place in known[np.argsort(-abs(moved.ravel()[known]))[: max(most, 0)]]:
            index = np.unravel_index(place, moved.shape)
            numbers = {"first": before, "second": after, "error": error, "moved": moved}
            label = labels.label_at(labelled, name, [*map(int, index)])
            rows.append({"parameter": label} | {key: float(x[index]) for key, x in numbers.items()})
    return compared, heapq.nlargest(most, rows, key=lambda row: abs(row["moved"]))
