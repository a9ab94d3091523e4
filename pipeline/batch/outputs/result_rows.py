"""The lines of a job's results, in Strata's shape and in OpenAI's."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from strata.pipeline.batch.records import Fields
from strata.pipeline.batch.rows import Row
from strata.pipeline.results import Result

_FROM_RESULT = ("tokens", "finish_reason", "usage", "lookups", "seed", "logprobs", "state_hash")
_BATCH_PREFIX = "batch_req_"
# A carried field may not take one of these names, even in a row that does not use it.
_RESERVED = frozenset((*_FROM_RESULT, "id", "sample", "text", "reasoning", "tool_calls", "error", "row_hash"))

_encode = msgspec.json.Encoder(enc_hook=str).encode


class Outcome(Struct, array_like=True):
    number: int
    line: bytes  # of the output
    failed: bool = False
    cut_off: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


def answered(row: Row, result: Result) -> Outcome:
    fields: Fields = {"text": result.text}
    if result.reasoning:
        fields["reasoning"] = result.reasoning
    if result.tool_calls:
        fields["tool_calls"] = [
            {"name": c.name, "arguments": _parsed(c.arguments)} for c in result.tool_calls
        ]
    fields.update((name, value) for name in _FROM_RESULT if (value := getattr(result, name)) is not None)
    return _outcome(row, fields, [result])


def failed(row: Row, code: str, message: str) -> Outcome:
    return _outcome(row, {"error": {"code": code, "message": message, "line": row.line}}, [])


def responded(row: Row, status: int, body: Fields, results: list[Result]) -> Outcome:
    response = {"status_code": status, "request_id": f"req_{row.hash}", "body": body}
    return _outcome(row, {"response": response}, results)


def _outcome(row: Row, fields: Fields, results: list[Result]) -> Outcome:
    if row.url is not None:
        fields = {
            "id": _BATCH_PREFIX + row.hash,
            "custom_id": row.id,
            "response": None,
            "error": None,
        } | fields
    else:
        sample = {"sample": row.sample} if row.sample else {}
        fields = {"id": row.id, **sample, **_carried(row.carried), **fields, "row_hash": row.hash}
    outcome = Outcome(row.number, _encode(fields) + b"\n", failed=not results)
    for result in results:
        outcome.cut_off |= result.finish_reason == "length"
        outcome.prompt_tokens += result.usage.prompt_tokens
        outcome.cached_tokens += result.usage.cached_tokens
        outcome.completion_tokens += result.usage.completion_tokens
    return outcome


def _carried(fields: Fields) -> Fields:
    """A field with the name of a result's key, such as `text`, becomes `input_text`."""
    if _RESERVED.isdisjoint(fields):
        return fields
    renamed = {}
    for name, value in fields.items():
        free = name
        while free in _RESERVED or (free != name and free in fields):
            free = f"input_{free}"
        renamed[free] = value
    return renamed


def _parsed(arguments: str) -> Any:
    """Arguments that were cut off stay text."""
    try:
        return msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError):
        return arguments


class Written(NamedTuple):
    """What a resumed job needs from a line of either shape."""

    id: str | int | None  # of the input's row
    sample: int | None
    hash: str
    error: str | None  # its code, if the row failed
    cut_off: bool
    prompt_tokens: int  # these two are means, if the response has several choices
    completion_tokens: int


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Error(Struct):
    code: str | None = None


class _Choice(Struct):
    finish_reason: str | None = None


class _Body(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: _Error | None = None


class _Response(Struct):
    body: _Body


class _Line(Struct):
    id: str | int
    row_hash: str | None = None
    sample: int | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None
    error: _Error | None = None


class _BatchLine(Struct):
    custom_id: str | None
    response: _Response | None = None


_decode_line = msgspec.json.Decoder(_Line, strict=False).decode
_decode_batch_line = msgspec.json.Decoder(_BatchLine).decode


def read_line(text: bytes) -> Written:
    """Raises a ValueError or a RecursionError if it is no result row."""
    line = _decode_line(text)
    if line.row_hash is not None:
        body = _Body([_Choice(line.finish_reason)], line.usage, line.error)
        return _written(line.id, line.sample, line.row_hash, body)
    if not str(line.id).startswith(_BATCH_PREFIX):
        raise ValueError("it has no row_hash")
    batch = _decode_batch_line(text)
    body = batch.response.body if batch.response else _Body(error=line.error or _Error())
    return _written(batch.custom_id, None, str(line.id).removeprefix(_BATCH_PREFIX), body)


def _written(row_id: str | int | None, sample: int | None, row_hash: str, body: _Body) -> Written:
    usage, choices = body.usage or _Usage(), max(1, len(body.choices))
    return Written(
        row_id,
        sample,
        row_hash,
        error=(body.error.code or "error") if body.error else None,
        cut_off=any(choice.finish_reason == "length" for choice in body.choices),
        prompt_tokens=usage.prompt_tokens // choices,
        completion_tokens=usage.completion_tokens // choices,
    )
