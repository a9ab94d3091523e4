"""Compiles grammars with llguidance, which then says which tokens may come next."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from strata.model.text.grammar import unenforceable
from strata.model.text.tokenizer import Tokenizer
from strata.shm.errors import InputError


class _Vocabulary(SimpleNamespace):
    """What llguidance's TokenizerWrapper wraps: attributes, and a call that encodes."""

    def __call__(self, text: str) -> Any:
        return self.encode(text)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, stack_bytes: int) -> None:
        """llguidance follows references by recursion, and a few thousand overflow an ordinary stack."""
        self._tokenizer, self._stack_bytes = tokenizer, stack_bytes
        self._lock = threading.Lock()

    def compile(self, grammar: str) -> Future[LLMatcher]:
        """Each grammar has its own thread, so none waits for another. The future may hold an InputError."""
        thread = ThreadPoolExecutor(1, "grammar")
        with self._lock:
            vocabulary = self._vocabulary
            usual = threading.stack_size(self._stack_bytes)
            try:
                return thread.submit(_compile, vocabulary, grammar)
            finally:
                threading.stack_size(usual)
                thread.shutdown(wait=False)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """A grammar's text matches the chat format's markers, but no other control token."""
        tokenizer, stop_ids = self._tokenizer, self._tokenizer.stop_ids
        if not stop_ids:
            raise InputError("the model file names no end token, and a grammar needs one", "bad_model_file")
        spellings = list(map(tokenizer.answer_bytes, range(tokenizer.size)))
        special = sorted({*stop_ids, *(token for token, text in enumerate(spellings) if not text)})
        for token in special:
            spellings[token] = tokenizer.spelling(token)
        vocabulary = _Vocabulary(
            tokens=spellings,
            special_token_ids=special,
            eos_token_id=stop_ids[0],
            bos_token_id=None,
            encode=tokenizer.encode_answer,
        )
        return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=stop_ids)


def _compile(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # shows a schema that nothing satisfies
    if matcher.is_error():
        raise unenforceable(matcher.get_error())
    return matcher
