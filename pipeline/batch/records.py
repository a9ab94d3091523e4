"""Records: what a job's input holds, before it is known which fields make the prompt."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from strata.shm.errors import InputError

MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 64

Fields = dict[str, Any]


class Record(Struct):
    line: int  # where it starts; in a workbook or a Parquet file, its row
    fields: Fields
    error: tuple[str, str] | None = None  # the code and message, if it could not be read or rendered
    prompt: str | None = None  # as the job's template made it

    @classmethod
    def broken(cls, line: int, error: InputError, fields: Fields | None = None) -> "Record":
        return cls(line, fields or {}, (error.code, str(error)))


@dataclass(frozen=True)
class Layout:
    """How an input file is laid out. An output table keeps as much of it as its format can."""

    format: str
    columns: dict[str, str] | None = None  # in a table: the heading of each field
    delimiter: str = ","
    needs_bom: bool = False  # its owner probably uses Excel, which misreads UTF-8 without a BOM
    arrow_types: dict[str, Any] = field(default_factory=dict)


Contents = tuple[Layout, Iterator[Record]]


def too_large() -> InputError:
    return InputError(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters", "row_too_large")


def key_name(heading: str) -> str:
    """The row key that a heading spells: "Max Tokens" is max_tokens."""
    words = re.findall(r"[^\s_\u200b\ufeff*:-]+", unicodedata.normalize("NFKC", heading[:200]).casefold())
    return "_".join(words)


def variable_name(heading: str) -> str:
    """The template variable that a heading spells: "Price (EUR)" is price_eur."""
    # Letters, marks and numbers stay. A regular expression's \w lacks the marks, such as Hindi's vowels.
    return "_".join(
        "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in key_name(heading)).split()
    )


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip().strip("\x1a\u200b")  # DOS's end of file, and the zero-width space
    return value is None or (isinstance(value, float) and math.isnan(value))


def whole(value: Any) -> Any:
    """64.0 as 64. Spreadsheets and data frames turn whole numbers into floats."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def as_text(value: object) -> str:
    """A value as a CSV file would hold it, so that it reads the same from every format."""
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, bool | dict | list | tuple):
        return msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=0).decode()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime) and value.time() == time() and value.tzinfo is None:
        return date.isoformat(value)  # a spreadsheet stores a date as its midnight
    if isinstance(value, Decimal):
        return f"{value:f}"  # `str` writes a zero with many places as 0E-10
    return str(whole(value))


def unique_name(name: str, taken: set[str]) -> str:
    """The name, or else name_2, name_3 and so on. Adds it to `taken`, which ignores letter case."""
    unique, number = name, 1
    while unique.casefold() in taken:
        unique = f"{name}_{(number := number + 1)}"
    taken.add(unique.casefold())
    return unique
