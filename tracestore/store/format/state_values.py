"""A sampler's state as JSON plus arrays: all that `values.py` stores, and what only states hold."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from tracestore._utils.aliases import Json, PyTree, Shape
from tracestore._utils.generators import SavedBits, SavedGenerator, SavedKey, saved_generator
from tracestore._utils.pieces import Split, as_spread, spreads_in
from tracestore._utils.states import FACTORIES, SavedTensor, attributes_of
from tracestore._utils.tensors import integers_like, is_torch, is_widened
from tracestore.errors import InvalidInputError, _warn
from tracestore.store.format.values import Kind, Packer, Unpacker, as_array

_GENERATORS = np.random.Generator | np.random.RandomState | SavedBits
_MUTABLE = np.ndarray | list | dict | set | deque | SavedTensor | _GENERATORS


class StatePacker(Packer):
    """Packs one state. A part that it holds twice is stored once.

    Attributes:
        arrays: Whose bytes go beside the JSON, which has their positions in this list.
        constants: The files of frozen values that it refers to.
    """

    def __init__(self, state: PyTree) -> None:
        self.arrays: list[np.ndarray] = []
        self.constants: set[str] = set()
        self._repeated = _repeated(state)
        self._numbers: dict[int, int] = {}  # of those that have been met, by id

    def pack(self, value: Any, where: str) -> Any:
        if id(value) not in self._repeated:
            return self._once(value, where)
        if id(value) in self._numbers:
            return {"$shared": [self._numbers[id(value)]]}
        number = self._numbers[id(value)] = len(self._numbers)
        return {"$shared": [number, self._once(value, where)]}

    def data(self, array: np.ndarray) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _once(self, value: Any, where: str) -> Any:
        packed = self._contents(value, where)
        has_attributes = type(value) in (OrderedDict, Counter) or is_torch(value)
        if has_attributes and (attributes := attributes_of(value)):
            named = [[name, self.pack(x, f"{where}.{name}")] for name, x in attributes.items()]
            return {"$attributes": [packed, named]}
        return packed

    def _contents(self, value: Any, where: str) -> Any:
        if type(value) is np.ndarray and np.isfortran(value):  # which decides how products round
            return {"$transposed": self.array(value.T, where)}
        if type(value) in (OrderedDict, Counter):
            tag = "$counter" if isinstance(value, Counter) else "$ordered"
            return {tag: super().pack(value, where)}
        if type(value) is defaultdict and value.default_factory in FACTORIES.values():
            factory: Any = value.default_factory
            return {"$defaultdict": [factory.__name__, super().pack(value, where)]}
        if is_torch(value):
            return self._tensor(value, where, value, str(value.device))
        if isinstance(value, SavedTensor):
            packed = self._tensor(value.blank, where, value.values, value.device)
            return {"$piece": [packed, value.spread]} if value.spread else packed
        if isinstance(value, Split):
            return {"$split": self.each([value.shape, value.dtype, [*value.pieces.items()]], where)}
        if is_torch(value, "Generator"):
            value = saved_generator(value)
        if isinstance(value, SavedGenerator):
            return {"$torch_generator": self.each([value.state, value.device, value.cuda], where)}
        if isinstance(value, SavedKey):
            return {"$key": self.each([value.data, value.impl], where)}
        if is_torch(value, "Size"):
            return {"$size": list(value)}
        if is_torch(value, "device"):
            return {"$device": str(value)}
        if is_torch(value, "dtype") or is_torch(value, "layout"):
            return {"$torch_constant": _torch_name(value)}
        for tag, kind in _KINDS.items():
            if type(value) is kind.cls:
                return {tag: self.each(kind.parts(value), where)}
        if isinstance(value, np.dtype):
            return {"$dtype": self.array(np.empty(0, value), where)}
        return super().pack(value, where)

    def _tensor(self, tensor: PyTree, where: str, values: PyTree, device: str) -> Json:
        """`values` are those of the tensor, or the name of their file."""
        torch = import_module("torch")
        if tensor.layout == torch.strided:
            strides = torch.empty_like(tensor, device="meta").stride()
            if isinstance(values, str):
                self.constants.add(values)
            elif is_widened(values):
                values = as_array(values.detach().view(integers_like(values.dtype)), where)
            else:
                values = as_array(values, where)
            parts = [values, _torch_name(tensor.dtype), strides, device]
            tag = "$tensor"
        else:
            entries = tensor.detach().to_sparse_coo()
            parts = [entries._indices(), entries._values(), tensor.shape, entries.is_coalesced()]
            parts.append(tensor.layout)
            tag = "$sparse"
        packed = {tag: self.each([*parts, tensor.requires_grad], where)}
        return {"$parameter": packed} if is_torch(tensor, "nn.Parameter") else packed


def _repeated(state: PyTree) -> set[int]:
    """The ids of the parts that can change, and that the state holds more than once."""
    seen, repeated, waiting = set[int](), set[int](), [state]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _MUTABLE) or is_torch(value):
            if id(value) in seen:
                repeated.add(id(value))
                continue
            seen.add(id(value))
        if isinstance(value, dict):
            waiting += [*value.values(), *attributes_of(value).values()]
        elif isinstance(value, list | tuple | deque):
            waiting += value
    return repeated


class StateUnpacker(Unpacker):
    """Unpacks one state.

    Args:
        buffers: The bytes of each of the packer's `arrays`.
        read: Gives the frozen values of a name. Without it the state is only compared, and so
            takes no GPU and shares the buffers.
        like: The fresh state that this one will be put into. It knows how tensors are spread over
            processes, and has room for the frozen ones on their devices.
    """

    def __init__(
        self,
        buffers: Iterable[memoryview | np.ndarray],
        read: Callable[[str], np.ndarray] | None = None,
        like: PyTree = None,
    ) -> None:
        self._buffers, self._read, self._like = list(buffers), read, like
        self._is_trial = read is None
        self._shared: dict[int, PyTree] = {}
        self._absent: set[str] = set()  # devices that have been warned of

    def array(self, data: Any, dtype: np.dtype, shape: list[int]) -> np.ndarray:
        view = np.frombuffer(self._buffers[data], dtype).reshape(shape)
        return view if self._is_trial else view.copy()

    def build(self, tag: str, parts: Any) -> Any:
        if tag in _KINDS:
            return _KINDS[tag].make(*parts)
        match tag, parts:
            case "$shared", [number, value]:
                return self._shared.setdefault(number, value)
            case "$shared", [number]:
                return self._shared[number]
            case "$attributes", [value, attributes]:
                vars(value).update(attributes)
                return value
            case "$transposed", array:
                return array.T
            case "$ordered", items:
                return OrderedDict(items)
            case "$counter", items:
                return Counter(items)
            case "$defaultdict", [factory, items]:
                return defaultdict(FACTORIES[factory], items)
            case "$dtype", empty:
                return empty.dtype
            case "$size", sizes:
                return import_module("torch").Size(sizes)
            case "$device", name:
                return import_module("torch").device(name)
            case "$torch_constant", name:
                return _torch_constant(name)
            case "$key", [Split() as data, impl]:
                return SavedKey(data, impl)
            case "$split", [shape, dtype, pieces]:
                return Split(shape, dtype, dict(pieces))
            case "$piece", [tensor, spread]:
                return tensor if self._like is None else as_spread(tensor, spread, self._spreads)
            case "$parameter", tensor:
                return import_module("torch").nn.Parameter(tensor, tensor.requires_grad)
            case "$tensor", [values, dtype, strides, device, needs_grad]:
                return self._tensor(values, dtype, strides, device).requires_grad_(needs_grad)
            case "$sparse", [indices, values, shape, is_coalesced, layout, needs_grad]:
                tensor = import_module("torch").sparse_coo_tensor(
                    indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
                )
                return tensor.to_sparse(layout=layout).requires_grad_(needs_grad)
            case "$torch_generator", [state, device, *cuda]:  # format 2 had no third
                return self._generator(SavedGenerator(state, device, *cuda))
        return super().build(tag, parts)

    @cached_property
    def _spreads(self) -> dict[str, PyTree]:
        return spreads_in(self._like)

    def _tensor(self, values: np.ndarray | str, dtype: str, strides: Shape, device: str) -> PyTree:
        """The strides decide how products round."""
        torch, kind = import_module("torch"), _torch_constant(dtype)
        if isinstance(values, str):
            if self._read is None:
                return torch.empty(0, dtype=kind, device="meta")
            values = self._read(values)
            device = device if self._like is None else "cpu"
        source = torch.from_numpy(values)
        if kind.is_floating_point and values.dtype.kind == "i":  # the bits of a type NumPy lacks
            source = source.view(kind)
        if self._is_trial:
            return source
        tensor = torch.empty_strided(values.shape, strides, dtype=kind, device="cpu").copy_(source)
        if self._is_here(device):
            try:
                tensor = tensor.to(device)
            except torch.OutOfMemoryError as error:
                raise InvalidInputError(
                    f"The checkpoint does not fit the free memory of {device}. Open the writer "
                    "before anything else fills it, or resume on a larger device."
                ) from error
        return tensor

    def _generator(self, saved: SavedGenerator) -> PyTree:
        if saved.cuda or not self._is_here(saved.device):
            return saved
        return import_module("torch").Generator(saved.device).set_state(saved.state)

    def _is_here(self, name: str) -> bool:
        torch = import_module("torch")
        device = torch.device(name)
        if device.type == "cpu":
            return True
        if self._is_trial or name in self._absent:
            return False
        library = getattr(torch, device.type, None)
        if library is None or (device.index or 0) < library.device_count():
            return True
        self._absent.add(name)
        _warn(
            f"The checkpoint was made on {name}, which is not here. Its tensors are on the CPU, "
            "and the draws will differ from those of a run that never stopped."
        )
        return False


def _torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _torch_constant(name: str) -> PyTree:
    torch = import_module("torch")
    if not isinstance(constant := vars(torch).get(name), torch.dtype | torch.layout):
        raise InvalidInputError(f"The checkpoint has the type {name!r}, which this torch lacks.")
    return constant


def _python_generator(state: tuple[Any, ...]) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _legacy_generator(state: Json, generator: np.random.Generator) -> np.random.RandomState:
    legacy = np.random.RandomState(generator.bit_generator)
    legacy.set_state(state)
    return legacy


def _legacy_parts(legacy: np.random.RandomState) -> list[PyTree]:
    return [legacy.get_state(legacy=False), np.random.Generator(legacy._bit_generator)]


_KINDS = {
    "$set": Kind(set, lambda items: [list(items)], set),
    "$deque": Kind(deque, lambda items: [list(items), items.maxlen], deque),
    "$frozenset": Kind(frozenset, lambda items: [list(items)], frozenset),
    "$bytearray": Kind(bytearray, lambda raw: [bytes(raw)], bytearray),
    "$slice": Kind(slice, lambda part: [part.start, part.stop, part.step], slice),
    "$file": Kind(type(Path()), lambda path: [str(path)], Path),
    "$random": Kind(random.Random, lambda generator: [generator.getstate()], _python_generator),
    "$random_state": Kind(np.random.RandomState, _legacy_parts, _legacy_generator),
}
