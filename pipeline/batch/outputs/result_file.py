"""Where result rows go as they finish: a file that one job owns and can resume, or a stream."""

import codecs
import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from strata.pipeline.batch.outputs.files import real_path, replacing, write_all, writing
from strata.pipeline.batch.outputs.result_rows import Outcome, Written, read_line
from strata.shm.errors import InputError, StrataError

_SYNC_S = 1.0  # a row is safe from a kill once it is written, and from a power cut once it is synced
_QUIET_S = 0.2  # an editor has finished saving if the file stays the same for so long
_QUIET_TRIES = 50
_ROW_START = b'{"id":'
_HOLE = bytes(16)  # a power cut leaves zeros where rows were not synced; no encoding of text has so many


class ResultStream:
    """Standard output, a pipe or a device. Nothing can be resumed here, so rows keep the input's order."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.is_terminal = stream.isatty()  # where a progress bar would overwrite rows
        self._stream = stream
        self._name = name
        self._early: dict[int, bytes] = {}
        self._next = 1

    def append(self, outcome: Outcome) -> None:
        self._early[outcome.number] = outcome.line
        with writing(self._name):
            while line := self._early.pop(self._next, None):
                write_all(self._stream, line)
                self._next += 1


class Line(NamedTuple):
    number: int
    offset: int
    length: int
    row: Written | None  # None for a write that a crash left unfinished


class ResultFile:
    """The lock is the kernel's, on the file itself: it holds under any name and ends with the process."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = real_path(path)
        self._is_new = not self.path.exists()
        self._file = _open_locked(self.path, self.name)
        self._last: Line | None = None
        # The inode and size that the path has if a row can be appended without reading the file first.
        self._expected: tuple[int, int] | None = (os.fstat(self._file.fileno()).st_ino, 0)
        self._synced = time.monotonic()

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def lines(self) -> Iterator[Line]:
        """Reads the file that is at the path now. Refuses a line that the job cannot have written."""
        with writing(self.name):
            if not _is_at(self._file, self.path):
                self._adopt(_open_locked(self.path, self.name))
            offset, text = 0, b"\n"
            for number, text in enumerate(self._raw_lines(), start=1):
                start = len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8) else 0
                if text[start:].strip():
                    self._last = Line(
                        number, offset + start, len(text) - start, self._parse(number, text[start:])
                    )
                    yield self._last
                offset += len(text)
            is_ready = text.endswith(b"\n")
            self._expected = (os.fstat(self._file.fileno()).st_ino, offset) if is_ready else None

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)

    def drop(self, numbers: set[int]) -> None:
        """Removes lines, just after `lines` has given their numbers."""
        with writing(self.name):
            if self._last and numbers == {self._last.number}:  # needs no room on a full disk
                self._file.truncate(self._last.offset)
            elif numbers:
                with replacing(self.path) as copy:
                    copy.writelines(text for n, text in enumerate(self._raw_lines(), 1) if n not in numbers)
                    successor = _open_locked(Path(copy.name), self.name)
                self._adopt(successor)

    def clear(self) -> None:
        with writing(self.name):
            self._file.truncate(0)

    def move(self, path: Path) -> None:
        with writing(path):
            self.path, self.name = self.path.rename(path), str(path)

    def append(self, outcome: Outcome) -> None:
        with writing(self.name):
            if (found := self._at_path()) != self._expected:
                found = self._follow_edit()
            write_all(self._file, outcome.line)
        self._expected = (found[0], found[1] + len(outcome.line))
        if time.monotonic() - self._synced > _SYNC_S:
            self.sync()

    def sync(self) -> None:
        with writing(self.name):
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_new and not self.size and _is_at(self._file, self.path):
                self.path.unlink()
            self._file.close()

    def _follow_edit(self) -> tuple[int, int]:
        """Goes on in the file that someone has just saved. Rows that it lacks run again at the job's end."""
        for _ in range(_QUIET_TRIES):
            before = self._at_path()
            time.sleep(_QUIET_S)
            if self._at_path() == before:
                break
        try:
            self.drop({line.number for line in self.lines() if line.row is None})
        except InputError as error:
            raise StrataError(f"the output was changed while the job ran: {error}") from None
        if self.size and self.read(self.size - 1, 1) != b"\n":  # as some editors save it
            write_all(self._file, b"\n")
        return _identity(os.fstat(self._file.fileno()))

    def _at_path(self) -> tuple[int, int]:
        try:
            return _identity(self.path.stat())
        except FileNotFoundError:
            return (-1, 0)

    def _raw_lines(self) -> Iterator[bytes]:
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            yield from reader

    def _parse(self, number: int, text: bytes) -> Written | None:
        try:
            return read_line(text)
        except (ValueError, RecursionError) as error:
            if _HOLE in text or _is_torn(text):
                return None
            remedy = "save it as UTF-8" if b"\0" in text else "keep one row on each line, or delete that line"
            raise InputError(
                f"line {number} of {self.name} is not a result row ({error}); {remedy}"
            ) from None

    def _adopt(self, file: BinaryIO) -> None:
        self._file.close()
        self._file = file


def _is_torn(text: bytes) -> bool:
    """Whether this is the start of a row: well-formed JSON as far as it goes, at the end of the file."""
    text = text.rstrip(b"\0")
    if text.endswith(b"\n") or not _ROW_START.startswith(text[: len(_ROW_START)]):
        return False
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        # A number that ends at its sign, point or exponent is reported as invalid.
        return "truncated" in str(error) or text.endswith((b"-", b"+", b".", b"e"))
    return False


def _open_locked(path: Path, name: str) -> BinaryIO:
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(path.open("a+b", buffering=0))
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file, path):  # else the job that had the lock replaced the file just now
                on_failure.pop_all()
                return file
    raise InputError(f"another job is writing {name}", "output_locked")


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_size
