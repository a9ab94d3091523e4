"""ggml's tensor types: their names and sizes, and which of them the kernels read (see formats.h)."""

import math
from dataclasses import dataclass

TILE_ROWS = 16


@dataclass(frozen=True)
class Format:
    name: str
    id: int  # ggml's type id
    block_weights: int
    block_bytes: int

    @property
    def quantized(self) -> bool:
        return self.block_weights > 1

    @property
    def table_columns(self) -> int:
        """Embeddings are tiled as if they were only this wide, so that each one's bytes stay together."""
        return max(self.block_weights, 32)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The size of a tensor in a file."""
        return self.row_bytes(math.prod(shape))

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_weights * self.block_bytes

    def tiled_bytes(self, rows: int, columns: int) -> int:
        """The size of a matrix in the kernels' layout, whose last tile is padded with zero rows."""
        return -(-rows // TILE_ROWS) * TILE_ROWS * self.row_bytes(columns)


F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
BF16 = Format("BF16", 30, 1, 2)
Q8_0 = Format("Q8_0", 8, 32, 34)
Q5_1 = Format("Q5_1", 7, 32, 24)
Q5_0 = Format("Q5_0", 6, 32, 22)
Q4_1 = Format("Q4_1", 3, 32, 20)
Q4_0 = Format("Q4_0", 2, 32, 18)
Q2_0 = Format("Q2_0", 42, 64, 18)
Q6_K = Format("Q6_K", 14, 256, 210)
Q5_K = Format("Q5_K", 13, 256, 176)
Q4_K = Format("Q4_K", 12, 256, 144)
Q3_K = Format("Q3_K", 11, 256, 110)
Q2_K = Format("Q2_K", 10, 256, 84)
MXFP4 = Format("MXFP4", 39, 32, 17)
NVFP4 = Format("NVFP4", 40, 64, 36)
IQ4_NL = Format("IQ4_NL", 20, 32, 18)
IQ4_XS = Format("IQ4_XS", 23, 256, 136)
IQ3_S = Format("IQ3_S", 21, 256, 110)
IQ3_XXS = Format("IQ3_XXS", 18, 256, 98)
IQ2_S = Format("IQ2_S", 22, 256, 82)
IQ2_XS = Format("IQ2_XS", 17, 256, 74)
IQ2_XXS = Format("IQ2_XXS", 16, 256, 66)
IQ1_M = Format("IQ1_M", 29, 256, 56)
IQ1_S = Format("IQ1_S", 19, 256, 50)

FORMATS = {
    kind.name: kind
    for family in (
        (F32, F16, BF16, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, Q2_0),
        (Q6_K, Q5_K, Q4_K, Q3_K, Q2_K),
        (MXFP4, NVFP4, IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S),
    )
    for kind in family
}
FORMATS_BY_ID = {kind.id: kind for kind in FORMATS.values()}

# The kernels do not read these. They are listed so that a file's header can be parsed, and refused by name.
_UNSUPPORTED = (
    Format("Q8_1", 9, 32, 36),
    Format("Q8_K", 15, 256, 292),
    Format("I8", 24, 1, 1),
    Format("I16", 25, 1, 2),
    Format("I32", 26, 1, 4),
    Format("I64", 27, 1, 8),
    Format("F64", 28, 1, 8),
    Format("TQ1_0", 34, 256, 54),
    Format("TQ2_0", 35, 256, 66),
    Format("Q1_0", 41, 128, 18),
    Format("F8_E4M3", 43, 1, 1),
)
TYPES_BY_NAME = FORMATS | {kind.name: kind for kind in _UNSUPPORTED}
TYPES_BY_ID = {kind.id: kind for kind in TYPES_BY_NAME.values()}
