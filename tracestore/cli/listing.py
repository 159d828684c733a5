"""`info` and `ls`, which read no posterior draw."""

from argparse import Namespace
from collections.abc import Callable
from datetime import datetime
from typing import Any

from dask.utils import format_bytes

from tracestore._utils.aliases import Json
from tracestore._utils.text import shape_text
from tracestore.cli.display import console, print_json, table
from tracestore.errors import InvalidInputError, RunNotFoundError, TraceError, _warn
from tracestore.store.backends.paths import location
from tracestore.store.backends.scratch import abandoned_beside
from tracestore.store.backends.storage import folder_at
from tracestore.store.format.schema import SEAMS
from tracestore.store.read.status import MEANINGS, Status, Variable, read_status

# Attributes that samplers and tracestore add, which would crowd out the user's.
_PROVENANCE = {
    *("tracestore_version", "inference_library", "inference_library_version", "created_at"),
    *("sampling_time", "sampled_at", "tuning_steps", "thinning", "sample_dims", "archive"),
    *("random_seed", "stan_settings", "creation_library", "creation_library_version"),
    *("creation_library_language", "import_notes", "joined_runs_created_at", "model_identity"),
}
_ABANDONED = "half built by a job that was killed; delete it, or run that job again"


def info(arguments: Namespace) -> bool:
    beside = dict.fromkeys(map(str, abandoned_beside(location(arguments.run))), _ABANDONED)
    try:
        status = read_status(arguments.run)
    except RunNotFoundError as error:
        named = "".join(f" {path} was {meaning}." for path, meaning in beside.items())
        raise RunNotFoundError(f"{error}{named}") from None
    leftovers = status.leftovers | beside
    if arguments.json:
        details = [_details(status, each) for each in status.variables]
        print_json(
            _brief(status) | {"variables": details, "seams": status.seams, "leftovers": leftovers}
        )
        return status.state != "damaged"
    raw = sum(variable.raw_bytes for variable in status.variables)
    facts = {
        status.kind: status.path,
        "status": f"{status.state}: {MEANINGS[status.state]}",
        "holds": status.describe().partition(", ")[2],
        "keeps": status.kept,
        "sampler": status.sampler,
        "started from": status.attrs.get("started_from"),
        "seams": _seams_text(status.seams),
        "size": f"{format_bytes(status.stored_bytes)} stored, {format_bytes(raw)} of values",
        "last commit": _moment(status.committed_at),
    }
    chains = [
        (
            each.label,
            each.state,
            f"{each.counts.draws:,}",
            f"{each.counts.warmup:,}",
            "yes" if each.has_checkpoint else "no",
        )
        for each in status.writers
    ]
    variables = [
        (
            each.group,
            each.spec.name,
            each.spec.dtype,
            shape_text(each.shape),
            shape_text(each.spec.chunks),
            shape_text(each.spec.shards),
            format_bytes(status.stored_bytes_of(each)),
        )
        for each in status.variables
    ]
    shown = console()
    shown.print(table(["", ""], [pair for pair in facts.items() if pair[1]]))
    for headers, rows in (
        (["chain", "status", "draws", "warm-up", "checkpoint"], chains),
        (["group", "variable", "dtype", "shape", "chunk", "shard", "stored"], variables),
        (["not part of the run", "what it is"], list(leftovers.items())),
    ):
        if rows:
            shown.print()
            shown.print(table(headers, rows, right=["draws", "warm-up", "stored"]))
    return status.state != "damaged"


def ls(arguments: Namespace) -> bool:
    found: list[Json] = []
    is_fine = True
    for path in folder_at(location(arguments.folder)).find_runs():
        try:
            found.append(_brief(read_status(path)))
        except RunNotFoundError:
            continue  # some other zip file
        except (TraceError, OSError) as error:
            _warn(str(error))
            is_fine = False
    found = _sorted(found, arguments.sort or "path", arguments.reverse)
    if arguments.json:
        print_json(found)
    elif found:
        rows = [[show(run[key]) for key, show in _COLUMNS.values()] for run in found]
        right = ["chains", "draws", "parameters", "size", "divergences"]
        console().print(table([*_COLUMNS], rows, right))
    else:
        _warn(f"There is no run or archive under {arguments.folder}.")
    return is_fine and all(run["status"] != "damaged" for run in found)


def _sorted(runs: list[Json], name: str, reverse: bool) -> list[Json]:
    """Numbers go before text, and runs that have no such value go last."""
    known = dict.fromkeys([*_COLUMNS, *(attr for run in runs for attr in run["attrs"])])
    if runs and name not in known:
        raise InvalidInputError(f"There is no {name!r} to sort by. Choose among {[*known]}.")

    def value(run: Json) -> Any:
        if name == "draws":
            return sum(run["draws"])
        return run[_COLUMNS[name][0]] if name in _COLUMNS else run["attrs"].get(name)

    def rank(run: Json) -> tuple[bool, Any]:
        own = value(run)
        return (False, own) if isinstance(own, int | float) else (True, str(own))

    having = sorted((run for run in runs if value(run) is not None), key=rank, reverse=reverse)
    return having + [run for run in runs if value(run) is None]


def _own_attrs(attrs: Json) -> str:
    own = [name for name in attrs if name not in _PROVENANCE and not name.startswith(SEAMS)]
    return " ".join(f"{name}={attrs[name]}" for name in own)


def _seams_text(seams: dict[int, list[int]]) -> str:
    def place(draw: int) -> str:
        return f"before draw {draw:,}" if draw else "in warm-up"

    return "; ".join(f"chain {n}: {', '.join(map(place, draws))}" for n, draws in seams.items())


def _moment(time: float | None) -> str:
    return f"{datetime.fromtimestamp(time).astimezone():%Y-%m-%d %H:%M:%S %Z}" if time else ""


def _brief(status: Status) -> dict[str, Any]:
    by_chain = [each.counts for each in status.writers for _ in each.numbers]
    return {
        "path": status.path,
        "kind": status.kind,
        "status": status.state,
        "chains": status.chains,
        "draws": [counts.draws for counts in by_chain],
        "draws_text": status.draws_text(),
        "warmup": [counts.warmup for counts in by_chain],
        "parameters": status.parameters,
        "sampler": status.sampler,
        "committed_at": status.committed_at,
        "stored_bytes": status.stored_bytes,
        "divergences": status.divergences,
        "keep": status.manifest.keep if status.manifest else {},
        "attrs": status.attrs,
    }


def _details(status: Status, variable: Variable) -> Json:
    fields = "name", "dtype", "dims", "chunks", "shards"
    return {
        "group": variable.group,
        **{name: getattr(variable.spec, name) for name in fields},
        "shape": variable.shape,
        "compressor": variable.compressor,
        "stored_bytes": status.stored_bytes_of(variable),
    }


# By header: the key in `_brief`, and how it is shown.
_COLUMNS: dict[str, tuple[str, Callable[[Any], object]]] = {
    **{name: (name, str) for name in ("path", "kind", "status", "chains")},
    "draws": ("draws_text", str),
    "parameters": ("parameters", "{:,}".format),
    "size": ("stored_bytes", format_bytes),
    "divergences": ("divergences", lambda count: "" if count is None else f"{count:,}"),
    "sampler": ("sampler", lambda name: name or ""),
    "date": ("committed_at", _moment),
    "attrs": ("attrs", _own_attrs),
}
