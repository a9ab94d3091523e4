"""The primary's side of a grammar: its masks, and what happens when it fails."""

from concurrent.futures import Future

import numpy as np
import pytest
from chat_formats import byte_tokenizer
from llguidance import LLMatcher, LLParserLimits

from strata.model.text.matcher import GrammarCompiler
from strata.shm.errors import InputError
from strata.workers.primary.grammar import Grammar

TOKENIZER = byte_tokenizer("")
A, B = TOKENIZER.encode("ab")
(END,) = TOKENIZER.stop_ids


def finished(value):
    future = Future()
    future.set_result(value)
    return future


def grammar_of(text, answer=(), **limits):
    vocabulary = GrammarCompiler(TOKENIZER, 1 << 20)._vocabulary
    matcher = LLMatcher(vocabulary, text, log_level=0, limits=LLParserLimits(**limits))
    grammar = Grammar(finished(finished(matcher)), list(answer))
    assert grammar.ready
    return grammar


def allowed(grammar, drafts=(), width=TOKENIZER.size):
    bits = bytearray(b"\xff" * (width // 8 + 1))
    grammar.mask(memoryview(bits), list(drafts))
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")))


@pytest.mark.parametrize("padding", [0, 3, 100])
def test_a_mask_follows_the_answer_so_far_and_the_drafts(padding):
    grammar, width = grammar_of("start: /a[ab]a?/", [A]), TOKENIZER.size + padding
    assert allowed(grammar, [B], width) == {A, END}
    assert allowed(grammar, [B, A], width) == {END}
    assert allowed(grammar, [], width) == {A, B}


def test_a_grammar_that_fails_in_the_middle_lets_no_end_token_pass():
    grammar = grammar_of("start: /[ab]{500}/", max_lexer_states=50)
    accepted = 0
    while END not in allowed(grammar):
        grammar.accept(A)
        accepted += 1
    assert 0 < accepted < 500
    with pytest.raises(InputError, match="cannot be enforced"):
        grammar.accept(END)
