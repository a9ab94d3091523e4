"""Harmony, gpt-oss's format. An answer is a series of messages, each with a header that names its channel:

<|channel|>analysis<|message|>reasoning<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
<|start|>assistant<|channel|>final<|message|>content<|return|>
"""

import re

from strata.model.text.chat import Json, Reasoning
from strata.model.text.formats.base import ChatFormat
from strata.model.text.grammar import Constraint, Rules, literal
from strata.model.text.loose_json import dump, read_arguments
from strata.model.text.scanner import Scan, Scanner, Sink, discard

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = (
    f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end")
)
_FINAL = f"{_CHANNEL}final{_MESSAGE}"
_BODY_ENDS = (_END, _START, _CHANNEL)
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=\s*([\w.:-]+)")


class Harmony(ChatFormat):
    name = "harmony"
    signature = (_CHANNEL, _MESSAGE)
    end_tokens, message_ends = ("<|return|>", "<|call|>"), (_END,)
    plain_markers, control_markers = (), (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    reasoning_start, reasoning_end = f"{_CHANNEL}analysis", _END
    always_reasons = True
    call_openers = ("to=functions.",)

    def adapt(self, messages: list[Json], tools: list[Json], source: str) -> tuple[list[Json], list[Json]]:
        """The template takes one call in a message, with its result next."""
        adapted: list[Json] = []
        waiting: list[Json] = []  # calls that go before their results
        for message in messages:
            if message["role"] == "tool" and waiting:
                ids = [call.get("id") for call in waiting]
                index = ids.index(wanted) if (wanted := message.get("tool_call_id")) in ids else 0
                _add_call(adapted, waiting.pop(index))
            elif message["role"] == "assistant":
                waiting = list(message.get("tool_calls", []))
                message = _with_thinking(message)
            adapted.append(message)
        return adapted, list(map(_printable, tools))

    def open_answer(self, prompt: str, reasons: bool, unwanted: bool, start: str) -> tuple[str, Reasoning]:
        return (prompt + _FINAL + start, "off") if start else (prompt, "optional")

    def read(self, text: Scanner) -> Scan[None]:
        header_starts = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, "to=")
        if text.options.reasoning == "off" or not (yield from text.sees(*header_starts)):
            yield from self._read_body(text, text.content)
        while not (yield from text.at_end()):
            pieces: list[str] = []
            if not (yield from text.until((_MESSAGE,), pieces.append)):
                return
            text.take(len(_MESSAGE))
            yield from self._read_message(text, "".join(pieces))

    def closing(self, text: Scanner) -> str:
        return f"{_END}{_START}assistant" + ("" if text.options.tools else _FINAL)

    def _read_message(self, text: Scanner, header: str) -> Scan[None]:
        channel = ["final", *_CHANNEL_NAME.findall(header)][-1]
        recipient = next((name for name in _RECIPIENT.findall(header) if name != "assistant"), None)
        if recipient is None:
            text.in_reasoning = channel == "analysis"
            yield from self._read_body(text, text.reasoning if text.in_reasoning else text.content)
            if channel == "analysis":
                text.end_reasoning()
            return
        name = recipient.removeprefix("functions.")
        is_function = name in text.options.tools or (name != recipient and text.options.tools)
        if is_function and (yield from text.sees("{")):
            text.call(name)
            yield from read_arguments(text, _BODY_ENDS)
        yield from self._read_body(text, discard)  # such as code for a built-in tool, which nobody runs

    def _read_body(self, text: Scanner, sink: Sink) -> Scan[None]:
        if (yield from text.until(_BODY_ENDS, sink)) == _END:
            text.take(len(_END))

    def grammar(self, constraint: Constraint, reasoning: Reasoning) -> str:
        rules = Rules()
        prose = rules.text_without(*self.control_markers)
        content = f"{prose}?"
        if (schema := constraint.schema) is not None:
            content = rules.json(schema, schema, constraint.strict_schema)
        if reasoning == "off":
            return rules.grammar(content)
        header_end = f'((" " | " "? {literal(_CONSTRAIN)}) "json")? {literal(_MESSAGE)}'
        analysis = literal(f"{_CHANNEL}analysis{_MESSAGE}")
        preamble = f" | {literal(f'{_CHANNEL}commentary{_MESSAGE}')}" * constraint.allows_prose
        earlier = rules.lazy(f"({analysis}{preamble}) {prose} {literal(_END)}")
        lasts = [rules.terminal(f"{analysis} {prose}")]  # reasoning, which the router will close
        if not constraint.must_call:
            final = rules.terminal(f"{literal(_CHANNEL + 'final')} {header_end}")
            lasts.append(f"{final} {content}")
        channel = literal(f"{_CHANNEL}commentary")
        for tool in constraint.tools:
            recipient = literal(f" to=functions.{tool.name}")
            header = rules.terminal(f"({channel} {recipient} | {recipient} {channel}) {header_end}")
            lasts.append(f"{header} {rules.arguments(tool)}")
        return rules.grammar(f"({earlier} {literal(_START + 'assistant')})* ({' | '.join(lasts)})")


def _printable(tool: Json) -> Json:
    """The template fails on a tool without a description, and on a choice whose default is no string."""
    function = {"description": ""} | tool["function"]
    schema = function.get("parameters", {})
    if isinstance(properties := schema.get("properties"), dict):
        properties = {name: _with_default_as_text(each) for name, each in properties.items()}
        function["parameters"] = schema | {"properties": properties}
    return tool | {"function": function}


def _with_default_as_text(schema: object) -> object:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    return (
        schema | {"default": dump(schema["default"])} if schema.get("enum") or schema.get("oneOf") else schema
    )


def _with_thinking(message: Json) -> Json:
    """With calls, the template takes reasoning or content, but refuses both."""
    thinking = message.get("reasoning_content")
    if "tool_calls" in message and thinking and message["content"]:
        return message | {"thinking": f"{thinking}\n\n{message['content']}", "content": ""}
    return message | {"thinking": thinking} if thinking else message


def _add_call(messages: list[Json], call: Json) -> None:
    if "tool_calls" in messages[-1]:
        messages[-1] = messages[-1] | {"tool_calls": [call]}
    else:
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
