"""Runs and files that are built beside their place, and then appear whole."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tracestore.errors import InvalidInputError, RunExistsError, TraceError, WriteError
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.backends.folder import LocalFolder
from tracestore.store.backends.paths import Location, PathLike, path_within
from tracestore.store.backends.scratch import NO_ROOM, scratch_beside
from tracestore.store.backends.sources import PRIVATE, Folder, Source
from tracestore.store.backends.storage import folder_at
from tracestore.store.format import catalog
from tracestore.store.format.documents import ROOT
from tracestore.store.format.inventory import LENGTHS, SET_ASIDE, run_files
from tracestore.store.format.switches import current
from tracestore.store.write import switching


def refuse_overlap(source: Location, place: Location, *, may_lie_inside: bool = False) -> None:
    """Refuse a destination that would take anything from its source, through links too."""
    inside, around = path_within(place, source), path_within(source, place)
    if inside == "":
        relation = "is"
    elif inside and (not may_lie_inside or _is_own(source, inside)):
        relation = "is inside"
    elif around and _is_own(place, around):
        relation = "holds"
    else:
        return
    raise InvalidInputError(f"{place} {relation} its own source, {source}. Choose another path.")


def _is_own(run: Location, key: str) -> bool:
    folder = folder_at(run)
    own = {PRIVATE, ROOT, *catalog.DRAW_FOLDERS, *catalog.saved_names(folder)}
    return folder.is_run and key.partition("/")[0] in own and not key.startswith(SET_ASIDE)


def _refuse_older(draws: DrawSet | None, run: Source) -> None:
    """Refuse to replace a run by draws from it, if it has anything that they never showed."""
    if draws is None or draws.origin is None:
        return
    now = catalog.run_id(run)
    for origin in draws.origin.runs:
        is_at_its_place = origin.place is not None and path_within(run.path, origin.place) == ""
        if not now or not (now == origin.uid or is_at_its_place):
            continue
        manifest = catalog.load_manifest(run) if now == origin.uid else None
        records = catalog.load_records(run, manifest, origin.slots) if manifest else {}
        gained = {*catalog.saved_names(run)} - {*origin.saved, *draws.groups}
        if not manifest or gained or not all(map(origin.has_all_of, records.values())):
            raise RunExistsError(
                f"{run.path} has draws or groups that would be lost: they were stored since this "
                "tree was opened, or lie past the end of its shortest chain. Open the run again, "
                "or choose another path."
            )


@contextmanager
def new_run(place: Location, overwrite: bool, draws: DrawSet | None = None) -> Iterator[Path]:
    """A folder to build a run in, which takes its place only if the block succeeds.

    `draws` are what it is built from, if they may come from the run that it replaces.
    """
    folder = folder_at(place, "incoming-run")
    _refuse_occupied(folder, overwrite)
    old = ""
    if folder.is_run:
        with switching.entered(folder):
            switching.ensure_idle(folder)
            old = catalog.run_id(folder)
            _refuse_older(draws, folder)
    with scratch_beside(place) as scratch:
        built = scratch / "run"
        yield built
        if not folder.adopt(built):
            _switch_in(folder, LocalFolder(built), old, overwrite, draws)


def _refuse_occupied(folder: Folder, overwrite: bool) -> None:
    if folder.is_run:
        if overwrite or not (catalog.run_id(run := current(folder)) or catalog.saved_names(run)):
            return
    elif not (folder.is_file or switching.visible_names(folder)):
        return
    remedy = (
        "Pass overwrite=True to replace that run, or" if folder.is_run else "It is not a run, so"
    )
    raise RunExistsError(f"{folder.path} exists and is not empty. {remedy} choose another path.")


def _switch_in(
    folder: Folder, built: Source, old: str, overwrite: bool, draws: DrawSet | None
) -> None:
    with ExitStack() as held:
        with switching.entered(folder):
            held.enter_context(folder.claim(folder.owner))
        stage = held.enter_context(switching.staged(folder))
        keys = [key for key in run_files(built) if not key.endswith((ROOT, LENGTHS))]
        folder.pool.map(lambda key: stage.put(key, built.pieces(key)), keys)
        with switching.locked(folder):
            switching.ensure_idle(folder, lambda claim: claim == folder.owner)
            # Asked again: a run that has appeared there since is not the one that was meant.
            _refuse_occupied(folder, overwrite)
            if catalog.run_id(folder) not in (old, ""):
                raise RunExistsError(f"Another run was put at {folder.path} meanwhile, and stays.")
            _refuse_older(draws, folder)
            switching.switch(folder, stage, run_files(folder))


def refuse_existing(place: Location, overwrite: bool, given: PathLike = "") -> None:
    """`given` is the place as the user wrote it, where a last slash means a folder."""
    if str(given).endswith("/") or folder_at(place).is_folder:
        raise RunExistsError(f"{place} is a folder. Name the file to write.")
    if folder_at(place).exists("") and not overwrite:
        raise RunExistsError(f"{place} exists. Pass overwrite=True to replace it.")


@contextmanager
def new_file(place: Location, overwrite: bool) -> Iterator[Path]:
    """A path to write, which takes its place only if the block succeeds."""
    with scratch_beside(place) as scratch:
        built = scratch / "file"
        try:
            yield built
            refuse_existing(place, overwrite)
            folder_at(place).upload(built)
        except OSError as error:
            if isinstance(error, TraceError) or error.errno in NO_ROOM:
                raise
            raise WriteError(f"Could not write {place}: {error.strerror or error}.") from error
