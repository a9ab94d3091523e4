"""Reads records from CSV and TSV, as spreadsheets save them."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from strata.pipeline.batch.inputs.header import HEADER_ROWS, Header, Wanted, fields_of, find_header
from strata.pipeline.batch.inputs.text import check_text, lines
from strata.pipeline.batch.records import MAX_ROW_CHARACTERS, Contents, Layout, Record, is_blank, too_large
from strata.shm.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column, where a comma is text


@dataclass(frozen=True)
class Dialect:
    header: Header
    delimiter: str
    header_lines: int  # the lines up to the header's end
    width: int  # the header's cells, with any empty ones at its end


def find_dialect(head: str, wanted: Wanted) -> Dialect | None:
    """Tries each delimiter on the start of the file, and takes the one that gives the best header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    dialects = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        rows, ends = [], []
        with contextlib.suppress(csv.Error):
            for cells in itertools.islice(reader, HEADER_ROWS):
                rows.append(cells)
                ends.append(reader.line_num)
        if header := find_header(rows, wanted):
            width = len(rows[header.index])
            dialects.append(
                Dialect(header, delimiter if width > 1 else _NO_DELIMITER, ends[header.index], width)
            )
    return max(dialects, key=lambda dialect: dialect.header.rank, default=None)


def read_csv(text: TextIO, dialect: Dialect, wanted: Wanted) -> Contents:
    check_text("".join(dialect.header.headings), f"line {dialect.header_lines}")
    columns = dialect.header.columns(wanted)
    delimiter = dialect.delimiter if dialect.delimiter in ",;" else ","
    below_title = f" with its header on line {dialect.header_lines}" if dialect.header.index else ""
    layout = Layout(f"a table{below_title}", columns, delimiter, needs_bom=text.encoding != "utf-8")
    return layout, _records(text, dialect, list(columns))


def _records(text: TextIO, dialect: Dialect, names: list[str]) -> Iterator[Record]:
    source = _Lines(itertools.islice(lines(text), dialect.header_lines, None))
    reader = csv.reader(source, delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = dialect.header_lines + source.start_row()
        try:
            cells = next(reader, None)
        except (csv.Error, InputError) as error:
            if source.row_lines > 1:  # the rows that follow may have been taken for this one's text
                raise InputError(f"the quote that opens on line {line} is not closed: {error}") from None
            if isinstance(error, InputError):
                yield Record.broken(line, error)
                continue
            check_text(source.last, f"line {line}")
            problem = InputError(f'{error}; put the cell in quotes, and write each quote inside it as ""')
            yield Record.broken(line, problem, {names[0]: source.last.rstrip("\n")})
            continue
        if cells is None:
            return
        if not all(map(is_blank, cells)) and not dialect.header.is_repeated_by(cells):
            yield _record(line, names, cells, dialect)


def _record(line: int, names: list[str], cells: list[str], dialect: Dialect) -> Record:
    check_text("".join(cells), f"line {line}")
    width, delimiter = dialect.width, dialect.delimiter
    if all(map(is_blank, cells[width:])):
        return Record(line, fields_of(names, cells + [""] * (len(names) - len(cells))))
    # The last column takes the surplus, so that an output table loses nothing.
    fields = fields_of(names, [*cells[: width - 1], delimiter.join(cells[width - 1 :])])
    problem = (
        f"the row has more cells than the header's {width}; put a cell that holds {delimiter!r} in quotes"
    )
    return Record.broken(line, InputError(problem), fields)


class _Lines:
    """Feeds the CSV reader, and stops it when one row passes the limit."""

    def __init__(self, source: Iterator[str | None]) -> None:
        self.row_lines = 0
        self.last = ""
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
        if line is None or self._row_characters > MAX_ROW_CHARACTERS + 1:
            raise too_large()
        self.last = line
        return line
