"""Where results go: a file that one job owns and can resume, or a stream."""

import codecs
import contextlib
import fcntl
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from strata.pipeline.batch.result_rows import Outcome
from strata.shm.errors import InputError, StrataError

_SYNC_S = 1.0  # a row is safe from a kill once it is written, and from a power cut once it is synced


class OutputStream:
    """Standard output, a pipe or a device. Nothing can be resumed here, so rows keep the input's order."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.is_terminal = stream.isatty()  # where a progress bar would overwrite rows
        self._stream = stream
        self._name = name
        self._early: dict[int, bytes] = {}
        self._next = 1

    def append(self, outcome: Outcome) -> None:
        self._early[outcome.number] = outcome.line
        with _writing(self._name):
            while line := self._early.pop(self._next, None):
                _write_all(self._stream, line)
                self._next += 1


class OutputFile:
    """The lock is the kernel's, on the file itself: it holds under any name and ends with the process."""

    is_terminal = False

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = Path(os.path.realpath(path))
        self._is_new = not self.path.exists()
        self._file = _open_locked(self.path, self.name)
        self._whole_bytes = 0
        self._synced = time.monotonic()

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._file.fileno()).st_size == 0

    def lines(self) -> Iterator[bytes]:
        """Those that were written to their end."""
        self._whole_bytes = 0
        with _writing(self.name), self.path.open("rb") as reader:
            for line in reader:
                if line.endswith(b"\n"):
                    self._whole_bytes += len(line)
                    yield line.removeprefix(codecs.BOM_UTF8)

    def repair(self, unwanted: set[int]) -> None:
        """After `lines`: drops a torn last line, and the lines with these numbers."""
        with _writing(self.name):
            if unwanted:
                kept = (line for number, line in enumerate(self.lines(), start=1) if number not in unwanted)
                self._replace_with(kept)
            elif os.fstat(self._file.fileno()).st_size > self._whole_bytes:
                self._file.truncate(self._whole_bytes)

    def append(self, outcome: Outcome) -> None:
        with _writing(self.name):
            _write_all(self._file, outcome.line)
        if time.monotonic() - self._synced > _SYNC_S:
            self.sync()

    def sync(self) -> None:
        with _writing(self.name):
            os.fsync(self._file.fileno())
            if os.fstat(self._file.fileno()).st_nlink == 0:
                raise StrataError(f"the output, {self.name}, was removed or replaced while the job ran")
        self._synced = time.monotonic()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_new and self.is_empty and _is_at(self._file, self.path):
                self.path.unlink()
            self._file.close()

    def _replace_with(self, lines: Iterable[bytes]) -> None:
        with replacing(self.path) as copy:
            copy.writelines(lines)
            shutil.copymode(self.path, copy.name)
            successor = _open_locked(Path(copy.name), self.name)
        self._file.close()
        self._file = successor


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[OutputFile | OutputStream]:
    with contextlib.ExitStack() as files:
        output: OutputFile | OutputStream
        try:
            if path is None or path == Path("-"):
                output = OutputStream(sys.stdout.buffer, "standard output")
            elif path.exists() and not path.is_file():
                output = OutputStream(files.enter_context(path.open("ab", buffering=0)), str(path))
            else:
                output = files.enter_context(contextlib.closing(OutputFile(path)))
        except OSError as error:
            raise InputError(f"cannot write the output to {path}: {error.strerror}") from None
        yield output


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the path's place whole or not at all, even in a power cut."""
    temporary = path.with_name(f".{path.name}.new")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _open_locked(path: Path, name: str) -> BinaryIO:
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(path.open("ab", buffering=0))
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file, path):  # else the job that had the lock replaced the file just now
                on_failure.pop_all()
                return file
    raise InputError(f"another job is writing {name}", "output_locked")


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _write_all(file: BinaryIO, line: bytes) -> None:
    while line:
        line = line[file.write(line) :]
    file.flush()


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has seen enough, which needs no message
    except OSError as error:
        raise StrataError(f"cannot write to {name}: {error.strerror}") from None
