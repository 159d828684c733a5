"""Peak memory, as the examples print it."""

import resource
import sys

from dask.utils import format_bytes


def peak_memory(*, children: bool = False) -> int:
    """The most bytes that this process, or the largest of its finished children, has held."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def print_peak_memory(label: str = "Peak memory", *, children: bool = False) -> None:
    print(f"{label}: {format_bytes(peak_memory(children=children))}", flush=True)
