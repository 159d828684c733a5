"""`start_from=` in a PyMC model's terms, and in those of PyMC's own step methods."""

from collections.abc import Mapping, Sequence

import numpy as np
from pymc import Model
from pymc.step_methods.compound import BlockedStep
from pymc.step_methods.hmc.base_hmc import BaseHMC
from pymc.step_methods.hmc.quadpotential import QuadPotentialDiagAdapt, QuadPotentialFullAdapt
from pytensor.compile.mode import Mode

from tracestore._utils.aliases import Json, Named
from tracestore.adapter import Start, ZarrTrace, start_of
from tracestore.adapter.earlier import Point, metric_entry
from tracestore.adapter.starts import filled, has_start
from tracestore.samplers.pymc.centring import Shifts, centred
from tracestore.samplers.pymc.functions import interpreted

_INTERPRETED = Mode(linker="py", optimizer="fast_compile")  # a thousand calls repay no compiler
_PRIOR_DRAWS = 50  # what the earlier metric is worth until the first window ends


def _value_names(model: Model) -> dict[str, str]:
    """By each free variable's name, that of its unconstrained value."""
    return {rv.name: model.rvs_to_values[rv].name for rv in model.free_RVs}


def start_for(
    trace: ZarrTrace, model: Model, chains: int, shifts: Shifts, labels: Json, dense: Sequence[str]
) -> Start | None:
    """Its variables are unconstrained, and have the names and the order of `model.free_RVs`."""
    if not has_start(trace):
        return None
    free, names = model.free_RVs, _value_names(model)
    values = {rv.name: model.rvs_to_values[rv] for rv in free}
    point = model.initial_point(random_seed=0)
    usual = {name: point[own] for name, own in names.items()}
    natural = dict(zip(names, model.replace_rvs_by_values(free), strict=True))
    typical = interpreted(model, lambda: natural, values, _INTERPRETED)(None, usual)
    whole = {rv.name: typical[rv.name] for rv in model.discrete_value_vars if rv.name in typical}
    transforms = {rv: model.rvs_to_transforms[rv] for rv in free if model.rvs_to_transforms[rv]}

    def transformed() -> Json:
        return {rv.name: each.forward(rv, *rv.owner.inputs) for rv, each in transforms.items()}

    forward = interpreted(model, transformed, {rv.name: rv for rv in free}, _INTERPRETED)
    density = interpreted(model, lambda: {"logp": model.logp()}, values, _INTERPRETED)

    def unconstrain(draw: Point) -> Named:
        draw = draw | centred(shifts, draw)
        try:
            return draw | forward(None, draw | filled(draw, whole)) if transforms else draw
        except (ValueError, np.linalg.LinAlgError):  # as from the factor of a matrix with NaN
            return {name: np.full(x.shape, np.nan) for name, x in usual.items()}

    def is_valid(point: Point) -> bool:
        try:
            return bool(np.isfinite(density(None, filled(point, usual))["logp"]))
        except (ValueError, IndexError):
            return False

    return start_of(
        trace,
        {name: np.shape(x) for name, x in typical.items()},
        chains=chains,
        unconstrain=unconstrain,
        is_valid=is_valid,
        dense=dense,
        **labels,
    )


def move(points: list[Json], start: Start, model: Model) -> None:
    """In the list that `pm.sample` is about to hand to its chains."""
    names = _value_names(model)
    for chain, point in enumerate(points):
        moved = start.position(chain, {name: point[own] for name, own in names.items()})
        points[chain] = {own: moved[name] for name, own in names.items()}


class Adaptive:
    """The steps that adapt a metric, by their place among the steps, with their variables."""

    def __init__(self, model: Model, steps: Sequence[BlockedStep]) -> None:
        free = {own: name for name, own in _value_names(model).items()}
        self._names = {
            at: {free[own]: own for own in step.var_names}
            for at, step in enumerate(steps)
            if isinstance(step, BaseHMC)
            and isinstance(step.potential, QuadPotentialDiagAdapt | QuadPotentialFullAdapt)
        }
        self._dense = [at for at in self._names if hasattr(steps[at].potential, "_cov")]
        self.dense = [name for at in self._dense for name in self._names[at]]

    def entries(self, point: Mapping[str, np.ndarray]) -> list[Named]:
        """Where a later run finds the metrics in a checkpoint."""
        found = []
        for at, names in self._names.items():
            field = "_cov" if at in self._dense else "_var"
            path: list[str | int] = ["chains", 0, "steps", at, "state", "potential", field]
            shapes = {name: point[own].shape for name, own in names.items()}
            found.append(metric_entry(path, shapes, at in self._dense))
        return found

    def warm(self, start: Start, at: int, step: BaseHMC, point: Mapping[str, np.ndarray]) -> None:
        """Before a chain's first step. The step's own settings stay, for its next use."""
        if at not in self._names:
            return
        names, potential = self._names[at], step.potential
        metric = start.metric(names, at in self._dense).astype(potential.dtype)
        ours = {
            "_initial_mean": np.concatenate([point[own].ravel() for own in names.values()]),
            "_initial_cov" if at in self._dense else "_initial_diag": metric,
            "_initial_weight": _PRIOR_DRAWS,
        }
        theirs = {name: getattr(potential, name) for name in ours}
        vars(potential).update(ours)
        potential.reset()
        vars(potential).update(theirs)
        if start.step_size and step.adapt_step_size:
            averaging = step.step_adapt
            averaging._mu = averaging._log_step = averaging._log_bar = np.log(start.step_size)
