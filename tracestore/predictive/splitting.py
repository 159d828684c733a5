"""Finding out whether a model really treats its observations one by one."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from tracestore._utils.aliases import PyTree
from tracestore._utils.tensors import to_numpy
from tracestore._utils.trees import map_leaves
from tracestore.errors import _warn
from tracestore.predictive.observations import batches_of, count_of, rows_of


def splits(evaluate: Callable[[PyTree], Mapping[str, ArrayLike]], data: PyTree) -> bool:
    """Whether both ends of the data give alone what they give within the whole. Warns if not."""
    batches, whole = batches_of(data), evaluate(data)
    count = count_of(batches)
    size = min(len(batches[0]), max(1, count // 2))
    try:
        for span in (slice(size), slice(-size, None)):
            for name, values in evaluate(rows_of(map_leaves(to_numpy, data), span)).items():
                expected = np.asarray(whole[name])
                if expected.shape[:1] != (count,) or np.shape(values) != expected[span].shape:
                    raise ValueError(f"{name!r} does not have the observations as its first axis")
                if not np.allclose(values, expected[span], 1e-4, 1e-5, equal_nan=True):
                    raise ValueError(f"{name!r} depends on other observations")
    except (ValueError, TypeError, IndexError, AssertionError) as error:
        decline(str(error).partition("\n")[0])
        return False
    return True


def decline(reason: str) -> None:
    _warn(
        f"The model cannot be split over observations ({reason}). Each draw is computed whole, and "
        "per-observation statistics go through scratch space."
    )
