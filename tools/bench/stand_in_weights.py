"""The random tensors and the tokenizer of a stand-in."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from strata.kernels.quant.formats import TYPES_BY_NAME
from strata.model.gguf.writer import PendingTensor
from strata.shm.segment import Bytes
from strata.tools.bench.random_weights import random_weights

END_OF_TEXT = 257
WEIGHT_SPREAD = 0.02

_RING_WEIGHTS = 256 * 40_009  # a prime, so that experts start at different places in the ring


class RandomMatrices:
    """Cuts every matrix from one ring of random blocks for its type and spread: as fast as copying."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._rings: dict[tuple[str, float], Bytes] = {}

    def matrix(self, name: str, shape: tuple[int, ...], type_name: str, spread: float) -> PendingTensor:
        kind = TYPES_BY_NAME[type_name]
        if (type_name, spread) not in self._rings:
            blocks = random_weights(type_name, (1, _RING_WEIGHTS), spread, self._generator)
            self._rings[type_name, spread] = blocks.reshape(-1, kind.block_bytes)
        ring = self._rings[type_name, spread]
        first = int(self._generator.integers(len(ring)))

        def pieces() -> Iterator[Bytes]:
            start, left = first, math.prod(shape) // kind.block_weights
            while left:
                yield (piece := ring[start : start + left])
                start, left = 0, left - len(piece)

        return PendingTensor(name, shape, type_name, pieces)


def gains(name: str, count: int, period: int, size: float, spread: float) -> PendingTensor:
    """A norm's weights, with the root mean square `size`. They repeat after `period`, for each stream."""
    noise = np.resize(np.random.default_rng(zlib.crc32(name.encode())).standard_normal(period), count)
    return computed(name, (count,), "F32", lambda: size * (1 + spread * noise) / math.hypot(1, spread))


def normal(name: str, shape: tuple[int, ...], type_name: str, spread: float) -> PendingTensor:
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    return computed(name, shape, type_name, lambda: generator.standard_normal(shape, np.float32) * spread)


def computed(
    name: str, shape: tuple[int, ...], type_name: str, values: Callable[[], NDArray[Any]]
) -> PendingTensor:
    kind = gguf.GGMLQuantizationType[type_name]
    return PendingTensor(
        name, shape, type_name, lambda: [gguf.quantize(values().astype(np.float32).reshape(1, -1), kind)]
    )


def tokenizer_metadata(vocabulary: int) -> dict[str, Any]:
    byte_letters = [*range(33, 127), *range(161, 173), *range(174, 324)]
    tokens = [*map(chr, byte_letters), "Ġw", "<|endoftext|>"]
    tokens += [f"Ġw{token}" for token in range(len(tokens), vocabulary)]
    ordinary, control = 1, 3
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["Ġ w"],
        "tokenizer.ggml.token_type": [control if n == END_OF_TEXT else ordinary for n in range(vocabulary)],
        "tokenizer.ggml.eos_token_id": END_OF_TEXT,
        "tokenizer.ggml.add_bos_token": False,
    }
