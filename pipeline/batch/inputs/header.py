"""Finds the header of a CSV file or a worksheet, which may stand below a title."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from strata.pipeline.batch.records import Fields, as_text, is_blank, key_name, unique_name, variable_name
from strata.shm.errors import InputError

HEADER_ROWS = 20  # the header is one of the first so many rows
MAX_COLUMNS = 16384  # as in Excel


@dataclass(frozen=True)
class Wanted:
    """What a job looks for in its input. It recognizes a header by the names of the fields and keys."""

    fields: frozenset[str]  # what a prompt is made from
    keys: frozenset[str]  # what a row may set besides
    sheet: str | None  # of a workbook


@dataclass(frozen=True)
class Header:
    index: int  # among the rows, from 0
    headings: list[str]
    fields: int  # how many of the wanted fields it has
    keys: int  # and how many of the keys
    is_wide: bool  # it spans over half of the columns, which a title does not

    @property
    def rank(self) -> tuple[int, ...]:
        """The highest is the best. Among equals the earliest wins, since the rows above it are skipped."""
        return self.fields > 0, self.fields + self.keys, self.is_wide, -self.index, len(self.headings)

    def columns(self, wanted: Wanted) -> dict[str, str]:
        """The heading of each field. A column with no heading, or a repeated one, gets a field name too."""
        if len(self.headings) > MAX_COLUMNS:
            raise InputError(f"the header has more than {MAX_COLUMNS:,} columns")
        # Beside "Discount", a column "Discount %" is no second `discount`.
        counts = dict(Counter(map(variable_name, self.headings))) | Counter(map(key_name, self.headings))
        if twice := sorted(name for name in wanted.fields | wanted.keys if counts.get(name, 0) > 1):
            raise InputError(f'the header has the column "{twice[0]}" twice')
        taken: set[str] = set()
        numbered = enumerate(self.headings, start=1)
        return {unique_name(heading or f"column_{number}", taken): heading for number, heading in numbered}

    def is_repeated_by(self, cells: Sequence[Any]) -> bool:
        """Whether this row is the header again, as in a file that joins two exports."""
        pairs = zip(cells, self.headings, strict=False)
        return len(cells) >= len(self.headings) > 1 and all(
            as_text(cell).strip().casefold() == heading.casefold() for cell, heading in pairs
        )


def find_header(rows: Sequence[Sequence[Any]], wanted: Wanted) -> Header | None:
    """The first row with the most wanted names. None if all rows are blank."""
    filled = [(index, cells) for index, cells in enumerate(rows) if not all(map(is_blank, cells))]
    widths = Counter(len(_trimmed(cells)) for _, cells in filled)
    usual_width = max(widths, key=lambda width: (widths[width], width), default=0)
    headers = []
    for index, cells in filled:
        headings = [as_text(cell).strip() for cell in _trimmed(cells)]
        names = set(map(variable_name, headings))
        fields = len(names & wanted.fields)
        keys = len(names & (wanted.keys - wanted.fields)) if fields else 0  # a data cell may be "N" too
        is_wide = usual_width > 1 and 2 * len(headings) > usual_width
        headers.append(Header(index, headings, fields, keys, is_wide))
    return max(headers, key=lambda header: header.rank, default=None)


def fields_of(names: list[str], cells: Sequence[Any]) -> Fields:
    """A row's fields. Cells to the right of the last heading, such as notes, count where they are filled."""
    fields = dict(itertools.zip_longest(names, cells[: len(names)]))
    beside = [(n, cell) for n, cell in enumerate(cells[len(names) :], len(names) + 1) if not is_blank(cell)]
    taken = {name.casefold() for name in names} if beside else set()
    return fields | {unique_name(f"column_{number}", taken): cell for number, cell in beside}


def _trimmed(cells: Sequence[Any]) -> Sequence[Any]:
    end = len(cells)
    while end and is_blank(cells[end - 1]):
        end -= 1
    return cells[:end]
