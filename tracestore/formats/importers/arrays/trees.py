"""Groups of labelled arrays in ArviZ's schema, from netCDF or from Zarr."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tracestore._utils.aliases import Json
from tracestore._utils.text import listed
from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.draw_order import by_draws
from tracestore.formats.importers import limits
from tracestore.formats.importers.importing import Import
from tracestore.formats.importers.parsing.columns import Block
from tracestore.formats.netcdf_form import restored, with_levels
from tracestore.stats.engine.blocks import spans
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.stats.kernels.evidence import as_attrs
from tracestore.store.format.catalog import (
    DRAW_FOLDERS,
    DRAW_GROUPS,
    KINDS,
    group_name,
    holder_of,
    resample_holder_of,
)
from tracestore.store.format.provenance import is_prior
from tracestore.store.format.schema import POINT, SAMPLE_DIMS, WEIGHTED
from tracestore.store.format.values import plain
from tracestore.store.read.lazy import as_stored, is_constant
from tracestore.store.read.omitted import unkept
from tracestore.store.read.picking import by_sample
from tracestore.store.read.weights import is_weighted

_MOST_SEPARATE_CHAINS = 32

type _Sampled = dict[str, dict[str, xr.Variable]]  # by group and name


def read_tree(
    groups: Mapping[str, xr.Dataset],
    where: object,
    memory: int,
    scratch: Path,
    lengths: np.ndarray | None = None,
) -> Import:
    """`lengths` has the real kept and warm-up draws of each chain, if arrays are longer."""
    groups = restored({name.strip("/").replace("/", "_"): each for name, each in groups.items()})
    root = groups.pop("", xr.Dataset())
    if f"{WEIGHTED}posterior" not in groups:
        groups.setdefault("posterior", root)
    ends = None
    if lengths is None:
        groups, ends = DrawSet.of_groups(groups, root.attrs).as_stored()
    _restack(groups)
    sampled = {name: _sampled(groups[name], where) for name in DRAW_GROUPS if name in groups}
    if not sampled["posterior"] and (absent := unkept(groups["posterior"])):
        raise InvalidInputError(
            f"{where} has no draws to copy, as keep= left out those of {listed(absent)}. "
            "Archive its run by the path, or export it and read it with xarray."
        )
    if not sampled["posterior"] and resample_holder_of("posterior") in groups:
        raise InvalidInputError(
            f"{where} has no variable in both posterior and {WEIGHTED}posterior. Rename it in "
            f"both, or drop the groups that start with {WEIGHTED!r} to keep only the resample."
        )
    if not sampled["posterior"]:
        raise InvalidInputError(
            f"{where} has no posterior variable with chain and draw dimensions."
        )
    chains, draws = next(iter(sampled["posterior"].values())).shape[:2]
    limits.check_chains(where, chains)
    added = _set_aside_misfits(sampled, groups)
    _keep_rounding(sampled)
    warmup = groups["warmup_posterior"].sizes["draw"] if "warmup_posterior" in sampled else 0
    counts = np.tile([draws, warmup], (chains, 1)) if lengths is None else lengths
    if ends is not None:
        counts[:, 0] = ends
    together = chains > _MOST_SEPARATE_CHAINS and bool((counts == counts[0]).all())
    constants = _constants(sampled)
    moving = (v for kind in KINDS for n, v in sampled.get(kind, {}).items() if n not in constants)
    size = sum(variable[0, 0].nbytes for variable in moving if variable.size)
    limits.check_limit(where, "the size of a draw", size, limits.MAX_DRAW_BYTES)
    width = chains if together else 1
    step = max(1, memory // (12 * width * max(size, 1)))
    arrays = {
        group: {
            name: by_draws(variable, _chunks(variable), (width, step), memory // 8, scratch)
            if variable[:width].nbytes > memory // 12 and name not in constants
            else variable
            for name, variable in variables.items()
        }
        for group, variables in sampled.items()
    }

    def read(name: str, part: Any) -> np.ndarray:
        if name in constants:
            return np.broadcast_to(constants[name], part.shape)
        return np.asarray(part)

    def blocks(chain: Any) -> Iterator[Block]:
        rows = slice(None) if together else chain
        for is_warmup in (True, False):
            count = counts[0 if together else chain, int(is_warmup)]
            for span in spans(count, step):
                found = (arrays.get(group_name(kind, is_warmup), {}) for kind in KINDS)
                values, stats = (
                    {n: read(n, x[rows, span]) for n, x in each.items()} for each in found
                )
                yield Block(values, stats, is_warmup)

    kinds = [kind for kind in reversed(KINDS) if kind in sampled]
    return Import(
        chains=chains,
        blocks=blocks,
        draws=int(counts[:, 0].max()),
        together=together,
        constants=frozenset(constants),
        coords={dim: labels for kind in kinds for dim, labels in _coords(groups[kind])},
        dims={name: x.dims[2:] for kind in kinds for name, x in sampled[kind].items()},
        attrs=_smc_evidence(groups) | root.attrs | _own_attrs(groups["posterior"]),
        variable_attrs={k: {name: v.attrs for name, v in sampled[k].items()} for k in kinds},
        groups=dict(_others(groups, sampled, added, where)),
    )


def write_tree(source: DrawSet, built: Path, memory: int, progress: bool | None) -> None:
    groups = {"": xr.Dataset(attrs=source.attrs), **source.as_copy().groups}
    read_tree(groups, "The tree", memory, built.parent).write(built, memory, progress, "The tree")


def _coords(group: xr.Dataset) -> Iterator[tuple[str, Any]]:
    for dim, index in group.indexes.items():
        if dim in group.dims and dim not in SAMPLE_DIMS:  # an index would make objects of text
            yield str(dim), group[dim].values if group[dim].dtype.kind in "US" else index


def _restack(groups: dict[str, xr.Dataset]) -> None:
    """Files take no MultiIndex, so people save its levels along a dimension without labels."""
    posterior = groups["posterior"]
    for dim in posterior.sizes.keys() - {*posterior.coords, *SAMPLE_DIMS}:
        levels = [name for name, each in posterior.coords.items() if each.dims == (dim,)]
        if levels[1:]:
            groups |= {name: with_levels(each, dim, levels) for name, each in groups.items()}


def _smc_evidence(groups: Mapping[str, xr.Dataset]) -> Json:
    """The mean of the evidences that `pm.sample_smc` leaves among each chain's stats.

    Its error is from their scatter, so NaN for one chain.
    """
    stat = groups.get("sample_stats", xr.Dataset()).get("log_marginal_likelihood")
    if stat is None or not 0 < stat.size < 2**20:
        return {}
    try:
        # Every stage but a chain's last has NaN. Chains with unequal stages come as lists.
        values = np.hstack([np.asarray(each, float) for each in stat.values.flat])
    except (TypeError, ValueError):
        return {}
    logs = values[np.isfinite(values)]
    if not 0 < len(logs) <= groups["posterior"].sizes["chain"]:
        return {}
    mean = np.logaddexp.reduce(logs) - np.log(len(logs))
    error = np.exp(logs - mean).std(ddof=1) / np.sqrt(len(logs)) if len(logs) > 1 else np.nan
    return as_attrs(mean, error)


def _own_attrs(posterior: xr.Dataset) -> Json:
    """Less what `ts.open` will put on it again, which must not spread to the whole run."""
    attrs = {**posterior.attrs}
    if plain(attrs.get("sample_dims")) == list(SAMPLE_DIMS):
        del attrs["sample_dims"]
    return attrs


def _sampled(group: xr.Dataset, where: object) -> dict[str, xr.Variable]:
    found = {}
    for name in group.data_vars:
        variable = group.variables[name]
        if set(SAMPLE_DIMS) <= set(variable.dims) and variable.dtype.kind in "biufc":
            chunk = int(np.prod(_chunks(variable), dtype=float)) * variable.dtype.itemsize
            limits.check_limit(where, f"a chunk of {name!r}", chunk, limits.MAX_FOREIGN_CHUNK_BYTES)
            found[str(name)] = by_sample(variable)
    return found


def _chunks(variable: xr.Variable) -> tuple[int, ...]:
    preferred = variable.encoding.get("preferred_chunks", {})
    if variable.chunks is not None and not hasattr(variable.data, "stored_chunks"):  # computed
        preferred = variable.chunksizes
    return tuple(int(np.max(preferred.get(dim, 1))) for dim in variable.dims)


def _set_aside_misfits(sampled: _Sampled, groups: Mapping[str, xr.Dataset]) -> _Sampled:
    """A run's stats match its draws, and its warm-up has the variables of its kept draws.

    Those without warm-up were added after sampling. They are returned, to be added again.
    """

    def sizes(name: str) -> set[tuple[int, ...]]:
        return {variable.shape[:2] for variable in sampled.get(name, {}).values()}

    def is_shifted(name: str) -> bool:
        own, leader = groups[name], groups[leader_of(name)]
        return any((_numbers(own, leader, d) != range(own.sizes[d])).any() for d in SAMPLE_DIMS)

    def schema(name: str) -> dict[str, Any]:
        return {n: (v.shape[:1], v.shape[2:], v.dtype) for n, v in sampled.get(name, {}).items()}

    if sizes("sample_stats") != sizes("posterior") or is_shifted("sample_stats"):
        sampled.pop("sample_stats", None)
    is_even = len(sizes("warmup_posterior") | sizes("warmup_sample_stats")) == 1
    early = {kind: schema(group_name(kind, True)) for kind in KINDS}
    if is_even and early["posterior"] and all(early[k].items() <= schema(k).items() for k in KINDS):
        late = {kind: [name for name in schema(kind) if name not in early[kind]] for kind in KINDS}
        return {kind: {name: sampled[kind].pop(name) for name in late[kind]} for kind in KINDS}
    for kind in KINDS:
        sampled.pop(group_name(kind, True), None)
    return {}


def _constants(sampled: _Sampled) -> dict[str, np.ndarray]:
    """The value of each variable that was stored once, and so is again."""
    found = {}
    for name, variable in sampled["posterior"].items():
        phases = [each[name] for each in sampled.values() if name in each]
        if variable.ndim > 2 and all(map(is_constant, phases)):
            first, *others = (np.asarray(phase[0, 0]) for phase in phases)
            if all(np.array_equal(first, other) for other in others):
                found[name] = first
    return found


def _keep_rounding(sampled: _Sampled) -> None:
    """Rounded draws are copied in their narrow type, if their warm-up can be too."""
    posterior, warmup = sampled["posterior"], sampled.get("warmup_posterior")
    phases = [posterior, warmup] if warmup else [posterior]
    for name in posterior:
        narrow = [as_stored(phase[name]) for phase in phases]
        if narrow[0].dtype == narrow[-1].dtype:
            for phase, variable in zip(phases, narrow, strict=True):
                phase[name] = variable


def _others(
    groups: Mapping[str, xr.Dataset], sampled: _Sampled, added: _Sampled, where: object
) -> Iterator[tuple[str, xr.Dataset]]:
    for name, whole in groups.items():
        leader, group = groups.get(leader_of(name), whole), whole
        if late := added.get(name):
            labels = whole[[*late]].reset_coords(drop=True).coords
            counted = {dim: np.arange(whole.sizes[dim]) for dim in SAMPLE_DIMS}
            yield holder_of(name), xr.Dataset(late, labels).assign_coords(counted)
        if name in DRAW_GROUPS:
            group = whole.drop_vars([*sampled.get(name, ()), *(late or ())]).reset_coords()
        numbers = renumbered(group, leader)
        if not group.data_vars:
            continue
        lacking = [f"{dim}s" for dim, each in numbers.items() if (each < 0).any()]
        if POINT in group.coords and (lacking or not is_weighted(group)):  # it has its own draws
            numbers = {dim: xr.Variable(group[dim].dims, group[dim].values) for dim in numbers}
        elif lacking:
            _warn(
                f"{where}: {name} has {' and '.join(lacking)} that {leader_of(name)} does not. "
                "They are numbered below zero, so that they line up with no others."
            )
        yield f"other_{name}" if name in DRAW_FOLDERS else name, group.assign_coords(numbers)


def leader_of(name: str) -> str:
    """The group whose chains and draws a group's labels refer to."""
    return "prior" if is_prior(name) else group_name("posterior", name.startswith("warmup_"))


def renumbered(group: xr.Dataset, leader: xr.Dataset) -> dict[str, xr.Variable]:
    labelled = {*group.dims, *group.coords}
    return {dim: _relabelled(group, leader, dim) for dim in SAMPLE_DIMS if dim in labelled}


def _relabelled(group: xr.Dataset, leader: xr.Dataset, dim: str) -> xr.Variable:
    """`_numbers`, also for labels that are no axis: of one chosen draw, or of stacked ones."""
    if dim in group.dims:
        return xr.Variable(dim, _numbers(group, leader, dim))
    own, theirs = group.variables[dim], leader.indexes.get(dim)
    if theirs is None or not theirs.is_unique:
        return own
    labels, places = np.unique(own.values, return_inverse=True)
    numbers = _below_zero(theirs.get_indexer(labels))
    return xr.Variable(own.dims, numbers[places].reshape(own.shape))


def _numbers(group: xr.Dataset, leader: xr.Dataset, dim: str) -> np.ndarray:
    """A group's labels, once its leader's are renumbered from 0."""
    own, size = group.indexes.get(dim), group.sizes[dim]
    theirs = leader.indexes.get(dim, pd.RangeIndex(leader.sizes.get(dim, size)))
    if own is None or not theirs.is_unique:
        return np.arange(size)
    numbers = theirs.get_indexer(own)
    if (numbers < 0).all() and size == len(theirs):  # the same draws, counted in another way
        return np.arange(size)
    return _below_zero(numbers)


def _below_zero(numbers: np.ndarray) -> np.ndarray:
    """Each label without a match gets a negative number of its own."""
    unmatched = numbers < 0
    numbers[unmatched] = np.arange(-unmatched.sum(), 0)
    return numbers
