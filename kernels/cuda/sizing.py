"""The sizes of blocks that the trunk's launches and the experts' share."""

from strata.kernels.abi import SPAN
from strata.kernels.formats import FORMATS_BY_ID, TILE_ROWS

# These mirror products.cuh and norm.cuh.
_INPUT_STRIDE = 400
WIDE_ROWS, _WIDE_TILES = 48, 8
ROW_THREADS = 512

NARROW_MATMUL_ROWS = 64  # up to here, spreading a tile's spans over warps beats sharing its inputs
_SHARED_BYTES = 48 * 1024  # what every card gives a block without being asked


def matmul_shape(types: list[int], columns: int, batch: int) -> tuple[int, int, int]:
    """A block's weight rows, threads and shared memory, for `batch` input rows."""
    if batch == WIDE_ROWS:
        return _WIDE_TILES * TILE_ROWS, 32 * _WIDE_TILES, 2 * batch * _INPUT_STRIDE
    formats = [FORMATS_BY_ID[kind] for kind in types]
    stage = max(kind.tiled_bytes(TILE_ROWS, SPAN) * kind.quantized for kind in formats)
    spans, warp_bytes = ceil(columns, SPAN), stage + batch * _INPUT_STRIDE
    sums_bytes = 4 * spans * batch * TILE_ROWS
    warps = ceil(spans, ceil(spans, min(16, (_SHARED_BYTES - sums_bytes) // warp_bytes)))
    return TILE_ROWS, 32 * warps, warps * warp_bytes + sums_bytes


def ceil(amount: int, size: int) -> int:
    return -(-amount // size)
