"""A tiny model that recites scripts. Its layers add nothing, so each token alone decides the next."""

import itertools

import numpy as np
from gguf.vocab import bytes_to_unicode
from tiny_models import TURN_END, rewrite

from strata.model.gguf.reader import GgufFile
from strata.model.gguf.writer import PendingTensor

_KEPT_TOKENS = 260  # the controls, the bytes and one merge
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4


def script_ids(scripts):
    """Each script's cue, and the ids of its pieces."""
    ids = itertools.count(_KEPT_TOKENS)
    return {name: next(ids) for name in scripts}, {
        name: [next(ids) for _ in scripts[name]] for name in scripts
    }


def write_reciter(qwen3moe, path, scripts, metadata, controls=None):
    """After a script's cue, which is the text `[[name]]`, come its pieces and the end of the turn.

    `controls` makes control tokens of some ids, and gives their names.
    """
    file = GgufFile(qwen3moe)
    size = len(file.metadata["tokenizer.ggml.tokens"])
    embedding = file.read(file.tensors["token_embd.weight"]).view(np.float32).reshape(size, -1)
    head = np.zeros_like(embedding)
    spelling = bytes_to_unicode()
    tokens = file.metadata["tokenizer.ggml.tokens"][:_KEPT_TOKENS] + [
        f"<{n}>" for n in range(_KEPT_TOKENS, size)
    ]
    types = [_CONTROL] * 3 + [_NORMAL] * (size - 3)
    cues, ids = script_ids(scripts)
    for name, pieces in scripts.items():
        tokens[cues[name]], types[cues[name]] = f"[[{name}]]", _USER_DEFINED
        for token, following in itertools.pairwise([cues[name], *ids[name], TURN_END]):
            head[following] += embedding[token]
        for token, piece in zip(ids[name], pieces, strict=True):
            tokens[token] = "".join(spelling[byte] for byte in piece)
    for token, name in (controls or {}).items():
        tokens[token], types[token] = name, _CONTROL

    def change(tensor):
        if "attn_output" in tensor.name or "ffn_down" in tensor.name:
            values = np.zeros(tensor.shape, np.float32)
        else:
            values = {"output.weight": head, "output_norm.weight": np.ones_like(head[0])}.get(tensor.name)
        if values is None:
            return tensor
        return PendingTensor(tensor.name, tensor.shape, "F32", lambda: [values.view(np.uint8)])

    vocabulary = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": file.metadata["tokenizer.ggml.merges"][:1],
    }
    return rewrite(file.paths[0], path, vocabulary | metadata, change)
