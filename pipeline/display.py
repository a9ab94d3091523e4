"""What a person sees on standard error while the engine works."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from strata.shm.sizes import size

ShowProgress = Callable[[str, int, int], None]

_BAR_EVERY_S, _LOG_EVERY_S = 0.1, 30.0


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


@contextlib.contextmanager
def job_bar(total: int, earlier: int, live: bool) -> Iterator[Callable[[int, int, int], None]]:
    """Yields a function of (rows finished, rows failed, tokens generated). A log gets a line now and then."""
    console = Console(stderr=True)
    bar = Progress(
        BarColumn(), TextColumn("{task.description}"), console=console, transient=True, redirect_stdout=False
    )
    task = bar.add_task(f"{earlier:,} of {total:,} rows", total=total, completed=earlier)
    is_live = live and console.is_terminal and not console.is_dumb_terminal
    started = shown = time.monotonic()

    def show(finished: int, failed: int, tokens: int) -> None:
        nonlocal shown
        is_due = (now := time.monotonic()) - shown >= (_BAR_EVERY_S if is_live else _LOG_EVERY_S)
        if not is_due and not (is_live and finished == total):
            return
        shown, seconds = now, now - started
        left = timedelta(seconds=round((total - finished) * seconds / (finished - earlier)))
        text = f"{finished:,} of {total:,} rows, {failed:,} failed, "
        text += f"{tokens / seconds:,.1f} tokens/s, {left} left"
        if is_live:
            bar.update(task, completed=finished, description=text)
        else:
            say(text)

    with bar if is_live else contextlib.nullcontext():
        yield show
