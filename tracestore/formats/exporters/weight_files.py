"""A run as a folder with a safetensors file for each draw."""

import os
import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from tracestore.errors import InvalidInputError, RunExistsError, WriteError
from tracestore.predictive.inputs import Posterior
from tracestore.predictive.sequence import DrawSequence
from tracestore.stats.inputs.draw_set import DrawSet
from tracestore.store.backends.folder import LocalFolder, sync_folder
from tracestore.store.backends.scratch import scratch_beside

_OURS = re.compile(r"(chain-\d+-)?draw-\d+\.safetensors")


def write_safetensors(draws: DrawSet, folder: Path, memory: int, overwrite: bool) -> None:
    """The folder appears whole. Only one that holds nothing but such an export is replaced."""
    _refuse_occupied(folder, overwrite)
    posterior = Posterior.of(draws.equal)
    if wide := [name for name, dtype in posterior.dtypes.items() if dtype == np.complex128]:
        raise InvalidInputError(f"safetensors has no type for {wide[0]!r}, which is complex128.")
    chains, length = posterior.shape
    digits = len(str(chains - 1)), len(str(length - 1))  # so that the names sort as the draws do
    places = np.ndindex(chains, length)
    with scratch_beside(folder) as scratch:
        (built := scratch / "files").mkdir()
        for block in DrawSequence(posterior, None, memory, np.arange(chains * length)).blocks():
            for row in range(len(block)):
                chain, draw = next(places)
                prefix = f"chain-{chain:0{digits[0]}}-" if chains > 1 else ""
                arrays = {name: np.asarray(block[name][row], order="C") for name in block.arrays}
                try:
                    save_file(arrays, scratch / "draw", {"format": "pt"})
                except SafetensorError as error:
                    raise WriteError(f"Could not write {folder}: {error}") from error
                name = f"{prefix}draw-{draw:0{digits[1]}}.safetensors"
                LocalFolder(built / name).upload(scratch / "draw")
        _refuse_occupied(folder, overwrite)
        if folder.exists():
            folder.rename(scratch / "replaced")
        built.rename(folder)
        sync_folder(folder.parent)


def _refuse_occupied(folder: Path, overwrite: bool) -> None:
    names = os.listdir(folder) if folder.is_dir() else []
    if folder.is_file() or not all(map(_OURS.fullmatch, names)):
        raise RunExistsError(
            f"{folder} holds other files than exported draws. Choose another path."
        )
    if names and not overwrite:
        raise RunExistsError(f"{folder} exists. Pass overwrite=True to replace it.")
