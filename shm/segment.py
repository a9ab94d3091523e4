"""Anonymous memory with a file descriptor: nothing outlives a crash, and /dev/shm may be tiny."""

import contextlib
import mmap
import os

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def create(name: str, size: int) -> int:
    """Returns the descriptor of a new zeroed segment, to be handed to the processes that map it."""
    descriptor = os.memfd_create(f"strata-{name}")
    os.ftruncate(descriptor, size)
    return descriptor


def attach(descriptor: int) -> Bytes:
    return _as_array(mmap.mmap(descriptor, 0))


def exported(name: str, size: int) -> tuple[Bytes, bytes]:
    """A new segment, and a handle by which the user's other processes can open it while this one lives."""
    descriptor = create(name, size)
    return attach(descriptor), f"/proc/{os.getpid()}/fd/{descriptor}".encode()


def open_exported(handle: bytes) -> Bytes:
    descriptor = os.open(handle, os.O_RDWR)
    try:
        return attach(descriptor)
    finally:
        os.close(descriptor)


def private(size: int) -> Bytes:
    """Zeroed, page-aligned memory for this process alone. Pages cost nothing until they are touched."""
    return _as_array(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def _as_array(mapping: mmap.mmap) -> Bytes:
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
