"""An open file of weights, read by position so that threads can share it."""

import os
import stat
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.shm.errors import InputError

_LFS_POINTER = b"version https://git-lfs"


def bad_file(path: Path, problem: str) -> InputError:
    return InputError(f"{path} {problem}", code="bad_model_file")


class ReadableFile(ABC):
    path: Path
    size: int
    descriptor = -1  # of a local file
    status: os.stat_result  # likewise, from when it was opened

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise bad_file(self.path, f"is truncated: it has {self.size:,} bytes, and {what} needs {end:,}")

    def close(self) -> None:  # noqa: B027  (most have nothing to close)
        """Optional: a file also closes when it is collected."""

    @abstractmethod
    def read(self, offset: int, size: int) -> NDArray[np.uint8]: ...


class WeightFile(ReadableFile):
    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        """With a `descriptor`, it reads from a copy of that, and `path` only names the file."""
        self.path = path
        try:
            flags = os.O_RDONLY | os.O_NONBLOCK  # a FIFO must not block us
            self.descriptor = os.open(path, flags) if descriptor is None else os.dup(descriptor)
        except FileNotFoundError:
            raise InputError(f"{path} does not exist", code="model_not_found") from None
        except OSError as error:
            raise bad_file(path, f"cannot be opened: {error.strerror}") from None
        self._close = weakref.finalize(self, os.close, self.descriptor)
        self.status = status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise bad_file(path, "is not a regular file")
        self.size = status.st_size
        if os.pread(self.descriptor, len(_LFS_POINTER), 0) == _LFS_POINTER:
            raise bad_file(path, f"is a Git LFS pointer of {self.size} bytes: run `git lfs pull`")

    def close(self) -> None:
        self._close()
        self.descriptor = -1  # its number may be given to another file

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        done = 0
        while done < size:
            try:
                count = os.preadv(self.descriptor, [data[done:].data], offset + done)
            except OSError as error:
                raise bad_file(self.path, f"cannot be read: {error.strerror}") from None
            if count == 0:
                raise bad_file(self.path, f"was truncated while in use: byte {offset + done:,} is gone")
            done += count
        return data


def inherit(descriptors: Mapping[str, int]) -> dict[Path, WeightFile]:
    """The files that a parent process opened; see `GgufFile.descriptors`."""
    return {Path(path): WeightFile(Path(path), descriptor) for path, descriptor in descriptors.items()}
