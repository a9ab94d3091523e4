"""The plain types of a chat: tools, calls, and the pieces of an answer. Every process imports this file."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

Json = dict[str, Any]

# Where a prompt leaves the model: it cannot reason, it may begin to, or it is already reasoning.
Reasoning = Literal["off", "optional", "open"]


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    schema: Json | None = None  # of its arguments
    strict: bool = False  # whether a grammar enforces the schema


class ToolCall(Struct, frozen=True):
    name: str
    arguments: str  # a JSON object, unless the answer was cut off or the model's JSON was beyond repair


class Delta(Struct, frozen=True, array_like=True):
    """A piece of an answer. A `call` has the tool's name as its text, and its `arguments` follow it."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class ParserOptions(Struct, frozen=True, kw_only=True):
    """What a parser needs to know of the request."""

    reasoning: Reasoning = "off"
    # The tools that may be called, with the JSON types of each parameter. "" stands for any other parameter.
    tools: dict[str, dict[str, list[str]]] = {}
    parallel_calls: bool = True
    enforced: bool = False  # whether a grammar shapes the answer, so that nothing needs to be forgiven


def as_object(arguments: object) -> Json:
    """A call's arguments as a dict. Broken ones count as none, or they would fail every later turn."""
    try:
        value = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def join_deltas(deltas: list[Delta]) -> tuple[str, str, list[ToolCall]]:
    """An answer's reasoning, content and calls."""
    calls: list[tuple[str, list[str]]] = []
    words: dict[str, list[str]] = {"reasoning": [], "content": []}
    for delta in deltas:
        if delta.kind == "call":
            calls.append((delta.text, []))
        else:
            (calls[-1][1] if delta.kind == "arguments" else words[delta.kind]).append(delta.text)
    whole_calls = [ToolCall(name, "".join(pieces)) for name, pieces in calls]
    return "".join(words["reasoning"]), "".join(words["content"]), whole_calls
