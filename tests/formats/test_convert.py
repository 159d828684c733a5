import shutil
import subprocess
import sys

import arviz as az
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import tracestore as ts
from tests.formats.producers import DRAWS, TUNE
from tests.stats.examples import write
from tests.support import REPOSITORY, peak_allocation, require, shared_data
from tracestore.errors import InvalidInputError, TraceWarning


def produced(name, folder):
    require(name)
    command = [sys.executable, "-m", "tests.formats.producers", name, folder]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=600)
    assert done.returncode == -9, done.stderr


def assert_groups_equal(found, expected):
    assert set(found.children) == set(expected.children)
    for name in expected.children:
        xr.testing.assert_equal(found[name].to_dataset(), expected[name].to_dataset())


def test_netcdf_and_zarr_round_trips(tmp_path):
    original = az.from_netcdf(shared_data("arviz", "centered_eight.nc"))
    assert_groups_equal(
        ts.convert(shared_data("arviz", "centered_eight.nc"), tmp_path / "a"), original
    )
    assert_groups_equal(az.from_netcdf(ts.export(tmp_path / "a", tmp_path / "a.nc")), original)
    for version in (2, 3):
        plain = original.map_over_datasets(xr.Dataset.drop_encoding)
        plain.to_zarr(tmp_path / f"{version}.zarr", zarr_format=version, consolidated=False)
        assert_groups_equal(
            ts.convert(tmp_path / f"{version}.zarr", tmp_path / f"{version}"), original
        )


def test_netcdf_chunked_by_parameter_is_read_within_memory(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 500, 4000))
    data = xr.Dataset({"x": (("chain", "draw", "i"), values, {"units": "kg"}), "note": "text"})
    data.to_netcdf(
        tmp_path / "a.nc", group="posterior", encoding={"x": {"chunksizes": (2, 500, 20)}}
    )
    ts.convert(tmp_path / "a.nc", tmp_path / "first")
    assert peak_allocation(ts.convert, tmp_path / "a.nc", tmp_path / "run", memory="4MB") < 8e6
    tree = ts.open(tmp_path / "run")
    assert_array_equal(tree.posterior["x"], values)
    assert (tree.posterior["x"].attrs, tree["other_posterior"]["note"]) == ({"units": "kg"}, "text")


def test_export_of_awkward_runs(tmp_path):
    index = pd.MultiIndex.from_product([["a", "b"], [1]], names=["letter", "number"])
    posterior = {
        "a/b": np.ones((2, 3, 2), "f2"),
        "=1+1": np.full((2, 3), 1 + 2j),
        "ok": np.ones((2, 3), bool),
    }
    options = {
        "dims": {"a/b": ["pair"]},
        "coords": {"pair": index},
        "attrs": {"x": {"y": None}, "z": True},
    }
    write(tmp_path / "run", posterior, **options)
    exported = az.from_netcdf(ts.export(tmp_path / "run", tmp_path / "run.nc")).posterior
    for name, key in (("a/b", "a%2Fb"), ("=1+1", "=1+1"), ("ok", "ok")):
        assert_array_equal(exported[key], posterior[name])
    table = pd.read_csv(ts.export(tmp_path / "run", tmp_path / "run.csv"))
    assert table.iloc[5, [0, 1, 4, 5]].to_dict() == {
        "chain": 1,
        "draw": 2,
        "'=1+1.real": 1,
        "'=1+1.imag": 2,
    }


def test_a_table_in_any_row_order(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 50, 2))
    write(tmp_path / "a", {"x": values}, dims={"x": ["i"]}, coords={"i": ["p", "q"]})
    table = pd.read_csv(ts.export(tmp_path / "a", tmp_path / "a.csv"), dtype=str)
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "shuffled.csv.gz")
    x = ts.convert(tmp_path / "shuffled.csv.gz", tmp_path / "b", memory="10kB").posterior["x"]
    assert_array_equal(x, values)
    assert list(x["x_dim_0"].values) == ["p", "q"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("draw,x\n1,2\n1,3\n", "line 3: draw 1 comes twice"),
        ("chain,x\n0.5,2\n", "line 2.*whole number"),
        ("1,2\n3,4\n", "line 1.*column names"),
        ("a;b\n1,5;2.5\n", "line 2, column 'b'.*mixes decimal commas and points"),
        ("a,a\n1,2\n", "repeated"),
        ("a,b\n", "no draws"),
    ],
)
def test_bad_tables(tmp_path, content, message):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(InvalidInputError, match=message):
        ts.convert(tmp_path / "t.csv", tmp_path / "run")


def test_a_pickled_array_is_never_decoded(tmp_path, monkeypatch):
    xr.Dataset({"x": (("chain", "draw", "i"), np.ones((1, 4, 2)))}).to_zarr(
        tmp_path / "a", group="posterior", zarr_format=2, consolidated=False
    )
    options = {"filters": [numcodecs.Pickle()], "attributes": {"_ARRAY_DIMENSIONS": ["i"]}}
    zarr.open_group(tmp_path / "a/posterior").create_array("i", data=np.arange(1, 3), **options)
    monkeypatch.delattr(numcodecs.Pickle, "decode")
    with pytest.warns(TraceWarning, match="'posterior/i' cannot be read without unpickling"):
        assert ts.convert(tmp_path / "a", tmp_path / "run").posterior["x"].shape == (1, 4, 2)
    assert ts.summary(tmp_path / "a", kind="stats")["mean"].tolist() == [1, 1]


def test_pymcs_store_whole_and_killed(tmp_path):
    produced("pymc", tmp_path)
    whole, theirs = (
        ts.convert(tmp_path / "whole.zarr", tmp_path / "a"),
        zarr.open_group(tmp_path / "whole.zarr"),
    )
    assert_array_equal(whole.posterior["theta"], theirs["posterior/theta"][:])
    assert_array_equal(
        whole.warmup_sample_stats["lp"], theirs["warmup_sample_stats/sampler_0__model_logp"][:]
    )
    with pytest.warns(TraceWarning, match=rf"unequal|unfinished.*\[{DRAWS}, 20, 0\]"):
        killed = ts.convert(tmp_path / "killed.zarr", tmp_path / "b")
    for name, draws in (
        ("posterior", 20),
        ("warmup_posterior", TUNE),
        ("unconstrained_posterior", 20),
    ):
        xr.testing.assert_equal(
            killed[name].to_dataset(),
            whole[name].to_dataset().isel(chain=[0, 1], draw=slice(draws)),
        )


@pytest.mark.filterwarnings("ignore::tracestore.TraceWarning")
def test_nutpies_store_whole_and_killed(tmp_path):
    produced("nutpie", tmp_path)
    whole = ts.convert(tmp_path / "whole.zarr", tmp_path / "a")
    assert_array_equal(
        whole.posterior["theta"], zarr.open_array(tmp_path / "whole.zarr/posterior/theta")[:]
    )
    assert set(whole.posterior.data_vars) == {"theta", "sigma"}
    killed = ts.convert(tmp_path / "killed.zarr", tmp_path / "b")
    assert DRAWS <= killed.posterior.sizes["draw"] < 50_000
    assert np.isfinite(killed.posterior["theta"]).all() and killed.sample_stats["n_steps"].all()
    for name in ("posterior", "warmup_posterior", "sample_stats"):
        xr.testing.assert_equal(
            killed[name].to_dataset().isel(draw=slice(DRAWS)), whole[name].to_dataset()
        )


def test_emcees_file_whole_and_killed(tmp_path):
    produced("emcee", tmp_path)
    theirs = require("emcee").backends.HDFBackend(
        tmp_path / "whole.h5", "runs/first fit", read_only=True
    )
    for name, steps in (("whole", DRAWS), ("killed", 25)):
        tree = ts.convert(tmp_path / f"{name}.h5", tmp_path / name, memory="20kB")
        assert_array_equal(tree.posterior["theta"], theirs.get_chain()[:steps].swapaxes(0, 1))
        assert_array_equal(
            tree.posterior["is_positive"], theirs.get_blobs()["is_positive"][:steps].T
        )
    with pytest.raises(InvalidInputError, match="runs/first fit"):
        ts.convert(tmp_path / "whole.h5", tmp_path / "c", group="mcmc")


@pytest.mark.parametrize("packing", ["tar", "gztar", "bztar", "xztar"])
def test_a_packed_file_is_not_taken_for_text(tmp_path, packing):
    (tmp_path / "draws.csv").write_text("mu\n0.5\n0.7\n")
    packed = shutil.make_archive(tmp_path / "draws", packing, tmp_path, "draws.csv")
    with pytest.raises(InvalidInputError, match="Unpack it first"):
        ts.convert(packed, tmp_path / "run")
