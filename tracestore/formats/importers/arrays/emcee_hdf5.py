"""The file of emcee's `HDFBackend`, under any group name."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tracestore.errors import InvalidInputError
from tracestore.formats.draw_order import by_draws
from tracestore.formats.importers import limits
from tracestore.formats.importers.importing import Import
from tracestore.formats.importers.parsing.columns import Block


def _runs_in(file: h5py.File) -> list[str]:
    found = []

    def look(name: str, node: Any) -> None:
        if isinstance(node, h5py.Group) and "iteration" in node.attrs and "chain" in node:
            found.append(name)

    look("/", file)
    file.visititems(look)
    return found


def blob_fields(blobs: np.ndarray, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """A view of each field under its variable's name. Text is seen as its character codes."""
    if blobs.dtype.names:
        for field in blobs.dtype.names:
            yield from blob_fields(blobs[field], f"{name}.{field}" if name else field)
    elif code := {"S": np.uint8, "U": np.uint32}.get(blobs.dtype.kind):
        yield name or "blobs", blobs[..., None].view(code)
    else:
        yield name or "blobs", blobs


def read_emcee(
    file: h5py.File, where: Path, name: str | None, memory: int, scratch: Path
) -> Import | None:
    """None if the file is of another kind."""
    if not (names := _runs_in(file)):
        return None
    if name not in names and (name is not None or len(names) != 1):
        raise InvalidInputError(f"{where} holds the emcee runs {names}. Choose one with group=.")
    group = file[name or names[0]]
    arrays = {key: group[key] for key in ("chain", "log_prob", "blobs") if key in group}
    chain = arrays["chain"]
    steps, walkers = min(int(group.attrs["iteration"]), len(chain)), chain.shape[1]
    size = sum(array.nbytes // max(1, len(array)) for array in arrays.values())
    limits.check_limit(where, "the number of walkers", walkers, limits.MAX_CHAINS)
    limits.check_limit(where, "the size of a step", size, limits.MAX_DRAW_BYTES)
    step = max(1, memory // (12 * max(size, 1)))
    if steps > step and chain.chunks:
        arrays["chain"] = by_draws(chain, chain.chunks, (step, walkers), memory // 8, scratch)

    def blocks(_: range) -> Iterator[Block]:
        for start in range(0, steps, step):
            span = slice(start, min(start + step, steps))
            read = {key: array[span].swapaxes(0, 1) for key, array in arrays.items()}
            blobs = dict(blob_fields(read["blobs"])) if "blobs" in read else {}
            yield Block({"theta": read["chain"], **blobs}, {"lp": read["log_prob"]})

    attrs = {
        "inference_library": "emcee",
        "inference_library_version": str(group.attrs.get("version")),
    }
    return Import(walkers, blocks, steps, together=True, attrs=attrs)
