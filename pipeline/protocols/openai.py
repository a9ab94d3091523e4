"""OpenAI's chat completions and completions.

    request = parse("/v1/chat/completions", body)       # raises InputError
    result = request.call.submit(engine).result()       # raises StrataError
    request.reply(result, id="1", created=0, model=model_name(engine.config))

`error_reply(error)` gives the status and the body for either error.
"""

from dataclasses import dataclass

import msgspec

from strata.pipeline.protocols import openai_bodies
from strata.pipeline.protocols.bodies import unsupported
from strata.pipeline.protocols.call import Call, Events, Json, Request, model_name, status_of
from strata.pipeline.protocols.parts import Parser, Part, Words
from strata.pipeline.protocols.tool_calls import ToolCall
from strata.pipeline.results import ChatResult
from strata.shm.errors import InputError, StrataError
from strata.workers import messages

__all__ = ["CHAT", "COMPLETIONS", "error_reply", "model_name", "parse"]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_FIELDS = {"reasoning": "reasoning_content", "content": "content"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def parse(url: str, body: object, may_stream: bool = False) -> Request:
    if url not in (CHAT, COMPLETIONS):
        raise InputError(f"the url must be {CHAT} or {COMPLETIONS}, not {str(url)[:100]!r}", "invalid_url")
    read = openai_bodies.read(body, chat=url == CHAT)
    if read.stream and not may_stream:
        raise unsupported("stream", "in a batch, stream")
    wants_usage = bool(read.stream_options and read.stream_options.include_usage)
    return (_Chat if url == CHAT else _Completion)(read.call(), read.stream, wants_usage)


def error_reply(error: StrataError) -> tuple[int, Json]:
    status = status_of(error)
    details = {
        "message": str(error),
        "type": _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": getattr(error, "parameter", None),
        "code": getattr(error, "code", "engine_failed"),
    }
    return status, {"error": details}


@dataclass
class _Chat:
    call: Call
    stream: bool
    wants_usage: bool

    def reply(self, result: ChatResult, *, id: str, created: int, model: str) -> Json:
        parts = self.call.parts(result)
        message: Json = {"role": "assistant", "content": None, "refusal": None, **_message(parts, id)}
        if message["content"] is None and "tool_calls" not in message:
            message["content"] = ""
        logprobs = None if result.logprobs is None else _chat_logprobs(_shown(result), result.spellings)
        choice = _choice(_finish_reason(result, parts), logprobs, message=message)
        head = _head(f"chatcmpl-{id}", "chat.completion", created, model)
        return head | {"choices": [choice], "usage": _usage(result)}

    def events(self, *, id: str, created: int, model: str) -> Events:
        return _ChatEvents(self, _head(f"chatcmpl-{id}", "chat.completion.chunk", created, model), id)


@dataclass
class _Completion:
    call: Call
    stream: bool
    wants_usage: bool

    def reply(self, result: ChatResult, *, id: str, created: int, model: str) -> Json:
        logprobs = None if result.logprobs is None else _PlainLogprobs()(_shown(result), result.spellings)
        choice = _choice(_finish_reason(result, []), logprobs, text=result.text)
        head = _head(f"cmpl-{id}", "text_completion", created, model)
        return head | {"choices": [choice], "usage": _usage(result)}

    def events(self, *, id: str, created: int, model: str) -> Events:
        return _CompletionEvents(_head(f"cmpl-{id}", "text_completion", created, model), self.wants_usage)


class _Chunks:
    def __init__(self, head: Json, wants_usage: bool) -> None:
        self._head = head | {"usage": None} if wants_usage else head
        self._wants_usage = wants_usage

    def fail(self, error: StrataError) -> list[bytes]:
        return [_event(error_reply(error)[1])]

    def _chunk(self, reason: str | None, logprobs: Json | None, **content: object) -> bytes:
        return _event(self._head | {"choices": [_choice(reason, logprobs, **content)]})

    def _ending(self, result: ChatResult) -> list[bytes]:
        usage = _event(self._head | {"choices": [], "usage": _usage(result)})
        return [usage] * self._wants_usage + [b"data: [DONE]\n\n"]


class _ChatEvents(_Chunks):
    def __init__(self, request: _Chat, head: Json, id: str) -> None:
        super().__init__(head, request.wants_usage)
        self._tools, self._id = request.call.tools, id

    def begin(self, admitted: messages.Text) -> list[bytes]:
        self._parser = Parser(admitted.thought, self._tools)
        return [self._chunk(None, None, delta={"role": "assistant", "content": ""})]

    def push(self, message: messages.Text) -> list[bytes]:
        delta = _message(self._parser.push(message.text), self._id)
        logprobs = _chat_logprobs(message.logprobs, message.spellings) if message.logprobs else None
        return [self._chunk(None, logprobs, delta=delta)] if delta or logprobs else []

    def finish(self, result: ChatResult) -> list[bytes]:
        parts = self._parser.finish(result.finish_reason != "stop")
        delta = _message(parts, self._id)
        for index, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = index
        rest = [self._chunk(None, None, delta=delta)] if delta else []
        return [*rest, self._chunk(_finish_reason(result, parts), None, delta={}), *self._ending(result)]


class _CompletionEvents(_Chunks):
    def begin(self, admitted: messages.Text) -> list[bytes]:
        self._logprobs = _PlainLogprobs()
        return []

    def push(self, message: messages.Text) -> list[bytes]:
        logprobs = self._logprobs(message.logprobs, message.spellings) if message.logprobs else None
        return [self._chunk(None, logprobs, text=message.text)]

    def finish(self, result: ChatResult) -> list[bytes]:
        return [self._chunk(_finish_reason(result, []), None, text=""), *self._ending(result)]


class _PlainLogprobs:
    """The older form, which completions have."""

    def __init__(self) -> None:
        self._offset = 0

    def __call__(self, logprobs: list[messages.TokenLogprobs], spellings: dict[int, bytes]) -> Json:
        tokens, offsets = [_shown_as(spellings[each.token]) for each in logprobs], []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in spellings[each.token])  # characters begun
        tops = ([*each.top, (each.token, each.logprob)] for each in logprobs)
        return {
            "tokens": tokens,
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [{_shown_as(spellings[token]): value for token, value in top} for top in tops],
            "text_offset": offsets,
        }


def _chat_logprobs(logprobs: list[messages.TokenLogprobs], spellings: dict[int, bytes]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": _shown_as(spellings[token]), "logprob": logprob, "bytes": list(spellings[token])}

    content = [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]}
        for each in logprobs
    ]
    return {"content": content, "refusal": None}


def _shown(result: ChatResult) -> list[messages.TokenLogprobs]:
    logprobs = result.logprobs or []
    return logprobs[:-1] if isinstance(result.stop, int) else logprobs


def _shown_as(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")


def _message(parts: list[Part], id: str) -> Json:
    message: Json = {}
    for part in parts:
        if isinstance(part, Words):
            message[_FIELDS[part.kind]] = message.get(_FIELDS[part.kind], "") + part.text
        else:
            calls = message.setdefault("tool_calls", [])
            function = {"name": part.name, "arguments": part.arguments}
            calls.append({"id": f"call_{id}_{len(calls)}", "type": "function", "function": function})
    return message


def _finish_reason(result: ChatResult, parts: list[Part]) -> str:
    if result.finish_reason != "stop":
        return "length"
    return "tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop"


def _head(id: str, kind: str, created: int, model: str) -> Json:
    return {"id": id, "object": kind, "created": created, "model": model, "system_fingerprint": None}


def _choice(reason: str | None, logprobs: Json | None, **content: object) -> Json:
    return {"index": 0, **content, "logprobs": logprobs, "finish_reason": reason}


def _usage(result: ChatResult) -> Json:
    usage = result.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
