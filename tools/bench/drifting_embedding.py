"""The embedding and the head of a stand-in.

Plain random weights are useless for timing an expert cache: they route uniformly or fall into a loop.
Here the embedding dominates the residual stream and drifts slowly with the token id, so the ids n, n+1,
n+2, ... route like a conversation, and greedy decoding after id n yields n+1. The text is meaningless,
and a drafter's acceptance rate on it says nothing.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
from numpy.typing import NDArray

from strata.kernels.quant.formats import TYPES_BY_NAME
from strata.model.gguf.writer import PendingTensor
from strata.model.progress import Progress
from strata.shm.segment import Bytes

Floats = NDArray[np.float32]

_STATIC, _SLOW, _FAST, _WHITE = 0.15, 0.35, 0.15, 0.35  # shares of the embedding's variance
_SLOW_KEEP, _FAST_KEEP = 0.995, 0.8  # correlation from one token id to the next
_HEAD_SPREAD = 0.02
_TILE = 64  # rows that are drawn from one seed
_STRETCH = 8192  # rows that a thread takes
_RUN_UP = 1024  # rows before a stretch, which hold all but 0.6% of what its first row remembers


def embedding_and_head(
    shape: tuple[int, int], embedding_type: str, head_type: str, progress: Progress | None
) -> list[PendingTensor]:
    vocabulary, hidden = shape
    embedding, head = (
        np.empty((vocabulary, TYPES_BY_NAME[name].nbytes((hidden,))), np.uint8)
        for name in (embedding_type, head_type)
    )
    static = math.sqrt(_STATIC) * np.random.default_rng(0).standard_normal(hidden, np.float32)

    def draw(start: int) -> int:
        slow = fast = np.zeros((1, hidden), np.float32)
        end = min(start + _STRETCH, vocabulary)
        for first in range(start - _RUN_UP, end, _TILE):
            noise = np.random.default_rng([1, first + _RUN_UP]).standard_normal(
                (3, _TILE, hidden), np.float32
            )
            slow, fast = _drift(slow[-1], noise[0], _SLOW_KEEP), _drift(fast[-1], noise[1], _FAST_KEEP)
            if first >= start:
                ids, white = np.arange(first, min(first + _TILE, end)), noise[2]
                rows = static + _SLOW**0.5 * slow + _FAST**0.5 * fast + _WHITE**0.5 * white
                embedding[ids] = _encode(rows, embedding_type, 1.0)[: len(ids)]
                # Row n + 1 of the head detects the white part of embedding n.
                head[(ids + 1) % vocabulary] = _encode(white, head_type, _HEAD_SPREAD)[: len(ids)]
        return end

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for done in pool.map(draw, range(0, vocabulary, _STRETCH)):
            if progress:
                progress("Drawing the embedding", embedding[:done].nbytes, embedding.nbytes)
    return [
        PendingTensor("token_embd.weight", shape, embedding_type, lambda: [embedding]),
        PendingTensor("output.weight", shape, head_type, lambda: [head]),
    ]


def _drift(before: Floats, noise: Floats, keep: float) -> Floats:
    """Rows of unit variance, each `keep` times the one before it, plus noise."""
    rows = noise * math.sqrt(1 - keep**2)
    rows[0] += keep * before
    distance = 1
    while distance < len(rows):
        rows[distance:] += keep**distance * rows[:-distance]
        distance *= 2
    return rows


def _encode(rows: Floats, type_name: str, spread: float) -> Bytes:
    """Rows of unit variance, times `spread`. No library quantizes to K types, but one scale serves here."""
    if type_name == "Q8_0":
        return gguf.quantize((rows * spread).reshape(1, -1), gguf.GGMLQuantizationType.Q8_0).reshape(
            len(rows), -1
        )
    if type_name == "Q3_K":  # weight = step * (code - 4)
        step, zero, low_bits = 0.7, 4.0, 2
    else:  # Q5_K: weight = step * code - step * 15.5
        step, zero, low_bits = 0.19, 15.5, 4
    codes: Bytes = np.clip(rows / step + (zero + 0.5), 0, 2 ** (low_bits + 1) - 1).astype(np.uint8)
    top = _pack(codes >> np.uint8(low_bits), 1).reshape(-1, 32)
    low = _pack(codes & np.uint8(2**low_bits - 1), low_bits).reshape(len(top), -1)
    factors = (np.array([1, zero]) * step * spread).astype(np.float16).view(np.uint8)
    if type_name == "Q3_K":
        parts = [
            top,
            low,
            np.array([0x11] * 8 + [0xAA] * 4, np.uint8),
            factors[:2],
        ]  # each group's scale is 1
    else:
        parts = [factors, np.array([1] * 8 + [0x11] * 4, np.uint8), top, low]  # and each minimum
    blocks = np.hstack([np.broadcast_to(part, (len(top), part.shape[-1])) for part in parts])
    return blocks.reshape(len(rows), -1)


def _pack(codes: Bytes, bits: int) -> Bytes:
    """K types fill a byte with codes that lie 32 weights apart."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    packed: Bytes = np.bitwise_or.reduce(codes.reshape(-1, len(shifts), 32) << shifts, axis=1)
    return packed
