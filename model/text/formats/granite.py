"""Granite 3: `<|tool_call|>[{"name": "f", "arguments": {"a": 1}}, ...]`."""

import json

from strata.model.text.chat import Json
from strata.model.text.formats.json_calls import write_json_call
from strata.model.text.formats.qwen import OPENER, QwenJson
from strata.model.text.grammar import Constraint, Rules, literal

LIST_OPENER = "<|tool_call|>"


class Granite(QwenJson):
    name = "granite"
    signature = control_markers = (LIST_OPENER,)
    call_openers = (LIST_OPENER, OPENER)  # the models use both

    def adapt(self, messages: list[Json], tools: list[Json], source: str) -> tuple[list[Json], list[Json]]:
        """These templates leave past calls out, so they become content, as the model wrote them."""
        return (messages if "tool_calls" in source else list(map(_with_calls_as_content, messages))), tools

    def write_calls(self, rules: Rules, constraint: Constraint, prose: str) -> str:
        call = rules.add(" | ".join(write_json_call(rules, tool) for tool in constraint.tools))
        first = rules.terminal(f"{prose} ({literal(LIST_OPENER)} | {literal(OPENER)})")
        return f'{first} "[" {call}' + f' (", " {call})*' * constraint.parallel_calls + ' "]"'


def _with_calls_as_content(message: Json) -> Json:
    if functions := [call.get("function", call) for call in message.get("tool_calls", [])]:
        return message | {
            "content": message["content"] + LIST_OPENER + json.dumps(functions, ensure_ascii=False)
        }
    return message
