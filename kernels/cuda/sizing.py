"""The sizes of the kernels' blocks."""

from dataclasses import dataclass

from strata.kernels.abi import (
    BFLOAT_STRIDE,
    GEMM_THREADS,
    GEMM_TILES,
    INPUT_STRIDE,
    SPAN,
)
from strata.kernels.quant.formats import TILE_ROWS, Format

Grid = int | tuple[int, ...]

GEMV_ROW_COUNTS = (1, 2, 4)  # more rows are better off on the tensor cores
GEMM_ROW_COUNTS = (32, 64)  # the most input rows of a block of gemm.cuh

_GEMM_BAND = 8
_SHARED_BYTES = 47 * 1024  # every GPU gives a block 48 KiB without being asked


@dataclass(frozen=True)
class Block:
    tiles: int
    threads: int
    shared_bytes: int

    @property
    def fits(self) -> bool:
        return self.shared_bytes <= _SHARED_BYTES

    def parts(self, rows: int) -> int:
        return ceil(rows, self.tiles * TILE_ROWS)


GEMM_BLOCK = Block(GEMM_TILES, GEMM_THREADS, 0)


def gemm_grid(strips: int, batches: int) -> Grid:
    """See gemm_batch() in gemm.cuh."""
    band = even_share(batches, _GEMM_BAND)
    return band, strips, ceil(batches, band)


def gemm_small_block(formats: list[Format], columns: int, batch: int) -> Block:
    warp_bytes = max(
        (kind.tiled_bytes(TILE_ROWS, SPAN) + batch * INPUT_STRIDE) * kind.quantized for kind in formats
    )
    return _spans_by_warp(columns, batch, warp_bytes, 16)


def bfloat_block(columns: int, batch: int, most_warps: int) -> Block:
    return _spans_by_warp(columns, batch, batch * BFLOAT_STRIDE, most_warps)


def most_shared_bytes(architecture: int) -> int:
    """What a block can ask for on every card of this generation."""
    return (99 if architecture >= 80 else 64) * 1024


def _spans_by_warp(columns: int, batch: int, warp_bytes: int, most_warps: int) -> Block:
    spans = ceil(columns, SPAN)
    sums_bytes = 4 * spans * batch * TILE_ROWS
    warps = even_share(spans, min(most_warps, (_SHARED_BYTES - sums_bytes) // max(warp_bytes, 1)))
    return Block(1, 32 * warps, warps * warp_bytes + sums_bytes)


def even_share(tasks: int, most_workers: int) -> int:
    """The fewest workers that need no more rounds than the most would."""
    return ceil(tasks, ceil(tasks, most_workers))


def ceil(amount: int, size: int) -> int:
    return -(-amount // size)
