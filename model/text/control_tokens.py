"""Tells the control tokens that a template wrote from the same characters in a user's text."""

import re
import secrets
from collections.abc import Iterator
from typing import Any

_CODE_DIGITS = 7  # enough for any code point


class ControlTokens:
    """Messages are disguised before the template sees them, and `split` undoes that afterwards.

    A disguise replaces a token's first character with a secret number and the character's code. Being
    digits, it passes unchanged through `trim`, `upper`, `tojson` and the like.
    """

    def __init__(self, ids: dict[str, int]) -> None:
        self._ids = ids
        longest_first = sorted(ids, key=len, reverse=True)
        any_token = "|".join(map(re.escape, longest_first)) or "(?!)"
        if ids:  # most characters then fail one quick test, not one for each token
            any_token = f"(?=[{re.escape(''.join({text[0] for text in ids}))}])(?:{any_token})"
        self._token = re.compile(f"({any_token})")
        self._first_character = re.compile(f"(?={any_token}).", re.DOTALL)
        self._beginnings = {text[:length] for text in ids for length in range(1, len(text))}
        self._longest = max(map(len, ids), default=0)
        self._secret = str(10**30 + secrets.randbelow(10**30))
        self._disguised = re.compile(f"{self._secret}([0-9]{{{_CODE_DIGITS}}})")

    def disguise(self, value: Any) -> Any:
        """A copy of a JSON value in which no string holds a control token, or ends inside one."""
        if isinstance(value, dict):
            return {self.disguise(key): self.disguise(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.disguise(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._first_character.sub(lambda match: self._mask(match[0]), value)
        # The template may join this string to another that completes the token.
        end = len(text.rstrip())
        starts = [at for at in range(max(0, end - self._longest), end) if text[at:end] in self._beginnings]
        for start in reversed(starts):
            text = text[:start] + self._mask(text[start]) + text[start + 1 :]
        return text

    def split(self, prompt: str) -> Iterator[str | int]:
        """The ids of a prompt's control tokens, and the text between them, with disguises removed."""
        for index, part in enumerate(self._token.split(prompt)):
            if index % 2:
                yield self._ids[part]
            elif part:
                yield self._disguised.sub(lambda match: chr(int(match[1])), part)

    def _mask(self, character: str) -> str:
        return f"{self._secret}{ord(character):0{_CODE_DIGITS}}"
