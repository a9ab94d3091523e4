"""Anthropic's request bodies, as calls."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from strata.pipeline.protocols.bodies import BadParameter, read_body, read_part, unsupported
from strata.pipeline.protocols.call import Call, Json, without_client_header
from strata.pipeline.protocols.openai_bodies import past_call
from strata.pipeline.protocols.tools import Tool, Tools

_HARMLESS = {"cache_control", "inference_geo", "metadata", "model", "service_tier", "speed"}
_KEEP_THOUGHTS = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_NEUTRAL: dict[str, list[Any]] = {
    "context_management": [{"edits": []}, {}, _KEEP_THOUGHTS],
    "mcp_servers": [[]],
}


class _Text(Struct, tag="text"):
    text: str


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _Redacted(Struct, tag="redacted_thinking"):
    """Only the service that wrote it can read it."""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Any = None


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


_BLOCKS = {kind.__struct_config__.tag: kind for kind in (_Text, _Thinking, _Redacted, _ToolUse, _ToolResult)}
_BLOCKS_OF = {"user": (_Text, _ToolResult), "assistant": (_Text, _Thinking, _Redacted, _ToolUse)}


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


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


class _Thought(Struct):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(Struct, forbid_unknown_fields=True):
    effort: str | None = None  # a hint to models that were trained on it
    format: _Format | None = None


class Body(Struct, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: int | None = None
    output_config: _Output = field(default_factory=_Output)
    stop_sequences: list[str] | None = None
    stream: bool = False
    system: str | list[Json] = ""
    temperature: float | None = None
    thinking: _Thought = field(default_factory=_Thought)
    tool_choice: _Choice = field(default_factory=_Choice)
    tools: list[_Tool] = field(default_factory=list)
    top_k: int | None = None
    top_p: float | None = None

    def call(self) -> Call:
        system = _joined(self.system, "system")
        messages = (
            [{"role": "system", "content": system}] if (system := without_client_header(system)) else []
        )
        for index, message in enumerate(self.messages):
            messages += _for_template(message, f"messages[{index}].content")
        last = messages[-1]
        continues = len(messages) > 1 and last["role"] == "assistant" and "tool_calls" not in last
        prefill = messages.pop()["content"] if continues else ""
        sampling = {name: getattr(self, name) for name in ("max_tokens", "temperature", "top_k", "top_p")}
        return Call(
            messages,
            sampling | {"stop": self.stop_sequences},
            self._tools(),
            self.output_config.format.schema if self.output_config.format else None,
            {"enable_thinking": self.thinking.type != "disabled"},
            prefill,
            self.thinking.budget_tokens,
        )

    def _tools(self) -> Tools:
        choice, offered = self.tool_choice, []
        for index, tool in enumerate(self.tools):
            if tool.type not in (None, "custom"):
                raise unsupported(
                    f"tools[{index}]", f"tools[{index}]: a tool of type {str(tool.type)[:60]!r}"
                )
            if tool.input_schema is None:
                raise BadParameter(f"tools[{index}]", f"tools[{index}] has no input_schema")
            description = tool.description
            if tool.input_examples:
                examples = json.dumps(tool.input_examples, ensure_ascii=False)
                description = f"{description or ''}\nExamples: {examples}".lstrip()
            offered.append(Tool(tool.name, description, tool.input_schema, bool(tool.strict)))
        if choice.type == "none":
            return Tools()
        only = choice.name if choice.type == "tool" else None
        return Tools(offered, choice.type != "auto", only, not choice.disable_parallel_tool_use)


def read(body: object) -> Body:
    return read_body(body, Body, _HARMLESS, _NEUTRAL)


def _for_template(message: _Message, path: str) -> list[Json]:
    """Each tool result becomes a message of its own."""
    blocks = _blocks(message.content, path, _BLOCKS_OF.get(message.role, (_Text,)))
    results = [
        _result(b, f"{path}[{index}].content") for index, b in enumerate(blocks) if isinstance(b, _ToolResult)
    ]
    texts = [block.text for block in blocks if isinstance(block, _Text)]
    if results and not texts:
        return results
    optional = {
        "reasoning_content": "\n".join(block.thinking for block in blocks if isinstance(block, _Thinking)),
        "tool_calls": [past_call(b.id, b.name, b.input) for b in blocks if isinstance(b, _ToolUse)],
    }
    given = {key: value for key, value in optional.items() if value}
    return [*results, {"role": message.role, "content": "\n".join(texts), **given}]


def _result(block: _ToolResult, path: str) -> Json:
    text = _joined(block.content or "", path)
    return {
        "role": "tool",
        "tool_call_id": block.tool_use_id,
        "content": f"Error: {text}" if block.is_error else text,
    }


def _joined(content: str | list[Json], path: str) -> str:
    return "\n".join(block.text for block in _blocks(content, path, (_Text,)))


def _blocks(content: str | list[Json], path: str, allowed: tuple[type, ...]) -> list[Any]:
    if isinstance(content, str):
        return [_Text(content)]
    blocks = []
    for index, block in enumerate(content):
        name = str(block.get("type"))[:40]
        if (kind := _BLOCKS.get(name)) is None or kind not in allowed:
            raise unsupported(f"{path}[{index}]", f"{path}[{index}]: a block of type {name!r} in this place")
        blocks.append(read_part(block, kind, f"{path}[{index}]"))
    return blocks
