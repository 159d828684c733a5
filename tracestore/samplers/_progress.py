"""The progress bar of every adapter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


@contextmanager
def progress(total: int | None, *, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `advance(steps, label=None, skipped=False)`, which moves a bar on standard error.

    Steps that an earlier run took are `skipped`, which keeps them out of the time remaining.
    """
    if not show:
        yield lambda steps, label=None, skipped=False: None
        return
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("Sampling", total=total)

        def advance(steps: int, label: str | None = None, skipped: bool = False) -> None:
            bar.update(task, advance=steps, description=label)
            if skipped and steps:
                bar.reset(task, completed=int(bar.tasks[0].completed))

        yield advance
