"""Refusals, before anything is allocated, of two mistakes that look like memory leaks."""

import jax
import jax.numpy as jnp
from dask.utils import format_bytes

from tracestore._utils.aliases import PyTree
from tracestore._utils.sizes import memory_limit
from tracestore.errors import InvalidInputError


def settled(before: PyTree, after: PyTree) -> PyTree:
    """The first state, in the types that a step returns, which must be its own."""
    was: object = jax.tree.structure(before)
    now = jax.tree.structure(after)
    if was != now:
        raise InvalidInputError(
            f"A step must keep the structure of its state, but {was} became {now}. Keep no "
            "history in the state: the trace has it."
        )

    def settle(path: jax.tree_util.KeyPath, old: jax.Array, new: jax.Array) -> jax.Array:
        leaf, old = f"state{jax.tree_util.keystr(path[1:])}", jnp.asarray(old)
        if old.shape != new.shape:
            raise InvalidInputError(
                f"{leaf} has shape {old.shape} before a step and {new.shape} after it. A state "
                "that grows fills memory: look for a broadcast or a concatenation in the step."
            )
        if old.dtype != new.dtype and not old.weak_type:
            raise InvalidInputError(
                f"{leaf} is {old.dtype} before a step and {new.dtype} after it. Start it so."
            )
        is_weak = getattr(old, "weak_type", False)
        needs_cast = is_weak and (old.dtype != new.dtype or not new.weak_type)
        return old.astype(new.dtype) if needs_cast else old

    return jax.tree.map_with_path(settle, before, after)


def refuse_oversized(needed: int, chains: int) -> None:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or memory_limit()
    if needed > limit and chains > 1:
        raise InvalidInputError(
            f"Running {chains} chains at once needs {format_bytes(needed)}, and the device has "
            f"{format_bytes(limit)}. Run a few at a time with chain_batch="
            f"{max(1, int(0.7 * chains * limit / needed))}."
        )
