"""The tokenizer that a GGUF file describes."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import date
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import tokenizers

from strata.model.gguf.reader import GgufFile
from strata.model.gguf.weight_file import bad_file
from strata.model.text import template as chat_template
from strata.model.text.control_tokens import ControlTokens
from strata.model.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from strata.model.text.template import ChatTemplate, Thought, checked_messages
from strata.shm.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

STOP_IDS_KEY = "strata.stop_token_ids"  # GGUF has room for one end token, and generation_config.json for many

# llguidance follows a schema's references by recursion, and a few thousand overflow an ordinary stack.
_COMPILER_STACK_BYTES = 512 << 20
_SLICE_CHARACTERS = 1 << 16
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4  # GGUF's token types
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>")  # files name only one of these as the end
# An answer's structure is read from its text, so these must show there, even if a file calls them controls.
_MARKERS = {
    chat_template.CALL_START,
    chat_template.CALL_END,
    chat_template.THOUGHT_START,
    chat_template.THOUGHT_END,
}


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    spelled = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    return {character: bytes([byte]) for character, byte in spelled.items()}


_BYTE_OF = _byte_alphabet()
_LETTER_OF = {byte: letter for letter, byte in _BYTE_OF.items()}


class _Vocabulary(SimpleNamespace):
    """What llguidance's TokenizerWrapper wraps: attributes, and a call that encodes."""

    def __call__(self, text: str) -> Any:
        return self.encode(text)


def grammar_error(matcher: "LLMatcher") -> InputError:
    cause = matcher.get_error().partition("\n")[0][:300]  # the rest quotes the grammar
    return InputError(f"the schema cannot be enforced: {cause}", code="invalid_schema")


class Tokenizer:
    def __init__(self, file: GgufFile) -> None:
        self._path, self._metadata = file.paths[0], file.metadata
        rule = self._pre_tokenizer()
        self._tokens: list[str] = self._array("tokens")
        self._types: list[int] = list(self._array("token_type"))
        self.size = len(self._tokens)
        if len(self._types) != self.size:
            raise bad_file(self._path, f"has {self.size} tokens, but {len(self._types)} token types")
        for text, token in self._tokens_of_type(_CONTROL).items():
            if text in _MARKERS:
                self._types[token] = _USER_DEFINED
        self._compiler = ThreadPoolExecutor(1, "grammar")
        self._bpe = self._build_bpe(rule)
        controls = self._tokens_of_type(_CONTROL)
        self._controls = ControlTokens(controls)
        self.call_list_id = controls.get(chat_template.CALL_LIST)

        self._bos, self._eos = self._special("bos"), self._special("eos")
        wants_bos = self._metadata.get("tokenizer.ggml.add_bos_token", False)
        self._start = [self._bos] if wants_bos and self._bos is not None else []
        stops = [self._eos, self._special("eot"), self._special("eom"), *self._metadata.get(STOP_IDS_KEY, [])]
        stops += map(controls.get, _END_TOKENS)
        self.stop_ids: list[int] = [token for token in dict.fromkeys(stops) if token is not None]

    def encode(self, text: str) -> list[int]:
        """Raw text, in which a control token's name is ordinary text. BOS leads if the model wants it."""
        return self._start + self._encode_text(text)

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        """The prompt for the assistant's next turn. Only the template makes control tokens."""
        return self.encode_turn(messages)[0]

    def encode_turn(
        self,
        messages: list[dict[str, Any]],
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        today: date | None = None,
        prefill: str = "",
    ) -> tuple[list[int], Thought]:
        """`encode_chat` with all that a template can take, and where the prompt leaves the thought."""
        try:
            given = [checked_messages(messages), tools, variables or {}, prefill]
            messages, tools, variables, prefill = self._controls.disguise(given)
        except RecursionError:
            raise InputError("the messages are nested too deeply", code="invalid_messages") from None
        prompt, thought = self._template.render(
            messages, list(tools), variables, today or date.today(), prefill
        )
        ids: list[int] = []
        for part in self._controls.split(prompt):
            ids += [part] if isinstance(part, int) else self._encode_text(part)
        return (ids if ids[:1] == self._start else self._start + ids), thought

    def turn_starts(self, tokens: list[int]) -> list[int]:
        """The positions just after the control token that opens each message but the first."""
        starts, stops, is_closed = [], set(self.stop_ids), False
        for position, token in enumerate(tokens):
            if token in stops:
                is_closed = True
            elif is_closed and self.is_control(token):
                starts.append(position + 1)
                is_closed = False
        return starts

    def estimate_if_huge(self, value: object, context: int) -> int | None:
        """About how many tokens a JSON value takes, if that is far too many. Megabytes are slow to encode."""
        text = "".join(_text_in(value))
        if len(text) <= max(_SLICE_CHARACTERS, 8 * context):
            return None
        counted = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            counted += len(self._encode_text(text[end - _SLICE_CHARACTERS : end]))
            if counted > 2 * context:  # far beyond what the cuts between slices can add
                return counted * len(text) // end
        return None

    def token_named(self, text: str) -> int | None:
        token: int | None = self._bpe.token_to_id(text)
        return token

    def token_bytes(self, token: int) -> bytes:
        """What a generated token adds to the text: nothing for control tokens and padding."""
        kind = self._types[token] if 0 <= token < self.size else None
        if kind == _NORMAL:
            return b"".join(_BYTE_OF.get(letter) or letter.encode() for letter in self._tokens[token])
        return self._tokens[token].encode() if kind == _USER_DEFINED else b""

    def piece(self, token: int) -> str:
        """A token for people to read: a control token's name, and escapes for parts of a character."""
        if not 0 <= token < self.size:
            return f"[PAD{token}]"
        return self.token_bytes(token).decode(errors="backslashreplace") or self._tokens[token]

    def is_control(self, token: int) -> bool:
        return 0 <= token < self.size and self._types[token] == _CONTROL

    def matcher(self, grammar: str) -> "Future[LLMatcher]":
        """Compiles an llguidance grammar in the background. The future may hold an InputError."""
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            return self._compiler.submit(self._compile, grammar)
        finally:
            threading.stack_size(usual)

    def _compile(self, grammar: str) -> "LLMatcher":
        vocabulary = self._for_grammars
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # shows a schema that nothing satisfies
        if matcher.is_error():
            raise grammar_error(matcher)
        return matcher

    @cached_property
    def _for_grammars(self) -> "LLTokenizer":
        """This vocabulary, as llguidance sees it. No text in a grammar matches a control token."""
        try:
            from llguidance import LLTokenizer, TokenizerWrapper
        except ImportError:
            problem = "JSON output and forced tool calls need llguidance, from this package's serve extra"
            raise InputError(problem, code="unsupported_parameter") from None
        if not self.stop_ids:
            raise InputError(
                f"{self._path.name} names no end token, and a grammar needs one", "bad_model_file"
            )
        spellings = list(map(self.token_bytes, range(self.size)))
        special = sorted({*self.stop_ids, *(token for token, text in enumerate(spellings) if not text)})
        for token in special:
            spellings[token] = self._tokens[token].encode()
        vocabulary = _Vocabulary(
            tokens=spellings,
            special_token_ids=special,
            eos_token_id=self.stop_ids[0],
            bos_token_id=None,
            encode=self._encode_exactly,
        )
        return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=self.stop_ids)

    def _encode_exactly(self, text: str) -> list[int]:
        """Tokens that spell the text, even where the normalizer would change it."""
        ids = self._encode_text(text)
        if b"".join(map(self.token_bytes, ids)) == text.encode():
            return ids
        letters = (self.token_named(_LETTER_OF[bytes([byte])]) for byte in text.encode())
        return [token for token in letters if token is not None]

    def _encode_text(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            problem = f"the text is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):X}"
            raise InputError(problem, code="invalid_text") from None
        return list(self._bpe.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _template(self) -> ChatTemplate:
        # Built on first use, since raw prompts need none.
        source = self._metadata.get("tokenizer.chat_template")
        if not source or not isinstance(source, str):
            problem = f"{self._path.name} has no chat template; send raw text or token ids instead"
            raise InputError(problem, code="no_chat_template")
        bos, eos = ("" if token is None else self._tokens[token] for token in (self._bos, self._eos))
        return ChatTemplate(source, bos, eos)

    def _pre_tokenizer(self) -> PreTokenizer:
        model, name = self._metadata.get("tokenizer.ggml.model"), self._metadata.get("tokenizer.ggml.pre")
        if model != "gpt2":
            problem = f"the tokenizer {model!r}; only 'gpt2' (byte-level BPE) is supported"
        elif not isinstance(name, str) or name not in PRE_TOKENIZERS:
            problem = f"the pre-tokenizer {name!r}; supported are {', '.join(PRE_TOKENIZERS)}"
        else:
            return PRE_TOKENIZERS[name]
        raise InputError(f"{self._path} has {problem}", code="unsupported_tokenizer")

    def _build_bpe(self, rule: PreTokenizer) -> tokenizers.Tokenizer:
        merges = self._array("merges")
        try:
            vocabulary = {text: token for token, text in enumerate(self._tokens)}
            pairs = [tuple(merge.split(" ")) for merge in merges]
            bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs))
        except Exception as error:  # the library raises nothing narrower
            raise bad_file(self._path, f"has a damaged tokenizer: {error}") from None
        bpe.pre_tokenizer = rule.build()
        if rule.composes:
            bpe.normalizer = tokenizers.normalizers.NFC()
        # Control tokens are left out, so no text can turn into one.
        user_defined = self._tokens_of_type(_USER_DEFINED)
        bpe.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in user_defined])
        return bpe

    def _tokens_of_type(self, wanted: int) -> dict[str, int]:
        pairs = enumerate(zip(self._tokens, self._types, strict=True))
        return {text: token for token, (text, kind) in pairs if kind == wanted and text}

    def _array(self, key: str) -> list[Any]:
        values = self._metadata.get(f"tokenizer.ggml.{key}")
        if not isinstance(values, list):
            raise bad_file(self._path, f"has no array tokenizer.ggml.{key}")
        return values

    def _special(self, role: str) -> int | None:
        token = self._metadata.get(f"tokenizer.ggml.{role}_token_id")
        return token if isinstance(token, int) and 0 <= token < self.size else None


def _text_in(value: object) -> Iterator[str]:
    """About what a template would print of a JSON value."""
    pending = [value]
    while pending:
        yield ","
        match item := pending.pop():
            case str():
                yield item
            case list():
                pending.extend(item)
            case dict():
                pending.extend((*item, *item.values()))
            case _:
                yield str(item)
