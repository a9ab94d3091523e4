"""Renders a conversation with a model's Jinja template, in the dialect that transformers defines."""

import json
from collections.abc import Callable, Mapping
from datetime import date
from functools import cached_property
from typing import Any, Literal, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from strata.shm.errors import InputError

# How a model writes tool calls:
#   list   <|tool_call|>[{"name": ..., "arguments": ...}, ...]
#   json   <tool_call>{"name": ..., "arguments": ...}</tool_call>, for each
#   xml    <tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>, for each
CallFormat = Literal["list", "json", "xml"]
# Whether an answer cannot have a thought, may begin with one, or begins inside one.
Thought = Literal["off", "optional", "open"]

CALL_LIST, CALL_START, CALL_END = "<|tool_call|>", "<tool_call>", "</tool_call>"
THOUGHT_START, THOUGHT_END = "<think>", "</think>"
# What goes before a grammar's rule `answer`, so that the thought stays free.
GRAMMAR_STARTS = {
    "off": "start: answer",
    "open": "start: thought /\\n{1,2}/? answer\nthought[lazy]: /(?s:.*)<\\/think>/",
    "optional": "start: (thought /\\n{1,2}/?)? answer\nthought[lazy]: /<think>(?s:.*)<\\/think>/",
}

_RESERVED = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
_PROBE = "strata_probe"


def call_format(source: str) -> CallFormat | None:
    """A template teaches the model its format, so its source shows which one that is."""
    if CALL_START in source:
        return "xml" if "<function=" in source else "json"
    return "list" if CALL_LIST in source else None


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        variables = {"bos_token": bos_token, "eos_token": eos_token, "documents": None}
        try:
            self._template = environment.from_string(source, globals={"raise_exception": _raise} | variables)
        except jinja2.TemplateSyntaxError as error:
            problem = f"the model's chat template is broken at line {error.lineno}: {error.message}"
            raise InputError(problem, code="bad_chat_template") from None
        self._thinks = THOUGHT_START in source
        self._omits_calls = call_format(source) == "list" and "tool_calls" not in source

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        variables: Mapping[str, Any],
        today: date,
        prefill: str,
    ) -> tuple[str, Thought]:
        """The prompt for the assistant's next turn, and where that leaves its thought."""
        if reserved := sorted(_RESERVED & variables.keys()):
            raise InputError(f"the template variable {reserved[0]} cannot be set", "unsupported_parameter")
        if "reasoning_effort" in variables and not self._thinks:
            raise InputError(
                "reasoning_effort is set, but this model does not think", "unsupported_parameter"
            )
        if self._omits_calls:
            messages = list(map(_with_calls_as_content, messages))
        if any(message["role"] == "system" for message in messages[1:]) and not self._takes_late_system:
            # Moving them to the top would change the prompt's start, and so defeat the prefix cache.
            messages[1:] = [{**m, "role": "user"} if m["role"] == "system" else m for m in messages[1:]]
        prompt = self._run(messages, today.strftime, tools=tools or None, **variables)

        unwanted = variables.get("enable_thinking") is False or bool(prefill)
        if prompt.rstrip().endswith(THOUGHT_START):
            return (f"{prompt}\n{THOUGHT_END}\n\n{prefill}", "off") if unwanted else (prompt, "open")
        closed = prompt.rstrip().endswith(THOUGHT_END)
        return prompt + prefill, "optional" if self._thinks and not closed and not prefill else "off"

    def _run(
        self, messages: list[dict[str, Any]], strftime: Callable[[str], str], /, **variables: Any
    ) -> str:
        fixed = {"messages": messages, "add_generation_prompt": True, "strftime_now": strftime}
        try:
            return self._template.render(variables | fixed)
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"the model's chat template refused the messages: {error}"
            raise InputError(problem, code="invalid_messages") from None

    @cached_property
    def _takes_late_system(self) -> bool:
        turns = [("user", "a"), ("assistant", "b"), ("system", _PROBE), ("user", "c")]
        try:
            return _PROBE in self._run([{"role": role, "content": text} for role, text in turns], str)
        except InputError:
            return False


def _with_calls_as_content(message: dict[str, Any]) -> dict[str, Any]:
    calls = message.get("tool_calls")
    if not calls or not isinstance(calls, list):
        return message
    functions = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    return {**message, "content": message["content"] + CALL_LIST + _to_json(functions)}


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """The messages, each with one string as its content."""
    if not isinstance(messages, list) or not messages:
        raise InputError("messages must be a list of at least one message", code="invalid_messages")
    return [_checked_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _checked_message(name: str, message: object) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InputError(f"{name} must be an object with a role and content", code="invalid_messages")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{name}.content must be a string or a list of text parts", code="invalid_messages")
    return {**message, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
