"""The rules that cut text into words before BPE. A GGUF file holds only the rule's name."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


def _qwen_pattern(letters: str) -> str:
    alternatives = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
        r"\p{N}",
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
    return "|".join(alternatives).replace(r"[\p{L}]", r"\p{L}")


@dataclass(frozen=True)
class PreTokenizer:
    pattern: str | None = None  # None: GPT-2's, which ByteLevel has built in
    single_digits: bool = False
    composes: bool = False  # whether text is put in Unicode's form NFC first

    def build(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.single_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.pattern:
            steps.append(pre_tokenizers.Split(Regex(self.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.pattern is None))
        return pre_tokenizers.Sequence(steps)


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    "refact": PreTokenizer(single_digits=True),
    "qwen2": PreTokenizer(_qwen_pattern(r"\p{L}"), composes=True),
    "qwen35": PreTokenizer(_qwen_pattern(r"\p{L}\p{M}"), composes=True),
}
