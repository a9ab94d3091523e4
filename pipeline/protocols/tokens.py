"""The routes that only count, tokenize or detokenize. Replies have llama-server's fields and vLLM's."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from strata.model.text.chat import Json
from strata.pipeline.engine import Engine
from strata.pipeline.protocols.anthropic_bodies import MessagesBody
from strata.pipeline.protocols.base import token_text
from strata.pipeline.protocols.bodies import Body, first_given
from strata.pipeline.protocols.errors import bad_parameter
from strata.pipeline.protocols.openai_bodies import ChatBody
from strata.pipeline.protocols.response_store import ResponseStore
from strata.pipeline.protocols.responses import Responses
from strata.workers.messages import Tokenized

# A reply takes about 40 bytes of memory for each token, and ten times that with its pieces.
_MAX_BYTES, _MAX_BYTES_WITH_PIECES = 4 << 20, 512 << 10


@dataclass(frozen=True)
class TokenQuery:
    submit: Callable[[Engine], Future[Tokenized]]
    reply: Callable[[Tokenized, Engine], Json]


class _TokenizeBody(Body, kw_only=True):
    # llama-server's
    content: str | None = None
    add_special: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False
    # vLLM's
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def tokenize(body: object) -> TokenQuery:
    if isinstance(body, dict) and body.get("messages"):
        request = ChatBody.read(body).request()
        return TokenQuery(lambda engine: engine.tokenize(request), _listed)
    read = _TokenizeBody.read(body)
    if (text := first_given(read.content, read.prompt)) is None:
        raise bad_parameter("content", "give content, prompt or messages")
    # Without a flag, vLLM adds the model's start token and llama-server does not.
    bos = bool(first_given(read.add_special, read.add_special_tokens, read.content is None))
    pieces = read.with_pieces or read.return_token_strs
    if len(text.encode()) > (limit := _MAX_BYTES_WITH_PIECES if pieces else _MAX_BYTES):
        raise bad_parameter("content", f"the text to tokenize may have up to {limit} bytes")

    def reply(tokenized: Tokenized, engine: Engine) -> Json:
        listed = _listed(tokenized, engine)
        if read.return_token_strs:
            listed["token_strs"] = list(map(token_text, tokenized.pieces))
        if read.with_pieces:
            pairs = zip(tokenized.tokens, tokenized.pieces, strict=True)
            listed["tokens"] = [{"id": token, "piece": _text_or_bytes(piece)} for token, piece in pairs]
        return listed

    return TokenQuery(
        lambda engine: engine.tokenize(text, bos=bos, control_tokens=read.parse_special, pieces=pieces), reply
    )


def detokenize(body: object) -> TokenQuery:
    tokens = _DetokenizeBody.read(body).tokens

    def reply(tokenized: Tokenized, _: Engine) -> Json:
        text = b"".join(tokenized.pieces).decode(errors="replace")
        return {"content": text, "prompt": text}

    return TokenQuery(lambda engine: engine.detokenize(tokens), reply)


def count_message_tokens(body: object) -> TokenQuery:
    request = MessagesBody.read(body).request()
    return TokenQuery(lambda engine: engine.tokenize(request), _counted)


def count_response_tokens(body: object, store: ResponseStore) -> TokenQuery:
    (request,) = Responses(body, store).prompts
    kind = {"object": "response.input_tokens"}
    return TokenQuery(lambda engine: engine.tokenize(request), lambda *reply: kind | _counted(*reply))


def _listed(tokenized: Tokenized, engine: Engine) -> Json:
    return {"tokens": tokenized.tokens, "count": len(tokenized.tokens), "max_model_len": engine.spec.context}


def _counted(tokenized: Tokenized, _: Engine) -> Json:
    return {"input_tokens": len(tokenized.tokens)}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
