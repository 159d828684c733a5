"""Minibatches that a function makes on the host, stacked for a block of steps."""

from collections.abc import Callable

import jax
import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.tensors import to_numpy
from tracestore.adapter import digest
from tracestore.errors import InvalidInputError


class Feed:
    """The user's `data(step)`.

    Attributes:
        first: The minibatch of step 0, whose shapes all others have.
    """

    def __init__(self, data: Callable[[int], PyTree]) -> None:
        self._data = data
        self.first = jax.tree.map(np.copy, self._batch(0))  # a loader may reuse its arrays
        leaves = jax.tree.leaves(self.first)
        if not leaves or any(leaf.dtype.kind in "OSUTMm" for leaf in leaves):
            raise InvalidInputError(
                f"data(0) must give a tree of numeric arrays, not {_outline(self.first)}."
            )
        if digest(leaves) != self.digest_at(0):
            raise InvalidInputError(
                "data(0) gave two different minibatches, so the run could not be resumed. Let the "
                "step alone decide, as with np.random.default_rng(step), and use no iterator."
            )
        self._layout = _layout(self.first)
        self.step_bytes = sum(leaf.nbytes for leaf in leaves)

    def digest_at(self, step: int) -> str:
        return digest(jax.tree.leaves(self._batch(step)))

    def stacked(self, steps: range, depth: int) -> tuple[PyTree, str]:
        """Arrays of `depth` rows that start with these steps, and the digest of the last step."""
        stacks = jax.tree.map(lambda x: np.zeros((depth, *x.shape), x.dtype), self.first)
        rows, batch = jax.tree.leaves(stacks), None
        for row, step in enumerate(steps):
            if _layout(batch := self._batch(step)) != self._layout:
                raise InvalidInputError(
                    f"data({step}) gave {_outline(batch)}, but data(0) gave "
                    f"{_outline(self.first)}. All minibatches need the same shapes and types: "
                    "drop or fill up a short one."
                )
            for leaf, stack in zip(jax.tree.leaves(batch), rows, strict=True):
                stack[row] = leaf
        return stacks, digest(jax.tree.leaves(batch))

    def stacked_first(self, depth: int) -> PyTree:
        """As `stacked`, with the first minibatch throughout. These are views, and take no room."""
        return jax.tree.map(lambda x: np.broadcast_to(x, (depth, *x.shape)), self.first)

    def _batch(self, step: int) -> PyTree:
        try:
            return jax.tree.map(to_numpy, self._data(step))
        except Exception as error:
            error.add_note(f"This came from data({step}), which is to give that step's minibatch.")
            raise


def _layout(batch: PyTree) -> object:
    leaves, structure = jax.tree.flatten(batch)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _outline(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", batch)
