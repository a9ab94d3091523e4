"""Masks the tokens that would break a request's grammar."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.model.text.grammar import unenforceable
from strata.workers.messages import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from strata.model.text.matcher import GrammarCompiler

_COMPILER_STACK_BYTES = 256 << 20
# For each byte of a bit mask, the biases of its eight tokens.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class Grammars:
    """Compiles in the background, so that only the grammar's own request waits.

    The router has compiled each grammar once already, within its limits on time and memory.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "vocabulary")

    def load(self, vocabulary: Vocabulary) -> None:
        self._compiler = self._thread.submit(_compiler, vocabulary)

    def compile(self, grammar: str, answer: list[int]) -> "Grammar":
        """`answer` is what has been generated so far."""
        return Grammar(self._thread.submit(lambda: self._compiler.result().compile(grammar)), answer)


class Grammar:
    def __init__(self, compiling: "Future[Future[LLMatcher]]", answer: list[int]) -> None:
        self._compiling, self._answer = compiling, answer
        self._matcher: LLMatcher | None = None
        self._problem = ""

    @property
    def ready(self) -> bool:
        if self._matcher is None and not self._problem:
            if not self._compiling.done():
                return False
            try:
                if not (compiled := self._compiling.result()).done():
                    return False
                self._matcher = compiled.result()
                self._matcher.consume_tokens(self._answer)
            except Exception as error:  # it fails this request alone
                self._problem = str(error)
        return True

    def mask(self, bias: NDArray[np.float32], drafts: list[int]) -> None:
        """Sets 0 for each token that can follow the answer so far and these drafts, and else -inf."""
        if (bits := self._allowed(drafts)) is None:
            bias.fill(0)
            return
        whole = min(len(bits), len(bias) // 8)
        _BIASES.take(bits[:whole], axis=0, out=bias[: 8 * whole].reshape(-1, 8), mode="clip")
        rest = bias[8 * whole :]  # the last tokens, or padding beyond the tokenizer's ids
        rest[:] = _BIASES[bits[whole], : len(rest)] if whole < len(bits) else -np.inf

    def accept(self, token: int) -> None:
        """Raises if the grammar has failed, so that no token passes unchecked, not even an end token."""
        if (matcher := self._matcher) is None:
            raise unenforceable(self._problem)
        if self._problem or not matcher.consume_token(token) or matcher.is_error():
            raise unenforceable(self._problem or matcher.get_error())

    def _allowed(self, drafts: list[int]) -> NDArray[np.uint8] | None:
        """None if the grammar has failed, or if it refuses a draft, whose output is then never used."""
        matcher = self._matcher
        if matcher is None or (drafts and matcher.validate_tokens(drafts) < len(drafts)):
            return None
        matcher.consume_tokens(drafts)
        bits = matcher.compute_bitmask()
        if matcher.stop_reason() not in ("NotStopped", "NoExtension", "NoExtensionBias", "EndOfSentence"):
            self._problem = matcher.get_error() or matcher.stop_reason()
        elif not drafts and matcher.is_stopped() and not matcher.is_accepting():
            self._problem = "nothing can follow what has been generated"
        if drafts:
            matcher.rollback(len(drafts))
        return None if self._problem else np.frombuffer(bits, np.uint8)


def _compiler(vocabulary: Vocabulary) -> "GrammarCompiler":
    from strata.model.text.matcher import GrammarCompiler  # slow to import, and most runs never come here
    from strata.model.text.tokenizer import Tokenizer

    file = SimpleNamespace(paths=[Path("the model")], metadata=msgspec.msgpack.decode(vocabulary.metadata))
    return GrammarCompiler(Tokenizer(file), _COMPILER_STACK_BYTES)
