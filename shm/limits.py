"""Limits on CPU time and memory for a forked child that runs someone's template or schema."""

import ctypes
import gc
import mmap
import os
import resource
import signal
from pathlib import Path

# A step's CPU time. Unlike the clock, it stands still while the machine is busy or the process is paused.
STEP_SECONDS, SECONDS_PER_MEGABYTE = 5.0, 2.0
MEMORY_BYTES = 1 << 30  # beyond what the parent had at the fork

_PR_SET_PDEATHSIG = 1


def allow_time(characters: int) -> None:
    """Starts the timer of a step that works on so much text."""
    signal.setitimer(signal.ITIMER_PROF, STEP_SECONDS + SECONDS_PER_MEGABYTE * characters / 1e6)


def exceeded(exit_code: int) -> str:
    """Names the limit that ended a child."""
    return f"{STEP_SECONDS:g} s of CPU time" if exit_code == -signal.SIGPROF else "the memory that it may use"


def confine(pipe: int) -> None:
    """Leaves a new child its pipe and its limits. The signal of its timer kills it, even in native code."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    gc.freeze()  # the parent's objects are never finalized here, so their descriptors can be closed
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust prints a note when memory runs out
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        if descriptor > 2 and descriptor != pipe:
            os.closerange(descriptor, descriptor + 1)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + MEMORY_BYTES
    inherited = resource.getrlimit(resource.RLIMIT_AS)[0]
    size = size if inherited == resource.RLIM_INFINITY else min(size, inherited)
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
