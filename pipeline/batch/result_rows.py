"""The lines of a job's output, in Strata's shape and in OpenAI's."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
from msgspec import Struct

from strata.pipeline.batch.rows import Row
from strata.pipeline.results import Result

_FIELDS = ("text", "tokens", "finish_reason", "usage", "lookups", "seed", "logprobs", "state_hash")
_BATCH_PREFIX = "batch_req_"


class Outcome(Struct, array_like=True):
    number: int
    line: bytes  # of the output
    failed: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @classmethod
    def of(cls, row: Row, fields: dict[str, Any], results: Sequence[Result]) -> Self:
        if row.url is None:
            fields = {"id": row.id, **fields, "row_hash": row.hash}
        else:
            fields = {
                "id": _BATCH_PREFIX + row.hash,
                "custom_id": row.id,
                "response": None,
                "error": None,
            } | fields
        line = msgspec.json.encode(fields) + b"\n"
        usages = ((u.prompt_tokens, u.cached_tokens, u.completion_tokens) for u in (r.usage for r in results))
        return cls(row.number, line, not results, *map(sum, zip(*usages, strict=True)))


def answered(row: Row, result: Result) -> Outcome:
    fields = {name: value for name in _FIELDS if (value := getattr(result, name)) is not None}
    return Outcome.of(row, fields, [result])


def failed(row: Row, code: str, message: str) -> Outcome:
    return Outcome.of(row, {"error": {"code": code, "message": message, "line": row.line}}, ())


def responded(row: Row, status: int, body: dict[str, Any], results: Sequence[Result] = ()) -> Outcome:
    response = {"status_code": status, "request_id": f"req_{row.hash}", "body": body}
    return Outcome.of(row, {"response": response}, results)


class _Response(Struct):
    status_code: int


class Written(Struct):
    """What a resumed job needs from a line of either shape."""

    id: str | int
    row_hash: str | None = None
    custom_id: str | None = None
    response: _Response | None = None
    error: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.row_hash is None and not str(self.id).startswith(_BATCH_PREFIX):
            raise ValueError("it has no row_hash")

    @property
    def row(self) -> tuple[str | int | None, str]:
        """The id and the hash of the prompt row."""
        if self.row_hash is not None:
            return self.id, self.row_hash
        return self.custom_id, str(self.id).removeprefix(_BATCH_PREFIX)

    @property
    def failed(self) -> bool:
        return self.error is not None or (self.response is not None and self.response.status_code != 200)
