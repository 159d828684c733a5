"""A sampler's own objects as the plain containers of a checkpoint."""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, NoneType

import numpy as np

from tracestore._utils.aliases import Json, PyTree
from tracestore._utils.generators import SavedBits, SavedKey, saved_generator
from tracestore._utils.pieces import is_spread, split_of, spread_of
from tracestore._utils.tensors import (
    in_pinned_memory,
    is_dtensor,
    is_jax,
    is_key,
    is_on_jax_gpu,
    is_torch,
    without_keys,
    wrapper_for,
)
from tracestore._utils.trees import children_of, registered
from tracestore.errors import InvalidInputError

type FileOf = Callable[[PyTree, bool], str | None]

# The factories of a `defaultdict` that a checkpoint can name.
FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)}

_SCALARS = int, float, str, NoneType, np.generic
_FUNCTIONS = FunctionType, MethodType, partial


def has_state_dict(value: object) -> bool:
    """Such as torch's modules, optimisers and schedulers."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_deferred(state: object) -> bool:
    """Whether this is a function that returns a state. A network can be called too."""
    if type(state) in _FUNCTIONS:
        return True
    return callable(state) and not has_state_dict(state) and children_of(state) is None


def attributes_of(value: object) -> Json:
    """Those that a dict or a tensor has beside its contents, such as a state dict's `_metadata`."""
    attributes = getattr(value, "__dict__", None)
    return {} if attributes is None or attributes is value else attributes


@dataclass(frozen=True, eq=False)
class SavedTensor:
    """Stands in for a tensor whose values are elsewhere: on the host, or in a file of their own.

    Attributes:
        blank: A tensor on the meta device, with its type, strides and flags.
        values: A tensor, or the name of the file.
        spread: Of a `DTensor`, what makes it of this piece.
    """

    blank: PyTree
    values: PyTree
    device: str
    spread: Json | None


class PlainState:
    """A state in which model objects have become dicts, without their functions.

    An object that the state holds in two places is one object here too.

    Args:
        is_copied: Whether it must outlast later changes to the state.
        file_of: Gives the name of the file that has a tensor's values, if one does. It is told
            whether the tensor is frozen.

    Attributes:
        given: The state as it came.
        tree: The plain state.
        state_dicts: What each object that has a `state_dict` gave, by its id.
    """

    def __init__(self, state: PyTree, *, is_copied: bool, file_of: FileOf | None = None) -> None:
        self.given, self._is_copied, self._file_of = state, is_copied, file_of
        self._weights: dict[int, PyTree] = {}  # by the id of their tensor in a state dict
        self._seen: dict[int, tuple[object, PyTree]] = {}  # with the original, to keep its id taken
        self.state_dicts: dict[int, PyTree] = {}
        self.modules: list[PyTree] = []
        try:
            self.tree = self._plain(state, is_field=False)
        except RecursionError:
            raise InvalidInputError("The state holds itself, so it cannot be stored.") from None

    def of(self, part: object) -> PyTree:
        """What a part of the state has become."""
        return self._seen.get(id(part), (part, part))[1]

    def _plain(self, value: PyTree, is_field: bool) -> PyTree:
        if isinstance(value, _SCALARS):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._converted(value, is_field)
        return self._seen[id(value)][1]

    def _converted(self, value: PyTree, is_field: bool) -> PyTree:
        kind = type(value)
        if kind is dict:
            return self._items(value, is_field)
        if kind is list or kind is tuple:
            return kind([self._plain(item, is_field) for item in value])
        if isinstance(value, np.ndarray):
            return value.copy("K") if self._is_copied else value
        if kind is np.random.Generator:
            return SavedBits.of(value) if self._is_copied else value
        if is_torch(value):
            return self._stand_in(value) or (self._tensor(value) if self._is_copied else value)
        if is_jax(value):
            return _undonatable(value) if self._is_copied or is_spread(value) else value
        if has_state_dict(value):
            self.state_dicts[id(value)] = value.state_dict()
            if is_torch(value, "nn.Module"):
                self.modules.append(value)
                self._note_weights(value, self.state_dicts[id(value)])
            return self._plain(self.state_dicts[id(value)], is_field)
        if isinstance(value, Mapping):
            return self._mapping(value, is_field)
        if isinstance(value, list | tuple | deque) and not is_torch(value, "Size"):
            return self._sequence(value, is_field)
        if node := registered(value):
            return self._items(node.children, is_field=True)
        if is_field and callable(value):
            return None
        if is_torch(value, "Generator"):
            return saved_generator(value)
        try:
            return copy.deepcopy(value) if self._is_copied else value
        except (TypeError, RuntimeError):
            return value  # the checkpoint refuses it, and knows its place

    def _items(self, mapping: PyTree, is_field: bool) -> dict[PyTree, PyTree]:
        return {key: self._plain(item, is_field) for key, item in mapping.items()}

    def _mapping(self, value: PyTree, is_field: bool) -> dict[PyTree, PyTree]:
        items = self._items(value, is_field)
        attributes = attributes_of(value) if isinstance(value, dict) else {}
        made: dict[PyTree, PyTree]
        if isinstance(value, Counter):
            made = Counter(items)
        elif attributes or isinstance(value, OrderedDict):
            made = OrderedDict(items)
        elif isinstance(value, defaultdict) and value.default_factory in FACTORIES.values():
            return defaultdict(value.default_factory, items)
        else:
            return items
        vars(made).update(self._items(attributes, is_field))
        return made

    def _sequence(self, value: PyTree, is_field: bool) -> PyTree:
        items = [self._plain(item, is_field) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        if hasattr(value, "_make"):
            return value._make(items)
        return items if isinstance(value, list) else tuple(items)

    def _note_weights(self, module: PyTree, state_dict: dict[str, PyTree]) -> None:
        """A state dict no longer says which tensors are frozen, or tied to each other."""
        first: dict[int, PyTree] = {}
        for name, weights in module.state_dict(keep_vars=True).items():
            if is_torch(weights, "nn.Parameter"):
                state_dict[name] = first.setdefault(id(weights), state_dict[name])
                self._weights[id(state_dict[name])] = weights

    def _stand_in(self, tensor: PyTree) -> SavedTensor | None:
        torch, spread = sys.modules["torch"], spread_of(tensor) if is_dtensor(tensor) else None
        is_usual = spread or (tensor.layout == torch.strided and not attributes_of(tensor))
        if self._file_of is None or not is_usual:
            return None
        piece = tensor.detach().to_local() if spread else tensor.detach()
        owner: PyTree = self._weights.get(id(tensor), tensor)
        is_frozen = owner is not tensor and not owner.requires_grad
        values: PyTree = None if owner.requires_grad else self._file_of(piece, is_frozen)
        if values is None and piece.is_cuda:  # torch uses pinned memory again once it is let go
            values = torch.empty_like(piece, device="cpu", pin_memory=True).copy_(piece)
        elif values is None and spread:
            values = piece.clone() if self._is_copied else piece
        elif values is None:
            return None
        blank = torch.empty_like(piece, device="meta")
        if not spread:
            blank = wrapper_for(tensor)(blank)
        blank.requires_grad_(tensor.requires_grad)
        return SavedTensor(blank, values, str(piece.device), spread)

    def _tensor(self, tensor: PyTree) -> PyTree:
        made = wrapper_for(tensor)(tensor.detach().clone())
        attributes_of(made).update(self._items(attributes_of(tensor), is_field=False))
        return made.requires_grad_(tensor.requires_grad)


def _undonatable(array: PyTree) -> PyTree:
    """A JAX array never changes, but a step with `donate_argnums` deletes it."""
    jax = sys.modules["jax"]
    if is_key(array):
        return SavedKey(_undonatable(without_keys(array)), str(jax.random.key_impl(array)))
    device, *others = array.devices()
    if is_spread(array):
        return split_of(array)
    if not array.is_fully_addressable or (device.platform == "cpu" and not others):
        return np.asarray(array)  # on a CPU a view, whose memory XLA then leaves alone
    if is_on_jax_gpu(array):
        return in_pinned_memory(array)
    return jax.device_put(array, may_alias=False)
