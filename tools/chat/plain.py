"""Answers as plain text, for `--prompt` and for a chat through pipes."""

import contextlib
import signal
import sys
from collections.abc import Iterator

import typer

from strata.pipeline import Engine, Result, StrataError
from strata.pipeline.display import say
from strata.pipeline.results import Stream

HEALTH_CHECK_S = 0.5  # while waiting for input


def print_answer(stream: Stream) -> Result:
    with stream:
        _print_stream(stream)
    say_how_it_ended(stream.result)
    return stream.result


def say_how_it_ended(result: Result) -> None:
    if result.seed is not None:
        say(f"seed {result.seed}")
    if result.finish_reason == "length":
        say(f"cut off after {len(result.tokens)} tokens by sampling.max_tokens or model.context")


def _print_stream(stream: Stream) -> None:
    """The content goes to standard output, and the reasoning to standard error."""
    is_reasoning = has_content = False
    try:
        for delta in stream.deltas():
            if delta.kind == "reasoning":
                typer.secho(delta.text, dim=True, nl=False, err=True)
                is_reasoning = True
            elif delta.kind == "content":
                if is_reasoning:
                    print(file=sys.stderr)
                is_reasoning, has_content = False, True
                print(delta.text, end="", flush=True)
    finally:
        if is_reasoning:
            print(file=sys.stderr)
        if has_content:
            print(flush=True)


class Pipes:
    """Each line of standard input is one message, and answers are plain text."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def read(self) -> str:
        with self._failing_with_engine():
            if line := sys.stdin.readline():
                return line.rstrip("\r\n")
        raise EOFError

    def show(self, stream: Stream) -> None:
        _print_stream(stream)

    @contextlib.contextmanager
    def _failing_with_engine(self) -> Iterator[None]:
        def check(*_: object) -> None:
            if error := self._engine.health().error:
                raise StrataError(error)

        signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, HEALTH_CHECK_S, HEALTH_CHECK_S)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
