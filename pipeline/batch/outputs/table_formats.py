"""Writes a table as CSV, as an Excel workbook or as Parquet, in bounded memory."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, BinaryIO

from strata.pipeline.batch.outputs.table import Column, Table
from strata.pipeline.batch.records import as_text

MAX_WORKBOOK_ROWS = 1_048_575  # below the header

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[-+][\d .,]*([eE][-+]?\d+)?%?")
# An explicit formula, a call of a function, a DDE command, or a reference into another file.
_CAN_RUN = re.compile(r"^\s*=|[^\W\d][\d.]*\s*\(|\||['\]]!")
_CELL_CHARACTERS = 32_767  # Excel's limit, in UTF-16 units
_CUT_CHARACTERS = 16_000  # within that limit, whatever the characters
_EXCEL_DIGITS = 15
_EXCEL_FIRST_YEAR = 1900
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_GROUP_ROWS, _GROUP_CHARACTERS = 8192, 8 << 20


def _write_csv(table: Table, file: BinaryIO, delimiter: str | None = None) -> None:
    text = io.TextIOWrapper(file, "utf-8-sig" if table.layout.needs_bom else "utf-8", newline="")
    try:
        writer = csv.writer(text, delimiter=delimiter or table.layout.delimiter)
        from_input = [column.is_input for column in table.columns]
        writer.writerow(map(_csv_cell, (column.heading for column in table.columns), from_input))
        writer.writerows(map(_csv_cell, row, from_input) for row in table.rows())
    finally:
        text.detach()


def _csv_cell(value: object, is_input: bool) -> str:
    """A spreadsheet takes a CSV cell for a formula by its first character, unless ' precedes it."""
    text = as_text(value)
    if not text.startswith(_FORMULA_STARTS) or _SIGNED_NUMBER.fullmatch(text):
        return text
    # The user's own phone numbers, @names and dashes come back unchanged, since they can run nothing.
    return text if is_input and not _CAN_RUN.search(text) else f"'{text}"


def _write_workbook(table: Table, file: BinaryIO) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"

    def cell(value: Any) -> Any:
        if value is None or _has_excel_type(value):
            return value
        text = _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value))
        if len(text) <= _CELL_CHARACTERS and not text.startswith((*_FORMULA_STARTS, "#")):
            return text or None
        literal = WriteOnlyCell(sheet)
        literal._value, literal.data_type = text, "s"  # `value` would make a formula, or cut off escapes
        literal.quotePrefix = True  # so that it stays text when someone edits it
        return literal

    widths = [
        math.ceil(c.longest / _CUT_CHARACTERS) if c.longest > _CELL_CHARACTERS else 1 for c in table.columns
    ]
    headings = zip(table.columns, widths, strict=True)
    sheet.append([cell(f"{c.heading} ({n + 1})" if n else c.heading) for c, w in headings for n in range(w)])
    for row in table.rows():
        sheet.append([cell(value) for value in _spread(row, widths)])
    book.save(file)


def _has_excel_type(value: object) -> bool:
    """Whether Excel can hold the value as a number or a date. Any other is written as text."""
    if isinstance(value, Decimal):
        return (
            len(as_text(value).replace(".", "").strip("-0")) <= _EXCEL_DIGITS
            and abs(value) < 10**_EXCEL_DIGITS
        )
    if isinstance(value, int | float):
        return bool(abs(value) < 10**_EXCEL_DIGITS)
    if isinstance(value, date) and value.year < _EXCEL_FIRST_YEAR:
        return False
    return isinstance(value, date | time | timedelta) and getattr(value, "tzinfo", None) is None


def _spread(row: list[Any], widths: list[int]) -> Iterator[Any]:
    """A text that is too long for a cell goes on in the next ones."""
    for value, width in zip(row, widths, strict=True):
        if width == 1:
            yield value
        else:
            text = as_text(value)
            yield from (text[n * _CUT_CHARACTERS : (n + 1) * _CUT_CHARACTERS] for n in range(width))


def _write_parquet(table: Table, file: BinaryIO) -> None:
    import pyarrow
    import pyarrow.parquet

    schema = pyarrow.schema([(column.name, _arrow_type(column)) for column in table.columns])
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for rows in _row_groups(table):
            arrays = []
            for values, field in zip(zip(*rows, strict=True), schema, strict=True):
                if field.type == pyarrow.string():
                    values = tuple(None if value is None else as_text(value) for value in values)
                elif field.type == pyarrow.float64():
                    values = tuple(None if value is None else float(value) for value in values)
                arrays.append(pyarrow.array(values, field.type))
            writer.write_batch(pyarrow.record_batch(arrays, schema=schema))


def _arrow_type(column: Column) -> Any:
    """A column of mixed types is text, with lists and objects as JSON."""
    import pyarrow

    if column.arrow_type is not None and not isinstance(column.arrow_type, pyarrow.BaseExtensionType):
        return column.arrow_type
    if column.types == {int, float}:
        return pyarrow.float64()
    types = {
        bool: pyarrow.bool_(),
        int: pyarrow.int64(),
        float: pyarrow.float64(),
        datetime: pyarrow.timestamp("us"),
    }
    return (
        types.get(next(iter(column.types)), pyarrow.string()) if len(column.types) == 1 else pyarrow.string()
    )


def _row_groups(table: Table) -> Iterator[list[list[Any]]]:
    rows, characters = [], 0
    for row in table.rows():
        rows.append(row)
        characters += sum(len(value) for value in row if isinstance(value, str | bytes | list))
        if len(rows) >= _GROUP_ROWS or characters >= _GROUP_CHARACTERS:
            yield rows
            rows, characters = [], 0
    if rows:
        yield rows


WRITERS: dict[str, Callable[[Table, BinaryIO], None]] = {
    ".csv": _write_csv,
    ".tsv": partial(_write_csv, delimiter="\t"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
