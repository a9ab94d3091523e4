"""Joins the input's records with their results, as the rows of an output table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from strata.pipeline.batch.index import Answered, Index
from strata.pipeline.batch.records import Fields, as_text, unique_name

MAX_SCHEMA_COLUMNS = 1000  # a schema may allow any keys; further ones are only in the answer's own column

_INPUT, _SCHEMA, _RESULT = range(3)
_BEFORE_SCHEMA = ("sample", "answer")
_AFTER_SCHEMA = ("reasoning", "tool_calls", "finish_reason", "error")


@dataclass
class Column:
    heading: str  # as the input has it, so perhaps empty or repeated
    name: str  # unique
    types: set[type] = field(default_factory=set)  # of its values; `object` stands for a huge integer
    longest: int = 0  # in UTF-16 units, as Excel counts
    is_input: bool = False
    arrow_type: Any = None  # if the input is Parquet


class _Error(Struct):
    message: str


class _Result(Struct):
    sample: int | None = None
    text: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None
    finish_reason: str | None = None
    error: _Error | None = None
    response: Any = None  # in the results of an OpenAI Batch file


_decode_result = msgspec.json.Decoder(_Result, strict=False).decode


class Table:
    """Reads the rows twice, since the columns and their types must be known before the first is written."""

    def __init__(self, index: Index, read: Callable[[int, int], bytes]) -> None:
        self.layout = index.layout
        self._index = index
        self._read = read
        declared = index.maker.task.options.get("schema", {}).get("properties")
        self._groups = [
            _blank_columns(index.fields),
            _blank_columns(declared if isinstance(declared, dict) else ()),
            _blank_columns(("answer",)),
        ]
        for answered in index.answered():
            self._survey(self._cells(answered))
        self._name_columns()
        inputs, schema, result = ([(g, name) for name in self._groups[g]] for g in (_INPUT, _SCHEMA, _RESULT))
        before, after = (
            [(_RESULT, name) for name in names if (_RESULT, name) in result]
            for names in (_BEFORE_SCHEMA, _AFTER_SCHEMA)
        )
        self._order = inputs + before + schema + after
        self.columns = [self._groups[group][name] for group, name in self._order]

    def rows(self) -> Iterator[list[Any]]:
        for answered in self._index.answered():
            cells = self._cells(answered)
            yield [cells[group].get(name) for group, name in self._order]

    def _cells(self, answered: Answered) -> tuple[Fields, Fields, Fields]:
        result = _decode_result(self._read(answered.offset, answered.length))
        if self._index.maker.openai and result.response:
            result = _from_openai(result.response["body"])
        own = {
            "sample": result.sample,
            "answer": result.text,
            "reasoning": result.reasoning,
            "tool_calls": result.tool_calls,
            "finish_reason": "length" if result.finish_reason == "length" else None,
            "error": result.error and result.error.message,
        }
        return answered.fields, _object_in(result.text) if answered.has_schema else {}, own

    def _survey(self, cells: tuple[Fields, ...]) -> None:
        for group, (columns, values) in enumerate(zip(self._groups, cells, strict=True)):
            for name, value in values.items():
                if value is None:
                    continue
                if (column := columns.get(name)) is None:
                    if group == _SCHEMA and len(columns) >= MAX_SCHEMA_COLUMNS:
                        continue
                    column = columns[name] = Column(name, name)
                kind = type(value)
                column.types.add(object if kind is int and abs(value) >= 2**63 else kind)
                text = as_text(value)
                length = len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2
                column.longest = max(column.longest, length)

    def _name_columns(self) -> None:
        """The input's columns keep their names. A new column with one of those names gets a number."""
        headings = self.layout.columns or {}
        for name, column in self._groups[_INPUT].items():
            column.is_input = True
            column.heading, column.arrow_type = headings.get(name, name), self.layout.arrow_types.get(name)
        taken = {name.casefold() for name in self._groups[_INPUT]}
        for group in (_SCHEMA, _RESULT):
            for name, column in self._groups[group].items():
                column.heading = column.name = unique_name(name, taken)


def _blank_columns(names: Iterable[str]) -> dict[str, Column]:
    return {name: Column(name, name) for name in names}


def _from_openai(body: Fields) -> _Result:
    if "error" in body:
        return _Result(error=_Error(body["error"]["message"]))
    choice = body["choices"][0]
    message = choice.get("message", {})
    return _Result(
        text=message.get("content", choice.get("text")),
        reasoning=message.get("reasoning_content"),
        tool_calls=message.get("tool_calls"),
        finish_reason=choice["finish_reason"],
    )


def _object_in(text: str | None) -> Fields:
    """Empty if the answer was cut off, or is no object."""
    try:
        return msgspec.json.decode(text or "", type=Fields)
    except (msgspec.DecodeError, RecursionError):
        return {}
