"""Drafts from the request's own text. A draft can change the speed, never the completion."""

from typing import Protocol

_MATCH_LENGTHS = (2, 3, 4, 6, 12, 24)
_PRIOR_CHANCES = (0.25, 0.4, 0.55, 0.75, 0.9, 0.95)
_LEARNING_RATE = 1 / 16


class Drafter(Protocol):
    def propose(self, limit: int) -> list[tuple[int, float]]:
        """Up to `limit` next tokens, each with its chance of being right if those before it are."""

    def accept(self, token: int) -> None:
        """Takes the completion's next token."""


class SuffixDrafter:
    """Finds the latest place where the text's longest ending occurred before, and proposes what followed."""

    def __init__(self, prompt: list[int]) -> None:
        self._text = "".join(map(chr, prompt))  # a character a token, since strings search fast
        self._chances = list(_PRIOR_CHANCES)
        self._draft = ""
        self._matched = 0

    def propose(self, limit: int) -> list[tuple[int, float]]:
        text, end, self._matched = self._text, len(self._text) - 1, 0
        for length in _MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, self._matched = start + length, length
        # A match near the end means that the text repeats, so the draft repeats too.
        self._draft = (text[end : end + limit] * limit)[:limit] if self._matched else ""
        return [
            (ord(letter), self._chances[_grade(self._matched + i)]) for i, letter in enumerate(self._draft)
        ]

    def accept(self, token: int) -> None:
        self._text += chr(token)
        if self._draft:  # it learns from drafts that were not tried, too
            right, grade = self._draft[0] == chr(token), _grade(self._matched)
            self._chances[grade] += (right - self._chances[grade]) * _LEARNING_RATE
            self._draft, self._matched = self._draft[1:] if right else "", self._matched + 1


def _grade(matched: int) -> int:
    """Matches of similar length share one learned chance."""
    return sum(matched >= length for length in _MATCH_LENGTHS) - 1
