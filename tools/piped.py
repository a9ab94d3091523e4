"""Text that is piped or redirected into the command."""

import contextlib
import os
import select
import stat
import sys
from pathlib import Path

from strata.pipeline.batch.inputs.text import read_text

_POLL_S = 0.2


def piped_text() -> str:
    """Empty for a terminal, and for an idle pipe that a parent program merely left open."""
    try:
        descriptor = sys.stdin.fileno()
        mode = os.fstat(descriptor).st_mode
    except (AttributeError, OSError, ValueError):  # it is closed
        return ""
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return ""
    if stat.S_ISREG(mode) and os.lseek(descriptor, 0, os.SEEK_CUR):  # a shell's loop is reading its lines
        return ""
    while not select.select([descriptor], [], [], _POLL_S)[0]:
        if not _has_producer(descriptor) and not select.select([descriptor], [], [], 0)[0]:
            return ""
    return read_text(sys.stdin.buffer, "standard input")


def _has_producer(descriptor: int) -> bool:
    """Whether a command of the same shell pipeline writes to this pipe, and so is worth waiting for."""
    pipe = Path(f"/proc/self/fd/{descriptor}").readlink()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(process.name)) == os.getpgrp() and (process / "fd/1").readlink() == pipe:
                return True
    return False
