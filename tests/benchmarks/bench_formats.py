"""Archives beside compressed netCDF, and Stan import beside `stansummary`."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

import tracestore as ts
from tests.benchmarks.bench_diagnostics import write_run
from tests.benchmarks.harness import (
    isolated,
    peak_rss,
    report,
    reset_peak_rss,
    scratch,
    seconds,
    side_by_side,
)

HEADER = """# stan_version_major = 2
# stan_version_minor = 39
# stan_version_patch = 0
# model = wide_model
# method = sample (Default)
#   sample
#     num_samples = {rows}
#     num_warmup = 1000 (Default)
#     save_warmup = false (Default)
#     thin = 1 (Default)
#     algorithm = hmc (Default)
#       hmc
#         engine = nuts (Default)
#           nuts
#             max_depth = 10 (Default)
lp__,accept_stat__,stepsize__,treedepth__,n_leapfrog__,divergent__,energy__,{names}
# Adaptation terminated
# Step size = 0.1
# Diagonal elements of inverse mass matrix:
# {ones}
"""
FOOTER = "# \n#  Elapsed Time: 1 seconds (Warm-up)\n#                1 seconds (Sampling)\n# \n"


def write_csv(file, rows, columns, seed):
    rng = np.random.default_rng(seed)
    names = ",".join(f"x.{i + 1}" for i in range(columns))
    with file.open("w") as text:
        text.write(HEADER.format(rows=rows, names=names, ones=", ".join("1" * columns)))
        for _ in range(rows // 100):
            values = rng.normal(size=(100, 7 + columns))
            values[:, 1:6] = 0.9, 0.1, 3, 7, 0
            np.savetxt(text, values, "%.8g", ",")
        text.write(FOOTER)
    return file


def archives(folder):
    write_run(folder / "run", 25_000)
    loaded = ts.open(folder / "run").compute().map_over_datasets(lambda group: group.drop_attrs())
    compressed = {"/posterior": {"x": {"zlib": True}}}
    theirs, ours = side_by_side(
        partial(
            seconds, loaded.to_netcdf, folder / "run.nc", engine="h5netcdf", encoding=compressed
        ),
        partial(seconds, ts.archive, folder / "run", folder / "run.zip", overwrite=True),
    )
    own, their = (
        (folder / name).stat().st_size / loaded.posterior.nbytes for name in ("run.zip", "run.nc")
    )
    report(
        "archive of 400 MB, size beside netCDF",
        own / their,
        at_most=1,
        detail=f"({own:.3f} against {their:.3f} of raw)",
    )
    detail = f"({ours:.1f} s with verifying, against {theirs:.1f} s)"
    report("archive of 400 MB, speed beside netCDF", theirs / ours, at_least=5, detail=detail)


def stansummary():
    import cmdstanpy

    try:
        return Path(cmdstanpy.cmdstan_path()) / "bin/stansummary"
    except ValueError:
        return None


def import_growth(file, memory="64MB"):
    from tracestore.formats.convert import import_run

    shutil.rmtree(f"{file}.run", ignore_errors=True)
    baseline = reset_peak_rss()
    import_run(file, f"{file}.run", None, False, memory, False)
    return peak_rss() - baseline


def imports(folder):
    files = [write_csv(folder / f"{chain}.csv", 1000, 10_000, chain) for chain in range(4)]
    code = "import sys, tracestore as ts; print(ts.summary(ts.convert(sys.argv[2:], sys.argv[1])))"
    quiet = {"check": True, "stdout": subprocess.DEVNULL}

    def import_and_summarise():
        run = folder / "imported"
        shutil.rmtree(run, ignore_errors=True)
        return seconds(subprocess.run, [sys.executable, "-c", code, run, *files], **quiet)

    if program := stansummary():
        ours, theirs = side_by_side(
            import_and_summarise, partial(seconds, subprocess.run, [program, *files], **quiet)
        )
        detail = f"({ours:.1f} s with starting Python, against {theirs:.1f} s)"
        report(
            "import and summary of 10,000 columns, speed beside stansummary",
            theirs / ours,
            at_least=8,
            detail=detail,
        )
    else:
        print("  CmdStan is not installed, so the target beside stansummary is not measured")
    short, long = (
        isolated(import_growth, str(write_csv(folder / f"{n}.csv", n, 1000, 0)))
        for n in (8000, 80_000)
    )
    detail = f"({long / 1e6:.0f} against {short / 1e6:.0f} MB)"
    report("import memory at ten times the rows", long / short, at_most=1.1, detail=detail)


def parsing(_):
    """4 MB of rows, which is what an import parses at a time."""
    from tracestore.formats.importers.parsing.text import Rows

    def with_arrows_reader(rows, names):
        text = pa.py_buffer("\n".join(rows.values()).encode())
        read = csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1)
        types = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.float64()))
        return np.asarray(csv.read_csv(text, read, None, types).to_batches()[0].to_tensor())

    for width in (10, 10_000):
        values = np.random.default_rng(0).normal(size=(380_000 // width, width)).tolist()
        rows = dict(enumerate(",".join(f"{x:.8g}" for x in row) for row in values))
        names = list(map(str, range(width)))
        ours, theirs = side_by_side(
            partial(seconds, Rows(names, "rows").parse, rows),
            partial(seconds, with_arrows_reader, rows, names),
            repeats=9,
        )
        report(f"parsing rows of {width:,} columns, speed beside pyarrow.csv", theirs / ours)


def tables(folder):
    """pandas puts all rows of a Parquet file in one group, and 65,536 in each of Feather's."""

    def growth(kind, rows, columns=100):
        values = np.random.default_rng(0).normal(size=(rows, columns))
        frame = pd.DataFrame(values, columns=[f"x[{i}]" for i in range(columns)])
        frame["chain"], frame["draw"] = np.divmod(np.arange(rows), rows // 4)
        file = folder / f"{rows}.{kind}"
        if kind == "csv":
            csv.write_csv(pa.table(frame), file)
        else:
            getattr(frame, f"to_{kind}")(file)
        # What the allocators keep differs by a fifth from one process to the next.
        return np.median([isolated(import_growth, str(file), "16MB") for _ in range(3)])

    for kind in ("csv", "parquet", "feather"):
        short, long = growth(kind, 80_000), growth(kind, 800_000)
        name = f"import memory at ten times the rows, a table as {kind}"
        detail = f"({long / 1e6:.0f} against {short / 1e6:.0f} MB)"
        report(name, long / short, at_most=1.1, detail=detail)


def main():
    for measure in (archives, imports, parsing, tables):
        with scratch(needs=3e9) as folder:
            measure(folder)
