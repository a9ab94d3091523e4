"""Writes the llguidance grammar of an answer. The router puts the thought in front of it."""

import json
from typing import Any

from strata.model.text.template import CALL_END, CALL_LIST, CALL_START, CallFormat
from strata.pipeline.protocols.bodies import unsupported
from strata.pipeline.protocols.tools import Tool, Tools, types_of
from strata.shm.errors import InputError

MAX_CHARACTERS = 1 << 18

# One layout, that of the templates. With free white space, a model can fill its whole answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TERMINALS = r"""
ANY: /(?s:.*)/
PROSE: ANY & ~(ANY /<tool_call>|<\|tool_call\|>/ ANY) & ~(/\s*<think>/ ANY)
VALUE: ANY & ~(ANY "</parameter>" ANY)
"""
_VALUE_END = json.dumps("\n</parameter>\n")


def write_grammar(schema: dict[str, Any] | None, tools: Tools, call_format: CallFormat | None) -> str | None:
    """None if any answer will do."""
    strict = any(tool.strict for tool in tools.offered)
    if schema is None and not tools.required and not strict:
        return None
    rules = _Rules()
    answers = []
    if not tools.required:
        answers.append("PROSE?" if schema is None else rules.json(schema, strict=True))
    if call_format:
        answers.append(_calls(rules, tools, call_format, after_prose=schema is None and not tools.required))
    return "\n".join([f"answer: {' | '.join(answers)}", *rules.lines, _TERMINALS])


class _Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._characters = 0

    def add(self, body: str, terminal: bool = False) -> str:
        """Returns the new rule's name."""
        name = f"{'T' if terminal else 'r'}{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            problem = f"the schemas to enforce come to more than {MAX_CHARACTERS} characters"
            raise InputError(problem, "invalid_schema")
        return name

    def json(self, schema: dict[str, Any], strict: bool) -> str:
        """Unless it is strict, keywords that llguidance cannot enforce are passed over."""
        options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
        return self.add(f"%json {json.dumps(schema | {'x-guidance': options})}")


def _calls(rules: _Rules, tools: Tools, call_format: CallFormat, after_prose: bool) -> str:
    write = _xml_call if call_format == "xml" else _json_call
    call = rules.add(
        " | ".join(write(rules, tool) for tool in tools.offered if tools.only in (None, tool.name))
    )
    repeat = tools.parallel and tools.only is None
    start = _text(CALL_START)
    first = rules.add(f"PROSE {start}", terminal=True) if after_prose else start
    if call_format == "list":  # Granite opens its list with either marker
        opening = f"({'PROSE? ' * after_prose}{CALL_LIST} | {first})"
        return f'{opening} "[" {call}' + f' (", " {call})*' * repeat + ' "]"'
    rest = rules.add(rf'"\n" {call} "\n" {_text(CALL_END)}')
    return f"{first} {rest}" + rf' ("\n" {start} {rest})*' * repeat


def _json_call(rules: _Rules, tool: Tool) -> str:
    schema = tool.schema or {"additionalProperties": False}
    head = _text(f'{{"name": "{tool.name}", "arguments": ')
    return f'{head} {rules.json(schema | {"type": "object"}, tool.strict)} "}}"'


def _xml_call(rules: _Rules, tool: Tool) -> str:
    schema = tool.schema or {}
    if tool.strict and (keys := sorted(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"})):
        raise unsupported("tools", f"for this model, {keys[0]} at the top of a strict tool's schema")
    required = schema.get("required")
    required = dict.fromkeys(map(str, required)) if isinstance(required, list) else {}
    items = [_text(f"<function={tool.name}>\n")]
    for name in tool.parameters() | required:
        parameter = rules.add(_text(f"<parameter={name}>\n") + " " + _xml_value(rules, tool, name))
        items.append(parameter if name in required else f"{parameter}?")
    return " ".join([*items, _text("</function>")])


def _xml_value(rules: _Rules, tool: Tool, name: str) -> str:
    """Strings stand bare, and all else is JSON."""
    choices = []
    for schema in tool.alternatives(name):
        types = types_of(schema)
        if "string" in types or not schema:
            choices.append(rules.add(f"({_bare_string(schema, tool.strict)}) {_VALUE_END}", terminal=True))
        if "boolean" in types and not schema.keys() & {"enum", "const"}:
            choices.append(f'("True" | "False") {_VALUE_END}')  # as Qwen's templates print them
        if others := [kind for kind in types if kind != "string"] or (schema and not types):
            value = schema | {"type": others} if isinstance(others, list) else schema
            if '"$ref"' in json.dumps(value):
                value = value | {
                    k: v for k, v in (tool.schema or {}).items() if k in ("$defs", "definitions")
                }
            choices.append(f"{rules.json(value, tool.strict)} {_VALUE_END}")
    return f"({' | '.join(choices)})"


def _bare_string(schema: dict[str, Any], strict: bool) -> str:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(listed, list) and (words := [word for word in listed if isinstance(word, str)]):
        return " | ".join(map(_text, words))
    if strict and (keys := sorted(schema.keys() & {"pattern", "format", "allOf", "not"})):
        raise unsupported("tools", f"for this model, {keys[0]} in a string parameter of a strict tool")
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if type(least) is not int or not (type(most) is int or most == ""):
        raise InputError("minLength and maxLength must be whole numbers", "invalid_schema")
    return f"VALUE & /(?s:.{{{least},{most}}})/" if least or most != "" else "VALUE"


def _text(text: str) -> str:
    return json.dumps(text)
