"""Qwen's two formats, which other families have borrowed. A model of either is understood in both.

<tool_call>                                <tool_call>
{"name": "f", "arguments": {"a": 1}}       <function=f>
</tool_call>                               <parameter=a>
                                           1
                                           </parameter>
                                           </function>
                                           </tool_call>
"""

from strata.model.text.formats.base import Strings
from strata.model.text.formats.json_calls import (
    BARE_OPENER,
    FENCES,
    read_bare_call,
    read_json_calls,
    write_json_call,
)
from strata.model.text.formats.tagged import Tag, TaggedFormat
from strata.model.text.grammar import Constraint, Rules, literal
from strata.model.text.scanner import Scan, Scanner

OPENER, CLOSER = "<tool_call>", "</tool_call>"


class QwenXml(TaggedFormat):
    """Qwen3-Coder, and Qwen3.5 and later."""

    name = "qwen-xml"
    signature: Strings = (OPENER, "<function=")
    plain_markers = ("<think>", "</think>", OPENER, CLOSER)
    call_openers: Strings = (OPENER, "<function=")  # Qwen3-Coder often leaves the first out
    loose_openers = (BARE_OPENER,)
    wrapper, wraps_each_call = (OPENER, CLOSER), True
    head = Tag("<function=", (">",), "<function={}>")
    key = Tag("<parameter=", (">",), "<parameter={}>")
    value_end, call_end, padding = "</parameter>", "</function>", "\n"

    def read_calls(self, text: Scanner) -> Scan[bool]:
        if (yield from text.peek()) == "{":
            return (yield from read_bare_call(text, CLOSER))
        start = text.position
        if (yield from text.accept(OPENER, *self.control_markers)) and (
            yield from text.sees("{", "[", *FENCES)
        ):
            return (yield from read_json_calls(text, CLOSER))
        text.rewind(start)
        return (yield from super().read_calls(text))


class QwenJson(QwenXml):
    """Qwen3 and earlier, Hermes and Granite 4."""

    name = "qwen-json"
    signature: Strings = (OPENER,)

    def write_calls(self, rules: Rules, constraint: Constraint, prose: str) -> str:
        call = rules.add(" | ".join(write_json_call(rules, tool) for tool in constraint.tools))
        rest = rules.add(f'"\\n" {call} ' + literal("\n" + CLOSER))
        later = " (" + literal("\n" + OPENER) + f" {rest})*"
        return f"{rules.terminal(f'{prose} {literal(OPENER)}')} {rest}" + later * constraint.parallel_calls
