"""Tells the device how to draw each of a request's tokens. kernels/ops/sampling.h does the drawing."""

import functools

import numpy as np
import xxhash
from numpy.typing import NDArray

from strata.kernels.graph.batch import Batch
from strata.workers.messages import Start
from strata.workers.primary.grammar import Grammars


class Sampler:
    """The engine has filled in the defaults, so a parameter that is still None is off."""

    def __init__(self, start: Start, vocabulary: int, grammars: Grammars) -> None:
        self._params = params = start.params
        prompt_length = len(start.tokens) - start.answered
        self._prompt, self._answer = start.tokens[:prompt_length], start.tokens[prompt_length:]
        self._grammar = grammars.compile(start.grammar, self._answer.copy()) if start.grammar else None
        self._seed = params.seed or 0
        self._presence, self._frequency = params.presence_penalty or 0.0, params.frequency_penalty or 0.0
        self._repetition = params.repetition_penalty or 1.0
        self._penalized = bool(self._repetition != 1 or self._presence or self._frequency)
        self._adjusted = bool(self._penalized or params.logit_bias or self._grammar)
        top_p = 1.0 if params.top_p is None else params.top_p
        self._filters = (params.temperature or 0.0, params.top_k or 0, top_p, params.min_p or 0.0)
        self._alternatives = -1 if params.logprobs is None else min(params.logprobs, vocabulary)

    @property
    def ready(self) -> bool:
        return self._grammar is None or self._grammar.ready

    def describe(
        self, batch: Batch, output: int, row: int, drafts: list[int], for_draft: bool = False
    ) -> None:
        """Fills in the output for the token that follows the answer so far and these drafts.

        A draft is drawn with the noise of the token that it predicts, so that the two agree most often.
        """
        position = len(self._prompt) + len(self._answer) + len(drafts)
        noise = xxhash.xxh3_64_intdigest(position.to_bytes(8, "little"), self._seed)
        alternatives = 0 if for_draft else self._alternatives
        settings = (*self._filters, self._repetition, self._adjusted, alternatives, 0)
        batch.set_logits_row(output, noise, row, -1, *settings)
        if self._adjusted:
            self._adjust(batch.bias[output], batch.seen[output], drafts)

    def accept(self, token: int) -> None:
        self._answer.append(token)
        if self._grammar:
            self._grammar.accept(token)

    def _adjust(self, bias: NDArray[np.float32], seen: NDArray[np.uint8], drafts: list[int]) -> None:
        if self._grammar:
            self._grammar.mask(bias, drafts)
        else:
            bias.fill(0)
        if self._params.logit_bias:
            biased, amounts = self._logit_bias
            bias[biased] += amounts
        if not self._penalized:  # `seen` then changes nothing
            return
        tokens, counts = np.unique(np.array(self._answer + drafts, np.int32), return_counts=True)
        bias[tokens] -= self._presence + self._frequency * counts
        if self._repetition != 1:
            seen.fill(0)
            seen[self._distinct_prompt] = seen[tokens] = 1

    @functools.cached_property
    def _logit_bias(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        bias = self._params.logit_bias or {}
        return np.array(list(map(int, bias)), np.int32), np.array(list(bias.values()), np.float32)

    @functools.cached_property
    def _distinct_prompt(self) -> NDArray[np.int32]:
        return np.unique(np.array(self._prompt, np.int32))
