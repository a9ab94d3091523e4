"""Gemma 4. Its calls look like JSON, but keys are bare and a token of its own quotes strings:

<|channel>thought
reasoning<channel|><|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
"""

import json
import math
import re

from strata.model.text.chat import Json, Reasoning, Tool
from strata.model.text.formats.base import ChatFormat
from strata.model.text.grammar import Constraint, Rules, literal
from strata.model.text.loose_json import read_arguments
from strata.model.text.scanner import Scan, Scanner
from strata.model.text.schemas import properties_of, types_of, variants, without_property_names

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_NAME = re.compile(r"[\w.:-]*")
_BARE_KEY = re.compile(r"[\w.$-]+")
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_OWN_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
_OWN_KEYWORDS |= {"prefixItems", "additionalItems"}


class Gemma(ChatFormat):
    name = "gemma"
    signature = (_OPENER,)
    turn_openers = ("<|turn>",)
    end_tokens = ("<eos>", "<turn|>", "<|tool_response>")
    reasoning_start, reasoning_label, reasoning_end = "<|channel>", "thought", "<channel|>"
    plain_markers, control_markers = (), (reasoning_start, reasoning_end, _OPENER, _CLOSER, _QUOTE)
    reasons_again = True
    call_openers, loose_openers = (_OPENER,), ("call:",)

    def open_answer(self, prompt: str, reasons: bool, unwanted: bool, start: str) -> tuple[str, Reasoning]:
        if prompt.endswith("<turn|>\n"):  # early templates end the turn after a call that had content
            prompt += "<|turn>model\n"
        return super().open_answer(prompt, reasons, unwanted, start)

    def read_calls(self, text: Scanner) -> Scan[bool]:
        is_opened = yield from text.accept(_OPENER)
        yield from text.accept("call:")
        name = yield from text.run(_NAME)
        if not name or not (is_opened or name in text.options.tools) or (yield from text.peek()) != "{":
            return False
        text.call(name)
        yield from read_arguments(text, (_CLOSER, _OPENER), _QUOTE)
        yield from text.accept(_CLOSER)
        return True

    def write_calls(self, rules: Rules, constraint: Constraint, prose: str) -> str:
        calls = (
            f"{literal(tool.name)} {_Values(rules, tool).arguments()} {literal(_CLOSER)}"
            for tool in constraint.tools
        )
        call, opener = rules.add(" | ".join(calls)), literal(_OPENER + "call:")
        return (
            f"{rules.terminal(f'{prose} {opener}')} {call}"
            + f" ({opener} {call})*" * constraint.parallel_calls
        )


class _Values:
    """Writes rules for a tool's values. What Gemma's notation cannot enforce is asked for in JSON."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules, self._root, self._strict = rules, tool.schema or {"properties": {}}, tool.strict
        self._written: dict[str, str] = {}

    def arguments(self) -> str:
        return self._value(self._root | {"type": "object"})

    def _value(self, schema: object) -> str:
        if (key := json.dumps(schema)) not in self._written:
            name = self._written[key] = self._rules.new_name()  # first, since a schema may refer to itself
            found = variants(schema, self._root)
            choices = [self._typed(each, kind) for each in found for kind in types_of(each) or _ALL_TYPES]
            self._rules.add(" | ".join(choices) or '"null"', name)
        return self._written[key]

    def _typed(self, variant: Json, kind: str) -> str:
        if kind == "string":
            return f"{literal(_QUOTE)} {self._rules.bare_string(variant, _QUOTE, self._strict)}"
        variant = without_property_names(variant, self._root)
        if kind in ("object", "array") and (variant.keys() <= _OWN_KEYWORDS or not self._strict):
            return (
                f'"{{" {self._members(variant)} "}}"'
                if kind == "object"
                else f'"[" {self._items(variant)} "]"'
            )
        return self._rules.json(variant | {"type": kind}, self._root, self._strict)

    def _items(self, variant: Json) -> str:
        leading, others = variant.get("prefixItems", []), variant.get("items", {})
        if isinstance(others, list):  # a tuple, in the older drafts
            leading, others = others, variant.get("additionalItems", {})
        least, most = variant.get("minItems", 0), variant.get("maxItems", math.inf)
        most = min(most, len(leading)) if others is False else most
        items = (leading or [others])[: min(most, len(leading) or 1)]
        rule = ""
        if most > len(items):
            counts = f"{max(least - len(items), 0)},{'' if most == math.inf else most - len(items)}"
            rule = f'("," {self._value(others)}){{{counts}}}'
        for index in reversed(range(len(items))):
            comma = '","' if index else ""
            rule = self._rules.add(f"{comma} {self._value(items[index])} {rule}") + "?" * (index >= least)
        return rule

    def _members(self, variant: Json) -> str:
        properties, required = properties_of(variant)
        others = variant.get("additionalProperties", "properties" not in variant)
        if not properties and others is not False:
            member = self._rules.add(f"/[a-zA-Z0-9_.-]+:/ {self._value(others)}")
            return f'({member} ("," {member})*)?'
        # From the last key back, in the template's order: `first` has no comma before it, and `rest` has.
        first = rest = ""
        for name in sorted(properties, key=str.lower, reverse=True):
            key = name if _BARE_KEY.fullmatch(name) else _QUOTE + name + _QUOTE
            member, is_optional = (
                f"{literal(key + ':')} {self._value(properties[name])}",
                name not in required,
            )
            first = self._rules.add(f"{member} {rest}" + f" | {first}" * (is_optional and bool(first)))
            rest = self._rules.add(f'("," {member}){"?" * is_optional} {rest}')
        return first and first + "?" * (not required)
