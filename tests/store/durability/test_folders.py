"""What people's tools do to a run's folder: they add files, respell names, and fill the disk."""

import errno
import os
import shutil
import unicodedata
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import tracestore as ts
from tests.store.runs import add, contents, expected, shown, write
from tracestore.errors import (
    DamagedRunError,
    InvalidInputError,
    RunExistsError,
    RunNotFoundError,
    WriteError,
)
from tracestore.store.backends import disks
from tracestore.store.read.status import read_status

pytestmark = pytest.mark.filterwarnings("error::tracestore.errors.TraceWarning")

NAMES = ["é", "σ", "y\u0302", "名"]
GROUP = "größe"
WIDE = np.arange(14.0)[:, None] + np.zeros(600)  # too wide to rewrite at each commit
SPELLINGS = {
    "decomposed": partial(unicodedata.normalize, "NFD"),
    "composed": partial(unicodedata.normalize, "NFC"),
    "unzipped": lambda name: name.encode().decode("cp437"),
    "unzipped twice, on a Mac": lambda name: unicodedata.normalize(
        "NFD", name.encode().decode("cp437").encode().decode("cp437")
    ),
}


def extend(writer, stop):
    draws = WIDE[writer.n_draws : stop]
    writer.extend({**dict.fromkeys(NAMES, draws), "mû": draws[:, 0]})
    writer.commit(state=stop)


def writer_of(run, **options):
    return ts.ZarrTrace(run, chunks=16, keep={"mû": "moments"}, **options).writer()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A copy of a live run, with tail files, moments, a checkpoint and a saved group."""
    folder = tmp_path_factory.mktemp("folders")
    with writer_of(folder / "live") as writer:
        extend(writer, 6), extend(writer, 8)
        ts.save(folder / "live", GROUP, {"ñ": 1, "å": 2})
        return shutil.copytree(folder / "live", folder / "run")


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def check(run, draws, names=NAMES):
    assert (found := ts.verify(run)).ok, found
    tree = ts.open(run)
    assert {*tree.children} == {"posterior", "posterior_moments", GROUP}
    assert {*tree.posterior.data_vars} == {*names} and tree[GROUP]["ñ"] == 1
    for name in names:
        assert_array_equal(tree.posterior[name][0], WIDE[:draws])
    assert tree.posterior_moments["mû"].sel(moment="mean") == (draws - 1) / 2


def live_on(run, tmp_path, after_each=lambda: None):
    """Everything that changes a run, in turn."""
    check(run, 8)
    assert ts.repair(run) == [] and not read_status(run).leftovers
    check(ts.archive(run, tmp_path / "a.zip"), 8)
    with writer_of(run, resume=True) as writer:
        assert writer.state == 8
        extend(writer, 12)
        after_each()
        extend(writer, 14)
    ts.save(run, GROUP, {"ñ": 1, "ü": 3}, overwrite=True)
    after_each()
    ts.drop(run, "posterior", "é")
    ts.drop(run, GROUP)
    after_each()
    ts.save(run, GROUP, {"ñ": 1})
    (run / "_tracestore/chains/0.json").write_bytes(b"")
    assert "Restore the record" in ts.repair(run, announce=id)[0]
    check(run, 14, NAMES[1:])
    after_each()
    with writer_of(run, overwrite=True) as writer:
        writer.extend({**dict.fromkeys(NAMES, WIDE[:1]), "mû": [0.0]})
        after_each()
        extend(writer, 3)
    ts.save(run, GROUP, {"ñ": 1})
    check(run, 3)


def test_other_tools_files_stay_and_stop_nothing(run, tmp_path):
    theirs = {}

    def litter():
        for each in [run, *run.rglob("*")]:
            if each.is_dir():
                new = {each / name: b"theirs" for name in (".DS_Store", "Thumbs.db")}
            elif each not in theirs:
                names = ["._{}{}", "{} (conflicted copy 2026-01-02){}", "{}-LAPTOP{}", "{} 2{}"]
                copies = (each.with_name(name.format(each.stem, each.suffix)) for name in names)
                new = dict.fromkeys(copies, each.read_bytes())
            for file in new.keys() - theirs.keys():
                file.write_bytes(theirs.setdefault(file, new[file]))

    litter()
    live_on(run, tmp_path, litter)
    gone = [file for file in theirs if not file.exists() or file.read_bytes() != theirs[file]]
    assert [
        file for file in gone if file.parent.match("staged") or "staged" not in file.parts
    ] == []
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert not {run / name for name in archive.namelist()} & {*theirs}


def test_their_files_are_not_taken_for_lost_draws(tmp_path):
    (tmp_path / "desktop.ini").touch()
    ts.ZarrTrace(tmp_path, chains=2).writer().close()
    for folder in ("chains", "checkpoints/1", "moments/1", "set-aside"):
        (tmp_path / "_tracestore" / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / "_tracestore" / folder / "Thumbs.db").touch()
    assert ts.verify(tmp_path).ok and not read_status(tmp_path).leftovers
    assert shown(write(tmp_path, 1, 3, chains=2)) == expected(1, 3, 2)


@pytest.mark.parametrize("file", ["plots", "plots/zarr.json", "Plots/x/c.0"])
def test_a_group_does_not_take_the_place_of_their_files(tmp_path, file):
    write(tmp_path, 1, 3)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("theirs")
    with pytest.raises(RunExistsError, match="already holds something named 'plots'"):
        ts.save(tmp_path, "plots", {"x": [1]}, overwrite=True)
    assert (tmp_path / file).read_text() == "theirs"


def respell(run, spell):
    for each in sorted(run.rglob("*"), reverse=True):
        each.rename(each.with_name(spell(each.name)))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_copy_that_spells_names_otherwise(run, tmp_path, spelling):
    before, stored = contents(run), read_status(run)
    sizes = list(map(stored.stored_bytes_of, stored.variables))
    respell(run, SPELLINGS[spelling])
    assert contents(run).keys() != before.keys() and any("/tails/" in key for key in before)
    assert list(map(read_status(run).stored_bytes_of, stored.variables)) == sizes
    live_on(run, tmp_path)
    assert len([*run.glob("posterior/*/c.0.0.0")]) == len(NAMES)  # none in two spellings
    assert_array_equal(xr.open_datatree(run, engine="zarr").posterior["é"][0], WIDE[:3])


@pytest.mark.parametrize("group", ["posterior", "pré"])
def test_a_respelled_copy_that_is_copied_back_is_refused(tmp_path, group):
    def store(run, draws):
        values = np.arange(float(draws))
        if group == "posterior":
            with ts.ZarrTrace(run, resume=True, chunks=10).writer() as writer:
                writer.extend({"é": values[writer.n_draws :], "x": values[writer.n_draws :]})
        else:
            ts.save(ts.ZarrTrace(run), group, {"é": values}, overwrite=True)

    store(run := tmp_path / "run", 20)
    respell(copy := shutil.copytree(run, tmp_path / "copy"), SPELLINGS["decomposed"])
    store(copy, 40)
    shutil.copytree(copy, run, dirs_exist_ok=True)

    def files():
        return {each: each.read_bytes() for each in run.rglob("*.*") if each.is_file()}

    before = files()
    for use in (
        lambda: ts.open(run).load(),
        lambda: ts.open(shutil.make_archive(run, "zip", run)).load(),
        lambda: ts.verify(run),
        lambda: ts.repair(run),
        lambda: (
            ts.archive(run, tmp_path / "a.zip") if group == "posterior" else ts.drop(run, group)
        ),
        lambda: ts.drop(run, group, "é"),
        lambda: ts.ZarrTrace(run, resume=True).writer() if group == "posterior" else store(run, 9),
    ):
        with pytest.raises(InvalidInputError, match=r"spellings, '.*e\\u0301.*' and '.*\\xe9"):
            use()
    assert files() == before
    for older in [*run.glob("posterior/é"), *run.glob("pré"), *run.glob("_*/groups/pré.*")]:
        older.rename(tmp_path / older.name)
    assert_array_equal(ts.open(run)[group]["é"].squeeze(), np.arange(40))
    store(run, 50)
    assert ts.verify(run).ok


def test_a_lost_file_is_not_said_to_hold_more_than_the_run(tmp_path):
    with ts.ZarrTrace(tmp_path).writer() as writer:
        writer.extend({"x": np.arange(9.0)})
    (tmp_path / "posterior/x/c.0.0").unlink()
    with pytest.raises(DamagedRunError, match="draws 0 to 8 cannot be read"):
        ts.open(tmp_path).load()


def test_a_packed_folder_that_cannot_be_used_says_to_unpack_it(run, tmp_path_factory):
    packed = tmp_path_factory.mktemp("packed") / "runs"
    with pytest.raises(InvalidInputError, match="Otherwise unzip it"):
        ts.repair(shutil.make_archive(packed, "zip", run))
    with pytest.raises(RunNotFoundError, match="Unpack"):
        ts.open(shutil.make_archive(packed, "gztar", run))
    shutil.copytree(run, run.parent / "deeper" / "other")
    with pytest.raises(RunNotFoundError, match="Unpack"):
        ts.open(shutil.make_archive(packed, "zip", run.parent))


def test_a_url_in_a_path_is_not_taken_for_a_folder(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    uses = ts.ZarrTrace, ts.open, ts.verify, ts.summary
    copies = (partial(copy, run) for copy in (ts.archive, ts.convert, ts.export))
    for use in (*uses, *copies):
        for path in (url := Path("s3://bucket/run.nc"), url.absolute(), str(url)):
            with pytest.raises(InvalidInputError, match="string that starts with s3://"):
                use(path)
    assert os.listdir() == ["run"]
    with pytest.raises(InvalidInputError, match="holds a '#'"):
        ts.ZarrTrace("s3://bucket/run#1")


def test_a_copy_in_the_middle_of_a_switch(run, monkeypatch):
    def fail(*_):
        raise WriteError("killed")

    with monkeypatch.context() as patch, pytest.raises(WriteError):
        patch.setattr("tracestore.store.backends.folder.LocalFolder.move", fail)
        ts.save(run, GROUP, {"ñ": 1, "å": 5}, overwrite=True)
    respell(run, SPELLINGS["decomposed"])
    for _ in range(2):
        check(run, 8)
        assert ts.open(run)[GROUP]["å"] == 5 and ts.repair(run) == []


def test_two_spellings_of_one_name_are_two_variables(tmp_path):
    names = ["é", *(spell("é") for spell in SPELLINGS.values())]
    with ts.ZarrTrace(tmp_path).writer() as writer:
        writer.append(values := {name: float(n) for n, name in enumerate(names)})
    respell(tmp_path, SPELLINGS["decomposed"])
    assert {name: x.item() for name, x in ts.open(tmp_path).load().posterior.items()} == values


def zip_as_info_zip_does(folder, file, top):
    """With folders as members, and names in UTF-8 that are not marked so."""

    class Unmarked(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(), self.flag_bits

    with zipfile.ZipFile(file, "w") as archive:
        for each in folder.rglob("*"):
            member = Unmarked.from_file(each, top + each.relative_to(folder).as_posix())
            archive.writestr(member, b"" if each.is_dir() else each.read_bytes(), 8)
        archive.writestr(f"__MACOSX/{top}_tracestore/._run.json", b"theirs")
    return file


@pytest.mark.parametrize("top", ["", "runs/é/"])
def test_a_zip_of_the_folder_opens(run, tmp_path, top):
    check(zipped := zip_as_info_zip_does(run, tmp_path / "run.zip", top), 8)
    shutil.unpack_archive(zipped, unzipped := tmp_path / "unzipped")
    check(zip_as_info_zip_does(unzipped, tmp_path / "again.zip", "again/"), 8)
    check(ts.restore(ts.archive(zipped, tmp_path / "a.zip"), tmp_path / "restored"), 8)


@pytest.fixture
def fill(monkeypatch):
    """Leaves a folder only so many more blocks than its files take now."""

    def blocks(folder):
        return sum(-(-file.stat().st_size // 4096) for file in folder.rglob("*") if file.is_file())

    def fill(folder, spare):
        limit, write = blocks(folder) + spare, disks._write

        def refusing(descriptor, data):
            if blocks(folder) + -(-len(data) // 4096) > limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write(descriptor, data)

        monkeypatch.setattr(disks, "_write", refusing)

    return fill


@pytest.fixture
def large(tmp_path):
    values = np.random.default_rng(0).normal(size=(5, 4000))
    with ts.ZarrTrace(tmp_path).writer() as writer:
        writer.extend({"x": np.array(expected(1, 5)[0]), "y": values, "small": values[:, 0]})
    ts.save(tmp_path, "extra", {"y": values, "z": 1})
    return tmp_path


@pytest.mark.parametrize("spare", [0, 2, 3, 4])  # for none of a switch, or for its first files
@pytest.mark.parametrize("what", [("posterior", "y"), ("extra", "y"), ("extra",)])
def test_a_drop_makes_room_on_a_full_disk(large, fill, spare, what):
    fill(large, spare)
    ts.drop(large, *what)
    assert not (large / what[0] / "y").exists() and not read_status(large).leftovers
    ts.save(large, "more", {"m": 1})
    assert shown(large) == expected(1, 5) and ("extra" in ts.open(large)) == (len(what) == 2)


def test_a_drop_makes_room_for_a_switch_that_ran_out_of_it(large, fill):
    fill(large, 6)
    with pytest.raises(WriteError):
        ts.save(large, "more", {"m": 1})
    assert (large / "_tracestore/switch.json").exists()
    ts.drop(large, "extra")
    assert shown(large) == expected(1, 5) and {*ts.open(large).children} == {"posterior", "more"}


def test_a_drop_that_is_refused_on_a_full_disk_deletes_nothing(large, fill):
    before = contents(large)
    fill(large, 0)
    with pytest.raises(WriteError, match="No space"):
        ts.drop(large, "posterior", "small")
    with pytest.raises(InvalidInputError, match="Keep one"):
        ts.drop(large, "posterior", ["x", "y", "small"])
    assert contents(large) == before


def test_a_drop_that_frees_nothing_can_be_finished(large, fill, monkeypatch):
    fill(large, -1000)  # as over a quota, or where a snapshot keeps the blocks
    with pytest.raises(WriteError, match="drop them again"):
        ts.drop(large, "posterior", "y")
    monkeypatch.undo()
    ts.drop(large, "posterior", "y")
    assert shown(large) == expected(1, 5)


def test_a_drop_goes_beside_a_live_writer(large):
    write(large, 1, 2, overwrite=True)
    ts.save(large, "extra", {"z": 1})
    with ts.ZarrTrace(large, resume=True).writer() as writer:
        ts.drop(large, "extra")
        add(writer, 1, 4)
    assert shown(large) == expected(1, 4) and "extra" not in ts.open(large)
