"""An open file of weights, read by position so that threads can share it."""

import os
import stat
import weakref
from abc import ABC, abstractmethod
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

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise bad_file(self.path, f"is truncated: it has {self.size:,} bytes, and {what} needs {end:,}")

    @abstractmethod
    def read(self, offset: int, size: int) -> NDArray[np.uint8]: ...


class WeightFile(ReadableFile):
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block us
        except FileNotFoundError:
            raise InputError(f"{path} does not exist", code="model_not_found") from None
        except OSError as error:
            raise bad_file(path, f"cannot be opened: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise bad_file(path, "is not a regular file")
        self.size = status.st_size
        if os.pread(self._descriptor, len(_LFS_POINTER), 0) == _LFS_POINTER:
            raise bad_file(path, f"is a Git LFS pointer of {self.size} bytes: run `git lfs pull`")

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        done = 0
        while done < size:
            try:
                count = os.preadv(self._descriptor, [data[done:].data], offset + done)
            except OSError as error:
                raise bad_file(self.path, f"cannot be read: {error.strerror}") from None
            if count == 0:
                raise bad_file(self.path, f"was truncated while in use: byte {offset + done:,} is gone")
            done += count
        return data
