"""Tells the device how to params each of a request's tokens. kernels/ops/sampling.h does the drawing."""

import functools

import numpy as np
import xxhash
from numpy.typing import NDArray

from strata.kernels.graph.batch import Batch
from strata.workers.messages import Start
from strata.workers.primary.grammar import Grammar


class Sampler:
    def __init__(self, start: Start, vocabulary: int, model_path: str) -> None:
        self._params = params = start.params
        penalized = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        self._adjusted = bool(penalized or params.logit_bias)
        self._grammar = Grammar(start.grammar, model_path) if start.grammar else None
        self._reasoning_limit = start.reasoning_limit
        self._prompt = start.tokens
        self._answer: list[int] = []
        alternatives = -1 if params.logprobs is None else min(params.logprobs, vocabulary)
        self._filters = (
            params.temperature,
            params.top_k,
            params.top_p,
            params.min_p,
            params.repetition_penalty,
        )
        self._alternatives = alternatives

    @property
    def ready(self) -> bool:
        return self._grammar is None or self._grammar.ready

    def describe(
        self, batch: Batch, output: int, row: int, drafts: list[int], for_draft: bool = False
    ) -> None:
        """Fills in the output for the token that follows the answer so far and these drafts.

        A draft is drawn with the noise of the token that it guesses, so that the two agree most often.
        """
        position = len(self._prompt) + len(self._answer) + len(drafts)
        noise = xxhash.xxh3_64_intdigest(position.to_bytes(8, "little"), self._params.seed)
        closer = self._overdue_closer(drafts)
        adjusted = self._adjusted or self._grammar is not None or closer is not None
        alternatives = 0 if for_draft else self._alternatives
        batch.set_logits_row(output, noise, row, -1, *self._filters, adjusted, alternatives, 0)
        if not adjusted:
            return
        self._adjust(batch, output, drafts)
        bias = batch.bias[output]
        if self._grammar:
            self._grammar.mask(bias, drafts)
        if closer is not None and bias[closer] > -np.inf:  # a grammar first completes a character
            bias.fill(-np.inf)
            bias[closer] = 0

    def accept(self, token: int) -> None:
        self._answer.append(token)
        if self._grammar:
            self._grammar.accept(token)
        if self._reasoning_limit and token == self._reasoning_limit.closer:
            self._reasoning_limit = None

    def _overdue_closer(self, drafts: list[int]) -> int | None:
        limit = self._reasoning_limit
        if limit is None or len(self._answer) + len(drafts) < limit.tokens or limit.closer in drafts:
            return None
        is_open = limit.opener is None or limit.opener in (self._answer or drafts)[:1]
        return limit.closer if is_open else None

    def _adjust(self, batch: Batch, output: int, drafts: list[int]) -> None:
        params, bias, seen = self._params, batch.bias[output], batch.seen[output]
        bias.fill(0)
        seen.fill(0)
        if not self._adjusted:
            return
        biased, amounts = self._logit_bias
        bias[biased] = amounts
        tokens, counts = np.unique(np.array(self._answer + drafts, np.int32), return_counts=True)
        bias[tokens] -= params.presence_penalty + params.frequency_penalty * counts
        if params.repetition_penalty != 1:
            seen[self._distinct_prompt] = seen[tokens] = 1

    @functools.cached_property
    def _logit_bias(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        bias = self._params.logit_bias
        return np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32)

    @functools.cached_property
    def _distinct_prompt(self) -> NDArray[np.int32]:
        return np.unique(np.array(self._prompt, np.int32))
