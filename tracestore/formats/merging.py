"""The evidence of joined runs, and nested runs as one with their live points counted together."""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr

from tracestore._utils.aliases import Json
from tracestore.errors import InvalidInputError, _warn
from tracestore.stats.aliases import Groups
from tracestore.stats.inputs.importance import is_unfinished
from tracestore.stats.kernels.evidence import ERROR, EVIDENCE, as_attrs, integrate
from tracestore.store.format.schema import BIRTH, DEATH, LOG_WEIGHT, SAMPLE_DIMS
from tracestore.store.read.weights import is_nested, is_sampled

_ERRORS_APART = 5


def are_nested(everyone: Sequence[Groups]) -> bool:
    """Whether they are nested runs, which must then be whole."""
    found = [is_nested(groups["posterior"]) for groups in everyone]
    if not any(found):
        return False
    if not all(found):
        raise InvalidInputError(
            "Only some of these runs are nested sampling's. Resample them first."
        )
    for number, groups in enumerate(everyone):
        check_whole(groups["posterior"], groups["sample_stats"], f"Run {number}")
    return True


def check_whole(posterior: xr.Dataset, stats: xr.Dataset, what: str) -> None:
    """Live points can only be counted from all of a nested run's births and deaths."""
    if is_unfinished(posterior):
        raise InvalidInputError(f"{what} has not finished. Resume it first.")
    if BIRTH not in stats:
        raise InvalidInputError(f"{what} lacks the stat {BIRTH}, which this needs. Resample it.")
    stated = posterior.attrs.get(EVIDENCE)
    is_same = stated is None or math.isclose(stated, _integrated(stats)[2][EVIDENCE], abs_tol=1e-9)
    if not (is_same and posterior.get_index("draw").equals(stats.get_index("draw"))):
        raise InvalidInputError(f"{what} has been cut or thinned, and this needs all its points.")


def _integrated(stats: xr.Dataset) -> tuple[np.ndarray, np.ndarray, Json]:
    """The order of the deaths, their log weights and the evidence."""
    deaths, births = (np.asarray(stats[name], float).ravel() for name in (DEATH, BIRTH))
    order = np.argsort(deaths, kind="stable")
    return order, *integrate(deaths[order], births)


def merged(groups: Groups) -> tuple[Groups, Json]:
    """Nested runs that are end to end in one chain, in the order of their deaths."""
    stats, result = groups["sample_stats"], dict(groups)
    order, log_weight, attrs = _integrated(stats)
    weights = {LOG_WEIGHT: (SAMPLE_DIMS, log_weight[None], stats[LOG_WEIGHT].attrs)}
    for name, group in groups.items():
        if is_sampled(name, group) and group.sizes["draw"] == len(order):
            result[name] = group.isel(draw=order).assign_coords(
                weights | {"draw": range(len(order))}
            )
        elif is_sampled(name, group):
            _warn(f"The group {name!r} is left out: it lacks some draws of the posterior.")
            del result[name]
    return result, attrs


def mean_evidence(posteriors: Sequence[xr.Dataset]) -> Json:
    """Of independent runs that each have one. Runs that disagree may be of different models."""
    found = [[each.attrs.get(key, np.nan) for key in (EVIDENCE, ERROR)] for each in posteriors]
    logs, errors = np.array(found, float).T
    if not np.isfinite(logs).all():
        return {}
    is_apart = abs(logs - logs[:, None]) > _ERRORS_APART * np.hypot(errors, errors[:, None])
    if is_apart.any():
        a, b = np.argwhere(is_apart)[0]
        _warn(
            f"Runs {a} and {b} have log evidences of {logs[a]:.2f} and {logs[b]:.2f}, which "
            "their errors do not explain. Their models may differ, or one missed a mode."
        )
    total = np.logaddexp.reduce(logs)
    error = float(np.linalg.norm(np.exp(logs - total) * errors))
    return as_attrs(total - math.log(len(logs)), error)
