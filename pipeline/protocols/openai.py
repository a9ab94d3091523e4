"""The replies and events of OpenAI's chat completions and completions."""

from abc import abstractmethod
from collections import defaultdict

import msgspec

from strata.model.text.chat import Delta, Json
from strata.pipeline.protocols import base
from strata.pipeline.protocols.base import ApiRequest, Events, Stamp
from strata.pipeline.protocols.errors import openai_error
from strata.pipeline.protocols.openai_bodies import ChatBody, CompletionBody
from strata.pipeline.results import Result
from strata.shm.errors import StrataError
from strata.workers.messages import TokenLogprobs, Update

_FIELDS = {"reasoning": "reasoning_content", "content": "content"}


class ChatCompletion(ApiRequest):
    def __init__(self, body: object) -> None:
        read = ChatBody.read(body)
        super().__init__([read.request()], read.stream, read.n)
        self.wants_usage = bool(read.stream_options.include_usage)

    def reply(self, results: list[Result], stamp: Stamp) -> Json:
        choices = []
        for index, result in enumerate(results):
            content = result.text or (None if result.tool_calls else "")
            message: Json = {"role": "assistant", "content": content, "refusal": None}
            if result.reasoning:
                message["reasoning_content"] = result.reasoning
            if result.tool_calls:
                message["tool_calls"] = [
                    _tool_call(stamp, index, number, call.name, call.arguments)
                    for number, call in enumerate(result.tool_calls)
                ]
            logprobs = None
            if result.logprobs is not None:
                logprobs = _chat_logprobs(base.visible_logprobs(result), result.spellings)
            choices.append(_choice(index, result, logprobs, message=message))
        return _head(self, "chatcmpl", "chat.completion", stamp) | _whole(choices, results, self.samples)

    def events(self, stamp: Stamp) -> Events:
        return _ChatChunks(self, stamp)


class Completion(ApiRequest):
    def __init__(self, body: object) -> None:
        read = CompletionBody.read(body)
        super().__init__(read.requests(), read.stream, read.n)
        self.wants_usage = bool(read.stream_options.include_usage)
        self.echo, self.wants_logprobs = read.echo, read.logprobs is not None

    def reply(self, results: list[Result], stamp: Stamp) -> Json:
        choices = []
        for index, result in enumerate(results):
            # Harnesses cut the last entry off an echo, so it must be there even if it is the end token.
            generated = (result.logprobs or []) if self.echo else base.visible_logprobs(result)
            tokens = [*(result.prompt_logprobs or []), *generated]
            logprobs = _PlainLogprobs().add(tokens, result.spellings) if self.wants_logprobs else None
            choices.append(_choice(index, result, logprobs, text=self.echoed(index, result) + result.text))
        return _head(self, "cmpl", "text_completion", stamp) | _whole(choices, results, self.samples)

    def events(self, stamp: Stamp) -> Events:
        return _CompletionChunks(self, stamp)

    def echoed(self, choice: int, source: Result | Update) -> str:
        if source.prompt_logprobs:  # spelled from the tokens, so that text_offset points into it
            spelled = b"".join(source.spellings[each.token] for each in source.prompt_logprobs)
            return spelled.decode(errors="replace")
        return str(self.prompts[choice // self.samples].prompt) if self.echo else ""


class _Chunks(Events):
    def __init__(self, request: ChatCompletion | Completion, head: Json) -> None:
        self._head = head | {"usage": None} if request.wants_usage else head
        self._wants_usage, self._samples = request.wants_usage, request.samples

    def finish(self, results: list[Result]) -> list[bytes]:
        chunks = [self._chunk(self._last_choice(index, result)) for index, result in enumerate(results)]
        if self._wants_usage:
            chunks.append(_event(self._head | _whole([], results, self._samples)))
        return [*chunks, b"data: [DONE]\n\n"]

    def fail(self, error: StrataError) -> list[bytes]:
        return [_event(openai_error(error))]

    @abstractmethod
    def _last_choice(self, index: int, result: Result) -> Json: ...

    def _chunk(self, choice: Json) -> bytes:
        return _event(self._head | {"choices": [choice]})


class _ChatChunks(_Chunks):
    def __init__(self, request: ChatCompletion, stamp: Stamp) -> None:
        super().__init__(request, _head(request, "chatcmpl", "chat.completion.chunk", stamp))
        self._stamp = stamp
        self._calls: dict[int, int] = {}  # how many each choice has begun

    def push(self, choice: int, update: Update) -> list[bytes]:
        deltas = [] if choice in self._calls else [{"role": "assistant", "content": ""}]
        self._calls.setdefault(choice, 0)
        deltas += [self._delta(choice, delta) for delta in update.deltas]
        choices = [_choice(choice, None, None, delta=delta) for delta in deltas]
        if update.logprobs:
            choices = choices or [_choice(choice, None, None, delta={})]
            choices[-1]["logprobs"] = _chat_logprobs(update.logprobs, update.spellings)
        return list(map(self._chunk, choices))

    def _delta(self, choice: int, delta: Delta) -> Json:
        if delta.kind in _FIELDS:
            return {_FIELDS[delta.kind]: delta.text}
        self._calls[choice] += delta.kind == "call"
        number = self._calls[choice] - 1
        call: Json = {"function": {"arguments": delta.text}}
        if delta.kind == "call":
            call = _tool_call(self._stamp, choice, number, delta.text, "")
        return {"tool_calls": [{"index": number, **call}]}

    def _last_choice(self, index: int, result: Result) -> Json:
        return _choice(index, result, None, delta={})


class _CompletionChunks(_Chunks):
    def __init__(self, request: Completion, stamp: Stamp) -> None:
        super().__init__(request, _head(request, "cmpl", "text_completion", stamp))
        self._request = request
        self._begun: set[int] = set()
        self._logprobs: defaultdict[int, _PlainLogprobs] = defaultdict(_PlainLogprobs)

    def push(self, choice: int, update: Update) -> list[bytes]:
        text = "" if choice in self._begun else self._request.echoed(choice, update)
        self._begun.add(choice)
        text += "".join(delta.text for delta in update.deltas)
        logprobs = self._written(choice, [*(update.prompt_logprobs or []), *update.logprobs], update)
        return [self._chunk(_choice(choice, None, logprobs, text=text))] if text or logprobs else []

    def _last_choice(self, index: int, result: Result) -> Json:
        end_token = (
            (result.logprobs or [])[len(base.visible_logprobs(result)) :] if self._request.echo else []
        )
        return _choice(index, result, self._written(index, end_token, result), text="")

    def _written(self, choice: int, tokens: list[TokenLogprobs], source: Result | Update) -> Json | None:
        is_wanted = tokens and self._request.wants_logprobs
        return self._logprobs[choice].add(tokens, source.spellings) if is_wanted else None


class _PlainLogprobs:
    """The older form, which completions have. A prompt's first token has no probability."""

    def __init__(self) -> None:
        self._offset = 0

    def add(self, logprobs: list[TokenLogprobs], spellings: dict[int, bytes]) -> Json:
        offsets, tops = [], []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in spellings[each.token])  # characters begun
            listed = [*each.top, (each.token, each.logprob)]
            top = {base.token_text(spellings[token]): value for token, value in listed}
            tops.append(None if each.logprob is None else top)
        return {
            "tokens": [base.token_text(spellings[each.token]) for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


def _chat_logprobs(logprobs: list[TokenLogprobs], spellings: dict[int, bytes]) -> Json:
    return {"content": base.logprob_entries(logprobs, spellings), "refusal": None}


def _tool_call(stamp: Stamp, choice: int, number: int, name: str, arguments: str) -> Json:
    call_id = f"call_{stamp.id}_{choice}_{number}" if choice else f"call_{stamp.id}_{number}"
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _head(request: ApiRequest, prefix: str, kind: str, stamp: Stamp) -> Json:
    names = {"id": f"{prefix}-{stamp.id}", "object": kind, "created": stamp.created, "model": stamp.model}
    return names | {"system_fingerprint": None} | base.seed_field(request.seed)


def _choice(index: int, result: Result | None, logprobs: Json | None, **content: object) -> Json:
    """`result` is None until the choice has ended."""
    choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": None}
    if result is None:
        return choice
    reason = "length" if result.finish_reason != "stop" else "tool_calls" if result.tool_calls else "stop"
    return choice | {"finish_reason": reason} | base.seed_field(result.seed)


def _whole(choices: list[Json], results: list[Result], samples: int) -> Json:
    """A prompt counts once, however many samples it has."""
    prompts = [result.usage for result in results[::samples]]
    prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
    completion_tokens = sum(result.usage.completion_tokens for result in results)
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
    }
    return {"choices": choices, "usage": usage}


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
