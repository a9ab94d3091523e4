"""A chat's messages and commands."""

import contextlib
import re
import sys
from typing import Any, Protocol

from strata.pipeline import Engine, InputError, Request, Result
from strata.pipeline.display import say
from strata.pipeline.results import Stream
from strata.tools.chat.plain import Pipes, say_how_it_ended

_COMMANDS = {  # with their arguments and their lines of help
    "/system": ("[TEXT]", "Set the system prompt, or remove it"),
    "/think": ("on|off", "Let a reasoning model think before it answers, or not"),
    "/new": ("", "Start over, with the same system prompt"),
    "/help": ("", "Show this"),
    "/exit": ("", "Leave, as Ctrl-D does"),
}
_KEYS = "Ctrl-C stops an answer. Alt-Enter starts a new line, and pasted lines are one message."
_LIKE_A_COMMAND = re.compile(r"/[a-z?]+")


class ChatConsole(Protocol):
    def read(self) -> str:
        """The next message. Raises EOFError at the end, and StrataError if a worker dies meanwhile."""

    def show(self, stream: Stream) -> None: ...


def converse(engine: Engine, system: str | None, thinking: bool | None) -> None:
    console: ChatConsole = Pipes(engine)
    if sys.stdin.isatty() and sys.stdout.isatty():
        from strata.tools.chat.terminal import Terminal  # slow to import

        console = Terminal(engine, _COMMANDS)
    conversation = Conversation(engine, console, system, thinking)
    say("Ctrl-C stops an answer, Ctrl-D leaves, /help lists the commands")
    try:
        while True:
            conversation.handle(console.read())
    except EOFError:
        pass


class Conversation:
    def __init__(
        self, engine: Engine, console: ChatConsole, system: str | None, thinking: bool | None
    ) -> None:
        self._engine, self._console = engine, console
        self._system = system
        self._turns: list[dict[str, Any]] = []
        self._thinking = thinking  # None leaves it to the model

    def handle(self, line: str) -> None:
        """Obeys a command, or answers a message. Raises EOFError for /exit."""
        match line.strip().split(maxsplit=1):
            case []:
                pass
            case ["/exit" | "/quit" | "/bye"]:
                raise EOFError
            case ["/new"]:
                self._turns = []
                say("starting over")
            case ["/system", *text]:
                self._system = text[0] if text else None
                say(f"the system prompt is {'set' if text else 'removed'}")
            case ["/think", "on" | "off" as choice]:
                self._thinking = choice == "on"
                say(
                    f"thinking is {choice}" if self._engine.abilities.reasons else "this model does not think"
                )
            case ["/think", *_]:
                say("write /think on or /think off")
            case ["/help" | "/?"]:
                lines = (
                    f"  {f'{name} {arguments}':<16}{text}" for name, (arguments, text) in _COMMANDS.items()
                )
                print(*lines, _KEYS, sep="\n", file=sys.stderr)
            case [word] if _LIKE_A_COMMAND.fullmatch(word):
                say(f"{word} is not a command; /help lists them")
            case _:
                self._ask({"role": "user", "content": line})

    def _ask(self, message: dict[str, Any]) -> None:
        system = [{"role": "system", "content": self._system}] if self._system else []
        request = Request(messages=[*system, *self._turns, message], thinking=self._thinking)
        try:
            with self._engine.stream(request) as stream, contextlib.suppress(KeyboardInterrupt):
                self._console.show(stream)
            result = stream.result
        except InputError as error:
            say(f"{error}; /new starts over")
            return
        self._turns += [message, result.message]
        say_how_it_ended(result)
        if speed := _speed(result):
            say(speed)


def _speed(result: Result) -> str | None:
    if len(result.tokens) < 2 or result.last_token_s <= result.first_token_s:
        return None
    usage, rate = result.usage, (len(result.tokens) - 1) / (result.last_token_s - result.first_token_s)
    return (
        f"{len(result.tokens):,} tokens at {rate:,.1f} tokens/s, after {result.first_token_s:.1f} s "
        f"for a prompt of {usage.prompt_tokens:,} ({usage.cached_tokens:,} cached)"
    )
