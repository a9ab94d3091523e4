"""The tokenizer that a GGUF file describes, with its chat template and chat format."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from strata.model.gguf.weight_file import bad_file
from strata.model.text.chat import Json, Reasoning
from strata.model.text.control_tokens import ControlTokens
from strata.model.text.formats import format_of
from strata.model.text.pre_tokenizers import PRE_TOKENIZERS, SPACE_MARK, PreTokenizer
from strata.model.text.template import ChatTemplate, Conversation, checked_messages
from strata.shm.errors import InputError

STOP_IDS_KEY = "strata.stop_token_ids"  # GGUF has room for one end token, and generation_config.json for many
_OLLAMA_STOP_IDS_KEY = "tokenizer.ggml.eos_token_ids"

# Where a file has these, they count in place of what its pre-tokenizer's name implies.
RULE_KEYS = {"composes": "tokenizer.ggml.normalizer.nfc", "skips_merges": "tokenizer.strata.ignore_merges"}
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")

_BARRED_NAME = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>")  # such as <|user|>
_NORMAL, _CONTROL, _USER_DEFINED, _BYTE = 1, 3, 4, 6  # GGUF's token types
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>")  # files name only one of these as the end
# The tokens before the prefix, the suffix and the middle, in each family's spelling.
_INFILL_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")),
)
_INFILL_END_TOKENS = ("<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|repo_name|>")
# The library needs some 100 bytes for each character, so long texts go to it in slices. They are cut where no
# token can span: between a letter and a space before a letter, or after a lone line break before a letter.
_SLICE_CHARACTERS = 1 << 16
_BOUNDARY = re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])|(?<=\S\n)(?=[^\W\d_])")


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    spelled = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    return {character: bytes([byte]) for character, byte in spelled.items()}


_BYTE_OF = _byte_alphabet()
_LETTER_OF = {byte[0]: letter for letter, byte in _BYTE_OF.items()}

Pieces = Sequence[str | int]  # text, and the ids of control tokens


class ModelFile(Protocol):
    @property
    def paths(self) -> Sequence[Path]: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...


class TooManyTokens(Exception):
    def __init__(self, estimate: int) -> None:
        self.estimate = estimate


class Tokenizer:
    def __init__(self, file: ModelFile) -> None:
        self._path = file.paths[0]
        self.metadata = {k: v for k, v in file.metadata.items() if k.startswith(("tokenizer.", STOP_IDS_KEY))}
        self._rule = self._pre_tokenizer()
        self._tokens: list[str] = self._array("tokens")
        self._types: list[int] = list(self._array("token_type"))
        self.size = len(self._tokens)
        if len(self._types) != self.size:
            raise bad_file(self._path, f"has {self.size} tokens, but {len(self._types)} token types")
        source = self.metadata.get("tokenizer.chat_template")
        self._source = source if isinstance(source, str) else ""
        self.format = format_of(self._source)
        self.reasons = self.format.reasons(self._source)

        self._added = self._settle_added_tokens()
        controls = {text: token for text, token in self._added.items() if self.is_control(token)}
        self._controls = ControlTokens(controls)
        markers = {text: controls[text] for text in self.format.control_markers if text in controls}
        self._markers, self._marker_ids = ControlTokens(markers), set(markers.values())
        self._bpe = self._build_bpe()

        self._bos, self._eos = self._special("bos"), self._special("eos")
        # Gemma, the only vocabulary that is not byte-level, needs a BOS whatever its file says.
        wants_bos = self.metadata.get("tokenizer.ggml.add_bos_token") or not self._rule.byte_level
        self.start_ids = [self._bos] if wants_bos and self._bos is not None else []
        self._message_ends = self._ids_of(self.format.message_ends)
        stops = [self._eos, self._special("eot"), self._special("eom"), *self._listed_stops()]
        stops += map(controls.get, (*_END_TOKENS, *self.format.end_tokens))
        self.stop_ids = [t for t in dict.fromkeys(stops) if t is not None and t not in self._message_ends]
        spelled = map(self._ids_of, _INFILL_TOKENS)
        self.infill_ids = next((ids for ids in spelled if len(ids) == 3), None)
        self.infill_stop_ids = self._ids_of(_INFILL_END_TOKENS)

    @property
    def bos_and_eos(self) -> tuple[str | None, str | None]:
        bos, eos = (None if token is None else self._tokens[token] for token in (self._bos, self._eos))
        return bos, eos

    def encode(self, text: str) -> list[int]:
        """Plain text, in which a control token's name is only letters. BOS leads if the model wants it."""
        return self.start_ids + self.encode_pieces([text])

    def encode_chat(self, messages: list[Json]) -> list[int]:
        """The prompt for the assistant's next turn."""
        return self.with_bos(self.encode_pieces(self.render(Conversation(messages))[0]))

    def render(self, chat: Conversation, max_characters: int = 1 << 30) -> tuple[Pieces, Reasoning]:
        """A chat prompt, and where it leaves the reasoning. Only the template makes control tokens."""
        given = [checked_messages(chat.messages), chat.tools, chat.variables, chat.answer_start]
        messages, tools, variables, start = self._controls.disguise(given)
        chat = dataclasses.replace(
            chat, messages=messages, tools=tools, variables=variables, answer_start=start
        )
        prompt, reasoning = self._template.render(chat, max_characters)
        return self.split(prompt), reasoning

    def split(self, text: str) -> Pieces:
        """A raw prompt, in which a control token's name is that token."""
        return list(self._controls.split(text))

    def encode_pieces(self, pieces: Pieces, limit: int | None = None) -> list[int]:
        """It gives up with TooManyTokens as soon as a long text is past the limit."""
        ids: list[int] = []
        done = 0
        for piece in pieces:
            if isinstance(piece, int):
                ids.append(piece)
                continue
            for text in _slices(piece):
                if limit is not None and len(ids) > limit and done > _SLICE_CHARACTERS:
                    characters = sum(len(each) for each in pieces if isinstance(each, str))
                    raise TooManyTokens(len(ids) * characters // done)
                ids += self._encode_text(text)
                done += len(text)
        return ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """With exactly one BOS, if the model wants it."""
        return ids if ids[:1] == self.start_ids else self.start_ids + ids

    def encode_answer(self, text: str) -> list[int]:
        """Tokens that spell a part of an answer exactly, even where the normalizer would change it."""
        ids = self.encode_pieces(list(self._markers.split(text)))
        if len(ids) > 1 and (whole := self.token_named(text)) is not None:
            ids = [whole] if text in self.format.plain_markers else ids
        if b"".join(map(self.answer_bytes, ids)) == text.encode():
            return ids
        names = (_LETTER_OF[byte] if self._rule.byte_level else f"<0x{byte:02X}>" for byte in text.encode())
        return [token for token in map(self.token_named, names) if token is not None]

    def turn_starts(self, tokens: list[int]) -> list[int]:
        """The positions just after the control token that opens each message but the first."""
        if openers := set(self._ids_of(self.format.turn_openers)):
            first_text = next(
                (at for at, token in enumerate(tokens) if not self.is_control(token)), len(tokens)
            )
            return [at + 1 for at, token in enumerate(tokens) if token in openers and at > first_text]
        starts, ends, is_closed = [], {*self.stop_ids, *self._message_ends}, False
        for position, token in enumerate(tokens):
            if token in ends:
                is_closed = True
            elif is_closed and self.is_control(token):
                starts.append(position + 1)
                is_closed = False
        return starts

    def token_named(self, text: str) -> int | None:
        token: int | None = self._bpe.token_to_id(text)
        return token

    def token_bytes(self, token: int) -> bytes:
        """What a generated token adds to the text: nothing for control tokens and padding."""
        kind = self._types[token] if 0 <= token < self.size else None
        if kind not in (_NORMAL, _USER_DEFINED, _BYTE):
            return b""
        text = self._tokens[token]
        if kind == _BYTE and BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(text[3:5])
        if not self._rule.byte_level:
            return text.replace(SPACE_MARK, " ").encode()
        if kind == _USER_DEFINED:
            return text.encode()
        return b"".join(_BYTE_OF.get(letter) or letter.encode() for letter in text)

    def answer_bytes(self, token: int) -> bytes:
        """What the chat format's parser sees of a token: its text, or the name of a marker."""
        return self.spelling(token) if token in self._marker_ids else self.token_bytes(token)

    def spelling(self, token: int) -> bytes:
        """A token's text, or its name if it has none."""
        if not 0 <= token < self.size:
            return f"[PAD{token}]".encode()
        return self.token_bytes(token) or self._tokens[token].encode()

    def piece(self, token: int) -> str:
        """A token for people to read, with escapes for parts of a character."""
        return self.spelling(token).decode(errors="backslashreplace")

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
        if not self._source:
            problem = f"{self._path.name} has no chat template; send raw text or token ids instead"
            raise InputError(problem, code="no_chat_template")
        return ChatTemplate(self._source, *(name or "" for name in self.bos_and_eos))

    def _pre_tokenizer(self) -> PreTokenizer:
        model, name = self.metadata.get("tokenizer.ggml.model"), self.metadata.get("tokenizer.ggml.pre")
        if model == "gemma4":
            return PRE_TOKENIZERS[model]
        if model != "gpt2":
            problem = f"the tokenizer {model!r}; only 'gpt2' (byte-level BPE) and 'gemma4' are supported"
        elif not isinstance(name, str) or name not in PRE_TOKENIZERS:
            problem = f"the pre-tokenizer {name!r}; supported are {', '.join(PRE_TOKENIZERS)}"
        else:
            given: Json = {
                field: self.metadata[key] is True for field, key in RULE_KEYS.items() if key in self.metadata
            }
            return dataclasses.replace(PRE_TOKENIZERS[name], **given)
        raise InputError(f"{self._path} has {problem}", code="unsupported_tokenizer")

    def _settle_added_tokens(self) -> dict[str, int]:
        """Converters disagree on which markers are control tokens, so the chat format decides."""
        pairs = enumerate(zip(self._tokens, self._types, strict=True))
        added = {text: token for token, (text, kind) in pairs if kind in (_CONTROL, _USER_DEFINED) and text}
        # DeepSeek does not mark its role tokens as special, which would let a message forge a turn.
        chosen = dict.fromkeys(_BARRED_NAME.findall(self._source), _CONTROL)
        chosen |= dict.fromkeys(self.format.plain_markers, _USER_DEFINED)
        chosen |= dict.fromkeys((*self.format.control_markers, *self.format.end_tokens), _CONTROL)
        for text in chosen.keys() & added.keys():
            self._types[added[text]] = chosen[text]
        return added

    def _build_bpe(self) -> tokenizers.Tokenizer:
        merges, rule = self._array("merges"), self._rule
        try:
            vocabulary = {text: token for token, text in enumerate(self._tokens)}
            pairs = [tuple(merge.split(" ")) for merge in merges]
            options = {"ignore_merges": rule.skips_merges, "byte_fallback": not rule.byte_level}
            bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, **options))
        except Exception as error:  # the library raises nothing narrower
            raise bad_file(self._path, f"has a damaged tokenizer: {error}") from None
        if pre_tokenizer := rule.build():
            bpe.pre_tokenizer = pre_tokenizer
        if normalizer := rule.normalizer():
            bpe.normalizer = normalizer
        # Control tokens are left out, so that no text can turn into one.
        plain = (text for text, token in self._added.items() if not self.is_control(token))
        bpe.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in plain])
        return bpe

    def _listed_stops(self) -> list[int]:
        lists = map(self.metadata.get, (STOP_IDS_KEY, _OLLAMA_STOP_IDS_KEY))
        tokens = (token for each in lists if isinstance(each, list) for token in each)
        return [token for token in tokens if isinstance(token, int) and 0 <= token < self.size]

    def _ids_of(self, names: Iterable[str]) -> list[int]:
        return [self._added[name] for name in names if name in self._added]

    def _array(self, key: str) -> list[Any]:
        values = self.metadata.get(f"tokenizer.ggml.{key}")
        if not isinstance(values, list):
            raise bad_file(self._path, f"has no array tokenizer.ggml.{key}")
        return values

    def _special(self, role: str) -> int | None:
        token = self.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return token if isinstance(token, int) and 0 <= token < self.size else None


def _slices(text: str) -> Iterator[str]:
    start = 0
    while boundary := _BOUNDARY.search(text, start + _SLICE_CHARACTERS):
        yield text[start : boundary.start()]
        start = boundary.start()
    yield text[start:]
