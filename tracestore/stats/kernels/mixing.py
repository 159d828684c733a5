"""The compiled kernel behind R-hat, ESS and Monte Carlo errors.

It takes one parameter at a time through all its series, so that they stay in the nearest caches.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tracestore.stats.kernels import compiled
from tracestore.stats.kernels.compiled import ONE, count_bits

# What a series is made of: the draws, their squared distances from the mean, whether they are at
# most a quantile, their normal scores, and the scores of their distances from the median.
VALUES, SQUARES, BELOW, SCORES, FOLDED = range(5)

_LAGS_AT_ONCE = 12
_GAP = 16  # zeros before and after each centred part, which spare the loops over lags their edges
# Summing this many lags directly costs about as much as one FFT, which gives them all.
_MOST_DIRECT_LAGS = 43 * _LAGS_AT_ONCE
_FFT_VALUES = 1 << 16
# ArviZ takes a series with a smaller range than this to be constant.
_RESOLUTION = np.finfo(float).resolution
_MERGES = 8
_STRETCH = 64


class Series(NamedTuple):
    kind: int
    prob: float = 0.0  # of the quantile


class Measures(NamedTuple):
    """Of one series of each parameter, and NaN if a draw is. Its parts are chains or halves."""

    has_nan: np.ndarray
    mean: np.ndarray  # of the draws themselves
    variance: np.ndarray  # of all values or squares, with divisor n
    within: np.ndarray  # the mean of the parts' variances, with divisor n
    between: np.ndarray  # the variance of the parts' means
    is_flat: np.ndarray
    time: np.ndarray  # the autocorrelation time, by Geyer's initial monotone sequence


_HAS_NAN, _MEAN, _VARIANCE, _WITHIN, _BETWEEN, _IS_FLAT, _TIME = range(len(Measures._fields))


class Ranks(NamedTuple):
    """What the kinds of series from `BELOW` on are made from."""

    ordered: np.ndarray = np.empty((0, 0))  # all draws, a parameter a row
    kept: np.ndarray = np.empty((0, 0))  # those that are in a part
    order: np.ndarray = np.empty((0, 0), np.uint32)  # the positions of those
    scores: np.ndarray = np.empty((2, 0))  # of the ranks 1, 2, ... and of 1.5, 2.5, ...


def measure(
    values: np.ndarray, wanted: Mapping[Series, bool], ranks: Ranks, is_single: bool, split: int
) -> tuple[np.ndarray, np.ndarray]:
    """`Measures` as (series, field, parameter), and the parts' means as (series, parameter, part).

    Args:
        values: Float64 draws of shape (parameter, chain, draw).
        wanted: Each series, and whether its autocorrelation time is needed.
        is_single: Whether to round as float32 does, which makes the ties that ArviZ sees.
        split: 2 to cut each chain in halves, without an odd one's middle draw, or else 1.
    """
    rows, chains, length = values.shape
    size, parts, draws = chains * length, chains * split, length // split
    plan = np.array([(*series, is_timed) for series, is_timed in wanted.items()], float)
    found, means = np.empty((len(plan), _TIME + 1, rows)), np.empty((len(plan), rows, parts))
    stride = (draws + 7) // 8 * 8 + _GAP
    centred = np.empty(parts * stride + _GAP + chains + 8)
    bits = np.zeros((parts, draws // 64 + 2), np.uint64)
    scratch = np.empty(size), centred, np.empty(size, np.uint32), np.empty(_MERGES, np.uint64), bits
    arrays = values.reshape(rows, size), *ranks, plan, *scratch, np.empty(_MOST_DIRECT_LAGS)
    step = 0
    while (step := _measure(*arrays, length, split, is_single, step, found, means)) >= 0:
        row, number = divmod(step, len(plan))
        laid_out = centred[-centred.ctypes.data // 8 % 8 + _GAP :][: parts * stride]
        products = _products_by_fft(laid_out.reshape(parts, -1)[:, :draws])
        within, between = found[number, [_WITHIN, _BETWEEN], row]
        found[number, _TIME, row] = _geyer_time(products, draws, within, between, parts, draws)
        step += 1
    return found, means


@compiled.kernel
def _measure(
    values: np.ndarray,
    ordered: np.ndarray,
    kept: np.ndarray,
    order: np.ndarray,
    scores: np.ndarray,
    plan: np.ndarray,
    made: np.ndarray,
    centred: np.ndarray,
    positions: np.ndarray,
    starts: np.ndarray,
    bits: np.ndarray,
    products: np.ndarray,
    length: int,
    split: int,
    is_single: bool,
    first_step: int,
    found: np.ndarray,
    all_means: np.ndarray,
) -> int:
    """A step is one series of one parameter. Returns a step whose `centred` need an FFT, or -1."""
    rows, size = values.shape
    parts, draws, count = len(bits), length // split, len(plan)
    # A vector that straddles two cache lines takes twice as long to load.
    centred = centred[-np.int64(centred.ctypes.data) // 8 % 8 :]
    mean, has_nan = 0.0, False
    for step in range(first_step, rows * count):
        row, number = step // count, step % count
        kind, series, means = plan[number, 0], values[row], all_means[number, row]
        if step == first_step or number == 0:
            mean, has_nan = _total(series) / size, False
            for i in range(size if np.isnan(mean) else 0):  # or infinities of both signs
                has_nan |= np.isnan(series[i])
        for field in range(_TIME + 1):
            found[number, field, row] = np.nan
        found[number, _HAS_NAN, row], found[number, _MEAN, row] = has_nan, mean
        if has_nan:
            continue

        if kind == SQUARES:
            for i in range(size):
                made[i] = (series[i] - mean) * (series[i] - mean)
        elif kind >= SCORES:
            ascending, places = kept[row], order[row]
            if kind == FOLDED:
                if not _fold(ascending, places, is_single, centred, positions, starts):
                    continue
                ascending, places = centred[: len(places)], positions
            _scatter_scores(ascending, places, scores, made)
        if kind != VALUES and kind != BELOW:
            series = made
        if kind <= SQUARES:
            found[number, _VARIANCE, row] = _moments(series)[1]

        limit = _quantile(ordered[row], plan[number, 1], is_single) if kind == BELOW else 0.0
        within = centre = between = 0.0
        for part in range(parts if draws else 0):
            own = series[_part(length, split, part)]
            means[part], variance = (
                _pack(own, limit, bits[part]) if kind == BELOW else _moments(own)
            )
            within += variance
            centre += means[part] - means[0]  # so that equal means have exactly that centre
        within, centre = within / parts, means[0] + centre / parts
        for part in range(parts if parts > 1 else 0):
            between += (means[part] - centre) * (means[part] - centre) / (parts - 1)
        found[number, _WITHIN, row], found[number, _BETWEEN, row] = within, between
        if not plan[number, 2]:
            continue

        is_flat = within + between <= _RESOLUTION * _RESOLUTION
        if is_flat and kind != BELOW:
            lowest = highest = series[0]
            for part in range(parts):
                for value in series[_part(length, split, part)]:
                    lowest = value if value < lowest else lowest
                    highest = value if value > highest else highest
            is_flat = highest - lowest < _RESOLUTION
        found[number, _IS_FLAT, row] = is_flat
        if is_flat:
            continue
        if kind != BELOW:
            _centre(series, length, split, means, centred)
        # Only as many lags as Geyer's rule looks at.
        for lag in range(0, len(products), _LAGS_AT_ONCE):
            if kind == BELOW:
                _bit_products(bits, draws, means, lag, products)
            else:
                _products(centred, parts, draws, lag, products)
            time = _geyer_time(products, lag + _LAGS_AT_ONCE, within, between, parts, draws)
            found[number, _TIME, row] = time
            if time != np.inf:
                break
        else:
            if kind == BELOW:
                for i in range(size):
                    made[i] = series[i] <= limit
                _centre(made, length, split, means, centred)
            return step
    return -1


@compiled.exact
def _part(length: int, split: int, part: int) -> slice:
    draws = length // split
    start = (part >> split - 1) * length + (part & split - 1) * (length - draws)
    return slice(start, start + draws)


@compiled.reordered
def _total(values: np.ndarray) -> float:
    total = 0.0
    for i in range(values.size):
        total += values[i]
    return total


@compiled.reordered
def _moments(values: np.ndarray) -> tuple[float, float]:
    """Offsets from the first draw stay exact when the mean is large and the spread tiny."""
    origin, draws = values[0], values.size
    total = squares = 0.0
    for i in range(draws):
        offset = _difference(values[i], origin)
        total += offset
        squares += offset * offset
    return _difference(origin, -total / draws), (squares - total * (total / draws)) / draws


@compiled.exact
def _difference(a: float, b: float) -> float:
    """A subtraction that the compiler may not fold into the sums around it."""
    return a - b


@compiled.exact
def _rounded(value: float, is_single: bool) -> float:
    return np.float64(np.float32(value)) if is_single else value


@compiled.exact
def _quantile(ordered: np.ndarray, prob: float, is_single: bool) -> float:
    """NumPy's linear quantile to the bit, so that a draw equal to it compares equal."""
    position = (ordered.size - 1) * prob
    below = np.int64(position)
    weight = position - below
    low, high = ordered[below], ordered[below + (below + 1 < ordered.size)]
    start, share = (low, weight) if weight < 0.5 else (high, weight - 1)
    step = _rounded(high - low, is_single) * _rounded(share, is_single)
    return _rounded(start + _rounded(step, is_single), is_single)


@compiled.exact
def _fold(
    ordered: np.ndarray,
    order: np.ndarray,
    is_single: bool,
    distances: np.ndarray,
    positions: np.ndarray,
    starts: np.ndarray,
) -> bool:
    """Sort the distances from the median, if that is finite.

    The values nearest to it are a window of the sorted row, with the furthest at one end. Shrinking
    a window waits on each comparison, so several of different widths shrink in turns.
    """
    size = ordered.size
    centre = _rounded(
        _rounded(ordered[(size - 1) // 2] + ordered[size // 2], is_single) / 2, is_single
    )
    if not -np.inf < centre < np.inf:
        return False
    steps = -(-size // _MERGES)
    for merge in range(_MERGES):
        width = min((merge + 1) * steps, size)
        low, high = 0, size - width
        while low < high:
            middle = (low + high) // 2
            if centre - ordered[middle] > ordered[middle + width] - centre:
                low = middle + 1
            else:
                high = middle
        starts[merge] = low
    for step in range(steps):
        for merge in range(_MERGES):
            left, slot = starts[merge], np.uint64(min((merge + 1) * steps, size) - 1 - step)
            below, above = centre - ordered[left], ordered[left + slot] - centre
            # No branch: which end is further is a coin toss that no processor predicts.
            from_left = np.uint64(below > above)
            starts[merge] = left + from_left
            taken = left + (slot & (from_left - ONE))
            distances[slot], positions[slot] = max(below, above), order[taken]
    for i in range(size if is_single else 0):
        distances[i] = np.float32(distances[i])
    return True


@compiled.exact
def _scatter_scores(
    ordered: np.ndarray, positions: np.ndarray, scores: np.ndarray, target: np.ndarray
) -> None:
    """The normal scores of average ranks, in the positions that the values came from."""
    size, untied = ordered.size, scores[0]
    for i in range(size):
        target[positions[i]] = untied[i]
    # Ties are rare, so they are looked for in stretches, without a branch for each value.
    first = 0
    for start in range(0, size - 1, _STRETCH):
        stop, ties = min(start + _STRETCH, size - 1), 0
        for i in range(stop - start):
            ties += ordered[np.uint64(start + i)] == ordered[np.uint64(start + i + 1)]
        first = max(start, first) if ties else max(stop, first)
        while first < stop:
            last = first
            while last + 1 < size and ordered[last + 1] == ordered[first]:
                last += 1
            for i in range(first, last + (last > first)):
                target[positions[i]] = scores[(first + last) % 2, (first + last) // 2]
            first = last + 1


@compiled.exact
def _centre(
    series: np.ndarray, length: int, split: int, means: np.ndarray, centred: np.ndarray
) -> None:
    draws = length // split
    stride = (draws + 7) // 8 * 8 + _GAP
    for i in range(_GAP):
        centred[i] = 0
    for part in range(means.size):
        own, mean, target = (
            series[_part(length, split, part)],
            means[part],
            centred[_GAP + part * stride :],
        )
        for i in range(draws):
            target[i] = own[i] - mean
        for i in range(draws, stride):
            target[np.uint64(i)] = 0


@compiled.reordered
def _products(centred: np.ndarray, parts: int, draws: int, lag: int, products: np.ndarray) -> None:
    """Sums of products at twelve lags from `lag`: four early values by three late ones."""
    stride = (draws + 7) // 8 * 8 + _GAP
    # The compiler must not know that this is 1, or it would shuffle vectors where it can load them.
    one = np.uint64(parts > 0) if lag >= 0 else np.uint64(lag)
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = s9 = s10 = s11 = 0.0
    for part in range(parts):
        for i in range((draws - lag + 7) // 8 * 8):
            early = np.uint64(_GAP + part * stride + i)
            late = early + np.uint64(lag)
            a, b, c = (
                centred[late],
                centred[late + np.uint64(4) * one],
                centred[late + np.uint64(8) * one],
            )
            value = centred[early]
            s0, s4, s8 = s0 + value * a, s4 + value * b, s8 + value * c
            value = centred[early - one]
            s1, s5, s9 = s1 + value * a, s5 + value * b, s9 + value * c
            value = centred[early - one - one]
            s2, s6, s10 = s2 + value * a, s6 + value * b, s10 + value * c
            value = centred[early - one - one - one]
            s3, s7, s11 = s3 + value * a, s7 + value * b, s11 + value * c
    for offset, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7, s8, s9, s10, s11)):
        products[lag + offset] = total


@compiled.exact
def _pack(values: np.ndarray, limit: float, bits: np.ndarray) -> tuple[float, float]:
    """The indicator `values <= limit` at one bit a draw, and its moments."""
    draws, ones = values.size, 0
    for start in range(0, draws, 64):
        word = np.uint64(0)
        for i in range(min(64, draws - start)):
            word |= np.uint64(values[np.uint64(start + i)] <= limit) << np.uint64(i)
        bits[start // 64] = word
        ones += count_bits(word)
    return ones / draws, ones / draws * ((draws - ones) / draws)


@compiled.exact
def _bit_products(
    bits: np.ndarray, draws: int, means: np.ndarray, lag: int, products: np.ndarray
) -> None:
    """`_products` of an indicator, from counts. Each part ends in a word of zeros."""
    for each in range(lag, lag + _LAGS_AT_ONCE):
        skip, shift, pairs, total = each // 64, np.uint64(each % 64), max(draws - each, 0), 0.0
        for part in range(bits.shape[0]):
            both = either = 0
            for i in range((pairs + 63) // 64):
                early = bits[part, i] & (~np.uint64(0) >> np.uint64(max(64 * (i + 1) - pairs, 0)))
                low, high = bits[part, np.uint64(i + skip)], bits[part, np.uint64(i + skip + 1)]
                late = (low >> shift) | (high << ONE << (np.uint64(63) - shift))
                both += count_bits(early & late)
                either += count_bits(early) + count_bits(late)
            total += both + means[part] * (means[part] * pairs - either)
        products[each] = total


def _products_by_fft(centred: np.ndarray) -> np.ndarray:
    """Sums of products at every lag. Spectra add over parts, so one inverse serves them all."""
    import scipy.fft  # only long, slow chains pay for it

    draws = centred.shape[1]
    length = scipy.fft.next_fast_len(2 * draws, real=True)
    power = np.zeros(length // 2 + 1)
    step = max(1, _FFT_VALUES // draws)
    for start in range(0, len(centred), step):
        spectra = scipy.fft.rfft(centred[start : start + step], length)
        power += (spectra.real**2 + spectra.imag**2).sum(axis=0)
    return scipy.fft.irfft(power, length)[:draws]


@compiled.kernel
def _geyer_time(
    products: np.ndarray, known: int, within: float, between: float, parts: int, draws: int
) -> float:
    """Add pairs of autocorrelations while they are positive, each at most the one before.

    It is infinite if that takes more lags than are `known`.
    """
    # The autocorrelation at a lag is `base + scale * (sum of products at that lag)`.
    base = 1 - within * draws / (draws - 1) / (within + between)
    scale = 1 / (parts * draws * (within + between))
    total, smallest = 0.0, np.inf
    even = odd = np.nan
    for pair in range(draws // 2):
        if 2 * pair >= known:
            return np.inf
        even = base + scale * products[2 * pair] if pair else 1.0
        odd = base + scale * products[2 * pair + 1]
        if not (2 * pair < draws - 4 and even + odd > 0):
            break
        if even + odd < smallest:
            smallest = even + odd
        total += smallest
    if np.isnan(even + odd):
        return np.nan
    return 2 * total - 1 + (even if even > 0 or even + odd >= 0 else 0.0)
