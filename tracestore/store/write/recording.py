"""One use of a trace: it prepares the folder and opens writers."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import xarray as xr

from tracestore._utils.aliases import Json, Named
from tracestore._utils.teams import Team
from tracestore.errors import ChainBusyError, DamagedRunError, InvalidInputError, _warn
from tracestore.store.backends import Folder, folder_at
from tracestore.store.format import catalog, inventory
from tracestore.store.format.catalog import Manifest
from tracestore.store.format.documents import ROOT, copies
from tracestore.store.format.publish import publish, read_lengths
from tracestore.store.write import agreement
from tracestore.store.write.groups import check_name, save_group
from tracestore.store.write.intake.dimensions import labelled
from tracestore.store.write.joint import JointLedger, JointWriter, joint_identity
from tracestore.store.write.ledger import Crew, Ledger
from tracestore.store.write.overwriting import Ownership, Replacement
from tracestore.store.write.settings import Settings
from tracestore.store.write.switching import ensure_idle, entered, switch
from tracestore.store.write.writer import Writer


class Recording:
    """It can be pickled, to open writers in other processes.

    Attributes:
        manifest: That of the run which `prepare` found to go on with, if any.
    """

    def __init__(self, settings: Settings, ownership: Ownership) -> None:
        self.settings, self._ownership = settings, ownership
        self._crew = Crew(ownership)
        self._replacement: Replacement | None = None
        self.manifest: Manifest | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_crew": Crew(self._ownership, self._crew.groups)}

    def prepare(self, chains: range | None = None) -> None:
        """Make or check the run, and refuse now if the `chains`, or any at all, would be."""
        folder = folder_at(self.settings.path)
        with entered(folder):
            manifest = self._standing(folder, self.settings, chains)
            if self._replacement and chains is None:
                ensure_idle(folder, lambda claim: claim.startswith("group-"))
            if manifest and chains is None:
                for record in catalog.load_records(folder, manifest).values():
                    agreement.check_may_write(self.settings, record)
            if manifest:
                stored, own = manifest.identity, self.settings
                adopted = {name: stored[name] for name in own.advisory & stored.keys()}
                identity = {**own.identity, **adopted}
                self.settings = replace(own, identity=identity, probes=manifest.probes)
                agreement.check_agrees(self.settings, manifest)
        self.manifest = manifest

    def keep_probes(self, probes: Json) -> None:
        self.settings = replace(self.settings, probes=probes)

    def writer(self, chain: int | range = 0, identity: Named | None = None) -> Writer:
        """`identity` is that of a plain loop, which has no `prepare`."""
        ledger = Ledger(self.settings, agreement.as_chains(self.settings, chain), self._crew)
        with ExitStack() as refused:
            refused.callback(ledger.release)
            self._claim(ledger, agreement.loop_identity(identity))
            writer = Writer(ledger, chain, identity)
            refused.pop_all()
        return writer

    def joint_writer(self, team: Team, chain: int | range, identity: Named | None) -> Writer:
        """One that every process of the team opens."""
        chains = agreement.as_chains(self.settings, chain)
        with ExitStack() as refused, team.sharing_errors():
            joined = joint_identity(team, agreement.loop_identity(identity))
            ledger = JointLedger(self.settings, chains, self._crew, team)
            refused.callback(ledger.release)
            if team.rank == 0:
                self._claim(ledger, joined)
                ledger.lead()
            else:
                ledger.follow()
            writer = JointWriter(ledger, chain, identity)
            refused.callback(writer.close, failed=True)
            team.gather("opened")
            refused.pop_all()
        return writer

    def _claim(self, ledger: Ledger, identity: Json) -> None:
        settings = replace(self.settings, identity=identity) if identity else self.settings
        with entered(ledger.folder):
            manifest = self._standing(ledger.folder, settings, ledger.chains)
            if identity and manifest and not manifest.identity and settings.resume:
                _warn(f"{settings.path} was started without an identity, so none is checked.")
                settings = self.settings
            agreement.check_chains(settings, manifest, ledger.chains)
            # A variable in two spellings is refused now, and not once there are draws to store.
            probe = folder_at(settings.path)
            for name, _, group in manifest.phases() if manifest else ():
                for spec in group.draws:
                    probe.spelled(f"{name}/{spec.key}")
            ledger.settings = settings
            ledger.claim(manifest, self._replacement)

    @property
    def is_pending(self) -> bool:
        """Whether the run at the path is still the one that this recording will replace."""
        new = self._replacement
        return new is not None and catalog.run_id(folder_at(self.settings.path)) == new.old

    @property
    def is_writing_beside(self) -> bool:
        return bool(self._crew.slots) and self.is_pending

    def add_group(self, name: str, data: Named | xr.Dataset) -> None:
        """Store a model's data. A run that is being resumed keeps what it has."""
        settings, folder = self.settings, folder_at(self.settings.path)
        if not isinstance(data, Mapping):
            raise InvalidInputError(f"{settings.path}: {name} must be a dict or a Dataset.")
        if not data:
            return
        if settings.overwrite:  # even on a new path, a writer would take the group for an old one
            check_name(settings.path, name)
            self._crew.groups[name] = self.as_dataset(data)
        if self.is_pending:
            return
        if name in catalog.saved_names(folder) and catalog.load_manifest(folder):
            return
        dataset = self.as_dataset(data)
        save_group(settings.path, name, dataset, memory=settings.memory, overwrite=True)

    def as_dataset(self, data: Named | xr.Dataset) -> xr.Dataset:
        if isinstance(data, xr.Dataset):
            return data
        return labelled(data, self.settings.dims, self.settings.coords)

    def _standing(
        self, folder: Folder, settings: Settings, chains: range | None
    ) -> Manifest | None:
        """The manifest of the run that the chains are written in, if that has one yet."""
        _clear_if_abandoned(folder)
        if settings.overwrite:
            earlier = self._replacement
            new = self._ownership.replacement(folder, settings, chains)
            is_shared = new and earlier and new.uid == earlier.uid and self._crew.slots
            self._replacement = earlier if is_shared else new
            if new:
                return None
        manifest = catalog.load_manifest(folder)
        if manifest and not all(map(folder.exists, copies(catalog.MANIFEST))):
            manifest.save(folder)
        if not folder.exists(ROOT):
            publish(folder, manifest)
        return manifest


def _clear_if_abandoned(folder: Folder) -> None:
    """If its writers all died before committing anything, a run's schema binds nobody."""
    try:
        manifest = catalog.load_manifest(folder)
        if manifest is None:
            return
        if (lengths := read_lengths(folder, manifest)) and any(map(any, lengths.counts)):
            return
        for slot in manifest.slots:
            if (record := catalog.load_record(folder, manifest, slot)) and not record.is_empty:
                return
        ensure_idle(folder)
    except (DamagedRunError, ChainBusyError):
        return
    switch(folder, None, inventory.draw_files(folder))
