"""Frozen and tied weights are stored once, read as any others, and noticed when they change."""

import copy
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import tracestore as ts
from tests.support import require
from tracestore._utils import checksums
from tracestore.errors import DamagedRunError, InvalidInputError, TraceWarning
from tracestore.store.backends import disks
from tracestore.store.write import frozen

torch = require("torch")
nn = torch.nn


def network(width=300, dtype=None):
    """A frozen base, and a small head that is tied to a second one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, 2), nn.Linear(width, 2))
    model[0].requires_grad_(False)
    model[2].weight = model[1].weight
    return model.to(dtype)


def step(model):
    with torch.no_grad():
        for weights in model.parameters():
            if weights.requires_grad:
                weights += torch.randn_like(weights)


def snapshot(model):
    return {name: x.float().numpy().copy() for name, x in model.state_dict().items()}


def sample(writer, model, draws, change=lambda draw: None, **options):
    history = []
    for draw in range(writer.n_draws, draws):
        step(model)
        change(draw)
        writer.append(model, **options)
        history.append(snapshot(model))
    return history


def assert_holds(run, history, chain=0):
    posterior = ts.open(run).posterior
    assert list(posterior) == list(history[0])
    for name in history[0]:
        assert_array_equal(posterior[name][chain], [draw[name] for draw in history])


def disk(path):
    return sum(each.stat().st_size for each in path.rglob("*") if each.is_file())


def constants(path):
    return sorted((path / "_tracestore/constants").iterdir())


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chains_and_checkpoints_share_one_copy_of_the_frozen_weights(run, dtype):
    for chain in range(2):
        model = network(700, dtype)
        with ts.ZarrTrace(run, chains=2, draws=8).writer(chain) as writer:
            history = sample(writer, model, 8, state=(model, torch.default_generator))
    assert_holds(run, history, chain=1)
    assert disk(run) < 1.25 * sum(each.nbytes for each in model.parameters())
    assert ts.verify(run).ok and not (run / "posterior/2.weight").exists()


def test_bfloat16_takes_two_bytes_in_draws_and_checkpoints(run):
    model = nn.Linear(700, 700).to(torch.bfloat16)
    with ts.ZarrTrace(run, draws=4).writer() as writer:
        history = sample(writer, model, 4, state=model)
    assert_holds(run, history)
    assert disk(run) < 1.05 * 5 * model.weight.nbytes
    with ts.ZarrTrace(run, resume=True).writer() as writer:
        assert writer.state["weight"].equal(model.weight)


def test_a_resume_restores_the_base_and_goes_on_to_the_same_bits(run, tmp_path):
    def job(path, draws, spoil=False):
        model = network()
        if spoil:
            model[0].weight.data.zero_()
        with ts.ZarrTrace(path, resume=True).writer() as writer:
            state = writer.restore((model, torch.default_generator))
            return sample(writer, model, draws, state=lambda: state)

    job(run, 3), job(run, 6, spoil=True)
    assert_holds(run, job(tmp_path / "whole", 6))
    assert len(constants(run)) == 2


CHANGES = {
    "in place": lambda layer: layer.weight[5, 7].add_(1),
    "all through data": lambda layer: layer.weight.data.mul_(2),
    "one through data": lambda layer: layer.weight.data[5, 7].add_(1),
    "one through numpy": lambda layer: np.add.at(layer.weight.numpy(), (5, 7), 1),
    "two signs through data": lambda layer: layer.weight.data[5, 7:9].neg_(),
    "new memory": lambda layer: setattr(layer.weight, "data", layer.weight + 1),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1, False)),
    "thawed": lambda layer: layer.requires_grad_(True),
}


SETTLED = 0.15  # seconds, after which a file's time is trusted


def held(memory, folder, width=1500):
    """A network whose frozen weights lie in this kind of memory."""
    model = network(width)
    weight = model[0].weight
    if memory == "shared":
        model.share_memory()
    elif memory != "own":
        np.save(folder / "base.npy", weight.numpy())
        mode = {"private file": "c", "shared file": "r+"}[memory]
        weight.data = torch.from_numpy(np.load(folder / "base.npy", mmap_mode=mode))
        time.sleep(SETTLED)
    return model


MEMORIES = ["own", "shared", "private file", "shared file"]


@pytest.mark.parametrize("memory", ["own", "private file"])
@pytest.mark.parametrize("how", CHANGES)
def test_a_frozen_weight_that_changes_is_stored(run, tmp_path, how, memory):
    model = held(memory, tmp_path)
    with ts.ZarrTrace(run).writer() as writer:
        history = sample(writer, model, 2)
        writer.commit()
        history += sample(writer, model, 5, lambda n: n == 3 and CHANGES[how](model[0]))
    assert not np.array_equal(history[0]["0.weight"], history[4]["0.weight"])
    assert_holds(run, history)


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("place", [(0, 0), (700, 3), (-1, -1)])
def test_one_value_that_changes_for_one_draw_is_stored(run, tmp_path, memory, place):
    model = held(memory, tmp_path)
    view = model[0].weight.numpy()  # older than the writer, so torch sees nothing at all

    def flip(draw):
        if draw in (2, 3):
            view[place] *= -1

    with ts.ZarrTrace(run).writer() as writer:
        history = sample(writer, model, 5, flip, state=model)
        view[place] = 7
        writer.commit(state=model)
    assert_holds(run, history)
    assert history[2]["0.weight"][place] == -history[4]["0.weight"][place] != 0
    with ts.ZarrTrace(run, resume=True).writer() as writer:
        assert writer.state["0.weight"][place] == 7


@pytest.mark.parametrize("how", ["rewritten", "replaced", "deleted", "moved to shared memory"])
def test_mapped_weights_are_followed_whatever_becomes_of_their_file(run, tmp_path, how):
    model, file = held("private file", tmp_path), tmp_path / "base.npy"

    def change(draw):
        if draw == 2 and how == "rewritten":
            with file.open("r+b") as opened:
                opened.seek(-4, os.SEEK_END)
                opened.write(np.float32(7).tobytes())
        elif draw == 2 and how == "moved to shared memory":
            model.share_memory()
        elif draw == 2:
            file.unlink()
            if how == "replaced":
                np.save(file, np.zeros((1500, 1500), "f4"))
        elif draw == 4:
            model[0].weight.data[5, 7] += 1

    with ts.ZarrTrace(run).writer() as writer:
        history = sample(writer, model, 6, change)
    assert_holds(run, history)


@pytest.mark.parametrize("pause", [0, SETTLED])
@pytest.mark.parametrize("parent", [None, "/dev/shm"])
def test_writes_through_another_mapping_of_the_file_are_stored(run, parent, pause):
    if parent and not os.path.isdir(parent):
        pytest.skip("there is no RAM disk")
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        model = held("private file", Path(folder), width=300)
        other = np.load(Path(folder) / "base.npy", mmap_mode="r+")

        def write(draw):
            other[-1, -1] = draw
            time.sleep(pause)

        with ts.ZarrTrace(run).writer() as writer:
            history = sample(writer, model, 4, write)
    assert [each["0.weight"][-1, -1] for each in history] == [0, 1, 2, 3]
    assert_holds(run, history)


@pytest.mark.skipif(not os.access("/proc/self/pagemap", os.R_OK), reason="needs Linux's page map")
def test_weights_that_are_mapped_by_safetensors_are_read_only_for_the_first_draw(
    run, tmp_path, monkeypatch
):
    model, read, checksum = network(1500), [], frozen.checksum
    require("safetensors.torch").save_file({"weight": model[0].weight}, tmp_path / "base")
    model[0].weight.data = require("safetensors.torch").load_file(tmp_path / "base")["weight"]
    if not disks.is_on(tmp_path, b"ext4|xfs"):
        pytest.skip("needs ext4 or XFS")
    time.sleep(SETTLED)
    monkeypatch.setattr(frozen, "checksum", lambda x: read.append(x.nbytes) or checksum(x))
    with ts.ZarrTrace(run).writer() as writer:
        history = sample(writer, model, 5, state=model)
    assert read.count(model[0].weight.nbytes) == 1
    assert_holds(run, history)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32])
def test_the_sums_for_a_device_notice_swaps_and_pairs_of_signs(dtype):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randperm(5000, generator=generator).to(dtype)
    for pair in [[0, 1], [3, 3 + 1021], [17, 4999], [4998, 4999]]:
        swapped, negated = bits.clone(), bits.clone()
        swapped[pair] = bits[pair[::-1]]
        negated[pair] ^= torch.iinfo(dtype).min
        assert not checksums._sums(swapped).equal(checksums._sums(bits))
        assert not checksums._sums(negated).equal(checksums._sums(bits))


def test_a_thawed_weight_is_stored_whatever_moves_it(run):
    model = nn.Sequential(nn.Embedding(3000, 1000).requires_grad_(False), nn.Linear(1000, 1))
    with ts.ZarrTrace(run).writer() as writer:
        writer.append(model, state=model)
        history = [snapshot(model)]
        optimiser = torch.optim.Adam(model.requires_grad_(True).parameters(), fused=True)
        for _ in range(2):
            model(torch.tensor([7])).sum().backward()
            optimiser.step()
            writer.append(model, state=model)
            history.append(snapshot(model))
    assert_holds(run, history)


def test_untied_draws_do_not_fit_a_tied_model(run):
    model = network()
    model[2].weight = nn.Parameter(model[1].weight.detach().clone())
    with ts.ZarrTrace(run).writer() as writer:
        sample(writer, model, 2, state=model)
    with pytest.raises(InvalidInputError, match=r"ties '1\.weight' to '2\.weight'"):
        ts.draws(run, like=network())
    refused = pytest.raises(InvalidInputError, match="differ in the checkpoint")
    with ts.ZarrTrace(run, resume=True).writer() as writer, refused:
        writer.restore(network())


@pytest.mark.parametrize("how", ["join", "chains", "change", "keep", "set aside"])
def test_no_base_passes_for_draws_that_had_another(tmp_path, how):
    def with_base(number):
        model = network(20)
        model[0].weight.add_(number)
        return model

    def add(writer, model):
        step(model)
        writer.append({"1.weight": model[1].weight, "1.bias": model[1].bias}, state=model)

    data = tmp_path / "0"
    for number in range(2 if how in ("join", "chains") else 1):
        path, model = tmp_path / str(number * (how == "join")), with_base(number)
        options = {"chains": {"chains": 2}, "keep": {"keep": {"0": None}}}.get(how, {})
        with ts.ZarrTrace(path, **options).writer(number * (how == "chains")) as writer:
            sample(writer, model, 2) if how in ("keep", "set aside") else add(writer, model)
            if how == "change":
                model[0].weight.add_(1)
                add(writer, model)
            elif how == "set aside":
                with pytest.warns(TraceWarning):
                    writer.rewind(1)
                (data,) = (path / "_tracestore/set-aside").iterdir()
    if how == "join":
        data = ts.concat([tmp_path / "0", tmp_path / "1"])
    with pytest.raises(InvalidInputError, match="base"):
        ts.draws(data, like=with_base(1), partial=True)
    if how in ("keep", "set aside"):
        assert ts.draws(data, like=with_base(0), partial=True)[-1][1].bias.equal(model[1].bias)
    else:
        with pytest.raises(InvalidInputError, match="base of only some"):
            ts.draws(data, like=with_base(0), partial=True)


def test_a_change_after_the_last_draw_is_no_fault(run):
    model = network(1500)
    with ts.ZarrTrace(run).writer() as writer:
        history = sample(writer, model, 2)
        model[0].weight.data.zero_()
    assert_holds(run, history)


def test_weights_that_are_untied_later_are_refused(run):
    model = network()
    with ts.ZarrTrace(run).writer() as writer:
        history = sample(writer, model, 2)
        writer.append(model.state_dict())
        model[2].weight = nn.Parameter(model[1].weight + 1)
        with pytest.raises(InvalidInputError, match=r"'2\.weight' was tied to '1\.weight'"):
            writer.append(model)
    assert_holds(run, [*history, history[-1]])


def test_a_network_that_takes_no_gradient_at_all_has_nothing_frozen(run):
    model = network().requires_grad_(False)
    with ts.ZarrTrace(run).writer() as writer:
        writer.append(model)
    assert "0.weight" in xr.open_datatree(run, engine="zarr").posterior


def test_keep_can_ask_for_every_draw_or_for_none(run):
    model, keep = network(), {"0.weight": "draws", "0.bias": None, "[12].*": "float16"}
    with ts.ZarrTrace(run, keep=keep).writer() as writer:
        history = sample(writer, model, 3)
    plain = xr.open_datatree(run, engine="zarr").posterior
    assert plain["0.weight"].shape == (1, 3, 300, 300) and "0.bias" not in ts.open(run).posterior
    assert_array_equal(
        ts.open(run).posterior["2.weight"][0, 2], history[2]["2.weight"].astype("f2")
    )


def test_a_frozen_average_in_the_state_leaves_no_files_behind(run):
    model = nn.Linear(200, 200)
    average = copy.deepcopy(model).requires_grad_(False)
    with ts.ZarrTrace(run).writer() as writer:
        for _ in range(4):
            step(model)
            average.weight.data.lerp_(model.weight.data, 0.1)
            writer.append(model, state=(model, average))
            assert len(constants(run)) == 1
    assert not constants(run)
    with ts.ZarrTrace(run, resume=True).writer() as writer:
        assert writer.state[1]["weight"].equal(average.weight)


def test_wrappers_leave_no_trace_in_the_names(run):
    model = nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager"))
    with ts.ZarrTrace(run).writer() as writer:
        writer.append(torch.compile(nn.DataParallel(model), backend="eager"))
    assert list(ts.open(run).posterior) == ["0.weight", "0.bias"]
    with ts.ZarrTrace(run, overwrite=True).writer() as writer:
        writer.append(model.state_dict())  # as earlier releases named a module's weights
    with ts.ZarrTrace(run, resume=True).writer() as writer:
        writer.append(model)
    assert list(ts.open(run).posterior) == ["0._orig_mod.weight", "0._orig_mod.bias"]


@pytest.fixture
def sampled(run):
    """Its frozen bias changes at draw 4."""
    model = network()
    with ts.ZarrTrace(run).writer() as writer:
        return sample(writer, model, 8, lambda n: n == 4 and model[0].bias.add_(1), state=model)


def test_any_part_of_a_frozen_variable_reads_right(run, sampled):
    posterior, rng = ts.open(run).posterior, np.random.default_rng(0)
    weight, bias = (np.array([draw[name] for draw in sampled]) for name in ("0.weight", "0.bias"))
    picks = rng.integers(300, size=9)
    assert_array_equal(posterior["0.weight"][0, ::-3, picks, 7], weight[::-3, picks, 7])
    assert_array_equal(posterior["0.bias"][0, [7, 0, 7], ::-2], bias[[7, 0, 7], ::-2])
    assert np.allclose(posterior["0.bias"].mean(("chain", "draw")), bias.mean(0), atol=1e-6)


def test_diagnostics_pass_over_what_never_moved(run, sampled):
    mean = ts.summary(run, var_names=["0.weight"], kind="stats", fmt="xarray", round_to="none")
    assert np.allclose(mean["0.weight"].sel(summary="mean"), sampled[0]["0.weight"])
    max(constants(run), key=lambda file: file.stat().st_size).unlink()  # so none of these reads it
    for result in (ts.rhat(run), ts.ess(run), ts.moments(run), ts.summary(run, fmt="xarray")):
        assert "0.weight" not in result and "0.bias" in result
    assert "0.bias" not in ts.ess(ts.open(run).isel(draw=slice(4, None)))
    assert "Frozen variables were not checked: 1." in str(ts.diagnose(run))


def test_copies_keep_one_copy_too(run, sampled, tmp_path):
    restored = ts.restore(ts.archive(run, tmp_path / "a.zip"), tmp_path / "restored")
    ts.convert(run, tmp_path / "converted")
    ts.archive(ts.open(run), tmp_path / "b.zip")
    for name in ("a.zip", "b.zip", "restored", "converted"):
        assert_holds(tmp_path / name, sampled)
        assert ts.verify(tmp_path / name).ok
    assert (tmp_path / "b.zip").stat().st_size < disk(tmp_path / "converted") * 2 < 4 * disk(run)
    with ts.ZarrTrace(restored, resume=True).writer() as writer:
        model = writer.restore(network())
        assert_holds(run, [*sampled[:-1], snapshot(model)])
        writer.append(model)
    names = ["0.bias", "2.weight"]
    ts.archive(run, tmp_path / "part.zip", var_names=names, thin=2)
    assert_holds(tmp_path / "part.zip", [{n: draw[n] for n in names} for draw in sampled[::2]])
    assert (tmp_path / "part.zip").stat().st_size < 300 * 300 * 4 / 2


def test_dropping_and_overwriting_free_the_files(run):
    model = network()
    with ts.ZarrTrace(run).writer() as writer:
        history = sample(writer, model, 3)
    ts.drop(run, "posterior", var_names=["0.weight", "1.weight"])
    kept = ["0.bias", "1.bias", "2.weight", "2.bias"]
    assert_holds(run, [{name: draw[name] for name in kept} for draw in history])
    assert len(constants(run)) == 1 and ts.verify(run).ok
    model = network(20)
    with ts.ZarrTrace(run, overwrite=True).writer() as writer:
        history = sample(writer, model, 3)
    assert_holds(run, history)
    assert len(constants(run)) == 2


def test_damage_to_a_frozen_weight_costs_no_other_draw(run, sampled):
    largest = max(constants(run), key=lambda file: file.stat().st_size)
    largest.write_bytes(b"x" + largest.read_bytes()[1:])
    with pytest.raises(DamagedRunError, match="frozen values"):
        ts.open(run).posterior["0.weight"].load()
    assert [each.variable for each in ts.verify(run).damage] == ["0.weight"]
    ts.repair(run)
    assert_holds(run, [{n: x for n, x in draw.items() if n != "0.weight"} for draw in sampled])
    assert ts.verify(run).ok


def test_a_rewind_sets_aside_only_what_moved(run, sampled):
    with ts.ZarrTrace(run, resume=True).writer() as writer, pytest.warns(TraceWarning):
        writer.rewind(3)
    assert_holds(run, sampled[:3])
    (aside,) = (run / "_tracestore/set-aside").iterdir()
    assert_holds(
        aside, [{n: x for n, x in draw.items() if n != "0.weight"} for draw in sampled[3:]]
    )
    assert len(constants(run)) == 2
