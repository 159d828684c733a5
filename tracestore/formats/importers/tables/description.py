"""What a Parquet export says of its columns: shapes, types, dimensions, labels and attributes."""

import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from tracestore._utils.aliases import Json
from tracestore.formats.importers.parsing.columns import Columns, Target
from tracestore.formats.importers.tables.sheets import Sheet
from tracestore.store.format.labels import decode_labels, encode_labels
from tracestore.store.format.values import pack, unpack

KEY = b"tracestore"
FIRST_COLUMN = 2  # after the chain and the draw


class Described(NamedTuple):
    kind: str  # "posterior" or "sample_stats"
    name: str
    dtype: str
    dims: list[str]
    shape: list[int]
    attrs: Json

    @property
    def width(self) -> int:
        return math.prod(self.shape) * (2 if np.dtype(self.dtype).kind == "c" else 1)


@dataclass
class Description:
    variables: list[Described]  # in the order of their columns
    coords: Json
    attrs: Json

    def metadata(self, names: Sequence[str], dtypes: Sequence[np.dtype]) -> dict[bytes, str]:
        body = {
            "columns": _digest(names, dtypes),
            "variables": [
                each._replace(attrs=pack(each.attrs))._asdict() for each in self.variables
            ],
            "coords": {dim: _pack_index(index) for dim, index in self.coords.items()},
            "attrs": pack(self.attrs),
        }
        return {KEY: json.dumps(body)}

    @classmethod
    def of(cls, sheet: Sheet) -> Self | None:
        """None if there is none, or if the columns have been changed since it was written."""
        body = json.loads(sheet.metadata.get(KEY, "{}"))
        if not body or body["columns"] != _digest(sheet.names, sheet.dtypes):
            return None
        variables = [
            Described(**each | {"attrs": unpack(each["attrs"])}) for each in body["variables"]
        ]
        coords = {dim: _unpack_index(each) for dim, each in body["coords"].items()}
        return cls(variables, coords, unpack(body["attrs"]))

    def columns(self, sheet: Sheet) -> Columns:
        """Where the variables lie. The sheet is told which of its columns must be exact."""
        if FIRST_COLUMN + sum(each.width for each in self.variables) != len(sheet.names):
            raise ValueError("its description does not fit its columns")
        columns, start = Columns(sheet.where, coords=self.coords), FIRST_COLUMN
        for each in self.variables:
            key, dtype = f"{each.kind}/{each.name}", np.dtype(each.dtype)
            own, start = np.arange(start, start + each.width), start + each.width
            if is_exact := each.dtype in ("int64", "uint64"):
                sheet.exact.update(own.tolist())
            columns.positions[key] = own.reshape(*each.shape, 2 if dtype.kind == "c" else 1)
            columns.targets[key] = Target(each.name, each.kind != "posterior", dtype, is_exact)
            columns.dims.setdefault(each.name, each.dims)
            columns.attrs.setdefault(each.kind, {})[each.name] = each.attrs
        return columns


def _digest(names: Sequence[str], dtypes: Sequence[np.dtype]) -> int:
    return zlib.crc32(json.dumps([names, [dtype.str for dtype in dtypes]]).encode())


def _pack_index(index: pd.Index) -> Any:
    if isinstance(index, pd.MultiIndex):
        return {"levels": {name: _pack_index(index.get_level_values(name)) for name in index.names}}
    values, encoding = encode_labels(index.name, xr.IndexVariable("labels", index))
    return {"values": pack(values), "encoding": encoding}


def _unpack_index(packed: Json) -> Any:
    if levels := packed.get("levels"):
        return pd.MultiIndex.from_arrays([*map(_unpack_index, levels.values())], names=[*levels])
    return decode_labels(unpack(packed["values"]), packed["encoding"])
