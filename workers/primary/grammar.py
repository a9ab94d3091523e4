"""Masks the tokens that would break a request's grammar."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import msgspec

from strata.model.text.grammar import unenforceable
from strata.workers.messages import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from strata.model.text.matcher import GrammarCompiler

_COMPILER_STACK_BYTES = 256 << 20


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

    def mask(self, allowed: memoryview, drafts: list[int]) -> bool:
        """Writes the set of tokens that can follow the answer so far and these drafts, if there is one."""
        if (bits := self._allowed(drafts)) is None:
            return False
        # A model may have more logits than the tokenizer has ids, or fewer.
        allowed[:] = bits[: len(allowed)].ljust(len(allowed), b"\0")
        return True

    def accept(self, token: int) -> None:
        """Raises if the grammar has failed, so that no token passes unchecked, not even an end token."""
        if (matcher := self._matcher) is None:
            raise unenforceable(self._problem)
        if self._problem or not matcher.consume_token(token) or matcher.is_error():
            raise unenforceable(self._problem or matcher.get_error())

    def _allowed(self, drafts: list[int]) -> bytes | None:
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
        return None if self._problem else bits


def _compiler(vocabulary: Vocabulary) -> "GrammarCompiler":
    from strata.model.text.matcher import GrammarCompiler  # slow to import, and most runs never come here
    from strata.model.text.tokenizer import Tokenizer

    file = SimpleNamespace(paths=[Path("the model")], metadata=msgspec.msgpack.decode(vocabulary.metadata))
    return GrammarCompiler(Tokenizer(file), _COMPILER_STACK_BYTES)
