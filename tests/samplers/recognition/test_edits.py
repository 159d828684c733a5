"""Every edit of a model that changes a number is refused, and the model itself never is."""

import json
import re
import shutil
import subprocess
import sys
import warnings
from functools import partial

import numpy as np
import pytest

import tracestore as ts
from tests.samplers.recognition import models
from tests.support import REPOSITORY, require, run_python
from tracestore.errors import InvalidInputError
from tracestore.store.backends import folder_at
from tracestore.store.format import catalog
from tracestore.store.format.documents import put_document
from tracestore.testing import check_edits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The same function keeps")]

BY_SITE = {
    "prior": "density of 'mu'",
    "prior family": "density of 'mu'",
    "likelihood": "density of 'y'",
    "data": "density of 'y'",
    "transform": "scale",
    "deterministic": "value of 'twice'",
}
WHOLE = dict.fromkeys(["prior", "prior family", "likelihood", "data"], "the log density")
OPAQUE = {"python op": "density of 'opaque'"}
# By sampler, each edit and what its refusal names.
EDITS = {
    "pymc": BY_SITE | {"scan": "density of 'path'", "custom density": "density of 'custom'"},
    "pymc_slice": OPAQUE,
    "numpyro": BY_SITE,
    "numpyro_opaque": OPAQUE,
    "pyro": BY_SITE | OPAQUE,
    "blackjax": WHOLE,
    "blackjax_opaque": {"python op": "the log density"},
    "jax": dict.fromkeys(WHOLE, "another model"),
    "jax_opaque": {"python op": "after a step"},
    "emcee": WHOLE | {"deterministic": "value of 'blobs'"},
    "netket": dict.fromkeys(["prior", "likelihood", "data"], "amplitude") | {"power": "settings"},
}


def in_own_process(check, name, folder):
    """NetKet changes JAX for the whole process."""
    require(name.partition("_")[0], load=False)
    if name != "netket":
        return check(name, folder)
    code = f"import sys, {__name__} as t; t.{check.__name__}(*sys.argv[1:])"
    return run_python(code, name, folder)


def edited(name):
    rng = np.random.default_rng(0)
    sizes = {edit: float(10 ** rng.uniform(-1.5, 0)) for edit in EDITS[name]}
    if name == "jax_opaque":  # which shows an edit inside a callback only by deciding otherwise
        sizes["python op"] = 1.0
    return {edit: partial(getattr(models, name), **{edit: x}) for edit, x in sizes.items()}


def edits_are_refused(name, _):
    for edit, message in check_edits(getattr(models, name), edited(name), draws=6).items():
        assert EDITS[name][edit] in message, (edit, message)
        assert not re.search("'[0-9a-f]{16}'", message), message


@pytest.mark.parametrize("name", EDITS)
def test_each_edit_is_refused_by_name(tmp_path, name):
    in_own_process(edits_are_refused, name, tmp_path)


def change_manifest(path, change):
    folder = folder_at(path)
    body = json.loads((path / f"{catalog.MANIFEST}.json").read_text())
    body = {key: value for key, value in body.items() if not key.startswith("tracestore_")}
    change(body)
    put_document(folder, catalog.MANIFEST, body)


def older_runs_are_checked(name, folder):
    from pathlib import Path

    sample, path = getattr(models, name), Path(folder) / "run"
    sample(ts.ZarrTrace(path), 6)
    change_manifest(path, lambda body: body.pop("probes"))
    for edit, other in edited(name).items():
        with pytest.raises(InvalidInputError, match="started with"):
            other(ts.ZarrTrace(path, resume=True), 9)
            pytest.fail(f"{edit} was accepted")
    with warnings.catch_warnings():
        warnings.simplefilter("error", ts.TraceWarning)
        warnings.filterwarnings("ignore", "The same function keeps")
        sample(ts.ZarrTrace(path, resume=True), 9)
    assert ts.open(path).posterior.sizes["draw"] == 9


@pytest.mark.parametrize(
    "name", ["pymc", "numpyro_opaque", "pyro", "blackjax_opaque", "emcee", "netket"]
)
def test_a_run_without_points_is_checked_against_its_draws(tmp_path, name):
    in_own_process(older_runs_are_checked, name, tmp_path)


def test_a_run_without_points_or_density_says_so_and_keeps_its_old_refusals(tmp_path, monkeypatch):
    visits = require("tracestore.samplers.pymc.probes").Visits
    monkeypatch.setattr(visits, "with_newest", lambda *_: [])  # as in earlier releases
    models.pymc_slice(ts.ZarrTrace(tmp_path), 6)
    change_manifest(tmp_path, lambda body: body.pop("probes"))
    for edit in ("likelihood", "data", "deterministic"):
        with pytest.raises(InvalidInputError, match="another model"):
            models.pymc_slice(ts.ZarrTrace(tmp_path, resume=True), 9, **{edit: 1})
    with pytest.warns(ts.TraceWarning, match="no log density to check"):
        models.pymc_slice(ts.ZarrTrace(tmp_path, resume=True), 9)


@pytest.mark.parametrize("name", ["pymc", "numpyro", "pyro", "blackjax", "emcee"])
def test_a_model_that_computes_the_same_resumes(tmp_path, name):
    require(name)
    getattr(models, name)(ts.ZarrTrace(tmp_path), 6)
    first = ts.open(tmp_path).posterior.to_dataset().compute()
    for draws in (8, 10):
        with warnings.catch_warnings(action="ignore", category=ts.TraceWarning):
            getattr(models, name)(ts.ZarrTrace(tmp_path, resume=True), draws, **models.REWRITTEN)
        posterior = ts.open(tmp_path).posterior.to_dataset()
        assert posterior.sizes["draw"] == draws and posterior.isel(draw=slice(6)).equals(first)
        change_manifest(tmp_path, lambda body: body.pop("probes", None))  # as in earlier releases


@pytest.mark.parametrize("has_points", [True, False])
def test_a_kernel_that_hides_its_density_may_be_rewritten_only_by_an_upgrade(tmp_path, has_points):
    def as_older_jax(body):
        body["attrs"]["inference_library_version"] = body["probes"]["versions"]["jax"] = "0.8.0"

    trace = ts.ZarrTrace(tmp_path, resume=True)
    models.jax_opaque(trace, 6)
    with pytest.raises(InvalidInputError, match="too little to show that it computes the same"):
        models.jax_opaque(trace, 9, **models.REWRITTEN)
    change_manifest(tmp_path, as_older_jax)
    if has_points:
        with pytest.raises(InvalidInputError, match="after a step has changed"):
            models.jax_opaque(trace, 9, **{"python op": 1.0}, **models.REWRITTEN)
    else:
        change_manifest(tmp_path, lambda body: body.pop("probes"))
    with pytest.warns(ts.TraceWarning):
        assert models.jax_opaque(trace, 9, **models.REWRITTEN).posterior.sizes["draw"] == 9


@pytest.mark.parametrize("commit", ["6507a01", "cb068df"])
def test_the_runs_of_each_release_resume_and_refuse_an_edit(tmp_path, commit):
    names = ["pymc", "numpyro", "blackjax", "jax", "pyro", "emcee"]
    for name in (*names, "fasteners"):
        require(name, load=False)
    archive = ["git", "archive", "--format=tar", "-o", tmp_path / "release.tar", commit]
    if subprocess.run(archive, cwd=REPOSITORY, capture_output=True).returncode:
        pytest.skip("the history of this checkout does not reach that release")
    shutil.unpack_archive(tmp_path / "release.tar", tmp_path / "release", filter="data")
    shutil.copy(models.__file__, tmp_path / "release")
    code = "import models, tracestore as ts\n"
    code += "".join(f"models.{name}(ts.ZarrTrace('../{name}'), 6)\n" for name in names)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "release", check=True)
    for name in names:
        sample, trace = getattr(models, name), ts.ZarrTrace(tmp_path / name, resume=True)
        with pytest.raises(InvalidInputError, match="another model"):
            sample(trace, 9, likelihood=1)
        with pytest.raises(InvalidInputError, match="another model"):
            sample(trace, 9, **{"deterministic" if "deterministic" in EDITS[name] else "data": 1})
        sample(trace, 9)
        sample(ts.ZarrTrace(tmp_path / f"whole-{name}"), 9)
        resumed, whole = (ts.open(tmp_path / each) for each in (name, f"whole-{name}"))
        assert resumed.posterior.to_dataset().equals(whole.posterior.to_dataset()), name


def pymc_far_from_its_start(trace, draws, opaque=True, cap=np.inf, **steps):
    """One chain lies around -30 and one around 30. `cap` changes a third of the second's range."""
    pm, pytensor = require("pymc"), require("pytensor")
    scalar = pytensor.tensor.dscalar

    def density(x, library=np):
        capped = x if cap == np.inf else library.minimum(x, cap)
        return -((abs(capped) - 30) ** 2) / 2 - (x - capped) ** 2

    with pm.Model():
        x = pm.Flat("x")
        hidden = pytensor.wrap_py(itypes=[scalar], otypes=[scalar])(lambda x: np.array(density(x)))
        pm.Potential("term", hidden(x) if opaque else density(x, pytensor.tensor))
        interpreted = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
        step = pm.Slice(**interpreted, **steps) if opaque else None
        options = {"tune": 20, "chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
        options |= {"initvals": [{"x": -30}, {"x": 30}], "compute_convergence_checks": False}
        return pm.sample(draws, step=step, trace=trace, **interpreted, **options)


def blackjax_far_from_its_start(trace, draws, cap=np.inf):
    blackjax, jnp = require("blackjax"), require("jax.numpy")

    def density(x):
        return -((x - 30) ** 2) / 2 - (0 if cap == np.inf else jnp.maximum(x - cap, 0))

    sample = require("tracestore.samplers.blackjax").sample
    options = {"draws": draws, "warmup": 50, "trace": trace, "progress_bar": False}
    return sample(blackjax.mala(density, 0.5), 0.0, 1, **options)


def numpyro_far_from_its_start(trace, draws, cap=np.inf):
    numpyro, jax = require("numpyro"), require("jax")

    def model():
        x = numpyro.sample("x", numpyro.distributions.Gamma(900.0, 30.0))
        numpyro.factor("term", 0.0 if cap == np.inf else -jax.numpy.maximum(x - cap, 0))

    options = {"num_warmup": 50, "num_samples": draws, "trace": trace, "progress_bar": False}
    kernel = numpyro.infer.HMC(model, num_steps=3, trajectory_length=None)
    return require("tracestore.samplers.numpyro").MCMC(kernel, **options).run(jax.random.key(1))


@pytest.mark.parametrize(
    "sample",
    [
        pymc_far_from_its_start,
        partial(pymc_far_from_its_start, opaque=False),
        blackjax_far_from_its_start,
        numpyro_far_from_its_start,
    ],
)
def test_an_edit_that_shows_only_at_earlier_draws_of_one_chain(tmp_path, sample):
    trace = ts.ZarrTrace(tmp_path, resume=True)
    x = sample(trace, 60).posterior["x"][-1].values
    while x[-1] > np.median(x):  # so that the last draw does not show it
        x = sample(trace, len(x) + 1).posterior["x"][-1].values
    with pytest.raises(InvalidInputError, match="the log density"):
        sample(trace, len(x), cap=np.median(x))
    sample(trace, len(x) + 1)


def test_another_argument_of_a_step_is_named(tmp_path):
    trace = ts.ZarrTrace(tmp_path, resume=True)
    pymc_far_from_its_start(trace, 2), pymc_far_from_its_start(trace, 3, w=1.0)
    with pytest.raises(InvalidInputError, match=r"arguments was \[\] and is now \['w=2.0'\]"):
        pymc_far_from_its_start(trace, 4, w=2.0)
