"""Turns tokens' bytes into text that never has to be taken back."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back unfinished characters and the beginnings of stop strings.

    The joined output depends only on the bytes, not on how they were cut into tokens.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stop: str | None = None  # the one that was found

    def push(self, data: bytes, may_stop: bool = True) -> str:
        """The text that is safe to emit now. It ends before the first stop string."""
        text = self._decoder.decode(data)
        if may_stop:
            return self._release(text)
        text, self._held = self._held + text, ""
        return text

    def finish(self) -> str:
        """Whatever was held back. An unfinished character becomes U+FFFD."""
        text = self._release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new_text: str) -> str:
        if self.stop:
            return ""
        text = self._held + new_text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)  # the one that ends first, as it would byte by byte
            self.stop, self._held = text[start:end], ""
            return text[:start]
        safe = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
