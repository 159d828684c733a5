"""A million parameters (16 GB) in a process capped at 1.5 GB, and how the time scales."""

import shutil
from pathlib import Path

import tracestore as ts
from tests.benchmarks.bench_diagnostics import CHAINS, DRAWS, write_run
from tests.benchmarks.harness import folder_bytes, isolated, peak_rss, report, scratch, seconds


def bytes_read():
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["rchar"])


def summarise(path):
    ts.summary(path, coords={"x_dim_0": [0]})  # Loads the kernels, which is timed elsewhere.
    before = bytes_read()
    elapsed = seconds(ts.summary, path)
    return elapsed, bytes_read() - before, peak_rss()


def measure(folder, parameters, draws, cap):
    """Seconds a value, after reporting on one run."""
    path = folder / "run"
    write_run(path, parameters, draws)
    stored = folder_bytes(path / "posterior")
    elapsed, read, peak = isolated(summarise, str(path), cap=cap)
    shutil.rmtree(path)
    values = CHAINS * draws * parameters
    label = f"{parameters:,} parameters x {CHAINS} x {draws:,} draws ({4 * values / 1e9:.1f} GB)"
    detail = f"(peak {peak / 1e6:.0f} MB, capped at {cap / 1e6:.0f} MB)"
    limit = 120 if parameters >= 1_000_000 else None
    report(f"ts.summary of {label}", elapsed, at_most=limit, unit=" s", detail=detail)
    report("  bytes read beside bytes stored", read / stored, at_most=1.05)
    return elapsed / values


def main(parameters=1_000_000, cap=1_500_000_000):
    with scratch(needs=4 * CHAINS * DRAWS * parameters) as folder:
        small = measure(folder, parameters // 100, DRAWS, cap)
        long = measure(folder, parameters // 100, 10 * DRAWS, cap)
        medium = measure(folder, parameters // 10, DRAWS, cap)
        large = measure(folder, parameters, DRAWS, cap)
    report("time a value at ten times the draws", long / small, at_most=1.5)
    report("time a value at ten times the parameters", large / medium, at_most=1.5)
