"""The bodies of OpenAI's chat completions and completions, as Requests."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from strata.model.text.chat import Json, Tool
from strata.pipeline.protocols.base import MAX_CHOICES
from strata.pipeline.protocols.bodies import SamplingBody, first_given, read_part
from strata.pipeline.protocols.errors import bad_parameter, unsupported
from strata.pipeline.protocols.history import Content, History
from strata.workers.request import Alternatives, Request

_MAX_ECHOED = 2_000_000

HARMLESS = {
    *("metadata", "model", "prediction", "safety_identifier", "service_tier", "store", "user", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("cache_prompt", "id_slot"),  # llama-server's; the prefix cache changes no answer
}
_REFUSED: dict[str, list[Any]] = {
    # OpenAI's
    "audio": [],
    "function_call": ["none"],
    "functions": [[]],
    "modalities": [["text"]],
    "web_search_options": [],
    # llama-server's
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "grammar": [""],
    "lora": [[]],
    "mirostat": [0],
    "top_n_sigma": [-1, 0],
    "typical_p": [1],
    "xtc_probability": [0],
    # vLLM's
    "allowed_token_ids": [],
    "bad_words": [[]],
    "chat_template": [],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_regex": [],
    "include_stop_str_in_output": [False],
    "min_tokens": [0],
    "prompt_logprobs": [],
    "structured_outputs": [],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Schema(Struct):
    schema: Json
    strict: bool | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None
    schema: Json | None = None  # where llama-server also takes it


class OpenAIBody(SamplingBody, kw_only=True):
    harmless: ClassVar = HARMLESS
    refused: ClassVar = _REFUSED

    best_of: int | None = None
    guided_json: Json | None = None  # vLLM's short form of response_format
    json_schema: Json | None = None  # llama-server's
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    n_predict: int | None = None  # llama-server's max_tokens
    response_format: _Format = field(default_factory=_Format)
    stream: bool = False
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)

    def _limit(self) -> int | None:
        return first_given(self.max_completion_tokens, self.max_tokens, self.n_predict)

    def _schema(self) -> tuple[Json | None, bool]:
        """The answer's schema, and whether all of it must be enforced."""
        match self.response_format:
            case _Format("json_schema", _Schema(schema, strict)):
                return schema, bool(strict)
            case _Format("json_schema" | "json_object", schema=dict(schema)):
                return schema, False
            case _Format("json_schema"):
                raise bad_parameter("response_format", "response_format lacks its json_schema")
            case _Format("json_object"):
                return {"type": "object"}, False
        return first_given(self.json_schema, self.guided_json), False

    def _check_best_of(self) -> None:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "best_of other than n")


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: Alternatives | None = None
    suffix: str = ""

    def requests(self) -> list[Request]:
        self._check_best_of()
        prompt_only = self.echo and self._limit() == 0
        sampling = self.sampling(None if prompt_only else self._limit(), self.logprobs)
        schema, strict = self._schema()
        prompts = self._prompts()
        self._check_echo(prompts)
        return [
            Request(
                prompt=prompt,
                sampling=sampling,
                schema=schema,
                strict_schema=strict,
                suffix=self.suffix or None,
                prompt_logprobs=self._prompt_logprobs(prompt),
                prompt_only=prompt_only,
            )
            for prompt in prompts
        ]

    def _prompts(self) -> list[str | list[int]]:
        given = self.prompt
        if isinstance(given, str):
            return [given]
        if not given or isinstance(given[0], int):
            return [read_part(given, list[int], "prompt")]
        if len(given) > MAX_CHOICES:
            raise bad_parameter("prompt", f"a request may have up to {MAX_CHOICES} prompts")
        return read_part(given, list[str | list[int]], "prompt")

    def _check_echo(self, prompts: list[str | list[int]]) -> None:
        """The context bounds one choice's reply. This bounds that of many."""
        if self.echo and self.suffix:
            raise unsupported("echo", "echo together with suffix")
        if self.echo and self.logprobs is not None and self.n * len(prompts) > 1:
            count = self.n * sum(map(len, prompts)) * (self.logprobs + 1)  # a character counts as a token
            if count > _MAX_ECHOED:
                problem = f"echo would give up to {count} log-probabilities, and the limit is {_MAX_ECHOED}"
                raise bad_parameter("echo", f"{problem}; send fewer prompts at once")

    def _prompt_logprobs(self, prompt: str | list[int]) -> int | None:
        """Log-probabilities come with each token's spelling, which is how ids are echoed as text."""
        return first_given(self.logprobs, None if isinstance(prompt, str) else 0) if self.echo else None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Struct, tag="function"):
    function: _Function


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class _Called(Struct):
    name: str
    arguments: str | Json | None = None


class _PastCall(Struct):
    function: _Called
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_PastCall] | None = None
    audio: Any = None
    function_call: Any = None


class _Reasoning(Struct):
    """OpenRouter's form, which some agents send to every server."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None


class _Thinking(Struct):
    """The form in which the makers of DeepSeek, GLM and Kimi take it."""

    type: str = "enabled"


class ChatBody(OpenAIBody, kw_only=True):
    refused: ClassVar = _REFUSED | {"echo": [False], "suffix": [""]}

    messages: Annotated[list[_Message], Meta(min_length=1)]
    add_generation_prompt: bool = True  # vLLM wants it off with continue_final_message
    chat_template_kwargs: Json = field(default_factory=dict)
    continue_final_message: bool = False
    enable_thinking: bool | None = None
    logprobs: bool = False
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    reasoning_effort: str | None = None
    thinking: _Thinking | bool | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedChoice = "auto"
    tools: list[_Tool] = field(default_factory=list)
    top_logprobs: Alternatives = 0

    def request(self) -> Request:
        self._check_best_of()
        if self.top_logprobs and not self.logprobs:
            raise bad_parameter("top_logprobs", "top_logprobs needs logprobs to be true")
        messages, answer_start = self._messages(), ""
        if self.continue_final_message:
            if len(messages) < 2 or messages[-1]["role"] != "assistant":
                raise bad_parameter("messages", "continue_final_message needs a last assistant message")
            answer_start = messages.pop()["content"]
        elif not self.add_generation_prompt:
            raise unsupported(
                "add_generation_prompt", "add_generation_prompt false without continue_final_message"
            )
        thinking = self.thinking.type != "disabled" if isinstance(self.thinking, _Thinking) else self.thinking
        tools, choice, forced = self._choose_tools()
        schema, strict = self._schema()
        return Request(
            messages=messages,
            sampling=self.sampling(self._limit(), self.top_logprobs if self.logprobs else None),
            tools=tools,
            tool_choice=choice,
            forced_tool=forced,
            parallel_calls=self.parallel_tool_calls,
            schema=schema,
            strict_schema=strict,
            thinking=first_given(self.enable_thinking, self.reasoning.enabled, thinking),
            effort=self.reasoning_effort or self.reasoning.effort,
            reasoning_budget=self.reasoning.max_tokens,
            template_variables=self.chat_template_kwargs,
            answer_start=answer_start,
        )

    def _choose_tools(self) -> tuple[list[Tool], Literal["auto", "none", "required"], str | None]:
        """The tools, the choice, and the one tool that must be called."""
        functions, choice = (tool.function for tool in self.tools), self.tool_choice
        tools = [Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in functions]
        if isinstance(choice, _Tool):
            return tools, "required", choice.function.name
        if isinstance(choice, _AllowedChoice):
            names = {tool.function.name for tool in choice.allowed_tools.tools}
            return [tool for tool in tools if tool.name in names], choice.allowed_tools.mode, None
        return tools, choice, None

    def _messages(self) -> list[Json]:
        history = History()
        for index, message in enumerate(self.messages):
            path = f"messages[{index}]"
            if message.audio or message.function_call:
                raise unsupported(f"{path}.{'audio' if message.audio else 'function_call'}")
            if message.content is None and message.role not in ("assistant", "tool"):
                raise bad_parameter(f"{path}.content", f"{path} has no content")
            turn = history.begin(message.role)
            turn.add(message.content or message.refusal or "", f"{path}.content")
            turn.name, turn.call_id = message.name, message.tool_call_id
            turn.reasoning.append(message.reasoning_content or message.reasoning or "")
            for call in message.tool_calls or []:
                turn.add_call(call.id, call.function.name, call.function.arguments)
        return history.messages()
