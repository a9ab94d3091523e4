"""Turns a checkpoint's tokenizer files into GGUF metadata."""

import json
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from strata.model.checkpoint.safetensors_folder import read_json, text_fields
from strata.model.convert.tiktoken_file import TIKTOKEN_FILE, read_tiktoken
from strata.model.gguf.weight_file import bad_file
from strata.model.text.pre_tokenizers import PRE_TOKENIZERS, SPACE_MARK
from strata.model.text.tokenizer import BYTE_TOKEN, RULE_KEYS, STOP_IDS_KEY
from strata.shm.errors import InputError

TOKENIZER_FILES = (
    "tokenizer.json",
    TIKTOKEN_FILE,
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
)

# Text on which the known pre-tokenizers all differ.
_PROBE = "It'S  12345 cafe\u0301s\u0301, (we'll)\r\n\r\n\t\u4e2d\u6587 camelCase!\n/  x.y "


def tokenizer_metadata(folder: Path, vocabulary_size: int) -> dict[str, Any]:
    path, settings = folder / "tokenizer.json", _optional_json(folder / "tokenizer_config.json")
    model_type = text_fields(folder / "config.json").get("model_type")
    if model_type == "kimi_k2" and not path.exists() and (folder / TIKTOKEN_FILE).exists():
        tokenizer = read_tiktoken(path := folder / TIKTOKEN_FILE, settings)
        description = json.loads(tokenizer.to_str())
    else:
        description = read_json(path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # the library raises nothing narrower
            raise bad_file(path, f"is not a tokenizer: {error}") from None
    rule = _rule_metadata(path, tokenizer, description["model"])
    tokens, types = _vocabulary(path, tokenizer, vocabulary_size)
    merges = description["model"]["merges"]
    metadata: dict[str, Any] = {
        **rule,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in merges],
    }
    metadata |= _special_ids(folder, tokenizer, settings, vocabulary_size)
    template = _chat_template(folder, settings)
    if not template and model_type == "deepseek_v4":
        template = Path(__file__).with_name("deepseek_v4.jinja").read_text(encoding="utf-8")
    if template:
        metadata["tokenizer.chat_template"] = template
    return metadata


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _rule_metadata(path: Path, tokenizer: tokenizers.Tokenizer, model: dict[str, Any]) -> dict[str, Any]:
    """Names the known pre-tokenizer that treats the probe as the checkpoint's does."""
    normalized = tokenizer.normalizer.normalize_str(_PROBE) if tokenizer.normalizer else _PROBE
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        cut = tokenizer.pre_tokenizer.pre_tokenize_str if tokenizer.pre_tokenizer else None
        if model.get("byte_fallback") and normalized == _PROBE.replace(" ", SPACE_MARK):
            if cut is None or [word for word, _ in cut(normalized)] == [normalized]:
                return {"tokenizer.ggml.model": "gemma4"}
        elif cut and normalized in (_PROBE, unicodedata.normalize("NFC", _PROBE)):
            own = {"composes": normalized != _PROBE, "skips_merges": bool(model.get("ignore_merges"))}
            differences = {
                name: {
                    RULE_KEYS[field]: value for field, value in own.items() if getattr(rule, field) != value
                }
                for name, rule in PRE_TOKENIZERS.items()
                if (built := rule.build()) and _words(built.pre_tokenize_str) == _words(cut)
            }
            if differences:
                name = min(differences, key=lambda each: len(differences[each]))
                return {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name, **differences[name]}
    raise InputError(
        f"{path} is not BPE with a supported pre-tokenizer ({', '.join(PRE_TOKENIZERS)})",
        code="unsupported_tokenizer",
    )


def _words(cut: Callable[[str], list[tuple[str, Any]]]) -> list[str]:
    return [word for word, _ in cut(_PROBE)]


def _vocabulary(path: Path, tokenizer: tokenizers.Tokenizer, size: int) -> tuple[list[str], list[int]]:
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED.value] * size
    has_byte_tokens = tokenizer.model.byte_fallback
    for text, index in tokenizer.get_vocab().items():
        if index >= size:
            raise bad_file(path, f"has the token id {index}, but the model has only {size} embeddings")
        is_byte = has_byte_tokens and BYTE_TOKEN.fullmatch(text)
        tokens[index], types[index] = text, (TokenType.BYTE if is_byte else TokenType.NORMAL).value
    for index, added in tokenizer.get_added_tokens_decoder().items():
        types[index] = (TokenType.CONTROL if added.special else TokenType.USER_DEFINED).value
    return tokens, types


def _special_ids(
    folder: Path, tokenizer: tokenizers.Tokenizer, settings: dict[str, Any], size: int
) -> dict[str, Any]:
    config = text_fields(folder / "config.json")

    def listed(source: dict[str, Any], key: str) -> list[int]:
        value = source.get(key)
        ids = value if isinstance(value, list) else [value]
        return [index for index in ids if type(index) is int and 0 <= index < size]

    def named(role: str) -> list[int]:
        token = settings.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        index = tokenizer.token_to_id(text) if isinstance(text, str) else None
        return listed(config, f"{role}_token_id") if index is None else [index]

    metadata: dict[str, Any] = {}
    for role, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        if ids := named(role):
            metadata[f"tokenizer.ggml.{key}_token_id"] = ids[0]
    # Newer checkpoints record the wish for BOS only in the tokenizer's post-processor.
    prepends_bos = bool(named("bos")) and tokenizer.encode("a").ids[:1] == named("bos")[:1]
    metadata["tokenizer.ggml.add_bos_token"] = bool(settings.get("add_bos_token", prepends_bos))
    if stops := listed(_optional_json(folder / "generation_config.json"), "eos_token_id"):
        metadata[STOP_IDS_KEY] = stops
    return metadata


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8", errors="replace")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
    return template if isinstance(template, str) else None
