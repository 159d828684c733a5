"""What a run of a PyMC model gets besides its draws, whichever sampler makes those."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import xarray as xr
from pymc import Model

from tracestore import api
from tracestore._utils.aliases import Json, Named
from tracestore.adapter import Graph, Run, Start, ZarrTrace
from tracestore.errors import InvalidInputError
from tracestore.predictive.inputs import Posterior
from tracestore.samplers.pymc import centring
from tracestore.samplers.pymc.functions import density
from tracestore.samplers.pymc.model import labels_of, model_graph, store_data
from tracestore.samplers.pymc.options import listed
from tracestore.samplers.pymc.request import Request
from tracestore.samplers.pymc.results import described, groups_in, is_current
from tracestore.samplers.pymc.starting import start_for
from tracestore.stats.aliases import Groups

DENSITIES = ("log_likelihood", "log_prior")


class _Latest[T]:
    """A value for each model, which holds until the model or its data change."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Model, tuple[Graph, T]] = WeakKeyDictionary()

    def note(self, model: Model, value: T) -> None:
        self._known[model] = model_graph(model), value

    def of(self, model: Model) -> T | None:
        known = self._known.get(model)
        return known[1] if known and known[0] == model_graph(model) else None


# PyMC's call for prior draws names no run, so the model links the two, whichever is made first.
latest_prior = _Latest[Groups]()
latest_draws = _Latest[xr.DataArray]()  # only their labels, which say what run they are of


class Fit:
    """One call of a sampler, with the `idata_kwargs` of `pm.sample`.

    Attributes:
        shifts: What the sampler must take from the intercepts of each draw, if Bambi is calling.
    """

    def __init__(self, trace: ZarrTrace, model: Model, idata_kwargs: Named) -> None:
        self._trace, self._model = trace, model
        self._labels = labels_of(model, idata_kwargs)
        self.densities = Densities(trace, model, idata_kwargs)
        self._bambi = centring.calling_backend(model)
        self.shifts = centring.shifts_to_apply(self._bambi, trace) if self._bambi else {}

    def start(self, chains: int, dense: Sequence[str] = ()) -> Start | None:
        return start_for(self._trace, self._model, chains, self.shifts, self._labels, dense)

    def begin(
        self,
        library: str,
        *,
        identity: Json,
        attrs: Json,
        coords: Named | None = None,
        dims: Named | None = None,
        libraries: Sequence[str] = (),
        **options: Any,
    ) -> Run:
        """A `Run` with the model's labels and graph, to which the sampler adds its `libraries`."""
        if self.shifts:
            identity = identity | centring.IDENTITY
            attrs = attrs | {centring.SHIFTS: json.dumps(self.shifts)}
        graph = model_graph(self._model)
        return Run(
            self._trace,
            library,
            identity=identity,
            attrs=attrs,
            graph=replace(graph, libraries=[*graph.libraries, *libraries]),
            coords={**(coords or {}), **self._labels["coords"]},
            dims={**(dims or {}), **self._labels["dims"]},
            **options,
        )

    def store_data(self, run: Run) -> None:
        """The model's data, and the draws that were made from its prior."""
        store_data(run, self._model)
        for name, group in (latest_prior.of(self._model) or {}).items():
            run.add_group(name, group)

    def uncentred_block(self, block: Named) -> Json:
        """Some draws of one chain, as the run stores them."""
        return centring.uncentred(self.shifts, block, rows=(len(next(iter(block.values()))),))

    def finish(self, run: Run, shows_warmup: bool) -> xr.DataTree:
        """The tree to return, once the writers are closed."""
        if not run.is_pending:
            self.densities.store()
        tree = run.tree()
        if "posterior" in tree.children:
            latest_draws.note(self._model, tree["posterior"].dataset["draw"])
        bambi, self._bambi = self._bambi, None  # as the user may ask for the tree again
        if bambi and self.shifts:
            centring.spare_own_shift(bambi)
        warmup = [name for name in tree.children if name.startswith("warmup_")]
        return tree if shows_warmup else tree.drop_nodes(warmup)


class Densities:
    """The log-likelihood and the log-prior that `idata_kwargs` asks for."""

    def __init__(self, trace: ZarrTrace, model: Model, idata_kwargs: Named) -> None:
        self._trace, self._model, self._labels = trace, model, dict(idata_kwargs)
        self._wanted: dict[str, list[str]] = {}
        for group, variables in zip(DENSITIES, (model.observed_RVs, model.free_RVs), strict=True):
            known, asked = [rv.name for rv in variables], idata_kwargs.get(group) or []
            names = known if asked is True else listed(f"{group} in idata_kwargs", asked, known)
            if names:
                self._wanted[group] = names

    def require(self, stored: Sequence[str] | None, kept_as: Named) -> None:
        """Refuse before sampling what could not be computed after it."""
        left_out = {rv.name for rv in self._model.free_RVs if stored and rv.name not in stored}
        left_out |= {name for name, choice in kept_as.items() if choice in (None, "moments")}
        for group, names in self._wanted.items():
            if left_out and (lacking := left_out & {*density(self._model, names).needed}):
                raise InvalidInputError(
                    f"{group} in idata_kwargs needs {sorted(lacking)}. "
                    "Add them to var_names, and keep their draws."
                )

    def store(self) -> None:
        model, memory = self._model, self._trace.settings.memory
        groups = groups_in(self._trace) if self._wanted else {}
        posterior = groups.get("posterior", xr.Dataset())
        if not posterior.sizes.get("draw"):
            return
        for group, names in self._wanted.items():
            old = groups.get(group, xr.Dataset())
            if is_current(old, posterior) and set(names) <= set(old.data_vars):
                continue  # as after a resume that had nothing left to sample
            draws, usual = Posterior(posterior), [model[name] for name in names]
            request = Request(draws, model, "density", usual, memory=memory, labels=self._labels)
            result = described(request.dataset())
            api.save(self._trace.path, group, result, overwrite=True, memory=memory)
