"""What each op computes, in plain NumPy, for one sequence from its first token.

Kernels agree with these to rounding. Matmuls and experts have references to the bit, in quant/reference.py.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import BLOCK

Array = NDArray[Any]


def embed(table: Array, tokens: Array, scale: float = 1.0) -> Array:
    return np.asarray(table[tokens] * scale)


def gather(source: Array, rows: Array) -> Array:
    return np.asarray(source[rows])


def greedy(logits: Array) -> Array:
    """The sampled token at temperature 0. At any other, tests compare distributions."""
    return np.asarray(logits.argmax(axis=-1))


def norm(x: Array, gain: Array | float, epsilon: float) -> Array:
    """Over the last axis."""
    return np.asarray(x / np.sqrt(np.mean(np.square(x), axis=-1, keepdims=True) + epsilon) * gain)


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def activate(x: Array, y: Array, silu: bool = False) -> Array:
    """x and y: [rows][streams][width]."""
    return np.asarray(np.mean(sigmoid(x) * (x if silu else 1) * y, axis=1))


def gate(logits: Array, top_k: int) -> tuple[Array, Array]:
    """The chosen experts, and their weights."""
    ids = np.argsort(-logits, axis=-1, kind="stable")[:, :top_k]
    return ids, softmax(np.take_along_axis(logits, ids, axis=-1))


def sigmoid_gate(
    logits: Array, top_k: int, selection_bias: Array, groups: int = 1, kept_groups: int = 1
) -> tuple[Array, Array]:
    """The chosen experts, and their weights before they are normalized."""
    scores = (sigmoid(logits) + selection_bias).reshape(len(logits), groups, -1)
    group_order = np.argsort(-np.sort(scores)[..., -2:].sum(axis=-1), kind="stable")
    np.put_along_axis(scores, group_order[:, kept_groups:, None], -np.inf, axis=1)
    ids, _ = gate(scores.reshape(logits.shape), top_k)
    return ids, np.take_along_axis(sigmoid(logits), ids, axis=-1)


def rope_angles(positions: Array, frequencies: Array) -> Array:
    """[rows][cos, sin][pairs]"""
    angles = np.outer(positions, frequencies)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def rotate(heads: Array, angles: Array, adjacent_pairs: bool = False) -> Array:
    """heads: [rows][heads][dim]. Only the first dimensions turn, as many as the angles have pairs for."""
    pairs, cos, sin, out = angles.shape[-1], angles[:, :1], angles[:, 1:], heads.copy()
    first = 2 * np.arange(pairs) if adjacent_pairs else np.arange(pairs)
    second = first + (1 if adjacent_pairs else pairs)
    out[..., first] = heads[..., first] * cos - heads[..., second] * sin
    out[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return out


def rotate_last(heads: Array, angles: Array) -> Array:
    """Adjacent pairs of the last dimensions."""
    kept, turned = np.split(heads, [-2 * angles.shape[-1]], axis=-1)
    return np.dstack([kept, rotate(turned, angles, adjacent_pairs=True)])


def unrotate_last(heads: Array, angles: Array) -> Array:
    return rotate_last(heads, angles * [[1], [-1]])


def causal_mask(rows: int, window: int = 0) -> Array:
    """[query][key]: whether the one sees the other."""
    distance = np.subtract.outer(np.arange(rows), np.arange(rows))
    return np.asarray((distance >= 0) & (distance < (window or rows)))


def attention(
    queries: Array, keys: Array, values: Array, scale: float, mask: Array, sinks: Array | None = None
) -> Array:
    """The inputs are [rows][heads or KV heads][dim], already normed and rotated."""
    keys, values = (
        np.repeat(each, queries.shape[1] // each.shape[1], axis=1).swapaxes(0, 1) for each in (keys, values)
    )
    scores = np.where(mask, queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * scale, -np.inf)
    if sinks is not None:  # one more key, whose value is zero
        scores = np.dstack([scores, np.broadcast_to(sinks[:, None], scores.shape[:2])])
    return np.asarray((softmax(scores)[..., : mask.shape[1]] @ values).swapaxes(0, 1))


def latent_attention(
    queries: Array, rotated_queries: Array, latents: Array, rotated_keys: Array, scale: float, mask: Array
) -> Array:
    """The inputs are [rows][heads, or 1 for the keys][dim], already normed and rotated."""
    queries, keys = np.dstack([queries, rotated_queries]), np.dstack([latents, rotated_keys])
    return attention(queries, keys, latents, scale, mask)


def index(queries: Array, block_keys: Array, budget: int, weights: Array | float = 1.0) -> Array:
    """The mask of sparse attention. queries: [rows][heads][dim]. block_keys: [complete blocks][dim].

    `weights` are [rows][heads][1].
    """
    scores, mask = (weights * np.maximum(queries @ block_keys.T, 0)).sum(axis=1), causal_mask(len(queries))
    for row, own in enumerate(scores):
        for block in np.argsort(-own[: (row + 1) // BLOCK], kind="stable")[budget:]:
            mask[row, block * BLOCK : (block + 1) * BLOCK] = False
    return mask


def layer_norm(x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
    return np.asarray(norm(x - x.mean(axis=-1, keepdims=True), gain, epsilon) + bias)


def compress(values: Array, gates: Array, place_bias: Array, overlaps: bool = False) -> Array:
    """A row for each complete group. values and gates: [rows][width]. place_bias: [ratio][width]."""
    rows = len(values) - len(values) % len(place_bias)
    values, gates = (each[:rows].reshape(-1, *place_bias.shape) for each in (values, gates))
    gates = gates + place_bias

    def with_the_group_before(groups: Array, at_the_start: float) -> Array:
        first, second = np.split(groups, 2, axis=-1)
        return np.hstack([np.vstack([np.full_like(first[:1], at_the_start), first[:-1]]), second])

    if overlaps:
        values, gates = with_the_group_before(values, 0), with_the_group_before(gates, -np.inf)
    return np.asarray((values * softmax(gates.swapaxes(1, 2)).swapaxes(1, 2)).sum(axis=1))


def convolve(x: Array, taps: Array, dilation: int = 1) -> Array:
    """x: [rows][channels]. taps: [taps][channels], the oldest row's first."""
    padded = np.pad(x, (((len(taps) - 1) * dilation, 0), (0, 0)))
    return np.asarray(sum(tap * padded[number * dilation :][: len(x)] for number, tap in enumerate(taps)))


def delta_rule(queries: Array, keys: Array, values: Array, keeps: Array, strengths: Array) -> Array:
    """The first three: [rows][heads][dim], `keeps` [rows][heads][1 or dim], and `strengths` [rows][heads]."""
    heads, dim = values.shape[1:]
    state, out = np.zeros((heads, dim, dim)), []
    for query, key, value, keep, strength in zip(queries, keys, values, keeps, strengths, strict=True):
        state *= keep[:, :, None]
        change = (value - np.einsum("hk,hkv->hv", key, state)) * strength[:, None]
        state += key[:, :, None] * change[:, None]
        out.append(np.einsum("hk,hkv->hv", query, state) / np.sqrt(dim))
    return np.array(out)


def write_streams(x: Array, added: Array, weights: Array) -> Array:
    """x: [rows][streams][width]. added: [rows][1 or streams][width]. weights: [rows][streams]."""
    return np.asarray(x + weights[..., None] * added)


def gated_read(x: Array, gain: Array, down: Array, up: Array, epsilon: float) -> Array:
    """x: [rows][streams][width]."""
    normed = norm(x, gain, epsilon)
    low = normed.reshape(len(x), -1) @ down.T / x.shape[1]
    gates = sigmoid(low * sigmoid(low) @ up.T).reshape(x.shape)
    return np.asarray(np.mean(gates * normed, axis=1))


def agreement(a: Array, b: Array) -> Array:
    """Both are [rows][streams][width]."""
    score = (a * b).sum(axis=-1) / np.sqrt(a.shape[-1])
    return np.asarray(np.sign(score) * np.sqrt(np.maximum(np.abs(score), 1e-6)))


def read_streams(
    x: Array, matrix: Array, scales: Array, biases: Array, iterations: int, epsilon: float, mixing: float
) -> tuple[Array, Array, Array]:
    """x: [rows][streams][width]. Returns the block's input, the shares of its output, and the mix."""
    rows, streams, _ = x.shape
    logits = norm(x.reshape(rows, -1), 1.0, epsilon) @ matrix.T
    read, write, mix = np.split(
        logits * np.repeat(scales, [streams, streams, streams**2]) + biases, [streams, 2 * streams], axis=1
    )
    mix = softmax(mix.reshape(rows, streams, streams)) + mixing
    for axis in [1, *[2, 1] * (iterations - 1)]:
        mix = mix / (mix.sum(axis=axis, keepdims=True) + mixing)
    return np.einsum("rs,rsw->rw", sigmoid(read) + mixing, x), 2 * sigmoid(write), mix


def mix_streams(x: Array, added: Array, write: Array, mix: Array) -> Array:
    return np.asarray(write[:, :, None] * added[:, None] + np.einsum("rij,riw->rjw", mix, x))
