"""`ts.draws`: a run as a sequence of the things that were written."""

import functools
import operator
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.sizes import parse_memory
from tracestore.errors import InvalidInputError, _warn
from tracestore.predictive.inputs import DrawBlock, Posterior
from tracestore.predictive.nesting import Get, Place, filled
from tracestore.predictive.passes import Pass
from tracestore.predictive.templates import Template, template_for
from tracestore.stats.aliases import Data


def draws(
    idata: Data,
    *,
    like: PyTree = None,
    partial: bool = False,
    training: bool = False,
    group: str = "posterior",
    memory: int | str = "256MB",
) -> "DrawSequence":
    """The draws one by one, chain after chain, each read when it is asked for.

    Args:
        idata: A path, an archive, a trace, a tree or a Dataset.
        like: A torch module, a state dict or any pytree, such as a Flax or Equinox model. Each draw
            is then a new object of that kind. The default is NumPy arrays, nested as written.
        partial: Let `like` supply the arrays that the run lacks, such as a pretrained base.
        training: Give networks in training mode, with dropout. The default is evaluation mode.
        group: Which group of a run.
        memory: The budget for what iteration reads ahead.

    Returns:
        A sequence that takes `[i]`, `[chain, draw]`, slices and lists. All count by position.
        Its `mean()` is one draw.

    Raises:
        InvalidInputError: `like` has other names or shapes than the draws, or another base.
        RunNotFoundError, DamagedRunError: There is no run at the path, or its draws are damaged.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chains=4).writer(range(4)) as writer:
        ...     writer.extend({"x": np.random.default_rng(0).normal(size=(4, 1000, 3))})
        >>> draws = ts.draws("run")
        >>> len(draws), draws[-1]["x"].shape, len(draws[:, ::10])
        (4000, (3,), 400)
    """
    budget = parse_memory(memory)
    posterior = Posterior.of(idata, group)
    if posterior.is_weighted:
        _warn("These draws are weighted, and come without their weights. Take the posterior.")
    template = template_for(like, posterior, is_partial=partial, training=training)
    return DrawSequence(posterior, template, budget, np.arange(np.prod(posterior.shape)))


@dataclass(eq=False)
class DrawSequence(Sequence[PyTree]):
    _posterior: Posterior
    _template: Template | None
    _memory: int
    _chosen: np.ndarray  # counts through all chains and draws of the posterior

    def __len__(self) -> int:
        return len(self._chosen)

    def __repr__(self) -> str:
        return f"<{len(self)} draws of {len(self._posterior.shapes)} variables>"

    def __getitem__(self, key: Any) -> PyTree:
        if isinstance(key, tuple):
            chosen = self._by_chain(*key)
        elif isinstance(key, slice) or np.ndim(key):
            chosen = self._chosen[key if isinstance(key, slice) else np.asarray(key)]
        elif -len(self) <= operator.index(key) < len(self):
            chosen = self._chosen[operator.index(key)]
        else:
            raise IndexError(f"There are {len(self)} draws, so none is number {key}.")
        part = replace(self, _chosen=chosen.reshape(-1))
        return part if chosen.ndim else next(iter(part))

    def mean(self) -> PyTree:
        """One draw with the mean of each array. Integers and booleans are the last draw's."""
        posterior, totals = self._posterior, dict[str, np.ndarray]()
        if not len(self) or posterior.is_weighted:
            raise InvalidInputError("A mean needs some draws, which count equally.")
        for block in self.blocks():
            for name, array in block.arrays.items():
                if array.dtype.kind in "fc" and name not in posterior.fixed:
                    wide = np.result_type(array, np.float64)
                    total = totals.setdefault(name, np.zeros(posterior.shapes[name], wide))
                    for values in array:
                        total += values

        def get(place: Place) -> np.ndarray:
            if place.name not in totals:
                return block.value(len(block) - 1, place)
            return (totals[place.name][place.at] / len(self)).astype(posterior.dtypes[place.name])

        return self._item(get)

    def _by_chain(self, chain: Any, draw: Any) -> np.ndarray:
        chains = self._chosen // self._posterior.shape[1]
        counts = {len(each) for each in _runs(chains, chains)}
        if len(counts) != 1:
            raise InvalidInputError("[chain, draw] needs the same number of draws of each chain.")
        return self._chosen.reshape(-1, *counts)[chain][..., draw]

    def __reversed__(self) -> Iterator[PyTree]:
        return iter(self[::-1])

    def __iter__(self) -> Iterator[PyTree]:
        # The next block is read while this one is used.
        with ThreadPoolExecutor(1, "tracestore-draws") as reader:
            blocks = self.blocks()
            coming = reader.submit(next, blocks, None)
            while (block := coming.result()) is not None:
                coming = reader.submit(next, blocks, None)
                for row in range(len(block)):
                    yield self._item(functools.partial(block.value, row))

    def blocks(self) -> Iterator[DrawBlock]:
        chains, numbers = np.divmod(self._chosen, self._posterior.shape[1])
        for chain, wanted in zip(_runs(chains, chains), _runs(numbers, chains), strict=True):
            posterior = self._posterior.part(chain[0], wanted)
            names = self._template.needed if self._template else [*posterior.shapes]
            plan = Pass(posterior, names, self._memory)
            for span in plan.spans[1]:
                yield plan.block(slice(0, 1), span).loaded(names)

    def _item(self, get: Get) -> PyTree:
        if self._template:
            return self._template(get)
        return filled(self._posterior.skeleton, lambda place: get(place).copy())


def _runs(values: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """The values, split wherever the key changes."""
    return np.split(values, np.flatnonzero(np.diff(keys)) + 1) if len(values) else []
