"""One PyMC draw as a run stores it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pymc import Model
from pymc.backends.ndarray import NDArray
from pymc.util import get_default_varnames

from tracestore._utils.aliases import Json, Named
from tracestore.adapter import ZarrTrace, kept_as
from tracestore.formats.importers.arrays.zarr_stores import ARVIZ_NAMES
from tracestore.samplers.pymc.centring import Shifts, uncentred

# Several times faster to make and to store than NumPy's scalars of the same types.
_BUILT_IN = {np.float64: float, np.int64: int, np.bool_: bool}


class Rows:
    """From an unconstrained point and each step's stats to what ArviZ would be given."""

    def __init__(
        self,
        model: Model,
        variables: Any,
        point: Any,
        stats_dtypes: Sequence[Any],
        transformed: bool,
        trace: ZarrTrace,
        shifts: Shifts | None = None,
    ) -> None:
        variables = model.unobserved_value_vars if variables is None else variables
        self.names = list(get_default_varnames([each.name for each in variables], transformed))
        self.kept_as = kept_as(trace, self.names)
        self._blanks = {name: None for name, choice in self.kept_as.items() if choice is None}
        self._shifts = {n: each for n, each in (shifts or {}).items() if n not in self._blanks}
        spared = self._blanks.keys() - {term for each in self._shifts.values() for term in each}
        variables = [each for each in variables if each.name not in spared]
        stock = NDArray(model=model, vars=variables, test_point=point)  # PyMC's own function
        self._function, self._inputs = stock.fn, [each.name for each in model.value_vars]
        self._outputs = [(n, stock.varnames.index(n)) for n in self.names if n not in spared]
        owners: dict[str, list[tuple[int, Any]]] = {}
        for position, dtypes in enumerate(stats_dtypes):
            for name, dtype in dtypes.items():
                if name not in ("tune", "in_warmup") and np.dtype(dtype).kind in "biuf":
                    owners.setdefault(name, []).append((position, np.dtype(dtype).type))
        stats = [(ARVIZ_NAMES.get(name, name), name, each) for name, each in owners.items()]
        self._single = [(stored, name, *each[0]) for stored, name, each in stats if len(each) == 1]
        self._casts: list[tuple[str, str, int, Any]] | None = None
        self._shared = [stat for stat in stats if len(stat[2]) > 1]

    def values(self, point: Mapping[str, np.ndarray]) -> Json:
        """Arrays that the next call overwrites."""
        outputs = self._function(*[point[name] for name in self._inputs])
        values = {name: outputs[position] for name, position in self._outputs}
        return (uncentred(self._shifts, values) if self._shifts else values) | self._blanks

    def stats(self, stats: Sequence[Named]) -> Json:
        if self._casts is None:  # only a draw shows which stats are scalars
            self._casts = [
                (stored, name, at, _cast_for(stats[at].get(name, 0), cast))
                for stored, name, at, cast in self._single
            ]
        row = {stored: cast(stats[at].get(name, 0)) for stored, name, at, cast in self._casts}
        for stored, name, owners in self._shared:
            row[stored] = np.array([cast(stats[at].get(name, 0)) for at, cast in owners])
        return row


def _cast_for(example: Any, numpy_type: type) -> type:
    return numpy_type if np.ndim(example) else _BUILT_IN.get(numpy_type, numpy_type)
