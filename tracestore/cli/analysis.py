"""`summary`, `diagnose` and `report`."""

import sys
from argparse import Namespace

import pandas as pd
import xarray as xr

import tracestore as ts
from tracestore._utils.text import printable
from tracestore.cli.display import print_json
from tracestore.errors import InvalidInputError
from tracestore.formats.importers.parsing.text import spreadsheet_safe
from tracestore.formats.staging import new_file, refuse_existing, refuse_overlap
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.table import LongSummary
from tracestore.store.backends.paths import location
from tracestore.store.format.schema import MOMENTS_GROUP, NOT_STORED
from tracestore.store.read.omitted import require
from tracestore.store.read.reader import open_run
from tracestore.store.read.status import read_status


def _opened(arguments: Namespace, group: str = "posterior") -> xr.DataTree:
    """The run with only the chosen variables, whose names are taken as they are."""
    tree = open_run(arguments.run, arguments.chains, burn=arguments.burn)
    draws = DrawSet.of(tree, group)
    if not draws.counted.sizes.get("draw"):
        raise InvalidInputError(f"{arguments.run} has no draws in {group} yet.")
    known = {*draws.dataset.data_vars, *draws.moments.data_vars}
    if unknown := [name for name in arguments.var or () if name not in known]:
        require(draws.dataset, unknown)
        raise InvalidInputError(
            f"{group} has no variable {unknown[0]!r}. `tracestore info` lists them."
        )
    for name in {group, MOMENTS_GROUP} & {*tree.children} if arguments.var else ():
        chosen = tree[name].to_dataset().drop_vars(known - {*arguments.var}, errors="ignore")
        chosen.attrs.pop(NOT_STORED, None)  # nobody asked for those
        tree[name].dataset = chosen
    return tree


def summary(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("kind", "ci_prob", "ci_kind", "memory")}
    tree = _opened(arguments, arguments.group)
    table = ts.summary(tree, group=arguments.group, round_to="none", **options)
    assert isinstance(table, pd.DataFrame)
    plain = pd.DataFrame(table).rename_axis("parameter")
    if arguments.csv:
        plain.rename(printable).rename(spreadsheet_safe).to_csv(sys.stdout)
    elif arguments.json:
        finite = plain.astype(object).where(plain.abs() < float("inf"), None)
        print_json(finite.reset_index().to_dict("records"))
    else:
        print(LongSummary(plain.rename(printable).rename_axis(None)).to_string())


def diagnose(arguments: Namespace) -> bool:
    tree, memory = _opened(arguments), arguments.memory
    found = ts.diagnose(tree, rhat_max=arguments.rhat_max, worst=arguments.worst, memory=memory)
    if arguments.json:
        print_json(found.to_dict())
    else:
        print(found)
    return found.ok


def report(arguments: Namespace) -> None:
    from tracestore.report.page import page  # Matplotlib would double the time of other commands

    output = location(arguments.output)
    refuse_overlap(location(arguments.run), output, may_lie_inside=True)
    refuse_existing(output, arguments.overwrite, arguments.output)
    tree = _opened(arguments)
    found = ts.diagnose(tree, worst=6, memory=arguments.memory)
    text = page(DrawSet.of(tree), found, read_status(arguments.run))
    with new_file(output, arguments.overwrite) as built:
        built.write_text(text, encoding="utf-8")
    print(f"Wrote {printable(output)}")
