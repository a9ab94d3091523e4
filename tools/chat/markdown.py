"""Shows an answer in a terminal as it is written: reasoning dimmed, and the rest rendered as markdown."""

import time

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

# With HTML on, rich would drop whatever looks like a tag, such as the <T> of List<T>.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
# A model's text must not steer the terminal.
_NO_CONTROLS = dict.fromkeys(code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t")
_REFRESH_S = 0.08
_DRAWING_SHARE = 0.05  # of one core at most, which the engine's threads need


class AnswerView:
    """Finished blocks are printed once. Only the block that is being written is drawn again."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live: Live | None = None
        self._unprinted = ""
        self._has_printed = self._is_in_line = False
        self._next_refresh = 0.0

    def reasoning(self, text: str) -> None:
        if text := text.translate(_NO_CONTROLS):
            self._console.out(text, style="dim", highlight=False, end="")
            self._has_printed, self._is_in_line = True, not text.endswith("\n")

    def content(self, text: str) -> None:
        self._unprinted += text.translate(_NO_CONTROLS)
        if (started := time.monotonic()) >= self._next_refresh:
            self._refresh()
            self._next_refresh = started + max(_REFRESH_S, (time.monotonic() - started) / _DRAWING_SHARE)

    def close(self) -> None:
        self._end_line()
        if self._live:
            self._live.stop()
        self._print(self._unprinted)

    def _refresh(self) -> None:
        self._end_line()
        starts = [token.map[0] for token in _PARSER.parse(self._unprinted) if token.level == 0 and token.map]
        lines = self._unprinted.split("\n")
        # An unfinished line can still change its meaning: "2" starts a paragraph, and "2." continues a list.
        if last := max((start for start in starts[1:] if start < len(lines) - 1), default=0):
            self._unprinted = "\n".join(lines[last:])
            self._print("\n".join(lines[:last]))
        if self._live is None:
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start()
        drawn = [
            *[[]] * self._has_printed,
            *self._console.render_lines(_markdown(self._unprinted), pad=False),
        ]
        visible = drawn[-max(self._console.height - 2, 1) :]  # what has scrolled away cannot be drawn again
        self._live.update(SegmentLines(visible, new_lines=True), refresh=True)

    def _print(self, text: str) -> None:
        lines = self._console.render_lines(_markdown(text), pad=False)
        while lines and not any(segment.text for segment in lines[0]):
            del lines[0]  # rich starts a list or a table with an empty line
        if lines:
            self._console.print(SegmentLines([*[[]] * self._has_printed, *lines], new_lines=True))
            self._has_printed = True

    def _end_line(self) -> None:
        if self._is_in_line:
            self._console.line()
            self._is_in_line = False


def _markdown(text: str) -> Markdown:
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(text)
    for token in (child for block in markdown.parsed for child in block.children or ()):
        if token.type == "softbreak":  # a model means its line breaks, as in a poem
            token.type = "hardbreak"
    return markdown
