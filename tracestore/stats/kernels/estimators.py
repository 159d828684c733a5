"""ArviZ's statistics of a batch of draws. Each gives one value, or a few, for each parameter."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tracestore.stats.kernels import BATCH_VALUES, psis, weighted
from tracestore.stats.kernels.draws import Digest, Draws, Measured
from tracestore.stats.kernels.faults import all_nan, fault_rows, fingerprints
from tracestore.stats.kernels.mixing import BELOW, FOLDED, SCORES, SQUARES, VALUES, Measures, Series
from tracestore.stats.kernels.series import by_parameter
from tracestore.stats.kernels.statistic import FEWEST_DRAWS, Statistic, tail_length

type Estimator = Callable[..., np.ndarray]

# The normal distribution function one standard deviation either side of its mean.
_ONE_SD = (0.1586553, 0.8413447)

# The series whose mixing an R-hat or ESS method measures, if that is not the draws themselves.
_KINDS = {"bulk": SCORES, "z_scale": SCORES, "folded": FOLDED, "sd": SQUARES}
_WORTH_THREADS = 1 << 19  # draws of one parameter
# Parameters at a time. In a short run their measures take more room than their draws.
_MOST_DIGESTED = 1 << 13

# glibc keeps freed memory only up to twice the largest block that it has seen freed, of 32 MiB at
# most (mallopt(3)). Without this one, never touched, each batch would map its working space anew.
np.empty(32_000_000, np.uint8)


def evaluate(
    statistics: Sequence[Statistic],
    block: np.ndarray,
    batch_values: int = BATCH_VALUES,
    threads: int = 1,
) -> np.ndarray:
    """Statistics of a real block of shape (chain, draw, parameter), as (column, parameter).

    The block is taken a few parameters at a time, so that the work stays in the processor's cache.
    Little Python runs for each such batch, as that holds the interpreter lock. A very long series
    is shared among the `threads`.
    """
    parameters = block.shape[2]
    result = np.empty((sum(statistic.width for statistic in statistics), parameters))
    for start in range(0, parameters, _MOST_DIGESTED):
        part = slice(start, start + _MOST_DIGESTED)
        _fill(result[:, part], statistics, block[:, :, part], batch_values, threads)
    return result


def _fill(
    result: np.ndarray,
    statistics: Sequence[Statistic],
    block: np.ndarray,
    batch_values: int,
    threads: int,
) -> None:
    chains, length, parameters = block.shape
    precision = np.float32 if block.dtype.kind == "f" and block.itemsize <= 4 else np.float64
    if any(each.name == "weighted" for each in statistics):  # its many passes must fit a cache
        batch_values = min(batch_values, BATCH_VALUES // 4)
    step = max(1, batch_values // (chains * length))
    threads = threads if chains * length >= _WORTH_THREADS else 1
    by_batch: list[tuple[Estimator, np.ndarray]] = []
    by_digest: list[tuple[Estimator, np.ndarray]] = []
    column = 0
    for each in statistics:
        estimator: Estimator = partial(ESTIMATORS[each.name], **dict(each.options))
        chosen = by_batch if _needs_all_draws(each) else by_digest
        chosen.append((estimator, result[column : column + each.width]))
        column += each.width
    with np.errstate(all="ignore"):
        digest = Digest(chains, length, precision)
        for estimator, _ in by_digest:
            estimator(digest)
        digest.make_room(parameters)
        for start in range(0, parameters, step):
            batch = slice(start, start + step)
            values = by_parameter(block[:, :, batch].astype(precision, copy=False))
            draws = Draws(values, precision, threads)
            digest.add(batch, draws)
            for estimator, target in by_batch:
                target[:, batch] = estimator(draws)
            del values, draws  # so that the next batch takes their place in the cache
        for estimator, target in by_digest:
            target[:] = estimator(digest)


def _needs_all_draws(statistic: Statistic) -> bool:
    options = dict(statistic.options)
    if any(options.get(name) for name in ("skipna", "circular", "superchains")):
        return True
    if statistic.name == "mcse":
        return options["method"] not in ("mean", "sd")
    if statistic.name in ("ess", "rhat"):
        return options["method"] in ("mad", "local", "identity")
    return statistic.name not in ("mean", "std", "var", "median", "eti", "iqr")


def _can_skip_nan(estimator: Estimator) -> Estimator:
    def estimate(draws: Draws, skipna: bool = False, **options: object) -> np.ndarray:
        result = estimator(draws, **options).copy()
        for row in np.flatnonzero(draws.has_nan) if skipna else ():
            present = draws.pooled[row][~np.isnan(draws.pooled[row])]
            if present.size:
                alone = Draws(present[None, None], draws.precision)
                result[..., row] = estimator(alone, **options)[..., 0]
        return result

    return estimate


def _diagnostic(estimator: Estimator) -> Estimator:
    """Diagnostics are NaN for too few draws, and for a parameter with a NaN draw."""

    def estimate(draws: Measured, **options: object) -> np.ndarray:
        if draws.length < FEWEST_DRAWS:
            return np.full(draws.rows, np.nan)
        return np.where(draws.has_nan, np.nan, estimator(draws, **options))

    return estimate


def _eti(draws: Measured, prob: float) -> np.ndarray:
    edge = np.float64((1 - prob) / 2)
    return np.stack([draws.quantile(edge), draws.quantile(1 - edge)])


def _hdi(draws: Draws, prob: float) -> np.ndarray:
    ordered = draws.ordered
    span = min(int(prob * draws.size), draws.size - 1)
    start = np.argmin(ordered[:, span:] - ordered[:, : draws.size - span], axis=1)
    return ordered[np.arange(draws.rows), np.stack([start, start + span])]


def _iqr(draws: Measured, quantiles: tuple[float, float]) -> np.ndarray:
    low, high = np.array(quantiles, float)
    return draws.quantile(high) - draws.quantile(low)


@_diagnostic
def _ess(draws: Draws, method: str, prob: Any = None, relative: bool = False) -> np.ndarray:
    match method:
        case "tail":
            return np.minimum(*(draws.ess(Series(BELOW, edge), relative) for edge in prob))
        case "median" | "quantile":
            return draws.ess(Series(BELOW, 0.5 if method == "median" else prob), relative)
        case "identity":
            draws = Draws(draws.values, split=1)
        case "local":
            low, high = (draws.quantile(edge)[:, None, None] for edge in np.array(prob, float))
            draws = Draws(1.0 * ((low <= draws.values) & (draws.values <= high)))
        case "mad":
            # ArviZ rank-normalises this indicator, a linear map that leaves its ESS as it is.
            distances = draws.distances()
            draws = Draws(1.0 * (distances.values <= distances.median[:, None, None]))
    return draws.ess(Series(_KINDS.get(method, VALUES)), relative)


@_diagnostic
def _rhat(draws: Draws, method: str, superchains: tuple[int, ...] | None = None) -> np.ndarray:
    if draws.chains < 2:
        return np.full(draws.rows, np.nan)
    if method == "rank":
        bulk, tail = (
            _rhat(draws, method=part, superchains=superchains) for part in ("z_scale", "folded")
        )
        return np.where(tail > bulk, tail, bulk)
    if method == "identity":
        draws = Draws(draws.values, split=1)
    series, (parts, length) = Series(_KINDS.get(method, VALUES)), draws.parts
    if superchains is None:
        found = draws.measures(series)
        return np.sqrt((found.between / found.within + 1) * (length - 1) / length)

    (fields,), (means,) = draws.measure({series: False})
    within = Measures(*fields).within * length / (length - 1)
    membership = np.repeat(superchains, parts // draws.chains)
    grouped = means[:, np.argsort(membership)].reshape(draws.rows, max(superchains) + 1, -1)
    if grouped.shape[2] > 1:
        within += grouped.var(axis=2, ddof=1).mean(axis=1)
    if grouped.shape[1] == 1:
        return np.full(draws.rows, np.nan)
    return np.sqrt(1 + grouped.mean(axis=2).var(axis=1, ddof=1) / within)


@_diagnostic
def _mcse(draws: Draws, method: str, prob: float = 0.5, circular: bool = False) -> np.ndarray:
    if method == "sd":
        variance, spread = (draws.measures(Series(kind)).variance for kind in (VALUES, SQUARES))
        return np.sqrt(spread / draws.ess(Series(SQUARES)) / variance / 4)

    resultant = np.exp(1j * draws.pooled).mean(axis=1) if circular else None
    if method == "mean":
        variance = draws.variance
        if resultant is not None:
            variance = -2 * np.log(np.minimum(np.abs(resultant), 1))
        return np.sqrt(variance / _ess(draws, method="mean"))

    from scipy.special import betaincinv  # a usual summary does without SciPy

    ess = _ess(draws, method="quantile", prob=prob)
    ordered = draws.ordered
    if resultant is not None:
        ordered = np.sort(np.angle(np.exp(1j * (ordered - np.angle(resultant)[:, None]))))
    low, high = (
        betaincinv(ess * prob + 1, ess * (1 - prob) + 1, level) * draws.size - 1
        for level in _ONE_SD
    )
    rows = np.arange(draws.rows)
    lower = ordered[rows, np.floor(np.fmax(low, 0)).astype(int)]
    upper = ordered[rows, np.ceil(np.fmin(high, draws.size - 1)).astype(int)]
    return (upper - lower) / 2


def _min_ss(draws: Draws) -> np.ndarray:
    """The fewest draws that give a reliable mean, from the heavier tail's Pareto shape."""
    efficiency = _ess(draws, method="tail", prob=(0.05, 0.95), relative=True)
    result = np.full(draws.rows, np.nan)
    for row in np.flatnonzero(np.isfinite(draws.mean + efficiency)):
        tail = max(5, min(tail_length(draws.size, efficiency[row]), draws.size // 2))
        if tail < draws.size:
            ordered = draws.ordered[row]
            left = ordered[tail] - ordered[tail - 1 :: -1]
            right = ordered[-tail:] - ordered[-tail - 1]
            shape = max(psis.fit_pareto(left)[0], psis.fit_pareto(right)[0])
            result[row] = 10 ** (1 / (1 - max(0, shape))) if shape < 0.99 else np.inf
    return result


def _chain_faults(draws: Draws) -> np.ndarray:
    lowest, highest = draws.values.min(axis=2), draws.values.max(axis=2)
    return fault_rows(lowest, highest, fingerprints(draws.values), all_nan(draws.pooled))


ESTIMATORS: dict[str, Estimator] = {
    "mean": _can_skip_nan(lambda draws: draws.mean),
    "std": _can_skip_nan(lambda draws: np.sqrt(draws.variance)),
    "var": _can_skip_nan(lambda draws: draws.variance),
    "median": _can_skip_nan(lambda draws: draws.median),
    "mad": _can_skip_nan(lambda draws: draws.distances().median),
    "iqr": _can_skip_nan(_iqr),
    "eti": _can_skip_nan(_eti),
    "hdi": _can_skip_nan(_hdi),
    "ess": _ess,
    "rhat": _rhat,
    "mcse": _mcse,
    "min_ss": _min_ss,
    "weighted": weighted.estimate,
    "loo": lambda draws, tail: psis.leave_one_out(draws.pooled, tail),
    "chain_faults": _chain_faults,
}
