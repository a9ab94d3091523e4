"""Masks the tokens that would break a request's grammar."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from strata.model.gguf.reader import GgufFile

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from strata.model.text.tokenizer import Tokenizer

_LOADER = ThreadPoolExecutor(1, "vocabulary")
# For each byte of a bit mask, the biases of its eight tokens.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class Grammar:
    """It compiles in the background, so that only its own request waits."""

    def __init__(self, grammar: str, model_path: str) -> None:
        self._compiled: Future[LLMatcher] = _LOADER.submit(
            lambda: _tokenizer(model_path).matcher(grammar).result()
        )

    @property
    def ready(self) -> bool:
        return self._compiled.done()

    def mask(self, bias: NDArray[np.float32], drafts: list[int]) -> None:
        """Adds -inf for each token that cannot follow the answer so far and these drafts."""
        if self._compiled.exception():  # `accept` reports it
            return
        matcher = self._compiled.result()
        if drafts and matcher.validate_tokens(drafts) < len(drafts):  # so this output is never used
            return
        matcher.consume_tokens(drafts)
        bits = matcher.compute_bitmask()
        if drafts:
            matcher.rollback(len(drafts))
        if matcher.is_error():  # it stays so, and `accept` reports it
            return
        biases = _BIASES.take(np.frombuffer(bits, np.uint8), axis=0).ravel()[: len(bias)]
        bias[: len(biases)] += biases
        bias[len(biases) :] = -np.inf  # padding beyond the tokenizer's ids

    def accept(self, token: int) -> None:
        matcher = self._compiled.result()
        if not matcher.consume_token(token):
            from strata.model.text.tokenizer import grammar_error

            raise grammar_error(matcher)


@functools.cache
def _tokenizer(model_path: str) -> "Tokenizer":
    from strata.model.text.tokenizer import Tokenizer  # slow to import, and most runs never come here

    return Tokenizer(GgufFile(Path(model_path)))
