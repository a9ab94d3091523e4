"""Reads the prompt rows of a JSONL file, one at a time."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from strata.pipeline.checking import convert
from strata.pipeline.config import Sampling
from strata.shm.errors import InputError

MAX_LINE_CHARACTERS = 64 << 20


class Row(Struct, frozen=True, kw_only=True):
    id: str | int
    line: int
    prompt: str | list[int] | list[dict[str, Any]]
    options: dict[str, Any] = {}  # only what the row itself sets


class BadRow(Struct, frozen=True, kw_only=True):
    id: str | int
    line: int
    error: InputError


class _Keys(Sampling, frozen=True):
    id: str | int | None = None
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    raw: bool = False
    state_hash: bool = False


@contextlib.contextmanager
def open_rows(path: Path) -> Iterator[Iterator[Row | BadRow]]:
    """Refuses an unreadable, UTF-16 or empty file at once. A fault in a row becomes a BadRow."""
    try:
        binary = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read the prompts in {path}: {error.strerror}") from None
    with binary:
        head = binary.peek(2)[:2]
        if head in (b"\xff\xfe", b"\xfe\xff") or b"\0" in head:
            raise InputError(f"{path} is UTF-16 or UTF-32; save it as UTF-8")
        rows = _rows(io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape"))
        first = next(rows, None)
        if first is None:
            raise InputError(f"{path} holds no prompts")
        yield itertools.chain([first], rows)


def _rows(text: io.TextIOWrapper) -> Iterator[Row | BadRow]:
    numbers = itertools.count(1)
    for line_number, line in enumerate(_lines(text), start=1):
        if line is None or line.strip():
            yield _parse(line, next(numbers), line_number)


def _lines(text: io.TextIOWrapper) -> Iterator[str | None]:
    """None stands for a line that is too long."""
    while line := text.readline(MAX_LINE_CHARACTERS):
        too_long = len(line) == MAX_LINE_CHARACTERS and not line.endswith("\n")
        yield None if too_long else line
        while too_long and line and not line.endswith("\n"):
            line = text.readline(MAX_LINE_CHARACTERS)


def _parse(line: str | None, number: int, line_number: int) -> Row | BadRow:
    row_id: str | int = number
    try:
        values = _decode(line)
        if type(values.get("id")) in (str, int):
            row_id = values["id"]
        keys = convert(values, _Keys)
        prompt = keys.prompt if keys.messages is None else keys.messages
        if prompt is None or (keys.prompt is not None and keys.messages is not None):
            raise InputError('a row needs either "prompt" or "messages"')
    except InputError as error:
        return BadRow(id=row_id, line=line_number, error=error)
    options = {key: value for key, value in values.items() if key not in ("id", "prompt", "messages")}
    return Row(id=row_id, line=line_number, prompt=prompt, options=options)


def _decode(line: str | None) -> dict[str, Any]:
    if line is None:
        raise InputError(f"the line is longer than {MAX_LINE_CHARACTERS} characters", "row_too_large")
    try:
        values = msgspec.json.decode(line)
    except UnicodeError:
        raise InputError("the line is not UTF-8; save the file as UTF-8", "invalid_json") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"each line must be one JSON object: {error}", "invalid_json") from None
    if not isinstance(values, dict):
        raise InputError('each line must be one JSON object, such as {"prompt": "Hello"}', "invalid_json")
    return values
