"""A draw that is built like the last skips the checks, and must be stored as if it had not."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import xarray as xr

import tracestore as ts
from tracestore.errors import InvalidInputError
from tracestore.store.write import feeding
from tracestore.store.write import writer as writing

Pair = namedtuple("Pair", "first second")

DRAWS = {
    "dicts": lambda x: {"a": {"b": x, "c": {"d": np.full(3, -x)}}, "n": int(x)},
    "layers": lambda x: {"layers": [{"w": np.full((2, 3), x + i), "b": x - i} for i in range(3)]},
    "stacks": lambda x: {"v": [x, x + 1], "m": [np.full(2, x), np.full(2, -x)], "t": (x, -x)},
    "tuples": lambda x: ((np.full(2, x), np.full(3, -x)), Pair(np.float32(x), np.full(1, x))),
    "odd keys": lambda x: {"a": {1: x, 0: -x}, "b": OrderedDict(z=x, y=None), "c": {}},
    "one object twice": lambda x: {"a": x, "b": {"c": x, "d": -x}, "e": x},
}


def write(path, draws, stats=None):
    with ts.ZarrTrace(path, chunks=16).writer() as writer:
        for draw in draws:
            writer.append(draw, stats)
    return ts.open(path).posterior.to_dataset().compute()


@pytest.mark.parametrize("make", DRAWS.values(), ids=DRAWS)
def test_nested_draws_are_taken_apart_only_at_the_end_of_a_shard(make, tmp_path, monkeypatch):
    draws, flatten, calls = [make(float(i)) for i in range(40)], feeding.flatten, []
    with monkeypatch.context() as patch:
        patch.setattr(feeding, "flatten", lambda *args: calls.append(args) or flatten(*args))
        quick = write(tmp_path / "quick", draws, {"sampler": {"energy": 1.0}})
    assert len(calls) <= 2 * 4
    monkeypatch.setattr(writing, "fill_row", lambda *_: False)
    xr.testing.assert_equal(quick, write(tmp_path / "careful", draws))


def test_keys_in_another_order_keep_their_values(tmp_path):
    draws = [{"a": {"x": 1.0, "y": 2.0}}] * 3 + [{"a": {"y": 2.0, "x": 1.0}}] * 3
    stored = write(tmp_path / "run", draws)
    assert (stored["a.x"] == 1).all() and (stored["a.y"] == 2).all()


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"n": 9, "w": [np.ones(2)] * 2, "more": 1}, "'a.more' is new"),
        ({"w": [np.ones(2)] * 2, "m": 9}, "'a.n' is missing"),
        ({"n": 9, "w": [np.ones(2)] * 3}, "has shape"),
        ({"n": 9, "w": [np.ones(1)] * 2}, "has shape"),
        ({"n": 9, "w": [1.0, 1.0]}, "has shape"),
        ({"n": 0.5, "w": [np.ones(2)] * 2}, "without loss"),
        ({"n": 2**70, "w": [np.ones(2)] * 2}, "'a.n'"),
        ({"n": 9, "w": [np.ones(2, complex)] * 2}, "without loss"),
    ],
)
def test_a_draw_that_differs_deep_inside_is_refused_and_leaves_no_trace(odd, message, tmp_path):
    with ts.ZarrTrace(tmp_path).writer() as writer:
        for n in range(6):
            if n == 4:
                with pytest.raises(InvalidInputError, match=message):
                    writer.append({"a": odd})
            writer.append({"a": {"n": n, "w": [np.zeros(2)] * 2}})
    stored = ts.open(tmp_path).posterior
    assert stored["a.n"].values.tolist() == [[*range(6)]] and not stored["a.w"].values.any()


def test_keys_come_back_in_the_order_of_writing(tmp_path):
    draw = {"layers": [{"w": np.ones(2), "b": 0.0}], "z": 1.0, "a": {"q": 1.0}, "y": 2.0}
    write(tmp_path, [draw])
    assert [*ts.draws(tmp_path)[0]] == [*draw]
