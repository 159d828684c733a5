"""A snapshot of a run as a lazy `xarray.DataTree` in ArviZ's schema."""

import json
import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from tracestore._utils.aliases import Json
from tracestore._utils.sizes import check_fits
from tracestore.errors import (
    DamagedRunError,
    InvalidInputError,
    TraceWarning,
    UnequalChainsWarning,
    _warn,
)
from tracestore.store.backends import PathLike, Source, locate
from tracestore.store.backends.sources import MOST_TRIES
from tracestore.store.format import catalog, provenance
from tracestore.store.format.arrays import Indices, StoredArray
from tracestore.store.format.catalog import Manifest, Records
from tracestore.store.format.constants import Repeated
from tracestore.store.format.labels import decode_labels
from tracestore.store.format.provenance import OUTDATED
from tracestore.store.format.publish import published_names, run_attrs
from tracestore.store.format.records import History
from tracestore.store.format.schema import (
    MOMENTS_GROUP,
    NOT_STORED,
    SAMPLE_DIMS,
    SHOWN_AS,
    GroupSpec,
    weight_stat,
)
from tracestore.store.format.switches import steadily
from tracestore.store.format.values import unpack
from tracestore.store.read.cutting import shown_tree, without_burn_in
from tracestore.store.read.lazy import lazy_view, on_demand
from tracestore.store.read.moments_group import are_few, moments_group
from tracestore.store.read.origins import Origin, model_of
from tracestore.store.read.resampled_groups import (
    has_resample,
    has_results,
    is_result,
    refitted,
    with_resamples,
)
from tracestore.store.read.resamples import POOLED
from tracestore.store.read.trees import Groups
from tracestore.store.read.weights import padded, with_coordinate_weights

type Chains = int | Iterable[int] | None


class Snapshot(NamedTuple):
    """A run's groups as it stores them, at one commit of each chain."""

    groups: Groups
    attrs: Json
    remarks: list[TraceWarning]
    longest: int = 0  # the draws of the longest chain, if all are cut to the shortest

    def shown(self) -> Groups:
        """The groups as a tree has them."""
        return with_resamples(with_coordinate_weights(_with_added(self.groups), self.attrs))


def open_run(
    path: PathLike, chains: Chains = None, *, burn: float = 0, warns: bool = True
) -> xr.DataTree:
    return shown_tree(*open_groups(path, chains, burn=burn, warns=warns))


def open_groups(
    path: PathLike,
    chains: Chains = None,
    *,
    burn: float = 0,
    warns: bool = True,
    loads_moments: bool = False,
) -> tuple[Groups, Json]:
    """A tree's groups, and its attributes."""
    snapshot = read_snapshot(path, chains, loads_moments=loads_moments)
    groups = snapshot.shown()
    if chains is not None and any(is_result(g) and OUTDATED in g.attrs for g in groups.values()):
        groups = _with_results_of_all_chains(groups, path)
    groups = without_burn_in(groups, burn, snapshot.longest)
    if not warns:
        return groups, snapshot.attrs
    for remark in snapshot.remarks:
        _warn(remark)
    for name, group in groups.items():
        if reason := group.attrs.get(OUTDATED):
            _warn(
                f"{locate(path).path}: the group {name!r} is outdated, as {reason}. Compute it "
                f"again, and save it with {_how_to_save(name)}."
            )
    return groups, snapshot.attrs


def _with_results_of_all_chains(chosen: Groups, path: PathLike) -> Groups:
    """Their picks that are left, as after a selection of the whole tree."""
    with suppress(DamagedRunError):  # which may be why a chain was left out
        whole = read_snapshot(path).shown()
        if has_resample(whole) and has_results(whole):
            results = {name: group for name, group in whole.items() if is_result(group)}
            return refitted(
                results | {n: each for n, each in chosen.items() if not is_result(each)}
            )
    return chosen


def read_snapshot(
    path: PathLike,
    chains: Chains = None,
    *,
    loads_moments: bool = False,
    beside: xr.Dataset | None = None,
) -> Snapshot:
    """Each commit replaces the moments' files, so few are read at once, or all if that is asked.

    Given data that is to be saved `beside` them, saved groups show only what it must fit.
    """
    stored = locate(path)
    check_fits(32 * operator.length_hint(chains), "The list of chains")
    wanted = list(chains) if isinstance(chains, Iterable) else chains
    return steadily(stored, lambda source: _snapshot(stored, source, wanted, loads_moments, beside))


def _snapshot(
    stored: Source, source: Source, chains: Chains, loads_moments: bool, beside: xr.Dataset | None
) -> Snapshot:
    published = {*published_names(source)}  # asked first, as they are written second
    snapshot, origin, chosen = Snapshot({}, {}, []), Origin("", source.path), None
    if manifest := catalog.load_manifest(source):
        chosen = None if chains is None else _checked_chains(source, manifest, chains)
        slots = {manifest.slot_of(chain) for chain in chosen} if chosen else None
        snapshot, records = _committed(source, manifest, chosen, slots, loads_moments)
        origin = Origin(
            uid=manifest.uid,
            place=source.path,
            records=records,
            basis=provenance.basis_of(manifest, records, chosen),
            slots=slots,
            shown=snapshot.groups["posterior"].sizes["draw"],
            model=model_of(manifest.identity, snapshot.attrs),
            attrs=snapshot.attrs,
        )
    names = {*catalog.saved_names(source), *published.difference(catalog.DRAW_FOLDERS)}
    origin = replace(origin, saved=frozenset(names))
    for dataset in snapshot.groups.values():
        origin.mark(dataset)
    for name in sorted(names):
        try:
            group, dataset = _saved(stored, source, name, beside)
        except DamagedRunError as error:
            snapshot.remarks.append(TraceWarning(f"The group {name!r} is left out. {error}"))
            continue
        if reason := provenance.why_outdated(name, group, origin.records, origin.basis):
            dataset.attrs.setdefault(OUTDATED, reason)
        replace(origin, basis=group.basis or None).mark(dataset)
        # Prior draws have chains of their own.
        if chosen and "chain" in dataset.indexes and not provenance.is_prior(name):
            wanted = [*chosen, POOLED] if is_result(dataset) else chosen
            dataset = dataset.sel(chain=[c for c in wanted if c in dataset.indexes["chain"]])
        snapshot.groups[name] = dataset
    return snapshot


def _committed(
    source: Source,
    manifest: Manifest,
    chosen: list[int] | None,
    slots: set[int] | None,
    loads_moments: bool,
) -> tuple[Snapshot, Records]:
    """The draws and the moments of the same commits, however lively the sampler is."""
    records = catalog.load_records(source, manifest, slots)
    is_loaded = loads_moments or are_few(manifest, records)
    for _ in range(MOST_TRIES):
        snapshot = _draw_groups(source, manifest, records, chosen)
        _regroup(snapshot.groups)
        posterior = snapshot.groups["posterior"]
        if manifest.unstored:
            posterior.attrs[NOT_STORED] = json.dumps(manifest.unstored)
        if not manifest.groups["posterior"].moments:
            return snapshot, records
        with suppress(DamagedRunError):
            moments = moments_group(source, manifest, records, posterior, is_loaded)
            snapshot.groups[MOMENTS_GROUP] = moments
            return snapshot, records
        earlier, records = records, catalog.load_records(source, manifest, slots)
        is_loaded = records != earlier  # or they are damaged, and whoever needs them is told
    raise source.too_lively("the moments")


def _regroup(groups: Groups) -> None:
    """Some variables are written with the posterior, and shown in groups of their own."""
    for warmup in (False, True):
        source = catalog.group_name("posterior", warmup)
        posterior = groups.get(source, xr.Dataset())
        marked = [name for name, each in posterior.variables.items() if SHOWN_AS in each.attrs]
        for stored in marked:
            for group, name in json.loads(posterior[stored].attrs.pop(SHOWN_AS)):
                shown = posterior[stored]
                numbered = {f"{stored}_dim_{axis}": axis for axis in range(shown.ndim - 2)}
                dims = {dim: f"{name}_dim_{n}" for dim, n in numbered.items() if dim in shown.dims}
                target = catalog.group_name(group, warmup)
                empty = xr.Dataset(attrs={"sample_dims": posterior.attrs["sample_dims"]})
                groups[target] = groups.get(target, empty).assign({name: shown.rename(dims)})
        if marked:
            staying = posterior.drop_vars(marked)
            used = {dim for each in staying.data_vars.values() for dim in each.dims}
            unused = {dim for name in marked for dim in posterior[name].dims[2:]} - used
            groups[source] = staying.drop_dims(unused & {*staying.dims})


def _how_to_save(name: str) -> str:
    if not name.endswith("-added"):
        return "overwrite=True"
    kind = name.removesuffix("-added").removeprefix("resampled_")
    return f"append=True, overwrite=True to {kind!r}"


def _with_added(stored: Groups) -> Groups:
    """Outdated ones stay apart, where nothing takes them for a function of these draws."""
    groups = dict(stored)
    for kind in catalog.KINDS if "posterior" in groups else ():
        added = groups.get(catalog.holder_of(kind))
        sampled = groups.get(kind, groups["posterior"].coords.to_dataset()[[*SAMPLE_DIMS]])
        if added is not None and added.sizes["draw"] < sampled.sizes["draw"]:
            added.attrs.setdefault(OUTDATED, "it lacks the ends of the longer chains")
        if added is not None and OUTDATED not in added.attrs:
            with suppress(ValueError):  # other chains were chosen
                added = added.isel(draw=slice(sampled.sizes["draw"]))
                groups[kind] = sampled.merge(added, compat="override", join="exact")
                del groups[catalog.holder_of(kind)]
    return groups


def _saved(
    stored: Source, source: Source, name: str, beside: xr.Dataset | None
) -> tuple[GroupSpec, xr.Dataset]:
    def read(source: Source) -> tuple[GroupSpec, xr.Dataset]:
        if (group := catalog.load_saved(source, name)) is None:
            raise DamagedRunError(f"{source.path}: its description is missing. See ts.verify.")
        if beside is not None and "sample_stats" not in name:  # which may hold the weights
            group = group.as_met_by(beside.data_vars, beside.dims)
        return group, _dataset(source, name, group)

    try:
        return read(source)
    except DamagedRunError:  # unless it was replaced just now
        return steadily(stored, read)


def _checked_chains(source: Source, manifest: catalog.Manifest, chains: Any) -> list[int]:
    try:
        chosen = [operator.index(chain) for chain in (chains if np.iterable(chains) else [chains])]
    except TypeError:
        chosen = []
    if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= {*range(manifest.chains)}:
        raise InvalidInputError(
            f"{source.path}: chains={chains!r} must be distinct chain numbers "
            f"from 0 to {manifest.chains - 1}."
        )
    return chosen


def _draw_groups(
    source: Source, manifest: Manifest, records: Records, chosen: list[int] | None
) -> Snapshot:
    """Weighted chains go to their own ends, and others as far as the shortest."""
    attrs = run_attrs(manifest, catalog.added_attrs(records))
    counts = catalog.counts_by_chain(manifest, records)
    chains, common = provenance.shown(counts, chosen)
    stats = manifest.groups["sample_stats"].draws if "sample_stats" in manifest.groups else ()
    has_ends = weight_stat(attrs, [spec.name for spec in stats]) is not None
    lengths = counts[chains, 0]
    draws = range(lengths.max(initial=0) if has_ends else common[0])
    histories = {slot: record.history for slot, record in records.items()}
    snapshot = Snapshot({}, attrs, [], longest=0 if has_ends else lengths.max(initial=0))
    for folder, warmup, group in manifest.phases():
        if warmup and not (common[1] and group.draws):
            continue
        samples = chains, range(common[1]) if warmup else draws
        dataset = _dataset(source, folder, group, samples, histories, manifest.twin_of(folder))
        if not warmup and len(draws) > common[0]:
            dataset = padded(dataset, draws < lengths[:, None], np.array(draws))
        dataset.attrs = {"sample_dims": list(SAMPLE_DIMS), **attrs, **dataset.attrs}
        snapshot.groups[catalog.group_name(catalog.kind_of(folder), warmup)] = dataset
    considered = chains if chosen else np.arange(manifest.chains)
    if (counts[considered] != common).any() and not has_ends:
        remark = UnequalChainsWarning(
            f"{source.path} has chains of unequal length ({_lengths_text(counts, considered)}). "
            f"Showing the first {common[0]} draws of {len(chains)} of them. The rest are on disk: "
            "see ts.open(path, chains=[...])."
        )
        snapshot.remarks.append(remark)
    return snapshot


def _lengths_text(counts: np.ndarray, chains: np.ndarray) -> str:
    lengths = ", ".join(
        f"chain {chain}: {counts[chain, 0]}"
        + (f" after {counts[chain, 1]} of warm-up" if counts[chain, 1] else "")
        for chain in chains[:8]
    )
    return f"{lengths}, ..." if len(chains) > 8 else lengths


def _read_labels(array: StoredArray, twin: str | None) -> np.ndarray:
    try:
        return array.read()
    except DamagedRunError:
        if twin is None:
            raise
        return replace(array, group=twin).read()


def _dataset(
    source: Source,
    name: str,
    group: GroupSpec,
    samples: tuple[Indices, ...] = (),
    histories: dict[int, History] | None = None,
    twin: str | None = None,
) -> xr.Dataset:
    """`twin` is a folder with another copy of the labels."""
    data: dict[str, Any] = {}
    coords: dict[str, Any] = {
        dim: pd.RangeIndex(indices) if isinstance(indices, range) else indices
        for dim, indices in zip(SAMPLE_DIMS, samples, strict=False)
    }
    levels: dict[str, list[str]] = {}
    for spec in (spec for spec in group.arrays if spec.role != "moments"):
        array = StoredArray(source, name, group.uid, group.storage_of(spec), histories or {})
        array = Repeated.of(array) if array.spec.constant else array
        spec = array.spec
        attrs = unpack(spec.attrs)
        values: Any
        if spec.encoding.get("range") and spec.role == "coordinate":
            values = pd.RangeIndex(spec.shape[0])
        elif spec.role == "coordinate" or spec.encoding or spec.dtype == "object":
            values = decode_labels(_read_labels(array, twin), spec.encoding)
        elif name.endswith(("observed_data", "constant_data")):
            values = on_demand(array)
        else:
            leading = samples if spec.role == "draws" else ()
            values = lazy_view(array, (*leading, *map(range, spec.shape[len(leading) :])))
        if spec.role == "coordinate":
            coords[spec.name] = (spec.dims, values, attrs)
            if spec.encoding.get("level"):
                levels.setdefault(spec.dims[0], []).append(spec.name)
        else:
            preferred = {"preferred_chunks": dict(zip(spec.dims, spec.chunks, strict=True))}
            data[spec.name] = xr.Variable(spec.dims, values, attrs, preferred)
    dataset = xr.Dataset(data, coords, unpack(group.attrs))
    for dim, names in levels.items():
        index = pd.MultiIndex.from_arrays([coords[name][1] for name in names], names=names)
        dataset = dataset.drop_vars(names)
        dataset = dataset.assign_coords(xr.Coordinates.from_pandas_multiindex(index, dim))
    return dataset
