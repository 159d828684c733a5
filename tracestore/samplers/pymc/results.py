"""Putting a model's results into its run, unless that would cost the run something."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pymc as pm
import xarray as xr
from dask.callbacks import Callback
from pymc.progress_bar import create_simple_progress
from rich.theme import Theme

from tracestore import api
from tracestore.adapter import last_commit, unkept
from tracestore.adapter.recognition import compare
from tracestore.api.opening import RunLike
from tracestore.api.placing import holds
from tracestore.errors import TraceWarning, _warn
from tracestore.samplers.pymc.model import gained_since, model_graph
from tracestore.samplers.pymc.probes import density_probe
from tracestore.stats.aliases import Groups

_SMALL = 16 * 2**20  # a result that is in no run is computed at once up to this size
SAMPLE_DIMS = ("chain", "draw")
_ANYWAY = "ts.save stores it all the same, with overwrite=True or under another name"


def described(result: xr.Dataset) -> xr.Dataset:
    library = {"inference_library": "pymc", "inference_library_version": pm.__version__}
    return result.assign_attrs(library, sample_dims=list(SAMPLE_DIMS))


def unstored(result: xr.Dataset) -> xr.Dataset:
    return result.compute() if result.nbytes <= _SMALL else result


def groups_in(run: RunLike) -> Groups:
    """Without the warnings that the user had on opening it."""
    with warnings.catch_warnings(action="ignore", category=TraceWarning):
        return {name: node.to_dataset() for name, node in api.open(run).children.items()}


def is_current(group: xr.Dataset, draws: xr.Dataset) -> bool:
    """Whether a stored group is of all these draws, and the run was not changed under it."""
    is_aligned = all(group.sizes.get(dim) == draws.sizes[dim] for dim in SAMPLE_DIMS)
    return is_aligned and "outdated" not in group.attrs


def store(
    run: RunLike | None,
    results: Groups,
    data: Groups,
    *,
    replaces: bool,
    draws: xr.Dataset | None = None,
    model: pm.Model | None = None,
    progressbar: bool = False,
    theme: Theme | None = None,
) -> Groups:
    """The results and the data, as the run now has them, or as given where it does not take them.

    Args:
        results: Groups that belong together, of which the first decides.
        data: The model's data, which must be those that the run was fitted to.
        replaces: Whether the user asked to put these in the place of earlier ones.
        draws: What the results were made from, which must be the run's own.
        model: What made them, if that should be the model that was fitted.
    """
    if run is not None:
        stored = groups_in(run)
        reason = None if draws is None else _not_its_draws(stored, draws)
        reason = reason or _obstacle(run, stored, results, data, replaces)
        if not reason and model is not None and _is_other_model(run, model, stored["posterior"]):
            if stored.keys() & results:
                reason = f"it has one already, and was fitted with another model. {_ANYWAY}"
            else:
                _warn(f"{run} was fitted with another model than the one that made {[*results]}.")
        if not reason:
            missing = {name: group for name, group in data.items() if name not in stored}
            for name, group in (results | missing).items():
                old = stored.get(name, xr.Dataset())
                has_others = bool(old.data_vars.keys() - group.data_vars.keys())
                joins = name == "log_likelihood" and has_others and is_current(old, group)
                with _progress(name, progressbar and "draw" in group.dims, theme):
                    api.save(run, name, group, overwrite=True, append=joins)
            stored = groups_in(run)
            return {name: _only(stored[name], group) for name, group in results.items()} | data
        _warn(f"This {next(iter(results))!r} is returned, but not stored in {run}: {reason}.")
    return {name: unstored(group) for name, group in results.items()} | data


def _not_its_draws(stored: Groups, draws: xr.Dataset) -> str | None:
    posterior = stored.get("posterior", xr.Dataset())
    for name in draws.data_vars:
        if name in posterior and not holds(posterior, draws, name):
            return f"it was made from another {name!r} than the posterior's. {_ANYWAY}"
    return None


def _is_other_model(run: RunLike, model: pm.Model, posterior: xr.Dataset) -> bool:
    commit = None if isinstance(run, xr.DataTree) else last_commit(run)
    if commit is None or not str(commit.identity.get("the sampler")).startswith("pymc"):
        return False
    gained = gained_since(model, {*posterior.data_vars, *unkept(posterior)})
    start = model.initial_point(random_seed=0)
    for without in [set(), gained] if gained else [set()]:  # they may only have been left unstored
        probe = density_probe(model, start, without=without)
        found = compare(commit.manifest, [probe], model_graph(model, without), commits=())
        is_explained = found.is_conclusive or found.is_upgraded or not found.is_rewritten
        if is_explained and not found.changed:
            return False
    return True


def _only(stored: xr.Dataset, made: xr.Dataset) -> xr.Dataset:
    return stored.drop_vars({*stored.data_vars} - {*made.data_vars})


def _obstacle(
    run: RunLike, stored: Groups, results: Groups, data: Groups, replaces: bool
) -> str | None:
    name, new = next(iter(results.items()))
    if isinstance(run, Path) and run.is_file():
        return "an archive is read-only. Use ts.restore if ts.archive made it, or else unzip it"
    if changed := _changed(stored, data):
        hint = "For new data, use predictions=True" if name == "posterior_predictive" else _ANYWAY
        return f"the model's {changed!r} is not what the run was fitted to. {hint}"
    if (old := stored.get(name)) is None or "outdated" in old.attrs:
        return None
    covers = all(np.isin(old[dim], new[dim]).all() for dim in SAMPLE_DIMS if dim in old.dims)
    if not covers:
        return f"the run has one with draws that this lacks. {_ANYWAY}"
    if not replaces:  # other trees may be reading it
        hint = _ANYWAY if name.startswith("prior") else "extend_inferencedata=True replaces it"
        return f"the run has one already. {hint}"
    return None


def _changed(stored: Groups, data: Groups) -> str | None:
    """The first of the model's data that the run does not have, if the run recorded any."""
    fitted = {
        name: values
        for group in ("observed_data", "constant_data")
        for name, values in stored.get(group, xr.Dataset()).items()
    }
    for kind, group in data.items() if fitted else ():
        for name, values in group.items():
            if name not in fitted and kind == "constant_data":  # the inputs of what it has gained
                continue
            if name not in fitted or not np.array_equal(
                fitted[name].values.ravel(), values.values.ravel(), equal_nan=True
            ):
                return str(name)
    return None


@contextmanager
def _progress(name: str, shown: bool, theme: Theme | None) -> Iterator[None]:
    if not shown:
        yield
        return
    with create_simple_progress(progressbar=True, progressbar_theme=theme) as bar:
        task = bar.add_task(f"Storing {name}", completed=0, total=100)

        def update(key: object, value: object, graph: object, state: Mapping, _: object) -> None:
            total = sum(len(state[part]) for part in ("ready", "waiting", "running", "finished"))
            bar.update(task, completed=100 * len(state["finished"]) // total)

        with Callback(posttask=update):
            yield
        bar.update(task, completed=100, refresh=True)
