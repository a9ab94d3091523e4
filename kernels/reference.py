"""The arithmetic contract for experts, written slowly. Every back end gives these bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from strata.kernels.abi import SPAN
from strata.kernels.formats import BF16, F16, F32, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0, Format
from strata.shm.segment import Bytes

Floats = NDArray[np.float32]
_f32 = np.float32


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Floats:
    """a * b + c in float32, rounded once."""
    product, addend = np.float64(_f32(a)) * np.float64(_f32(b)), np.float64(_f32(c))  # type: ignore[arg-type]
    total = np.asarray(product + addend)
    part = total - product
    error = (product - (total - part)) + (addend - part)
    # An inexact float64 sum is made odd, so that rounding it again cannot go wrong.
    nudge = (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total).astype(_f32)


def exponential(argument: Floats) -> Floats:
    x, rounder = np.clip(argument, _f32(-87), _f32(88)), _f32(1.5 * 2**23)
    whole = fma(x, 1.44269502, rounder) - rounder
    rest = fma(whole, 2.12194442e-4, fma(whole, -0.693359375, x))
    series = np.full_like(x, _f32(1) / _f32(720))
    for factorial in (120, 24, 6, 2, 1, 1):
        series = fma(series, rest, _f32(1) / _f32(factorial))
    return np.where(argument < -87, _f32(0), series * np.ldexp(_f32(1), whole.astype(np.int32)))


def quantize(rows: Floats) -> tuple[NDArray[np.int64], Floats]:
    """Codes [rows][blocks][32] and scales [rows][blocks]."""
    blocks = rows.reshape(len(rows), -1, 32)
    amax = np.abs(blocks).max(axis=-1)
    present = amax >= 2.0**-60
    inverse = _f32(127) / np.where(present, amax, _f32(np.inf))
    return np.rint(blocks * inverse[..., None]).astype(np.int64), np.where(present, amax / _f32(127), _f32(0))


@dataclass(frozen=True)
class Unpacked:
    """weight = scale * code - minimum"""

    codes: NDArray[np.int64]  # [rows][groups][16 or 32]
    scales: Floats  # [rows][groups]
    minimums: Floats | None = None


def unpack(kind: Format, data: Bytes) -> Unpacked:
    """data: [rows][row bytes], as in a GGUF file."""
    blocks = data.reshape(-1, kind.block_bytes)
    codes, scales, minimums = _UNPACKERS[kind](blocks, blocks.astype(np.int64))
    scales = scales.reshape(len(data), -1)
    minimums = None if minimums is None else minimums.reshape(scales.shape)
    return Unpacked(codes.reshape(*scales.shape, -1), scales, minimums)


def matmul(kind: Format, data: Bytes, rows: Floats) -> Floats:
    """[input rows][weight rows]"""
    total = np.zeros((len(rows), len(data)), _f32)
    add_span = _quantized_span if kind.quantized else _float_span
    for start in range(0, rows.shape[1], SPAN):
        columns = data[:, kind.row_bytes(start) : kind.row_bytes(start + SPAN)]
        total += add_span(kind, np.ascontiguousarray(columns), rows[:, start : start + SPAN])
    return total


def expert(gate_up: Format, gate: Bytes, up: Bytes, down_kind: Format, down: Bytes, rows: Floats) -> Floats:
    gates = matmul(gate_up, gate, rows)
    return matmul(down_kind, down, gates / (exponential(-gates) + _f32(1)) * matmul(gate_up, up, rows))


def _quantized_span(kind: Format, data: Bytes, rows: Floats) -> Floats:
    weights, (codes, scales) = unpack(kind, data), quantize(rows)
    _, groups, size = weights.codes.shape
    sums = np.zeros((len(rows), len(data)), _f32)
    for group in range(groups):
        inputs, scale = codes.reshape(len(rows), groups, size)[:, group], scales[:, [group * size // 32]]
        sums = fma(inputs @ weights.codes[:, group].T, weights.scales[:, group] * scale, sums)
        if weights.minimums is not None:
            sums = fma(
                -weights.minimums[:, group], scale * inputs.sum(axis=1, keepdims=True).astype(_f32), sums
            )
    return sums


def _float_span(kind: Format, data: Bytes, rows: Floats) -> Floats:
    if kind == BF16:
        weights = (data.view(np.uint16).astype(np.uint32) << 16).view(_f32)
    else:
        weights = data.view({F32: _f32, F16: np.float16}[kind]).astype(_f32)
    sums = np.zeros((len(rows), len(data)), _f32)
    for column in range(rows.shape[1]):
        sums = fma(weights[:, column], rows[:, [column]], sums)
    return sums


_Parts = tuple[NDArray[Any], Floats, Floats | None]


def _half(blocks: Bytes, offset: int) -> Floats:
    return blocks[:, offset : offset + 2].copy().view(np.float16).astype(_f32)


def _fields(numbers: NDArray[np.int64], run: int, bits: int) -> NDArray[np.int64]:
    """Splits each run of bytes into its lowest fields, then the next higher ones, and so on."""
    shifts = np.arange(0, 8, bits)[:, None]
    return (numbers.reshape(len(numbers), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(numbers), -1)


def _with_minimums(blocks: Bytes, numbers: NDArray[np.int64], codes: NDArray[np.int64]) -> _Parts:
    def six_bits(which: int) -> Floats:
        own, shared = numbers[:, 4 + 4 * which : 8 + 4 * which], numbers[:, 12:16] >> 4 * which & 15
        return np.hstack([own & 63, shared | own >> 6 << 4]).astype(_f32)

    return codes, _half(blocks, 0) * six_bits(0), _half(blocks, 2) * six_bits(1)


def _q8_0(blocks: Bytes, numbers: NDArray[np.int64]) -> _Parts:
    return (numbers[:, 2:] ^ 128) - 128, _half(blocks, 0), None


def _q4_0(blocks: Bytes, numbers: NDArray[np.int64]) -> _Parts:
    return _fields(numbers[:, 2:], 16, 4) - 8, _half(blocks, 0), None


def _q4_k(blocks: Bytes, numbers: NDArray[np.int64]) -> _Parts:
    return _with_minimums(blocks, numbers, _fields(numbers[:, 16:], 32, 4))


def _q5_k(blocks: Bytes, numbers: NDArray[np.int64]) -> _Parts:
    codes = _fields(numbers[:, 48:], 32, 4) | _fields(numbers[:, 16:48], 32, 1) << 4
    return _with_minimums(blocks, numbers, codes)


def _q6_k(blocks: Bytes, numbers: NDArray[np.int64]) -> _Parts:
    codes = _fields(numbers[:, :128], 64, 4) | _fields(numbers[:, 128:192], 32, 2) << 4
    return codes - 32, _half(blocks, 208) * ((numbers[:, 192:208] ^ 128) - 128).astype(_f32), None


_UNPACKERS = {Q8_0: _q8_0, Q4_0: _q4_0, Q4_K: _q4_k, Q5_K: _q5_k, Q6_K: _q6_k}
