"""The default budget follows the cores, within what the process may use."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

from tracestore._utils.sizes import memory_limit
from tracestore.stats.engine import blocks

LIMITS = "Limit  Soft Limit  Hard Limit  Units\nMax data size  {}  unlimited  bytes\n"


@pytest.mark.parametrize(
    ("cores", "limit", "expected"), [(1, 64e9, 512e6), (16, 64e9, 2048e6), (16, 0.9e9, 300e6)]
)
def test_the_default_grows_with_the_cores(monkeypatch, cores, limit, expected):
    monkeypatch.setattr(blocks, "memory_limit", lambda: int(limit))
    with dask.config.set(num_workers=cores):
        assert blocks.budget(None) == expected
        assert blocks.budget("9GB") == 9e9


@pytest.mark.parametrize(
    ("groups", "files", "data"),
    [
        ("0::/", {"memory.max": 5000}, "unlimited"),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 5000}, "unlimited"),
        ("3:cpu:/\n2:memory:/docker/1", {"memory/memory.limit_in_bytes": 5000}, "unlimited"),
        ("0::/", {"memory.max": 9000}, 5000),
    ],
)
def test_the_tightest_limit_is_found(tmp_path, groups, files, data):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    texts |= {"proc/self/cgroup": groups, "proc/self/limits": LIMITS.format(data)}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path) == 5000
    assert memory_limit(tmp_path / "no Linux") > 10**8


@pytest.mark.parametrize(("most", "expected"), [(25, 25), (24, 20), (7, 5)])
def test_a_block_that_has_room_for_a_short_last_chunk_takes_it(most, expected):
    variable = xr.Variable(("draw", "x"), np.zeros((4, 25))).chunk({"x": 10})
    assert blocks.Geometry(variable, ["draw"]).block_shape(most) == {"x": expected}


def test_a_block_over_many_files_gets_most_of_a_workers_share():
    shape, share = (4, 1000, 1_000_000), 250_000_000
    draws = da.zeros(shape, dtype="float32", chunks=(1, 6, 2000))
    geometry = blocks.Geometry(xr.Variable(("chain", "draw", "x"), draws), ["chain", "draw"])
    parameters = geometry.parameters_within(share)
    assert 0.85 * share < 3 * 4 * geometry.samples * parameters < share  # held three times
