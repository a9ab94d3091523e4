"""Answers in the terminal, as they are written."""

import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

from strata.pipeline import Engine, InputError, Result, StrataError
from strata.pipeline.display import say
from strata.pipeline.results import Stream

_NEW_CHAT = "/new"
_HEALTH_CHECK_S = 0.5


def print_answer(stream: Stream) -> Result:
    printed = False
    try:
        with stream:
            for piece in stream:
                printed = True
                print(piece, end="", flush=True)
    finally:
        if printed:
            print(flush=True)
    result = stream.result
    if result.seed is not None:
        say(f"seed {result.seed}")
    if result.finish_reason == "length":
        say(f"cut off after {len(result.tokens)} tokens by sampling.max_tokens or model.context")
    return result


def converse(engine: Engine) -> None:
    """Each line of standard input is one message."""
    say(f"Ctrl-C stops an answer, {_NEW_CHAT} starts over, Ctrl-D leaves")
    messages: list[dict[str, Any]] = []
    while (line := _read_line(engine)) is not None:
        if line.strip() == _NEW_CHAT:
            messages = []
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _answer(engine, asked).message]
            except InputError as error:
                say(f"{error}; {_NEW_CHAT} starts over")


def _answer(engine: Engine, messages: list[dict[str, Any]]) -> Result:
    stream = engine.stream(messages)
    try:
        return print_answer(stream)
    except KeyboardInterrupt:
        stream.close()
        return stream.result


def _read_line(engine: Engine) -> str | None:
    prompt = ""
    if sys.stdin.isatty() and sys.stdout.isatty():
        prompt = "> "
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() its line editing
    try:
        with _failing_with(engine):
            return input(prompt)
    except EOFError:
        return None


@contextlib.contextmanager
def _failing_with(engine: Engine) -> Iterator[None]:
    """Breaks a wait for the keyboard if a worker dies meanwhile."""

    def check(*_: object) -> None:
        if error := engine.health().error:
            raise StrataError(error)

    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, _HEALTH_CHECK_S, _HEALTH_CHECK_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
