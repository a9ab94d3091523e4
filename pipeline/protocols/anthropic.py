"""Anthropic's messages, with the same entry points as openai.py."""

from dataclasses import dataclass

import msgspec

from strata.pipeline.protocols import anthropic_bodies
from strata.pipeline.protocols.bodies import BadParameter
from strata.pipeline.protocols.call import Call, Events, Json, Request, status_of
from strata.pipeline.protocols.parts import Parser, Part, Words
from strata.pipeline.protocols.tool_calls import ToolCall, as_object
from strata.pipeline.results import ChatResult
from strata.shm.errors import StrataError
from strata.workers import messages

MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def parse(url: str, body: object) -> Request:
    read = anthropic_bodies.read(body)
    if url == MESSAGES and read.max_tokens is None:
        raise BadParameter("max_tokens", "max_tokens is required")
    return _Messages(read.call(), read.stream, shows_thought=read.thinking.display != "omitted")


def error_reply(error: StrataError) -> tuple[int, Json]:
    status, message = status_of(error), str(error)
    if getattr(error, "code", None) == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # agents shorten their history when they see these words
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


@dataclass
class _Messages:
    call: Call
    stream: bool
    shows_thought: bool

    def reply(self, result: ChatResult, *, id: str, created: int, model: str) -> Json:
        parts = self.call.parts(result)
        content = [_block(self.shown(part), id, index) for index, part in enumerate(parts)]
        return _head(id, model) | {"content": content, **self.stop(result, parts), "usage": _usage(result)}

    def events(self, *, id: str, created: int, model: str) -> Events:
        return _Events(self, id, model)

    def shown(self, part: Part) -> Part:
        hidden = isinstance(part, Words) and part.kind == "reasoning" and not self.shows_thought
        return Words("reasoning", "") if hidden else part

    def stop(self, result: ChatResult, parts: list[Part]) -> Json:
        if result.finish_reason != "stop":
            reason = "max_tokens"
        elif any(isinstance(part, ToolCall) for part in parts):
            reason = "tool_use"
        elif isinstance(result.stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": result.stop}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


class _Events:
    def __init__(self, request: _Messages, id: str, model: str) -> None:
        self._request, self._id, self._model = request, id, model
        self._index = -1
        self._open: str | None = None  # the kind of the block that has not stopped

    def begin(self, admitted: messages.Text) -> list[bytes]:
        self._parser = Parser(admitted.thought, self._request.call.tools)
        usage = {
            "input_tokens": admitted.prompt_tokens,
            "output_tokens": 0,
        }  # message_delta has the cached share
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [_event("message_start", message=_head(self._id, self._model) | empty)]

    def push(self, message: messages.Text) -> list[bytes]:
        return [event for part in self._parser.push(message.text) for event in self._write(part)]

    def finish(self, result: ChatResult) -> list[bytes]:
        parts = self._parser.finish(result.finish_reason != "stop")
        events = [event for part in parts for event in self._write(part)] + self._close()
        ending = _event("message_delta", delta=self._request.stop(result, parts), usage=_usage(result))
        return [*events, ending, _event("message_stop")]

    def fail(self, error: StrataError) -> list[bytes]:
        return [_event("error", error=error_reply(error)[1]["error"])]

    def _write(self, part: Part) -> list[bytes]:
        events = []
        if isinstance(part, ToolCall) or part.kind != self._open:
            events = self._close()
            self._index += 1
            self._open = "call" if isinstance(part, ToolCall) else part.kind
            empty = ToolCall(part.name, "") if isinstance(part, ToolCall) else Words(part.kind, "")
            block = _block(empty, self._id, self._index)
            events.append(_event("content_block_start", index=self._index, content_block=block))
        match self._request.shown(part):
            case ToolCall(_, arguments):
                delta = {"type": "input_json_delta", "partial_json": arguments}
            case Words("reasoning", text):
                delta = {"type": "thinking_delta", "thinking": text}
            case Words(_, text):
                delta = {"type": "text_delta", "text": text}
        return [*events, _event("content_block_delta", index=self._index, delta=delta)]

    def _close(self) -> list[bytes]:
        return [_event("content_block_stop", index=self._index)] if self._open else []


def _block(part: Part, id: str, index: int) -> Json:
    if isinstance(part, ToolCall):
        return {
            "type": "tool_use",
            "id": f"toolu_{id}_{index}",
            "name": part.name,
            "input": as_object(part.arguments),
        }
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _head(id: str, model: str) -> Json:
    return {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": model}


def _usage(result: ChatResult) -> Json:
    usage = result.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _event(kind: str, **data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **data}))
