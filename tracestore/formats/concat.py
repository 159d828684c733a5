"""`ts.concat`: several runs of one model as one lazy tree."""

import itertools
from collections.abc import Sequence

import numpy as np
import xarray as xr

from tracestore.api.opening import RunLike
from tracestore.errors import InvalidInputError, _warn
from tracestore.formats.importers.arrays.trees import leader_of, renumbered
from tracestore.formats.merging import are_nested, mean_evidence, merged
from tracestore.formats.repeats import checked_lineage
from tracestore.stats.arviz import plugin
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.format.catalog import KINDS
from tracestore.store.format.provenance import follows_posterior, is_prior
from tracestore.store.format.schema import MOMENTS_GROUP, SAMPLE_DIMS
from tracestore.store.read.origins import Origin
from tracestore.store.read.resampled_groups import called, is_result
from tracestore.store.read.trees import Groups, in_order_of
from tracestore.store.read.trees import joined as end_to_end
from tracestore.store.read.weights import is_points, is_sampled, is_weighted, padded, real_draws


def concat(runs: Sequence[RunLike], dim: str = "chain") -> xr.DataTree:
    """Join runs of one model without reading their draws. `ts.convert` makes a run of the result.

    The posteriors and the data must agree. Any other group that does not is left out, with a
    warning. The prior, and with `dim="draw"` the warm-up, are those of the first run.
    Nested sampling's runs merge into one chain whatever `dim` is, with new weights and evidence.
    Other weighted chains may differ in length. There is a warning if the runs seem to be of two
    models, or if one is a copy of draws that another has.

    Args:
        runs: Paths, archives, traces or trees.
        dim: `"chain"` or `"draw"`.

    Returns:
        A lazy tree, with chains and draws numbered from 0.

    Raises:
        InvalidInputError: The runs differ in their variables, labels or data, or repeat draws.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> with ts.ZarrTrace("run", chains=4).writer(range(4)) as writer:
        ...     writer.extend({"x": np.random.default_rng(0).normal(size=(4, 1000, 3))})
        >>> run = ts.open("run")
        >>> ts.concat([run.sel(chain=[0]), run.sel(chain=[2, 3])]).posterior["x"].shape
        (3, 1000, 3)
    """
    if dim not in SAMPLE_DIMS:
        raise InvalidInputError(f'dim={dim!r} is neither "chain" nor "draw".')
    if not isinstance(runs, list | tuple) or not runs:
        raise InvalidInputError("Give a list of runs to join, as in ts.concat([a, b]).")
    sources = [DrawSet.of(run) for run in runs]
    everyone = [source.points for source in sources]
    for number, groups in enumerate(everyone):
        if not is_sampled("posterior", groups.get("posterior", xr.Dataset())):
            raise InvalidInputError(f"Run {number} has no posterior with chains and draws.")
    posteriors = [groups["posterior"] for groups in everyone]
    if len({is_weighted(posterior) for posterior in posteriors}) > 1:
        raise InvalidInputError("Only some of these runs are weighted. Use ts.resample on those.")
    added = checked_lineage(posteriors) | (mean_evidence(posteriors) if runs[1:] else {})
    if is_nested := len(runs) > 1 and are_nested(everyone):
        dim = "draw"
    elif dim == "chain" and is_weighted(posteriors[0]):
        longest = max(posterior.sizes["draw"] for posterior in posteriors)
        everyone = [_lengthened(groups, longest) for groups in everyone]
    joined = {}
    for name in dict.fromkeys(itertools.chain(*everyone)):
        try:
            joined[name] = _joined(name, everyone, dim)
        except InvalidInputError as error:
            is_everywhere = all(name in groups for groups in everyone)
            if name == "posterior" or (name.endswith("_data") and is_everywhere):
                raise InvalidInputError(f"The runs differ in {name}: {error}.") from None
            group = next(groups[name] for groups in everyone if name in groups)
            _warn(f"{called(name, group)} is left out: {error}.")
    attrs = xr.merge(
        [xr.Dataset(attrs=source.attrs) for source in sources], combine_attrs="drop_conflicts"
    ).attrs
    if is_nested:
        joined, recounted = merged(joined)
        added |= recounted
    origin = Origin.derived(source.origin for source in sources)
    for name, group in joined.items():
        joined[name] = group = group.assign_attrs(added if name in KINDS else {})
        origin.mark(group)
    plugin.install()
    return DrawSet.of_groups(joined, attrs | added).as_tree()


def _lengthened(groups: Groups, length: int) -> Groups:
    """Weighted chains that are shorter than others go on with no weight."""
    draws, found = groups["posterior"].get_index("draw"), dict(groups)
    for name, group in groups.items():
        if len(draws) < length and is_points(name, group) and group.get_index("draw").equals(draws):
            found[name] = padded(group, real_draws(group), np.arange(length))
    return found


def _joined(name: str, everyone: list[Groups], dim: str) -> xr.Dataset:
    if name == MOMENTS_GROUP and dim == "draw" and everyone[1:]:
        raise InvalidInputError('moments are of whole chains, and join only with dim="chain"')
    is_first_only = is_prior(name) or (dim == "draw" and not follows_posterior(name))
    parts, offset = [], 0
    for number, groups in enumerate(everyone[: 1 if is_first_only else None]):
        if name not in groups:
            raise InvalidInputError(f"run {number} does not have it")
        group = groups[name]
        if is_result(group):
            raise InvalidInputError(f"it was made from the resample of run {number}")
        leader = groups.get(leader_of(name), group)
        numbers = renumbered(group, leader)
        if any((each < 0).any() for each in numbers.values()):
            raise InvalidInputError(f"in run {number} it has draws that {leader_of(name)} lacks")
        if dim in numbers:
            numbers[dim], offset = numbers[dim] + offset, offset + leader.sizes[dim]
        parts.append(group.assign_coords(numbers))
    if name.endswith("sample_stats"):  # which differ between samplers
        names = [{*part.data_vars} for part in parts]
        lacking = set.union(*names) - set.intersection(*names)
        if lacking:
            _warn(f"Not every run has {sorted(map(str, lacking))} in {name}. They are left out.")
        parts = [part.drop_vars(lacking, errors="ignore") for part in parts]
    parts[1:] = [_matched(part, parts[0], dim, n) for n, part in enumerate(parts[1:], 1)]
    if dim not in parts[0].dims:
        return parts[0]
    return end_to_end(parts, dim)


def _matched(part: xr.Dataset, first: xr.Dataset, dim: str, number: int) -> xr.Dataset:
    if odd := sorted(map(str, {*part.data_vars} ^ {*first.data_vars})):
        raise InvalidInputError(f"only one of runs 0 and {number} has {odd[:10]}")
    try:
        part = in_order_of(part, first, dim)
    except InvalidInputError as error:
        raise InvalidInputError(f"in run {number}, {error}") from None
    for key, ours in first.data_vars.variables.items():
        theirs = part.variables[key]
        if {*theirs.dims} != {*ours.dims}:
            raise InvalidInputError(
                f"{key!r} has {ours.dims} in run 0 and {theirs.dims} in run {number}"
            )
        if dim not in ours.dims and not ours.equals(theirs.transpose(*ours.dims)):
            raise InvalidInputError(f"{key!r} has other values in run {number} than in run 0")
    return part
