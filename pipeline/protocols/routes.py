"""The table of POST routes. A new API adds its rows here."""

from collections.abc import Callable
from functools import partial

from strata.model.text.chat import Json
from strata.pipeline.protocols import tokens
from strata.pipeline.protocols.anthropic import Messages
from strata.pipeline.protocols.base import ApiRequest
from strata.pipeline.protocols.errors import anthropic_error, openai_error, unsupported
from strata.pipeline.protocols.openai import ChatCompletion, Completion
from strata.pipeline.protocols.response_store import ResponseStore
from strata.pipeline.protocols.responses import Responses
from strata.shm.errors import InputError, StrataError

Parser = Callable[[object], ApiRequest | tokens.TokenQuery]  # takes the decoded body

_ANTHROPIC = "/v1/messages"
_BATCH_ROUTES: dict[str, Callable[[object], ApiRequest]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
}


def post_routes(store: ResponseStore) -> dict[str, Parser]:
    return {
        **_BATCH_ROUTES,
        "/v1/responses": partial(Responses, store=store),
        "/v1/responses/input_tokens": partial(tokens.count_response_tokens, store=store),
        _ANTHROPIC: Messages,
        f"{_ANTHROPIC}/count_tokens": tokens.count_message_tokens,
        "/tokenize": tokens.tokenize,
        "/detokenize": tokens.detokenize,
    }


def error_body(path: str, error: StrataError) -> Json:
    """In the shape of the API that the path belongs to, whether or not it is a route."""
    return anthropic_error(error) if path.startswith(_ANTHROPIC) else openai_error(error)


def read_batch_row(url: str, body: object) -> ApiRequest:
    """A row of an OpenAI Batch file."""
    if url not in _BATCH_ROUTES:
        raise InputError(f"the url must be {' or '.join(_BATCH_ROUTES)}, not {url[:100]!r}", "invalid_url")
    request = _BATCH_ROUTES[url](body)
    if request.stream:
        raise unsupported("stream", "in a batch, stream")
    return request
