"""Finds the header of a CSV file or a worksheet, which may stand below a title."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from strata.pipeline.batch.records import as_text, is_blank, unique_name, variable_name
from strata.shm.errors import InputError

HEADER_ROWS = 20  # the header is one of the first so many rows
MAX_COLUMNS = 16384  # as in Excel


@dataclass(frozen=True)
class Wanted:
    """The column names by which a job recognizes its header."""

    fields: frozenset[str]  # what a prompt is made from
    keys: frozenset[str]  # what a row may set besides


@dataclass(frozen=True)
class Header:
    index: int  # among the rows, from 0
    headings: list[str]
    fields: int  # how many of the wanted fields it has
    keys: int  # and how many of the keys
    is_full_width: bool  # it has as many cells as most rows, unlike a title

    @property
    def rank(self) -> tuple[bool, int, bool]:
        return self.fields > 0, self.fields + self.keys, self.is_full_width

    def columns(self, wanted: Wanted) -> dict[str, str]:
        """The heading of each field. A column with no heading, or a repeated one, gets a field name too."""
        if len(self.headings) > MAX_COLUMNS:
            raise InputError(f"the header has more than {MAX_COLUMNS:,} columns")
        counts = Counter(map(variable_name, self.headings))
        if twice := sorted(name for name in wanted.fields | wanted.keys if counts[name] > 1):
            raise InputError(f'the header has the column "{twice[0]}" twice')
        taken: set[str] = set()
        numbered = enumerate(self.headings, start=1)
        return {unique_name(heading or f"column_{number}", taken): heading for number, heading in numbered}

    def is_repeated_by(self, cells: Sequence[Any]) -> bool:
        """As where two exports were joined."""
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
        headers.append(Header(index, headings, fields, keys, len(headings) >= usual_width > 1))
    return max(headers, key=lambda header: header.rank, default=None)


def _trimmed(cells: Sequence[Any]) -> Sequence[Any]:
    end = len(cells)
    while end and is_blank(cells[end - 1]):
        end -= 1
    return cells[:end]
