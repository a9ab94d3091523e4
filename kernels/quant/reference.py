"""The arithmetic contract for experts, written slowly. Every back end gives these bits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from strata.kernels import abi
from strata.kernels.abi import SPAN
from strata.kernels.quant.formats import BF16, F16, F32, Format
from strata.kernels.quant.reference_formats import unpack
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


def matmul(kind: Format, data: Bytes, rows: Floats) -> Floats:
    """[input rows][weight rows]"""
    total = np.zeros((len(rows), len(data)), _f32)
    add_span = _quantized_span if kind.quantized else _float_span
    for start in range(0, rows.shape[1], SPAN):
        columns = data[:, kind.row_bytes(start) : kind.row_bytes(start + SPAN)]
        total += add_span(kind, np.ascontiguousarray(columns), rows[:, start : start + SPAN])
    return total


@dataclass(frozen=True)
class Weights:
    """One of an expert's matrices."""

    format: Format
    data: Bytes
    scale: float = 1.0
    bias: Floats | None = None

    def apply(self, rows: Floats) -> Floats:
        products = matmul(self.format, self.data, rows) * _f32(self.scale)
        return products if self.bias is None else products + self.bias


def expert(
    gate: Weights, up: Weights, down: Weights, rows: Floats, activation: int = abi.SWIGLU, limit: float = 0
) -> Floats:
    gates, ups = gate.apply(rows), up.apply(rows)
    if limit:
        gates, ups = np.minimum(gates, _f32(limit)), np.clip(ups, _f32(-limit), _f32(limit))
    logits = gates
    if activation == abi.GEGLU:
        logits = gates * fma(gates * gates, 0.0713548163, 1.59576912)
    elif activation == abi.SHIFTED_SWIGLU:
        logits, ups = gates * _f32(1.702), ups + _f32(1)
    return down.apply(gates / (exponential(-logits) + _f32(1)) * ups)


def _quantized_span(kind: Format, data: Bytes, rows: Floats) -> Floats:
    weights, (codes, scales) = unpack(kind, data), quantize(rows)
    _, groups, size = weights.codes.shape
    sums = np.zeros((len(rows), len(data)), _f32)
    for group in range(groups):
        inputs, scale = codes.reshape(len(rows), groups, size)[:, group], scales[:, [group * size // 32]]
        products = (inputs @ weights.codes[:, group].T).astype(_f32)
        sums = fma(products * weights.scales[:, group], scale, sums)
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
