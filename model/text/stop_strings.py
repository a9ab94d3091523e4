"""Ends a streamed text at the first stop string, without ever taking back what was emitted."""

from collections.abc import Sequence


class StopStrings:
    """Holds back what could grow into a stop string. The joined output does not depend on the chunking."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def push(self, new_text: str) -> str:
        """The text that is safe to emit now."""
        if self.found:
            return ""
        text = self._held + new_text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)  # the one that ends first, as it would character by character
            self.found, self._held = text[start:end], ""
            return text[:start]
        safe = min((_start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Whatever was held back."""
        text, self._held = self._held, ""
        return text


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
