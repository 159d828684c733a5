"""Whatever is called `posterior` counts equally, and the weighted points lie beside it."""

import warnings
import zipfile

import arviz as az
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import tracestore as ts
from tests.stats.weighted_runs import chains
from tests.support import REPOSITORY
from tracestore.cli.main import main
from tracestore.errors import InvalidInputError, RunExistsError, TraceWarning

pytestmark = pytest.mark.filterwarnings("error::tracestore.TraceWarning")


def wide(path, lengths=(900, 900, 900), offsets=(0, 0, 0), **options):
    """`x` is weighted from a mean of 5 to one of 2. `own` is the chain, and `step` the draw."""
    rng = np.random.default_rng(0)
    x = [rng.uniform(-3, 13, n) for n in lengths]
    values = [
        {"x": each, "own": np.full(len(each), chain), "step": np.arange(len(each))}
        for chain, each in enumerate(x)
    ]
    logs = [offset - (each - 2) ** 2 / 2 for each, offset in zip(x, offsets, strict=False)]
    return chains(path, values, logs, **options)


def mean(data, name="x", **options):
    return ts.summary(data, name, kind="stats", round_to="none", **options)["mean"].item()


def doubled(data):
    return ts.predict(data, lambda _, draw: {"y": 2 * draw["x"]}, backend="numpy")


def as_plain(tree):
    """Of xarray's own class, as from a file."""
    return xr.DataTree.from_dict(tree.to_dict())


@pytest.fixture
def run(tmp_path):
    return wide(tmp_path / "run", [900, 700, 1000])


def test_every_tool_is_right_on_the_posterior(run, tmp_path):
    tree, exported = ts.open(run), xr.load_datatree(ts.export(run, tmp_path / "run.nc"))
    for draws in (tree.posterior["x"], az.extract(tree)["x"], exported.posterior["x"]):
        assert float(draws.mean()) == pytest.approx(2, abs=0.15)
    assert np.mean([draw["x"] for draw in ts.draws(run)]) == pytest.approx(2, abs=0.15)
    assert_allclose(doubled(run)["y"], 2 * tree.posterior["x"])
    kish = ts.diagnose(run).ess_kish
    assert kish / 2 < az.ess(tree)["x"] <= kish and kish / 2 < ts.ess(run)["x"] <= kish
    assert mean(exported) == mean(tmp_path / "run.nc") == pytest.approx(mean(run), abs=1e-12)
    ts.save(run, "log_likelihood", -(tree.weighted_posterior["x"] ** 2) / 99)
    assert ts.loo(run).elpd == pytest.approx(az.loo(ts.open(run)).elpd)


def test_plain_readers_find_no_unequal_draws_under_that_name(run, tmp_path):
    ts.save(run, "predictions", doubled(ts.open(run).weighted_posterior))
    archive = zarr.storage.ZipStore(ts.archive(run, tmp_path / "run.zip"))
    for store in (run, archive, ts.restore(tmp_path / "run.zip", tmp_path / "again")):
        tree = xr.open_datatree(store, engine="zarr")
        assert {*tree} == {"weighted_posterior", "weighted_sample_stats", "weighted_predictions"}
    assert ts.verify(run).ok and ts.verify(tmp_path / "again").ok


def test_what_is_cut_from_the_tree_is_gone_from_the_posterior(run):
    tree = ts.open(run)
    assert (tree.posterior["own"] == tree.posterior["chain"]).all()
    assert (tree.posterior["step"].diff("draw") >= 0).all()
    assert tree.sel(draw=slice(50, None)).posterior["step"].min() >= 50
    for burnt in ts.open(run, burn=0.5), ts.open(tree.compute(), burn=0.5):
        assert (burnt.posterior["step"].min("draw") >= [450, 350, 500]).all()
        assert mean(burnt, "step") == pytest.approx(670, rel=0.05)


def test_a_tree_is_copied_and_predicted_from_after_any_cut(run, tmp_path):
    tree = ts.open(run)
    assert mean(ts.convert(tree.sel(chain=1), tmp_path / "one")) == mean(tree.sel(chain=[1]))
    late = tree.sel(draw=slice(500, None))
    assert float(doubled(late)["y"].mean()) == pytest.approx(4, abs=0.4)


def test_chains_of_unlike_shares_are_resampled_as_one(tmp_path):
    tree = ts.open(wide(tmp_path, offsets=np.log([1, 1, 8])))
    for posterior in tree.posterior, tree.sel(draw=slice(100, None)).posterior:
        assert posterior.sizes["chain"] == 1
        assert float((posterior["own"] == 2).mean()) == pytest.approx(0.8, abs=0.05)
    for one in ts.open(tmp_path, chains=[0]), tree.sel(chain=[0]), tree.isel(chain=0):
        assert one.posterior["own"].max() == 0
    assert {*tree.isel(chain=slice(2)).posterior["own"].values.flat} == {0, 1}


@pytest.mark.parametrize("load_below", [None, "1GB"])
def test_what_the_user_did_to_the_posterior_is_taken_from_there(run, tmp_path, load_below):
    tree, exact = ts.open(run, load_below=load_below), mean(run, "step")
    tree.posterior["y"] = -tree.posterior["x"]
    assert mean(ts.convert(tree, tmp_path / "copy"), "y") == pytest.approx(mean(tree, "y"))
    tree.posterior["x"] = tree.posterior["x"].clip(max=4)
    found = ts.summary(tree, round_to="none")["mean"]
    assert_allclose(found[["x", "y"]], [tree.posterior[name].mean() for name in "xy"])
    assert found["step"] == exact and ts.diagnose(tree).parameters == 4
    with pytest.raises(InvalidInputError, match="has been cut or changed"):
        ts.convert(tree, tmp_path / "other")
    del tree.posterior["step"]
    assert "step" not in ts.moments(tree)
    tree["posterior"] = tree.posterior.to_dataset().sel(chain=[1])
    assert mean(tree, "own") == 1


def test_results_of_the_resample_are_saved_beside_it(run):
    tree = ts.open(run)
    ts.save(run, "predictions", doubled(tree.weighted_posterior))
    with pytest.raises(RunExistsError):
        ts.save(run, "predictions", doubled(run))
    ts.save(run, "predictions", doubled(run), overwrite=True)
    ts.save(run, "bare", {"y": xr.DataArray(doubled(run)["y"].values, dims=["chain", "draw"])})
    ts.save(run, "posterior", {"a": -tree.posterior["x"]}, append=True)
    tree.weighted_posterior["b"] = -tree.weighted_posterior["x"]
    tree.posterior["c"] = -tree.posterior["x"]
    for _ in range(2):
        ts.save(run, tree)
    again = ts.open(run)
    assert "weighted_predictions" not in again.children
    for saved in (
        again["predictions/y"] / -2,
        again["bare/y"] / -2,
        *again.posterior.dataset[[*"abc"]].values(),
    ):
        assert_array_equal(saved, -tree.posterior["x"])
    assert mean(run, "b") == pytest.approx(-mean(run)) != mean(run, "a")
    burnt = ts.open(run, burn=0.2).posterior
    assert_array_equal(burnt["a"], -burnt["x"])
    ts.drop(run, "posterior", ["a", "c"])
    ts.drop(run, "weighted_posterior", ["b", "step"])
    assert {*ts.open(run).posterior} == {"x", "own"} and ts.verify(run).ok


def test_weights_can_be_added_to_a_run_and_taken_from_it(tmp_path):
    path = wide(tmp_path, attrs={"weighted": 0})
    assert mean(path) == pytest.approx(5, abs=0.3)
    with ts.ZarrTrace(path, overwrite=True).writer() as writer:
        writer.extend({"x": np.linspace(-3, 13, 2000)})
    logs = -((ts.open(path).posterior["x"] - 2) ** 2) / 2
    ts.save(path, "sample_stats", {"log_weight": logs}, append=True)
    tree = ts.open(path)
    assert mean(tree.posterior) == pytest.approx(2, abs=0.02)
    tree.sample_stats["log_weight"] = tree.posterior["x"]
    assert mean(tree) == pytest.approx(3, abs=0.1)
    ts.drop(wide(path, overwrite=True), "sample_stats", "log_weight")
    assert float(ts.open(path).posterior["x"].mean()) == pytest.approx(5, abs=0.3)


def test_weights_that_cannot_be_used_give_an_empty_posterior(tmp_path):
    with pytest.warns(TraceWarning, match="posterior is empty.*nan at chain 0, draw 1"):
        tree = ts.open(chains(tmp_path, [{"x": np.arange(3.0)}], [[0, np.nan, 0]]))
    assert (tree.posterior["x"].size, tree.weighted_posterior["x"].size) == (0, 3)


def test_a_weighted_run_is_repaired(run):
    next(run.glob("weighted_posterior/x/c.1.*")).write_bytes(b"")
    next(run.glob("weighted_sample_stats/log_weight/c.0.*")).write_bytes(b"")
    ts.repair(run)
    assert ts.verify(run).ok and mean(ts.open(run, chains=2)) == pytest.approx(2, abs=0.2)


def test_burn_in_of_equal_draws(tmp_path, capsys):
    with ts.ZarrTrace(tmp_path).writer() as writer:
        writer.extend({"x": np.arange(4.0)}, {"lp": np.arange(4.0)}, warmup=True)
        writer.extend({"x": np.arange(10.0)}, {"lp": np.arange(10.0)})
    ts.save(tmp_path, "thinned", ts.open(tmp_path).posterior["x"][:, ::2])
    for burn in 0.3, 3:
        tree = ts.open(tmp_path, burn=burn)
        sizes = {name: node.sizes["draw"] for name, node in tree.children.items()}
        assert sizes == {"posterior": 7, "sample_stats": 7, "thinned": 3} | dict.fromkeys(
            ["warmup_posterior", "warmup_sample_stats"], 4
        )
    assert main(["summary", str(tmp_path), "--burn", "0.3", "--csv"]) == 0
    assert "x,6.0," in capsys.readouterr().out
    for burn in -1, 1.0, 10, "half", np.nan:
        with pytest.raises(InvalidInputError, match="burn="):
            ts.open(tmp_path, burn=burn)


def test_a_weighted_run_of_format_2_has_the_numbers_that_it_had(tmp_path):
    with zipfile.ZipFile(REPOSITORY / "tests/store/fixtures/format-2/weighted.zip") as file:
        file.extractall(tmp_path)
    run = tmp_path / "run"
    expected = np.loadtxt(tmp_path / "summary.txt")
    copies = ts.archive(run, tmp_path / "run.zip"), ts.convert(run, tmp_path / "copy")
    for data in (run, ts.open(run), tmp_path / "run.nc", *copies):
        assert_allclose(ts.summary(data, round_to="none"), expected, 1e-12)
        assert mean(data, "y", group="predictions") == pytest.approx(2 * expected[0, 0])
    assert "weighted_posterior/zarr.json" in zipfile.ZipFile(copies[0]).namelist()
    with ts.ZarrTrace(run, resume=True).writer(1) as writer:
        writer.append({"x": 1e3, "step": 1e3}, {"log_weight": 0.0})
    assert ts.verify(run).ok and mean(run) > expected[0, 0] + 1


def test_a_tree_of_plain_xarray_keeps_its_weights(tmp_path):
    run = wide(tmp_path / "run")
    ts.save(run, "predictions", doubled(ts.open(run).weighted_posterior))
    raw, exact = xr.open_datatree(run, engine="zarr"), pytest.approx(mean(run))
    for data in raw, raw["weighted_posterior"], ts.convert(raw, tmp_path / "copy"):
        assert mean(data) == exact
    assert mean(raw, group="weighted_posterior") == exact
    assert mean(raw, "y", group="predictions") / 2 == exact
    assert_array_equal(ts.open(raw).posterior["x"], ts.open(run).posterior["x"])
    with pytest.raises(InvalidInputError, match="without its weights"):
        mean(raw.drop_nodes("weighted_sample_stats"))


def test_a_table_keeps_the_points_when_the_resample_gains_a_variable(run, tmp_path):
    tree = ts.open(run)
    tree.posterior["z"] = 2 * tree.posterior["x"]
    for format in "csv", "getdist":
        with pytest.warns(TraceWarning, match="'z' are left out"):
            file = ts.export(tree, tmp_path / format, format=format)
        assert mean(ts.convert(file, tmp_path / f"from-{format}")) == pytest.approx(mean(run))
    tree.posterior["x"] = tree.posterior["z"]
    with pytest.warns(TraceWarning, match="without the other points"):
        ts.export(tree, tmp_path / "changed.csv")


@pytest.mark.parametrize(("lengths", "offset"), [([1000, 1000], 0.3), ([100, 900], 0)])
def test_chains_have_their_shares_of_the_posterior(tmp_path, lengths, offset):
    rng = np.random.default_rng(0)
    values = [{"x": np.full(length, chain)} for chain, length in enumerate(lengths)]
    logs = [rng.normal(chain * offset, 1, length) for chain, length in enumerate(lengths)]
    tree = ts.open(chains(tmp_path, values, logs))
    assert float(tree.posterior["x"].mean()) == pytest.approx(mean(tree), abs=0.005)


def test_predictions_leave_out_the_points_that_were_cut(tmp_path):
    tree = ts.open(wide(tmp_path, offsets=np.log([1, 1, 8])))
    for whole in tree, as_plain(tree):
        assert max(draw["own"] for draw in ts.draws(whole.isel(chain=[0]))) == 0
        assert max(draw["step"] for draw in ts.draws(whole.sel(draw=slice(99)))) <= 99
    tree.posterior["z"] = tree.posterior["own"] + 1
    assert mean(as_plain(tree).isel(chain=[0]), "z") == 1


@pytest.mark.parametrize("offset", [0, 1])
def test_results_follow_the_chains_and_the_burn_in_that_are_opened(tmp_path, offset):
    run = wide(tmp_path / "run", [900, 700, 1000], [0, offset, 2 * offset])
    whole = ts.open(run)
    ts.save(run, "predictions", doubled(run))
    ts.save(run, "some", doubled(run).isel(draw=slice(None, None, 2)))
    ts.save(run, "posterior", {"a": -whole.posterior["x"]}, append=True)
    ts.save(run, "log_likelihood", -(whole.posterior["x"] ** 2) / 99)
    whole = ts.open(run)
    renamed = whole.map_over_datasets(lambda g: g.assign_coords(draw=g["draw"] + 5) if g else g)
    for cut, selected in (
        (ts.open(run, burn=300), whole.sel(draw=slice(300, None))),
        (ts.open(renamed, burn=300), whole.sel(draw=slice(300, None))),
        (ts.open(run, chains=[1]), whole.sel(chain=[1])),
        (ts.open(run, chains=[2, 0], burn=90), whole.sel(chain=[2, 0]).sel(draw=slice(90, None))),
    ):
        assert cut.posterior["x"].size > 50
        assert_array_equal(cut.posterior["x"], selected.posterior["x"])
        assert_array_equal(cut["predictions/y"], 2 * cut.posterior["x"])
        assert_array_equal(cut.posterior["a"], -cut.posterior["x"])
        assert np.isin(cut["some/y"] / 2, cut.weighted_posterior["x"]).all()
        assert_array_equal(*xr.align(cut["some/y"], 2 * cut.posterior["x"]))
    assert ts.loo(ts.open(run, burn=0.5)).n_samples == ts.open(run, burn=0.5).posterior["x"].size


@pytest.mark.parametrize("offset", [0, 1])
def test_a_copy_of_a_cut_keeps_its_results(tmp_path, offset):
    run = wide(tmp_path / "run", [900, 700, 1000], [0, offset, 2 * offset])
    ts.save(run, "predictions", doubled(run))
    ts.save(run, "posterior", {"a": -ts.open(run).posterior["x"]}, append=True)
    for cut in {"burn": 0.3}, {"chains": [2, 0], "burn": 10}:
        tree = ts.open(run, **cut)
        x, exact = tree.posterior["x"].values, mean(tree)
        copy = ts.convert(tree, run, overwrite=True)
        assert_array_equal(copy.posterior["x"], x)
        assert_array_equal(copy["predictions/y"], 2 * x)
        assert_array_equal(copy.posterior["a"], -x)
        assert mean(run) == pytest.approx(exact)
    ts.save(run, "bare", {"y": (("chain", "draw"), x)})
    thinned = ts.open(ts.archive(ts.open(run).isel(draw=slice(0, None, 2)), tmp_path / "thin.zip"))
    assert_array_equal(thinned["bare/y"], thinned.posterior["x"])


def test_messages_name_what_the_user_knows(run, tmp_path):
    tree = ts.open(run)
    tree.posterior["é"] = -tree.posterior["x"]
    for call in ts.resample, lambda tree: ts.concat([tree]):
        with pytest.warns(TraceWarning, match=r"added to the draws \('é'\).*from the resample"):
            call(tree)
    with pytest.raises(KeyError, match="only looks like"):
        mean(tree, "e\u0301")
    for number in range(2):
        with ts.ZarrTrace(tmp_path / str(number), keep={"a": "moments"}).writer() as writer:
            writer.extend({"x": np.arange(9.0) + number, "a": np.arange(9.0)})
    with pytest.warns(TraceWarning, match="moments are of whole chains"):
        ts.concat([tmp_path / "0", tmp_path / "1"], "draw")


@pytest.mark.parametrize("cut", [{"burn": 0.5}, {"chains": [0, 2], "burn": 50}])
def test_a_result_of_a_cut_fits_that_cut(run, cut):
    tree = ts.open(run, **cut)
    ts.save(run, "predictions", doubled(tree))
    assert_array_equal(ts.open(run, **cut)["predictions/y"], 2 * tree.posterior["x"])
    with pytest.warns(TraceWarning, match="'predictions' is outdated"):
        assert_array_equal(ts.open(run, burn=0.9)["predictions/y"], 2 * tree.posterior["x"])


def test_weights_given_to_the_resample_outlast_a_selection(run):
    tree = ts.open(run)
    tree.sample_stats["log_weight"] = -tree.posterior["x"]
    assert mean(tree.sel(chain=[0, 1, 2])) == pytest.approx(mean(tree))
    assert mean(tree.isel(draw=slice(100, None))) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("kinds", ["posterior", "sample_stats", "posterior sample_stats"])
def test_new_weights_of_the_points_count_everywhere(run, tmp_path, kinds):
    ts.save(run, "every", doubled(ts.open(run).weighted_posterior))
    tree = ts.open(run)
    x = tree.weighted_posterior["x"].compute()
    logs = (x["log_weight"] - x).variable
    exact = pytest.approx(np.average(x, weights=np.exp(logs)))
    for kind in kinds.split():
        tree[f"weighted_{kind}"]["log_weight"] = logs
    copies = ts.open(tree), ts.convert(tree, tmp_path / "copy")
    exported = xr.load_datatree(ts.export(tree, tmp_path / "run.nc"))
    for each in *copies, exported, tree.sel(chain=[0, 1, 2]):
        assert mean(each) == exact and mean(each, "y", group="every") / 2 == exact
        assert float(each.posterior["x"].mean()) == pytest.approx(1, abs=0.15)
        assert_array_equal(each.sample_stats["point_id"], each.posterior["point_id"])
    assert mean(tree) == exact and float(doubled(tree)["y"].mean()) == pytest.approx(2, abs=0.3)
    with pytest.raises(InvalidInputError, match="weights are not replaced"):
        ts.save(run, tree)
    tree["predictions"] = 2 * tree.posterior.to_dataset()
    with pytest.warns(TraceWarning, match="outdated"):
        assert float(ts.open(tree).posterior["x"].mean()) == pytest.approx(1, abs=0.15)
    tree.weighted_posterior["log_weight"] = 2 * logs
    tree.weighted_sample_stats["log_weight"] = 3 * logs
    with pytest.raises(InvalidInputError, match="differ in log_weight"):
        mean(tree)


def test_a_posterior_that_alone_has_lost_its_end_is_taken_as_it_is(run, tmp_path):
    exported = xr.load_datatree(ts.export(run, tmp_path / "run.nc"))
    for tree in ts.open(run), ts.open(run, burn=100), exported.sel(draw=slice(20, None)):
        tree["posterior"] = tree.posterior.isel(draw=slice(50))
        assert mean(tree, "step") == pytest.approx(float(tree.posterior["step"].mean()))
        with pytest.raises(InvalidInputError, match="has been cut or changed"):
            ts.open(tree, burn=5)


def test_a_group_that_is_set_as_an_attribute_counts(run):
    for tree in ts.open(run), ts.resample(run):
        for cut in tree.posterior.isel(draw=slice(50)), tree.posterior.dataset.isel(draw=slice(9)):
            tree.posterior = cut
            assert mean(tree, "step") == pytest.approx(float(cut["step"].mean()))


def test_the_command_says_how_to_renew_a_result(run, capsys):
    ts.save(run, "posterior", {"a": -ts.open(run).posterior["x"]}, append=True)
    with ts.ZarrTrace(run, chains=3, resume=True).writer(1) as writer:
        writer.append({"x": 2.0, "own": 1, "step": 700}, {"log_weight": 0.0})
    with warnings.catch_warnings(action="always"):
        main(["summary", str(run), "--burn", "0.9"])
    assert "append=True, overwrite=True" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["summary", str(run), "--burn", "10%"])
    assert "a share such as 0.1" in capsys.readouterr().err


def test_chains_with_correlated_weights_stay_apart(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 100)).repeat(10, axis=1)
    tree = ts.open(chains(tmp_path, [{"x": each} for each in x], x))
    assert tree.posterior.sizes["chain"] == 4


def test_opening_a_cut_tree_resamples_what_is_left(run):
    ts.save(run, "predictions", doubled(run))
    tree = ts.open(as_plain(ts.open(run)).sel(draw=slice(99)))
    assert tree.posterior["step"].max() <= 99
    assert_array_equal(tree["predictions/y"], 2 * tree.posterior["x"])


CUTS = {
    "early": lambda tree: tree.sel(draw=slice(400, None)),
    "most": lambda tree: tree.isel(draw=slice(1300, None)),
    "late": lambda tree: tree.sel({"draw": slice(599)}),
    "thinned": lambda tree: tree.isel(draw=slice(None, None, 3)),
    "middle": lambda tree: tree.sel(draw=[*range(200), *range(1200, 1800)]),
    "twice": lambda tree: tree.isel(chain=[0, 1]).sel(draw=slice(600, None)),
    "mapped": lambda tree: tree.map_over_datasets(
        lambda group: group.isel(draw=slice(10, None), missing_dims="ignore")
    ),
    "mapped first": lambda tree: tree.map_over_datasets(xr.Dataset.copy).isel(chain=[0, 1]),
    "multiplied": lambda tree: (1 * tree * 1).sel(draw=slice(599)),
    "filtered": lambda tree: tree.match("*").filter(lambda node: node.has_data).isel(chain=[0, 1]),
    "loaded": lambda tree: tree.compute().sel(chain=[2, 0], draw=slice(800, None)),
}


@pytest.mark.parametrize("has_results", [False, True])
@pytest.mark.parametrize("offset", [0, 1])
def test_the_posterior_of_a_cut_tree_has_just_what_is_left(tmp_path, offset, has_results):
    """Early draws have most of the weight, so no label of the resample is that of its point."""
    steps = np.arange(1800)
    values = [{"x": steps / 200, "step": steps, "own": np.full(1800, chain)} for chain in range(3)]
    run = chains(tmp_path / "run", values, [offset * chain - steps / 800 for chain in range(3)])
    if has_results:
        ts.save(run, "predictions", doubled(run))
    tree = ts.open(run)
    if has_results:
        tree.posterior["z"] = -tree.posterior["x"]
    for name, select in CUTS.items():
        cut = select(tree)
        points, posterior = cut.weighted_posterior, cut.posterior
        assert np.isin(posterior["step"], points["step"]).all(), name
        assert np.isin(posterior["own"], points["own"]).all(), name
        for key in "x", "own":
            exact = points[key].weighted(np.exp(points["log_weight"])).mean().item()
            assert posterior[key].values.mean() == pytest.approx(exact, abs=0.12), name
            assert mean(cut, key) == pytest.approx(exact), name
        if has_results:
            assert_array_equal(cut["predictions/y"], -2 * posterior["z"], name)
            assert_array_equal(posterior["z"], -posterior["x"], name)
    cut.to_netcdf(tmp_path / "cut.nc")
    assert xr.load_datatree(tmp_path / "cut.nc").posterior["step"].min() >= 800


@pytest.mark.parametrize("offset", [0, 1])
def test_plain_xarray_leaves_no_heavy_burn_in_in_the_posterior(tmp_path, offset):
    steps = np.arange(2000)
    logs = [3.0 * (steps < 100) + offset * chain for chain in range(3)]
    run = chains(tmp_path / "run", [{"step": steps}] * 3, logs)
    plain = xr.load_datatree(ts.export(run, tmp_path / "run.nc"))
    for cut in plain.sel(draw=slice(100, None)), plain.isel(draw=slice(100, None)):
        assert cut.posterior["step"].min() >= 100
        assert float(cut.posterior["step"].mean()) == pytest.approx(1050, abs=25)


def test_saving_a_cut_tree_leaves_the_results_whole(run):
    ts.save(run, "predictions", doubled(run))
    ts.save(run, ts.open(run).sel(draw=slice(300, None)), overwrite=True)
    assert_array_equal(ts.open(run)["predictions/y"], doubled(run)["y"])


@pytest.mark.parametrize("lengths", [(2000, 1000), (300, 900, 1000), (100, 400)])
def test_chains_stay_apart_if_their_lengths_explain_their_shares(tmp_path, lengths):
    posterior = ts.open(wide(tmp_path, lengths)).posterior
    assert posterior.sizes["chain"] == len(lengths)
    assert (posterior["own"] == posterior["chain"]).all()


@pytest.mark.parametrize("offset", [1e-9, 0.03, 0.06, 0.1])
def test_a_small_offset_moves_no_mean_past_its_error(tmp_path, offset):
    values = [{"x": np.full(4000, 10.0 * chain)} for chain in range(2)]
    tree = ts.open(chains(tmp_path, values, [np.full(4000, offset * chain) for chain in range(2)]))
    assert float(tree.posterior["x"].mean()) == pytest.approx(mean(tree), abs=5 / np.sqrt(8000))
    assert tree.posterior.sizes["chain"] == 2 or offset > 0.01


def test_no_unweighted_chain_keeps_its_share_of_burn_in(tmp_path):
    trace = ts.ZarrTrace(tmp_path, chains=2)
    for chain, length in enumerate([60, 100]):
        with trace.writer(chain) as writer:
            writer.extend({"step": np.arange(length)})
    with pytest.warns(TraceWarning, match="unequal length"):
        assert_array_equal(ts.open(tmp_path, burn=0.3).posterior["step"], [range(30, 60)] * 2)
    assert ts.open(tmp_path, burn=0.3, chains=0).posterior["step"].min() == 18
    with pytest.raises(InvalidInputError, match="longest has 100"):
        ts.open(tmp_path, burn=0.6)


def test_saved_weights_take_the_posterior_from_plain_readers(tmp_path):
    run, x = tmp_path / "run", np.linspace(-3, 13, 500)
    with ts.ZarrTrace(run).writer() as writer:
        writer.extend({"x": x})
    ts.save(run, "sample_stats", {"log_weight": (("chain", "draw"), -(x[None] ** 2))}, append=True)
    archive = ts.archive(run, tmp_path / "run.zip")
    for store in run, zarr.storage.ZipStore(archive):
        assert "posterior" not in xr.open_datatree(store, engine="zarr")
        with pytest.raises((KeyError, FileNotFoundError, ValueError)):
            xr.open_zarr(store, group="posterior", consolidated=False)
    assert ts.verify(run).ok and mean(archive) == pytest.approx(0, abs=0.01)
    ts.convert(run, tmp_path / "copy")
    assert "weighted_posterior" in xr.open_datatree(tmp_path / "copy", engine="zarr")
    ts.drop(run, "sample_stats", "log_weight")
    assert_array_equal(xr.open_datatree(run, engine="zarr")["posterior/x"], [x])
