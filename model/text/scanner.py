"""What the chat formats' parsers are written with: a cursor over an answer that is still being generated.

A parser is straight-line code in a generator. Each reading method is called with `yield from`, and pauses
the parser until enough text has come to decide. So the result never depends on how the text was chunked.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import Literal, TypeVar

from strata.model.text.chat import Delta, ParserOptions

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[str], object]

SPACES = re.compile(r"\s*")

_FREE_REREADING = 100_000


class Scanner:
    """A parser may rewind to any position since it last emitted something."""

    def __init__(self, options: ParserOptions) -> None:
        self.options = options
        self.ended = False
        self.cut_off = False  # whether a limit ended the answer, and not the model
        self.deltas: list[Delta] = []  # emitted, and not yet collected
        self.in_reasoning = options.reasoning == "open"
        self.held_reasoning: list[str] | None = None  # from a call's opener on, until it is known what it is
        self.last_calls_at: int | None = None  # where the calls begin that no content has followed
        self.no_value_end_ahead = False  # saves tagged formats a second search to the end of the answer
        self._text = ""
        self._at = 0
        self._dropped = 0  # characters before `_text`
        self._committed = 0  # the earliest position to which the parser may rewind
        self._reread = 0  # characters that it has rewound over
        self._space = ""  # white space that is emitted only if more words follow
        self._last_kind: str | None = None
        self._seen: set[str] = set()  # the kinds that were emitted
        self._muted = False  # inside a second call, where only one is allowed

    def feed(self, text: str) -> None:
        spent = self._committed - self._dropped
        self._text, self._at, self._dropped = self._text[spent:] + text, self._at - spent, self._committed

    @property
    def position(self) -> int:
        return self._dropped + self._at

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    @property
    def is_cut(self) -> bool:
        """Whether the cursor is where a limit cut the answer off."""
        return self.cut_off and self._at == len(self._text)

    @property
    def may_retry(self) -> bool:
        """False once false starts have cost several passes over the answer, so that parsing stays linear."""
        return self._reread <= _FREE_REREADING + 4 * self.position

    def rewind(self, position: int) -> None:
        self._reread += max(self.position - position, 0)
        self._at = position - self._dropped

    def take(self, length: int) -> str:
        """Text that is known to be there."""
        self._at += length
        return self._text[self._at - length : self._at]

    def peek(self) -> Scan[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def run(self, characters: re.Pattern[str]) -> Scan[str]:
        """Reads the longest match of a pattern of the form `[...]*`."""
        start = self.position
        while True:
            if match := characters.match(self._text, self._at):
                self._at = match.end()
            if self._at < len(self._text) or self.ended:
                return self._text[start - self._dropped : self._at]
            yield

    def accept(self, *options: str) -> Scan[str | None]:
        """Reads white space and the first option that follows it. If none does, it reads nothing."""
        start = self.position
        yield from self.run(SPACES)
        for option in options:
            while not self._text.startswith(option, self._at):
                if not option.startswith(self._text[self._at : self._at + len(option)]):
                    break
                if self.cut_off:  # half a marker is not worth showing
                    self._at = len(self._text)
                    return None
                if self.ended:
                    break
                yield
            else:
                return self.take(len(option))
        self.rewind(start)
        return None

    def sees(self, *options: str) -> Scan[bool]:
        """Whether white space and one of the options come next, or the cut does. It reads nothing."""
        start = self.position
        found = (yield from self.accept(*options)) is not None or self.is_cut
        self.rewind(start)
        return found

    def at_end(self) -> Scan[bool]:
        """Whether nothing but white space is left. It reads nothing."""
        start = self.position
        yield from self.run(SPACES)
        found = self._at == len(self._text)
        self.rewind(start)
        return found

    def until(self, markers: tuple[str, ...], sink: Sink) -> Scan[str | None]:
        """Hands text to the sink as it comes, and stops before the first marker. None at the end."""
        pattern = _pattern(markers)
        while True:
            match = pattern.search(self._text, self._at)
            marker = match[0] if match and match[0] in markers else None
            end = match.start() if match and (marker or self.cut_off or not self.ended) else len(self._text)
            if end > self._at:
                sink(self.take(end - self._at))
            if marker:
                return marker
            if self.ended:
                self._at = len(self._text)
                return None
            yield

    def reasoning(self, text: str) -> None:
        self._words("reasoning", text)

    def content(self, text: str) -> None:
        if text.strip():
            self.last_calls_at = None
        self._words("content", text)

    def call(self, name: str) -> None:
        self._muted = "call" in self._seen and not self.options.parallel_calls
        self._space, self._last_kind = "", "call"
        self._emit("call", name)

    def arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def end_reasoning(self) -> None:
        self.in_reasoning, self._space, self._last_kind = False, "", "reasoning"

    def finish(self) -> None:
        if self._space and self._last_kind in (None, "content") and not self.in_reasoning:
            self._emit("content", self._space)

    def _words(self, kind: Literal["reasoning", "content"], text: str) -> None:
        """White space next to a marker is only layout, so it is dropped."""
        if kind not in self._seen and (kind == "reasoning" or self._last_kind is not None):
            text = text.lstrip()
        words = text.rstrip() if kind == "reasoning" or self.options.tools else text
        if words:
            self._emit(kind, self._space + words)
            self._space, self._last_kind = "", kind
        self._space += text[len(words) :]

    def _emit(self, kind: Literal["reasoning", "content", "call", "arguments"], text: str) -> None:
        self._committed = self.position
        if text and not (self._muted and kind in ("call", "arguments")):
            self._seen.add(kind)
            self.deltas.append(Delta(kind, text))


def discard(text: str) -> None:
    """A sink for text that is only passed over."""


@functools.cache
def _pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a marker, or the beginning of one at the end of the text."""
    beginnings = {marker[:length] for marker in markers for length in range(1, len(marker))}
    choices = [*map(re.escape, markers), *(re.escape(each) + r"\Z" for each in sorted(beginnings))]
    return re.compile("|".join(choices) or "(?!)")
