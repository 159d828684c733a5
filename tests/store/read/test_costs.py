"""Everyday lines cost what they return."""

import arviz as az
import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tracestore as ts
from tests.stats.examples import write
from tests.support import bytes_read
from tracestore.errors import InvalidInputError

W = np.random.default_rng(0).standard_normal((2, 400, 3, 2000), dtype="f4")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return write(tmp_path_factory.mktemp("costs"), {"w": W, "x": W[:, :, 0, 0]})


def stacked(w):
    return w.stack(sample=("chain", "draw"))


def pairs(*positions):
    return xr.DataArray(list(positions), dims="pick")


@pytest.mark.parametrize(
    "line",
    [
        lambda tree: az.extract(tree, num_samples=5, random_seed=0)["w"],
        lambda tree: az.extract(tree, var_names="w", num_samples=5, random_seed=0).T,
        lambda tree: az.extract(tree)["w"].isel(sample=slice(398, 403)),
        lambda tree: az.extract(tree)["w"].isel(w_dim_0=1).isel(sample=700),
        lambda tree: az.extract(tree.sel(draw=slice(100, None)))["w"].sel(sample=(1, 120)),
        lambda tree: stacked(tree.posterior["w"]).transpose("sample", ...)[[9, 700, 9]],
        lambda tree: tree.posterior["w"].transpose(..., "draw").isel(draw=-1),
        lambda tree: tree.posterior["w"].isel(chain=pairs(1, 0, -1), draw=pairs(7, 300, -1)),
        lambda tree: az.extract(2 * tree.posterior["w"] - 1, num_samples=5, random_seed=0),
        lambda tree: stacked(tree.posterior["w"] * tree.posterior["x"]).isel(sample=[700, 9]),
        lambda tree: np.exp(-tree.posterior["w"]).astype(float).isel(draw=[3, 1]),
        lambda tree: tree.posterior["w"].where(tree.posterior["w"] > 0, 0).isel(draw=5, chain=1),
        lambda tree: (tree.posterior["w"] / np.arange(1, 2001)).isel(draw=-1, w_dim_1=slice(9)),
    ],
)
def test_a_few_draws_cost_a_few_reads(tree, line):
    with bytes_read() as seen:
        found = line(tree).compute()
    assert 0 < sum(seen) < W.nbytes / 20
    xr.testing.assert_identical(found, line(tree.compute()))


def test_a_few_draws_of_an_archive_read_no_chunk_twice(tmp_path):
    w = W.reshape(2, 400, -1)
    write(tmp_path / "run", {"w": w})
    archived = ts.open(ts.archive(tmp_path / "run", tmp_path / "run.zip"))
    assert archived.posterior["w"].data.stored_chunks[0] == 2
    found = az.extract(archived, num_samples=5, random_seed=0)
    with bytes_read() as least:
        archived.posterior["w"].isel(draw=np.unique(found["draw"])).compute()
    with bytes_read() as seen:
        found.load()
    assert 0 < sum(seen) <= sum(least)
    assert_array_equal(found.T, w[found["chain"], found["draw"]])


def test_a_few_predictions_run_the_model_on_a_few_blocks(tree):
    calls = []

    def doubled(_, draw):
        calls.append(1)
        return {"y": 2 * draw["w"]}

    lazy = ts.predict(tree, doubled, backend="numpy", memory="4MB")
    found = stacked(lazy["y"]).isel(sample=[700, 3]).values
    assert_array_equal(np.moveaxis(found, -1, 0), 2 * W[[1, 0], [300, 3]])
    assert len(calls) < 100


@given(st.data())
def test_any_index_of_a_stacked_array_is_numpys(tree, data):
    lazy, values = tree.posterior["w"].data[..., :200], W[..., :200]
    if data.draw(st.booleans()):
        lazy, values = (np.maximum(1 - x[:, :1], x) * W[0, 0, :, :1] for x in (lazy, values))
    order = data.draw(st.permutations(range(4)))
    lazy, values = lazy.transpose(order), values.transpose(order)
    if data.draw(st.booleans()):
        shape = *values.shape[:2], -1
        lazy, values = np.reshape(lazy, shape), values.reshape(shape)
        order = data.draw(st.permutations(range(3)))
        lazy, values = lazy.transpose(order), values.transpose(order)
    key = [data.draw(st.integers(-size, size - 1) | st.slices(size)) for size in values.shape]
    axis = data.draw(st.integers(0, values.ndim))
    if axis < values.ndim:
        places = st.integers(0, values.shape[axis] - 1)
        key[axis] = np.array(data.draw(st.lists(places, max_size=5)), int)
    for axis in reversed(range(values.ndim)):
        values = values[*[slice(None)] * axis, key[axis]]
    assert_array_equal(lazy[tuple(key)].compute(), values, strict=True)


def test_an_assignment_is_not_read_past(tree):
    source = tree.posterior["w"].data.copy()
    before, changed = source.transpose(3, 2, 1, 0), source.transpose(3, 2, 1, 0)
    doubled = 2 * source
    changed[0] = 7
    source[0] = 8
    assert changed[0, 0, 0, 0].compute() == 7 and before[0, 0, 0, 0].compute() == W[0, 0, 0, 0]
    assert doubled[0, 0, 0, 0].compute() == 2 * W[0, 0, 0, 0]


def test_a_part_of_a_long_computation_is_not_built_over_and_over(tree):
    lazy = tree.posterior["w"].data
    for _ in range(40):
        lazy = (lazy + lazy) / 2
    assert lazy[1, 2, 0, 3].compute() == W[1, 2, 0, 3]


@pytest.mark.parametrize(
    "line",
    [
        lambda group: (group["x"] > 0).mean(),
        lambda group: group["x"].isel(chain=1, draw=3),
        lambda group: group["x"].quantile([0.1, 0.9], "draw"),
        lambda group: group["x"].where(group["x"] > 0).std("draw") * np.array([1, 2]),
        lambda group: group["w"].isel(w_dim_1=0).mean(("chain", "draw")),
        lambda group: group.to_dataset().max(),
    ],
)
def test_a_small_result_prints_as_if_it_were_loaded(tree, line):
    assert repr(line(tree.posterior)) == repr(line(tree.posterior).compute())


def test_a_print_reads_no_run_and_nothing_large_and_runs_no_model(tree, tmp_path):
    small, calls = write(tmp_path, {"x": np.ones((1, 4))}), []
    lazy = ts.predict(small, lambda _, draw: calls.append(1) or draw, backend="numpy")
    calls.clear()
    with bytes_read() as seen, dask.config.set({"tracestore.print-limit": "1MB"}):
        assert "compute()" not in repr(small) + repr(tree) + small._repr_html_()
        assert "compute()" in repr(tree.posterior["w"].mean())
        assert "compute()" in repr(tree.posterior["w"][:, :, :, ::500].mean())  # by its chunks
        assert "compute()" in repr(lazy["x"].mean())
        assert "dask.array" in repr(xr.DataArray(da.ones(3)).sum())
    assert not seen and not calls


def test_a_print_of_what_cannot_be_read_does_not_raise(tmp_path):
    mean = write(tmp_path, {"x": np.ones((1, 4))}).posterior["x"].mean()
    (tmp_path / "posterior/x/c.0.0").unlink()
    assert "dask.array" in repr(mean)


@pytest.mark.parametrize("chunks", [10**12, 10**30, {"x": (10**12, 3)}, (1, 10**12, 1)])
def test_chunks_past_any_memory_are_refused_before_a_run_exists(tmp_path, chunks):
    with pytest.raises(InvalidInputError, match=r"'x' .* more than this machine has"):
        write(tmp_path, {"x": np.ones((2, 5, 3))}, chunks=chunks)
    assert write(tmp_path, {"x": np.ones((2, 5, 3))}).posterior["x"].shape == (2, 5, 3)


def test_results_past_any_memory_are_refused(tmp_path):
    tree = write(tmp_path, {"x": np.ones((2, 5))}, {"log_weight": np.zeros((2, 5))})
    with pytest.raises(InvalidInputError, match="more than this machine has"):
        ts.resample(tree, 10**11)
    with pytest.raises(InvalidInputError, match="more than this machine has"):
        ts.predict(tree, lambda _, draw: draw["x"].repeat(10**6)[:, None].repeat(10**6, 1))
    with pytest.raises(InvalidInputError, match="more than this machine has"):
        ts.open(tmp_path, chains=range(10**12))
    with pytest.raises(InvalidInputError, match="more than this machine has"):
        ts.summary(tree, coords={"draw": range(10**12)})
    for coords in {"draw": range(10**12)}, {"arm": range(10**30)}:
        with pytest.raises(InvalidInputError, match="more than this machine has"):
            ts.ZarrTrace(tmp_path / "other", coords=coords)
