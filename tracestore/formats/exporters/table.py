"""The posterior and its stats as a table, a row a draw: CSV, CSV for R, and Parquet."""

import csv
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tracestore._utils.text import listed
from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers.parsing import spelling
from tracestore.formats.importers.parsing.columns import target_of
from tracestore.formats.importers.parsing.roles import misread
from tracestore.formats.importers.parsing.text import spreadsheet_safe
from tracestore.formats.importers.tables.description import Described, Description
from tracestore.stats.engine.blocks import spans
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.inputs.selecting import mention_moments
from tracestore.store.format.catalog import KINDS
from tracestore.store.format.provenance import OUTDATED
from tracestore.store.format.schema import LOG_WEIGHT, SAMPLE_DIMS, WEIGHTED, weight_stat
from tracestore.store.read.picking import by_sample
from tracestore.store.read.weights import without_marks

_LIKELIHOOD = "log_likelihood"
_MOST_ENTRIES = 2**20
_IN_R = {"nan": "NaN", "inf": "Inf", "-inf": "-Inf", "True": "1", "False": "0"}


def write_csv(source: DrawSet, file: Path, memory: int) -> None:
    table = _Table(source)
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(map(spreadsheet_safe, table.names([*SAMPLE_DIMS])))
        for chain, draws, blocks in table.blocks(memory):
            for draw, cells in zip(table.draws[draws].tolist(), _rows(blocks), strict=True):
                writer.writerow([table.chains[chain], draw, *cells])


def write_posterior(source: DrawSet, file: Path, memory: int) -> None:
    """As R's posterior writes a `draws_df`, where everything is a double and counts from 1."""
    table = _Table(source, with_likelihood=True)
    names = table.names([".chain", ".iteration", ".draw"], for_r=True)
    starts = np.cumsum(table.lengths) - table.lengths
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, quoting=csv.QUOTE_ALL).writerow(map(spreadsheet_safe, names))
        writer = csv.writer(stream)
        for chain, draws, blocks in table.blocks(memory):
            for draw, cells in enumerate(_rows(blocks), draws.start + 1):
                texts = (_IN_R.get(cell, cell) for cell in map(str, cells))
                writer.writerow([chain + 1, draw, starts[chain] + draw, *texts])


def write_parquet(source: DrawSet, file: Path, memory: int) -> None:
    from pyarrow import parquet

    table = _Table(source)
    description = table.description()
    # The footer is held to the end, and has an entry for each column of each group of rows.
    entries = table.width * len(table.chains) * -(-len(table.draws) // table.step(memory))
    if entries > max(_MOST_ENTRIES, memory // 256):
        raise InvalidInputError(
            f"{table.width:,} columns are too many for Parquet with this much memory. Pass more "
            "memory, select fewer variables, or export to netCDF."
        )
    names, dtypes = table.names([*SAMPLE_DIMS]), [np.dtype("int64")] * 2
    for each in description.variables:
        dtypes += [np.empty(0, each.dtype).real.dtype] * each.width
    fields = zip(names, map(pa.from_numpy_dtype, dtypes), strict=True)
    schema = pa.schema(fields, description.metadata(names, dtypes))
    options = {"use_dictionary": False, "write_statistics": False, "store_schema": False}
    with file.open("wb") as stream, parquet.ParquetWriter(stream, schema, **options) as writer:
        writer.add_key_value_metadata(schema.metadata)
        for chain, draws, blocks in table.blocks(memory):
            index = np.full(len(blocks[0]), table.chains[chain]), table.draws[draws]
            columns = (column for block in blocks for column in np.ascontiguousarray(block.T))
            writer.write_batch(pa.record_batch([*index, *columns], schema=schema))


class _Table:
    def __init__(self, source: DrawSet, *, with_likelihood: bool = False) -> None:
        groups, lengths = source.as_table([*KINDS, _LIKELIHOOD] if with_likelihood else KINDS)
        posterior = groups["posterior"]
        mention_moments(posterior)
        self._groups = {kind: groups[kind] for kind in KINDS if kind in groups}
        likelihood = groups.get(_LIKELIHOOD if lengths is None else WEIGHTED + _LIKELIHOOD)
        if likelihood is not None:
            self._add_likelihood(likelihood, posterior)
        for kind, group in self._groups.items():  # after sel(draw=0)
            chosen = [dim for dim in SAMPLE_DIMS if dim in group.coords and dim not in group.dims]
            self._groups[kind] = group.expand_dims(chosen)
        self._variables = dict(self._sampled())
        self._attrs = {**source.attrs, **posterior.attrs}
        self._weights = weight_stat(self._attrs, self._groups.get("sample_stats", ()))
        if self._weights is None and "weighted_by" in self._attrs:  # of a resample
            self._attrs = without_marks(self._attrs)
        if not any(kind == "posterior" and x.size for (kind, _), x in self._variables.items()):
            raise InvalidInputError("The posterior has no draws to put in a table.")
        sizes = ((math.prod(x.shape[2:]), x.dtype.kind == "c") for x in self._variables.values())
        self.width = sum(size * (1 + is_complex) for size, is_complex in sizes)
        self.chains, self.draws = (_counts(self._groups["posterior"], dim) for dim in SAMPLE_DIMS)
        self.lengths = np.full(len(self.chains), len(self.draws)) if lengths is None else lengths

    def _add_likelihood(self, group: xr.Dataset, posterior: xr.Dataset) -> None:
        """Under the name that loo and Stan's users look for."""
        names = {name: f"log_lik_{name}" for name in group.data_vars}
        if len(names) == 1 and "log_lik" not in posterior:
            names = dict.fromkeys(names, "log_lik")
        has_all = all(np.isin(posterior[dim], group.get(dim, ())).all() for dim in SAMPLE_DIMS)
        if not has_all or OUTDATED in group.attrs:
            _warn(f"{_LIKELIHOOD} is left out, as it is not of these draws. Compute it again.")
        elif taken := [name for name in names.values() if name in posterior]:
            _warn(f"{_LIKELIHOOD} is left out, as the posterior has {listed(taken)}.")
        else:
            self._groups[_LIKELIHOOD] = group.rename(names)

    def _sampled(self) -> Iterator[tuple[tuple[str, str], xr.Variable]]:
        posterior, left_out = self._groups["posterior"], []
        for kind, group in self._groups.items():
            differs = any(
                not group[dim].equals(posterior[dim])
                for dim in SAMPLE_DIMS
                if dim in group.dims and dim in posterior.dims
            )
            if differs:  # as when the posterior alone was thinned
                try:
                    group = group.sel({dim: posterior[dim].values for dim in SAMPLE_DIMS})
                except KeyError:
                    raise InvalidInputError(
                        "sample_stats lacks some of the posterior's draws. Select both alike."
                    ) from None
            for name, variable in group.data_vars.variables.items():
                if not ({*SAMPLE_DIMS} <= {*variable.dims} and variable.dtype.kind in "biufc"):
                    left_out.append(name)
                    continue
                yield (kind, str(name)), by_sample(variable)
        if left_out:
            _warn(f"A table holds numbers by chain and draw, so it lacks {listed(left_out)}.")

    def description(self) -> Description:
        variables: list[Described] = []
        coords: dict[str, pd.Index] = {}
        for (kind, name), x in self._variables.items():
            dims = list(map(str, x.dims[2:]))
            variables.append(Described(kind, name, x.dtype.name, dims, [*x.shape[2:]], x.attrs))
            coords = {str(dim): self._groups[kind].get_index(dim) for dim in x.dims[2:]} | coords
        return Description(variables, coords, self._attrs)

    def names(self, index: list[str], for_r: bool = False) -> list[str]:
        names = [*index]
        for (kind, name), variable in self._variables.items():
            if kind == "sample_stats":  # in a header, that name alone means weights
                name = {LOG_WEIGHT: f"{LOG_WEIGHT}_", self._weights: LOG_WEIGHT}.get(name, name)
            written = spelling.escaped(name)
            if kind == "sample_stats":
                target = target_of(written := f"{written}__")
                if for_r and name == LOG_WEIGHT:
                    written = ".log_weight"
                elif target.name != name or not _fits(variable, target.dtype):
                    written = spelling.literal(written)
            ticks = [_ticks(self._groups[kind].get_index(dim), for_r) for dim in variable.dims[2:]]
            insides = map(("," if for_r else ", ").join, itertools.product(*ticks))
            own = [f"{written}[{inside}]" for inside in insides] if ticks else [written]
            parts = (".real", ".imag") if variable.dtype.kind == "c" else ("",)
            names += [label + part for label in own for part in parts]
        weights = {".log_weight" if for_r else f"{LOG_WEIGHT}__"} if self._weights else set()
        for at in misread(names) - {*range(len(index))}:
            names[at] = names[at] if names[at] in weights else spelling.literal(names[at])
        return names

    def step(self, memory: int) -> int:
        return max(1, memory // (32 * self.width))

    def blocks(self, memory: int) -> Iterator[tuple[int, slice, list[np.ndarray]]]:
        """A chain, some of its draws, and each variable's columns for them."""
        for chain, length in enumerate(self.lengths):
            for draws in spans(length, self.step(memory)):
                found = (x[chain, draws].values for x in self._variables.values() if x.size)
                flat = (np.ascontiguousarray(x).reshape(len(x), -1) for x in found)
                yield chain, draws, [x.view(x.real.dtype) for x in flat]


def _fits(stat: xr.Variable, dtype: type | None) -> bool:
    """Whether an import can give it the type that its name implies. PyMC counts steps in floats."""
    if dtype is None or np.can_cast(stat.dtype, dtype):
        return True
    if stat.dtype.kind == "c":
        return False
    with np.errstate(invalid="ignore"):
        return bool(((values := stat.values.astype(float)) == values.astype(dtype)).all())


def _rows(blocks: list[np.ndarray]) -> Iterator[list[Any]]:
    for row in range(len(blocks[0])):
        yield [cell for block in blocks for cell in block[row].tolist()]


def _counts(posterior: xr.Dataset, dim: str) -> np.ndarray:
    """The labels, if sorting by them keeps the order."""
    index = posterior.get_index(dim)
    is_rising = index.dtype.kind in "iu" and index.is_unique and index.is_monotonic_increasing
    return np.asarray(index if is_rising else range(len(index)), "int64")


def _ticks(index: pd.Index, for_r: bool) -> list[str]:
    texts = spelling.label_texts(index)
    if len(set(texts)) < len(texts):
        _warn(f"The labels of {index.name!r} repeat, so the columns are named by position.")
    elif not (for_r and index.equals(pd.RangeIndex(len(index)))):
        return texts
    return [str(at + for_r) for at in range(len(index))]
