"""The sizes of the matrix kernels' blocks. The constants mirror those of the products' headers."""

import math
from dataclasses import dataclass

from strata.kernels.abi import NARROW_ROWS, SPAN
from strata.kernels.formats import TILE_ROWS, Format

WIDE_ROWS = 48
ROW_THREADS = 512
MOST_SHARED_TILES, MOST_SHARED_SPANS = 64, 64
SHARED_TILES_BYTES = 4 * MOST_SHARED_TILES * (1 + MOST_SHARED_SPANS * NARROW_ROWS * TILE_ROWS)

_INPUT_STRIDE = 400
_WIDE_TILES = 8
_SPAN_LANES = 8
_SHARED_BYTES = 47 * 1024  # every card gives a block 48 KiB without being asked


@dataclass(frozen=True)
class Block:
    tiles: int
    threads: int
    shared_bytes: int

    def parts(self, rows: int) -> int:
        return ceil(rows, self.tiles * TILE_ROWS)


WIDE_BLOCK = Block(_WIDE_TILES, 32 * _WIDE_TILES, 2 * WIDE_ROWS * _INPUT_STRIDE)


def lone_block(columns: int, most_threads: int, tiles: int | None = None) -> Block:
    """Unless `tiles` is given, the fewest that fill two or more whole warps."""
    spans = ceil(columns, SPAN)
    if tiles is None:
        whole = 4 // math.gcd(spans, 4)
        tiles = max(1, min(whole * ceil(8, whole * spans), most_threads // (_SPAN_LANES * spans)))
    threads = min(32 * ceil(_SPAN_LANES * tiles * spans, 32), most_threads)
    return Block(tiles, threads, 4 * tiles * spans * TILE_ROWS)


def narrow_block(formats: list[Format], columns: int, batch: int, most_warps: int = 16) -> Block:
    spans = ceil(columns, SPAN)
    warp_bytes = max(
        (kind.tiled_bytes(TILE_ROWS, SPAN) + batch * _INPUT_STRIDE) * kind.quantized for kind in formats
    )
    sums_bytes = 4 * spans * batch * TILE_ROWS
    warps = ceil(spans, ceil(spans, min(most_warps, (_SHARED_BYTES - sums_bytes) // max(warp_bytes, 1))))
    return Block(1, 32 * warps, warps * warp_bytes + sums_bytes)


def ceil(amount: int, size: int) -> int:
    return -(-amount // size)
