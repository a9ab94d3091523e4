"""The tokenizer that a GGUF file describes."""

from functools import cached_property
from typing import Any

import tokenizers

from strata.model.chat_template import ChatTemplate, checked_messages
from strata.model.control_tokens import ControlTokens
from strata.model.gguf_file import GgufFile
from strata.model.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from strata.model.weight_file import bad_file
from strata.shm.errors import InputError

STOP_IDS_KEY = "strata.stop_token_ids"  # GGUF has room for one end token, and generation_config.json for many

_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4  # GGUF's token types
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>")  # files name only one of these as the end


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    spelled = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    return {character: bytes([byte]) for character, byte in spelled.items()}


_BYTE_OF = _byte_alphabet()


class Tokenizer:
    def __init__(self, file: GgufFile) -> None:
        self._path, self._metadata = file.paths[0], file.metadata
        rule = self._pre_tokenizer()
        self._tokens: list[str] = self._array("tokens")
        self._types: list[int] = self._array("token_type")
        self.size = len(self._tokens)
        if len(self._types) != self.size:
            raise bad_file(self._path, f"has {self.size} tokens, but {len(self._types)} token types")
        self._bpe = self._build_bpe(rule)
        controls = self._tokens_of_type(_CONTROL)
        self._controls = ControlTokens(controls)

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
        try:
            disguised = self._controls.disguise(checked_messages(messages))
        except RecursionError:
            raise InputError("the messages are nested too deeply", code="invalid_messages") from None
        ids: list[int] = []
        for part in self._controls.split(self._template.render(disguised)):
            ids += [part] if isinstance(part, int) else self._encode_text(part)
        return ids if ids[:1] == self._start else self._start + ids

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
