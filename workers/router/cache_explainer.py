"""`strata serve --explain-cache`: says where a prompt diverges from the most similar recent one."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from strata.model.text.tokenizer import Tokenizer

_REMEMBERED_PROMPTS, _EXCERPT_TOKENS = 16, 12


class CacheExplainer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._recent: deque[NDArray[np.int32]] = deque(maxlen=_REMEMBERED_PROMPTS)

    def explain(self, tokens: list[int]) -> str | None:
        """Also remembers the prompt. The first prompt has none to be compared with."""
        prompt = np.array(tokens, np.int32)
        nearest = max(reversed(self._recent), key=lambda other: _shared_length(prompt, other), default=None)
        self._recent.append(prompt)
        if nearest is None:
            return None
        shared = _shared_length(prompt, nearest)
        text = f"a prompt of {len(prompt)} tokens shares {shared} with a recent one of {len(nearest)}"
        if shared < min(len(prompt), len(nearest)):
            before = self._excerpt(prompt[max(0, shared - _EXCERPT_TOKENS) : shared])
            new, old = self._excerpt(prompt[shared:]), self._excerpt(nearest[shared:])
            text += f": after {before} it has {new}, not {old}"
        return text

    def _excerpt(self, tokens: NDArray[np.int32]) -> str:
        return repr("".join(map(self._tokenizer.piece, tokens[:_EXCERPT_TOKENS].tolist())))


def _shared_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
