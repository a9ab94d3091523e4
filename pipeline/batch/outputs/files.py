"""Writes files so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from strata.shm.errors import InputError, StrataError


def real_path(path: Path) -> Path:
    """With links followed. `Path.resolve` would raise a RuntimeError on a loop of links."""
    real = Path(os.path.realpath(path))
    if os.path.islink(real):  # noqa: PTH114  (never raises)
        raise InputError(f"{path} is a link that leads back to itself")
    return real


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the path's place whole or not at all, even in a power cut."""
    temporary = path.with_name(f".{path.name}.strata-new")  # a fixed name, so that kills leave at most one
    try:
        temporary.unlink(missing_ok=True)  # if it were a link, opening it would overwrite another file
        with temporary.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, temporary)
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


@contextlib.contextmanager
def writing(name: object) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader, such as `head`, has closed the pipe; that needs no message
    except OSError as error:
        raise StrataError(f"cannot write to {name}: {error.strerror or error}") from None


def write_all(file: BinaryIO, line: bytes) -> None:
    while line:
        line = line[file.write(line) :]
    file.flush()
