"""Random weights of any type that the kernels read. Python can quantize to few, so most are random bytes."""

import math

import gguf
import numpy as np

from strata.kernels.quant.formats import FORMATS
from strata.shm.segment import Bytes

_QUANTIZED_BY_GGUF = ("F32", "F16", "BF16", "Q8_0", "Q4_0")

# Where a block keeps its fp16 factors, their ratio for a zero mean, and the weights' spread at factor 1.
_FACTORS: dict[str, tuple[int, list[float], float]] = {
    "Q5_1": (0, [1, -15.5], 9.2),
    "Q5_0": (0, [1], 9.2),
    "Q4_1": (0, [1, -7.5], 4.6),
    "Q2_0": (0, [1], 1.22),
    "Q6_K": (208, [1], 1370),
    "Q5_K": (0, [1, 15.5], 525),
    "Q4_K": (0, [1, 7.5], 260),
    "Q3_K": (108, [1], 43),
    "Q2_K": (80, [1, 1.5], 14),
    "MXFP4": (0, [1], 5.9),
    "NVFP4": (0, [1], 5.9),
    "IQ4_NL": (0, [1], 67),
    "IQ4_XS": (0, [1], 1240),
    "IQ3_S": (0, [1], 141),
    "IQ3_XXS": (0, [1], 143),
    "IQ2_S": (0, [1], 56),
    "IQ2_XS": (0, [1], 56),
    "IQ2_XXS": (0, [1], 53),
    "IQ1_M": (49, [1], 7.2),
    "IQ1_S": (0, [1], 7.2),
}


def random_weights(
    type_name: str, shape: tuple[int, ...], spread: float, generator: np.random.Generator
) -> Bytes:
    """The bytes, shaped (..., row bytes), of random weights with about zero mean and the given spread."""
    kind = FORMATS[type_name]
    if shape[-1] % kind.block_weights:
        raise ValueError(f"{type_name} needs rows of a multiple of {kind.block_weights}, not {shape[-1]}")
    if type_name in _QUANTIZED_BY_GGUF:
        values = generator.standard_normal(shape, np.float32) * np.float32(spread)
        return gguf.quantize(values, gguf.GGMLQuantizationType[type_name]).view(np.uint8)

    start, ratio, unit_spread = _FACTORS[type_name]
    count = math.prod(shape) // kind.block_weights
    blocks = generator.integers(0, 256, (count, kind.block_bytes), np.uint8)
    factors = generator.uniform(0.7, 1.3, (count, 1)) * ratio * spread / unit_spread
    if type_name in ("Q5_0", "Q2_0", "IQ4_NL"):  # their codes have no zero mean
        factors *= generator.choice([-1, 1], (count, 1))
    halves = factors.astype(np.float16)
    if type_name == "MXFP4":  # a power of two
        blocks[:, :1] = np.rint(np.log2(factors)) + 128
    elif type_name == "NVFP4":  # four of them in E4M3, which has 8 steps for each power of two
        blocks[:, :4] = np.rint(8 * np.log2(2 * factors) + 56).clip(2, 125) + generator.integers(
            -1, 2, (count, 4)
        )
    elif type_name == "IQ1_M":  # in the top nibbles of four bytes
        nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, start::2] = blocks[:, start::2] & 15 | nibbles << 4
    else:
        blocks[:, start : start + 2 * len(ratio)] = halves.view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)
