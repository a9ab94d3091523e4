"""The weight types that the kernels read. formats.h holds their unpack functions."""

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

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_weights * self.block_bytes

    def tiled_bytes(self, rows: int, columns: int) -> int:
        """The size of a matrix in the kernels' layout, whose last tile is padded with zero rows."""
        return -(-rows // TILE_ROWS) * TILE_ROWS * self.row_bytes(columns)


F32 = Format("F32", 0, 1, 4)
F16 = Format("F16", 1, 1, 2)
BF16 = Format("BF16", 30, 1, 2)
Q4_0 = Format("Q4_0", 2, 32, 18)
Q8_0 = Format("Q8_0", 8, 32, 34)
Q4_K = Format("Q4_K", 12, 256, 144)
Q5_K = Format("Q5_K", 13, 256, 176)
Q6_K = Format("Q6_K", 14, 256, 210)

FORMATS = {kind.name: kind for kind in (F32, F16, BF16, Q8_0, Q4_0, Q4_K, Q5_K, Q6_K)}
FORMATS_BY_ID = {kind.id: kind for kind in FORMATS.values()}
