"""Storing frozen tensors once, and noticing when one changes all the same.

torch counts the writes to a tensor, but not those through `.data` or NumPy. So every draw also
compares values: all of a small network, and a sample of each tensor of a large one. Every commit
then checks all values, before it makes those draws real.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.pieces import numpy_type
from tracestore._utils.tensors import Location, bits_of, is_torch, location_of, to_numpy
from tracestore.errors import InvalidInputError
from tracestore.store.format.constants import name_for

_COMPARED_WHOLE = 2**23  # bytes in all
_SAMPLED = 64  # values of a tensor
_SUMMED_TOGETHER = 1021


class _Entry(NamedTuple):
    label: str
    name: str  # of its file
    owner: PyTree  # the tensor that counts its writes, and keeps its memory from being used again
    writes: int
    bits: PyTree
    sums: PyTree


def _writes(tensor: PyTree) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _sums(bits: PyTree) -> PyTree:
    """They wrap around, so no change to one value goes unseen. They are made on the device."""
    end = len(bits) - len(bits) % _SUMMED_TOGETHER
    sums = bits[:end].view(-1, _SUMMED_TOGETHER).sum(1, dtype=bits.dtype)
    return sys.modules["torch"].cat([sums, bits[end:]]).cpu()


class _Watch:
    """Tensors with what they held when this was made. It never changes, so threads may share it."""

    def __init__(self, entries: dict[Location, _Entry]) -> None:
        self.entries = entries
        is_small = sum(entry.bits.nbytes for entry in entries.values()) <= _COMPARED_WHOLE
        self._views: dict[object, dict[Location, PyTree]] = {}  # by device and type
        for key, entry in entries.items():
            step = 1 if is_small else len(entry.bits) // _SAMPLED | 1
            alike = self._views.setdefault((entry.bits.device, entry.bits.dtype), {})
            alike[key] = entry.bits[::step]
        self._seen = self._samples()

    def _samples(self) -> list[PyTree]:
        return [sys.modules["torch"].cat([*views.values()]) for views in self._views.values()]

    def changed(self) -> set[Location]:
        found = {
            key
            for key, entry in self.entries.items()
            if _writes(entry.owner) != entry.writes or entry.owner.requires_grad
        }
        for views, seen, now in zip(self._views.values(), self._seen, self._samples(), strict=True):
            if not seen.equal(now):
                parts = (seen != now).split([len(view) for view in views.values()])
                found |= {key for key, differs in zip(views, parts, strict=True) if differs.any()}
        return found


class Frozen:
    """The frozen tensors of one writer. `store(name, values)` puts a file, unless it is there."""

    def __init__(self, store: Callable[[str, np.ndarray], None]) -> None:
        self._store = store
        self._watch = _Watch({})
        self._known: dict[Location, _Entry] = {}  # while a draw or a state is taken
        self._used: dict[str, set[Location]] = {}  # by the last draw, and by the last state
        self._using: set[Location] = set()

    @contextmanager
    def taking(self, what: str) -> Iterator[None]:
        """Around the calls for one draw or one state, during which no tensor changes."""
        watch, self._using = self._watch, set()
        changed = watch.changed()
        self._known = {key: entry for key, entry in watch.entries.items() if key not in changed}
        yield
        self._used[what] = self._using
        used = set[Location]().union(*self._used.values())
        entries = {key: entry for key, entry in self._known.items() if key in used}
        if changed or entries.keys() != watch.entries.keys():
            self._watch = _Watch(entries)
        self._known = {}

    def known_name(self, tensor: PyTree) -> str | None:
        """The file of a tensor that has been stored, and has not changed since."""
        entry = self._known.get(key := location_of(tensor))
        if entry:
            self._using.add(key)
        return entry.name if entry else None

    def name(self, values: PyTree, label: str, dtype: str, owner: PyTree = None) -> str:
        """The file of these values, which is written if need be. `owner` counts their writes."""
        # A thawed weight is read whole each time, as fused optimisers do not count their writes.
        is_thawed = getattr(owner, "requires_grad", False)
        is_watchable = is_torch(values) and numpy_type(values.dtype) == dtype and not is_thawed
        if is_thawed:
            self._known.pop(location_of(values), None)
        if is_watchable and (name := self.known_name(values)):
            return name
        array = to_numpy(values).astype(dtype, copy=False)
        self._store(name := name_for(array), array)
        if is_watchable and (bits := bits_of(values)) is not None:
            owner, key = owner if is_torch(owner) else values, location_of(values)
            self._known[key] = _Entry(label, name, owner, _writes(owner), bits, _sums(bits))
            self._using.add(key)
        return name

    def audit(self) -> None:
        """Raise if a tensor has changed unseen, as nobody can say at which draw it did."""
        watch = self._watch
        odd = {key for key, each in watch.entries.items() if not _sums(each.bits).equal(each.sums)}
        if odd:
            odd -= watch.changed()  # those are changes since the last draw
        if odd:
            label = watch.entries[odd.pop()].label
            raise InvalidInputError(
                f"A few values of the frozen {label} were changed through .data "
                "or NumPy, at an unknown draw, so nothing since the last commit is kept. Change "
                "them under torch.no_grad() instead, or let the tensor require gradients."
            )

    def release(self) -> None:
        self._watch = _Watch({})
