"""The commands, their options and their help."""

import argparse
from importlib.metadata import version
from typing import Any

_EPILOG = """exit status:
  0  done, and nothing is wrong
  1  damage or a convergence problem was found
  2  the arguments or the input cannot be used
  3  storage failed

A RUN is a folder, an archive or an s3://, gs:// or az:// URL. Object storage takes its
credentials from the environment."""


def _seconds(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError("give a number of seconds above 0")
    return float(text)


def _burn(text: str) -> float:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError("give a number of draws, or a share such as 0.1") from None


def _column(text: str) -> tuple[str, str]:
    name, mark, role = text.rpartition("=")
    if not mark:
        raise argparse.ArgumentTypeError("give NAME=ROLE, as in w=weight")
    return name, role


_OPTIONS: dict[str, dict[str, Any]] = {
    "run": {"metavar": "RUN", "help": "a run or an archive"},
    "--json": {"action": "store_true", "help": "print JSON"},
    "--overwrite": {"action": "store_true", "help": "replace the destination"},
    "--memory": {
        "metavar": "SIZE",
        "help": "memory budget (512MB; for statistics, 128MB a core if more)",
    },
    "--var": {"action": "append", "metavar": "NAME", "help": "only this variable; may be repeated"},
    "--worst": {"type": int, "default": 10, "metavar": "N", "help": "parameters to list (10)"},
    "--chains": {"nargs": "+", "type": int, "metavar": "N", "help": "only these chains"},
    "--burn": {
        "type": _burn,
        "default": 0,
        "metavar": "N",
        "help": "first draws to skip, or a share",
    },
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="tracestore",
        description="Look at, check, keep and convert the runs of Bayesian samplers.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"tracestore {version('tracestore')}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, module: str, text: str, *options: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        for option in options:
            own.add_argument(option, **_OPTIONS[option])
        own.set_defaults(module=f"tracestore.cli.{module}", command=name)
        return own

    chosen = "run", "--var", "--chains", "--burn", "--memory"
    command("info", "listing", "show a run's status, draws, sizes and chunks", "run", "--json")
    own = command("ls", "listing", "list the runs and archives under a folder", "--json")
    own.add_argument("folder", nargs="?", default=".", help="where to look (default: here)")
    own.add_argument("--sort", metavar="KEY", help="a column, or the name of an attribute")
    own.add_argument("--reverse", action="store_true", help="the largest or latest first")

    text = "show the settings that differ, and the parameters that moved most"
    own = command("diff", "diff", text, "--var", "--memory", "--json", "--worst")
    own.add_argument("first", metavar="A", help="a run or an archive")
    own.add_argument("second", metavar="B", help="another")

    own = command("summary", "analysis", "print ArviZ's summary of every parameter", *chosen)
    formats = own.add_mutually_exclusive_group()
    formats.add_argument("--json", **_OPTIONS["--json"])
    formats.add_argument("--csv", action="store_true", help="print CSV at full precision")
    own.add_argument("--group", default="posterior", help="the group (default: posterior)")
    own.add_argument(
        "--kind", default="all", choices=["all", "stats", "diagnostics"], help="which columns"
    )
    own.add_argument("--ci-prob", type=float, metavar="P", help="the interval's probability")
    own.add_argument("--ci-kind", choices=["eti", "hdi"], help="the kind of interval")

    text = "check convergence, and exit with 1 on a problem"
    own = command("diagnose", "analysis", text, *chosen, "--json", "--worst")
    own.add_argument("--rhat-max", type=float, default=1.01, metavar="R", help="default: 1.01")

    own = command("watch", "watch", "follow a running job until it ends", "run", "--json")
    own.add_argument("--interval", type=_seconds, default=5.0, metavar="SECONDS", help="default: 5")
    own.add_argument("--once", action="store_true", help="print the present state and exit")

    command("verify", "keeping", "check every file, and exit with 1 on damage", "run", "--json")
    own = command("repair", "keeping", "cut a damaged run back to its sound part", "run")
    own.add_argument("--dry-run", action="store_true", help="only say what would be dropped")
    own.add_argument("--yes", action="store_true", help="do not ask first")

    written = "--overwrite", "--memory"
    text = "write a run to one verified zip file"
    own = command("archive", "keeping", text, "run", "--var", *written)
    own.add_argument("destination", help="the zip file to write")
    own.add_argument("--thin", type=int, default=1, metavar="N", help="keep one draw in N")
    own.add_argument("--no-warmup", action="store_true", help="leave warm-up out")
    own.add_argument(
        "--mantissa-bits", type=int, metavar="N", help="round posterior floats to N bits"
    )

    own = command("restore", "keeping", "make a writable run of an archive", *written)
    own.add_argument("archive", help="a file that `archive` wrote")
    own.add_argument("destination", help="the new run")

    own = command("convert", "keeping", "import another tool's output as a run", *written)
    own.add_argument(
        "source", nargs="+", help="Stan CSV, tables, logs, netCDF, Zarr, HDF5, safetensors"
    )
    own.add_argument("destination", help="the new run")
    own.add_argument("--group", help="which run of an emcee file")
    own.add_argument("--encoding", help="of text files, such as cp1252")
    text = "what a table's column is: variable, stat, chain, draw, warmup, weight, log_weight, skip"
    own.add_argument(
        "--column", action="append", default=[], type=_column, metavar="NAME=ROLE", help=text
    )
    for option in ("--log-likelihood", "--posterior-predictive", "--predictions"):
        text = "a Stan variable that goes to this group, under the name NEW if given"
        own.add_argument(option, action="append", default=[], metavar="[NEW=]NAME", help=text)

    text = "write a run as netCDF, or its draws as a table"
    own = command("export", "keeping", text, "run", *written)
    own.add_argument(
        "destination", help="a file or folder; .nc, .csv and .parquet need no --format"
    )
    text = "netcdf, csv, parquet, posterior (CSV for R), safetensors, getdist, cobaya or dead-birth"
    own.add_argument("--format", help=text)

    text = "write a self-contained HTML report"
    own = command("report", "analysis", text, *chosen, "--overwrite")
    own.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="default: report.html"
    )
    return top
