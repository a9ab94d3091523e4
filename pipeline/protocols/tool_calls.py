"""Reads tool calls from a model's text, in any of the formats that model/text/template.py lists."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from strata.model.text.template import CALL_END, CALL_LIST, CALL_START
from strata.pipeline.protocols.bodies import check_size
from strata.pipeline.protocols.tools import Tools, type_name
from strata.shm.errors import InputError

_FUNCTION = "<function="
OPENING = re.compile(rf"(?:{re.escape(CALL_LIST)}|{CALL_START})\s*(?=[\[{{]|{_FUNCTION})")
_NEXT_OBJECT = re.compile(r"[\s,\[]*(?=\{)")
_CLOSING = re.compile(rf"(?:\s*\])?(?:\s*{CALL_END})?")
_CUT_JSON = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"(?:\s*,\s*"arguments"\s*:\s*(.*))?', re.DOTALL)
_XML_NAME = re.compile(rf"{_FUNCTION}([^<>\n]+)>")
_XML_KEY = re.compile(r"\s*<parameter=([^<>\n]+)>\n?")
# A value may itself hold `</parameter>`, so what follows decides.
_XML_VALUE_END = re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|</function>|\Z))")
_XML_END = re.compile(r"\s*</function>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's templates print them
_DECODER = json.JSONDecoder(strict=False)  # models put real line breaks into strings


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object, unless the answer was cut off inside it


def could_open(text: str) -> bool:
    """Whether more text could make this the opening of a call."""
    return any(
        _FUNCTION.startswith(text[len(opener) :].lstrip()) and opener.startswith(text[: len(opener)])
        for opener in (CALL_LIST, CALL_START)
    )


def read_calls(text: str, tools: Tools, cut_off: bool) -> Iterator[ToolCall | str]:
    """The calls and the text around them. What is not a well-formed call stays text."""
    done = 0
    for opening in OPENING.finditer(text):
        if opening.start() < done:
            continue
        if text.startswith(_FUNCTION, opening.end()):
            calls, end = _xml_call(text, opening.end(), tools, cut_off)
        else:
            calls, end = _json_calls(text, opening.end(), cut_off)
        if end > opening.end():
            yield text[done : opening.start()].rstrip()
            yield from calls
            done = closing.end() if (closing := _CLOSING.match(text, end)) else end
    rest = text[done:].strip()
    if rest and not (cut_off and (CALL_END.startswith(rest) or could_open(rest))):
        yield text[done:]


def as_object(arguments: object) -> dict[str, Any]:
    """A call's arguments. Those that were cut off count as none, or they would fail every later turn."""
    try:
        value = _load(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _json_calls(text: str, at: int, cut_off: bool) -> tuple[list[ToolCall], int]:
    calls: list[ToolCall] = []
    while start := _NEXT_OBJECT.match(text, at):
        try:
            call, end = _load_from(text, start.end())
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = _load(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            if cut_off and (cut := _CUT_JSON.match(text, start.end())):
                calls.append(ToolCall(cut[1], cut[2] or ""))
            break
        if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
            return calls, at
        calls.append(ToolCall(call["name"], _dump(arguments)))
        at = end
    return calls, len(text) if cut_off and (start or not text[at:].strip("[, \n")) else at


def _xml_call(text: str, start: int, tools: Tools, cut_off: bool) -> tuple[list[ToolCall], int]:
    if not (name := _XML_NAME.match(text, start)):
        return [], len(text) if cut_off else start
    tool, arguments, at = tools.named(name[1]), {}, name.end()
    while (key := _XML_KEY.match(text, at)) and (value_end := _XML_VALUE_END.search(text, key.end())):
        arguments[key[1]] = _typed(text[key.end() : value_end.start()], tool.types(key[1]))
        at = value_end.end()
    if end := _XML_END.match(text, at):
        return [ToolCall(tool.name, _dump(arguments))], end.end()
    return ([ToolCall(tool.name, _dump(arguments)[:-1])], len(text)) if cut_off else ([], start)


def _typed(text: str, types: set[str]) -> object:
    """XML has only text, so the schema says whether `2` is a number."""
    try:
        value = _load(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, str):
        return text
    fits = type_name(value) in types or (type_name(value) == "integer" and "number" in types)
    return value if fits or "string" not in types else text


def _load(text: str) -> Any:
    value, end = _load_from(text.strip(), 0)
    if end < len(text.strip()):
        raise ValueError("more follows the JSON value")
    return value


def _load_from(text: str, at: int) -> tuple[Any, int]:
    """Raises ValueError for all that a reply could not hold, such as NaN or half a surrogate pair."""
    try:
        value, end = _DECODER.raw_decode(text, at)
        check_size(value)
    except (RecursionError, InputError):
        raise ValueError("the JSON value is nested too deeply") from None
    _dump(value).encode()
    return value, end


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
