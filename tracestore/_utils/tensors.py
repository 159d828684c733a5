"""Arrays of NumPy, JAX and torch, handled without importing the last two."""

import math
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter

import numpy as np

from tracestore._utils.aliases import PyTree

type Location = tuple[object, ...]


def is_torch(value: object, kind: str = "Tensor") -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, attrgetter(kind)(torch))


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def base_weights(module: PyTree) -> list[PyTree]:
    """A module's frozen weights, or all its weights if none is frozen."""
    weights = list(module.parameters())
    return [each for each in weights if not each.requires_grad] or weights


def location_of(tensor: PyTree) -> Location:
    """What two tensors have in common only if they are the same values in memory."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def bits_of(tensor: PyTree) -> PyTree:
    """A flat view of a tensor's memory as integers. None if it has gaps, or is of a subclass."""
    torch, tensor = sys.modules["torch"], tensor.detach()
    if type(tensor) is not torch.Tensor or tensor.is_complex() or tensor.is_neg():
        return None
    tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.view(-1).view(integers_like(tensor.dtype)) if tensor.is_contiguous() else None


def integers_like(dtype: PyTree) -> PyTree:
    return getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")


def is_widened(tensor: PyTree) -> bool:
    """Whether NumPy lacks its type, and so gets float32."""
    return str(tensor.dtype).startswith(("torch.bfloat16", "torch.float8"))


def first_values(values: PyTree, count: int = 32) -> np.ndarray:
    """The start of an array, by which it is known again."""
    if is_torch(values):
        values = values.detach().flatten()[:count]
    return to_numpy(values).flat[:count].real.astype(float)


def loaded_jax() -> PyTree:
    return sys.modules.get("jax") if "jaxlib" in sys.modules else None  # ArviZ leaves a stub


def is_jax(value: object) -> bool:
    return (jax := loaded_jax()) is not None and isinstance(value, jax.Array)


def is_key(value: object) -> bool:
    """Whether this is one of JAX's typed random keys."""
    dtype = getattr(value, "dtype", None)
    return not isinstance(dtype, np.dtype) and str(dtype).startswith("key<")


def is_on_jax_gpu(value: PyTree) -> bool:
    return is_jax(value) and not is_key(value) and next(iter(value.devices())).platform == "gpu"


def in_pinned_memory(array: PyTree) -> PyTree:
    """A copy of a JAX array on the host, which its device makes beside the next steps."""
    return sys.modules["jax"].device_put(array, array.sharding.with_memory_kind("pinned_host"))


def without_keys(value: PyTree) -> PyTree:
    """A typed random key as its integers, and anything else as it is."""
    return sys.modules["jax"].random.key_data(value) if is_key(value) else value


def to_numpy(value: PyTree) -> np.ndarray:
    """An array that may share the caller's memory."""
    if isinstance(value, list | tuple) and value and (is_torch(value[0]) or is_key(value[0])):
        return np.array([*map(to_numpy, value)])
    if is_torch(value):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        if is_widened(value):
            value = value.float()
    return np.asarray(without_keys(value))


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that is aligned as torch's are, since that can decide how a product rounds."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return room[start : start + size].view(dtype).reshape(shape)


def to_torch(value: np.ndarray) -> PyTree:
    """A tensor in NumPy's memory, whose huge pages fill several times as fast as torch's own.

    A writable array is taken over where it can be. Any other is copied.
    """
    if value.flags.writeable and value.flags.c_contiguous and not value.ctypes.data % 64:
        return sys.modules["torch"].from_numpy(value)
    copy = aligned(value.shape, value.dtype)
    copy[...] = value
    return sys.modules["torch"].from_numpy(copy)


def wrapper_for(like: PyTree) -> Callable[[PyTree], PyTree]:
    """Makes a tensor a parameter, if `like` is one."""
    if is_torch(like, "nn.Parameter"):
        return partial(sys.modules["torch"].nn.Parameter, requires_grad=like.requires_grad)
    return lambda tensor: tensor


def device_of(tensor: PyTree) -> PyTree:
    return sys.modules["torch"].device("cpu") if tensor.is_meta else tensor.device


def converter(like: PyTree) -> Callable[[PyTree], PyTree]:
    """From a NumPy array to what `like` is. What JAX is tracing has to stay traced."""
    dtype = getattr(like, "dtype", None)
    if dtype is None:
        return lambda value: value.item() if isinstance(value, np.ndarray | np.generic) else value
    if is_torch(like):
        device, wrap = device_of(like), wrapper_for(like)
        return lambda value: wrap(to_torch(np.asarray(value)).to(device, dtype))
    is_narrow = not is_key(like) and dtype.name.startswith(("bfloat16", "float8"))
    is_numpy = isinstance(like, np.ndarray | np.generic)
    impl = dtype._impl if is_key(like) else None
    sharding = like.sharding if getattr(like, "committed", False) else None

    def array(value: PyTree) -> PyTree:
        value = value.astype(dtype) if is_narrow else value
        if isinstance(value, np.ndarray | np.generic):
            value = value.copy()
            if is_numpy:
                return value
            value = sys.modules["jax"].device_put(value, sharding)
        return sys.modules["jax"].random.wrap_key_data(value, impl=impl) if impl else value

    return array
