"""Reads records from JSON Lines and JSON documents. A broken one does not affect its neighbours."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from strata.pipeline.batch.inputs.text import check_text, lines
from strata.pipeline.batch.records import MAX_NESTING, MAX_ROW_CHARACTERS, Fields, Record, is_blank, too_large
from strata.shm.errors import InputError

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # Python and pandas write NaN for an empty cell
_CHUNK_CHARACTERS = 1 << 16
# Skips a string in one match if it ends in this chunk. Otherwise matches its opening quote.
_OUTSIDE_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|["\[\]{},\n]')
_INSIDE_STRING = re.compile(r'\\.|["\n]')


def read_lines(text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(lines(text), start=1):
        if line is None or not is_blank(line):
            yield _record(number, line)


def read_document(text: TextIO) -> Iterator[Record]:
    """The items of an array, or objects that follow each other over any number of lines."""
    for line, item in _items(text):
        yield _record(line, item)


def _record(line: int, source: str | None) -> Record:
    try:
        return Record(line, _decode(source))
    except InputError as error:
        return Record.broken(line, error)


def _decode(source: str | None) -> Fields:
    if source is None:
        raise too_large()
    check_text(source, "the row")
    too_deep = f"the row is nested more than {MAX_NESTING} levels deep"
    try:
        value = _DECODER.decode(source.strip().removesuffix(","))
        if "\\ud" in source or "\\uD" in source:
            msgspec.json.encode(value)  # refuses half of a surrogate pair
    except ValueError as error:
        raise InputError(
            f"the row is not valid JSON: {getattr(error, 'msg', error)}", "invalid_json"
        ) from None
    except RecursionError:
        raise InputError(too_deep, "row_too_deep") from None
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise InputError('a row must be a JSON object, such as {"prompt": "Hello"}', "invalid_json")
    if _is_by_columns(value):
        raise InputError(
            'this is a table by columns; save it by rows, in pandas with orient="records"', "invalid_json"
        )
    if source.count("[") + source.count("{") > MAX_NESTING and _is_too_deep(value):
        raise InputError(too_deep, "row_too_deep")
    return value


def _is_by_columns(fields: Fields) -> bool:
    """As pandas writes JSON by default: {"body": {"0": ..., "1": ...}, ...}."""
    return bool(fields) and all(
        isinstance(column, dict) and column and all(map(str.isdecimal, column)) for column in fields.values()
    )


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


class _Item:
    """The text of one row while it is collected. Past the limit, only its length is kept."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._length = 0

    def add(self, part: str) -> None:
        part = part if self._length else part.lstrip()
        self._length += len(part)
        if part and self._length <= MAX_ROW_CHARACTERS:
            self._parts.append(part)

    def finish(self, line: int) -> Iterator[tuple[int, str | None]]:
        source = "".join(self._parts) if self._length <= MAX_ROW_CHARACTERS else None
        self._parts, self._length = [], 0
        if source is None or not is_blank(source):
            yield line, source


def _items(text: TextIO) -> Iterator[tuple[int, str | None]]:
    """Cuts a document at its brackets and commas. JSON parsers would hold it whole, or stop at a bad row."""
    item, line, first_line = _Item(), 1, 0
    depth, in_array, in_string = 0, False, False  # the depth is that inside the row
    for chunk in _chunks(text):
        start = position = 0
        while match := (_INSIDE_STRING if in_string else _OUTSIDE_STRING).search(chunk, position):
            mark, position = match[0][0], match.end()
            if mark == "\n":
                if in_string:
                    raise InputError(
                        f"line {line} has a string that is not closed; write a line break as \\n"
                    )
                line += 1
            elif depth == 0 and not in_string and mark in (",]" if in_array else ",["):
                item.add(chunk[start : match.start()])
                yield from item.finish(first_line or line)
                start, first_line, in_array = position, 0, in_array != (mark != ",")
            else:
                first_line = first_line or line
                in_string ^= match[0] == '"'
                depth += (mark in "[{") - (mark in "]}")
                if depth < 0:
                    raise InputError(f"line {line} has a {mark} that closes nothing")
                if depth == 0 and mark in "]}":
                    item.add(chunk[start:position])
                    yield from item.finish(first_line)
                    start, first_line = position, 0
        item.add(chunk[start:])
    if depth or in_string or in_array:
        what = f"the row that starts on line {first_line}" if depth or in_string else "the array"
        raise InputError(f"{what} is never closed; the file may be cut short")
    yield from item.finish(first_line or line)


def _chunks(text: TextIO) -> Iterator[str]:
    """No chunk ends between a backslash and the character that it escapes."""
    while chunk := text.read(_CHUNK_CHARACTERS):
        yield chunk + text.read((len(chunk) - len(chunk.rstrip("\\"))) % 2)
