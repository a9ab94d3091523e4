"""Tells the device how to draw each of a request's tokens. kernels/ops/sampling.h does the drawing."""

from array import array
from collections import Counter

import numpy as np
import xxhash
from numpy.typing import NDArray

from strata.kernels.abi import ALLOWED_TOKENS, BIASED_TOKENS, SEEN_TOKENS
from strata.kernels.graph.batch import Batch, token_set_bytes
from strata.workers.messages import Start
from strata.workers.primary.grammar import Grammars
from strata.workers.request import SamplingParams


class Sampler:
    """The engine has filled in the defaults, so a parameter that is still None is off."""

    def __init__(self, start: Start, vocabulary: int, grammars: Grammars) -> None:
        params = start.params
        self._position, answer = len(start.tokens), start.tokens[len(start.tokens) - start.answered :]
        self._grammar = grammars.compile(start.grammar, answer) if start.grammar else None
        self._seed = params.seed or 0
        repetition = params.repetition_penalty or 1.0
        self._repeats = None if repetition == 1 else _Repeats(start.tokens, vocabulary)
        self._biases = None
        if params.logit_bias or params.presence_penalty or params.frequency_penalty:
            self._biases = _Biases(params, vocabulary)
            for token in answer:
                self._biases.accept(token)
        top_p = 1.0 if params.top_p is None else params.top_p
        self._filters = (params.temperature or 0.0, params.top_k or 0, top_p, params.min_p or 0.0, repetition)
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
        position = self._position + len(drafts)
        noise = xxhash.xxh3_64_intdigest(position.to_bytes(8, "little"), self._seed)
        alternatives = 0 if for_draft else self._alternatives
        token_sets = 0
        if self._grammar and self._grammar.mask(batch.token_set(output, ALLOWED_TOKENS), drafts):
            token_sets |= 1 << ALLOWED_TOKENS
        if self._repeats:
            self._repeats.write(batch.token_set(output, SEEN_TOKENS), drafts)
            token_sets |= 1 << SEEN_TOKENS
        if self._biases:
            self._biases.write(batch.token_set(output, BIASED_TOKENS), batch.bias[output], drafts)
            token_sets |= 1 << BIASED_TOKENS
        batch.set_logits_row(output, noise, row, -1, *self._filters, token_sets, alternatives, 0)

    def accept(self, token: int) -> None:
        self._position += 1
        if self._repeats:
            self._repeats.accept(token)
        if self._biases:
            self._biases.accept(token)
        if self._grammar:
            self._grammar.accept(token)


class _Repeats:
    """The tokens that the repetition penalty applies to."""

    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        is_seen = np.zeros(8 * token_set_bytes(vocabulary), np.bool_)
        is_seen[tokens] = True
        self._seen = bytearray(np.packbits(is_seen, bitorder="little"))

    def accept(self, token: int) -> None:
        _include(self._seen, token)

    def write(self, seen: memoryview, drafts: list[int]) -> None:
        seen[:] = self._seen
        for token in drafts:
            _include(seen, token)


class _Biases:
    """The logit bias, less the presence and frequency penalties. Only tokens that have one are written."""

    def __init__(self, params: SamplingParams, vocabulary: int) -> None:
        self._presence, self._frequency = params.presence_penalty or 0.0, params.frequency_penalty or 0.0
        self._given = {
            int(token): float(np.float32(bias)) for token, bias in (params.logit_bias or {}).items()
        }
        self._counts = Counter[int]()
        self._biased = bytearray(token_set_bytes(vocabulary))
        self._tokens, self._amounts = array("q"), array("f")
        self._indices: dict[int, int] = {}  # in those two, by token
        for token, bias in self._given.items():
            self._set(token, bias)

    def accept(self, token: int) -> None:
        if self._presence or self._frequency:
            self._counts[token] += 1
            self._set(token, self._penalized(token, self._counts[token]))

    def write(self, biased: memoryview, bias: NDArray[np.float32], drafts: list[int]) -> None:
        biased[:] = self._biased
        bias[np.frombuffer(self._tokens, np.int64)] = np.frombuffer(self._amounts, np.float32)
        for token in drafts:
            _include(biased, token)
            bias[token] = self._penalized(token, self._counts[token] + drafts.count(token))

    def _penalized(self, token: int, count: int) -> float:
        return self._given.get(token, 0.0) - (self._presence + self._frequency * count)

    def _set(self, token: int, amount: float) -> None:
        if (index := self._indices.setdefault(token, len(self._tokens))) == len(self._tokens):
            _include(self._biased, token)
            self._tokens.append(token)
            self._amounts.append(amount)
        else:
            self._amounts[index] = amount


def _include(token_set: bytearray | memoryview, token: int) -> None:
    token_set[token >> 3] |= 1 << (token & 7)
