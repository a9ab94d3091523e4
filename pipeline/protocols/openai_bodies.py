"""OpenAI's request bodies, as calls."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from strata.kernels.abi import MAX_ALTERNATIVES
from strata.pipeline.protocols.bodies import BadParameter, read_body, read_part, unsupported
from strata.pipeline.protocols.call import Call, Json, without_client_header
from strata.pipeline.protocols.tool_calls import as_object
from strata.pipeline.protocols.tools import Tool, Tools

Alternatives = Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)]

_HARMLESS = {
    "metadata",
    "model",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "modalities": [["text"]],
    "n": [1],
    "suffix": [""],
    "verbosity": ["medium"],
}


class _Sampling(Struct, kw_only=True):
    """The engine checks their ranges."""

    frequency_penalty: float | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] | None = None
    max_tokens: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Schema(Struct):
    schema: Json


class _Format(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class Body(_Sampling, kw_only=True):
    response_format: _Format | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None

    def _sampling(self, **others: object) -> Json:
        values = {name: getattr(self, name) for name in _Sampling.__struct_fields__}
        return values | {"seed": self.seed and self.seed % 2**63} | others  # OpenAI's seeds may be negative

    def _schema(self) -> Json | None:
        match self.response_format:
            case _Format("json_object"):
                return {"type": "object"}
            case _Format("json_schema", None):
                raise BadParameter("response_format", "response_format lacks its json_schema")
            case _Format("json_schema", _Schema(schema)):
                return schema
        return None


class CompletionBody(Body, kw_only=True):
    prompt: str | list[Any]
    logprobs: Alternatives | None = None

    def call(self) -> Call:
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise unsupported("prompt", "more than one prompt in a request")
            prompt = prompt[0]
        prompt = prompt if isinstance(prompt, str) else read_part(prompt, list[int], "prompt")
        return Call(prompt, self._sampling(logprobs=self.logprobs), schema=self._schema())


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


class _Called(Struct):
    name: str
    arguments: str | Json | None = None


class _PastCall(Struct):
    function: _Called
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_PastCall] | None = None
    audio: Any = None
    function_call: Any = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    logprobs: bool = False
    max_completion_tokens: int | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    tools: list[_Tool] = []
    top_logprobs: Alternatives = 0

    def call(self) -> Call:
        if self.top_logprobs and not self.logprobs:
            raise BadParameter("top_logprobs", "top_logprobs needs logprobs to be true")
        messages = [
            _for_template(message, f"messages[{index}]") for index, message in enumerate(self.messages)
        ]
        if messages[0]["role"] == "system":
            messages[0]["content"] = without_client_header(messages[0]["content"])
        sampling = self._sampling(logprobs=self.top_logprobs if self.logprobs else None)
        if self.max_completion_tokens is not None:
            sampling["max_tokens"] = self.max_completion_tokens
        return Call(messages, sampling, self._tools(), self._schema(), self._variables())

    def _tools(self) -> Tools:
        if self.tool_choice == "none":
            return Tools()
        functions = (tool.function for tool in self.tools)
        return Tools(
            offered=[
                Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in functions
            ],
            required=self.tool_choice != "auto",
            only=self.tool_choice.function.name if isinstance(self.tool_choice, _Tool) else None,
            parallel=self.parallel_tool_calls,
        )

    def _variables(self) -> Json:
        variables: Json = {}
        if self.reasoning_effort == "none":
            variables = {"enable_thinking": False}
        elif self.reasoning_effort:
            variables = {"enable_thinking": True, "reasoning_effort": self.reasoning_effort}
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return variables | self.chat_template_kwargs


def read(body: object, chat: bool) -> ChatBody | CompletionBody:
    if chat:
        return read_body(body, ChatBody, _HARMLESS, _NEUTRAL)
    return read_body(body, CompletionBody, _HARMLESS, _NEUTRAL)


def _for_template(message: _Message, path: str) -> Json:
    if message.audio or message.function_call:
        raise unsupported(f"{path}.{'audio' if message.audio else 'function_call'}")
    if message.content is None and message.role != "assistant":
        raise BadParameter(f"{path}.content", f"{path} has no content")
    content = message.content or message.refusal or ""
    calls = [
        past_call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or []
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else _joined(content, f"{path}.content"),
    } | {key: value for key, value in optional.items() if value}


def past_call(call_id: str | None, name: str, arguments: object) -> Json:
    """A tool call in the history, as templates expect it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": as_object(arguments)}}


def _joined(parts: list[Json], path: str) -> str:
    texts = []
    for index, part in enumerate(parts):
        if (kind := part.get("type")) not in ("text", "refusal"):
            raise unsupported(f"{path}[{index}]", f"{path}[{index}]: content of type {str(kind)[:40]!r}")
        texts.append(read_part(part.get(kind), str, f"{path}[{index}].{kind}"))
    return "\n".join(texts)
