"""The sizes of the GEMV kernels' blocks.

A block pays for its start once: a few round trips to memory, during which it multiplies nothing. So the
blocks of a launch should all be resident together, and each warp should take several spans in turn.
"""

from collections.abc import Sequence
from typing import Protocol

from strata.kernels.abi import SPAN, TILE_ROWS
from strata.kernels.cuda.sizing import Block, ceil, even_share, most_shared_bytes
from strata.kernels.graph.expert_layout import operand_bytes
from strata.kernels.quant.formats import Format

_BLOCKS_PER_PROCESSOR = 2
_LEAST_WARPS = 4
_COPY_BLOCKS, _COPY_WARPS = 16, 4  # of fetch.cu, which may run beside any kernel
_MOST_ROUNDS, _ROUNDS_IN_WAVES = 8, 4  # for each warp; if one wave would need more, there are many waves
_STATIC_SHARED_BYTES = 4096  # at most, in any of these kernels


class Card(Protocol):
    @property
    def processors(self) -> int: ...


def fits_card(shared_bytes: int, architecture: int) -> bool:
    return shared_bytes + _STATIC_SHARED_BYTES <= most_shared_bytes(architecture)


def resident_warps(kind: Format) -> int:
    """How many a processor has registers for, if each lane holds a span of weights."""
    held = SPAN // kind.block_weights * ceil(kind.block_bytes, 4) if kind.quantized else 64
    return 32 if held <= 36 else 24 if held <= 54 else 20


def tiles_per_block(heights: Sequence[int], spans: int, card: Card, resident: int) -> int:
    """The fewest with which the blocks for matrices of so many tiles are all resident together.

    `spans` counts what a block multiplies for each tile, and a processor holds `resident` warps.
    """
    least, at_once = ceil(2 * _LEAST_WARPS, spans), 2 * (resident // _BLOCKS_PER_PROCESSOR)
    for tiles in range(least, max(_MOST_ROUNDS * at_once // spans, least) + 1):
        if sum(ceil(height, tiles) for height in heights) <= _BLOCKS_PER_PROCESSOR * card.processors:
            return tiles
    return max(_ROUNDS_IN_WAVES * at_once // spans, least)


def block_warps(units: int, blocks: int, card: Card, resident: int) -> int:
    """For `blocks` blocks with so many spans each, of which a warp takes two at a time."""
    sharing = ceil(blocks, card.processors)
    if sharing * card.processors - blocks < _COPY_BLOCKS:  # or one that they displace would run last, alone
        resident -= _COPY_WARPS
    return even_share(ceil(units, 2), max(resident // sharing, _LEAST_WARPS))


def gemv_block(kind: Format, tiles: int, columns: int, warps: int, rows: int = 1, inputs: int = 1) -> Block:
    """Each of its tiles meets `rows` of its `inputs`. Shared memory: see gemv.cuh."""
    sums_bytes = 4 * rows * tiles * ceil(columns, SPAN) * TILE_ROWS
    input_bytes = operand_bytes(kind, max(rows, inputs) * columns + -columns % SPAN)
    return Block(tiles, 32 * warps, sums_bytes + input_bytes)
