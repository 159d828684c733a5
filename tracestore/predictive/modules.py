"""Copies of a torch module that run on other weights, however it was wrapped or hooked."""

import copy
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress

from tracestore._utils.aliases import PyTree
from tracestore._utils.tensors import is_torch
from tracestore.errors import InvalidInputError
from tracestore.predictive.references import leading_to, reachable, rebuilt


class BlankModule:
    """A module without its weights, which no later change to the user's own affects."""

    def __init__(self, module: PyTree, state: Mapping[str, PyTree], training: bool) -> None:
        self._training = training
        tensors = {key: value for key, value in state.items() if is_torch(value)}
        _refuse_fixed_references(module, tensors)
        hollow = {id(tensor): _hollow(tensor) for tensor in tensors.values()}
        self._slots = {key: hollow[id(tensor)] for key, tensor in tensors.items()}
        self._views = []  # such as `weight.T`, kept as an attribute or in a closure
        owners = {_storage(tensor): key for key, tensor in tensors.items()}
        for view, _ in reachable(module.modules(), lambda each: not is_torch(each)).values():
            key = owners.get(_storage(view)) if is_torch(view) and _storage(view) else None
            if key and id(view) not in hollow and tensors[key].is_contiguous():
                offset = view.storage_offset() - tensors[key].storage_offset()
                if 0 <= offset < tensors[key].numel() and view.dtype == tensors[key].dtype:
                    hollow[id(view)] = _hollow(view)
                    self._views.append((hollow[id(view)], self._slots[key], view.stride(), offset))
        try:
            self._module, self._is_tied = _copied(module, hollow, is_tied=True)
        except Exception as error:
            raise InvalidInputError(
                f"like cannot be copied ({type(error).__name__}: {error}). Pass the plain model, "
                "as it was before it was sharded or wrapped."
            ) from error

    def filled(self, values: Mapping[str, PyTree]) -> PyTree:
        given = {id(self._slots[key]): x for key, x in values.items() if key in self._slots}
        for view, slot, stride, offset in self._views:
            given[id(view)] = given[id(slot)].as_strided(view.shape, stride, offset)
        made = _copied(self._module, given, self._is_tied)[0]
        held = made.state_dict(keep_vars=True)
        # TorchScript copies itself, and a module may have state that is no attribute.
        if any(held[key] is not value for key, value in values.items()):
            made.load_state_dict(values, strict=False)
        with suppress(NotImplementedError):  # an exported program has one mode
            made.train(self._training)
        return made


def _storage(tensor: PyTree) -> int:
    with suppress(RuntimeError):  # sparse and sharded tensors have none
        return tensor.untyped_storage().data_ptr()
    return 0


def _hollow(tensor: PyTree) -> PyTree:
    torch = sys.modules["torch"]
    empty = torch.empty((), dtype=tensor.dtype).expand(tensor.shape)
    return torch.nn.Parameter(empty, False) if is_torch(tensor, "nn.Parameter") else empty


def _copied(module: PyTree, given: dict[int, PyTree], is_tied: bool) -> tuple[PyTree, bool]:
    """A deep copy, and whether functions in it had to be turned from the original to it."""
    held = (value for each in module.modules() for value in vars(each).values())
    # torch refuses to copy a computed tensor, such as that of `weight_norm`.
    memo = {id(x): x.detach() for x in held if is_torch(x) and not x.is_leaf} | given
    hooks = {  # shared, so that what they record reaches their owner
        id(hook): hook
        for each in module.modules()
        for hook in (*each._forward_pre_hooks.values(), *each._forward_hooks.values())
    }
    memo |= hooks
    made = copy.deepcopy(module, memo)
    if not is_tied:
        return made, False
    copies = {key: value for key, value in memo.items() if id(value) != key}
    ends = {*copies, *map(id, made.modules())}
    attributes = [vars(each) for each in made.modules()]
    roots = (value for each in attributes for value in each.values())
    stale = leading_to(copies, reachable(roots, lambda each: id(each) not in ends))
    for each in attributes:
        each.update({name: rebuilt(value, stale, copies) for name, value in each.items()})
    return made, bool(stale)


def _refuse_fixed_references(module: PyTree, tensors: Mapping[str, PyTree]) -> None:
    """Copies share their class, so nothing can turn its `forward` away from the original."""
    own = {*map(id, tensors.values())}
    own |= {id(each) for each in module.modules() if next(each.parameters(), None) is not None}
    for kind in {type(each) for each in module.modules()}:
        forward = inspect.getattr_static(kind, "forward")
        if own & reachable([forward], lambda each: not is_torch(each, "nn.Module"), 3).keys():
            raise InvalidInputError(
                f"{kind.__name__}.forward names the model or a part of it in a variable, so every "
                "draw would run on the model's own weights. Let it reach them through self."
            )
