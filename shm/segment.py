"""Anonymous memory with a file descriptor: nothing outlives a crash, and /dev/shm may be tiny."""

import contextlib
import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_HUGE_PAGE = 2 << 20
_COLLAPSE_BYTES = 64 * _HUGE_PAGE  # per madvise call, since a call stops at its first failure
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def create(name: str, size: int) -> int:
    """Returns the descriptor of a new zeroed segment, to be handed to the processes that map it."""
    descriptor = os.memfd_create(f"strata-{name}")
    os.ftruncate(descriptor, size)
    return descriptor


def attach(descriptor: int) -> Bytes:
    """Maps it at the start of a huge page, which Python's mmap cannot be asked to do."""
    size = os.fstat(descriptor).st_size
    room = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    whole = np.frombuffer(room, np.uint8)
    memory = whole[-whole.ctypes.data % _HUGE_PAGE :][:size]
    start, access = memory.ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(start, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _allow_huge_pages(room)
    return memory


def fill_with_huge_pages(memory: Bytes, threads: int) -> None:
    """Backs a new segment with huge pages, which most systems do not by default. It needs Linux 6.1."""

    def collapse(start: int) -> None:
        part = memory[start:][:_COLLAPSE_BYTES]
        part[::_HUGE_PAGE].max()  # touches each huge page, since the kernel skips untouched ranges
        _libc.madvise(part.ctypes.data, part.nbytes, _MADV_COLLAPSE)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(collapse, range(0, memory.nbytes, _COLLAPSE_BYTES)))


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
    mapping = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _allow_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)


def _allow_huge_pages(mapping: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
