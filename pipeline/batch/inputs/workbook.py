"""Reads records from an Excel workbook, one row at a time."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from strata.pipeline.batch.inputs.header import HEADER_ROWS, Header, Wanted, fields_of, find_header
from strata.pipeline.batch.records import Contents, Layout, Record, is_blank
from strata.shm.errors import InputError

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # how the format stores a control character
_ZERO_PADDED = re.compile(r"00+")  # the number format of postal codes and account numbers
_SHOWN_SHEETS = 20


def read_workbook(file: IO[bytes], wanted: Wanted) -> Contents:
    """Reads the worksheet that the job names, or else the only visible one with the needed columns."""
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it skips
    with _parsing():
        sheets = _open(file, data_only=True).worksheets
        found = []
        for sheet in sheets:
            if sheet.title == wanted.sheet if wanted.sheet else sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # some programs write a size that leaves rows out
                if header := find_header(list(itertools.islice(sheet.values, HEADER_ROWS)), wanted):
                    found.append((header, sheet))
    if wanted.sheet and wanted.sheet not in (sheet.title for sheet in sheets):
        raise InputError(f'it has no worksheet "{wanted.sheet}", only {_titles(sheets)}')
    if not found:
        return Layout("a workbook"), iter(())
    header, sheet = max(found, key=lambda pair: pair[0].fields)
    rivals = [other for its_header, other in found if its_header.fields == header.fields]
    if len(rivals) > 1 and (
        header.fields or not wanted.fields
    ):  # else the missing field is the better message
        raise InputError(
            f"the worksheets {_titles(rivals)} all fit the job; "
            f"""choose one, as in --set 'job.sheet="{sheet.title}"'"""
        )
    columns = header.columns(wanted)
    layout = Layout(f'the worksheet "{sheet.title}"', columns, needs_bom=True)
    return layout, _records(sheet, header, list(columns), _Formulas(file, sheet.title))


def _titles(sheets: list[Any]) -> str:
    return ", ".join(f'"{sheet.title}"' for sheet in sheets[:_SHOWN_SHEETS])


def _records(sheet: Any, header: Header, names: list[str], formulas: "_Formulas") -> Iterator[Record]:
    with _parsing():
        for number, cells in itertools.islice(enumerate(sheet.iter_rows(), start=1), header.index + 1, None):
            values = [_value(cell, formulas) for cell in cells]
            if not all(map(is_blank, values)) and not header.is_repeated_by(values):
                yield Record(number, fields_of(names, values))


def _value(cell: Any, formulas: "_Formulas") -> Any:
    if isinstance(cell.value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), cell.value).replace("\r\n", "\n")
    if cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n":
        return formulas.text(cell.row, cell.column)
    if type(cell.value) is int and cell.value >= 0 and _ZERO_PADDED.fullmatch(cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


class _Formulas:
    """The text of formulas without a result. openpyxl and pandas save any text that starts with = as one."""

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
