"""Makes this machine look like one with less RAM and a cold disk."""

import mmap
import os
import random
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from strata.pipeline import InputError, display
from strata.pipeline.launch import machine
from strata.shm import segment
from strata.shm.sizes import size

_TOUCH_BYTES = 256 << 20  # for one task
_DRIVE_SECONDS, _DRIVE_THREADS, _READ_BYTES = 1.0, 32, 1 << 20


@contextmanager
def smaller_ram(total: int | None) -> Iterator[None]:
    """Holds all the available RAM but `total`, so that the page cache is limited too."""
    available = machine.probe().available_bytes
    if total is not None and total > available:
        raise InputError(f"--ram is {size(total)}, but only {size(available)} is available")
    held = segment.private(0 if total is None else available - total)
    if total is not None and len(machine.read_text(Path("/proc/swaps")).splitlines()) > 1:
        display.say("swap is on, so the limit on RAM may not hold")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        parts = [
            held[start : start + _TOUCH_BYTES : mmap.PAGESIZE] for start in range(0, len(held), _TOUCH_BYTES)
        ]
        list(pool.map(lambda part: part.fill(1), parts))
    yield


def drop_cached_pages(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # the kernel keeps pages that it has not written yet
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_drive(path: Path) -> float | None:
    """Bytes a second for large direct reads at random places of the file, or None if there are no such."""
    blocks = max(1, path.stat().st_size // _READ_BYTES)

    def read_until(end: float) -> int:
        buffer, total = segment.private(_READ_BYTES), 0
        while time.perf_counter() < end:
            total += os.preadv(descriptor, [buffer.data], random.randrange(blocks) * _READ_BYTES)
        return total

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError:
        return None
    try:
        with ThreadPoolExecutor(_DRIVE_THREADS) as pool:
            start = time.perf_counter()
            total = sum(pool.map(read_until, [start + _DRIVE_SECONDS] * _DRIVE_THREADS))
        return total / (time.perf_counter() - start)
    finally:
        os.close(descriptor)
