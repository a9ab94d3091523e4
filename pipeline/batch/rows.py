"""A row of a job, whatever kind of file it came from, and the checks that need no model."""

from typing import Any

import msgspec
import xxhash
from msgspec import Struct

from strata.pipeline.checking import convert
from strata.shm.errors import InputError
from strata.workers.request import SamplingParams

MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 64

Values = dict[str, Any]
Entry = tuple[int, Values | InputError]  # what a reader finds, with the line where it starts


class Broken(InputError):
    """A reader's error for a row whose id it knows."""

    def __init__(self, error: InputError, row_id: str) -> None:
        super().__init__(str(error), error.code)
        self.row_id = row_id


class Row(Struct, kw_only=True, omit_defaults=True):
    number: int  # from 1
    line: int
    id: str | int | None  # None if the row is broken and names no id
    hash: str = ""  # of all that decides the row's result
    prompt: Any = None
    options: Values = {}  # only what the row itself sets
    url: str | None = None  # in an OpenAI Batch file, where `options` is the body
    error: tuple[str, str] | None = None  # its code and message


class RowKeys(SamplingParams, frozen=True):
    id: str | int | None = None
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    raw: bool = False
    state_hash: bool = False


class _BatchKeys(Struct, forbid_unknown_fields=True):
    custom_id: str | None = None
    method: str = "POST"
    url: str | None = None
    body: Values | None = None


def too_large() -> InputError:
    return InputError(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters", "row_too_large")


def is_batch_request(values: Values) -> bool:
    return "custom_id" in values or ("url" in values and "body" in values)


def make_row(number: int, entry: Entry, openai: bool = False) -> Row:
    """Never raises: a fault goes into the row's `error`."""
    line, values = entry
    row = Row(number=number, line=line, id=None, url="" if openai else None)
    try:
        if isinstance(values, InputError):
            row.id = values.row_id if isinstance(values, Broken) else None
            raise values
        (_fill_from_batch_request if openai else _fill)(row, values)
        # The order of keys counts only inside values, where a template or a schema may follow it.
        content: object = (row.url, row.prompt, sorted(row.options.items()))
    except InputError as error:
        row.error = (error.code, str(error))
        content = (number, line, row.error)
    row.hash = xxhash.xxh3_64_hexdigest(msgspec.json.encode((row.id, content)))
    return row


def _fill(row: Row, values: Values) -> None:
    # A table that is saved as JSON has null in its empty cells, and 64.0 for 64 in their columns.
    values = {
        key: int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
        for key, value in values.items()
        if value is not None
    }
    if type(values.get("id")) in (str, int):
        row.id = values["id"]
    keys = convert(values, RowKeys)
    if (keys.prompt is None) == (keys.messages is None):
        raise InputError('a row needs either "prompt" or "messages"')
    prompt = keys.prompt if keys.messages is None else keys.messages
    if not prompt:
        raise InputError("the prompt is empty", "empty_prompt")
    row.id, row.prompt = row.number if keys.id is None else keys.id, prompt
    row.options = {key: getattr(keys, key) for key in values if key not in ("id", "prompt", "messages")}


def _fill_from_batch_request(row: Row, values: Values) -> None:
    if isinstance(values.get("custom_id"), str):
        row.id = values["custom_id"]
    keys = convert(values, _BatchKeys)
    if keys.custom_id is None or keys.url is None or keys.body is None:
        raise InputError('a row of an OpenAI Batch file needs "custom_id", "url" and "body"')
    if keys.method.upper() != "POST":
        raise InputError('method must be "POST"')
    row.url, row.options = keys.url, keys.body
