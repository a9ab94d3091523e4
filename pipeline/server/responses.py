"""JSON responses, and errors in the shape of the protocol that a path belongs to."""

import msgspec
from starlette.responses import Response

from strata.pipeline.protocols import anthropic, openai
from strata.shm.errors import StrataError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


def error_response(path: str, error: StrataError) -> Response:
    status, body = (anthropic if path.startswith(anthropic.MESSAGES) else openai).error_reply(error)
    return json_response(body, status)
