"""Work on many variables, runs or saves grows in proportion to their number."""

import cProfile
import json
import pstats
from collections import Counter
from functools import partial

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import tracestore as ts
from tests.stats.examples import write
from tracestore.store.backends.folder import LocalFolder


def test_an_appending_save_touches_no_file_of_the_other_variables(tmp_path, monkeypatch):
    x, used = write(tmp_path, {"x": np.ones((2, 5))}).posterior["x"].compute(), Counter()

    def counted(name):
        method = getattr(LocalFolder, name)
        return lambda *args, **options: used.update([name]) or method(*args, **options)

    for name in ("put", "open", "move", "exists", "sizes", "names"):
        monkeypatch.setattr(LocalFolder, name, counted(name))
    costs = []
    for number in range(12):
        used.clear()
        ts.save(tmp_path, "made", {f"y{number}": x + number}, append=True)
        costs.append(dict(used))
    assert costs[-1] == costs[2]
    ts.save(
        tmp_path,
        "made",
        {"y3": x - 1, "none": x[:, :0].rename(draw="k")},
        append=True,
        overwrite=True,
    )
    ts.drop(tmp_path, "made", "y4")
    for consolidated in (None, False):
        plain = xr.open_zarr(tmp_path, group="made", consolidated=consolidated)
        assert set(plain) == {f"y{number}" for number in range(12)} - {"y4"} | {"none"}
        assert_array_equal([plain["y3"], plain["y11"]], [x - 1, x + 11])
    assert ts.verify(tmp_path).ok


def calls_of(job):
    """Python's calls in this thread, which stand for its work."""
    profile = cProfile.Profile()
    with dask.config.set(scheduler="sync"):
        profile.runcall(job)
    return pstats.Stats(profile).total_calls


def test_a_join_takes_as_much_for_each_run(tmp_path):
    values = np.random.default_rng(0).normal(size=(64, 1, 5))
    runs = [write(tmp_path / str(n), {"x": x}) for n, x in enumerate(values)]
    ts.concat(runs[:2])
    few, many = (calls_of(lambda n=n: ts.concat(runs[:n]).posterior["x"].values) for n in (16, 64))
    assert many < 4.2 * few


@pytest.mark.parametrize("keep", [None, {"*": "moments"}])
def test_moments_take_as_much_for_each_variable(tmp_path, keep):
    x, costs = np.random.default_rng(0).normal(size=(1, 8, 2)), []
    for count in (1, 30, 120):
        tree = write(tmp_path / str(count), {f"x{n}": x for n in range(count)}, keep=keep)
        costs.append(calls_of(lambda tree=tree: ts.moments(tree)))
    assert costs[2] < 4.2 * costs[1]


def test_an_appending_save_builds_none_of_the_other_variables(tmp_path):
    x, costs = write(tmp_path, {"x": np.ones((2, 5))}).posterior["x"].compute(), []
    for count in (1, 100):
        ts.save(tmp_path, "posterior", {f"y{count}_{n}": x for n in range(count)}, append=True)
        costs.append(
            calls_of(partial(ts.save, tmp_path, "posterior", {f"z{count}": x}, append=True))
        )
    assert costs[1] < 1.7 * costs[0]
    assert len(ts.open(tmp_path).posterior) == 104


def test_an_appending_save_parses_and_writes_each_list_of_variables_once(tmp_path, monkeypatch):
    """Only the group's description and the root's consolidated metadata name them all."""
    x, written, parsed = write(tmp_path, {"x": np.ones((2, 5))}).posterior["x"].compute(), [], []
    ts.save(tmp_path, "made", {"earlier": x})
    put, loads = LocalFolder.put, json.loads

    def noting_put(folder, key, parts):
        if isinstance(parts, bytes) and b"earlier" in parts:
            written.append(key.rpartition("/")[2])
        put(folder, key, parts)

    def noting_loads(text, **options):
        parsed.append("earlier" in str(text))
        return loads(text, **options)

    monkeypatch.setattr(LocalFolder, "put", noting_put)
    monkeypatch.setattr(json, "loads", noting_loads)
    ts.save(tmp_path, "made", {"later": x}, append=True)
    assert sorted(written) == ["made.copy.json", "made.json", "zarr.json"]
    assert sum(parsed) == 1
