import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracestore as ts
from tests.samplers.support import unchanged
from tests.support import require
from tracestore.errors import InvalidInputError, RunExistsError

pytestmark = pytest.mark.slow

pyro, torch = require("pyro"), require("torch")
MCMC = require("tracestore.samplers.pyro").MCMC
dist, Y = pyro.distributions, torch.tensor([1.0, -0.5, 2.0])


def model(y):
    scale = pyro.sample("scale", dist.HalfNormal(2))
    with pyro.plate("school", 3):
        theta = pyro.deterministic(
            "theta", scale * pyro.sample("z", dist.Normal(0, 1)), event_dim=0
        )
        pyro.sample("y", dist.Normal(theta, 1), obs=y)


def broken(y):
    model(y)
    if torch.is_grad_enabled():
        raise ZeroDivisionError("in the model")


KERNELS = {
    "nuts": lambda: pyro.infer.NUTS(model, max_tree_depth=3),
    "dense": lambda: pyro.infer.NUTS(model, max_tree_depth=3, full_mass=True),
    "hmc": lambda: pyro.infer.HMC(model, step_size=0.3, num_steps=3, adapt_step_size=False),
}


def run(trace, kernel, y=Y, seed=1, warmup=40, draws=20, **options):
    pyro.set_rng_seed(seed)
    mcmc = MCMC(kernel, draws, warmup, trace=trace, disable_progbar=True, **options)
    return mcmc, mcmc.run(y)


@pytest.mark.parametrize("name", KERNELS)
def test_draws_are_pyros_own_after_an_interruption_in_warmup(tmp_path, name):
    kernel = KERNELS[name]()
    step = kernel.sample
    kernel.sample = lambda params: step(params) if kernel._t < 25 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(ts.ZarrTrace(tmp_path, commit_every=1e-3), kernel)
    ours, tree = run(ts.ZarrTrace(tmp_path, resume=True), KERNELS[name]())
    pyro.set_rng_seed(1)
    theirs = pyro.infer.MCMC(KERNELS[name](), 20, 40, disable_progbar=True)
    theirs.run(Y)
    for site, expected in theirs.get_samples().items():
        assert_array_equal(ours.get_samples()[site], expected)
    posterior = tree.posterior
    assert posterior["theta"].dims[2] == "school"
    assert_allclose(posterior["theta"], posterior["scale"] * posterior["z"], rtol=1e-6)
    assert (
        np.flatnonzero(tree.sample_stats["diverging"]).tolist()
        == theirs.diagnostics()["divergences"]["chain 0"]
    )


def test_spawned_chains_and_refusals(tmp_path):
    options = {"num_chains": 2, "mp_context": "spawn", "save_params": ["z"], "save_warmup": True}
    _, tree = run(ts.ZarrTrace(tmp_path / "a"), KERNELS["hmc"](), **options)
    _, alone = run(ts.ZarrTrace(tmp_path / "b"), KERNELS["hmc"](), seed=2)
    assert_array_equal(tree.posterior["z"][1], alone.posterior["z"][0])
    assert tree.warmup_posterior["z"].shape == (2, 40, 3)
    for changed, named in [
        ({"y": Y + 1}, "the log density of 'y'"),
        ({"seed": 3}, "seed was 2"),
        ({"warmup": 9}, "warmup_steps"),
    ]:
        with pytest.raises(InvalidInputError, match=named):
            run(
                ts.ZarrTrace(tmp_path / "b", resume=True), KERNELS["hmc"](), **{"seed": 2} | changed
            )
    with pytest.raises(ZeroDivisionError, match="in the model"):
        run(ts.ZarrTrace(tmp_path / "c"), pyro.infer.NUTS(broken), num_chains=2, mp_context="spawn")


@pytest.mark.parametrize("by_chain", [False, True])
def test_a_choice_of_samples_is_pyros(tmp_path, by_chain):
    values = {"x": torch.arange(90.0).reshape(3, 10, 3), "y": -torch.arange(30.0).reshape(3, 10)}
    with ts.ZarrTrace(tmp_path, chunks=4).writer(range(3)) as writer:
        writer.extend(values)
    mcmc = MCMC(KERNELS["hmc"](), 10, num_chains=3, trace=ts.ZarrTrace(tmp_path))
    for count in (None, 1, 50):
        pyro.set_rng_seed(0)
        expected = pyro.infer.mcmc.util.select_samples(values, count, by_chain)
        pyro.set_rng_seed(0)
        torch.testing.assert_close(mcmc.get_samples(count, by_chain), expected, rtol=0, atol=0)
    assert mcmc.get_samples(by_chain)["y"].shape == ((3, 10) if by_chain else (30,))


class Cycling(pyro.infer.HMC):
    """Its step size follows from the steps so far, which it keeps in a `history`."""

    def __init__(self, history):
        super().__init__(model, step_size=0.3, num_steps=3, adapt_step_size=False)
        self.history = history

    def sample(self, params):
        self._adapter.step_size = 0.1 + 0.1 * (len(self.history) % 3)
        self.history.append(params["scale"])
        return super().sample(params)


def test_a_kernels_own_state_is_resumed_or_refused_by_name(tmp_path):
    def sample(name, history, draws):
        trace = ts.ZarrTrace(tmp_path / name, resume=True)
        return run(trace, Cycling(history), warmup=3, draws=draws)[1].posterior["z"]

    sample("list", [], 4)
    assert_array_equal(sample("list", [], 9), sample("whole", [], 9))
    sample("deque", collections.deque(), 4)
    with unchanged(tmp_path / "deque"), pytest.raises(InvalidInputError, match=r"Cycling\.history"):
        sample("deque", collections.deque(), 9)


def test_another_start_is_named_and_a_refusal_changes_nothing(tmp_path):
    def kernel(scale=1.0, step_size=0.5, initial_params=None):
        strategy = pyro.infer.autoguide.init_to_value(values={"scale": torch.tensor(scale)})
        made = pyro.infer.HMC(
            model, step_size=step_size, num_steps=1, adapt_step_size=False, init_strategy=strategy
        )
        made.initial_params = initial_params
        return made

    options = {"warmup": 3, "draws": 9}
    trace, same = ts.ZarrTrace(tmp_path / "a", resume=True), kernel()
    run(trace, same, warmup=3, draws=4)
    start = {"scale": torch.tensor(0.0), "z": torch.zeros(3)}
    for changed, named in [
        ({"scale": 2.0}, "init_strategy was"),
        ({"step_size": 0.25}, "step_size was"),
        ({"initial_params": start}, "the kernel's initial_params was"),
    ]:
        with unchanged(trace.path), pytest.raises(InvalidInputError, match=named):
            run(trace, kernel(**changed), **options)
    with unchanged(trace.path), pytest.raises(RunExistsError):
        run(ts.ZarrTrace(trace.path), same, **options)
    with unchanged(trace.path), pytest.raises(InvalidInputError, match="theta"):
        run(trace, same, save_params=["z"], **options)
    left = torch.get_rng_state()
    assert_array_equal(left, torch.manual_seed(1).get_state())
    assert (same._t, same.initial_params) == (0, None)
    _, whole = run(ts.ZarrTrace(tmp_path / "b"), kernel(), **options)
    assert_array_equal(run(trace, same, **options)[1].posterior["z"], whole.posterior["z"])


def test_a_factor_in_save_params_is_refused_before_sampling(tmp_path):
    def with_factor():
        pyro.factor("penalty", -(pyro.sample("x", pyro.distributions.Normal(0.0, 1.0)) ** 2))

    trace = ts.ZarrTrace(tmp_path / "run")
    mcmc = MCMC(pyro.infer.NUTS(with_factor), 5, trace=trace, save_params=["x", "penalty"])
    with pytest.raises(InvalidInputError, match=r"save_params has \['penalty'\]"):
        mcmc.run()
    assert not (tmp_path / "run").exists()
