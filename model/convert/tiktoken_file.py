"""Kimi K2's checkpoint has its vocabulary as tiktoken.model: on each line a token in base64, and its id."""

import base64
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from gguf.vocab import bytes_to_unicode

from strata.kernels.abi import MAX_VOCABULARY
from strata.model.gguf.weight_file import bad_file
from strata.model.text.pre_tokenizers import PRE_TOKENIZERS

TIKTOKEN_FILE = "tiktoken.model"


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = True


def read_tiktoken(path: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """`settings` is tokenizer_config.json, which names the added tokens."""
    letters = bytes_to_unicode()
    try:
        lines = map(bytes.split, filter(None, path.read_bytes().splitlines()))
        ids = {"".join(letters[byte] for byte in base64.b64decode(text)): int(at) for text, at in lines}
        added = msgspec.convert(
            settings.get("added_tokens_decoder", {}), dict[int, _AddedToken], str_keys=True
        )
    except (ValueError, msgspec.ValidationError) as error:
        raise bad_file(path, f"is not a vocabulary, or its added tokens are damaged: {error}") from None
    if not all(0 <= index < MAX_VOCABULARY for index in (*ids.values(), *added)):
        raise bad_file(path, f"has a token id outside 0 to {MAX_VOCABULARY - 1}")

    # tiktoken joins the two neighbours that make the token with the lowest id, however that is split.
    splits = (
        (text[:cut], text[cut:]) for text in sorted(ids, key=ids.__getitem__) for cut in range(1, len(text))
    )
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    vocabulary = ids | {token.content: index for index, token in added.items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = PRE_TOKENIZERS["kimi-k2"].build()
    tokenizer.add_tokens(
        [tokenizers.AddedToken(each.content, special=each.special) for each in added.values()]
    )
    return tokenizer
