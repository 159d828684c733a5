"""Telling cheaply whether an array of NumPy or torch still has the values that it had."""

import sys

import google_crc32c
import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.tensors import bits_of, is_torch, to_numpy

_SUMMED_TOGETHER = 1021


def checksum(array: PyTree) -> int:
    """Of its values. A tensor stays on its device, and Python objects are not looked into."""
    if is_torch(array) and not array.is_cpu and (bits := bits_of(array.contiguous())) is not None:
        array = _sums(bits)
    values = to_numpy(array)
    return 0 if values.dtype.hasobject else google_crc32c.value(values.ravel().view(np.uint8))


def _sums(bits: PyTree) -> PyTree:
    """They go both ways, as a swap or two changed signs leave a single sum as it was."""
    end = len(bits) - len(bits) % _SUMMED_TOGETHER
    grid = bits[:end].view(-1, _SUMMED_TOGETHER)
    by_column, by_row = grid.sum(0, dtype=bits.dtype), grid.sum(1, dtype=bits.dtype)
    return sys.modules["torch"].cat([by_column, by_row, bits[end:]])
