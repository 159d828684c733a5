"""Whether a writer may join the run that is there."""

import json
import numbers
import re
from collections.abc import Mapping

import numpy as np

from tracestore._utils.aliases import Json, Named
from tracestore._utils.digests import digest, is_opaque, labels_in
from tracestore.errors import InvalidInputError, RunExistsError
from tracestore.store.backends import Source
from tracestore.store.format.catalog import Manifest, load_manifest
from tracestore.store.format.records import Record
from tracestore.store.format.values import plain
from tracestore.store.write.intake.keeping import WHOLE
from tracestore.store.write.settings import Settings

DROPPED = "dropped by ts.drop"  # in an identity
SAMPLER, OWN_LOOP = "the sampler", "a loop of your own"
IMPORTED, PARTIAL = {SAMPLER: "imported draws"}, {"the run": "a partial archive"}


def as_identity(given: object) -> Json:
    """JSON that is the same for the same values, with a digest for each array or table."""
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise InvalidInputError("identity must be a dict from names to what decides the draws.")
    return {name: _comparable(name, value) for name, value in given.items()}


def loop_identity(given: Named | None) -> Json:
    if given is None:
        return {}
    identity = as_identity(given)
    for name, value in given.items():
        if labels := list(labels_in(value)):
            identity[name] = digest(value, labels)
    return {SAMPLER: OWN_LOOP} | identity


def _comparable(name: str, value: object) -> object:
    if is_opaque(value):
        raise InvalidInputError(
            f"identity holds a {type(value).__name__} under {name!r}, whose contents cannot be "
            "compared. Give the numbers, arrays or text that decide it."
        )
    try:
        return json.loads(json.dumps(value, default=_as_json))
    except TypeError:  # a dict whose keys are not text
        return digest(value)


def _as_json(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else digest(value)


def as_chains(settings: Settings, chain: int | range) -> range:
    if isinstance(chain, numbers.Integral) and not isinstance(chain, bool):
        chain = range(int(chain), int(chain) + 1)
    if not isinstance(chain, range) or chain.step != 1 or not chain or chain.start < 0:
        raise InvalidInputError(
            f"{settings.path}: chain must be a number from 0, or a range of consecutive "
            "chains such as range(64)."
        )
    _check_within(settings, chain, settings.chains or chain.stop)
    return chain


def check_chains(settings: Settings, manifest: Manifest | None, chains: range) -> None:
    if manifest is None:
        _check_within(settings, chains, settings.chains or len(chains))
        return
    if settings.chains in (None, manifest.chains):
        _check_within(settings, chains, manifest.chains)
    else:
        check_agrees(settings, manifest)
    expected = manifest.chains_of(manifest.slot_of(chains.start))
    if chains != expected:
        raise InvalidInputError(
            f"{settings.path}: writers of this run take {manifest.writer_chains} chain(s) "
            f"each, starting at multiples of that. Use chain={expected}, not {chains}."
        )


def _check_within(settings: Settings, chains: range, total: int) -> None:
    if chains.stop > total:
        raise InvalidInputError(
            f"{settings.path}: chain {chains.stop - 1} is outside a run of {total} "
            "chain(s). Give their number when the run starts: ZarrTrace(path, chains=n)."
        )


def check_may_write(settings: Settings, record: Record | None) -> None:
    if record and not record.is_empty and not (settings.resume or settings.overwrite):
        raise RunExistsError(
            f"{settings.path}: chain {record.slot} already has {sum(record.counts)} "
            "draws. Pass resume=True to continue it, overwrite=True to replace the run, "
            "or choose another path."
        )


def differences(settings: Settings, manifest: Manifest) -> list[str]:
    ours: dict[str, object] = {"chains": settings.chains or manifest.chains}
    theirs: dict[str, object] = {"chains": manifest.chains}
    if settings.identity or manifest.identity.get(SAMPLER) == OWN_LOOP:  # or it takes any run
        ours |= plain(settings.identity)
        theirs |= manifest.identity
    if settings.save_warmup is not None:
        ours["save_warmup"], theirs["save_warmup"] = settings.save_warmup, manifest.saves_warmup
    for name in _variables(manifest) if settings.keep or manifest.keep else ():
        key = f"keep[{name!r}]"
        ours[key], theirs[key] = settings.keep.of(name), manifest.keep.get(name, WHOLE)
    for key in settings.labels.keys() & manifest.labels.keys():
        ours[key], theirs[key] = settings.labels[key], manifest.labels[key]
    changed = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    return [_change(key, theirs.get(key), ours.get(key)) for key in changed]


def _change(name: str, was: object, now: object) -> str:
    if all(isinstance(each, str) and re.fullmatch("[0-9a-f]{16}", each) for each in (was, now)):
        return f"{name} was different"  # two digests would say nothing
    return f"{name} was {was!r} and is now {now!r}"


def _variables(manifest: Manifest) -> list[str]:
    return [*dict.fromkeys([*(s.name for s in manifest.groups["posterior"].taken), *manifest.keep])]


def check_agrees(settings: Settings, manifest: Manifest) -> None:
    if settings.identity and (dropped := manifest.identity.get(DROPPED)):
        raise InvalidInputError(
            f"{settings.path} cannot be resumed, as ts.drop has removed {dropped[:10]}, which its "
            "sampler stores. Sample to another path, and join the runs with ts.concat."
        )
    found = differences(settings, manifest)
    if found and settings.identity and manifest.identity in (IMPORTED, PARTIAL):
        raise InvalidInputError(
            f"{settings.path} was imported, or restored from a partial archive, so no sampler can "
            "resume it. Sample to another path, and join the runs with ts.concat."
        )
    if found and not settings.identity and manifest.identity.get(SAMPLER) == OWN_LOOP:
        names = [name for name in manifest.identity if name != SAMPLER]
        raise InvalidInputError(
            f"{settings.path} was started with an identity of {names}. Give it again, as in "
            "trace.writer(identity=...), or pass overwrite=True to replace the run."
        )
    if found:
        raise InvalidInputError(
            f"{settings.path} was started with other settings: {'; '.join(found[:10])}. "
            "Restore them, choose another path, or pass overwrite=True to replace the run."
        )
    if settings.keep:
        settings.keep.check(_variables(manifest))


def check_same_arrays(source: Source, ours: Manifest) -> None:
    """Raise if a writer in another process has planned the new run otherwise."""

    def layouts(manifest: Manifest) -> list[tuple[object, ...]]:
        specs = (spec for group in manifest.groups.values() for spec in group.taken)
        return [(x.key, x.role, x.shape, x.dtype, x.chunks, x.shards) for x in specs]

    found = load_manifest(source)
    if found is None or layouts(found) != layouts(ours):
        raise InvalidInputError(
            f"{source.path}: another writer began this run with other variables or chunks."
        )
