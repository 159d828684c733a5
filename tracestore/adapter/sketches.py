"""A few numbers that stand for an array of any size, and can be compared within rounding."""

import math
import zlib
from functools import cache
from typing import NamedTuple

import numpy as np

from tracestore._utils.aliases import Named, PyTree
from tracestore._utils.tensors import to_numpy

_BLOCK = 2**14
_SINGLE = float(np.finfo(np.float32).eps)


class Sketch(NamedTuple):
    shape: list[int]
    sums: list[float]  # a lone number itself, or two randomly weighted sums
    norm: float
    precision: float  # the spacing of its type at 1
    non_finite: int  # a checksum of where NaN and the infinities are

    def distance(self, other: "Sketch") -> float:
        if (self.shape, self.non_finite) != (other.shape, other.non_finite):
            return math.inf
        pairs = zip(self.sums, other.sums, strict=False)
        return max(abs(ours - theirs) for ours, theirs in pairs)

    def is_close(self, other: "Sketch", scatter: float = 0.0) -> bool:
        """Whether two thirds of the digits agree, or the distance is within `scatter`."""
        precision = max(self.precision, other.precision)
        if all(map(_is_widened, (self, other))):
            precision = max(precision, _SINGLE)
        return self.distance(other) <= scatter + precision ** (2 / 3) * max(self.norm, other.norm)


type Sketches = dict[str, Sketch]


def sketches_of(terms: Named) -> Sketches:
    arrays = {name: to_numpy(value) for name, value in terms.items() if value is not None}
    return {name: _sketch(x) for name, x in arrays.items() if x.dtype.kind in "biufcV"}


def _sketch(array: np.ndarray) -> Sketch:
    if array.dtype.kind == "V":  # bfloat16 and its like, which NumPy knows only as bytes
        return _sketch(array.astype(np.float32))._replace(precision=2.0**-7)
    precision = np.finfo(array.dtype if array.dtype.kind in "fc" else float).eps
    flat = array.reshape(-1)
    if flat.dtype.kind == "c":
        flat = np.concatenate([flat.real, flat.imag])
    sums, norm, non_finite = np.zeros(2), 0.0, 0
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(float)
        if not (is_finite := np.isfinite(block)).all():
            kinds = np.nan_to_num(block, nan=1, posinf=2, neginf=3) * ~is_finite
            non_finite = zlib.crc32(kinds.astype(np.int8), non_finite + 1)
        block = np.clip(np.where(is_finite, block, 0), -1e150, 1e150)  # its square must be finite
        weights = np.roll(_weights(), start // _BLOCK, axis=1) if start else _weights()
        sums += (weights[:, : block.size] * block).sum(axis=1)
        norm = math.hypot(norm, math.sqrt(np.square(block).sum()))
    found = block.tolist() if flat.size == 1 else sums.tolist()
    return Sketch(list(array.shape), found, norm, float(precision), non_finite)


@cache
def _weights() -> np.ndarray:
    """Between 1 and 2 in size, so that no element goes unseen."""
    weights = np.random.RandomState(0).uniform(-1, 1, (2, _BLOCK))
    return weights + np.sign(weights)


def _is_widened(sketch: Sketch) -> bool:
    """Whether a lone number was probably computed in single precision, whatever its type."""
    value = sketch.sums[0]
    if len(sketch.sums) > 1 or value.is_integer():
        return False
    with np.errstate(over="ignore"):
        return float(np.float32(value)) == value


def nudged(value: PyTree, rng: np.random.Generator) -> PyTree:
    """The array with each real number moved by a few units of its last place."""
    array = to_numpy(value)
    if array.dtype.kind not in "fc":
        return value
    units = rng.choice(np.array([-3, -2, 2, 3], np.int8), array.shape)
    return np.asarray(array + array * (units * np.finfo(array.dtype).eps), array.dtype)
