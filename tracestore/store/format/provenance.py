"""Which draws a saved group was made from, and whether the run still has just those."""

from typing import TypedDict

import numpy as np

from tracestore.store.format.catalog import Manifest, Records, counts_by_chain
from tracestore.store.format.records import FIRST_RANDOM_TAG, still_standing
from tracestore.store.format.schema import GroupSpec

DRAWS_TASK = "tracestore-draws-"  # how the dask tasks that read draws are named
READ_TASK = "tracestore-"  # of any other stored array
OUTDATED = "outdated"  # the attribute that says why, and stays with a group wherever it goes


class Basis(TypedDict):
    tags: list[tuple[int, int]]  # each slot, with the newest tag of its history
    draws: int  # that each chain showed
    chains: int | None  # that had draws, unless some were chosen
    reach: int  # the group uses draws below this


def shown(counts: np.ndarray, chosen: list[int] | None) -> tuple[np.ndarray, np.ndarray]:
    """The chains that a tree shows, and their common kept and warm-up draws."""
    started = np.flatnonzero(counts[:, 0] if counts[:, 0].any() else counts[:, 1])
    chains = np.array(chosen) if chosen else started
    return chains, counts[chains].min(axis=0) if len(chains) else np.zeros(2, int)


def basis_of(manifest: Manifest, records: Records, chosen: list[int] | None = None) -> Basis:
    chains, common = shown(counts_by_chain(manifest, records), chosen)
    draws = int(common[0])
    tags = [(slot, record.tag) for slot, record in records.items() if record.counts.draws]
    return Basis(tags=tags, draws=draws, chains=None if chosen else len(chains), reach=draws)


def is_prior(name: str) -> bool:
    """Whether a group's chains and draws are the prior's. Those of `log_prior` are not."""
    return name.startswith("prior") or name in ("sample_stats_prior", "unconstrained_prior")


def follows_posterior(name: str) -> bool:
    """Whether a group's chains and draws, if it has any, are the posterior's."""
    return not (is_prior(name) or name.startswith("warmup_"))


def why_outdated(name: str, group: GroupSpec, records: Records, now: Basis | None) -> str | None:
    """`now` is the basis of the tree that it would be shown in, made from these `records`."""
    basis = _assumed(name, group, records) if group.basis is None else group.basis
    if not basis:
        return None
    if now is None:
        return "it was made from draws, and the run has none any more"
    for slot, tag in basis["tags"]:
        record = records.get(slot)
        if record is None and now["chains"] is None:
            continue  # a chain that was not chosen
        standing = still_standing(record.history, tag, False) if record else 0
        if record is None or min(standing, record.counts.draws) < basis["reach"]:
            return f"it was made from draws that chain {slot} does not have any more, or never had"
    if now["draws"] > basis["draws"]:
        return (
            f"it was made when chains had {basis['draws']:,} draws, and they have {now['draws']:,}"
        )
    if basis["chains"] and (now["chains"] or 0) > basis["chains"]:
        return f"it was made when {basis['chains']} of these {now['chains']} chains had draws"
    return None


def _assumed(name: str, group: GroupSpec, records: Records) -> Basis | None:
    """Format 1 recorded none. Its groups are taken to fit the run as that format left it."""
    sizes = [spec.shape[spec.dims.index("draw")] for spec in group.arrays if "draw" in spec.dims]
    tags, lengths = [], []
    for slot, record in records.items():
        old = [stint for stint in record.history if stint.tag < FIRST_RANDOM_TAG]
        if old:
            later = record.history[len(old) :]
            tags.append((slot, old[-1].tag))
            lengths.append(later[0].draws if later else record.counts.draws)
    if not (sizes and lengths and follows_posterior(name)):
        return None
    return Basis(tags=tags, draws=min(lengths), chains=None, reach=sizes[0])
