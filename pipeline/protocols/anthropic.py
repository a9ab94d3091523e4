"""The replies and events of Anthropic's messages."""

from strata.model.text.chat import Delta, Json, as_object
from strata.pipeline.protocols.anthropic_bodies import MessagesBody
from strata.pipeline.protocols.base import ApiRequest, Events, Stamp, named_event, seed_field
from strata.pipeline.protocols.errors import anthropic_error, bad_parameter
from strata.pipeline.protocols.history import pack_reasoning
from strata.pipeline.results import Result
from strata.shm.errors import StrataError
from strata.workers.messages import Update


class Messages(ApiRequest):
    def __init__(self, body: object) -> None:
        read = MessagesBody.read(body)
        super().__init__([read.request()], read.stream)
        if read.max_tokens is None:
            raise bad_parameter("max_tokens", "max_tokens is required")
        self.hides_reasoning = bool(read.thinking and read.thinking.display == "omitted")

    def reply(self, results: list[Result], stamp: Stamp) -> Json:
        (result,) = results
        content = [self.thinking_block(result.reasoning)] if result.reasoning else []
        if result.text:
            content.append({"type": "text", "text": result.text})
        for call in result.tool_calls:
            content.append(_tool_use(stamp, len(content), call.name, as_object(call.arguments)))
        return self.head(stamp) | {"content": content, **_stop(result), "usage": _usage(result)}

    def events(self, stamp: Stamp) -> Events:
        return _Events(self, stamp)

    def head(self, stamp: Stamp) -> Json:
        names = {"id": f"msg_{stamp.id}", "type": "message", "role": "assistant", "model": stamp.model}
        return names | seed_field(self.seed)

    def thinking_block(self, reasoning: str) -> Json:
        """Hidden reasoning travels in the signature, so that the next turn's prompt still has it."""
        shown, hidden = ("", reasoning) if self.hides_reasoning else (reasoning, "")
        return {"type": "thinking", "thinking": shown, "signature": pack_reasoning(hidden)}


class _Events(Events):
    def __init__(self, request: Messages, stamp: Stamp) -> None:
        self._request, self._stamp = request, stamp
        self._has_begun = False
        self._index = -1
        self._open: str | None = None  # the kind of delta that continues the open block
        self._reasoning: list[str] = []

    def push(self, choice: int, update: Update) -> list[bytes]:
        events = []
        if not self._has_begun:
            self._has_begun = True
            usage = {"input_tokens": update.prompt_tokens, "output_tokens": 0}  # message_delta corrects it
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            events.append(named_event("message_start", message=self._request.head(self._stamp) | empty))
        for delta in update.deltas:
            if delta.kind != self._open:
                events += [*self._stop_block(), self._start_block(delta)]
            events += self._continue_block(delta)
        return events

    def finish(self, results: list[Result]) -> list[bytes]:
        (result,) = results
        ending = named_event("message_delta", delta=_stop(result), usage=_usage(result))
        return [*self._stop_block(), ending, named_event("message_stop")]

    def fail(self, error: StrataError) -> list[bytes]:
        return [named_event("error", error=anthropic_error(error)["error"])]

    def ping(self) -> list[bytes]:
        return [*super().ping(), named_event("ping")]

    def _start_block(self, delta: Delta) -> bytes:
        self._index += 1
        self._open = "arguments" if delta.kind == "call" else delta.kind
        block: Json = {"type": "text", "text": ""}
        if delta.kind == "call":
            block = _tool_use(self._stamp, self._index, delta.text, {})
        elif delta.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        return named_event("content_block_start", index=self._index, content_block=block)

    def _continue_block(self, delta: Delta) -> list[bytes]:
        match delta.kind:
            case "content":
                return [self._delta("text_delta", text=delta.text)]
            case "arguments":
                return [self._delta("input_json_delta", partial_json=delta.text)]
            case "reasoning":
                self._reasoning.append(delta.text)
                if not self._request.hides_reasoning:
                    return [self._delta("thinking_delta", thinking=delta.text)]
        return []

    def _stop_block(self) -> list[bytes]:
        events = [named_event("content_block_stop", index=self._index)] if self._open else []
        if self._open == "reasoning":
            signature = self._request.thinking_block("".join(self._reasoning))["signature"]
            events.insert(0, self._delta("signature_delta", signature=signature))
            self._reasoning = []
        return events

    def _delta(self, kind: str, **fields: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, **fields})


def _tool_use(stamp: Stamp, index: int, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": f"toolu_{stamp.id}_{index}", "name": name, "input": arguments}


def _stop(result: Result) -> Json:
    if result.finish_reason != "stop":
        reason = "max_tokens"
    elif result.tool_calls:
        reason = "tool_use"
    elif isinstance(result.stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": result.stop}
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(result: Result) -> Json:
    usage = result.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
