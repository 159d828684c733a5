"""Run the benchmarks: all of them, or those named (`writes` runs `bench_writes.py`)."""

import importlib
import sys
import time
import traceback
from pathlib import Path

from tests.benchmarks import harness

known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*"))
chosen = sys.argv[1:] or known
if unknown := set(chosen) - set(known):
    raise SystemExit(f"No benchmark {', '.join(unknown)}. Choose from: {', '.join(known)}")
failed = []
for name in chosen:
    module = importlib.import_module(f"tests.benchmarks.bench_{name}")
    print(f"{name}: {module.__doc__.splitlines()[0]}", flush=True)
    start = time.perf_counter()
    try:
        module.main()
    except Exception:  # the others take over an hour, and are still worth having
        traceback.print_exc()
        failed.append(name)
    print(f"  ({time.perf_counter() - start:.0f} s)\n", flush=True)
print("Missed: " + "; ".join(harness.missed) if harness.missed else "Every target was met.")
if failed:
    raise SystemExit(f"Failed, so not measured: {', '.join(failed)}")
