"""Durable writes beside a raw file, and `append` beside preallocated arrays."""

import os

import numpy as np

from tests.benchmarks.harness import report, scratch, seconds, side_by_side
from tracestore import ZarrTrace

DRAWS, SCALAR_DRAWS = 500, 500_000


def raw(path, pool):
    with open(path, "wb") as file:
        for draw in range(DRAWS):
            file.write(pool[draw % len(pool)])
        file.flush()
        os.fsync(file.fileno())


def ours(path, pool):
    with ZarrTrace(path).writer() as writer:
        for draw in range(DRAWS):
            writer.append({"x": pool[draw % len(pool)]})


def assign(_, draw):
    arrays = {name: np.empty(SCALAR_DRAWS) for name in draw}
    for row in range(SCALAR_DRAWS):
        for name, value in draw.items():
            arrays[name][row] = value


def append(path, draw):
    with ZarrTrace(path).writer() as writer:
        for _ in range(SCALAR_DRAWS):
            writer.append(draw)


def timed(function, data):
    with scratch(needs=DRAWS * 4e6) as folder:
        os.sync()
        return seconds(function, folder / "run", data)


def main():
    rng = np.random.default_rng(0)
    pool = rng.standard_normal((50, 1_000_000), np.float32)
    theirs, own = side_by_side(lambda: timed(raw, pool), lambda: timed(ours, pool), repeats=15)
    speeds = f"({DRAWS * 4 / own:.0f} against {DRAWS * 4 / theirs:.0f} MB/s)"
    report(
        "4 MB draws, speed beside a raw write and fsync", theirs / own, at_least=0.9, detail=speeds
    )

    draw = {f"x{i}": value for i, value in enumerate(rng.normal(size=10).tolist())}
    theirs, own = side_by_side(lambda: timed(assign, draw), lambda: timed(append, draw))
    each = f"({own / SCALAR_DRAWS * 1e6:.2f} against {theirs / SCALAR_DRAWS * 1e6:.2f} us a draw)"
    report("append of 10 scalars, time beside NumPy", own / theirs, at_most=4, detail=each)
