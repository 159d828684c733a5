"""`ts.diagnose`: every convergence check, from one read of the posterior."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams

from tracestore.errors import InvalidInputError
from tracestore.stats import labels
from tracestore.stats.aliases import Coords, Data, Names
from tracestore.stats.diagnostics import exemptions, findings
from tracestore.stats.diagnostics.diagnosis import Diagnosis, Place
from tracestore.stats.engine.blocks import spans
from tracestore.stats.inputs import selecting
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.inputs.kept_moments import FAULTS
from tracestore.stats.inputs.parameters import Parameters
from tracestore.stats.kernels import statistic
from tracestore.stats.kernels.faults import Faults, unpack_chains
from tracestore.store.format.schema import ROUNDED_FROM, SAMPLE_DIMS
from tracestore.store.read.omitted import unkept
from tracestore.store.read.weights import real_draws

ESS_A_CHAIN = 100
_MASKS_AT_ONCE = 4096


class _Checked(NamedTuple):
    """Of one variable's parameters, in C order."""

    rhat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    faults: Faults
    is_padding: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, variable: xr.Variable) -> "_Checked":
        rhat, ess_bulk, ess_tail = (flat := rows.reshape(len(rows), -1))[:3]
        faults = Faults.of_rows(flat[3:])
        is_padding = np.zeros_like(faults.is_all_nan)
        is_all_nan = faults.is_all_nan.reshape(rows.shape[1:])
        if is_all_nan.any() and exemptions.is_padded(variable, is_all_nan):
            is_padding = faults.is_all_nan
            faults.non_finite[:, is_padding] = 0
        return cls(rhat, ess_bulk, ess_tail, faults, is_padding)


def diagnose(
    data: Data,
    *,
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Coords | None = None,
    sample_dims: Names = None,
    group: str = "posterior",
    rhat_max: float = 1.01,
    ess_min_ratio: float = 0.001,
    ess_threshold: float | None = None,
    bfmi_threshold: float | None = None,
    worst: int = 10,
    memory: int | str | None = None,
    progress: bool | None = None,
) -> Diagnosis:
    """Check the convergence of every parameter, the sampler's own warnings, and any weights.

    Args:
        data, var_names, filter_vars, coords, sample_dims, group: As in `ts.summary`.
        rhat_max: The highest acceptable rank-normalised R-hat.
        ess_min_ratio: The lowest acceptable bulk or tail ESS, as a share of all draws.
        ess_threshold: The lowest acceptable effective size. The default is 100 a chain.
        bfmi_threshold: The lowest acceptable E-BFMI. The default is ArviZ's setting.
        worst: How many of the worst parameters to list.
        memory, progress: As in `ts.summary`.

    Returns:
        A `Diagnosis`, which prints as a report. It has `ok`, `problems` and `notes`; the tables
        `variables` and `worst`; `rhat`, `ess_bulk` and `ess_tail` of every parameter;
        `ess_kish` and `pareto_k` of any weights; and `to_dict()`.

    Raises:
        InvalidInputError: An option is out of range, a variable holds no numbers, or a weight is
            NaN.
        KeyError: A variable or a label is not there.
        RunNotFoundError, DamagedRunError: There is no run at the path, or its draws are damaged.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chains=4).writer(range(4)) as writer:
        ...     writer.extend({"x": np.random.default_rng(0).normal(size=(4, 1000, 3))})
        >>> ts.diagnose("run").verdict
        'No problems found in 3 parameters (4 x 1,000 draws).'
    """
    if not isinstance(worst, int | np.integer) or worst < 0:
        raise InvalidInputError(f"worst={worst!r} must be a number of parameters, 0 or more.")
    dims = selecting.sample_dims_of(sample_dims)
    selecting.chain_and_draw(dims)
    with DrawSet.of(data, group) as source:
        chosen = Parameters.of(
            source, dims, var_names, filter_vars, coords, memory=memory, progress=progress
        )
        dataset, weights, variables = chosen.dataset, chosen.weights, chosen.dataset.variables
        chains = dataset[dims[0]].values.tolist() if len(dims) == 2 else [0]
        stats = _sampler_stats(chosen, coords)
        faults = statistic.chain_faults(len(chains))
        requests = {
            ("r_hat",): statistic.rhat(),
            ("ess_mean",): statistic.ess(),  # which moments give in place of the bulk's
            ("ess_tail",): statistic.ess("tail"),
            (FAULTS,) * faults.width: faults,
        }
        results = chosen.compute(requests)

    if ess_threshold is None:
        ess_threshold = ESS_A_CHAIN * len(chains)
    if bfmi_threshold is None:
        bfmi_threshold = rcParams["stats.bfmi_threshold"]
    draws = int(weights.lengths.max()) if weights else dataset.sizes[dims[-1]]
    # Importance sampling may rightly take many draws for each effective one.
    least_ess = max(ess_threshold, 0 if weights else ess_min_ratio * len(chains) * draws)
    rhat, ess_bulk, ess_tail = (
        labels.as_dataset(dataset, dims, {name: rows[i] for name, rows in results.items()})
        for i in range(3)
    )
    flat = {name: _Checked.of(rows, variables[name]) for name, rows in results.items()}
    counts = pd.DataFrame(
        [_counts(each, rhat_max, least_ess) for each in flat.values()],
        pd.Index(list(flat), name="variable", tupleize_cols=False),
    )
    continuous = [name for name in flat if variables[name].dtype.kind == "f"]
    rounded = [name for name in continuous if ROUNDED_FROM in variables[name].attrs]
    # One parameter that is alike in all chains, such as a schedule, does not make them copies.
    alike = _by_chain([each.faults.copied for each in flat.values()], chains)
    moving = (counts["parameters"] - counts["constant"] - counts["non_finite"]).sum()
    table, places = _worst(flat, rhat, worst, rhat_max, least_ess)
    found = Diagnosis(
        chains=len(chains),
        draws=draws,
        parameters=int(counts["parameters"].sum()),
        problems=[],
        notes=[],
        thresholds={
            "rhat_max": float(rhat_max),
            "ess_threshold": float(ess_threshold),
            "ess_min_ratio": float(ess_min_ratio),
            "bfmi_threshold": float(bfmi_threshold),
        },
        variables=counts,
        worst=table,
        # A discrete parameter may well keep one value for a whole chain.
        stuck_chains=_by_chain([flat[name].faults.motionless for name in continuous], chains),
        non_finite_chains=_by_chain([each.faults.non_finite for each in flat.values()], chains),
        copied_chains=[chain for chain, count in alike.items() if count > moving / 2],
        is_approximate=not weights and exemptions.is_approximate(source),
        divergences=_events(stats.get("diverging"), chains),
        max_treedepth=_events(stats.get("reached_max_treedepth"), chains),
        bfmi=_bfmi(stats.get("energy"), chains),
        energy_error=_energy_error(stats.get("energy_change"), chains, source),
        rhat=rhat,
        ess_bulk=ess_bulk,
        ess_tail=ess_tail,
        ess_kish=weights.kish if weights else None,
        pareto_k=chosen.pareto_k,
        _least_ess=least_ess,
        _worst_places=places,
        _padding={name: n for name, each in flat.items() if (n := int(each.is_padding.sum()))},
        _unjudged=[
            name for name, each in unkept(dataset).items() if each.has_moments and var_names is None
        ],
        _rounded_flat=[name for name in rounded if flat[name].faults.is_constant.any()],
    )
    found.problems.extend(findings.problems(found, chosen))
    found.notes.extend(findings.notes(found, chosen))
    return found


def _counts(checked: _Checked, rhat_max: float, least_ess: float) -> dict[str, float]:
    constant = checked.faults.is_constant
    rhat = checked.rhat[~constant]
    bulk = checked.ess_bulk[~constant]
    tail = checked.ess_tail[~constant]
    return {
        "parameters": np.count_nonzero(~checked.is_padding),
        "high_rhat": np.count_nonzero(rhat > rhat_max),
        "low_ess": np.count_nonzero(np.fmin(bulk, tail) < least_ess),
        "non_finite": np.count_nonzero(checked.faults.non_finite.any(axis=0)),
        "constant": np.count_nonzero(constant),
        "max_rhat": np.fmax.reduce(rhat, initial=np.nan),
        "min_ess_bulk": np.fmin.reduce(bulk, initial=np.nan),
        "min_ess_tail": np.fmin.reduce(tail, initial=np.nan),
    }


def _by_chain(masks: Sequence[np.ndarray], chains: Sequence[Hashable]) -> dict[Hashable, int]:
    counts = np.zeros(len(chains), int)
    for mask in masks:
        for some in spans(mask.shape[1], _MASKS_AT_ONCE):
            counts += unpack_chains(mask[:, some], len(chains)).sum(axis=0)
    return {chain: count for chain, count in zip(chains, counts.tolist(), strict=True) if count}


def _worst(
    flat: Mapping[Hashable, _Checked],
    labelled: xr.Dataset,
    count: int,
    rhat_max: float,
    least_ess: float,
) -> tuple[pd.DataFrame, list[Place]]:
    """Non-finite parameters first, then by how many times over R-hat or ESS uses its allowance."""
    rhat, bulk, tail = values = np.hstack([[x.rhat, x.ess_bulk, x.ess_tail] for x in flat.values()])
    with np.errstate(all="ignore"):
        excess = np.fmax((rhat - 1) / (rhat_max - 1), least_ess / np.fmin(bulk, tail))
    excess[np.hstack([each.faults.non_finite.any(axis=0) for each in flat.values()])] = np.inf
    excess[np.hstack([each.faults.is_constant for each in flat.values()])] = np.nan
    chosen = np.argsort(-excess, kind="stable")[: min(count, np.count_nonzero(~np.isnan(excess)))]

    names = list(flat)
    starts = np.cumsum([0, *(len(each.rhat) for each in flat.values())])
    places = []
    for position in chosen:
        owner = np.searchsorted(starts, position, side="right") - 1
        within = np.unravel_index(position - starts[owner], labelled.variables[names[owner]].shape)
        places.append((names[owner], tuple(map(int, within))))
    index = pd.Index([labels.label_at(labelled, *place) for place in places], name="parameter")
    return pd.DataFrame(values[:, chosen].T, index, ["rhat", "ess_bulk", "ess_tail"]), places


def _sampler_stats(chosen: Parameters, coords: Coords | None) -> dict[str, list[np.ndarray]]:
    """The stats that warn of trouble in the chosen draws, with a (draw, sampler) array a chain.

    A compound step records a column for each of its samplers. The worst one counts.
    """
    stats, dims = chosen.source.stats, chosen.dims
    count = chosen.dataset.sizes[dims[0]] if len(dims) == 2 else 1
    found = {}
    for name in ("diverging", "reached_max_treedepth", "energy", "energy_change"):
        if name in stats and stats[name].size and set(dims) <= set(stats[name].dims):
            own = stats[[name]].sel({dim: at for dim, at in (coords or {}).items() if dim in dims})
            values = own[name].transpose(*dims, ...).values
            chains, draws = (1, *values.shape[: len(dims)])[-2:]
            if chains != count:
                raise InvalidInputError(
                    f"The sampler's {name!r} has {chains} chains and the draws have "
                    f"{count}. Select the same chains in both, with coords."
                )
            found[name] = list(values.reshape(chains, draws, -1))
            if chosen.weights:
                found[name] = [x[at] for x, at in zip(found[name], real_draws(own), strict=True)]
    return found


def _events(
    flags: list[np.ndarray] | None, chains: Sequence[Hashable]
) -> dict[Hashable, int] | None:
    if flags is None:
        return None
    return {
        chain: int((own > 0).any(axis=1).sum()) for chain, own in zip(chains, flags, strict=True)
    }


def _bfmi(
    energy: list[np.ndarray] | None, chains: Sequence[Hashable]
) -> dict[Hashable, float] | None:
    found = {}
    for chain, own in zip(chains, energy or (), strict=False):
        if len(own := own.astype(float)) > 1:
            with np.errstate(all="ignore"):
                ratios = np.square(np.diff(own, axis=0)).mean(axis=0) / own.var(axis=0, ddof=1)
            found[chain] = float(np.fmin.reduce(ratios))
    return found or None


def _energy_error(
    changes: list[np.ndarray] | None, chains: Sequence[Hashable], source: DrawSet
) -> dict[Hashable, float] | None:
    """The dimension is the sampler's own, or else that of all the stored variables."""
    if changes is None:
        return None
    sizes = (variable.sizes for variable in source.dataset.values())
    stored = sum(math.prod(each[dim] for dim in each if dim not in SAMPLE_DIMS) for each in sizes)
    dimension = max(1, source.attrs.get("dimension", stored))
    return {
        chain: float(np.var(own, dtype=float) / dimension)
        for chain, own in zip(chains, changes, strict=True)
    }
