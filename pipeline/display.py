"""What a person sees on standard error while the engine works."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from strata.shm.sizes import size

ShowProgress = Callable[[str, int, int], None]


def say(text: str) -> None:
    print(f"strata: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bars() -> Iterator[ShowProgress]:
    """Yields a function of (task, bytes done, bytes in all). A log gets a line per task, not bars."""
    console = Console(stderr=True)
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(binary_units=True),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    tasks: dict[str, TaskID] = {}

    def show(task: str, done: int, total: int) -> None:
        if task not in tasks:
            tasks[task] = bars.add_task(task)
            if bars.disable:
                say(f"{task} ({size(total)})")
        bars.update(tasks[task], completed=done, total=total or None)

    with bars if console.is_terminal else contextlib.nullcontext():
        yield show
