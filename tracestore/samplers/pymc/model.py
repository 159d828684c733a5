"""What a run records of a PyMC model: its labels, its data, and digests that a resume matches."""

import re
from collections.abc import Collection, Sequence

import xarray as xr
from pymc import Model
from pymc.backends.arviz import (
    DataTreeConverter,
    coords_and_dims_for_inferencedata,
    find_constants,
    find_observations,
)
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from tracestore._utils.aliases import Json, Named
from tracestore.adapter import Graph, Run, digest
from tracestore.errors import InvalidInputError


def labels_of(model: Model, overrides: Named | None = None) -> Json:
    """`coords` and `dims`, with those of PyMC's `idata_kwargs` on top."""
    coords, dims = coords_and_dims_for_inferencedata(model)
    given = overrides or {}
    return {
        "coords": coords | dict(given.get("coords") or {}),
        "dims": dims | dict(given.get("dims") or {}),
    }


def variables_named(model: Model, names: Collection[str] | None) -> list[Variable]:
    """Those that `var_names` chooses, in the model's order."""
    variables = model.unobserved_value_vars
    if unknown := set(names or ()) - {variable.name for variable in variables}:
        raise InvalidInputError(f"var_names has {sorted(unknown)}, which the model does not.")
    return [each for each in variables if names is None or each.name in names]


def data_datasets(model: Model, labels: Json | None = None) -> dict[str, xr.Dataset]:
    """Its data now, labelled as PyMC would, for a tree. Empty groups are left out."""
    converter = DataTreeConverter(prior={}, model=model, **(labels or {}))
    groups = {
        "observed_data": converter.observed_data_to_xarray(),
        "constant_data": converter.constant_data_to_xarray(),
    }
    return {name: group for name, group in groups.items() if group}


def store_data(run: Run, model: Model) -> None:
    run.add_group("observed_data", find_observations(model))
    run.add_group("constant_data", find_constants(model))


def model_graph(model: Model, without: Collection[Variable] = ()) -> Graph:
    """Its outer operations only. What an Op does inside is for the probes to see."""
    named = [*model.basic_RVs, *model.potentials, *model.deterministics]
    outputs = [variable for variable in named if variable not in without]
    outputs += [model.rvs_to_values[rv] for rv in model.observed_RVs]
    free = [rv for rv in model.free_RVs if rv not in without]
    transforms = [type(model.rvs_to_transforms[rv]).__name__ for rv in free]
    structure, numbers = graph_of(outputs)
    return Graph(digest([*transforms, *structure]), digest(numbers), ["pymc", "pytensor"])


def gained_since(model: Model, fitted: Collection[object]) -> set[Variable]:
    """Variables that a fit lacks and no observation depends on, such as a GP's conditional."""
    needed = set(ancestors([*model.observed_RVs, *model.potentials]))
    unobserved = (*model.free_RVs, *model.deterministics)
    return {each for each in unobserved if each.name not in fitted and each not in needed}


def graph_of(outputs: Sequence[Variable]) -> tuple[list[object], list[object]]:
    """The operations that lead to the outputs, and the numbers that go in."""
    structure: list[object] = []
    numbers: list[object] = []
    for variable in ancestors(outputs):
        if variable.owner is not None:
            structure.append((variable.name, re.sub("0x[0-9a-f]+", "", str(variable.owner.op))))
        elif isinstance(variable, Constant):
            numbers.append(variable.data)
        elif isinstance(variable, SharedVariable):
            numbers.append(variable.get_value(borrow=True))  # a generator counts by its type
    return structure, numbers
