"""RevBayes, CosmoSIS and the nested samplers, and the rules that all text shares."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracestore as ts
from tests.formats.importers import samples
from tests.formats.importers.samples import EVIDENCE, LIKELIHOOD, WEIGHT, A, rows
from tracestore.cli.main import main
from tracestore.errors import InvalidInputError, TraceWarning

pytestmark = pytest.mark.filterwarnings(
    "error::tracestore.TraceWarning", "ignore:.*(logs its burn-in|text, which is left out)"
)


@pytest.fixture
def convert(tmp_path):
    def saved_and_converted(files, source=None, saved_as="utf-8", **options):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode(saved_as))
        source = tmp_path / (source or next(iter(files)))
        return ts.convert(source, tmp_path / "run", overwrite=True, **options)

    return saved_and_converted


NESTED = {
    "MultiNest's root": (samples.multinest(), "chains/1-"),
    "MultiNest's file": (samples.multinest("fit_1"), None),
    "MultiNest's folder": (samples.multinest("chains/"), "chains"),
    "MultiNest's dead points": (samples.multinest("m_"), "m_dead-birth.txt"),
    "PolyChord": (samples.polychord(), "p"),
    "UltraNest": (samples.ultranest(), "out"),
    "Cobaya": (samples.cobayas_polychord(), "c"),
    "CosmoSIS": (samples.cosmosis_multinest(), "chain"),
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_runs_have_their_weights_and_evidence(convert, name):
    tree = convert(*NESTED[name], memory="100kB")
    points, stats = tree.weighted_posterior, tree.weighted_sample_stats
    assert [re.sub(".*--", "", each).lower() for each in points.data_vars] == ["a", "b"]
    assert_allclose(next(iter(points.values()))[0], A, rtol=1e-7)
    logs = points["log_weight"].values[0]
    assert_allclose(logs - logs[-1], np.log(WEIGHT / WEIGHT[-1]), atol=1e-6)
    assert_allclose(stats["lp" if name == "Cobaya" else "log_likelihood"][0], LIKELIHOOD, rtol=1e-7)
    assert (tree.attrs["log_evidence"], tree.attrs["log_evidence_error"]) == EVIDENCE
    assert tree.attrs["inference_library"] == name.partition("'")[0]
    assert (
        np.diff(tree.posterior["point_id"][0]) < 0
    ).any()  # shuffled, as they come by likelihood


def test_what_nested_runs_cannot_be_used_for(convert, tmp_path):
    files = samples.ultranest()
    with pytest.raises(InvalidInputError, match="unit cube"):
        convert(files, "out/chains/weighted_post_untransformed.txt")
    tree = convert(files)
    other = ts.convert(tmp_path / "out", tmp_path / "other")
    with pytest.raises(InvalidInputError, match="lacks the stat log_likelihood_birth"):
        ts.concat([tree, other])


def test_a_table_whose_name_ends_like_multinests_report(convert):
    assert convert({"my_stats.dat": "a b\n1 2\n"}).posterior["b"] == 2


def test_multinests_equal_weights(convert):
    files = samples.multinest()
    del files["chains/1-params.json"]
    tree = convert(files, "chains/1-post_equal_weights.dat")
    assert_allclose(tree.posterior["x"][0, :, 0], A[-9:])
    assert_allclose(tree.sample_stats["log_likelihood"][0], LIKELIHOOD[-9:])


def test_a_nested_cosmosis_job_that_was_killed(convert):
    content = samples.cosmosis_multinest()["chain.txt"]
    tree = convert({"chain.txt": content[: content.rindex("#nsample")]})
    assert tree.weighted_posterior.sizes["draw"] == 50 and np.isnan(tree.attrs["log_evidence"])


def test_cosmosis_walkers_importance_weights_and_grids(convert):
    table = np.arange(48.0).reshape(12, 4)
    files = samples.cosmosis("emcee", "prior post", rows(table), "#walkers=4\n")
    tree = convert(files, memory="1kB")
    assert_array_equal(tree.posterior["model--a"], table[:, 0].reshape(3, 4).T)
    assert_array_equal(tree.sample_stats["lp"], table[:, 3].reshape(3, 4).T)
    tree = convert(samples.cosmosis("importance", "old_weight log_weight", rows(table)))
    assert_allclose(tree.weighted_posterior["log_weight"][0], np.log(table[:, 2]) + table[:, 3])
    with pytest.warns(TraceWarning, match="'grid' are not draws"):
        convert(samples.cosmosis("grid", "prior post", rows(table)))


@pytest.mark.parametrize("key", [None, lambda pair: pair[::-1]], ids=["sequential", "mixed"])
def test_revbayes_replicates_are_chains(convert, key):
    tree = convert(samples.revbayes(sorted(np.ndindex(2, 3), key=key)))
    assert list(tree.posterior) == ["er"]
    assert_array_equal(tree.posterior["er"][..., 0], [[0.05, 0.15, 0.25], [1.05, 1.15, 1.25]])
    assert_array_equal(tree.sample_stats["lp"], [[-40.5, -41.5, -42.5]] * 2)


def test_a_replicate_that_repeats_its_rows_is_refused(convert):
    rows = "".join(f"{at}\t{run}\t-3\t-2\t-1\t0.5\n" for at in (0, 10, 20, 10) for run in (0, 1))
    names = "Iteration\tReplicate_ID\tPosterior\tLikelihood\tPrior\tmu\n"
    with pytest.raises(InvalidInputError, match=r"line 8.*wrote twice"):
        convert({"a.log": names + rows})


# Each has the values 0.5 and 2.5e-09 of `é`, and the latter ends its first file.
TEXTS = {
    "table": {"t.csv": "draw,è,é\n1,1,0.5\n2,1,2.5e-09\n"},
    "Stan": {"s.csv": "# method = variational\nlp__,é\n0,9\n0,0.5\n0,2.5e-09\n"},
    "MrBayes": {"a.p": "[ID: 1]\nGen\tlnLike\tlnPrior\té\n0\t-1\t1\t0.5\n9\t-1\t1\t2.5e-09\n"},
    "GetDist": {"g_1.txt": "1 2 0.5\n1 2 2.5e-09\n", "g.paramnames": "é"},
    "Cobaya": {"c.1.txt": "# weight minuslogpost é\n 1 2 0.5\n 1 2 2.5e-09\n"},
    "CosmoSIS": {"c.txt": "#post\té--é\n#sampler=metropolis\n1\t0.5\n1\t2.5e-09\n"},
    "CODA": {"CODAchain1.txt": "1 0.5\n2 2.5e-09\n", "CODAindex.txt": "é 1 2\n"},
}


def values_of(tree):
    return next(x for name, x in tree.posterior.items() if "é" in name).values.tolist()


@pytest.mark.parametrize("name", TEXTS)
def test_encodings(convert, name):
    windows = {file: content.replace("\n", "\r\n") for file, content in TEXTS[name].items()}
    assert values_of(convert(windows, saved_as="utf-16", encoding="cp1252")) == [[0.5, 2.5e-9]]
    with pytest.raises(InvalidInputError, match=r"line \d: this is not UTF-8.*--encoding cp1252"):
        convert(windows, saved_as="cp1252")
    assert values_of(convert(windows, saved_as="cp1252", encoding="cp1252")) == [[0.5, 2.5e-9]]


def test_no_encoding_means_the_default(convert):
    assert values_of(convert(TEXTS["table"], encoding=None)) == [[0.5, 2.5e-9]]


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_file_that_ends_inside_a_character_is_called_cut(tmp_path, name, encoding):
    for file, content in TEXTS[name].items():
        (tmp_path / file).write_bytes(content.encode(encoding))
    first = tmp_path / next(iter(TEXTS[name]))
    first.write_bytes(first.read_bytes()[:-5])
    with pytest.raises(InvalidInputError, match=r"line \d: .*middle of a character.*cut short"):
        ts.convert(first, tmp_path / "run")


def test_labels_in_a_code_page_stay_apart(convert, tmp_path):
    long = {"t.csv": "draw,town,x\n1,Mâcon,1\n1,Mécon,2\n2,Mâcon,3\n2,Mécon,4\n"}
    with pytest.raises(InvalidInputError, match="line 2: this is not UTF-8"):
        convert(long, saved_as="cp1252")
    with pytest.raises(InvalidInputError, match="'ansi' is not an encoding"):
        convert(long, saved_as="cp1252", encoding="ansi")
    assert not main(["convert", f"{tmp_path}/t.csv", f"{tmp_path}/b", "--encoding", "cp1252"])
    assert list(ts.open(tmp_path / "b").posterior["town"]) == ["Mâcon", "Mécon"]


@pytest.mark.parametrize("name", TEXTS)
def test_a_last_number_that_was_cut_is_left_out(convert, name):
    first, content = next(iter(TEXTS[name].items()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if name == "CODA":  # whose index counts the rows
            with pytest.raises(InvalidInputError, match="cut short"):
                convert(TEXTS[name] | {first: content[:-2]})
        else:
            assert values_of(convert(TEXTS[name] | {first: content[:-2]})) == [[0.5]]
    (warning,) = (str(each.message) for each in caught if "no line ending" in str(each.message))
    assert f"{Path(first).name}, line {content.count(chr(10))}:" in warning


def test_only_a_last_row_that_is_written_like_the_others_is_kept(convert):
    whole = "a,b\n1.5e+00,1.5e-09\n2.5e+00,-2.5e+01\n3.5e+00,3.5e-09"
    for lost in range(15):
        with pytest.warns(TraceWarning, match="It is left out" if lost else "It is kept"):
            found = convert({"t.csv": whole[: len(whole) - lost]}).posterior["b"]
        assert found.values.tolist() == [[1.5e-9, -25, 3.5e-9][: 2 if lost else 3]]
    with pytest.warns(TraceWarning, match="It is left out"):
        assert convert({"t.csv": "a\n1.5e-09\n0.5\n2.5"}).posterior.sizes["draw"] == 2


@pytest.mark.parametrize("mark", [",", ";", "\t"])
@pytest.mark.parametrize("name", ["PolyChord", "UltraNest", "Cobaya", "CosmoSIS"])
def test_chains_that_a_spreadsheet_has_saved(convert, name, mark):
    files, source = NESTED[name]
    expected = convert(files, source).weighted_posterior.to_dataset().load()
    first, content = next(iter(files.items()))
    content = re.sub(r"[ \t]+", mark, content).replace("\n", mark + "\r\n")
    content = content if mark == "," else re.sub(r"(?<=\d)\.(?=\d)", ",", content)
    tree = convert(files | {first: content}, source)
    assert tree.weighted_posterior.to_dataset().equals(expected)
    assert tree.attrs["log_evidence"] == EVIDENCE[0]
