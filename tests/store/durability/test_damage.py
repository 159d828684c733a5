import shutil

import numpy as np
import pytest

import tracestore as ts
from tests.store.durability import chain
from tests.store.durability.soak.damage import sample
from tracestore.errors import DamagedRunError, InvalidInputError


@pytest.fixture
def run(tmp_path):
    sample(tmp_path / "run")
    return tmp_path / "run"


def test_damage_is_named_the_rest_reads_and_repair_says_first_what_goes(run):
    (run / "posterior/x/c.1.1.0").write_bytes(b"")
    (damage,) = ts.verify(run).damage
    assert damage[2:] == ("posterior", "x", range(1, 2), range(16, 32))
    x = ts.open(run).posterior["x"]
    with pytest.raises(DamagedRunError, match="'x', chain 1, draws 16 to 31"):
        x.compute()
    np.testing.assert_array_equal(x[1, 32:], chain.draws(1, 32, 40)[0]["x"])
    plan = ts.repair(run, dry_run=True)
    assert plan[0] == "Drop draws 16 to 39 and the checkpoint of chain 1."
    was_damaged = []
    assert ts.repair(run, announce=lambda _: was_damaged.append(not ts.verify(run).ok)) == plan
    assert was_damaged == [True] * len(plan)
    assert [chain.check(chain.read(run, [number])) for number in (0, 1)] == [(40, 5), (16, 5)]
    assert chain.check(chain.read_plainly(run)) == (16, 5)
    assert ts.verify(run).ok and ts.repair(run) == []


def test_a_sound_file_in_the_wrong_place_is_damage(run, tmp_path):
    shutil.copy(run / "posterior/x/c.0.0.0", run / "posterior/x/c.1.0.0")
    sample(tmp_path / "other")
    shutil.copy(tmp_path / "other/posterior/x/c.0.1.0", run / "posterior/x/c.0.1.0")
    assert [each.reason for each in ts.verify(run).damage] == [
        "the file belongs to another array or run"
    ] * 2


def test_a_lost_checkpoint_is_reported_as_missing(run):
    (file,) = (run / "_tracestore/checkpoints/0").iterdir()
    file.unlink()
    assert [each.reason for each in ts.verify(run).damage] == ["the file is missing"]


def test_a_lost_record_is_rebuilt_from_the_files(run):
    for file in run.glob("_tracestore/chains/1.*"):
        file.unlink()
    with pytest.raises(DamagedRunError, match="chain 1 has draws"):
        ts.open(run)
    assert chain.check(ts.open(run, chains=0)) == (40, 5)
    ts.repair(run)
    assert chain.check(ts.open(run)) == (40, 5) and ts.verify(run).ok


def test_lost_labels_and_groups(run):
    for file in [*run.glob("*posterior/i/c.0"), *run.glob("_tracestore/groups/*")]:
        file.unlink()
    assert len(ts.verify(run).damage) == 4
    ts.repair(run)
    tree = ts.open(run)
    assert chain.check(tree) == (40, 5) and ts.verify(run).ok
    assert "i" not in tree.posterior.coords and "observed_data" not in tree.children


def test_checkpoints_keep_types_refuse_objects_and_do_not_pile_up(run):
    state = {"rng": np.random.default_rng(1), ("a", 1): [np.float16(1), None, b"\0"], "big": 2**100}
    with ts.ZarrTrace(run, resume=True).writer(0) as writer:
        for _ in range(3):
            writer.commit(state=state)
        with pytest.raises(InvalidInputError, match=r"state\['f'\].*without pickling"):
            writer.commit(state={"f": print})
    (file,) = (run / "_tracestore/checkpoints/0").iterdir()
    with ts.ZarrTrace(run, resume=True).writer(0) as writer:
        assert writer.state.pop("rng").random() == state.pop("rng").random()
        assert writer.state == state
    file.write_bytes(file.read_bytes()[1:])
    with pytest.raises(DamagedRunError, match="checkpoint of chain 0"):
        ts.ZarrTrace(run, resume=True).writer(0)


def test_a_snapshot_never_shows_draws_that_replaced_its_own(run):
    with ts.ZarrTrace(run, resume=True).writer(0) as writer:
        writer.extend(*chain.draws(0, 40, 45))
    snapshot = ts.open(run, chains=0).posterior["x"]
    with ts.ZarrTrace(run, resume=True).writer(0) as writer:  # back to its checkpoint
        writer.extend(*chain.draws(0, 40, 45, version=1))
    np.testing.assert_array_equal(snapshot[0, :40], chain.draws(0, 0, 40)[0]["x"])
    with pytest.raises(DamagedRunError, match="gone back"):
        snapshot.compute()


def test_a_group_is_not_kept_without_the_labels_that_align_it(run):
    x = ts.open(run).posterior["x"]
    for name, part in (("whole", x), ("part", x[:, 10::2])):
        ts.save(run, name, part)
        (run / name / "draw/c.0").write_bytes(b"")
    assert "Drop the group 'part'." in ts.repair(run)
    tree = ts.open(run)
    assert "part" not in tree.children and (tree["whole/x"] == x).all() and ts.verify(run).ok


@pytest.mark.parametrize("loss", ["repair", "record", "thinning", "import"])
def test_a_bare_writer_is_warned_of_a_state_that_was_left_out(run, tmp_path, loss):
    if loss == "thinning":
        run = ts.restore(ts.archive(run, tmp_path / "a.zip", thin=2), tmp_path / "thin")
    elif loss == "import":
        ts.convert(run, run := tmp_path / "imported")
    else:
        for file in run.glob(f"_tracestore/{'chains/0.' if loss == 'record' else 'check*/0/'}*"):
            file.unlink()
        ts.repair(run)
    with pytest.warns(ts.TraceWarning, match="without its sampler's state"):
        ts.ZarrTrace(run, resume=True).writer(0).close()


def test_a_chain_that_a_repair_has_emptied_does_not_vanish_in_silence(run):
    (run / "posterior/x/c.1.0.0").unlink()
    ts.repair(run)
    with pytest.warns(ts.TraceWarning, match="chain 1: 0"):
        assert list(ts.open(run).posterior.chain) == [0]


def test_a_repair_can_be_undone(run):
    sound = (run / "posterior/x/c.1.1.0").read_bytes()
    for key in ("posterior/x/c.1.1.0", "sample_stats/lp/c.0.0"):
        (run / key).rename(run.parent / key.rpartition("/")[2])
    ts.repair(run)
    shutil.copytree(run / "_tracestore/set-aside/1", run, dirs_exist_ok=True)
    (run / "posterior/x/c.1.1.0").write_bytes(sound)
    (run.parent / "c.0.0").rename(run / "sample_stats/lp/c.0.0")
    assert chain.check(ts.open(run)) == (40, 5) and ts.verify(run).ok


def test_a_group_is_outdated_once_its_run_has_no_draws(tmp_path):
    with ts.ZarrTrace(tmp_path).writer() as writer:
        writer.extend({"x": np.ones(3)})
    ts.save(tmp_path, "derived", ts.open(tmp_path).posterior["x"])
    (tmp_path / "posterior/x/c.0.0").unlink()
    ts.repair(tmp_path)
    ts.ZarrTrace(tmp_path).writer().close()  # which clears a run that has no draws
    with pytest.warns(ts.TraceWarning, match="'derived' is outdated"):
        ts.open(tmp_path)


@pytest.mark.parametrize("stat", ["log_weight", "own"])
def test_a_chain_is_cut_where_its_weights_are_damaged(tmp_path, stat):
    x, attrs = np.arange(24.0).reshape(2, 12), {"weighted_by": stat}
    for number in range(2):
        with ts.ZarrTrace(tmp_path, chains=2, chunks=4, attrs=attrs).writer(number) as writer:
            writer.extend({"x": x[number]}, {stat: np.log1p(x[number]), "lp": x[number]})
    for name, shard in (stat, "c.1.2"), ("lp", "c.0.0"):
        (tmp_path / "weighted_sample_stats" / name / shard).unlink()
    assert "Drop draws 8 to 11 of chain 1." in ts.repair(tmp_path) and ts.verify(tmp_path).ok
    mean = ts.summary(tmp_path, round_to="none")["mean"].item()
    assert mean == pytest.approx(np.average(x.flat[:20], weights=1 + x.flat[:20]))


@pytest.mark.filterwarnings("ignore:.*unequal length")
def test_a_chain_that_has_only_moments_goes_with_them(tmp_path):
    for number in range(2):
        with ts.ZarrTrace(tmp_path, chains=2, keep={"x": "moments"}).writer(number) as writer:
            writer.extend({"x": np.arange(9.0) + number}, {"lp": np.zeros(9)})
    next(tmp_path.glob("_tracestore/moments/0/*")).unlink()
    ts.repair(tmp_path)
    assert ts.verify(tmp_path).ok and ts.summary(tmp_path, round_to="none")["mean"].item() == 5
