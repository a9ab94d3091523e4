"""What a comparison times, and the token ids of its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from strata.model.gguf.reader import GgufFile
from strata.model.text.tokenizer import Tokenizer
from strata.shm.errors import InputError
from strata.tools.bench import stand_in


@dataclass(frozen=True)
class Figure:
    """The speed of a prefill or, with `decode`, that of as many decode steps after it."""

    prompt: int
    decode: int = 0
    turns: int = 1  # rounds that each go on from the one before, so that a deep prompt is prefilled once

    @property
    def name(self) -> str:
        return "decode" if self.decode else f"prompt {self.prompt}"

    @property
    def timed_tokens(self) -> int:
        return self.decode or self.prompt

    @property
    def context(self) -> int:
        return self.prompt + self.turns * (self.decode + 1)  # the prompt itself yields the first token


class FreshPrompts:
    """Hands out stretches of ids. No two start at the same place, so no cached prefix helps."""

    def __init__(self, ids: Sequence[int], figures: Sequence[Figure], rounds: int) -> None:
        needed = max(figure.context for figure in figures) + rounds * len(figures)
        if len(ids) < needed:
            raise InputError(f"the benchmark needs at least {needed:,} tokens of text, and has {len(ids):,}")
        self._ids = ids
        self._next = 0
        self._starts: set[int] = set()

    def take(self, figure: Figure) -> list[int]:
        start = self._next
        while start in self._starts or start + figure.context > len(self._ids):
            start = start + 1 if start in self._starts else 0
        self._starts.add(start)
        self._next = start + figure.context  # on the stand-in, decoding walks on through the next ids
        return list(self._ids[start : start + figure.prompt])


def source_ids(file: GgufFile, text: Path | None) -> Sequence[int]:
    if text is None and stand_in.is_stand_in(file):
        return range(stand_in.FIRST_ID, file.tensors["token_embd.weight"].shape[0])
    content = text.read_text(encoding="utf-8-sig", errors="replace") if text else _python_manual()
    return Tokenizer(file).encode(content)


def _python_manual() -> str:
    return "\n\n".join(manual_paragraphs())


def manual_paragraphs() -> list[str]:
    """Real prose that every installation has: the paragraphs of the topics behind `help()`."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError("this Python comes without its manual; name a text with --text") from None
    paragraphs = (" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
    prose = (text for text in paragraphs if len(text) > 150 and text.endswith(".") and "|" not in text)
    return list(dict.fromkeys(prose))
