"""Takes an answer apart into reasoning, content and tool calls while it is generated."""

import codecs
from collections.abc import Sequence

from strata.model.text.chat import Delta, ParserOptions
from strata.model.text.formats.base import ChatFormat
from strata.model.text.scanner import Scanner
from strata.model.text.stop_strings import StopStrings


class Parser:
    """Bytes go in and deltas come out. Stop strings count in the content alone."""

    def __init__(self, chat_format: ChatFormat, options: ParserOptions, stops: Sequence[str] = ()) -> None:
        self._format = chat_format
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text = Scanner(options)
        self._scan = chat_format.read(self._text)
        self._stops = StopStrings(stops)

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the answer."""
        return self._stops.found

    @property
    def in_reasoning(self) -> bool:
        return self._text.in_reasoning

    @property
    def in_character(self) -> bool:
        """Whether the bytes so far end inside a character."""
        return bool(self._decoder.getstate()[0])

    def closing(self) -> str:
        """The text that ends the reasoning."""
        return self._format.closing(self._text)

    def continuation(self) -> str:
        """What the model should write in place of an end token, or "" if the answer can end here."""
        return self._format.continuation(self._text)

    def push(self, data: bytes) -> list[Delta]:
        self._text.feed(self._decoder.decode(data))
        next(self._scan, None)
        return self._collect()

    def finish(self, cut_off: bool) -> list[Delta]:
        """The last deltas. An unfinished character becomes U+FFFD."""
        self._text.feed(self._decoder.decode(b"", final=True))
        self._text.ended, self._text.cut_off = True, cut_off
        next(self._scan, None)
        self._text.finish()
        return self._collect() + _content(self._stops.flush())

    def _collect(self) -> list[Delta]:
        deltas: list[Delta] = []
        for delta in self._text.deltas:
            if delta.kind == "content":
                deltas += _content(self._stops.push(delta.text))
            elif not self.stop:
                deltas += [*_content(self._stops.flush()), delta]
        self._text.deltas.clear()
        return deltas


def _content(text: str) -> list[Delta]:
    return [Delta("content", text)] if text else []
