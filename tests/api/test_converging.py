"""`ts.until_converged` stops for the right reason, with the draws of one long run."""

import os
import signal
import time
import warnings
from functools import partial

import numpy as np
import pytest
import xarray as xr

import tracestore as ts
from tests.samplers import small_runs
from tests.store.durability.processes import forked, status_of
from tests.support import bytes_read, require
from tracestore.errors import InvalidInputError

pytestmark = pytest.mark.slow


@pytest.fixture
def trace(tmp_path):
    return ts.ZarrTrace(tmp_path / "run", chains=2, resume=True, commit_every=0.02)


def recording(sample, trace, **options):
    asked = []
    return lambda draws: asked.append(draws) or sample(trace, draws, **options), asked


def assert_is_one_run(tree, sample, path):
    once = sample(ts.ZarrTrace(path, chains=2), tree.posterior.sizes["draw"])
    xr.testing.assert_equal(tree.posterior.to_dataset(), once.posterior.to_dataset())


@pytest.mark.parametrize("name", ["raw", "pymc", "numpyro", "blackjax"])
def test_the_result_is_one_run_that_meets_the_targets(tmp_path, trace, name, capsys):
    require("numpy" if name == "raw" else name)
    sample, asked = recording(getattr(small_runs, name), trace)
    tree = ts.until_converged(sample, ess=300, rhat=1.02, draws=100)
    assert (tree.attrs["converged"], tree.attrs["stop_reason"]) == (1, "converged")
    assert 1 < len(asked) < 7 and tree.posterior.sizes["draw"] == asked[-1]
    assert capsys.readouterr().err.count(" of 300, R-hat ") == len(asked)
    table = ts.summary(tree, ["m", "x"], round_to="none")
    assert table[["ess_bulk", "ess_tail"]].min().min() >= 300 and table["r_hat"].max() <= 1.02
    assert_is_one_run(tree, getattr(small_runs, name), tmp_path / "once")
    again = ts.until_converged(sample, ess=300, rhat=1.02, draws=100)
    assert again.attrs["converged"] and again.posterior.sizes == tree.posterior.sizes


def test_two_modes_end_at_the_limit_with_a_warning(trace):
    pm = require("pymc")
    with pm.Model():
        pm.NormalMixture("modes", [0.5, 0.5], [-20, 20], 1)
        pm.Normal("easy")
        options = {"initvals": [{"modes": -20.0}, {"modes": 20.0}], "tune": 100, "random_seed": 1}
        options |= {"cores": 1, "chains": 2, "nuts_sampler": "pymc", "progressbar": False}
        with pytest.warns(ts.TraceWarning, match="max_draws was reached.* worst are 'modes'"):
            tree = ts.until_converged(
                lambda n: pm.sample(n, trace=trace, **options), draws=200, max_draws=700
            )
    assert (tree.attrs["converged"], tree.attrs["stop_reason"]) == (0, "max_draws")
    assert tree.posterior.sizes["draw"] == 700


@pytest.mark.parametrize("stat", ["diverging", "log_weight"])
def test_it_passes_just_what_diagnose_passes(trace, stat):
    def sample(draws):
        with trace.writer(range(2)) as writer:
            x = np.random.default_rng(draws).normal(size=(2, draws - writer.n_draws))
            writer.extend({"x": x}, {stat: x > 2 if stat == "diverging" else x / 2})
        return ts.open(trace)

    with warnings.catch_warnings(record=True, action="always") as said:
        tree = ts.until_converged(sample, draws=100)
    assert tree.attrs["converged"] == ts.diagnose(tree).ok == (stat == "log_weight")
    assert any("diverged" in str(each.message) for each in said) == (stat == "diverging")


def test_only_the_named_variables_are_judged(trace):
    sample = partial(small_runs.raw, trace, correlation=0, apart=50)
    assert ts.until_converged(sample, var_names="x").posterior.sizes["draw"] == 1000


def test_variables_kept_as_moments_are_judged_too(tmp_path):
    trace = ts.ZarrTrace(tmp_path, chains=2, resume=True, keep={"*": "moments"})
    tree = ts.until_converged(partial(small_runs.raw, trace), draws=100)
    assert tree.attrs["converged"] and ts.moments(tree)["x"].sel(summary="ess_mean").min() >= 400


def test_the_warning_names_a_variable_with_an_infinite_draw(trace):
    def sample(draws):
        values = np.random.default_rng(0).normal(size=(2, draws))
        with trace.writer(range(2)) as writer:
            writer.extend({"sound": values, "broken": np.where(values > 2, np.inf, values)})
        return ts.open(trace)

    with pytest.warns(ts.TraceWarning, match="They are in '?broken'?[.]"):
        ts.until_converged(sample)


def test_it_never_stops_on_a_handful_of_draws(trace):
    sample = partial(small_runs.raw, trace, correlation=0)
    with pytest.warns(ts.TraceWarning, match="under 100"):
        assert not ts.until_converged(sample, ess=1, rhat=9, max_draws=20).attrs["converged"]
    assert ts.until_converged(sample, ess=1, rhat=9, draws=2).posterior.sizes["draw"] == 100


@pytest.mark.parametrize(("value", "reason"), [(1.0, "max_draws"), (np.nan, "non_finite")])
def test_a_run_that_never_moves_has_not_converged(trace, value, reason):
    def sample(draws):
        with trace.writer(range(2)) as writer:
            writer.extend({"x": np.full((2, draws - writer.n_draws), value)})
        return ts.open(trace)

    with pytest.warns(ts.TraceWarning, match="has not converged"):
        assert ts.until_converged(sample, max_draws=2000).attrs["stop_reason"] == reason


def test_no_round_begins_once_the_time_is_up(trace):
    sample, asked = recording(small_runs.raw, trace, apart=50, pause=lambda *_: time.sleep(0.002))
    with pytest.warns(ts.TraceWarning, match="max_seconds was reached"):
        tree = ts.until_converged(sample, draws=100, max_seconds=0.2)
    assert tree.attrs["stop_reason"] == "max_seconds" and asked == [100]


@pytest.mark.filterwarnings("error::tracestore.TraceWarning")
def test_killed_and_run_again_it_continues(tmp_path, trace):
    def pause(chain, draws):
        if (chain, draws) == (1, 350):
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)

    small_runs.raw(trace, 100)
    job = forked(lambda: small_runs.raw(trace, 400, pause=pause))
    assert status_of(job) == -signal.SIGKILL
    seen = []
    sample = partial(small_runs.raw, trace, pause=lambda *step: seen.append(step))
    tree = ts.until_converged(sample, draws=100)
    assert tree.attrs["converged"] and len(seen) == len({*seen}) and seen[0][1] > 100
    assert_is_one_run(tree, small_runs.raw, tmp_path / "once")


@pytest.mark.parametrize("options", [{}, {"overwrite": True}])
def test_a_trace_that_does_not_resume_is_refused_before_it_samples(tmp_path, options):
    trace = ts.ZarrTrace(tmp_path / "run", chains=2, **options)
    with pytest.raises(InvalidInputError, match="needs resume=True"):
        ts.until_converged(partial(small_runs.raw, trace, pause=lambda *_: 1 / 0))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("resume", [False, True])
def test_a_sampler_that_cannot_resume_exactly_is_refused_before_it_samples(tmp_path, resume):
    require("nutpie")
    sample = require("tracestore.samplers.pymc").sample
    options = {"model": small_runs.pymc_model(), "nuts_sampler": "nutpie"}
    trace = ts.ZarrTrace(tmp_path / "run", resume=resume)
    with pytest.raises(InvalidInputError, match="resume"):
        ts.until_converged(partial(sample, trace=trace, **options))
    assert not [*tmp_path.iterdir()]


def test_a_function_that_ignores_its_length_or_its_run_is_refused(tmp_path, trace):
    def elsewhere(draws):
        return small_runs.raw(ts.ZarrTrace(tmp_path / str(draws), chains=2, resume=True), draws)

    for sample, message in (
        (lambda draws: small_runs.raw(trace, 100), "must sample to the length"),
        (lambda draws: small_runs.raw(trace, draws) and None, "return the run's tree"),
        (elsewhere, "Keep to one run"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            ts.until_converged(sample, draws=100)


@pytest.mark.parametrize(
    "wrong", [{"ess": 0}, {"rhat": 0.01}, {"draws": 1.5}, {"max_draws": -1}, {"max_seconds": "1h"}]
)
def test_mistaken_targets_are_refused_before_sampling(wrong):
    with pytest.raises(InvalidInputError, match=f"{next(iter(wrong))}="):
        ts.until_converged(lambda draws: 1 / 0, **wrong)


def test_a_misspelt_name_is_answered_with_those_that_exist(trace):
    with pytest.raises(KeyError, match=r"There are: .*'x'"):
        ts.until_converged(partial(small_runs.raw, trace), var_names="X")


def test_the_warning_names_no_sound_parameter(trace):
    sample = partial(small_runs.raw, trace, correlation=0, apart=50)
    with pytest.warns(ts.TraceWarning, match=r"The worst are 'm'\.$"):
        ts.until_converged(sample, max_draws=1000)


def test_moments_that_a_selection_leaves_out_are_not_taken_as_converged(tmp_path):
    trace = ts.ZarrTrace(tmp_path, chains=2, resume=True, keep={"m": "moments"})

    def burnt_in(draws):
        return small_runs.raw(trace, draws, correlation=0, apart=50).sel(draw=slice(100, None))

    with pytest.warns(ts.TraceWarning), pytest.raises(InvalidInputError, match="'m' have only"):
        ts.until_converged(burnt_in)


def test_a_parameter_that_rounding_made_constant_is_named(tmp_path):
    trace, rng = (
        ts.ZarrTrace(tmp_path, keep={"year": "float16"}, resume=True),
        np.random.default_rng(0),
    )

    def sample(draws):
        with trace.writer() as writer:
            x = rng.normal(size=draws - writer.n_draws)
            writer.extend({"x": x, "year": 2020 + np.linspace(0, 0.3, len(x))}, state=0)
        return ts.open(trace)

    with pytest.warns(ts.TraceWarning, match="'year' .* before they were rounded"):
        ts.until_converged(sample)


@pytest.mark.parametrize("burn", [0.5, 90])
def test_a_tree_without_its_burn_in_ends_at_the_limit(trace, burn):
    asked = []

    def sample(draws):
        assert draws not in asked
        asked.append(draws)
        with trace.writer(range(2)) as writer:
            rng = np.random.default_rng(draws)
            writer.extend({"x": rng.normal(size=(2, draws - writer.n_draws))})
        return ts.open(trace, burn=burn)

    with pytest.warns(ts.TraceWarning, match="max_draws was reached"):
        ts.until_converged(sample, ess=50_000, draws=100, max_draws=500)
    assert asked == [100, 400, 500]


def test_a_telling_first_round_leads_straight_to_the_last(trace):
    sample, asked = recording(small_runs.raw, trace, correlation=0)
    tree = ts.until_converged(sample, ess=10_000, draws=300, var_names="x")
    assert tree.attrs["converged"] and len(asked) == 2 and asked[1] > 10 * asked[0]


def test_a_large_run_that_is_far_off_is_not_read_in_every_round(trace, monkeypatch):
    monkeypatch.setattr("tracestore.api.converging._QUICKLY_READ", 1000)
    before = []

    def sample(draws):
        before.append(sum(reads))
        with trace.writer(range(2)) as writer:
            x = np.random.default_rng(draws).normal(size=(2, draws - writer.n_draws, 202))
            writer.extend({"wide": x[..., 2:], "m": x[..., :2] + [[[0, 0]], [[0, 50]]]})
        return ts.open(trace)

    with bytes_read() as reads, pytest.warns(ts.TraceWarning, match=r"max_draws.* 'm\[1\]'"):
        ts.until_converged(sample, draws=100, max_draws=2000)
    share = np.diff([*before, sum(reads)]) / (2 * 200 * 8 * np.array([100, 400, 1600, 2000]))
    assert share[0] > 0.8 and share[3] > 0.8 and share[2] < 0.5
