"""Renders a conversation with a model's Jinja template, in the dialect that transformers defines."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from strata.shm.errors import InputError


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        variables = {"bos_token": bos_token, "eos_token": eos_token, "tools": None, "documents": None}
        try:
            self._template = environment.from_string(source, globals=helpers | variables)
        except jinja2.TemplateSyntaxError as error:
            problem = f"the model's chat template is broken at line {error.lineno}: {error.message}"
            raise InputError(problem, code="bad_chat_template") from None

    def render(self, messages: list[dict[str, Any]]) -> str:
        """The prompt for the assistant's next turn."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"the model's chat template refused the messages: {error}"
            raise InputError(problem, code="invalid_messages") from None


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
