"""The keys that a row may set, and how they become a request."""

import contextlib
import re
from datetime import date
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from strata.model.text.chat import Tool
from strata.pipeline.batch.records import Fields, as_text, is_blank, whole
from strata.pipeline.config import Samples
from strata.shm.errors import InputError
from strata.workers.request import Request, SamplingParams


class RowKeys(SamplingParams, frozen=True, kw_only=True):
    id: str | int | None = None
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    system: str | None = None
    raw: bool = False
    state_hash: bool = False
    schema: dict[str, Any] | None = None
    thinking: bool | None = None
    n: Samples | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Annotated[str, Meta(min_length=1)] | dict[str, Any] | None = None


KEYS = frozenset(RowKeys.__struct_fields__)
# Ordinary data has columns with these names, and their values would pass for options.
EVERYDAY_KEYS = frozenset(("system", "n", "temperature", "seed", "stop"))

_SAMPLING_KEYS = frozenset(SamplingParams.__struct_fields__)
_SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_TEXT_KEYS = {"id", "prompt", "system", "stop", "tool_choice"}
_FRACTIONS = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
_FRACTION = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?")
_WHOLE = re.compile(r"([-+]?\d{1,30})([.,]00?)?")  # 64.0 is 64, but 1.000 may be a thousand
_SWITCHES = {"raw", "state_hash", "thinking", "ignore_eos"}
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class _Function(Struct):
    """A tool as OpenAI's or Anthropic's API describes it."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


def from_cell(key: str, cell: Any) -> Any:
    """The value that a table's cell gives a key. Text that fits no type stays text, for the check to name."""
    if is_blank(cell):
        return None
    if key in ("prompt", "system") and not isinstance(cell, list):
        return as_text(cell)
    if key == "id" and type(whole(cell)) is not int:
        return as_text(cell).strip()
    if not isinstance(cell, str):
        return _without_nulls(cell)
    word = cell.strip()
    if word.startswith(("[", "{")):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(word)
    if key == "stop":
        return cell
    if key in _SWITCHES:
        return _TRUTH.get(word.lower(), word)
    if key in _FRACTIONS and _FRACTION.fullmatch(word):
        return float(word.replace(",", "."))
    return int(match[1]) if (match := _WHOLE.fullmatch(word)) else word


def from_json(key: str, value: Any) -> Any:
    """A table that was saved as JSON may have its numbers and objects in quotes."""
    return from_cell(key, value) if isinstance(value, str) and key not in _TEXT_KEYS else value


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the same fields, and fills the gaps with null."""
    if isinstance(value, list | tuple):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def bare_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Takes the schema out of OpenAI's `response_format`, and refuses an object that is no schema."""
    wrapper = schema.get("json_schema", schema)
    inner = wrapper.get("schema") if isinstance(wrapper, dict) and "properties" not in wrapper else None
    schema = inner if isinstance(inner, dict) else schema
    if schema and _SCHEMA_KEYWORDS.isdisjoint(schema):  # such as an example of an answer
        shape = '{"type": "object", "properties": {"label": {"type": "string"}}, "required": ["label"]}'
        raise InputError(
            f"the schema would allow any JSON; a JSON schema looks like {shape}", "invalid_schema"
        )
    return schema


def parse_tools(tools: list[dict[str, Any]]) -> list[Tool]:
    try:
        functions = msgspec.convert([tool.get("function", tool) for tool in tools], list[_Function])
    except msgspec.ValidationError as error:
        raise InputError(f"tools must be a list of functions with a name and parameters: {error}") from None
    return [
        Tool(
            name=f.name,
            description=f.description,
            schema=f.parameters or f.input_schema,
            strict=bool(f.strict),
        )
        for f in functions
    ]


def to_request(prompt: Any, options: Fields, today: date) -> Request:
    """`prompt` is a text, token ids or messages, and `options` has checked values of the other keys."""
    request = Request(
        sampling=SamplingParams(**{key: value for key, value in options.items() if key in _SAMPLING_KEYS}),
        schema=options.get("schema"),
        thinking=options.get("thinking"),
        state_hash=options.get("state_hash"),
        today=today,
    )
    if isinstance(prompt, str) and not options.get("raw"):
        request.messages = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, str) or isinstance(prompt[0], int):
        request.prompt = prompt
    elif options.get("raw"):
        raise InputError("raw is for a text to continue, not for messages")
    else:
        request.messages = prompt
    if tools := options.get("tools"):
        request.tools = parse_tools(tools)
    if choice := options.get("tool_choice"):
        _choose_tool(request, choice)
    return request


def _choose_tool(request: Request, choice: Any) -> None:
    if choice in ("auto", "none", "required"):
        request.tool_choice = choice
        return
    function = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError('tool_choice must be "auto", "none", "required" or the name of a tool')
    request.tool_choice, request.forced_tool = "required", function["name"]
