"""The body of Anthropic's messages, as a Request."""

import json
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from strata.model.text.chat import Json, Tool
from strata.pipeline.protocols.bodies import SamplingBody, read_part
from strata.pipeline.protocols.errors import THREAD_NOT_FOUND, Rejection, bad_parameter, unsupported
from strata.pipeline.protocols.history import Content, History, unpack_reasoning
from strata.workers.request import Request

_KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
# The types of tools that run on Anthropic's servers. They end in a date.
_SERVER_TOOLS = ("advisor_", "code_execution_", "tool_search_tool_", "web_fetch_", "web_search_")
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class _ThinkingBlock(Struct):
    thinking: str
    signature: str | None = None


class _ToolUse(Struct):
    id: str
    name: str
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content = ""


class _Tool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: str  # all but "disabled" turn it on
    budget_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Thread(Struct):
    type: str = "create"


class MessagesBody(SamplingBody, kw_only=True):
    harmless: ClassVar = {"cache_control", "inference_geo", "metadata", "model", "service_tier", "speed"}
    refused: ClassVar = {
        "compaction": [],
        "container": [],
        "context_management": [{"edits": []}, {}, _KEEP_THINKING],
        "mcp_servers": [[]],
    }

    messages: list[_Message]
    max_tokens: int | None = None
    output_config: _Output = field(default_factory=_Output)
    output_format: _Format | None = None  # the older place of output_config.format
    stop_sequences: list[str] | None = None
    stream: bool = False
    system: Content = ""
    thinking: _Thinking | None = None
    thread: _Thread = field(default_factory=_Thread)
    tool_choice: _Choice = field(default_factory=_Choice)
    tools: list[_Tool] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.stop = self.stop_sequences or self.stop

    def request(self) -> Request:
        if self.thread.type != "create":
            # Such a body has only the newest messages. After this error, the SDK sends the whole history.
            raise Rejection(404, "threads are not stored; send all the messages", THREAD_NOT_FOUND)
        if not self.messages:
            raise bad_parameter("messages", "messages is empty")
        history = History()
        history.begin("system").add(self.system, "system")
        tools = self._client_tools()
        changes: dict[str, Tool | None] = {}
        for index, message in enumerate(self.messages):
            content, path = message.content, f"messages[{index}].content"
            if message.role == "system" and isinstance(content, list):
                content = [block for block in content if not _changes_tools(block, changes, path)]
            if content or message.role != "system":
                _add_message(history, message.role, content, path)
        messages = history.messages()
        continues = (
            len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        )
        answer_start = messages.pop()["content"] if continues else ""
        choice, effort = self.tool_choice, self.output_config.effort
        output_format = self.output_config.format or self.output_format
        unasked = None if effort else False  # without `thinking`, only an effort turns reasoning on
        thinking = self.thinking.type != "disabled" if self.thinking else unasked
        return Request(
            messages=messages,
            sampling=self.sampling(self.max_tokens),
            tools=[*(tool for tool in tools if tool.name not in changes), *filter(None, changes.values())],
            tool_choice=_CHOICES[choice.type],
            forced_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=output_format.schema if output_format else None,
            thinking=thinking,
            effort=effort,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            answer_start=answer_start,
        )

    def _client_tools(self) -> list[Tool]:
        """Server tools are left out, unless the request is about them: its results would be made up."""
        tools = {f"tools[{index}]": each for index, each in enumerate(self.tools)}
        kept = {
            path: each
            for path, each in tools.items()
            if not (each.type or "").startswith(_SERVER_TOOLS) or each.name == self.tool_choice.name
        }
        return [_tool(each, path) for path, each in (kept or tools).items()]


def _tool(tool: _Tool, path: str) -> Tool:
    if tool.type not in (None, "custom"):
        raise unsupported(path, f"{path}: a tool of type {str(tool.type)[:60]!r}")
    if tool.input_schema is None:
        raise bad_parameter(path, f"{path} has no input_schema")
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = f"{description or ''}\nExamples: {examples}".lstrip()
    return Tool(tool.name, description, tool.input_schema, bool(tool.strict))


def _changes_tools(block: Json, changes: dict[str, Tool | None], path: str) -> bool:
    """Notes a block that adds a tool, or removes one (None). Returns whether it was one."""
    match block:
        case {"type": "tool_addition", "tool": {"definition": definition}}:
            tool = _tool(read_part(definition, _Tool, path), path)
            changes[tool.name] = tool
        case {"type": "tool_addition", "tool": {"name": str(name)}}:
            changes.pop(name, None)
        case {"type": "tool_removal", "tool": {"name": str(name)}}:
            changes[name] = None
        case _:
            return False
    return True


def _add_message(history: History, role: str, content: Content, path: str) -> None:
    """Each tool result becomes a message of its own, ahead of the rest."""
    if isinstance(content, str):
        history.begin(role).add(content, path)
        return
    blocks = [(block, f"{path}[{index}]") for index, block in enumerate(content)]
    others = []
    for block, place in blocks:
        if block.get("type") == "tool_result":
            _add_result(history, read_part(block, _ToolResult, place), f"{place}.content")
        else:
            others.append((block, place))
    if blocks and not others:
        return
    turn = history.begin(role)
    for block, place in others:
        match role, block.get("type"):
            case "assistant", "thinking":
                thinking = read_part(block, _ThinkingBlock, place)
                turn.reasoning.append(thinking.thinking or unpack_reasoning(thinking.signature))
            case "assistant", "redacted_thinking":
                pass  # only the service that wrote it can read it
            case "assistant", "tool_use":
                use = read_part(block, _ToolUse, place)
                turn.add_call(use.id, use.name, use.input)
            case _:
                turn.add_part(block, place)


def _add_result(history: History, result: _ToolResult, path: str) -> None:
    turn = history.begin("tool")
    turn.call_id = result.tool_use_id
    turn.add(result.content or "", path)
    if result.is_error:
        turn.texts = ["Error: " + "\n".join(turn.texts)]
