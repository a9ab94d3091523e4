"""Measures how fast this machine reads its RAM and its disk."""

import errno
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_RAM_BYTES = 512 << 20  # well beyond any desktop's L3 cache
_SATURATED = 0.8  # if half of the threads reach this share of the speed, the memory bus is the limit
_DISK_BYTES, _READ_BYTES, _READERS = 256 << 20, 2 << 20, 8  # reads about as large as an expert


@dataclass(frozen=True)
class Speeds:
    """In bytes a second."""

    ram: float  # with all cores
    ram_is_saturated: bool  # then the GPU's reads over the link take bandwidth from the CPU's
    cores: int
    link: float = 0.0
    disk: float | None = None


def measure_ram(threads: int, available_bytes: int) -> tuple[float, bool]:
    """The speed, and whether the memory bus limits it rather than the cores."""
    memory = np.ones(min(_RAM_BYTES, available_bytes // 4) // 8, np.int64)

    def speed(count: int) -> float:
        return memory.nbytes / min(_seconds(np.sum, np.array_split(memory, count), count) for _ in range(3))

    full = speed(threads)
    return full, threads > 1 and speed(threads // 2) > _SATURATED * full


def measure_disk(place: Path) -> tuple[float, bool]:
    """The speed, and whether direct reads work. `place` is a large file, or a folder for a temporary one."""
    if place.is_file() and place.stat().st_size >= _DISK_BYTES:
        return _read_speed(str(place))
    folder = next(each for each in (place, *place.parents) if each.is_dir())
    with tempfile.TemporaryFile(dir=folder) as file:
        noise = os.urandom(_READ_BYTES)  # zeros might be compressed
        file.writelines([noise] * (_DISK_BYTES // _READ_BYTES))
        file.flush()
        os.fsync(file.fileno())
        return _read_speed(f"/proc/self/fd/{file.fileno()}")


def _read_speed(path: str) -> tuple[float, bool]:
    try:
        descriptor, is_direct = os.open(path, os.O_RDONLY | os.O_DIRECT), True
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        descriptor, is_direct = os.open(path, os.O_RDONLY), False

    def read(first: int) -> None:
        with mmap.mmap(-1, _READ_BYTES) as buffer:  # aligned, as direct reads need
            for offset in range(first * _READ_BYTES, _DISK_BYTES, _READERS * _READ_BYTES):
                os.preadv(descriptor, [buffer], offset)

    try:
        os.posix_fadvise(descriptor, 0, _DISK_BYTES, os.POSIX_FADV_DONTNEED)
        return _DISK_BYTES / _seconds(read, range(_READERS), _READERS), is_direct
    finally:
        os.close(descriptor)


def _seconds(work: Callable[[Any], object], parts: Sequence[Any], threads: int) -> float:
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(work, parts))
        return time.perf_counter() - started
