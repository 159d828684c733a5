"""A small fitted model with every group that ArviZ's statistics and plots ask for."""

import arviz as az
import numpy as np
import xarray as xr
from scipy.special import expit
from scipy.stats import bernoulli, norm, poisson

import tracestore as ts
from tests.stats.examples import write

CHAINS, DRAWS, OBSERVATIONS = 4, 60, 12
COORDS = {"side": ["left", "right"], "time": np.arange(OBSERVATIONS)}


def store(path):
    """A continuous outcome `y`, a binary one `z` and a count `n`, all linear in `x`."""
    rng = np.random.default_rng(0)
    shape = CHAINS, DRAWS
    x = np.linspace(-1, 1, OBSERVATIONS)
    observed = {"y": 5 + x + rng.normal(size=x.size), "z": rng.binomial(1, expit(x))}
    observed["n"] = rng.poisson(np.exp(x))
    observed["y"][-1] += 6  # Influential enough to be refitted.
    b = rng.normal([0, 1], 0.4, (*shape, 2))
    sigma = rng.lognormal(0, 0.2, shape)
    mu = b[..., :1] + b[..., 1:] * x
    models = {"y": norm(5 + mu, sigma[..., None]), "z": bernoulli(expit(mu))}
    models["n"] = poisson(np.exp(mu))

    dims = {"b": ["side"]} | {name: ["time"] for name in ("mu", "x", *observed)}
    stats = {"energy": rng.normal(size=shape), "diverging": rng.random(shape) < 0.05}
    stats["reached_max_treedepth"] = rng.random(shape) < 0.02
    write(path, {"b": b, "sigma": sigma, "mu": mu}, stats, coords=COORDS, dims=dims)
    predictions = {name: model.rvs(random_state=rng) for name, model in models.items()}
    groups = {
        "posterior_predictive": predictions,
        "prior_predictive": predictions,
        "log_likelihood": {
            name: (model.logpdf if name == "y" else model.logpmf)(observed[name])
            for name, model in models.items()
        },
        "prior": {"b": rng.normal(size=b.shape), "sigma": rng.lognormal(size=shape)},
        "log_prior": {"b": norm.logpdf(b), "sigma": norm.logpdf(np.log(sigma))},
        "prior_sbc": {"b": rng.integers(0, 100, b.shape)},
        "observed_data": observed,
        "constant_data": {"x": x, "y": np.arange(OBSERVATIONS) % 4 > 0},  # `y`: not censored
    }
    for name, group in az.from_dict(groups, coords=COORDS, dims=dims).children.items():
        ts.save(path, name, group)


class Refitter(az.SamplingWrapper):
    """Stands in for a sampler in cross-validation, by giving the same posterior every time."""

    def sel_observations(self, idx):
        return None, np.atleast_1d(idx)

    def sample(self, modified_observed_data):
        return self.idata_orig

    def get_inference_data(self, fitted_model):
        return fitted_model

    def log_likelihood__i(self, excluded_obs, idata__i):
        return idata__i.log_likelihood["y"].isel(time=excluded_obs)


def moment_matching(tree):
    """The arguments that `az.loo_moment_match` needs for `y`."""
    x, y = tree.constant_data["x"].values, tree.observed_data["y"].values

    def log_likelihood(upars, i):
        mean = 5 + upars.isel(side=0, drop=True) + upars.isel(side=1, drop=True) * x[i]
        return -0.5 * (y[i] - mean) ** 2

    return {
        "upars": tree.posterior["b"],
        "log_prob_upars_fn": lambda b: (
            -0.5 * ((b - xr.DataArray([0, 1], dims="side")) / 0.4) ** 2
        ).sum("side"),
        "log_lik_i_upars_fn": log_likelihood,
        "var_name": "y",
    }
