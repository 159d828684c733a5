"""What a sampler needs in order to write a run and to resume it.

Describe the run with `Run`, open a writer for each chain, and hand it every draw together with the
state that follows it. `tracestore.testing` checks the result.
"""

from tracestore._utils.digests import digest
from tracestore._utils.progress import Advance
from tracestore.adapter.commits import Commit, last_commit
from tracestore.adapter.options import check_counts, is_storable, kept_as, saves_warmup
from tracestore.adapter.probes import Graph, Known, Probe
from tracestore.adapter.run import Run
from tracestore.adapter.starts import Start, start_of
from tracestore.store.read.omitted import unkept, widened
from tracestore.store.read.origins import run_of
from tracestore.store.write.trace import ZarrTrace
from tracestore.store.write.writer import Writer

__all__ = [
    "Advance",
    "Commit",
    "Graph",
    "Known",
    "Probe",
    "Run",
    "Start",
    "Writer",
    "ZarrTrace",
    "check_counts",
    "digest",
    "is_storable",
    "kept_as",
    "last_commit",
    "run_of",
    "saves_warmup",
    "start_of",
    "unkept",
    "widened",
]
