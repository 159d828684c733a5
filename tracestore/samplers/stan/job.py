"""Stan's processes, one a chain, and the threads that store what they write."""

import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from tracestore._utils.aliases import Json, Shape
from tracestore.adapter import Advance, Start
from tracestore.adapter.earlier import METRIC, metric_entry
from tracestore.adapter.seams import SeamedChain
from tracestore.errors import InvalidInputError, SamplerError
from tracestore.formats.importers.stan.stan_csv import StanCsv
from tracestore.samplers.stan.command import Command
from tracestore.samplers.stan.starting import changes_for
from tracestore.samplers.stan.trials import Trials

type Process = subprocess.Popen[bytes]

_LOG = "-stdout.txt"


class _TimedOutError(SamplerError, TimeoutError):
    """CmdStanPy raises TimeoutError, and its users catch that."""


class Job:
    def __init__(self, command: Command, trials: Trials, seed: int, memory: int) -> None:
        self._command, self._trials, self._seed, self._memory = command, trials, seed, memory
        self._layout: dict[str, Shape] = {}
        with suppress(SamplerError):  # which the real run will report
            self._layout = trials.unconstrained_shapes if trials.shapes else {}
        self._processes: list[Process] = []
        self._lock, self._is_stopped = threading.Lock(), False

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for process in self._processes:
                process.kill()

    def run(self, chain: SeamedChain, start: Start | None, advance: Advance) -> None:
        with chain.writer as writer:
            advance(min(writer.n_draws, self._command.draws), skipped=True)
            changes = changes_for(start, chain.number, self._trials, self._command) if start else {}
            if not chain.saved:
                self._sample(chain, changes, advance)
            elif writer.n_draws < self._command.draws:
                self._sample(chain, changes | self._going_on(chain), advance)

    def _going_on(self, chain: SeamedChain) -> Json:
        """A chain that has no kept draw adapts again, as Stan gives out its metric only then."""
        command, saved, done = self._command, chain.saved, chain.writer.n_draws
        changes: Json = {"stream": chain.fresh_stream(self._seed)}
        changes |= {"inits": self._trials.as_inits(saved["position"])}
        if done:
            changes |= {
                "iter_sampling": (command.draws - done) * command.thin,
                "iter_warmup": command.thin - 1,  # Stan writes its first iteration
                "save_warmup": False,
                "adapt_engaged": False,
            }
            changes |= {name: saved[name] for name in ("step_size", "inv_metric") if name in saved}
        return changes

    def _sample(self, seamed: SeamedChain, changes: Json, advance: Advance) -> None:
        command, chain = self._command, seamed.number
        output = command.folder / f"{chain}.csv"
        line = command.line(chain, output, changes)
        # Unlike a named pipe, this one ends if Stan dies before it opens its output.
        ours, theirs = os.pipe()
        output.symlink_to(f"/dev/fd/{theirs}")
        with open(ours, "rb", buffering=0) as rows:
            with self._lock, open(theirs, "wb"):
                if self._is_stopped:
                    return
                process = subprocess.Popen(
                    line,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs],
                    env=command.environment,
                )
                self._processes.append(process)
            # Closing the pipe ends a Stan whose output we have given up on.
            with self._watched(process, chain), rows:
                self._store(StanCsv(rows, f"Stan's chain {chain}", self._memory), seamed, advance)
        command.keep_reports(chain, output)

    @contextmanager
    def _watched(self, process: Process, chain: int) -> Iterator[None]:
        """Output that cannot be read is blamed on Stan's own failure, if it had one."""
        timeout, started, refusal = self._command.timeout, time.monotonic(), None
        timer = threading.Timer(timeout or 0, process.kill)
        relay = threading.Thread(target=self._relay, args=(process, chain))
        if timeout:
            timer.start()
        relay.start()
        try:
            yield
        except InvalidInputError as error:
            refusal = error
        except BaseException:
            process.kill()
            raise
        finally:
            process.wait()
            timer.cancel()
            relay.join()
        if process.returncode and timeout and time.monotonic() - started >= timeout:
            raise _TimedOutError(f"Stan's chain {chain} was stopped by timeout={timeout}.")
        if process.returncode > 0 or (process.returncode and not refusal):
            said = self._command.kept(chain, _LOG).read_text(errors="replace")[-1500:].strip()
            raise SamplerError(
                f"Stan's chain {chain} ended with status {process.returncode}:\n{said}"
            )
        if refusal:
            raise refusal

    def _relay(self, process: Process, chain: int) -> None:
        assert process.stdout is not None
        with process.stdout, self._command.kept(chain, _LOG).open("wb", buffering=0) as log:
            for line in process.stdout:
                log.write(line)
                if self._command.show_console:
                    text = line.decode(errors="replace")
                    print(f"Chain [{self._command.ids[chain]}] {text}", end="")

    def _store(self, csv: StanCsv, chain: SeamedChain, advance: Advance) -> None:
        writer = chain.writer
        attrs = csv.attrs
        if chain.saved:
            del attrs["stan_settings"]  # which are not those that the user gave
        writer.annotate(attrs)
        state, surplus = dict(chain.saved), writer.n_warmup
        for values, stats, warmup in csv.blocks():
            length = len(stats["lp"])
            if warmup and surplus:  # a warm-up that begins again keeps the length of the others
                cut = min(surplus, length)
                surplus -= cut
                if cut == length:
                    continue
                values, stats = ({n: x[cut:] for n, x in each.items()} for each in (values, stats))
            state["position"] = {name: draws[-1] for name, draws in values.items()}
            if not warmup and "step_size" in stats and stats["step_size"][-1] > 0:
                state["step_size"] = float(stats["step_size"][-1])
                if csv.inverse_metric and "inv_metric" not in state:
                    is_dense = self._command.method.metric_type == "dense_e"
                    state["inv_metric"] = _usable(np.array(csv.inverse_metric), is_dense)
                    if self._layout:
                        state[METRIC] = [metric_entry(["inv_metric"], self._layout, is_dense)]
            chain.extend(values, stats, warmup, state)
            advance(0 if warmup else length)


def _usable(metric: np.ndarray, is_dense: bool) -> np.ndarray:
    """Stan prints six digits of it, which may not leave a matrix positive definite."""
    if not is_dense:
        return metric[0]
    metric, scales = (metric + metric.T) / 2, np.sqrt(np.diag(metric))
    least = np.linalg.eigvalsh(metric / np.outer(scales, scales))[0]
    return metric + max(0.0, 1e-6 - least) * np.diag(scales**2)
