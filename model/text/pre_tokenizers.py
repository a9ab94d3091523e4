"""The rules that cut text into words before BPE. A GGUF file holds only the rule's name."""

from dataclasses import dataclass

from tokenizers import Regex, normalizers, pre_tokenizers

SPACE_MARK = "\u2581"  # SentencePiece's spelling of a space

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")


def _gpt4_pattern(letters: str = r"\p{L}", digits: str = r"\p{N}") -> str:
    words, punctuation = rf"{_BEFORE_WORD}[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join((_CONTRACTION, words, digits, punctuation, *_SPACES)).replace(r"[\p{L}]", r"\p{L}")


def _o200k_pattern(only: str = "", after_punctuation: str = r"\r\n/") -> str:
    """A word ends where lower case turns to upper, and keeps its contraction."""
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = (f"{_BEFORE_WORD}{each}{_CONTRACTION}?" for each in (f"{upper}*{lower}+", f"{upper}+{lower}*"))
    return "|".join((*words, r"\p{N}{1,3}", rf" ?[^\s\p{{L}}\p{{N}}]+[{after_punctuation}]*", *_SPACES))


_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+",  # one ASCII punctuation mark joins the letters after it
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
)


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...] = ()  # applied in turn; none: GPT-2's, which ByteLevel has built in
    single_digits: bool = False
    composes: bool = False  # whether text is put in Unicode's form NFC first
    skips_merges: bool = False  # whether a word that is itself a token is taken whole
    # Otherwise tokens are plain text with SPACE_MARK, no words are cut, and <0xNN> stands for other bytes.
    byte_level: bool = True

    def build(self) -> pre_tokenizers.PreTokenizer | None:
        if not self.byte_level:
            return None
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.single_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.patterns))
        return pre_tokenizers.Sequence(steps)

    def normalizer(self) -> normalizers.Normalizer | None:
        if not self.byte_level:
            return normalizers.Replace(" ", SPACE_MARK)
        return normalizers.NFC() if self.composes else None


_GLM = PreTokenizer((_gpt4_pattern(digits=r"\p{N}{1,3}"),), skips_merges=True)
_DEEPSEEK = PreTokenizer(
    (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", "|".join((*_DEEPSEEK_WORDS, *_SPACES)))
)

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    "refact": PreTokenizer(single_digits=True),
    "qwen2": PreTokenizer((_gpt4_pattern(),), composes=True),
    "qwen35": PreTokenizer((_gpt4_pattern(r"\p{L}\p{M}"),), composes=True),
    "glm4": _GLM,
    "glm5": _GLM,
    "gpt-4o": PreTokenizer((_o200k_pattern(),), skips_merges=True),
    "minimax-m2": PreTokenizer((_o200k_pattern(),), composes=True),
    "deepseek-v3": _DEEPSEEK,
    "joyai-llm": _DEEPSEEK,
    "kimi-k2": PreTokenizer((r"\p{Han}+|" + _o200k_pattern(r"&&[^\p{Han}]", r"\r\n"),), skips_merges=True),
    "gemma4": PreTokenizer(byte_level=False),
}
