"""The arithmetic contract's weights: each format's codes, scales and minimums, from the file's layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.quant import formats
from strata.kernels.quant.codebooks import grid, levels
from strata.kernels.quant.formats import Format
from strata.shm.segment import Bytes

Floats = NDArray[np.float32]
_Ints = NDArray[np.int64]
_f32 = np.float32


@dataclass(frozen=True)
class Unpacked:
    """weight = scale * code - minimum"""

    codes: _Ints  # [rows][groups][16 or 32]
    scales: Floats  # [rows][groups]
    minimums: Floats | None = None


def unpack(kind: Format, data: Bytes) -> Unpacked:
    """data: [rows][row bytes], as in a GGUF file."""
    blocks = data.reshape(-1, kind.block_bytes)
    codes, scales, minimums = _UNPACKERS[kind](blocks, blocks.astype(np.int64))
    scales = scales.reshape(len(data), -1)
    minimums = None if minimums is None else minimums.reshape(scales.shape)
    return Unpacked(codes.reshape(*scales.shape, -1), scales, minimums)


_Parts = tuple[NDArray[Any], Floats, Floats | None]


def _half(blocks: Bytes, offset: int) -> Floats:
    return blocks[:, offset : offset + 2].copy().view(np.float16).astype(_f32)


def _fields(numbers: _Ints, run: int, bits: int) -> _Ints:
    """Splits each run of bytes into its lowest fields, then the next higher ones, and so on."""
    shifts = np.arange(0, 8, bits)[:, None]
    return (numbers.reshape(len(numbers), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(numbers), -1)


def _with_minimums(blocks: Bytes, numbers: _Ints, codes: _Ints) -> _Parts:
    def six_bits(which: int) -> Floats:
        own, shared = numbers[:, 4 + 4 * which : 8 + 4 * which], numbers[:, 12:16] >> 4 * which & 15
        return np.hstack([own & 63, shared | own >> 6 << 4]).astype(_f32)

    return codes, _half(blocks, 0) * six_bits(0), _half(blocks, 2) * six_bits(1)


def _q8_0(blocks: Bytes, numbers: _Ints) -> _Parts:
    return (numbers[:, 2:] ^ 128) - 128, _half(blocks, 0), None


def _q4_0(blocks: Bytes, numbers: _Ints) -> _Parts:
    return _fields(numbers[:, 2:], 16, 4) - 8, _half(blocks, 0), None


def _q4_k(blocks: Bytes, numbers: _Ints) -> _Parts:
    return _with_minimums(blocks, numbers, _fields(numbers[:, 16:], 32, 4))


def _q5_k(blocks: Bytes, numbers: _Ints) -> _Parts:
    codes = _fields(numbers[:, 48:], 32, 4) | _fields(numbers[:, 16:48], 32, 1) << 4
    return _with_minimums(blocks, numbers, codes)


def _q6_k(blocks: Bytes, numbers: _Ints) -> _Parts:
    codes = _fields(numbers[:, :128], 64, 4) | _fields(numbers[:, 128:192], 32, 2) << 4
    return codes - 32, _half(blocks, 208) * ((numbers[:, 192:208] ^ 128) - 128).astype(_f32), None


def _q4_1(blocks: Bytes, numbers: _Ints) -> _Parts:
    return _fields(numbers[:, 4:], 16, 4), _half(blocks, 0), -_half(blocks, 2)


def _five_bits(numbers: _Ints) -> _Ints:
    return _fields(numbers[:, 4:], 16, 4) | _fields(numbers[:, :4], 1, 1) << 4


def _q5_0(blocks: Bytes, numbers: _Ints) -> _Parts:
    return _five_bits(numbers[:, 2:]) - 16, _half(blocks, 0), None


def _q5_1(blocks: Bytes, numbers: _Ints) -> _Parts:
    return _five_bits(numbers[:, 4:]), _half(blocks, 0), -_half(blocks, 2)


def _q2_0(blocks: Bytes, numbers: _Ints) -> _Parts:
    return _fields(numbers[:, 2:], 1, 2) - 1, _half(blocks, 0).repeat(2, axis=1), None


def _q2_k(blocks: Bytes, numbers: _Ints) -> _Parts:
    scales, minimums = (numbers[:, :16] & 15).astype(_f32), (numbers[:, :16] >> 4).astype(_f32)
    return _fields(numbers[:, 16:80], 32, 2), _half(blocks, 80) * scales, _half(blocks, 82) * minimums


def _q3_k(blocks: Bytes, numbers: _Ints) -> _Parts:
    codes = _fields(numbers[:, 32:96], 32, 2) | _fields(numbers[:, :32], 32, 1) << 2
    scales = _fields(numbers[:, 96:104], 8, 4) | _fields(numbers[:, 104:108], 4, 2) << 4
    return codes - 4, _half(blocks, 108) * (scales - 32).astype(_f32), None


def _mxfp4(blocks: Bytes, numbers: _Ints) -> _Parts:
    scales = np.ldexp(_f32(1), numbers[:, :1] - 128)
    return levels(formats.MXFP4)[_fields(numbers[:, 1:], 16, 4)], scales, None


def _nvfp4(blocks: Bytes, numbers: _Ints) -> _Parts:
    exponents, fractions = numbers[:, :4] >> 3 & 15, numbers[:, :4] & 7
    scales = np.ldexp((fractions + 8 * (exponents > 0)).astype(_f32), np.maximum(exponents, 1) - 11)
    scales[numbers[:, :4] == 0x7F] = 0  # NaN in E4M3
    return levels(formats.NVFP4)[_fields(numbers[:, 4:], 8, 4)], scales, None


def _iq4_nl(blocks: Bytes, numbers: _Ints) -> _Parts:
    return levels(formats.IQ4_NL)[_fields(numbers[:, 2:], 16, 4)], _half(blocks, 0), None


def _iq4_xs(blocks: Bytes, numbers: _Ints) -> _Parts:
    scales = _fields(numbers[:, 4:8], 1, 4) | _fields(numbers[:, 2:4], 1, 2) << 4
    codes = levels(formats.IQ4_XS)[_fields(numbers[:, 8:], 16, 4)]
    return codes, _half(blocks, 0) * (scales - 32).astype(_f32), None


def _wider(part: Bytes, size: int) -> _Ints:
    return part.copy().view(f"<u{size}").astype(np.int64)


def _four_fields(numbers: _Ints, bits: int) -> _Ints:
    return (numbers[..., None] >> bits * np.arange(4) & (1 << bits) - 1).reshape(len(numbers), -1)


def _with_parity(sevens: _Ints) -> _Ints:
    return sevens | (np.bitwise_count(sevens).astype(np.int64) & 1) << 7


def _signed_points(kind: Format, indexes: _Ints, sign_bytes: _Ints) -> _Ints:
    return grid(kind)[indexes].reshape(len(indexes), -1) * (1 - 2 * _fields(sign_bytes, 1, 1))


def _odd_scales(factor: Floats, numbers: _Ints, unit: float) -> Floats:
    return factor * (2 * numbers + 1).astype(_f32) * _f32(unit)


def _iq3_s(blocks: Bytes, numbers: _Ints) -> _Parts:
    indexes = numbers[:, 2:66] | _fields(numbers[:, 66:74], 1, 1) << 8
    codes = _signed_points(formats.IQ3_S, indexes, numbers[:, 74:106])
    return codes, _odd_scales(_half(blocks, 0), _fields(numbers[:, 106:], 1, 4), 1), None


def _iq3_xxs(blocks: Bytes, numbers: _Ints) -> _Parts:
    words = _wider(blocks[:, 66:], 4)
    codes = _signed_points(formats.IQ3_XXS, numbers[:, 2:66], _with_parity(_four_fields(words, 7)))
    return codes, _odd_scales(_half(blocks, 0), words >> 28, 1 / 4), None


def _iq2_s(blocks: Bytes, numbers: _Ints) -> _Parts:
    indexes = numbers[:, 2:34] | _fields(numbers[:, 66:74], 1, 2) << 8
    codes = _signed_points(formats.IQ2_S, indexes, numbers[:, 34:66])
    return codes, _odd_scales(_half(blocks, 0), _fields(numbers[:, 74:], 1, 4), 1 / 8), None


def _iq2_xs(blocks: Bytes, numbers: _Ints) -> _Parts:
    entries = _wider(blocks[:, 2:66], 2)
    codes = _signed_points(formats.IQ2_XS, entries & 511, _with_parity(entries >> 9))
    return codes, _odd_scales(_half(blocks, 0), _fields(numbers[:, 66:], 1, 4), 1 / 8), None


def _iq2_xxs(blocks: Bytes, numbers: _Ints) -> _Parts:
    words = _wider(blocks[:, 2:], 4)
    indexes, rest = _four_fields(words[:, ::2], 8), words[:, 1::2]
    codes = _signed_points(formats.IQ2_XXS, indexes, _with_parity(_four_fields(rest, 7)))
    return codes, _odd_scales(_half(blocks, 0), rest >> 28, 1 / 8), None


def _shifted_points(indexes: _Ints, downward: _Ints) -> _Ints:
    return 8 * grid(formats.IQ1_S)[indexes] + 1 - 2 * downward[..., None]


def _iq1_s(blocks: Bytes, numbers: _Ints) -> _Parts:
    rest = _wider(blocks[:, 34:], 2)
    codes = _shifted_points(numbers[:, 2:34] | _four_fields(rest, 3) << 8, (rest >> 15).repeat(4, axis=1))
    return codes, _odd_scales(_half(blocks, 0), rest >> 12 & 7, 1 / 8), None


def _iq1_m(blocks: Bytes, numbers: _Ints) -> _Parts:
    nibbles, rest = _fields(numbers[:, 32:48], 1, 4), _wider(blocks[:, 48:], 2)
    factor = (rest >> 12 << 4 * np.arange(4)).sum(axis=1, keepdims=True).astype(np.uint16).view(np.float16)
    codes = _shifted_points(numbers[:, :32] | (nibbles & 7) << 8, nibbles >> 3)
    return codes, _odd_scales(factor.astype(_f32), _four_fields(rest, 3), 1 / 8), None


_UNPACKERS = {
    formats.Q8_0: _q8_0,
    formats.Q5_1: _q5_1,
    formats.Q5_0: _q5_0,
    formats.Q4_1: _q4_1,
    formats.Q4_0: _q4_0,
    formats.Q2_0: _q2_0,
    formats.Q6_K: _q6_k,
    formats.Q5_K: _q5_k,
    formats.Q4_K: _q4_k,
    formats.Q3_K: _q3_k,
    formats.Q2_K: _q2_k,
    formats.MXFP4: _mxfp4,
    formats.NVFP4: _nvfp4,
    formats.IQ4_NL: _iq4_nl,
    formats.IQ4_XS: _iq4_xs,
    formats.IQ3_S: _iq3_s,
    formats.IQ3_XXS: _iq3_xxs,
    formats.IQ2_S: _iq2_s,
    formats.IQ2_XS: _iq2_xs,
    formats.IQ2_XXS: _iq2_xxs,
    formats.IQ1_M: _iq1_m,
    formats.IQ1_S: _iq1_s,
}
