import threading
import time

import dask
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import tracestore as ts
from tests.stats.examples import write
from tests.support import bytes_read, compiles, peak_allocation, require, run_python
from tracestore.errors import InvalidInputError, RunExistsError, TraceWarning

X = np.linspace(-1, 1, 5000, dtype=np.float32)


@pytest.fixture
def tree(tmp_path):
    rng = np.random.default_rng(0)
    w, unused = (rng.normal(size=(2, 60, n)).astype(np.float32) for n in (2, 3000))
    with ts.ZarrTrace(tmp_path, chains=2).writer(range(2)) as writer:
        writer.extend({"net": [{"w": w}], "unused": unused})
    return ts.open(tmp_path)


def line(key, draw, x=X):
    mean = draw["net"][0]["w"][0] + draw["net"][0]["w"][1] * x
    is_numpy = isinstance(key, np.random.Generator)
    return {
        "mean": mean,
        "y": mean + (key.normal(size=x.shape) if is_numpy else jax.random.normal(key, x.shape)),
    }


@pytest.mark.parametrize("backend", ["jax", "numpy"])
@pytest.mark.parametrize("observations", [None, X], ids=["whole", "tiled"])
def test_values_depend_on_the_seed_chain_and_draw_alone(tree, backend, observations):
    def predict(data=tree, random_seed=0, **options):
        return ts.predict(
            data,
            line,
            random_seed=random_seed,
            observations=observations,
            backend=backend,
            **options,
        )

    whole, w = predict().compute(), tree.posterior["net.0.w"].values
    assert_allclose(whole["mean"], w[..., :1] + w[..., 1:] * X, atol=1e-6)
    noise = (whole["y"].values - whole["mean"].values).reshape(120, -1)
    assert abs(noise.std() - 1) < 0.01
    assert abs(np.corrcoef(noise) - np.eye(120)).max() < 0.08
    assert abs(np.corrcoef(noise[:, :1667].ravel(), noise[:, 1667:3334].ravel())[0, 1]) < 0.02
    for memory in ("1kB", "2MB"):
        xr.testing.assert_identical(predict(memory=memory), whole)
    part = {"chain": [1], "draw": slice(7, 50, 9)}
    xr.testing.assert_identical(predict(tree.isel(part).compute()), whole.isel(part))
    assert not predict(random_seed=1)["y"].equals(whole["y"])


def test_only_what_is_asked_for_is_run_read_and_compiled(tree):
    calls = []

    def counted(key, draw):
        jax.debug.callback(lambda: calls.append(1))
        return line(key, draw)

    with compiles() as seen, bytes_read() as reads:
        lazy = ts.predict(tree, counted, random_seed=0, memory="3MB")
        assert (calls, seen, sum(reads)) == ([], [], 0)
        lazy.isel(chain=0, draw=3).compute()
        assert len(calls) == lazy["y"].chunks[1][0] < 60
        lazy.compute()
    assert len(seen) == 1
    assert sum(reads) < tree.posterior["unused"].nbytes / 20
    ts.predict(tree, line, memory="3MB").compute()
    with compiles() as seen:
        ts.predict(tree, lambda *given: line(*given), memory="3MB").compute()
    assert not seen


@pytest.mark.parametrize("is_split", [True, False])
def test_statistics_per_observation_compute_each_value_once_within_memory(tmp_path, is_split):
    tree = write(tmp_path, {"m": np.random.default_rng(0).normal(size=(2, 100))})
    x, made = np.linspace(0, 1, 40_000), []

    def density(_, draw, x=x):
        made.append(len(x))
        return {"y": -0.5 * (x - 0.1 * draw["m"]) ** 2}

    lazy = ts.predict(
        tree, density, observations=x if is_split else None, backend="numpy", memory="8MB"
    )
    ts.loo(lazy.isel({lazy["y"].dims[2]: slice(2)}))
    made.clear()
    found = []
    assert peak_allocation(lambda: found.append(ts.loo(lazy, memory="30MB"))) < 40e6 < lazy.nbytes
    assert sum(made) == lazy["y"].size
    assert_allclose(found[0].elpd_i, ts.loo(lazy.compute()).elpd_i)


def test_labels_and_bad_functions(tree):
    coords = {"x": X}
    lazy = ts.predict(tree, line, observations=X, dims={"y": ["x"]}, coords=coords)
    assert (lazy["y"].dims[2], lazy["mean"].dims[2]) == ("x", "observation")
    assert_array_equal(lazy["x"], X)
    with pytest.raises(InvalidInputError, match=r"'total' has shape \(\)"):
        ts.predict(tree, lambda key, draw, x: {"total": jnp.sum(x)}, observations=X)
    with pytest.raises(InvalidInputError, match="one length"):
        ts.predict(tree, line, observations=(X, X[1:]))
    with pytest.raises(InvalidInputError, match="at first it was"):
        ts.predict(
            tree, lambda rng, draw: np.ones(rng.integers(9)), backend="numpy", random_seed=0
        ).compute()


def test_save_is_whole_or_absent_and_replaces_only_on_request(tree, tmp_path):
    lazy = ts.predict(tree, line, random_seed=0, memory="2MB")

    def failing(block, block_id=None):
        return 1 // (block_id != (1, 1, 0)) * block

    broken = lazy.assign(y=lazy["y"].copy(data=lazy["y"].data.map_blocks(failing, dtype="f4")))
    with pytest.raises(ZeroDivisionError):
        ts.save(tmp_path, "posterior_predictive", broken)
    assert "posterior_predictive" not in ts.open(tmp_path).children
    ts.save(tmp_path, "posterior_predictive", lazy)
    with pytest.raises(RunExistsError, match="overwrite=True"):
        ts.save(tmp_path, "posterior_predictive", lazy + 1)
    with pytest.raises(ZeroDivisionError):
        ts.save(tmp_path, "posterior_predictive", broken + 1, overwrite=True)
    xr.testing.assert_identical(ts.open(tmp_path)["posterior_predictive"].to_dataset(), lazy)
    ts.save(tmp_path, "posterior_predictive", lazy[["y"]] + 1, overwrite=True)
    plain = xr.open_datatree(tmp_path, engine="zarr")["posterior_predictive"].to_dataset()
    xr.testing.assert_equal(plain, lazy[["y"]] + 1)
    with pytest.raises(InvalidInputError, match="own draws"):
        ts.save(tmp_path, "posterior", lazy)
    assert ts.verify(tmp_path).ok


def test_a_failed_save_leaves_no_task_writing(tree, tmp_path):
    both_run, ended = threading.Barrier(2), threading.Event()

    def make(block, block_id=None):
        both_run.wait(60)
        if block_id == (0,):
            raise ZeroDivisionError
        time.sleep(0.3)
        ended.set()
        return block

    values = da.zeros(2**21, chunks=2**20).map_blocks(make, meta=np.empty(0))
    with dask.config.set(num_workers=2), pytest.raises(ZeroDivisionError):
        ts.save(tmp_path, "extra", xr.Dataset({"y": ("i", values)}))
    assert ended.is_set() and not list(tmp_path.glob("_tracestore/incoming/*/*"))


def test_save_stays_within_its_budget(tree, tmp_path):
    values = da.random.default_rng(0).random((2, 60, 200_000), chunks=(1, 1, -1))
    data = xr.Dataset({"y": (("chain", "draw", "i"), values)})
    assert peak_allocation(ts.save, tmp_path, "large", data, memory="24MB") < 24e6 < data.nbytes / 7


def test_weighted_draws_are_marked_and_resampled(tmp_path):
    import arviz as az

    x = np.random.default_rng(0).uniform(-5, 7, (2, 20_000))
    tree = write(tmp_path, {"x": x}, {"log_weight": -0.5 * (x - 1) ** 2})
    doubled = ts.predict(tree, lambda key, draw: 2 * draw["x"], group="weighted_posterior")
    for analyse in (ts.mcse, ts.ess, az.summary):
        for data in (tree.weighted_posterior.to_dataset(), doubled):
            with pytest.raises(InvalidInputError, match=r"ts\.resample"):
                analyse(data)
    equal = ts.resample(tree, random_seed=0)
    assert equal.posterior["x"].chunks
    assert_allclose(ts.summary(equal).loc["x", ["mean", "sd"]], [1, 1], atol=0.03)
    with pytest.raises(InvalidInputError, match="no weights"):
        ts.resample(equal)


def test_resampling_matches_groups_by_label_and_leaves_out_partial_ones(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 40))
    tree = write(tmp_path, {"x": x}, {"log_weight": x})
    whole, tree = (
        tree.weighted_posterior.to_dataset(),
        tree.drop_nodes(["posterior", "sample_stats", "weighted_sample_stats"]),
    )
    tree["weighted_posterior"] = whole.isel(draw=slice(10, None))
    tree["longer"] = whole
    tree["shuffled"] = whole.isel(chain=[1, 0], draw=slice(None, 9, -1))
    tree["thinned"] = whole.isel(draw=slice(None, None, 2))
    tree["shifted"] = whole.isel(draw=slice(30))
    tree["prior"] = whole.isel(draw=slice(5))
    with pytest.warns(TraceWarning) as caught:
        equal = ts.resample(tree, 25, random_seed=0)
    assert [str(each.message).split("'")[1] for each in caught] == ["thinned", "shifted"]
    assert set(equal.children) == {"posterior", "longer", "shuffled", "prior"}
    for name in ("longer", "shuffled"):
        xr.testing.assert_equal(equal[name]["x"], equal.posterior["x"])
    xr.testing.assert_equal(equal["prior"]["x"], tree["prior"]["x"])


@pytest.mark.parametrize("backend", ["jax", "numpy"])
def test_predictions_carry_the_encoding_of_the_draw_coordinate(tmp_path, backend):
    tree = write(tmp_path, {"x": np.ones((2, 5))})
    tree.posterior.variables["draw"].encoding["origin"] = "these draws"
    made = ts.predict(tree, lambda _, draw: draw["x"], backend=backend)
    assert made["draw"].encoding["origin"] == made["x"]["draw"].encoding["origin"] == "these draws"
    made["draw"].encoding.clear()
    assert tree.posterior["draw"].encoding["origin"] == "these draws"


def test_the_numpy_backend_never_loads_jax():
    code = """
        import sys, numpy as np, tracestore as ts, xarray as xr
        import tracestore.predictive.splitting
        draws = xr.Dataset({"a": (("chain", "draw"), np.ones((1, 3)))})
        fn = lambda _, draw, rows: draw["a"] * rows["x"]
        made = ts.predict(draws, fn, observations={"x": np.arange(4)}, backend="numpy")
        print(made["x"].values.sum(), "jaxlib" in sys.modules)  # ArviZ leaves a stub for "jax"
    """
    assert run_python(code).split() == ["18.0", "False"]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_draws_in_batches_give_the_same_bits_at_any_budget_and_in_any_selection(tmp_path, platform):
    if jax.default_backend() != platform:
        pytest.skip(f"JAX does not run on a {platform}")
    rng = np.random.default_rng(0)
    b, x = rng.standard_normal((2, 70, 37), "f4"), rng.standard_normal((301, 37), "f4")
    tree = write(tmp_path, {"b": b})

    def predict(data=tree, **options):
        def fn(key, draw, rows):
            mean = jnp.dot(rows, draw["b"], precision="highest")
            return {"mean": mean, "y": jnp.tanh(mean) + jax.random.normal(key, mean.shape)}

        return ts.predict(data, fn, observations=x, batch_size=128, random_seed=0, **options)

    whole, part = predict().compute(), {"chain": [1], "draw": slice(7, 60, 9)}
    assert_allclose(whole["mean"], b @ x.T, atol=1e-4)
    xr.testing.assert_identical(predict(tree.isel(part)), whole.isel(part))
    xr.testing.assert_identical(small := predict(memory="100kB"), whole)
    for lazy in (predict(), small):
        expected = whole["y"].values.mean((0, 1), float).astype("f4")
        assert_array_equal(lazy.mean(("chain", "draw"))["y"], expected)


@pytest.mark.parametrize("backend", ["jax", "numpy"])
def test_a_mean_over_draws_holds_no_block_and_skips_nan(tmp_path, backend):
    m = np.arange(400, dtype="f4").reshape(2, 200)
    lazy = ts.predict(write(tmp_path / "a", {"m": m}), lambda _, d: d["m"] + X, backend=backend)
    assert_allclose(lazy["x"].mean(("chain", "draw")), 199.5 + X, rtol=1e-6)
    assert peak_allocation(lazy["x"].mean(("chain", "draw")).compute) < lazy.nbytes / 8
    lazy["x"].data[0] = 0
    assert_allclose(lazy["x"].mean(("chain", "draw")), (299.5 + X) / 2, rtol=1e-6)
    m[1] = np.nan
    lazy = ts.predict(write(tmp_path / "b", {"m": m}), lambda _, d: d["m"], backend=backend)["x"]
    assert lazy.mean().values == 99.5 and np.isnan(lazy.mean(skipna=False))


@pytest.mark.parametrize("backend", ["jax", "numpy"])
def test_a_mean_over_many_batches_takes_all_chains_at_once_and_skips_nan(tmp_path, backend):
    m = np.random.default_rng(0).standard_normal((4, 30), "f4")
    m[1, 5:] = np.nan
    x = np.arange(4100, dtype="f4")

    def fn(_, draw, rows):
        return draw["m"] + rows

    with dask.config.set(num_workers=2):
        options = {"observations": x, "batch_size": 512, "backend": backend, "memory": "1MB"}
        lazy = ts.predict(write(tmp_path, {"m": m}), fn, **options)["x"]
    mean = lazy.mean(("chain", "draw"))
    assert len(dict(mean.data.dask)) < lazy.data.npartitions * 2
    assert_allclose(mean, np.nanmean(m) + x, atol=1e-3)
    assert np.isnan(lazy.mean(("chain", "draw"), skipna=False)).all()


COUNTING = """
def function(rng, draw):
    global calls
    calls += 1
    return {"y": draw["x"] * rows}

class Job:
    def __call__(self, rng, draw):
        self.last = draw["x"] * self.rows
        return {"y": self.last}
"""


@pytest.mark.parametrize("kind", ["global", "attribute"])
def test_a_variable_that_could_not_be_kept_is_refused_once_it_is_another(tmp_path, kind):
    with ts.ZarrTrace(tmp_path).writer() as writer:
        writer.extend({"x": [1.0, 2.0]})
    script = {"__name__": "__main__", "calls": 0}
    exec(COUNTING, script)
    function = script["function"] if kind == "global" else script["Job"]()
    lazy = []
    for rows in np.arange(4.0).reshape(2, 2):
        (script if kind == "global" else vars(function))["rows"] = rows
        lazy.append(ts.predict(tmp_path, function, backend="numpy")["y"])
    assert lazy[1].values.tolist() == [[[2, 3], [4, 6]]]
    with pytest.raises(ts.TraceError, match="'rows' has changed since"):
        lazy[0].load()


@pytest.mark.parametrize("values", [2460000.5 + np.arange(8) / 100, 3 * 10**9 + np.arange(8)])
def test_what_32_bits_would_spoil_is_refused_and_right_in_64(tmp_path, values):
    with ts.ZarrTrace(tmp_path).writer() as writer:
        writer.extend({"date": values, "x": np.ones(8)})

    def of_draws():
        return ts.predict(tmp_path, lambda _, draw: draw["date"] - values[0].astype(float))["x"]

    for lazy in (
        of_draws,
        lambda: ts.predict(tmp_path, lambda _, draw, x: draw["x"] * x, observations=values),
        lambda: ts.predict(tmp_path, lambda _, draw, x: draw["x"] * x, args=[values]),
    ):
        with pytest.raises(ts.TraceError, match="cannot hold"):
            lazy().load()
    with jax.enable_x64(True):
        wide = of_draws()
    assert (wide.values[0] == values - values[0]).all()


@pytest.mark.parametrize("memory", ["256MB", "100kB", "10kB"])
def test_whether_32_bits_will_do_depends_on_no_budget(tmp_path, memory):
    steps, wide = np.arange(40.0).reshape(2, 20), np.zeros((2, 20, 1024), "f4")
    tree = write(tmp_path, {"fits": 1e6 + steps, "spoilt": 1e6 + steps / 100, "wide": wide})

    def predict(name):
        return ts.predict(tree, lambda _, d: d[name] + d["wide"], memory=memory)["x"].values

    assert_array_equal(predict("fits")[..., 0], 1e6 + steps)
    with pytest.raises(ts.TraceError, match="cannot hold"):
        predict("spoilt")


@pytest.mark.parametrize("backend", ["jax", "numpy", "torch"])
def test_large_observations_that_change_after_the_call_are_refused(tmp_path, backend):
    x = np.ones((6151, 1024), "f4")
    given = require("torch").from_numpy(x) if backend == "torch" else x[:, ::-1]
    tree = write(tmp_path, {"b": np.ones((1, 3, 1024), "f4")})
    lazy = ts.predict(tree, lambda _, d, x: x @ d["b"], observations=given, backend=backend)["x"]
    assert (lazy.values == 1024).all()
    x[5, 7] = 2
    for result in (lazy, lazy.mean(("chain", "draw"))):
        with pytest.raises(ts.TraceError, match="observations have changed"):
            result.compute()
