"""Putting a checkpoint back into the classes of a sampler's fresh state."""

import sys
from collections.abc import Mapping
from numbers import Number

import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.generators import SavedKey, restore_generator
from tracestore._utils.pieces import Split, jax_region
from tracestore._utils.states import attributes_of, has_state_dict
from tracestore._utils.tensors import converter, is_jax, is_key, is_torch, without_keys
from tracestore._utils.trees import children_of, is_numeric, maker, node_of, registered
from tracestore.errors import InvalidInputError


def restored(like: PyTree, saved: PyTree) -> PyTree:
    """`saved` in the classes of `like`. torch's objects are filled in place: others hold them."""
    restoration = _Restoration()
    state = restoration.part(like, saved, "state")
    for generator, its_state in restoration.generators:  # a data loader draws a seed as it loads
        generator.set_state(its_state)
    return state


class _Restoration:
    def __init__(self) -> None:
        self.generators: list[tuple[PyTree, PyTree]] = []
        self._made: dict[int, PyTree] = {}  # by the id of a part that was saved in several places
        self._filled: dict[int, tuple[PyTree, PyTree]] = {}  # tensors by id, each with its source

    def part(self, like: PyTree, saved: PyTree, where: str) -> PyTree:
        if has_state_dict(like):
            return self._load(like, saved, where)
        if is_torch(like, "Generator"):
            self.generators.append((like, restore_generator(like, saved, where).get_state()))
            return like
        if is_torch(like):
            return self._fill(like, saved, where)
        if isinstance(like, np.ndarray | list | dict) and isinstance(saved, type(like)):
            if id(saved) not in self._made:
                self._made[id(saved)] = self._rebuilt(like, saved, where)
            return self._made[id(saved)]
        return self._rebuilt(like, saved, where)

    def _rebuilt(self, like: PyTree, saved: PyTree, where: str) -> PyTree:
        if isinstance(saved, SavedKey):
            data = self._rebuilt(without_keys(like), saved.data, where)
            return sys.modules["jax"].random.wrap_key_data(data, impl=saved.impl)
        if isinstance(saved, Split):
            return _assembled(like, saved, where)
        node = node_of(like)
        if not node and is_numeric(like) and not isinstance(like, Number):
            _check_shape(like, saved, where)
            return saved if is_key(saved) or is_torch(saved) else converter(like)(np.asarray(saved))
        if not (node and node.children):  # also a list that was still to be filled
            return like if saved is None else saved
        children, found = node.children, children_of(saved) or {}
        if isinstance(like, list | tuple) and len(found) == len(like):
            found = dict(zip(children, found.values(), strict=True))
        if odd := [key for key in (*children, *found) if key not in children or key not in found]:
            side = "checkpoint" if odd[0] in found else "state that was given"
            raise InvalidInputError(f"{where}[{odd[0]!r}] is only in the {side}.")
        parts = [self.part(x, found[key], f"{where}[{key!r}]") for key, x in children.items()]
        made = node.make(parts)
        if isinstance(made, dict):
            self._copy_attributes(like, saved, made, where)
        return made

    def _fill(self, tensor: PyTree, saved: PyTree, where: str) -> PyTree:
        _check_shape(tensor, saved, where)
        values = saved if is_torch(saved) else converter(tensor)(saved)
        _, source = self._filled.setdefault(id(tensor), (tensor, saved))
        if source is not saved and not tensor.equal(values.to(tensor)):
            return values  # two parts of the state began as one tensor, and have since parted
        tensor.detach().copy_(values.detach())
        attributes_of(tensor).update(attributes_of(values))
        return tensor

    def _load(self, like: PyTree, saved: PyTree, where: str) -> PyTree:
        try:
            fresh = like.state_dict()
        except Exception:  # an object may have no state before its first step
            fresh = None
        if is_torch(like, "nn.Module") and isinstance(saved, dict):
            _check_ties(like, saved, where)
        state_dict = self._loadable(fresh, saved, where)
        try:
            like.load_state_dict(state_dict)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise InvalidInputError(f"{where} does not fit the checkpoint: {error}") from error
        return like

    def _loadable(self, fresh: PyTree, saved: PyTree, where: str) -> PyTree:
        """Part of a state dict, in the classes that the fresh one has at the same place.

        The two may differ, as an optimiser's grows. What fits is for `load_state_dict` to say.
        """
        if saved is None or fresh is None:
            return saved
        if is_torch(fresh, "nn.Parameter") and is_torch(saved, "nn.Parameter"):
            return self._fill(fresh, saved, where)  # a sampler that moves the network's own weights
        if has_state_dict(fresh) or is_torch(fresh, "Generator"):
            return self.part(fresh, saved, where)
        if isinstance(fresh, dict) and isinstance(saved, dict):
            _check_same_class(fresh, saved, where)
            items = [self._loadable(fresh.get(k), x, f"{where}[{k!r}]") for k, x in saved.items()]
            # Earlier releases stored every kind of dict as a plain one.
            made = maker(fresh if type(saved) is dict else saved, list(saved))(items)
            self._copy_attributes(fresh, saved, made, where)
            return made
        if isinstance(fresh, list | tuple) and isinstance(saved, list | tuple):
            if len(fresh) != len(saved):
                return saved
            pairs = enumerate(zip(fresh, saved, strict=True))
            items = [self._loadable(x, y, f"{where}[{at}]") for at, (x, y) in pairs]
            return maker(fresh if hasattr(fresh, "_fields") else saved, [])(items)
        if is_jax(fresh) and isinstance(saved, np.ndarray):
            return converter(fresh)(saved)
        if isinstance(saved, Mapping) and registered(fresh):
            return self.part(fresh, saved, where)
        return saved

    def _copy_attributes(self, fresh: PyTree, saved: PyTree, made: PyTree, where: str) -> None:
        own, stored = attributes_of(fresh), attributes_of(saved)
        for name, value in own.items():
            if name not in stored and name not in saved and _holds_array(value):
                raise InvalidInputError(
                    f"{where}.{name} is not in the checkpoint, as earlier releases dropped it. "
                    "This chain cannot go on exactly. Start another from its last draw."
                )
        for name, value in stored.items():
            attributes_of(made)[name] = self._loadable(own.get(name), value, f"{where}.{name}")


def _check_ties(module: PyTree, saved: dict[str, PyTree], where: str) -> None:
    """Loading would leave tied weights with the values of whichever came last."""
    first: dict[int, str] = {}
    for name, weights in module.named_parameters(remove_duplicate=False):
        earlier = first.setdefault(id(weights), name)
        one: PyTree = saved.get(name)
        other: PyTree = saved.get(earlier)
        if one is not other and is_torch(one) and is_torch(other) and not one.equal(other):
            raise InvalidInputError(
                f"{where} ties {name!r} to {earlier!r}, which differ in the checkpoint."
            )


def _assembled(like: PyTree, saved: Split, where: str) -> PyTree:
    """A JAX array of several processes, from this one's pieces."""

    def piece(index: tuple[slice, ...]) -> np.ndarray:
        if (found := saved.part(jax_region(index, saved.shape))) is None:
            raise InvalidInputError(
                f"{where} is split over the processes otherwise than in the checkpoint. Give it "
                "the sharding that it has after a step, with jax.device_put."
            )
        return found

    _check_shape(like, saved, where)
    sharding = like.sharding if is_jax(like) else sys.modules["jax"].device_put(0).sharding
    return sys.modules["jax"].make_array_from_callback(saved.shape, sharding, piece)


def _holds_array(value: PyTree) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_array, value))
    return hasattr(value, "shape")


def _check_same_class(fresh: dict[PyTree, PyTree], saved: dict[PyTree, PyTree], where: str) -> None:
    """A step or an upgrade adds entries. If each side has its own, this is another optimiser."""
    new, gone = (
        [key for key in one if key not in other and not str(key).startswith("_")]
        for one, other in ((fresh, saved), (saved, fresh))
    )
    if new and gone:
        raise InvalidInputError(
            f"{where} does not fit the checkpoint: it has {new[:5]}, where that has {gone[:5]}."
        )


def _check_shape(like: PyTree, saved: PyTree, where: str) -> None:
    if not is_numeric(saved) or np.shape(saved) != np.shape(like):
        held = f"shape {tuple(np.shape(saved))}" if is_numeric(saved) else type(saved).__name__
        raise InvalidInputError(
            f"{where} has shape {tuple(np.shape(like))}, but the checkpoint has {held}."
        )
