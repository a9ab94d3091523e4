"""Renders a conversation with a model's Jinja template, in the dialect that transformers defines."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from strata.model.text.chat import Json, Reasoning, as_object
from strata.model.text.formats import format_of
from strata.shm.errors import InputError

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_RESERVED = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
_PROBE = "strata_probe"
_SMALL_PROMPT = 1 << 20


@dataclass(frozen=True)
class Conversation:
    """All that goes into a chat prompt."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)  # in OpenAI's form, which templates expect
    variables: Json = field(default_factory=dict)
    answer_start: str = ""
    thinking: bool | None = None
    effort: str | None = None
    today: date | None = None


class PromptTooLarge(Exception):
    """The template wrote more characters than it was allowed."""


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        self._source, self._format = source, format_of(source)
        self._max_characters = _SMALL_PROMPT
        # Some templates append to lists. They only ever see copies of the request.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters.update(tojson=self._to_json, from_json=json.loads)
        variables = {"bos_token": bos_token, "eos_token": eos_token, "documents": None}
        try:
            self._template = environment.from_string(source, globals={"raise_exception": _raise} | variables)
        except jinja2.TemplateSyntaxError as error:
            problem = f"the model's chat template is broken at line {error.lineno}: {error.message}"
            raise InputError(problem, code="bad_chat_template") from None

    def render(self, chat: Conversation, max_characters: int = _SMALL_PROMPT) -> tuple[str, Reasoning]:
        """The prompt for the assistant's next turn, and where that leaves its reasoning."""
        if reserved := sorted(_RESERVED & chat.variables.keys()):
            raise InputError(f"the template variable {reserved[0]} cannot be set", "unsupported_parameter")
        self._max_characters = max(max_characters, _SMALL_PROMPT)
        variables = self._reasoning_variables(chat) | chat.variables
        if "enable_thinking" in variables:  # DeepSeek's own templates know it by a shorter name
            variables.setdefault("thinking", variables["enable_thinking"])
        messages, tools = self._format.adapt(self._place_system(chat.messages), chat.tools, self._source)
        prompt = self._run(messages, chat.today, {"tools": tools or None} | variables)
        reasons, unwanted = self._format.reasons(self._source), variables.get("enable_thinking") is False
        return self._format.open_answer(prompt, reasons, unwanted, chat.answer_start)

    def _reasoning_variables(self, chat: Conversation) -> Json:
        thinking, effort = chat.thinking, chat.effort
        if thinking is None and effort is not None:
            thinking = effort != "none"
        if effort == "none" or thinking is False:
            effort = EFFORTS[0] if self._format.always_reasons else None
        variables: Json = {} if thinking is None else {"enable_thinking": thinking}
        if effort in EFFORTS and self._efforts:
            wanted = EFFORTS.index(effort)
            nearest = min(reversed(self._efforts), key=lambda level: abs(EFFORTS.index(level) - wanted))
            variables["reasoning_effort"] = nearest
        return variables

    @cached_property
    def _efforts(self) -> list[str]:
        """The levels of effort that the template knows, lowest first. Each is tried out."""
        if "reasoning_effort" not in self._source:
            return []

        def rendered(level: str) -> str | None:
            return self._try([("user", "a")], {"enable_thinking": True, "reasoning_effort": level})

        unknown = rendered(_PROBE)
        if unknown and _PROBE in unknown.lower():  # the template prints any word; assume the usual three
            return ["low", "medium", "high"]
        named = [level for level in EFFORTS if re.search(f"[\"']{level}[\"']", self._source)]
        known = {level: prompt for level in named if (prompt := rendered(level)) is not None}
        # If an unknown word gives yet another prompt, the template has an unnamed default below its levels.
        if known and unknown is not None and unknown not in known.values():
            lowest = EFFORTS.index(next(iter(known)))
            return [*EFFORTS[max(lowest - 1, 0) : lowest], *known]
        return list(known)

    def _place_system(self, messages: list[Json]) -> list[Json]:
        """For templates that take one system message: the leading ones are joined, and later ones become the
        user's. Moving those to the top would change the prompt's start, and so defeat the prefix cache."""
        if not any(message["role"] == "system" for message in messages[1:]) or self._takes_late_system:
            return messages
        leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        joined = [first | {"content": "\n\n".join(m["content"] for m in leading)} for first in leading[:1]]
        return joined + [
            m | {"role": "user"} if m["role"] == "system" else m for m in messages[len(leading) :]
        ]

    @cached_property
    def _takes_late_system(self) -> bool:
        turns = [
            ("system", "a"),
            ("user", "b"),
            ("assistant", _PROBE),
            ("system", _PROBE[::-1]),
            ("user", "c"),
        ]
        return _PROBE[::-1] in (self._try(turns, {}) or "").partition(_PROBE)[2]

    def _try(self, turns: list[tuple[str, str]], variables: Json) -> str | None:
        try:
            return self._run([{"role": role, "content": text} for role, text in turns], date.min, variables)
        except InputError:
            return None

    def _run(self, messages: list[Json], today: date | None, variables: Json) -> str:
        strftime = (today or date.today()).strftime
        fixed = {"messages": messages, "add_generation_prompt": True, "strftime_now": strftime}
        try:
            return self._joined(self._template.generate(variables | fixed))
        except (PromptTooLarge, MemoryError):
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"the model's chat template refused the messages: {str(error)[:1000]}"
            raise InputError(problem, code="invalid_messages") from None

    def _joined(self, pieces: Iterable[str]) -> str:
        def counted() -> Iterator[str]:
            total = 0
            for piece in pieces:
                if (total := total + len(piece)) > self._max_characters:
                    raise PromptTooLarge
                yield piece

        return "".join(counted())

    def _to_json(self, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
        # Indentation multiplies a deep value's size, so that is counted while it is written.
        return encoder.encode(value) if encoder.indent is None else self._joined(encoder.iterencode(value))


def checked_messages(messages: object) -> list[Json]:
    """The messages as templates expect them: one string as content, and a dict as a call's arguments."""
    if not isinstance(messages, list) or not messages:
        raise InputError("messages must be a list of at least one message", code="invalid_messages")
    return [_checked_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _checked_message(name: str, message: object) -> Json:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InputError(f"{name} must be an object with a role and content", code="invalid_messages")
    checked = dict(message)
    content, calls = checked.get("content"), checked.pop("tool_calls", None)
    if content is None and (calls or checked.get("reasoning_content")):
        content = ""
    elif isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{name}.content must be a string or a list of text parts", code="invalid_messages")
    if calls and not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise InputError(f"{name}.tool_calls must be a list of objects", code="invalid_messages")
    if calls:
        checked["tool_calls"] = list(map(_with_decoded_arguments, calls))
    return checked | {
        "role": "system" if checked["role"] == "developer" else checked["role"],
        "content": content,
    }


def _with_decoded_arguments(call: Json) -> Json:
    if isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"arguments": as_object(function.get("arguments"))}}
    return call


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
