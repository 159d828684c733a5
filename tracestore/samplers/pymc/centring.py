"""Bambi samples the intercept of centred predictors, and shifts it once sampling has ended.

Here it is shifted in each draw, so that a run has the intercept of the data as they were given.
"""

import json
import sys
from collections.abc import Mapping
from functools import partial
from traceback import walk_stack
from typing import Any

import numpy as np
import xarray as xr
from pymc import Model

from tracestore._utils.aliases import Json, Named, PyTree, Shape
from tracestore.adapter import ZarrTrace
from tracestore.errors import _warn
from tracestore.samplers._shared.identities import comparable

# By intercept and coefficient, the means of that coefficient's columns in the design matrix.
type Shifts = Mapping[str, Mapping[str, list[float]]]

SHIFTS = "bambi_predictor_means"  # the attribute that holds them, as JSON
IDENTITY = {"Bambi's center_predictors": True}


def centred(shifts: Shifts, draw: Named) -> Json:
    """The intercepts that Bambi's PyMC model has at a stored draw."""
    return {name: draw[name] + _shift(name, shifts, draw) for name in shifts}


def uncentred(shifts: Shifts, draw: Named, rows: Shape = ()) -> Json:
    """One draw or `rows` of them, with the intercepts of the predictors as they were given."""
    return {**draw, **{name: draw[name] - _shift(name, shifts, draw, rows) for name in shifts}}


def _shift(name: str, shifts: Shifts, draw: Named, rows: Shape = ()) -> PyTree:
    """What centring adds to an intercept. The arrays are NumPy's or JAX's."""
    shift: PyTree = 0
    for term, means in shifts[name].items():
        shift += np.array(means) @ draw[term].reshape(*rows, len(means), -1)
    return shift.reshape(draw[name].shape).astype(draw[name].dtype)


def stored_shifts(model: Model, attrs: Named) -> Shifts:
    """Those of a posterior, if the model is the one that Bambi built and so is centred."""
    return json.loads(attrs.get(SHIFTS, "{}")) if "__obs__" in model.coords else {}


def calling_backend(model: Model) -> Any:
    """The object of Bambi's that is now fitting this model, or None."""
    for frame, _ in walk_stack(sys._getframe(1)):
        backend = frame.f_locals.get("self")
        is_bambis = type(backend).__module__.startswith("bambi.")
        if is_bambis and getattr(backend, "model", None) is model:
            return backend
    return None


def shifts_to_apply(backend: Any, trace: ZarrTrace) -> Shifts:
    shifts = _shifts_of(backend)
    if shifts and not comparable(trace, IDENTITY):
        _warn(
            f"{trace.path} was begun by an earlier release, so its {', '.join(shifts)} is that of "
            "the centred predictors. Only the tree that fit returns has the true one: store it "
            "with ts.convert(tree, another_path)."
        )
        return {}
    return shifts


def _shifts_of(backend: Any) -> Shifts:
    from bambi.utils import get_aliased_name  # already loaded, as it is the caller

    shifts = {}
    for built in backend.distributional_components.values():
        if built.design_matrix_without_intercept is None:  # nothing was centred
            continue
        terms = built.component.common_terms.values()
        widths = [np.atleast_2d(term.data.T).shape[0] for term in terms]
        means = np.split(built.design_matrix_without_intercept.mean(0), np.cumsum(widths)[:-1])
        shifts[get_aliased_name(built.component.intercept_term)] = {
            get_aliased_name(term): each.tolist() for term, each in zip(terms, means, strict=True)
        }
    return shifts


def spare_own_shift(backend: Any) -> None:
    """Keep Bambi from shifting the tree that it is about to get. It has no hook for that."""
    backend._clean_results = partial(_clean_once, backend)


def _clean_once(backend: Any, tree: xr.DataTree, *options: object) -> xr.DataTree:
    del backend._clean_results
    is_shifted = SHIFTS in tree.attrs  # or an interrupt came between, and this is another fit
    centres, backend.spec.center_predictors = backend.spec.center_predictors, not is_shifted
    try:
        return backend._clean_results(tree, *options)
    finally:
        backend.spec.center_predictors = centres
