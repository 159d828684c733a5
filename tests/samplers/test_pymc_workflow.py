"""PyMC's own calls through our imports: the same results, and all of them in the run."""

import inspect
import json
import shutil
import sys
import warnings
from contextlib import contextmanager

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tracestore as ts
from tests.samplers.test_pymc import CLOCKS
from tests.samplers.test_pymc_resume import files
from tests.stats.examples import write
from tests.support import peak_allocation, require, run_python
from tracestore.errors import InvalidInputError, RunExistsError, TraceWarning

pm, ours = require("pymc"), require("tracestore.samplers.pymc")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tracestore.TraceWarning")]

X = np.linspace(-1, 1, 12)
Y = 1 + 2 * X + np.random.default_rng(0).normal(0, 0.5, 12)
NEW = {"new_data": {"x": [2.0, 3.0], "data": [0.0, 0.0]}, "coords": {"row": ["p", "q"]}}
SHORT = {"tune": 100, "chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
SHORT |= {"compute_convergence_checks": False, "nuts_sampler": "pymc"}
CALLS = [
    "sample",
    "compute_log_likelihood",
    "sample_posterior_predictive",
    "sample_prior_predictive",
]


def regression(power=1):
    with pm.Model(coords={"row": np.arange(12)}, model=None) as model:
        x, data = pm.Data("x", X, dims="row"), pm.Data("data", Y, dims="row")
        mu = pm.Deterministic("mu", pm.Normal("a") + pm.Normal("b", 0, 3) * x**power, dims="row")
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=data, dims="row")
    return model


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("fitted") / "run", regression()
    ours.sample(40, model=model, trace=ts.ZarrTrace(path), **SHORT)
    return path, model


@pytest.fixture
def path(fitted, tmp_path):
    return shutil.copytree(fitted[0], tmp_path / "run")


@pytest.fixture
def model(fitted):
    with fitted[1] as model:
        yield model
        pm.set_data({"x": X, "data": Y}, coords={"row": np.arange(12)})


@pytest.fixture
def idata(path, model):
    return ts.open(path)


@contextmanager
def not_stored(path, reason):
    before = files(path)
    with pytest.warns(TraceWarning) as seen:
        yield
    assert any(f"not stored in {path}: {reason}" in str(each.message) for each in seen)
    assert files(path) == before


@pytest.mark.parametrize("name", CALLS)
def test_signatures_are_pymcs(name):
    def described(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert described(ours) == described(pm)


def script(calls, trace):
    fits = {}
    for name, power in [("line", 1), ("curve", 2)]:
        with regression(power):
            prior = calls.sample_prior_predictive(300, random_seed=0)
            fits[name] = idata = calls.sample(150, trace=trace(name), **SHORT)
            idata.update(prior)
            calls.compute_log_likelihood(idata)
            calls.sample_posterior_predictive(idata, extend_inferencedata=True, random_seed=1)
            pm.set_data(**NEW)
            options = {"predictions": True, "extend_inferencedata": True, "random_seed": 2}
            calls.sample_posterior_predictive(idata, var_names=["mu", "y"], **options)
    for plot in (az.plot_ppc_dist, az.plot_loo_pit, az.plot_prior_posterior):
        assert plot(fits["line"]).viz["figure"].item().axes
    plt.close("all")
    return fits["line"], az.compare(fits, round_to="none")


def test_one_script_with_pymcs_calls_and_with_ours(tmp_path):
    theirs, their_ranking = script(pm, lambda name: None)
    tree, ranking = script(ours, lambda name: ts.ZarrTrace(tmp_path / name))
    assert list(ranking.index) == list(their_ranking.index) == ["line", "curve"]
    assert_allclose(ranking["elpd"], their_ranking["elpd"], rtol=1e-9)
    assert set(tree.children) == set(theirs.children)
    stored = ts.open(tmp_path / "line")
    for group, node in theirs.children.items():
        expected = node.to_dataset().drop_vars(CLOCKS, errors="ignore")
        found = tree[group].to_dataset().drop_vars(CLOCKS, errors="ignore").compute()
        xr.testing.assert_equal(stored[group].dataset[list(found)], found)
        xr.testing.assert_equal(found.coords.to_dataset(), expected.coords.to_dataset())
        assert dict(found.dtypes) == dict(expected.dtypes)
        for name, values in expected.items():
            if group.startswith("prior") or ("predict" in group and name == "y"):
                pairs = (each.values.reshape(300, -1) for each in (found[name], values))
                assert stats.ks_2samp(*pairs).pvalue.min() > 1e-4, (group, name)
            else:
                xr.testing.assert_allclose(found[name], values, rtol=1e-12)
    assert all(tree[group]["y"].chunks for group in ("log_likelihood", "predictions"))
    before = files(tmp_path)
    ts.save(tmp_path / "line", tree)
    assert files(tmp_path) == before
    code = "import json, sys, tracestore as ts; print(json.dumps([*ts.open(sys.argv[1]).children]))"
    assert set(json.loads(run_python(code, tmp_path / "line"))) == {*theirs.children} | {
        "warmup_posterior",
        "warmup_sample_stats",
    }


def test_cells_run_twice(idata, path):
    for _ in range(2):
        assert ours.compute_log_likelihood(idata) is idata
    first = ours.sample_posterior_predictive(idata, extend_inferencedata=True)
    values = first.posterior_predictive["y"].values
    with pytest.warns(UserWarning, match="'posterior_predictive' already, which is replaced"):
        assert ours.sample_posterior_predictive(idata, extend_inferencedata=True) is idata
    assert (idata.posterior_predictive["y"].values != values).all()
    for group in ("log_likelihood", "posterior_predictive"):
        xr.testing.assert_equal(ts.open(path)[group].dataset, idata[group].dataset)


def test_without_extending_the_tree_stays_and_nothing_is_replaced(idata, path):
    groups = set(idata.children)
    first = ours.sample_posterior_predictive(idata)
    density = ours.compute_log_likelihood(idata, extend_inferencedata=False)
    assert set(first.children) == {"posterior_predictive", "observed_data", "constant_data"}
    assert set(idata.children) == groups
    xr.testing.assert_equal(density, ts.open(path).log_likelihood.to_dataset())
    with not_stored(path, "the run has one already"):
        second = ours.sample_posterior_predictive(idata.posterior)
    assert (first.posterior_predictive["y"] != second.posterior_predictive["y"]).all()
    idata.update(second)
    ts.save(path, idata, overwrite=True)
    assert_array_equal(ts.open(path).posterior_predictive["y"], second.posterior_predictive["y"])


def test_a_cut_tree_is_stored_only_where_nothing_fuller_is(idata, path):
    thinned = idata.sel(draw=slice(None, None, 5))
    ours.compute_log_likelihood(thinned)
    assert list(ts.open(path).log_likelihood["draw"]) == list(range(0, 40, 5))
    full = ours.compute_log_likelihood(path).log_likelihood["y"]
    assert full.shape == (2, 40, 12)
    for cut in (thinned, idata.sel(chain=[1])):
        with not_stored(path, "the run has one with draws that this lacks"):
            part = ours.compute_log_likelihood(cut).log_likelihood["y"]
        xr.testing.assert_equal(part, full.sel(chain=part["chain"], draw=part["draw"]))


def test_other_data_are_stored_only_as_predictions(idata, path):
    pm.set_data(**NEW)
    with not_stored(path, "the model's 'y' is not what the run was fitted to"):
        held_out = ours.compute_log_likelihood(idata, extend_inferencedata=False)
    assert held_out["y"].shape == (2, 40, 2)
    with not_stored(path, "the model's 'y' is not what the run was fitted to. For new data"):
        ours.sample_posterior_predictive(idata)
    new = ours.sample_posterior_predictive(idata, predictions=True)
    assert set(new.children) == {"predictions", "predictions_constant_data"}
    pm.set_data({"x": [5.0, 6.0]})
    with not_stored(path, "the run has one already"):
        other = ours.sample_posterior_predictive(idata, predictions=True)
    assert other.predictions["y"].mean() > new.predictions["y"].mean() + 3
    ours.sample_posterior_predictive(idata, predictions=True, extend_inferencedata=True)
    stored = ts.open(path)
    assert stored.predictions_constant_data["x"].values.tolist() == [5, 6]
    assert_array_equal(stored.constant_data["x"], X)


def test_an_archive_and_joined_runs_give_results_that_are_not_stored(idata, path, tmp_path):
    archive = ts.archive(path, tmp_path / "run.zip")
    with pytest.warns(TraceWarning, match="an archive is read-only"):
        expected = ours.compute_log_likelihood(archive).log_likelihood["y"].values
    before = files(path)
    with pytest.warns(TraceWarning, match="the same random_seed"):
        both = ts.concat([idata, archive], dim="chain")
    joined = ours.compute_log_likelihood(both)
    assert_array_equal(joined.log_likelihood["y"], [*expected, *expected])
    assert files(path) == before


def test_other_draws_or_another_model_do_not_pass_for_the_fit(idata, path):
    edited = idata.copy()
    edited.posterior["b"] = 0 * idata.posterior["b"]
    with not_stored(path, "it was made from another 'b'"):
        ours.compute_log_likelihood(edited)
    with not_stored(path, "it was made from another 'a'"):
        ours.sample_posterior_predictive(idata.posterior.to_dataset().compute() + 1)
    with pytest.warns(TraceWarning, match="fitted with another model"):
        ours.compute_log_likelihood(idata, model=(other := regression(power=2)))
    ours.compute_log_likelihood(idata)
    with not_stored(path, "it has one already, and was fitted with another model"):
        ours.compute_log_likelihood(idata, model=other)


def test_a_tree_keeps_the_data_of_its_fit_and_a_run_its_other_densities(idata, path):
    ts.save(path, "log_likelihood", {"z": idata.posterior["a"]})
    assert list(ours.compute_log_likelihood(idata).log_likelihood.data_vars) == ["y"]
    assert list(ts.open(path).log_likelihood.data_vars) == ["z", "y"]
    pm.set_data(**NEW)
    with not_stored(path, "the model's 'y' is not"):
        ours.sample_posterior_predictive(idata, extend_inferencedata=True)
    assert_array_equal(idata.observed_data["y"], Y)


def test_without_a_trace_all_is_pymcs_own(model):
    tree = ours.sample(10, **SHORT)
    assert tree.posterior["a"].chunks is None
    xr.testing.assert_equal(
        ours.sample_posterior_predictive(tree, random_seed=0).posterior_predictive.dataset,
        pm.sample_posterior_predictive(tree, random_seed=0).posterior_predictive.dataset,
    )
    stacked = tree.posterior.dataset.stack(sample=("chain", "draw"))
    drawn = ours.sample_posterior_predictive(stacked, sample_dims=["sample"])
    assert drawn.posterior_predictive["y"].dims == ("sample", "row")
    assert ours.compute_log_likelihood(tree).log_likelihood["y"].shape == (2, 10, 12)


def test_loaded_draws_store_their_results_while_their_run_exists(idata, path):
    loaded = idata.compute()
    ours.compute_log_likelihood(loaded)
    expected = ts.open(path).log_likelihood["y"].values
    shutil.rmtree(path)
    assert_allclose(ours.compute_log_likelihood(loaded).log_likelihood["y"], expected)
    assert not path.exists()


def test_plain_arrays_are_not_stored(idata, path):
    before = files(path)
    drawn = ours.sample_posterior_predictive(idata, return_inferencedata=False)
    prior = ours.sample_prior_predictive(7, var_names=["a", "y"], return_inferencedata=False)
    assert type(drawn["y"]) is np.ndarray and drawn["y"].shape == (2, 40, 12)
    assert {name: x.shape for name, x in prior.items()} == {"a": (7,), "y": (7, 12)}
    assert files(path) == before


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImplicitFreezeWarning")
def test_variables_are_taken_or_drawn_by_pymcs_rules(idata):
    def drawn(tree=idata, **options):
        return ours.sample_posterior_predictive(tree, return_inferencedata=False, **options)

    a, b, mu = (idata.posterior[name].values for name in ("a", "b", "mu"))
    copied = drawn(var_names=["a", "mu"])
    assert (copied["a"] == a).all() and (copied["mu"] == mu).all()
    anew = drawn(var_names=["b", "mu"], sample_vars="b", random_seed=0)
    assert 2.3 < anew["b"].std() < 3.7
    assert_allclose(anew["mu"], a[..., None] + anew["b"][..., None] * X)
    lacking = idata.posterior.to_dataset().drop_vars("b")
    assert_array_equal(drawn(lacking, var_names=["b", "mu"], random_seed=0)["b"], anew["b"])
    pm.set_data({"x": -X})
    assert_allclose(drawn(var_names="mu")["mu"], a[..., None] - b[..., None] * X)
    assert_array_equal(drawn(var_names="mu", freeze_vars="mu")["mu"], mu)


def test_labels_and_another_backend_are_honoured(idata):
    labels = {"dims": {"y": ["day"]}, "coords": {"day": list("abcdefghijkl")}}
    options = {"random_seed": 0, "idata_kwargs": labels}
    y = ours.sample_posterior_predictive(idata, backend="FAST_COMPILE", **options)
    y = y.posterior_predictive["y"]
    assert "".join(y["day"].values) == "abcdefghijkl"
    assert_allclose(y.mean(["chain", "draw"]), 1 + 2 * X, atol=0.6)


@pytest.mark.parametrize(
    ("call", "options", "named"),
    [
        ("compute_log_likelihood", {"var_names": ["a"]}, r"var_names has \['a'\]"),
        ("compute_log_likelihood", {"sample_dims": ["sample"]}, "sample_dims="),
        ("compute_log_likelihood", {"compile_kwargs": {"profile": True}}, "compile_kwargs has"),
        ("sample_posterior_predictive", {"backend": "jax"}, "backend='jax'"),
        ("sample_posterior_predictive", {"idata_kwargs": {"inplace": True}}, "inplace"),
        ("sample_posterior_predictive", {"sample_vars": "x"}, r"sample_vars has \['x'\]"),
        ("sample_posterior_predictive", {"sample_vars": "a", "freeze_vars": "a"}, "freeze_vars"),
        ("sample", {"nuts_sampler": "numpyro", "step_scale": 1}, "nuts_sampler='numpyro'"),
        ("sample", {"keep_warning_stat": True}, "keep_warning_stat"),
        ("sample", {"idata_kwargs": {"sample_dims": ["s"]}}, "sample_dims"),
        ("sample", {"idata_kwargs": {"log_prior": ["y"]}}, "log_prior in idata_kwargs has"),
        ("sample", {"idata_kwargs": {"log_likelihood": True}, "var_names": ["a", "b"]}, "sigma"),
        ("sample", {"trace": "run"}, r"ts.ZarrTrace\('run'\)"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(idata, path, call, options, named):
    before = files(path)
    with pytest.raises(InvalidInputError, match=named):
        if call == "sample":
            ours.sample(**SHORT | {"trace": ts.ZarrTrace(path, overwrite=True)} | options)
        else:
            getattr(ours, call)(idata, **options)
    assert files(path) == before


def test_prior_draws_find_the_run_of_the_same_model(tmp_path):
    with regression():
        first = ours.sample_prior_predictive(5)
        for _ in range(2):
            ours.sample(5, trace=ts.ZarrTrace(tmp_path / "a", overwrite=True), **SHORT)
            xr.testing.assert_equal(ts.open(tmp_path / "a").prior.dataset, first.prior.dataset)
        with not_stored(tmp_path / "a", "the run has one already"):
            ours.sample_prior_predictive(5)
        pm.set_data({"x": -X})
        assert "prior" not in ours.sample(5, trace=ts.ZarrTrace(tmp_path / "b"), **SHORT).children
        pm.set_data({"x": 2 * X})
        ours.sample_prior_predictive(5)
        assert "prior" not in ts.open(tmp_path / "b").children
        pm.set_data({"x": -X})
        after = ours.sample_prior_predictive(5).prior_predictive["y"]
    xr.testing.assert_equal(ts.open(tmp_path / "b").prior_predictive["y"], after)


def test_idata_kwargs_are_stored_by_pymcs_own_sample_and_follow_a_resume(path, model, monkeypatch):
    asked = {"log_likelihood": True, "log_prior": ["sigma"]}

    def resume(draws):
        return pm.sample(draws, trace=ts.ZarrTrace(path, resume=True), idata_kwargs=asked, **SHORT)

    with monkeypatch.context() as patch:
        patch.delattr("pymc.stats.log_density.compute_log_density")  # which would load the draws
        assert resume(40).log_likelihood["y"].shape == (2, 40, 12)
        tree = resume(50)
        resume(50)  # with nothing to do, it leaves the earlier tree's groups readable
    assert asked == {"log_likelihood": True, "log_prior": ["sigma"]}
    assert tree.log_likelihood["y"].chunks
    draws, stored = tree.posterior.dataset.compute(), ts.open(path)
    expected = stats.norm.logpdf(Y, draws["mu"], draws["sigma"].values[..., None])
    assert_allclose(tree.log_likelihood["y"], expected)
    assert list(stored.log_prior) == ["sigma"]
    assert_allclose(stored.log_prior["sigma"], stats.halfnorm.logpdf(draws["sigma"]))


def test_results_are_never_held_whole(tmp_path):
    tree = write(tmp_path, {"m": np.random.default_rng(0).normal(size=(4, 500))})
    with pm.Model():
        pm.Normal("y", pm.Normal("m"), observed=np.zeros(25_000))
        for call in (ours.compute_log_likelihood, ours.sample_posterior_predictive):
            call(tree.isel(draw=[0]), extend_inferencedata=True)  # compiles
            assert peak_allocation(call, tree, extend_inferencedata=True) < 200e6
    assert tree.log_likelihood["y"].nbytes == tree.posterior_predictive["y"].nbytes == 400e6


def test_a_call_that_pymc_refuses_leaves_the_step_as_it_was(tmp_path, model):
    step = pm.DEMetropolis()
    with pytest.raises(ValueError, match="at least 3 chains"):
        ours.sample(step=step, trace=ts.ZarrTrace(tmp_path), **SHORT)
    assert type(step) is pm.DEMetropolis


def test_nutpie_gives_the_draws_that_it_gives_through_pymc(tmp_path):
    require("nutpie")
    options = SHORT | {"nuts_sampler": "nutpie", "target_accept": 0.9, "initvals": {"a": 1.0}}
    with regression():
        ours.sample_prior_predictive(5)
        trace = ts.ZarrTrace(tmp_path / "run")
        with pytest.raises(ValueError, match="`callback` is not supported"):
            ours.sample(trace=trace, callback=print, **options)
        tree = ours.sample(20, trace=trace, idata_kwargs={"log_likelihood": True}, **options)
        theirs = pm.compute_log_likelihood(pm.sample(20, **options), progressbar=False)
        with pytest.raises(RunExistsError):
            ours.sample(trace=trace, **options | {"initvals": None})
    assert tree.attrs["inference_library"] == "nutpie" and "prior" in tree.children
    for group in ("posterior", "log_likelihood", "observed_data"):
        xr.testing.assert_allclose(tree[group].dataset, theirs[group].dataset, rtol=1e-12)


def test_an_older_pymc_is_refused_before_sampling(tmp_path, model, monkeypatch):
    monkeypatch.setattr(pm, "__version__", "6.2.1")
    for name in ("", ".entering"):
        monkeypatch.delitem(sys.modules, f"tracestore.samplers.pymc{name}", raising=False)
    with pytest.raises(ts.TraceError, match=r"needs pymc\S*>=6\.3\S* and this is 6\.2\.1"):
        pm.sample(trace=ts.ZarrTrace(tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("predictions", [False, True])
def test_a_process_that_gained_a_conditional_stores_its_predictions(tmp_path, predictions):
    with pm.Model(model=None):
        process = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, 1.0) * pm.HalfNormal("scale", 3))
        process.marginal_likelihood("y", X[:, None], Y, sigma=0.5)
        options = SHORT | {"tune": 10, "step": pm.Slice()}
        tree = ours.sample(10, trace=ts.ZarrTrace(tmp_path), **options)
        ours.sample_posterior_predictive(tree, extend_inferencedata=True)
        new = process.conditional("new", pm.Data("where", [[-1.0], [1.0]]), jitter=1e-4)
        pm.Deterministic("rise", new[1] - new[0])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tree has a group")
            options = {"predictions": predictions, "extend_inferencedata": True, "random_seed": 0}
            ours.sample_posterior_predictive(tree, sample_vars=["new", "rise"], **options)
        ours.compute_log_likelihood(tree)
    stored = ts.open(tmp_path)
    rise = stored["predictions" if predictions else "posterior_predictive"]["rise"]
    assert float(rise.mean()) == pytest.approx(3, abs=1.2) and "log_likelihood" in stored.children


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_moment_matching_takes_our_loo(idata, fitted):
    ours.compute_log_likelihood(idata)
    options = {"model": fitted[1], "k_threshold": 0.5}
    found, expected = (
        az.loo_moment_match(idata, loo(idata, pointwise=True), **options)
        for loo in (ts.loo, az.loo)
    )
    assert found.elpd == pytest.approx(expected.elpd) != ts.loo(idata).elpd
