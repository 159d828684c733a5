"""A request for a lazy result of a PyMC model, with the data that the model holds now."""

import math
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr
from pymc import Model
from pymc.backends.arviz import find_observations
from pytensor.graph.basic import Variable

from tracestore._utils.aliases import Json, Named
from tracestore.errors import InvalidInputError
from tracestore.predictive.aliases import Seed
from tracestore.predictive.functions import mapped
from tracestore.predictive.inputs import DrawBlock, Posterior
from tracestore.predictive.splitting import decline, splits
from tracestore.samplers.pymc.centring import Shifts, centred, stored_shifts
from tracestore.samplers.pymc.functions import Compiled, CompileMode, density, forward
from tracestore.samplers.pymc.model import labels_of
from tracestore.samplers.pymc.options import Names, listed

# Values a call. Passing the GIL back and forth slows shorter calls more than a second core helps.
_WORTH_OVERLAP = 4096


class _Bound:
    """A compiled function with a copy of the data, of which a tile may replace some."""

    def __init__(
        self, compiled: Compiled, fixed: Named, lengths: Sequence[Any], shifts: Shifts
    ) -> None:
        self._compiled, self._fixed = compiled, fixed
        self._shifts = {name: means for name, means in shifts.items() if name in compiled.needed}
        self._data = [
            (v.name, v.get_value(), any(v is n for n in lengths)) for v in compiled.shared
        ]
        self._whole = compiled.fixing(fixed, [value for _, value, _ in self._data])

    def __call__(self, generator: Any, draw: Any, tile: Any = None) -> dict[str, np.ndarray]:
        if self._shifts:
            draw = ChainMap(centred(self._shifts, draw), draw)
        if tile is None:
            return self._whole(generator, draw)
        size = len(next(iter(tile["data"].values())))
        data = [
            size if is_length else tile["data"].get(name, x) for name, x, is_length in self._data
        ]
        return self._compiled(generator, ChainMap(tile["values"], dict(self._fixed), draw), data)


@dataclass
class Request:
    """`usual` are the variables to return without `var_names`. See `posterior_predictive`."""

    posterior: Posterior
    model: Model
    kind: Literal["predictive", "density", "fixed"]
    usual: Sequence[Variable]
    var_names: Names = None
    redraw: Sequence[str] = ()
    per_observation: Sequence[str] = ()
    random_seed: Seed = None
    memory: int | str = "256MB"
    frozen: Sequence[str] = ()  # deterministics to take from the posterior
    labels: Json | None = None  # `coords` and `dims` on top of the model's
    mode: CompileMode = None
    redraw_option: str = "redraw"  # what the user calls it

    def __post_init__(self) -> None:
        model, is_drawn = self.model, self.kind == "predictive"
        usual = [str(variable.name) for variable in self.usual]
        allowed = list(model.named_vars) if is_drawn else usual
        self._names = usual
        if self.var_names is not None:
            self._names = listed("var_names", self.var_names, allowed)
        if not self._names:
            raise InvalidInputError(f"Choose at least one of {allowed} as var_names.")
        self._free = [rv.name for rv in model.free_RVs]
        self.redraw = listed("redraw", self.redraw, self._free if is_drawn else [])
        containers = [variable.name for variable in model.data_vars]
        self.per_observation = listed("per_observation", self.per_observation, containers)
        self._observed = {} if is_drawn else find_observations(model)

    def dataset(self) -> xr.Dataset:
        model, free = self.model, self._free
        if self.kind == "density":
            compiled = density(model, self._names, self.mode)
        else:
            given = [name for name in free if name not in self.redraw]
            given += [*self.frozen, *self._observed]
            compiled = forward(model, self._names, given, self.mode)
        self._check_posterior([name for name in compiled.needed if name in [*free, *self.frozen]])
        function, labels = self._bound(compiled), labels_of(model, self.labels)
        if self.kind == "density":  # a density has no support axes
            for name in labels["dims"].keys() & self._names:
                axes, support = labels["dims"][name], getattr(model[name].owner.op, "ndim_supp", 0)
                labels["dims"][name] = axes[: len(axes) - support]
        return mapped(
            self.posterior,
            function,
            self.random_seed,
            observations=self._split(function),
            backend="numpy",
            memory=self.memory,
            overlap_from=_WORTH_OVERLAP if compiled.caller.is_parallel else math.inf,
            is_random=compiled.is_random,
            **labels,
        )

    def _check_posterior(self, needed: Sequence[str]) -> None:
        model, can_redraw = self.model, self.kind == "predictive"
        anew = f". To draw it anew, name it in {self.redraw_option}" if can_redraw else ""
        self.posterior.require(needed)
        for name in needed:
            if name not in self.posterior.shapes:
                raise InvalidInputError(
                    f"The posterior lacks {name!r}. Name it in var_names when sampling{anew}."
                )
            dims = model.named_vars_to_dims.get(name, ())
            for dim, size in zip(dims, self.posterior.shapes[name], strict=False):
                length = getattr(model.dim_lengths.get(dim), "get_value", lambda size=size: size)()
                if length != size:
                    raise InvalidInputError(
                        f"{name!r} has {size} values along {dim!r} in the posterior, and the "
                        f"model now has {length}{anew}."
                    )

    def _bound(self, compiled: Compiled) -> _Bound:
        dims = (self.model.named_vars_to_dims.get(name) for name in self.per_observation)
        lengths = [self.model.dim_lengths.get(each[0]) for each in dims if each]
        shifts = stored_shifts(self.model, self.posterior.attrs)
        return _Bound(compiled, self._observed, lengths, shifts)

    def _split(self, function: _Bound) -> Json | None:
        data = {name: self.model[name].get_value() for name in self.per_observation}
        if not data:
            return None
        if self.redraw:
            decline(f"{self.redraw[0]!r} would be drawn again for each part")
            return None
        first, count = DrawBlock(self.posterior, slice(1), slice(1)), len(next(iter(data.values())))
        draw = {name: first[name][0] for name in self._free if name in self.posterior.shapes}
        whole = function(np.random.default_rng(0), draw)
        if odd := [name for name, values in whole.items() if values.shape[:1] != (count,)]:
            decline(f"{odd[0]!r} does not have the observations as its first axis")
            return None
        values = {name: x for name, x in self._observed.items() if np.shape(x)[:1] == (count,)}
        tiled = {"data": data, "values": values}
        random = [rv.name for rv in self.model.observed_RVs if rv.name in self._names]
        if self.kind != "predictive" or not random:
            return tiled if splits(lambda tile: function(None, draw, tile), tiled) else None

        # Random numbers differ between a part and the whole, but shapes and densities must not.
        densities = self._bound(density(self.model, random))

        def probe(tile: Named) -> Json:
            results = function(None, draw, tile)
            shapes = {f"{name} drawn": np.zeros(x.shape) for name, x in results.items()}
            return densities(None, draw, tile) | shapes

        drawn = {"data": data, "values": {name: whole[name] for name in random}}
        return tiled if splits(probe, drawn) else None
