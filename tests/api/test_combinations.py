"""Random sequences of what people do to a run, beside a NumPy model of its draws.

Every mean is right or raises: ours exactly, and xarray's on `posterior` to Monte Carlo error.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
import xarray as xr

import tracestore as ts

pytestmark = pytest.mark.filterwarnings("ignore::tracestore.TraceWarning")

KINDS = "plain", "weighted", "unequal", "rounded", "moments"
_LEAST_DONE = 10  # of the actions, so that raising is no way to pass


@dataclass(frozen=True)
class Chain:
    labels: np.ndarray
    x: np.ndarray
    weights: np.ndarray

    def __getitem__(self, key):
        return Chain(self.labels[key], self.x[key], self.weights[key])

    def renumbered(self):
        return replace(self, labels=np.arange(len(self.x)))


class User:
    """Each action changes the tree, and then the model, which one that raises leaves alone."""

    def __init__(self, folder, kind, seed):
        self.rng, self.kind = np.random.default_rng(seed), kind
        self.paths = (folder / str(number) for number in itertools.count())
        self.names = (f"v{number}" for number in itertools.count())
        self.path, self.chains = self.sample(3)
        self.tree = ts.open(self.path)
        self.factors = {"x": 1}  # of each variable, by which it is a multiple of x

    def sample(self, count):
        """Ignoring the weights would move the mean by 3, and keeping a lost chain by over 1."""
        keep = {"rounded": {"x": "float16"}, "moments": {"m": "moments"}}.get(self.kind)
        trace, chains = ts.ZarrTrace(next(self.paths), chains=count, keep=keep), []
        for chain in range(count):
            length = 900 + 300 * chain * (self.kind == "unequal")
            z = self.rng.uniform(-3, 13, length).astype("f2").astype(float)
            logs = -((z - 2) ** 2) / 8 * (self.kind in ("weighted", "unequal"))
            x = (z + 4 * chain * (self.kind != "unequal")).astype("f2").astype(float)
            with trace.writer(chain) as writer:
                writer.extend({"x": x, "m": x}, {"log_weight" if logs.any() else "lp": logs})
            chains.append(Chain(np.arange(length), x, np.exp(logs)))
        return trace.path, chains

    def select_draws(self):
        labels = self.tree["posterior"]["draw"].values
        start, step = labels[len(labels) // 8], self.rng.choice([1, 1, 2])
        self.tree = self.tree.sel(draw=slice(start, None, step))
        self.chains = [each[each.labels >= start][::step] for each in self.chains]

    def select_chains(self):
        if len(self.chains) > 1:
            self.tree = self.tree.sel(chain=self.points["chain"].values[1:])
            self.chains = self.chains[1:]

    def burn(self):
        self.tree = ts.open(self.tree, burn=20)
        self.chains = [each[20:] for each in self.chains]

    def reweigh(self):
        if self.points.name == "weighted_posterior":
            group = self.rng.choice(["weighted_posterior", "weighted_sample_stats"])
            logs = self.points["log_weight"] - self.points["x"].astype(float) / 16
            tree = self.tree.copy()
            tree[group]["log_weight"] = logs.variable.compute()
            self.tree = ts.open(tree)
            self.chains = [replace(c, weights=c.weights * np.exp(-c.x / 16)) for c in self.chains]

    def relabel(self):
        def shifted(group):
            return group.assign_coords(chain=group["chain"] + 10) if "chain" in group else group

        if self.tree["posterior"].sizes["chain"] == len(self.chains):
            self.tree = self.tree.map_over_datasets(shifted)

    def load(self):
        self.tree = self.tree.compute()

    def add_variable(self):
        name, group = next(self.names), self.rng.choice(["posterior", self.points.name])
        self.tree[group][name] = -3 * self.tree[group]["x"]
        self.factors[name] = -3

    def join(self):
        path, chains = self.sample(1)
        length = self.points.sizes["draw"]
        self.tree = ts.concat([self.tree, ts.open(path).sel(draw=slice(length - 1))])
        self.chains = [each.renumbered() for each in (*self.chains, chains[0][:length])]

    def resample(self):
        self.tree = ts.resample(self.tree, random_seed=0)
        x = self.tree["posterior"]["x"].values
        assert x.mean() == pytest.approx(self.mean, abs=self.error(x.size))
        self.chains = [Chain(np.arange(len(each)), each, np.ones(len(each))) for each in x]

    def predict(self):
        source = self.points if self.rng.random() < 0.5 else self.tree
        result = ts.predict(source, lambda _, draw: {"y": 2 * draw["x"]}, backend="numpy")
        self.assert_near(ts.summary(result, round_to="none")["mean"].item() / 2, result["y"].size)
        return result

    def save(self):
        name = next(self.names)
        ts.save(self.path, name, self.predict())
        found = ts.summary(self.path, group=name, round_to="none")["mean"].item()
        saved = ts.open(self.path)[name]["y"]
        self.assert_near(found / 2, saved.size)
        self.assert_near(float(saved.mean()) / 2, saved.size)
        burnt = ts.open(self.path, burn=0.5)
        if "outdated" not in burnt[name].attrs:
            y, x = xr.align(burnt[name]["y"], burnt["posterior/x"])
            assert burnt[name]["y"].size > saved.size / 4
            np.testing.assert_allclose(y, 2 * x)

    def convert(self):
        path = self.path if self.rng.random() < 0.5 else next(self.paths)
        self.copied(ts.convert(self.tree, path, overwrite=True))
        self.path = path

    def archive(self):
        self.copied(ts.open(ts.archive(self.tree, next(self.paths))))

    def export(self):
        ending = self.rng.choice([".nc", ".nc", ".parquet"])
        file = ts.export(self.tree, next(self.paths).with_suffix(ending))
        if ending == ".nc":
            self.tree = xr.load_datatree(file)
        else:
            found = ts.summary(ts.convert(file, next(self.paths)), "x", round_to="none")
            self.assert_near(found["mean"].item(), self.tree["posterior"]["x"].size)

    def copied(self, tree):
        self.tree, self.chains = tree, [each.renumbered() for each in self.chains]

    @property
    def points(self):
        return self.tree.children.get("weighted_posterior", self.tree["posterior"])

    @property
    def mean(self):
        x, weights = (
            np.hstack([getattr(c, name) for c in self.chains]) for name in ("x", "weights")
        )
        return np.average(x, weights=weights)

    def error(self, size):
        return 4 * np.std(self.tree["posterior"]["x"].values) / np.sqrt(size)

    def assert_near(self, found, size):
        assert found == pytest.approx(self.mean, abs=self.error(size))

    def check(self):
        posterior = self.tree["posterior"]
        size = posterior["x"].size
        self.assert_near(float(posterior["x"].mean()), size)
        summary = ts.summary(self.tree, kind="stats", round_to="none")["mean"]
        for found in summary, ts.moments(self.tree).sel(summary="mean"):
            for name in {"x", "m"} & {*summary.index}:
                assert float(found[name]) == pytest.approx(self.mean, rel=1e-9)
            for name in self.factors.keys() & {*summary.index}:
                self.assert_near(float(found[name]) / self.factors[name], size)


ACTIONS = [
    *(User.select_draws, User.select_chains, User.burn, User.relabel, User.load),
    *(User.add_variable, User.join, User.resample, User.predict, User.save),
    *(User.convert, User.archive, User.export, User.reweigh),
]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_every_mean_is_right_or_raises(tmp_path, kind, seed):
    user, done = User(tmp_path, kind, [seed, KINDS.index(kind)]), 0
    for action in user.rng.permutation(ACTIONS):
        try:
            action(user)
        except (ts.TraceError, KeyError) as error:
            print(action.__name__, "raised", repr(error))
        else:
            print(action.__name__)
            done += 1
        user.check()
    assert done >= _LEAST_DONE
