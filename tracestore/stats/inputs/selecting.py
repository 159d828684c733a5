"""ArviZ's way to choose variables and labels, with errors that say what to do."""

import unicodedata
from collections.abc import Hashable, Sequence
from typing import Any

import xarray as xr
from arviz_base import rcParams
from arviz_base.utils import _var_names

from tracestore._utils.sizes import check_labels_fit
from tracestore._utils.text import listed
from tracestore.errors import InvalidInputError, _warn
from tracestore.stats.aliases import Coords, Names, SampleDims
from tracestore.store.read.lazy import is_constant
from tracestore.store.read.omitted import require, unkept


def sample_dims_of(sample_dims: str | Sequence[Hashable] | None) -> list[Hashable]:
    dims = rcParams["data.sample_dims"] if sample_dims is None else sample_dims
    return [dims] if isinstance(dims, str) else list(dims)


def chain_and_draw(sample_dims: SampleDims) -> None:
    if len(sample_dims) not in (1, 2):
        raise InvalidInputError(
            f"sample_dims={sample_dims!r} must name the chain and draw dimensions, "
            "or the draw dimension alone."
        )


def select(
    dataset: xr.Dataset,
    sample_dims: SampleDims,
    var_names: Names = None,
    filter_vars: Any = None,
    coords: Coords | None = None,
) -> xr.Dataset:
    """ArviZ's selection, checked, with each complex variable as `name.real` and `name.imag`.

    Frozen variables are left out unless they are named: they have no spread, and may be billions.
    """
    named = [var_names] if isinstance(var_names, str) else [*(var_names or ())]
    require(dataset, named)
    try:
        names = _var_names(var_names, dataset, filter_vars)
    except KeyError:  # ArviZ's type, with what the user needs to put it right
        known = listed(dataset.data_vars, 50)
        composed = {unicodedata.normalize("NFC", name): name for name in map(str, dataset)}
        for asked in map(str, named):
            if (twin := composed.get(unicodedata.normalize("NFC", asked), asked)) != asked:
                known += f". {asked!a} only looks like {twin!a}"
        raise KeyError(f"Some of {var_names!r} are not present. There are: {known}.") from None
    if names is not None:
        dataset = dataset[list(dict.fromkeys(names))]
    if coords is not None:
        check_labels_fit(coords)
        dataset = dataset.sel(coords)
    variables = dataset.data_vars.variables
    moving = [name for name, each in variables.items() if not is_constant(each) or name in named]
    if 0 < len(moving) < len(variables):
        dataset = dataset[moving]

    found = dataset.data_vars.variables  # a DataArray of each would take quadratic time
    real: dict[Hashable, xr.Variable] = {}
    for name, variable in found.items():
        _check(name, variable, sample_dims)
        if variable.dtype.kind != "c":
            real[name] = variable
            continue
        for part in ("real", "imag"):
            if f"{name}.{part}" in found:
                raise InvalidInputError(
                    f"The {part} part of {name!r} would have the name of the variable "
                    f"'{name}.{part}'. Choose one of them with var_names."
                )
            real[f"{name}.{part}"] = getattr(variable, part)
    return dataset if len(real) == len(found) else xr.Dataset(real, dataset.coords, dataset.attrs)


def _check(name: Hashable, variable: xr.Variable, sample_dims: SampleDims) -> None:
    if missing := [dim for dim in sample_dims if dim not in variable.dims]:
        raise InvalidInputError(
            f"{name!r} has dimensions {variable.dims}, without {missing}. "
            "Leave it out with var_names, keep the dimension as in sel(chain=[0]), or set "
            "sample_dims where there is such an argument."
        )
    if variable.dtype.kind not in "biufc":
        raise InvalidInputError(
            f"{name!r} holds {variable.dtype}, not numbers. Leave it out with var_names."
        )


def mention_moments(dataset: xr.Dataset) -> None:
    """For what takes all of a posterior's draws, and so passes over variables that have none."""
    absent = [each for each in unkept(dataset).values() if each.has_moments]
    if absent and not dataset.data_vars:
        absent[0].refuse()
    if absent:
        names = listed(each.name for each in absent)
        _warn(f"Only the moments of {names} were kept, so they are left out. See ts.moments.")
