"""JSON replies and errors, as HTTP responses."""

import msgspec
from starlette.responses import Response

from strata.pipeline.protocols.errors import status_of
from strata.pipeline.protocols.routes import error_body
from strata.shm.errors import StrataError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


def error_response(path: str, error: StrataError) -> Response:
    return json_response(error_body(path, error), status_of(error))
