"""A stand-in for Qwen3-30B-A3B Q4_K_M: real shapes and types, random weights, realistic routing.

Plain random weights are useless for timing an expert cache: they route uniformly or fall into a loop.
Here the embedding dominates the residual stream and drifts slowly with the token id, so the ids n, n+1,
n+2, ... route like a conversation, and greedy decoding after id n yields n+1. The text is meaningless,
and a drafter's acceptance rate on it says nothing.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.model.ggml_types import TYPES_BY_NAME
from strata.model.gguf_writer import PendingTensor, write_gguf
from strata.model.progress import Progress
from strata.model.quantize import quantized

NAME = "stand-in for Qwen3-30B-A3B, random weights"
FIRST_ID = 1000  # prompts start here or above

_HIDDEN, _HEADS, _KV_HEADS, _HEAD_DIM, _EXPERTS, _TOP_K, _WIDTH = 2048, 32, 4, 128, 128, 8, 768
_STATIC, _SLOW, _FAST, _WHITE = 0.15, 0.35, 0.15, 0.35  # shares of the embedding's variance
_SLOW_KEEP, _FAST_KEEP = 0.995, 0.8  # correlation from one token id to the next
_WEIGHT_STD = 0.02
_POOL_BLOCKS = 1_000_003
_END_OF_TEXT = 257


def write_stand_in(path: Path, layers: int, vocabulary: int, progress: Progress | None = None) -> None:
    weights = _RandomWeights()
    tensors = weights.embedding_and_head(vocabulary, progress)
    tensors.append(_floats("output_norm", np.ones(_HIDDEN)))
    for index in range(layers):
        tensors += weights.layer(index)
    metadata = _model_metadata(layers) | _tokenizer_metadata(vocabulary)
    write_gguf(path, metadata, tensors, progress, "Writing the stand-in", durable=False)


class _RandomWeights:
    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._pools = {type_name: self._block_pool(type_name) for type_name in ("Q4_K", "Q6_K")}

    def embedding_and_head(self, vocabulary: int, progress: Progress | None) -> list[PendingTensor]:
        shape = (vocabulary, _HIDDEN)
        pieces, done = [], 0
        for piece in quantized(self._embedding_and_head_rows(vocabulary), "Q8_0"):
            pieces.append(piece)
            done += piece.nbytes
            if progress:
                progress("Drawing the embedding", done, 2 * TYPES_BY_NAME["Q8_0"].nbytes(shape))
        # Row n + 1 of the head detects the white part of embedding n.
        head = np.roll(np.concatenate(pieces[1::2], axis=1).reshape(vocabulary, -1), 1, axis=0)
        embedding = pieces[::2]
        return [
            PendingTensor("token_embd.weight", shape, "Q8_0", lambda: embedding),
            PendingTensor("output.weight", shape, "Q8_0", lambda: [head]),
        ]

    def layer(self, index: int) -> list[PendingTensor]:
        block, finer = f"blk.{index}", "Q6_K" if index % 2 else "Q4_K"
        return [
            _floats(f"{block}.attn_norm", np.full(_HIDDEN, 0.02)),
            self._matrix(f"{block}.attn_q", "Q4_K", _HEADS * _HEAD_DIM, _HIDDEN),
            self._matrix(f"{block}.attn_k", "Q4_K", _KV_HEADS * _HEAD_DIM, _HIDDEN),
            self._matrix(f"{block}.attn_v", finer, _KV_HEADS * _HEAD_DIM, _HIDDEN),
            _floats(f"{block}.attn_q_norm", np.ones(_HEAD_DIM)),
            _floats(f"{block}.attn_k_norm", np.ones(_HEAD_DIM)),
            self._matrix(f"{block}.attn_output", "Q4_K", _HIDDEN, _HEADS * _HEAD_DIM),
            _floats(f"{block}.ffn_norm", np.full(_HIDDEN, 0.4)),
            _floats(f"{block}.ffn_gate_inp", self._normal(_EXPERTS, _HIDDEN) * 2.5 / _HIDDEN**0.5),
            self._matrix(f"{block}.ffn_gate_exps", "Q4_K", _EXPERTS, _WIDTH, _HIDDEN),
            self._matrix(f"{block}.ffn_up_exps", "Q4_K", _EXPERTS, _WIDTH, _HIDDEN),
            self._matrix(f"{block}.ffn_down_exps", finer, _EXPERTS, _HIDDEN, _WIDTH),
        ]

    def _embedding_and_head_rows(self, vocabulary: int) -> Iterator[NDArray[Any]]:
        """Rows of the embedding and of the head, in turns."""
        static, slow, fast = self._normal(3, _HIDDEN)
        for start in range(0, vocabulary, 1024):
            white, rows = self._normal(2, min(1024, vocabulary - start), _HIDDEN)
            for row, noise in zip(rows, self._normal(*rows.shape), strict=True):
                slow = _SLOW_KEEP * slow + math.sqrt(1 - _SLOW_KEEP**2) * row
                fast = _FAST_KEEP * fast + math.sqrt(1 - _FAST_KEEP**2) * noise
                row[:] = _STATIC**0.5 * static + _SLOW**0.5 * slow + _FAST**0.5 * fast
            yield rows + _WHITE**0.5 * white
            yield white * _WEIGHT_STD

    def _block_pool(self, type_name: str) -> NDArray[np.uint8]:
        """Random blocks whose weights have about zero mean and _WEIGHT_STD."""
        pool = self._generator.integers(
            0, 256, (_POOL_BLOCKS, TYPES_BY_NAME[type_name].block_bytes), np.uint8
        )
        if type_name == "Q4_K":
            pool[:, :4] = (np.array([1, 7.5]) * _WEIGHT_STD / 260).astype(np.float16).view(np.uint8)
        else:
            pool[:, -2:] = np.array([_WEIGHT_STD / 1370], np.float16).view(np.uint8)
        return pool

    def _matrix(self, name: str, type_name: str, *shape: int) -> PendingTensor:
        blocks, pool = math.prod(shape) // TYPES_BY_NAME[type_name].block_weights, self._pools[type_name]
        start = self._generator.integers(len(pool) - blocks)
        return PendingTensor(f"{name}.weight", shape, type_name, lambda: [pool[start : start + blocks]])

    def _normal(self, *shape: int) -> NDArray[np.float32]:
        return self._generator.standard_normal(shape, np.float32)


def _floats(name: str, values: NDArray[Any]) -> PendingTensor:
    return PendingTensor(f"{name}.weight", values.shape, "F32", lambda: [values.astype(np.float32)])


def _model_metadata(layers: int) -> dict[str, Any]:
    return {
        "general.architecture": "qwen3moe",
        "general.name": NAME,
        "qwen3moe.block_count": layers,
        "qwen3moe.context_length": 40960,
        "qwen3moe.embedding_length": _HIDDEN,
        "qwen3moe.feed_forward_length": 6144,
        "qwen3moe.attention.head_count": _HEADS,
        "qwen3moe.attention.head_count_kv": _KV_HEADS,
        "qwen3moe.attention.key_length": _HEAD_DIM,
        "qwen3moe.attention.value_length": _HEAD_DIM,
        "qwen3moe.rope.freq_base": 1e6,
        "qwen3moe.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3moe.expert_count": _EXPERTS,
        "qwen3moe.expert_used_count": _TOP_K,
        "qwen3moe.expert_feed_forward_length": _WIDTH,
    }


def _tokenizer_metadata(vocabulary: int) -> dict[str, Any]:
    byte_letters = [*range(33, 127), *range(161, 173), *range(174, 324)]
    tokens = [*map(chr, byte_letters), "Ġw", "<|endoftext|>"]
    tokens += [f"Ġw{token}" for token in range(len(tokens), vocabulary)]
    normal, control = 1, 3
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["Ġ w"],
        "tokenizer.ggml.token_type": [control if n == _END_OF_TEXT else normal for n in range(vocabulary)],
        "tokenizer.ggml.eos_token_id": _END_OF_TEXT,
        "tokenizer.ggml.add_bos_token": False,
    }
