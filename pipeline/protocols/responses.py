"""The replies and events of OpenAI's Responses API."""

import json
import re
from collections.abc import Callable

from strata.model.text.chat import Delta, Json, as_object
from strata.pipeline.protocols import base
from strata.pipeline.protocols.base import ApiRequest, Events, Stamp
from strata.pipeline.protocols.errors import CONTEXT_EXCEEDED, openai_error
from strata.pipeline.protocols.history import pack_reasoning
from strata.pipeline.protocols.response_store import ResponseStore
from strata.pipeline.protocols.responses_bodies import CUSTOM_INPUT, ClientTool, Conversation, ResponsesBody
from strata.pipeline.results import Result
from strata.shm.errors import StrataError
from strata.workers.messages import Update

Emit = Callable[..., None]  # takes an event's type without "response.", and its fields

_INPUT_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_MAX_OPENING = 100
# The whole characters at the start of a JSON string's body. A surrogate pair is one character.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u(?!d[89a-f])[0-9a-f]{4})*+',
    re.IGNORECASE,
)


class Responses(ApiRequest):
    def __init__(self, body: object, store: ResponseStore) -> None:
        self.body, self._store = ResponsesBody.read(body), store
        self.conversation = Conversation(self.body, store)
        super().__init__([self.conversation.request()], self.body.stream)

    def reply(self, results: list[Result], stamp: Stamp) -> Json:
        """Built as a stream is, so that the two cannot differ."""
        (result,) = results
        deltas = [Delta("reasoning", result.reasoning), Delta("content", result.text)]
        for call in result.tool_calls:
            deltas += [Delta("call", call.name), Delta("arguments", call.arguments)]
        output = _Output(self, stamp, lambda *_, **__: None)
        output.logprobs = base.logprob_entries(base.visible_logprobs(result), result.spellings)
        for delta in deltas:
            if delta.text:
                output.add(delta)
        return self.finished(result, output, stamp)

    def events(self, stamp: Stamp) -> Events:
        return _Events(self, stamp)

    def unfinished(self, stamp: Stamp) -> Json:
        body = self.body
        return {
            "id": f"resp_{stamp.id}",
            "object": "response",
            "created_at": stamp.created,
            "model": stamp.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id,
            "reasoning": {"effort": body.reasoning.effort, "summary": body.reasoning.summary},
            "store": body.store,
            "temperature": body.temperature,
            "text": {"format": {"type": "text"}} | body.text,
            "tool_choice": body.tool_choice,
            "tools": self.conversation.tools_in_use,
            "top_p": body.top_p,
            "truncation": "disabled",
            **base.seed_field(self.seed),
        }

    def finished(self, result: Result, output: "_Output", stamp: Stamp) -> Json:
        """Also stores the response, before any client can know that it has ended."""
        is_whole = result.finish_reason == "stop"
        status = "completed" if is_whole else "incomplete"
        output.close(status)
        usage = result.usage
        response = self.unfinished(stamp) | {
            "status": status,
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "output": output.items,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if self.body.store:
            self._store.add(response, self.conversation.messages)
        return response


class _Events(Events):
    def __init__(self, request: Responses, stamp: Stamp) -> None:
        self._request, self._stamp = request, stamp
        self._output = _Output(request, stamp, self._emit)
        self._events: list[bytes] = []
        self._count = 0

    def push(self, choice: int, update: Update) -> list[bytes]:
        self._begin()
        self._output.logprobs += base.logprob_entries(update.logprobs, update.spellings)
        for delta in update.deltas:
            self._output.add(delta)
        return self._take()

    def finish(self, results: list[Result]) -> list[bytes]:
        response = self._request.finished(results[0], self._output, self._stamp)
        self._emit(response["status"], response=response)
        return self._take()

    def fail(self, error: StrataError) -> list[bytes]:
        """The SDK raises on an event with `error`. Codex reads only `response.failed`."""
        self._begin()
        details = openai_error(error)["error"]
        fields = {key: details[key] for key in ("code", "message", "param")}
        self._add("error", **fields, error=details)
        code = CONTEXT_EXCEEDED if self.streams_refusal(error) else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        self._emit("failed", response=self._request.unfinished(self._stamp) | failure)
        return self._take()

    def streams_refusal(self, error: StrataError) -> bool:
        """Codex compacts its history only after a `response.failed` with this code, never after a 400."""
        return getattr(error, "code", None) == CONTEXT_EXCEEDED

    def ping(self) -> list[bytes]:
        """A comment does not restart Codex's timer. Only an event does."""
        self._emit("in_progress", response=self._request.unfinished(self._stamp))
        return super().ping() + self._take()

    def _begin(self) -> None:
        if not self._count:
            for kind in ("created", "in_progress"):
                self._emit(kind, response=self._request.unfinished(self._stamp))

    def _emit(self, kind: str, **fields: object) -> None:
        self._add(f"response.{kind}", **fields)

    def _add(self, kind: str, **fields: object) -> None:
        self._events.append(base.named_event(kind, sequence_number=self._count, **fields))
        self._count += 1

    def _take(self) -> list[bytes]:
        events, self._events = self._events, []
        return events


class _Output:
    """Turns deltas into output items. One item is open at a time."""

    def __init__(self, request: Responses, stamp: Stamp, emit: Emit) -> None:
        self._request, self._stamp, self._emit = request, stamp, emit
        self._open: _Item | None = None
        self.items: list[Json] = []
        self.logprobs: list[Json] = []  # of the tokens that no text delta has carried yet

    def add(self, delta: Delta) -> None:
        if self._open is None or delta.kind != self._open.takes:
            self.close("completed")
            self._open = self._item_for(delta)
            self._emit("output_item.added", output_index=len(self.items), item=self._open.item("in_progress"))
            self._open.begin()
        if delta.kind != "call":
            self._open.add(delta.text)

    def close(self, status: str) -> None:
        if self._open:
            self._open.end()
            item, self._open = self._open.item(status), None
            self._emit("output_item.done", output_index=len(self.items), item=item)
            self.items.append(item)

    def _item_for(self, delta: Delta) -> "_Item":
        place = self._stamp, len(self.items), self._emit
        if delta.kind == "reasoning":
            return _Reasoning(*place, self._request.body)
        if delta.kind == "content":
            return _Message(*place, self.logprobs)
        tool = self._request.conversation.client_tools.get(delta.text) or ClientTool(delta.text)
        return (_CustomCall if tool.is_custom else _FunctionCall)(*place, tool)


class _Item:
    """One output item: `begin`, `add` for each piece of its text, and `end` send its events."""

    takes: str  # the kind of delta
    prefix: str  # of its id

    def __init__(self, stamp: Stamp, index: int, emit: Emit) -> None:
        self._key = f"{stamp.id}_{index}"
        self._id = f"{self.prefix}_{self._key}"
        self._emit: Emit = lambda kind, **fields: emit(kind, item_id=self._id, output_index=index, **fields)
        self._pieces: list[str] = []

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def item(self, status: str) -> Json:
        return {"id": self._id, "status": status}

    def begin(self) -> None:
        pass

    def add(self, text: str) -> None:
        self._pieces.append(text)

    def end(self) -> None:
        pass


class _Message(_Item):
    takes, prefix = "content", "msg"

    def __init__(self, stamp: Stamp, index: int, emit: Emit, waiting_logprobs: list[Json]) -> None:
        super().__init__(stamp, index, emit)
        self._waiting, self._logprobs = waiting_logprobs, list[Json]()

    def item(self, status: str) -> Json:
        content = [self._part()] if self._pieces else []
        return super().item(status) | {"type": "message", "role": "assistant", "content": content}

    def begin(self) -> None:
        self._emit("content_part.added", content_index=0, part=self._part())

    def add(self, text: str) -> None:
        super().add(text)
        self._emit("output_text.delta", content_index=0, delta=text, logprobs=self._waiting)
        self._logprobs += self._waiting
        self._waiting.clear()

    def end(self) -> None:
        self._emit("output_text.done", content_index=0, text=self._text, logprobs=self._logprobs)
        self._emit("content_part.done", content_index=0, part=self._part())

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": self._logprobs}


class _Reasoning(_Item):
    """A client that asks for a summary shows only that. So it gets the whole reasoning as one."""

    takes, prefix = "reasoning", "rs"

    def __init__(self, stamp: Stamp, index: int, emit: Emit, body: ResponsesBody) -> None:
        super().__init__(stamp, index, emit)
        self._is_summary = body.reasoning.summary not in (None, "none")
        self._is_packed = "reasoning.encrypted_content" in body.include
        self._part_event, self._text_event, self._type, self._place = (
            ("reasoning_summary_part", "reasoning_summary_text", "summary_text", {"summary_index": 0})
            if self._is_summary
            else ("content_part", "reasoning_text", "reasoning_text", {"content_index": 0})
        )

    def item(self, status: str) -> Json:
        item = super().item(status) | {"type": "reasoning", "summary": [], "content": []}
        if text := self._text:
            item["content"] = [{"type": "reasoning_text", "text": text}]
            item["summary"] = [self._part()] if self._is_summary else []
            item["encrypted_content"] = pack_reasoning(text) if self._is_packed else None
        return item

    def begin(self) -> None:
        self._emit(f"{self._part_event}.added", **self._place, part=self._part())

    def add(self, text: str) -> None:
        super().add(text)
        self._emit(f"{self._text_event}.delta", **self._place, delta=text)

    def end(self) -> None:
        self._emit(f"{self._text_event}.done", **self._place, text=self._text)
        self._emit(f"{self._part_event}.done", **self._place, part=self._part())

    def _part(self) -> Json:
        return {"type": self._type, "text": self._text}


class _Call(_Item):
    takes = "arguments"

    def __init__(self, stamp: Stamp, index: int, emit: Emit, tool: ClientTool) -> None:
        super().__init__(stamp, index, emit)
        self._tool = tool

    def item(self, status: str) -> Json:
        namespace = {"namespace": self._tool.namespace} if self._tool.namespace else {}
        return super().item(status) | {"call_id": f"call_{self._key}", "name": self._tool.name, **namespace}


class _FunctionCall(_Call):
    prefix = "fc"

    def item(self, status: str) -> Json:
        return super().item(status) | {"type": "function_call", "arguments": self._text}

    def add(self, text: str) -> None:
        super().add(text)
        self._emit("function_call_arguments.delta", delta=text)

    def end(self) -> None:
        self._emit("function_call_arguments.done", name=self._tool.name, arguments=self._text)


class _CustomCall(_Call):
    """The model writes {"input": "..."}. The client gets what is inside that string, as it is written."""

    prefix = "ctc"

    def __init__(self, stamp: Stamp, index: int, emit: Emit, tool: ClientTool) -> None:
        super().__init__(stamp, index, emit, tool)
        self._arguments: list[str] = []
        self._undecoded, self._is_inside = "", False

    def item(self, status: str) -> Json:
        return super().item(status) | {"type": "custom_tool_call", "input": self._text}

    def add(self, text: str) -> None:
        self._arguments.append(text)
        self._undecoded += text
        if not self._is_inside and (opening := _INPUT_OPENING.match(self._undecoded, 0, _MAX_OPENING)):
            self._undecoded, self._is_inside = self._undecoded[opening.end() :], True
        if self._is_inside and (whole := _WHOLE_CHARACTERS.match(self._undecoded)):
            self._undecoded = self._undecoded[whole.end() :]
            self._send(json.loads(f'"{whole[0]}"', strict=False))

    def end(self) -> None:
        if not self._is_inside:  # the model ordered or named its arguments otherwise
            arguments = "".join(self._arguments)
            value = as_object(arguments).get(CUSTOM_INPUT)
            self._send(value if isinstance(value, str) else arguments)
        self._emit("custom_tool_call_input.done", input=self._text)

    def _send(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._emit("custom_tool_call_input.delta", delta=text)
