"""Reads records from an Excel workbook, one row at a time."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from strata.pipeline.batch.inputs.header import HEADER_ROWS, Header, Wanted, find_header
from strata.pipeline.batch.records import Contents, Layout, Record, is_blank, unique_name
from strata.shm.errors import InputError

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # how the format stores a control character


def read_workbook(file: IO[bytes], wanted: Wanted) -> Contents:
    """Reads the visible worksheet with the best header, or the first of several."""
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it skips
    with _parsing():
        sheets = [sheet for sheet in _open(file, data_only=True).worksheets if sheet.sheet_state == "visible"]
        found = []
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs write a size that leaves rows out
            if header := find_header(list(itertools.islice(sheet.values, HEADER_ROWS)), wanted):
                found.append((header, sheet))
    if not found:
        return Layout("a workbook"), iter(())
    header, sheet = max(found, key=lambda pair: pair[0].fields)
    columns = header.columns(wanted)
    others = f", one of {len(found)}" if len(found) > 1 else ""
    layout = Layout(f'the worksheet "{sheet.title}"{others}', columns, needs_bom=True)
    return layout, _records(sheet, header, list(columns), _Formulas(file, sheet.title))


def _records(sheet: Any, header: Header, names: list[str], formulas: "_Formulas") -> Iterator[Record]:
    taken, width = {name.casefold() for name in names}, len(names)
    with _parsing():
        for number, cells in itertools.islice(enumerate(sheet.iter_rows(), start=1), header.index + 1, None):
            values = [_value(cell, formulas) for cell in cells]
            if all(map(is_blank, values)) or header.is_repeated_by(values):
                continue
            while len(names) < len(values):
                names.append(unique_name(f"column_{len(names) + 1}", taken))
            fields = dict(itertools.zip_longest(names[:width], values[:width]))
            beside = zip(names[width:], values[width:], strict=False)
            fields.update((name, value) for name, value in beside if value is not None)
            yield Record(number, fields)


def _value(cell: Any, formulas: "_Formulas") -> Any:
    if isinstance(cell.value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), cell.value).replace("\r\n", "\n")
    if cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n":
        return formulas.text(cell.row, cell.column)
    return cell.value


class _Formulas:
    """The text of formulas that have no stored value. Scripts save any text that starts with = so."""

    def __init__(self, file: IO[bytes], title: str) -> None:
        self._rows = self._read(file, title)  # only started if a cell needs it
        self._number, self._cells = 0, tuple[Any, ...]()

    def text(self, row: int, column: int) -> str | None:
        while self._number < row:
            self._number, self._cells = self._number + 1, next(self._rows)
        formula = self._cells[column - 1]
        return None if formula is None else str(getattr(formula, "text", formula))  # an array's is an object

    @staticmethod
    def _read(file: IO[bytes], title: str) -> Iterator[tuple[Any, ...]]:
        sheet = _open(file, data_only=False)[title]
        sheet.reset_dimensions()
        yield from sheet.values


def _open(file: IO[bytes], data_only: bool) -> Any:
    return openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl lets any error of its zip, XML and number parsers through
        raise InputError(f"the workbook is damaged: {error}") from None
