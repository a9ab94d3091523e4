"""The body of OpenAI's Responses API, as a Request."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct, field

from strata.model.text.chat import Json, Tool
from strata.pipeline.protocols.bodies import SamplingBody, read_part
from strata.pipeline.protocols.errors import bad_parameter, unsupported
from strata.pipeline.protocols.history import Content, History, unpack_reasoning
from strata.pipeline.protocols.openai_bodies import HARMLESS
from strata.pipeline.protocols.response_store import ResponseStore
from strata.workers.request import Alternatives, Request

# A custom tool takes free text. Models know only JSON arguments, so they see it with this one parameter.
CUSTOM_INPUT = "input"
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}


class _Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None
    strict: bool | None = None


class _Choice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json] = field(default_factory=list)


class ResponsesBody(SamplingBody, kw_only=True):
    harmless: ClassVar = HARMLESS | {"client_metadata", "max_tool_calls", "stream_options", "truncation"}
    refused: ClassVar = {"background": [False], "context_management": [[]], "conversation": [], "prompt": []}

    input: str | list[Json] = field(default_factory=list)
    chat_template_kwargs: Json = field(default_factory=dict)
    include: list[str] = field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: int | None = None
    metadata: Json = field(default_factory=dict)
    parallel_tool_calls: bool = True
    previous_response_id: str | None = None
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    store: bool = True
    stream: bool = False
    text: Json = field(default_factory=dict)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    tools: list[Json] = field(default_factory=list)
    top_logprobs: Alternatives = 0


class _Definition(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None  # of a function
    strict: bool | None = None
    format: Json | None = None  # of a custom tool
    tools: list[Json] = field(default_factory=list)  # of a namespace


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Text(Struct):
    text: str


class _ReasoningItem(Struct):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None
    encrypted_content: str | None = None


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None


class _Output(Struct):
    output: Content
    call_id: str | None = None


@dataclass(frozen=True)
class ClientTool:
    """A tool as its client knows it. The model sees one flat name."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def flat_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Conversation:
    """Reads a body's input and tools, after those of the response that it continues."""

    def __init__(self, body: ResponsesBody, store: ResponseStore) -> None:
        self._body, self._store = body, store
        self._history = History()
        self._tools: list[Tool] = []
        self._referable: dict[str, dict[str, Json]] = {}  # by response, the items that are not yet used
        self.client_tools: dict[str, ClientTool] = {}  # by flat name
        self.tools_in_use = [
            tool for index, tool in enumerate(body.tools) if self._add_tool(tool, f"tools[{index}]")
        ]
        earlier = self._continue(body.previous_response_id) if body.previous_response_id else []
        items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        for index, item in enumerate(items):
            self._add_item(item, f"input[{index}]")
        self.messages = earlier + self._history.messages()  # without the instructions, which are not kept
        if not self.messages:
            raise bad_parameter("input", "input is missing or empty")

    def request(self) -> Request:
        body, instructions = self._body, History()
        instructions.begin("system").add(body.instructions or "", "instructions")
        answer = read_part(body.text.get("format") or {}, _Format, "text.format")
        if answer.type == "json_schema" and answer.schema is None:
            raise bad_parameter("text.format", "text.format lacks its schema")
        schemas = {"text": None, "json_object": {"type": "object"}, "json_schema": answer.schema}
        wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        tools, choice, forced = self._choose_tools()
        return Request(
            messages=instructions.messages() + self.messages,
            sampling=body.sampling(body.max_output_tokens, body.top_logprobs if wants_logprobs else None),
            tools=tools,
            tool_choice=choice,
            forced_tool=forced,
            parallel_calls=body.parallel_tool_calls,
            schema=schemas[answer.type],
            strict_schema=bool(answer.strict),
            effort=body.reasoning.effort,
            template_variables=body.chat_template_kwargs,
        )

    def _choose_tools(self) -> tuple[list[Tool], Literal["auto", "none", "required"], str | None]:
        if isinstance(self._body.tool_choice, str):
            return self._tools, self._body.tool_choice, None
        choice = read_part(self._body.tool_choice, _Choice, "tool_choice")
        if choice.type in ("function", "custom"):
            return self._tools, "required", ClientTool(choice.name, choice.namespace).flat_name
        if choice.type != "allowed_tools":
            raise unsupported("tool_choice", f"a tool_choice of type {choice.type[:60]!r}")
        names = {str(tool.get("name")) for tool in choice.tools}
        allowed = [tool for tool in self._tools if self.client_tools[tool.name].name in names]
        return allowed, choice.mode, None

    def _add_tool(self, given: Json, path: str, namespace: str | None = None) -> bool:
        """Returns False for a tool that only OpenAI's servers can run, such as web search."""
        if (kind := given.get("type")) not in ("function", "custom", "namespace"):
            return False
        tool = read_part(given, _Definition, path)
        if kind == "namespace":
            for index, inner in enumerate(tool.tools):
                self._add_tool(inner, f"{path}.tools[{index}]", tool.name[:200])
            return True
        known = ClientTool(tool.name, namespace, kind == "custom")
        description, schema = tool.description, tool.parameters
        if known.is_custom:
            schema = _CUSTOM_SCHEMA
            if grammar := (tool.format or {}).get("definition"):
                description = (
                    f"{description or ''}\n`{CUSTOM_INPUT}` follows this grammar:\n{grammar}".lstrip()
                )
        if path.startswith("tools") or known.flat_name not in self.client_tools:  # items may repeat a tool
            self._tools.append(Tool(known.flat_name, description, schema, bool(tool.strict)))
            self.client_tools[known.flat_name] = known
        return True

    def _continue(self, response_id: str) -> list[Json]:
        """Adds that response's output to the history, and returns the messages that came before it."""
        if (found := self._store.find(response_id)) is None:
            problem = f"Previous response with id {response_id[:100]!r} not found. Send the whole input again"
            raise bad_parameter("previous_response_id", problem, "previous_response_not_found")
        response, messages = found
        for item in msgspec.json.decode(response)["output"]:
            self._add_item(item, "previous_response_id")
        return msgspec.json.decode(messages, type=list[Json])

    def _referred(self, item_id: str, path: str) -> Json:
        """An item's id holds its response's. An item serves once, so references cannot multiply it."""
        response_id = "resp_" + item_id.partition("_")[2].partition("_")[0]
        if response_id not in self._referable and (found := self._store.find(response_id)):
            output = msgspec.json.decode(found[0])["output"]
            self._referable[response_id] = {item["id"]: item for item in output}
        if (item := self._referable.get(response_id, {}).pop(item_id, None)) is None:
            raise bad_parameter(path, f"{path}: the item {item_id[:100]!r} is not stored, or is named twice")
        return item

    def _add_item(self, item: Json, path: str) -> None:
        """Reasoning, text and calls that follow each other are one assistant message."""
        history = self._history
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message":
                message = read_part(item, _Message, path)
                turn = (
                    history.join("assistant") if message.role == "assistant" else history.begin(message.role)
                )
                turn.add(message.content, f"{path}.content")
            case "reasoning":
                reasoning = read_part(item, _ReasoningItem, path)
                texts = [part.text for part in reasoning.content or reasoning.summary or []]
                if text := unpack_reasoning(reasoning.encrypted_content) or "\n".join(texts):
                    history.join("assistant").reasoning.append(text)
            case "function_call" | "custom_tool_call":
                call = read_part(item, _Call, path)
                arguments = call.arguments if call.input is None else {CUSTOM_INPUT: call.input}
                name = ClientTool(call.name, call.namespace).flat_name
                history.join("assistant").add_call(call.call_id, name, arguments)
            case "function_call_output" | "custom_tool_call_output":
                output, turn = read_part(item, _Output, path), history.begin("tool")
                turn.call_id = output.call_id
                turn.add(output.output, f"{path}.output")
            case "additional_tools":
                for index, tool in enumerate(read_part(item.get("tools"), list[Json], f"{path}.tools")):
                    self._add_tool(tool, f"{path}.tools[{index}]")
            case "item_reference":
                self._add_item(self._referred(read_part(item.get("id"), str, f"{path}.id"), path), path)
            case str(kind) if kind.endswith("_call"):
                history.join("assistant").leave_out(kind, path)
            case kind:
                history.begin("user").leave_out(kind, path)
