"""The cores that a comparison may use, and the memory that each side holds."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from strata.pipeline import Engine
from strata.shm.errors import InputError


@contextmanager
def confined(cores: int | None) -> Iterator[None]:
    """Keeps this thread, and whatever it starts, on one CPU of each of so many physical cores."""
    allowed = os.sched_getaffinity(0)
    if cores is not None:
        one_per_core = sorted({_core_of(cpu): cpu for cpu in sorted(allowed, reverse=True)}.values())
        if cores > len(one_per_core):
            raise InputError(f"--cores is {cores}, but only {len(one_per_core)} physical cores are available")
        os.sched_setaffinity(0, one_per_core[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def wait_until_loaded(engine: Engine) -> None:
    """An engine answers before all its experts are in RAM, but not at its full speed."""
    while (ram := engine.statistics().ram) and ram.is_loading:
        time.sleep(0.05)


def proportional_bytes(pid: int) -> int:
    """A process's PSS: its resident memory, with each shared page divided among those that map it."""
    rollup = Path(f"/proc/{pid}/smaps_rollup")
    mappings = (rollup if rollup.exists() else rollup.with_name("smaps")).read_bytes()
    return 1024 * sum(map(int, re.findall(rb"^Pss:\s+(\d+) kB", mappings, re.MULTILINE)))


def vram_freed_by(release: Callable[[], object]) -> int | None:
    """The drop in the GPUs' used memory. Unlike the rise at the start, it includes late buffers."""
    before = used_vram()
    release()
    after = used_vram()
    return None if before is None or after is None else before - after


def used_vram() -> int | None:
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return sum(map(int, answer.stdout.split())) << 20
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _core_of(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
