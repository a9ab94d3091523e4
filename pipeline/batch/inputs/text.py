"""Reads a file as text and as lines, in bounded memory."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, TextIO

from strata.pipeline.batch.records import MAX_ROW_CHARACTERS, Record, is_blank, too_large
from strata.shm.errors import InputError

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def decoded(binary: IO[bytes], encoding: str | None = None) -> TextIO:
    """UTF-8, 16 or 32, unless an encoding is given. Bad bytes are left for `check_text` to find."""
    buffered = io.BufferedReader(binary)  # type: ignore[type-var]
    return io.TextIOWrapper(buffered, encoding or json.detect_encoding(buffered.peek(4)), "surrogateescape")


def check_text(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f'{where} is not UTF-8 text. If Excel saved it in a Windows code page, save it as "CSV UTF-8" '
            "or .xlsx, or name the right code page, as in --set job.encoding=cp1252",
            "invalid_encoding",
        ) from None


def refuse_binary(head: str) -> None:
    """An image or an archive would otherwise be answered line by line. Text has few control characters."""
    if len(_CONTROL.findall(head)) > max(1, len(head) // 32):
        raise InputError("the file is not text, nor any other format that a job reads")


def read_text(binary: IO[bytes], name: object) -> str:
    """The whole of a small file, such as a template."""
    try:
        text = decoded(binary).read(MAX_ROW_CHARACTERS + 1)
        text.encode()
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(f"{name} is longer than {MAX_ROW_CHARACTERS:,} characters")
    return text


def lines(text: TextIO) -> Iterator[str | None]:
    """None stands for a line that is too long. Only CR and LF end a line."""
    limit = MAX_ROW_CHARACTERS + 1
    while line := text.readline(limit):
        too_long = len(line) == limit and not line.endswith("\n")
        yield None if too_long else line.lstrip("\ufeff")  # files that were joined keep their BOMs
        while too_long and line and not line.endswith("\n"):
            line = text.readline(limit)


def read_plain(text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(lines(text), start=1):
        if line is None:
            yield Record.broken(number, too_large())
        elif not is_blank(line):
            check_text(line, f"line {number}")
            yield Record(number, {"prompt": line.strip()})
