"""Bambi hands its `trace=` to `pm.sample`, and works on the lazy tree that comes back."""

import shutil

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import tracestore as ts
from tests.support import require

pytestmark = pytest.mark.slow

bambi = require("bambi")
log_likelihood = require("tracestore.samplers.pymc").log_likelihood

FIT = {"draws": 150, "tune": 100, "chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
FIT |= {"compute_convergence_checks": False}
ROWS = pd.DataFrame({"x": np.linspace(4, 6, 30), "g": list("abc") * 10})
ROWS["y"] = 2 * ROWS["x"] + np.random.default_rng(0).normal(0, 0.3, 30)


def test_models_fit_predict_and_compare_as_in_memory(tmp_path):
    model, flat = bambi.Model("y ~ x + (1|g)", ROWS), bambi.Model("y ~ 1", ROWS)
    theirs = model.fit(**FIT, inference_method="pymc")
    # Not in place, as the mean that Bambi adds to the posterior would change LOO's efficiency.
    theirs["log_likelihood"] = model.compute_log_likelihood(theirs, inplace=False).log_likelihood
    options = FIT | {"idata_kwargs": {"log_likelihood": True}}
    trace = ts.ZarrTrace(tmp_path / "slope", resume=True)
    fits = {
        "slope": model.fit(trace=trace, **options),
        "flat": flat.fit(trace=ts.ZarrTrace(tmp_path / "flat"), **FIT),
    }
    assert_allclose(ts.open(trace).log_likelihood["y"], theirs.log_likelihood["y"], rtol=1e-8)
    flat.compute_log_likelihood(fits["flat"])
    ranking = az.compare(fits, round_to="none")
    assert list(ranking.index) == ["slope", "flat"]
    assert_allclose(ranking["elpd"]["slope"], az.loo(theirs).elpd)

    assert_allclose(ts.open(trace).posterior["Intercept"], theirs.posterior["Intercept"])
    again = model.fit(trace=trace, **options)
    assert again.posterior["Intercept"].equals(ts.open(trace).posterior["Intercept"])
    ours = log_likelihood(ts.open(trace), model.backend.model)
    assert_allclose(ours["y"], theirs.log_likelihood["y"], rtol=1e-8)
    again = ts.open(trace)  # as on the next day

    new = pd.DataFrame({"x": [0.0, 7.0], "g": ["a", "b"]})
    for tree in (again, theirs):
        model.predict(tree, kind="response", data=new, random_seed=0)
    xr.testing.assert_allclose(again.posterior_predictive["y"], theirs.posterior_predictive["y"])
    ts.save(trace, "predictions", again.posterior_predictive)
    assert_allclose(ts.open(trace).predictions["y"].mean(["chain", "draw"]), [0, 14], atol=1)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (("y ~ x * g", "sigma ~ x"), {}),
        (("g ~ x + poly(y, 2)",), {"family": "categorical"}),
        (("y ~ x",), {"center_predictors": False}),
    ],
)
def test_a_run_that_broke_off_has_each_true_intercept(tmp_path, formula, options):
    def stop(draw, **_):
        assert draw.draw_idx < 25

    model = bambi.Model(bambi.Formula(*formula), ROWS, **options)
    model.set_alias({"mu": {"x": "slope"}} if len(formula) > 1 else {"x": "slope"})
    short = FIT | {"draws": 20, "tune": 15, "chains": 1, "inference_method": "pymc"}
    trace = ts.ZarrTrace(tmp_path, resume=True, commit_every=1e-3)
    with pytest.raises(AssertionError):
        model.fit(trace=trace, callback=stop, **short)
    broken, returned = ts.open(trace).posterior.compute(), model.fit(trace=trace, **short).posterior
    theirs = model.fit(**short).posterior  # which must still get Bambi's own shift
    assert broken.sizes["draw"] > 5
    for name in theirs.data_vars:
        xr.testing.assert_allclose(returned[name], theirs[name])
        early = theirs[name].sel(draw=broken["draw"])
        xr.testing.assert_allclose(broken[name], early, check_dim_order=False)
    model.compute_log_likelihood(returned.parent)
    assert "log_likelihood" in ts.open(trace).children


def test_a_run_that_has_the_centred_intercept_goes_on_with_it(tmp_path, monkeypatch):
    model, trace = bambi.Model("y ~ x", ROWS), ts.ZarrTrace(tmp_path, resume=True)
    short = FIT | {"tune": 15, "chains": 1, "inference_method": "pymc"}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("tracestore.samplers.pymc.centring._shifts_of", lambda _: {})
        model.fit(trace=trace, **short | {"draws": 10})
    with pytest.warns(ts.TraceWarning, match="Intercept is that of the centred predictors"):
        returned = model.fit(trace=trace, **short | {"draws": 20})
    theirs = model.fit(**short | {"draws": 20})
    assert_allclose(returned.posterior["Intercept"], theirs.posterior["Intercept"])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    path = tmp_path_factory.mktemp("bambi") / "run"
    bambi.Model("y ~ x + (1|g)", ROWS).fit(trace=ts.ZarrTrace(path), **FIT | {"draws": 40})
    return path


@pytest.mark.parametrize("block_bytes", [2**24, 12_000])
def test_the_next_day_its_own_calls_stream_into_the_run(fitted, tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("tracestore.samplers.pymc.bambi_calls._BLOCK_BYTES", block_bytes)
    path, model = shutil.copytree(fitted, tmp_path / "run"), bambi.Model("y ~ x + (1|g)", ROWS)
    tree = ts.open(path)
    theirs = xr.DataTree.from_dict({"posterior": tree.posterior.to_dataset().compute()})
    model.compute_log_likelihood.__wrapped__(model, theirs)
    for _ in range(2):
        model.compute_log_likelihood(tree)
        model.predict(tree, kind="response", random_seed=0)
    stored = ts.open(path)
    xr.testing.assert_allclose(stored.log_likelihood["y"], theirs.log_likelihood["y"])
    xr.testing.assert_allclose(tree.posterior["mu"], theirs.posterior["mu"])
    noise = (stored.posterior_predictive["y"] - theirs.posterior["mu"]) / stored.posterior["sigma"]
    assert float(noise.std()) == pytest.approx(1, abs=0.1) and len(np.unique(noise)) == noise.size
    ts.save(path, "log_likelihood", tree.log_likelihood)  # as the manual once asked

    new = pd.DataFrame({"x": np.linspace(0, 7, 50), "g": "a"})
    other = model.predict(tree, kind="response", data=new, inplace=False)
    model.predict(tree, kind="response", include_group_specific=False)
    assert ts.open(path).posterior_predictive.equals(stored.posterior_predictive)
    new["x"] = 0.0
    ts.save(path, "predictions", other.posterior_predictive)
    assert float(ts.open(path).predictions["y"][..., -1].mean()) == pytest.approx(14, abs=1)
    with pytest.warns(ts.TraceWarning, match="not stored .* not what the run was fitted to"):
        bambi.Model("y ~ x + (1|g)", ROWS.assign(y=ROWS["y"] + 1)).compute_log_likelihood(tree)


def test_what_cannot_take_a_trace_says_how_to_store_it(tmp_path):
    model, trace = bambi.Model("y ~ x", ROWS), ts.ZarrTrace(tmp_path / "run")
    for method, way in [("vi", "sample_approx"), ("laplace", "ts.convert")]:
        with pytest.raises(ts.TraceError, match=f"cannot write to a trace.*{way}"):
            model.fit(inference_method=method, trace=trace)
    with pytest.raises(ts.TraceError, match=r"sample_smc cannot write to a trace.*ts\.convert"):
        require("pymc").sample_smc(model=model.backend.model, trace=trace)


def test_nutpie_streams_the_true_intercept_and_goes_on(tmp_path):
    require("nutpie")
    model, trace = bambi.Model("y ~ x", ROWS), ts.ZarrTrace(tmp_path, resume="continue")
    options = {"tune": 100, "chains": 2, "random_seed": 1, "progressbar": False}
    model.fit(30, inference_method="nutpie", trace=trace, **options)
    first, theirs = ts.open(trace).posterior, model.fit(30, inference_method="nutpie", **options)
    assert_allclose(first["Intercept"], theirs.posterior["Intercept"])
    more = model.fit(60, inference_method="nutpie", trace=trace, **options).posterior
    assert more["Intercept"].equals(ts.open(trace).posterior["Intercept"])
    assert abs(more["Intercept"][:, 30:].mean() - first["Intercept"].mean()) < 1
