"""Tells the device how to draw each of a request's tokens. kernels/sampling.h does the drawing."""

import functools

import numpy as np
import xxhash
from numpy.typing import NDArray

from strata.kernels.window import Window
from strata.workers.messages import Start


class Sampler:
    def __init__(self, start: Start, vocabulary: int, model_path: str) -> None:
        self._draw = draw = start.draw
        penalized = draw.repetition_penalty != 1 or draw.presence_penalty or draw.frequency_penalty
        self._adjusted = bool(penalized or draw.logit_bias)
        self._prompt = start.tokens
        self._answer: list[int] = []
        alternatives = -1 if draw.logprobs is None else min(draw.logprobs, vocabulary)
        filters = (draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.repetition_penalty)
        self._settings = (-1, *filters, self._adjusted, alternatives, 0)

    def describe(self, window: Window, output: int, row: int, drafts: list[int]) -> None:
        """Fills in the output for the token that follows the answer so far and these drafts."""
        position = len(self._prompt) + len(self._answer) + len(drafts)
        noise = xxhash.xxh3_64_intdigest(position.to_bytes(8, "little"), self._draw.seed)
        window.outputs[output] = (noise, row, *self._settings)
        if self._adjusted:
            self._adjust(window, output, self._answer + drafts)

    def accept(self, token: int) -> None:
        self._answer.append(token)

    def _adjust(self, window: Window, output: int, answer: list[int]) -> None:
        draw, bias, seen = self._draw, window.bias[output], window.seen[output]
        bias.fill(0)
        seen.fill(0)
        bias[np.array(list(draw.logit_bias), np.int32)] = list(draw.logit_bias.values())
        tokens, counts = np.unique(np.array(answer, np.int32), return_counts=True)
        bias[tokens] -= draw.presence_penalty + draw.frequency_penalty * counts
        if draw.repetition_penalty != 1:
            seen[self._distinct_prompt] = seen[tokens] = 1

    @functools.cached_property
    def _distinct_prompt(self) -> NDArray[np.int32]:
        return np.unique(np.array(self._prompt, np.int32))
