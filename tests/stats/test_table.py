"""Long summaries, which are rounded and formatted without ArviZ, beside ArviZ's own."""

import pickle

import arviz as az
import numpy as np
import pandas as pd
import pytest
from arviz_stats.base.stats_utils import round_num
from arviz_stats.summary import SummaryDataFrame, _build_fmt_map

import tracestore as ts
from tests.stats.examples import write
from tests.support import run_python
from tracestore.stats.table import LongSummary, for_display, rounded

PRECISIONS = ["2g", "5g", 0, 2, -1, "none"]


def awkward(seed, count=300):
    """Every magnitude, values that lie half way, and those that are not numbers."""
    rng = np.random.default_rng(seed)
    wide = rng.normal(size=count) * 10.0 ** rng.integers(-30, 30, count)
    halves = rng.integers(-2000, 2000, count) * 5 / 10.0 ** rng.integers(0, 5, count)
    return rng.permutation([*wide, *halves, *[0.0, -0.0, 1, 100, np.nan, np.inf, -np.inf] * 5])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rounding_is_arvizs(precision):
    values = awkward(0)
    expected = [round_num(value, precision) for value in values]
    np.testing.assert_array_equal(rounded(values, precision), expected)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_cell_reads_as_in_arviz(precision):
    columns = ["mean", "sd", "eti89_lb", "ess_bulk", "min_ss", "r_hat", "mcse_mean", "mcse_median"]
    table = pd.DataFrame({name: awkward(seed) for seed, name in enumerate(columns)}).rename(str)
    table["mcse_mean"] = table["mcse_mean"].replace(0, 1e-40)  # an error of zero is tested below
    with az.rc_context({"stats.round_to": precision}):
        theirs = SummaryDataFrame(table, fmt_map=_build_fmt_map(table, precision))
        assert LongSummary(table).to_string() == theirs.to_string()
        short = table[:200].assign(label="a", count=1, tick=np.float32(0.123))
        assert for_display(short)._fmt_map == _build_fmt_map(short, precision)


@pytest.mark.parametrize("value", [0.5, 0.1, 1234.5, -3e-9])
def test_a_constant_shows_its_value(value):
    table = ts.summary({"x": np.full((3, 50), value)})
    assert table.to_string().splitlines()[1].split()[:2] == ["x", f"{value:g}"]


def test_a_long_summary_is_arvizs_and_prints_only_its_ends(tmp_path):
    tree = write(tmp_path, {"x": np.random.default_rng(0).normal(size=(2, 40, 210))})
    ours, theirs = ts.summary(tree), az.summary(tree.compute())
    assert ours.to_string() == theirs.to_string()
    assert repr(ours).endswith("[210 rows x 9 columns]")
    assert ["x[0]" in repr(ours), "x[100]" in repr(ours), "x[209]" in repr(ours)] == [1, 0, 1]
    assert repr(pickle.loads(pickle.dumps(ours))) == repr(ours)


def test_arviz_is_not_loaded_for_a_long_summary_and_later_knows_it(tmp_path):
    write(tmp_path, {"x": np.random.default_rng(0).normal(size=(2, 40, 210))})
    code = """
        import sys, tracestore as ts
        table = ts.summary(ts.open(sys.argv[1]))
        shown = repr(table), str(table), table.to_html(), repr(table.T)
        assert "arviz_stats" not in sys.modules
        from arviz_stats.summary import SummaryDataFrame
        assert isinstance(table, SummaryDataFrame)
        assert shown == (repr(table), str(table), table.to_html(), repr(table.T))
    """
    run_python(code, tmp_path)
