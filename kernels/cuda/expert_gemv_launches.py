"""The launches of expert_gemv.cu and cached_experts.cu."""

from typing import TYPE_CHECKING

from strata.kernels.abi import GATED_TILES, SPAN, TILE_ROWS, ExpertsArgs, GateArgs
from strata.kernels.cuda import gemv_sizing
from strata.kernels.cuda.gemv_sizing import Card, resident_warps
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, module
from strata.kernels.cuda.sizing import Block, ceil
from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.quant.formats import Format

if TYPE_CHECKING:
    from strata.kernels.cuda.queue import Queue

_ITEM_BLOCKS = 64  # blocks that find no item still cost time
_MOST_DOWN_BYTES = 42 * 1024  # of add_down's shared memory


def gemv_module(kind: Format, shape: ExpertShape) -> Module:
    features = {"EPILOGUE": shape.has_epilogue, "APART": shape.gate != shape.up}
    return module(
        "expert_gemv", (kind,), FORMAT=kind.name, RESIDENT_THREADS=32 * resident_warps(kind), **features
    )


def cached_module(layout: ExpertLayout, shape: ExpertShape) -> Module:
    return module(
        "cached_experts",
        tuple(dict.fromkeys((shape.gate, shape.down))),
        GATE_FORMAT=shape.gate.name,
        GATE_THREADS=32 * resident_warps(shape.gate),
        DOWN_FORMAT=shape.down.name,
        DOWN_THREADS=32 * resident_warps(shape.down),
        EXPERTS=layout.experts,
        TOP_K=layout.top_k,
        EPILOGUE=shape.has_epilogue,
    )


def launch_gate_up(queue: "Queue", card: Card, args: ExpertsArgs, shape: ExpertShape, items: int) -> None:
    """For the items of one entry. If gate and up differ in type, `activate` must follow."""
    grid = (shape.width // 32, min(items, _ITEM_BLOCKS))

    def launch(kernel: str, kind: Format, tiles: int, *more: int) -> None:
        block = _strip_block(card, kind, shape, tiles, grid[1])
        queue.launch(
            gemv_module(kind, shape),
            kernel,
            grid,
            block.threads,
            args,
            *more,
            shared_bytes=block.shared_bytes,
        )

    if shape.gate == shape.up:
        launch("gate_up_gemv", shape.gate, GATED_TILES, shape.down.quantized)
    else:
        for is_up, kind in enumerate((shape.gate, shape.up)):
            launch("half_gemv", kind, GATED_TILES // 2, shape.down_offset, is_up)


def launch_down(queue: "Queue", card: Card, args: ExpertsArgs, shape: ExpertShape, items: int) -> None:
    items = min(items, _ITEM_BLOCKS)
    tiles, warps = _down_sizes(card, shape, items, 1)
    block = gemv_sizing.gemv_block(shape.down, tiles, shape.width, warps)
    sizes, arguments = ((block.parts(shape.hidden), items), block.threads), (args, shape.down_offset, tiles)
    queue.launch(
        gemv_module(shape.down, shape), "down_gemv", *sizes, *arguments, shared_bytes=block.shared_bytes
    )


def needs_no_plan(cuda: Launcher, args: ExpertsArgs) -> bool:
    """Whether `launch_cached` can take the layer. Several rows are better off choosing their experts once."""
    shape = cuda.target.program.experts.shapes[args.layer]
    is_plain = cuda.rows == 1 and not cuda.can_miss and not args.predictions and shape.gate == shape.up
    return is_plain and _adding_block(cuda, shape)[1].shared_bytes <= _MOST_DOWN_BYTES


def launch_cached(cuda: Launcher, args: ExpertsArgs, gate: GateArgs) -> None:
    card, layout = cuda.target, cuda.target.program.experts
    shape, entries = layout.shapes[args.layer], args.max_entries
    kernels, block = cached_module(layout, shape), _strip_block(card, shape.gate, shape, GATED_TILES, entries)
    grid = (shape.width // 32, 1 + entries)
    cuda.launch(kernels, "route_gate_up", grid, block.threads, args, gate, shared_bytes=block.shared_bytes)

    tiles, block = _adding_block(cuda, shape)
    parts, more = ceil(shape.hidden, tiles * TILE_ROWS), (shape.down_offset, tiles)
    cuda.launch(kernels, "add_down", parts, block.threads, args, *more, shared_bytes=block.shared_bytes)


def _strip_block(card: Card, kind: Format, shape: ExpertShape, tiles: int, items: int) -> Block:
    """For so many tiles of gate or up, which belong to 32 activations."""
    units, blocks = tiles * ceil(shape.hidden, SPAN), items * shape.width // 32
    warps = gemv_sizing.block_warps(units, blocks, card, resident_warps(kind))
    return gemv_sizing.gemv_block(kind, tiles, shape.hidden, warps)


def _down_sizes(card: Card, shape: ExpertShape, copies: int, experts: int) -> tuple[int, int]:
    """The tiles and warps of a block that takes so many experts."""
    spans, heights = experts * ceil(shape.width, SPAN), [shape.hidden // TILE_ROWS] * copies
    resident = resident_warps(shape.down)
    tiles = gemv_sizing.tiles_per_block(heights, spans, card, resident)
    return tiles, gemv_sizing.block_warps(tiles * spans, copies * ceil(heights[0], tiles), card, resident)


def _adding_block(cuda: Launcher, shape: ExpertShape) -> tuple[int, Block]:
    """For add_down, with its tiles of each expert."""
    top_k = cuda.target.program.experts.top_k
    tiles, warps = _down_sizes(cuda.target, shape, 1, top_k)
    return tiles, gemv_sizing.gemv_block(
        shape.down, tiles * top_k, shape.width, max(warps, ceil(tiles, 2)), inputs=top_k
    )
