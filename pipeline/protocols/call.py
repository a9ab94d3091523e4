"""One request to the engine, in terms that no protocol owns."""

import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, Protocol

from strata.pipeline.config import Config
from strata.pipeline.engine import Engine, Prompt
from strata.pipeline.protocols.bodies import BadParameter, unsupported
from strata.pipeline.protocols.grammars import write_grammar
from strata.pipeline.protocols.parts import Parser, Part
from strata.pipeline.protocols.tools import Tools
from strata.pipeline.results import ChatResult
from strata.shm.errors import InputError, StrataError
from strata.workers import messages

Json = dict[str, Any]

MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
# Some coding agents open with this line. Its value is new in each request, so no prefix would ever match.
_CLIENT_HEADER = re.compile(r"\Ax-[\w-]{1,100}:[^\n]{0,1000}\bcch=[^\n]*\n*")


@dataclass
class Call:
    prompt: Prompt  # messages, a text to continue, or token ids
    sampling: Json = field(default_factory=dict)  # keys of [sampling]; the config supplies the others
    tools: Tools = field(default_factory=Tools)
    schema: Json | None = None  # that the answer must fit
    variables: Json = field(default_factory=dict)  # for the chat template
    prefill: str = ""
    reasoning_budget: int | None = None
    explain_cache: bool = False

    def __post_init__(self) -> None:
        self.sampling = {key: value for key, value in self.sampling.items() if value is not None}
        stops = self.sampling.get("stop", [])
        stops = [stops] if isinstance(stops, str) else stops
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            limits = f"{MAX_STOPS} stop strings of {MAX_STOP_CHARACTERS} characters"
            raise BadParameter("stop", f"a request may have up to {limits}")

    def submit(
        self,
        engine: Engine,
        today: date | None = None,
        on_text: Callable[[messages.Text], None] | None = None,
    ) -> Future[ChatResult]:
        chat = self._chat()
        call_format = engine.call_format if chat.tools else None
        if chat.tools and call_format is None:
            raise unsupported("tools", "this model's chat template has no known form of tool call, so tools")
        chat.grammar = write_grammar(self.schema, self.tools, call_format)
        if chat.grammar and self.prefill:
            raise unsupported("messages", "a last assistant message with JSON output or forced tool calls")
        return engine.submit_chat(self.prompt, chat, today, self.sampling, on_text)

    def count(self, engine: Engine) -> Future[int]:
        return engine.count_chat(self.prompt, self._chat())

    def parts(self, result: ChatResult) -> list[Part]:
        return Parser(result.thought, self.tools).finish(result.finish_reason != "stop", result.text)

    def _chat(self) -> messages.Chat:
        return messages.Chat(
            tools=self.tools.for_template(),
            variables=self.variables,
            prefill=self.prefill,
            reasoning_budget=self.reasoning_budget,
            explain_cache=self.explain_cache,
        )


class Events(Protocol):
    """Turns one answer into server-sent events."""

    def begin(self, admitted: messages.Text) -> list[bytes]: ...
    def push(self, message: messages.Text) -> list[bytes]: ...
    def finish(self, result: ChatResult) -> list[bytes]: ...
    def fail(self, error: StrataError) -> list[bytes]: ...


class Request(Protocol):
    """Every id in a reply is made from `id`, so equal arguments give equal replies."""

    call: Call
    stream: bool

    def reply(self, result: ChatResult, *, id: str, created: int, model: str) -> Json: ...
    def events(self, *, id: str, created: int, model: str) -> Events: ...


class Rejection(StrataError):
    """An error that has its own HTTP status."""

    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def status_of(error: StrataError) -> int:
    if isinstance(error, Rejection):
        return error.status
    if isinstance(error, InputError):
        return 400
    return 500 if hasattr(error, "code") else 503  # only an engine that is gone gives no code


def model_name(config: Config) -> str:
    """A hub id, or the name of a file or folder without its place on this machine."""
    source = config.model.source or ""
    return Path(source).name.removesuffix(".gguf") if Path(source).is_absolute() else source


def without_client_header(system_text: str) -> str:
    return _CLIENT_HEADER.sub("", system_text)
