"""Storing frozen tensors once, and noticing when one changes all the same.

torch counts the writes to a tensor, but not those through `.data` or NumPy. So every draw checks
all values, unless the operating system knows that they have not been written.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tracestore._utils.aliases import PyTree
from tracestore._utils.checksums import checksum
from tracestore._utils.pieces import numpy_type
from tracestore._utils.tensors import Location, bits_of, is_torch, location_of, to_numpy
from tracestore.store.format.constants import name_for
from tracestore.store.write.mapped import mapped_file

_WORTH_ASKING = 2**18  # bytes, whose checksum takes longer than asking the operating system


class _Stored:
    """A tensor's memory, and the `name` of the file that has its values."""

    def __init__(self, name: str, bits: PyTree) -> None:
        self.name, self._bits, self._checksum = name, bits, checksum(bits)
        is_large = bits.is_cpu and bits.nbytes >= _WORTH_ASKING
        self._address = bits.data_ptr()
        self._mapped = mapped_file(self._address, bits.nbytes) if is_large else None

    def is_unchanged(self) -> bool:
        if self._bits.data_ptr() != self._address:  # its storage has moved, or was freed
            return False
        if self._mapped and self._mapped.is_unchanged():
            return True
        self._mapped = None
        return checksum(self._bits) == self._checksum


class Frozen:
    """The frozen tensors of one writer. `store(name, values)` puts a file, unless it is there."""

    def __init__(self, store: Callable[[str, np.ndarray], None]) -> None:
        self._store = store
        self._known: dict[Location, _Stored] = {}
        self._used: dict[str, set[Location]] = {}  # by the last draw, and by the last state
        self._checked: set[Location] = set()  # for the draw or the state that is being taken

    @contextmanager
    def taking(self, what: str) -> Iterator[None]:
        """Around the calls for one draw or one state, during which no tensor changes."""
        self._checked = set()
        yield
        self._used[what] = self._checked
        used = set[Location]().union(*self._used.values())
        self._known = {key: stored for key, stored in self._known.items() if key in used}

    def known_name(self, tensor: PyTree) -> str | None:
        """The file of a tensor that has been stored, and has not changed since."""
        stored = self._known.get(key := location_of(tensor))
        if stored is None or not (key in self._checked or stored.is_unchanged()):
            return None
        self._checked.add(key)
        return stored.name

    def name(self, values: PyTree, dtype: str) -> str:
        """The file of these values, which is written if need be."""
        is_watchable = is_torch(values) and numpy_type(values.dtype) == dtype
        if is_watchable and (name := self.known_name(values)):
            return name
        array = to_numpy(values).astype(dtype, copy=False)
        self._store(name := name_for(array), array)
        if is_watchable and (bits := bits_of(values)) is not None:
            self._known[key := location_of(values)] = _Stored(name, bits)
            self._checked.add(key)
        return name

    def release(self) -> None:
        self._known = {}
