"""Takes an answer apart into reasoning, content and tool calls, however its text is cut into pieces."""

import re
from dataclasses import dataclass
from typing import Literal

from strata.model.text.template import THOUGHT_END, THOUGHT_START, Thought
from strata.pipeline.protocols.tool_calls import OPENING, ToolCall, could_open, read_calls
from strata.pipeline.protocols.tools import Tools


@dataclass(frozen=True)
class Words:
    kind: Literal["reasoning", "content"]
    text: str


Part = Words | ToolCall


class Parser:
    """Words go out as soon as they cannot be part of a marker. Calls wait for the answer's end, since only
    then is it known whether they are well formed."""

    def __init__(self, thought: Thought, tools: Tools) -> None:
        self._tools = tools
        self._state = {"off": "content", "optional": "start", "open": "reasoning"}[thought]
        self._after_marker = thought == "open"  # white space there is only layout
        self._held = ""

    def push(self, text: str) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        if self._state == "start":
            self._look_for_thought()
        if self._state == "reasoning":
            parts += _words("reasoning", self._take_reasoning())
        if self._state == "content":
            parts += _words("content", self._take_content())
        return parts

    def finish(self, cut_off: bool, text: str = "") -> list[Part]:
        """The last parts, with neighbours of one kind joined."""
        parts = self.push(text)
        if self._state == "reasoning":
            parts += _words("reasoning", self._held.rstrip())
        elif self._state == "calls":
            parts += self._read_calls(cut_off)
        elif not (cut_off and self._tools.required):  # or it is the beginning of a call
            parts += _words("content", self._held)
        joined: list[Part] = []
        for part in parts:
            last = joined[-1] if joined else None
            if isinstance(part, Words) and isinstance(last, Words) and part.kind == last.kind:
                joined[-1] = Words(part.kind, last.text + part.text)
            else:
                joined.append(part)
        return joined

    def _look_for_thought(self) -> None:
        text = self._held.lstrip()
        if text.startswith(THOUGHT_START):
            self._state, self._held, self._after_marker = "reasoning", text[len(THOUGHT_START) :], True
        elif not THOUGHT_START.startswith(text):
            self._state = "content"

    def _take_reasoning(self) -> str:
        self._skip_layout()
        text, found, rest = self._held.partition(THOUGHT_END)
        if found:
            self._state, self._held, self._after_marker = "content", rest, True
            return text.rstrip()
        start = text.rfind("<")
        return self._release(start if start >= 0 and THOUGHT_END.startswith(text[start:]) else len(text))

    def _take_content(self) -> str:
        self._skip_layout()
        if not self._tools.offered:
            text, self._held = self._held, ""
            return text
        if opening := OPENING.search(self._held):
            self._state = "calls"
            return self._release(opening.start())
        starts = (found.start() for found in re.finditer("<", self._held))
        return self._release(next((at for at in starts if could_open(self._held[at:])), len(self._held)))

    def _skip_layout(self) -> None:
        if self._after_marker:
            self._held = self._held.lstrip()
            self._after_marker = not self._held

    def _release(self, end: int) -> str:
        """White space stays behind, since a marker may follow."""
        text = self._held[:end].rstrip()
        self._held = self._held[len(text) :]
        return text

    def _read_calls(self, cut_off: bool) -> list[Part]:
        parts: list[Part] = []
        called = False
        for item in read_calls(self._held, self._tools, cut_off):
            if isinstance(item, str):
                parts += _words("content", item)
            elif self._tools.parallel or not called:
                parts.append(item)
                called = True
        return parts


def _words(kind: Literal["reasoning", "content"], text: str) -> list[Part]:
    return [Words(kind, text)] if text else []
