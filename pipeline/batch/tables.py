"""Reads rows from CSV and TSV, as spreadsheets save them."""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

import msgspec

from strata.pipeline.batch import rows
from strata.pipeline.batch.text import check_unicode, is_blank, lines
from strata.shm.errors import InputError

HEADER_LINES = 20  # the header is one of the first so many

_NO_DELIMITER = "\x1f"  # for a table of one column, where a comma is text
_COLUMNS = {*rows.RowKeys.__struct_fields__, "system"}
_TEXT_COLUMNS = ("id", "prompt", "system")
_FRACTIONS = {field.name for field in msgspec.structs.fields(rows.RowKeys) if type(field.default) is float}
_FRACTION = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?")
_WHOLE = re.compile(r"([-+]?\d{1,30})([.,]00?)?")  # 64.0 is 64, but 1.000 may be a thousand


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]

    @property
    def ignored(self) -> list[str]:
        return [name for name in self.names if name and name not in _COLUMNS]


def find_header(head: list[str]) -> Header | None:
    """The line and the delimiter that give the most known columns, `prompt` among them."""
    headers = []
    for (number, line), delimiter in itertools.product(enumerate(head[:HEADER_LINES], start=1), ",;\t|"):
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if "prompt" in (names := [_column_name(cell) for cell in cells]):
                headers.append(Header(number, delimiter if len(names) > 1 else _NO_DELIMITER, names))
    return max(headers, key=lambda header: len(_COLUMNS.intersection(header.names)), default=None)


def read_table(text: TextIO, header: Header) -> Iterator[rows.Entry]:
    if twice := [name for name in _COLUMNS if header.names.count(name) > 1]:
        raise InputError(f'the header on line {header.line} has the column "{twice[0]}" twice')
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_CHARACTERS + 1))
    source = _Lines(itertools.islice(lines(text), header.line, None))
    records = csv.reader(source, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header.line + source.start_row()
        try:
            if (cells := next(records, None)) is None:
                return
            if not all(map(is_blank, cells)) and not _repeats(header, cells):
                yield line, _values(header, cells)
        except (csv.Error, InputError) as error:
            if source.row_lines > 1 and (isinstance(error, csv.Error) or error.code == "row_too_large"):
                # The rows that follow may have been taken for this one's text.
                raise InputError(f"the quote that opens on line {line} is not closed: {error}") from None
            quoting = 'put the cell in quotes, and write each quote inside it as ""'
            yield line, error if isinstance(error, InputError) else InputError(f"{error}; {quoting}")


class _Lines:
    """Feeds the CSV reader, and stops it when one row passes the limit."""

    def __init__(self, source: Iterator[str | None]) -> None:
        self.row_lines = 0
        self._source = source
        self._lines_before = self._row_characters = 0

    def start_row(self) -> int:
        self._lines_before += self.row_lines
        self.row_lines = self._row_characters = 0
        return self._lines_before + 1

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = next(self._source)
        self.row_lines += 1
        self._row_characters += len(line or "")
        if line is None or self._row_characters > rows.MAX_ROW_CHARACTERS + 1:
            raise rows.too_large()
        return line


def _column_name(cell: str) -> str:
    words = re.findall(r"[^\s_\u200b\ufeff*:-]+", unicodedata.normalize("NFKC", cell[:200]).casefold())
    return "_".join(words)


def _repeats(header: Header, cells: list[str]) -> bool:
    """As where two exports were joined."""
    pairs = zip(cells, header.names, strict=False)
    return len(cells) == len(header.names) > 1 and all(_column_name(cell) == name for cell, name in pairs)


def _values(header: Header, cells: list[str]) -> rows.Values:
    check_unicode("".join(cells))
    named = itertools.zip_longest(header.names, cells, fillvalue="")
    filled = [(name, cell) for name, cell in named if not is_blank(cell)]
    last_named = max(index for index, name in enumerate(header.names) if name)
    if not all(map(is_blank, cells[last_named + 1 :])):
        raise InputError(
            f"the row has more cells than the header's {last_named + 1}; "
            f"put a cell that holds {header.delimiter!r} in quotes"
        )
    values = {name: _typed(name, cell) for name, cell in filled if name in _COLUMNS}
    if "prompt" in values and "system" in values:
        roles = {"system": values.pop("system"), "user": values.pop("prompt")}
        values["messages"] = [{"role": role, "content": content} for role, content in roles.items()]
    elif "messages" not in values and "prompt" not in values:
        values.pop("system", None)
        values["prompt"] = ""
    return values


def _typed(name: str, cell: str) -> object:
    """A cell that fits no type stays text, which the row's check then names."""
    if name in _TEXT_COLUMNS:
        return cell.strip() if name == "id" else cell
    word = cell.strip()
    if word.startswith(("[", "{")):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(word)
    if name == "stop":
        return cell
    if name in _FRACTIONS and _FRACTION.fullmatch(word):
        return float(word.replace(",", "."))
    if whole := _WHOLE.fullmatch(word):
        return int(whole[1])
    return {"true": True, "false": False}.get(word.lower(), word)
