"""Turns a file's bytes into text and lines, in bounded memory."""

import codecs
import io
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from strata.pipeline.batch import rows
from strata.shm.errors import InputError

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it into standard input and use --prompts -",
    b"PAR1": "a Parquet file; save it as JSON Lines",
    b"{\\rtf": "rich text; save it as plain text",
    b"%PDF-": "a PDF; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}


def decoded(binary: BinaryIO) -> TextIO:
    """UTF-8, or what a BOM says. Bytes that do not fit become lone surrogates, for `check_unicode`."""
    head = binary.read(4096)
    binary.seek(0)
    for magic, problem in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"the file is {problem}")
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return io.TextIOWrapper(binary, "utf-32", "surrogatepass")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(binary, "utf-16", "surrogatepass")
    if head.count(0) > len(head) // 64:
        raise InputError("the file is UTF-16 without a BOM, or is not text; save it as UTF-8")
    return io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape")


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the row is not UTF-8; save the file as UTF-8", "invalid_encoding") from None


def lines(text: TextIO) -> Iterator[str | None]:
    """None stands for a line that is too long. Only CR and LF end a line."""
    limit = rows.MAX_ROW_CHARACTERS + 1
    while line := text.readline(limit):
        too_long = len(line) == limit and not line.endswith("\n")
        yield None if too_long else line.lstrip("\ufeff")  # files that were joined keep their BOMs
        while too_long and line and not line.endswith("\n"):
            line = text.readline(limit)


def is_blank(line: str) -> bool:
    return not line.strip().strip("\x1a\u200b")  # DOS ends a file with the first of these


def prompt_entry(line: int, prompt: str | None) -> rows.Entry:
    try:
        if prompt is None:
            raise rows.too_large()
        check_unicode(prompt)
    except InputError as error:
        return line, error
    return line, {"prompt": prompt}


def read_plain(text: TextIO) -> Iterator[rows.Entry]:
    for number, line in enumerate(lines(text), start=1):
        if line is None or not is_blank(line):
            yield prompt_entry(number, line and line.strip())
