"""The public functions beside ArviZ's, and beside figures from R and Stan."""

import json
import warnings
from functools import partial

import arviz as az
import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.callbacks import Callback
from numpy.testing import assert_allclose

import tracestore as ts
from tests.stats import regression
from tests.stats.examples import autoregressive, write
from tests.support import bytes_read, peak_allocation, shared_data
from tracestore.errors import InvalidInputError, TraceWarning


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    regression.store(folder := tmp_path_factory.mktemp("results") / "run")
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    x = np.random.default_rng(0).standard_normal((2, 200, 60_000), np.float32)
    write(folder := tmp_path_factory.mktemp("wide"), {"x": x}, chunks={"x": (50, 500)})
    ts.save(folder, "log_likelihood", -0.1 * ts.open(folder).posterior.dataset ** 2, memory="8MB")
    return folder


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"kind": kind}
            for kind in ("all", "stats", "diagnostics", "all_median", "mc_diagnostics")
        ),
        {"ci_kind": "hdi", "ci_prob": 0.5, "round_to": 2},
        {"var_names": "~mu", "coords": {"side": ["right"]}, "round_to": "3g"},
        {"var_names": "m", "filter_vars": "like", "fmt": "long", "round_to": "none"},
        {"group": "prior", "sample_dims": "draw", "kind": "stats"},
    ],
    ids=str,
)
def test_summary_is_arvizs(path, options):
    ours, theirs = ts.summary(path, **options), az.summary(ts.open(path).compute(), **options)
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-5)
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("method", ["rank", "split", "identity"])
def test_a_constant_has_no_rhat(method):
    constants = np.broadcast_to(np.random.default_rng(0).normal(size=50), (3, 20, 50))
    assert np.isnan(ts.rhat(constants, method=method)).all()


def test_rcparams_and_return_types(path):
    az.rcParams.update({"stats.ci_prob": 0.7, "stats.ci_kind": "hdi"})
    tree = ts.open(path).compute()
    xr.testing.assert_allclose(ts.summary(tree, fmt="xarray"), az.summary(tree, fmt="xarray"))
    for name in ("rhat", "ess", "mcse"):
        for data in (tree, tree.posterior.to_dataset(), tree.posterior["b"]):
            xr.testing.assert_allclose(getattr(ts, name)(data), getattr(az, name)(data))
        values = tree.posterior["b"].values
        assert_allclose(getattr(ts, name)(values), getattr(az, name)(values))


def test_other_tools_files(path, tmp_path):
    posterior = xr.DataTree.from_dict(
        {"posterior": ts.open(path).posterior.to_dataset().compute().drop_attrs()}
    )
    posterior.to_netcdf(tmp_path / "a.nc")
    posterior.to_zarr(tmp_path / "a.zarr", zarr_format=2)
    for data in (
        tmp_path / "a.nc",
        tmp_path / "a.zarr",
        posterior.chunk(draw=7),
        posterior.chunk(draw=7, time=5),
    ):
        found, expected = ts.summary(data, memory="30kB"), ts.summary(path)
        pd.testing.assert_frame_equal(found, expected, check_like=True)
    with pytest.raises(FileNotFoundError):
        ts.summary(tmp_path / "absent")


@pytest.mark.filterwarnings("ignore")
def test_loo_is_arvizs_and_can_be_compared(path):
    ours = {name: ts.loo(path, var_name=name) for name in "yn"}
    theirs = {name: az.loo(ts.open(path).compute(), var_name=name) for name in "yn"}
    assert ours["y"].log_weights.chunks is not None
    xr.testing.assert_allclose(ours["y"].log_weights, theirs["y"].log_weights, rtol=1e-5, atol=1e-5)
    assert_allclose(ours["y"].pareto_k, theirs["y"].pareto_k, rtol=1e-6)
    pd.testing.assert_frame_equal(az.compare(ours), az.compare(theirs), rtol=1e-6)
    with pytest.raises(InvalidInputError, match="var_name"):
        ts.loo(path)


@pytest.mark.filterwarnings(
    "ignore:Estimated shape", "error::tracestore.errors.TraceWarning", "ignore:.*which takes back"
)
@pytest.mark.parametrize("change", ["extended", "taken back", "of one chain", "of some draws"])
def test_loo_warns_of_a_log_likelihood_of_other_draws(tmp_path, change):
    def add(draws, state=None):
        with ts.ZarrTrace(tmp_path, chains=2, resume=True).writer(range(2)) as writer:
            writer.extend({"x": rng.normal(size=(2, draws, 3))})
            writer.commit(state)

    def save(**part):
        with warnings.catch_warnings(action="ignore"):
            x = ts.open(tmp_path).posterior["x"].isel(part)
        ts.save(tmp_path, "log_likelihood", -0.01 * x**2, overwrite=True)

    rng = np.random.default_rng(0)
    add(100, state=None if change == "extended" else 0)
    add(100)
    save(**{"of one chain": {"chain": [1]}, "of some draws": {"draw": slice(150)}}.get(change, {}))
    if not change.startswith("of"):
        add(100)
    with pytest.warns(TraceWarning) as from_path:
        ts.loo(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        tree = ts.open(tmp_path)
    with pytest.warns(TraceWarning) as from_tree:  # for whoever missed the warning on opening
        ts.loo(tree)
    for said in (from_path, from_tree):
        assert any("log-likelihood is not that of this" in str(each.message) for each in said)
    save()
    assert ts.loo(tmp_path).n_samples == 2 * tree.posterior.sizes["draw"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    ["ts.summary", "ts.diagnose", "ts.loo", "az.summary", "az.rhat", "az.ess", "az.hdi", "az.loo"],
)
def test_reductions_stay_within_the_budget(wide, name):
    function, tree = getattr({"ts": ts, "az": az}[name[:2]], name[3:]), ts.open(wide)
    if name == "az.summary":  # to format or round, ArviZ makes a Python object of every cell
        function = partial(function, fmt="xarray", round_to="none")
    function(tree.isel(x_dim_0=slice(200)))
    with dask.config.set({"tracestore.memory": "30MB"}):
        assert peak_allocation(function, tree) < 45e6 < tree.posterior.nbytes / 2


def test_each_byte_is_read_once_in_few_tasks_and_a_selection_reads_less(wide):
    stored, tasks = sum(file.stat().st_size for file in wide.glob("posterior/x/c.*")), []
    tree = ts.open(wide)
    with bytes_read() as reads, Callback(pretask=lambda key, *_: tasks.append(key)):
        ts.summary(tree)
    assert stored <= sum(reads) < 1.01 * stored
    assert len(tasks) < 480 / 4  # the number of stored chunks
    with bytes_read() as reads:
        ts.summary(tree, coords={"x_dim_0": [7, 8]})
    assert sum(reads) < stored / 100


@pytest.mark.parametrize("megabytes", [14, 20, 27, 40, 70])
def test_no_chunk_is_made_twice_at_a_budget_that_holds_a_column_of_them(megabytes):
    made = []

    def chunk(blank):
        made.append(blank.size)
        return np.random.default_rng(0).normal(size=blank.shape)

    blank = dask.array.empty((2, 100, 12_000), chunks=(1, 50, 2000))  # a column is 3.2 MB
    lazy = xr.DataArray(blank.map_blocks(chunk, meta=blank._meta), dims=("chain", "draw", "x"))
    ts.ess(lazy.isel(x=slice(2)))
    made.clear()
    assert peak_allocation(ts.ess, lazy, memory=f"{megabytes}MB") < megabytes * 1e6
    assert sum(made) == lazy.size


def test_the_measures_of_a_short_wide_run_fit_the_budget(tmp_path):
    tree = write(tmp_path, {"x": np.random.default_rng(0).standard_normal((1, 8, 400_000), "f4")})
    ts.summary(tree, coords={"x_dim_0": [0]})
    found = []
    peak = peak_allocation(lambda: found.append(ts.summary(tree, fmt="xarray", memory="32MB")))
    assert peak - found[0].nbytes < 32e6


def test_the_plugin_leaves_in_memory_calls_alone(path):
    az.rcParams["stats.module"] = "base"
    tree = az.from_dict({"posterior": {"x": np.random.default_rng(0).normal(size=(2, 50, 3))}})
    before = az.summary(tree, kind="all_median")
    ts.open(path)
    assert az.rcParams["stats.module"] != "base"
    pd.testing.assert_frame_equal(az.summary(tree, kind="all_median"), before, check_exact=True)


def test_diagnose_finds_each_kind_of_trouble(tmp_path):
    rng = np.random.default_rng(0)
    x, energy = rng.normal(size=(4, 1000, 5)), rng.normal(size=(4, 1000))
    assert ts.diagnose(write(tmp_path / "good", {"x": x}, {"energy": energy})).ok
    x[0, :, 1] += 3
    x[2, :, 2], x[3, 5, 3], x[..., 4] = 0.5, np.nan, 1
    energy[1] = autoregressive(rng, (1, 1000), 0.99)
    flags = np.arange(4000).reshape(4, 1000) < 7
    stats = {"energy": energy, "diverging": flags, "reached_max_treedepth": flags[::-1]}
    found = ts.diagnose(
        write(tmp_path / "bad", {"x": x}, stats, dims={"x": ["i"]}, coords={"i": list("abcde")})
    )
    assert not found.ok and set(found.worst.index[:3]) == {"x[b]", "x[c]", "x[d]"}
    assert (found.stuck_chains, found.non_finite_chains) == ({2: 1}, {3: 1})
    assert (found.divergences[0], found.max_treedepth[3]) == (7, 7)
    assert found.variables.loc["x", ["high_rhat", "non_finite", "constant"]].tolist() == [2, 1, 1]
    assert_allclose(list(found.bfmi.values()), az.bfmi(energy), rtol=2e-3)
    assert "E-BFMI is below 0.3 in chain 1" in str(found)
    json.dumps(found.to_dict(), allow_nan=False)


def test_posteriordbs_figures(tmp_path):
    for name, figures in json.loads(
        shared_data("posteriordb", "expected.json").read_text()
    ).items():
        tree = ts.convert(shared_data("posteriordb", f"{name}.json.zip"), tmp_path / name)
        expected, found = pd.DataFrame(figures).T, ts.summary(tree)
        tails = ts.ess(tree, method="tail", prob=(0.05, 0.95)).data_vars.values()
        found["ess_tail"] = np.concatenate([tail.values.ravel() for tail in tails])
        for column, tolerance in (("ess_bulk", 1e-9), ("ess_tail", 1e-9), ("r_hat", 1e-5)):
            assert_allclose(found.loc[expected.index, column], expected[column], rtol=tolerance)


def test_the_figures_of_r_posterior():
    folder = shared_data("arviz", "stan_diagnostics")
    expected = pd.read_csv(folder / "reference_posterior.csv", index_col=0)
    draws = np.stack(
        [pd.read_csv(file, comment="#")[expected.index] for file in sorted(folder.glob("blocker*"))]
    )
    for column in expected:
        name, _, method = column.partition("_")
        options = {"method": {"raw": "identity"}.get(method, method)}
        if method.startswith("quantile"):
            options = {"method": "quantile", "prob": int(method[-2:]) / 100}
        options |= {"prob": (0.05, 0.95)} if method == "tail" else {}
        assert_allclose(
            getattr(ts, name)(draws, **options),
            expected[column],
            rtol=6e-5 if name == "rhat" else 1e-6,
            err_msg=column,
        )
