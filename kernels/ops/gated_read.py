"""A block's read of a residual of several streams, through a low-rank gate. See gated_read.h."""

import functools
from dataclasses import dataclass

from strata.kernels import abi
from strata.kernels.abi import GATE_DOWN_ROWS, SMALL_BATCH_ROWS, SPAN, TILE_ROWS, GatedReadArgs
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target, module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.op import OpType
from strata.kernels.graph.trace import Matrix, Operand, Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.streams import Streams
from strata.kernels.quant.formats import BF16, FORMATS_BY_ID

_UP_ROWS_PER_BLOCK = 256
_SHARED_BYTES = 60 * 1024  # what every card has, less a little


@dataclass(frozen=True)
class GateWeights:
    gain: Buffer
    down: Matrix
    up: Matrix
    inject: Matrix | None  # without it nothing is written back, and only the rows that get logits are read


def gated_read(ops: Trace, streams: Streams, weights: GateWeights) -> tuple[Operand, Rows | None]:
    """The block's input, and the logits of each stream's share of its output."""
    only, rank = weights.inject is None, weights.down.rows
    width = streams.count * streams.width
    sizes = 4 * width, width // 32 * abi.ACTIVATION_BLOCK_BYTES
    values, blocks = (ops.scratch(size, abi.NORMED_ROWS) for size in sizes)
    normed = Operand(values, width, blocks, outputs_only=only)
    fields = streams.fused_norm(weights.gain, normed)
    low, out = ops.operand(rank, only), ops.operand(streams.width, only)
    shares = None if only else ops.rows(streams.count)
    ops.add(
        GATED_READ,
        streams=fields,
        partials=ops.rows(streams.count * (rank + abi.PARTIAL_EXTRAS), only).values,
        values=out.values,
        blocks=out.blocks,
        down=weights.down.fields(normed, low),
        inject=weights.inject and shares and weights.inject.fields(normed, shares),
        up=weights.up.fields(low, out),
        low=low.values,
        low_blocks=low.blocks,
    )
    return out, shares


@functools.lru_cache(1)
def _module(target: Target) -> Module:
    """One module takes all of a model's reads, which differ only in their types."""
    reads = [op.values for op in target.program.ops if op.type is GATED_READ]
    streams, width, rank = (
        reads[0]["streams"]["streams"],
        reads[0]["streams"]["width"],
        reads[0]["down"]["rows"],
    )
    matrices = [read[part] for read in reads for part in ("down", "inject", "up") if read[part]]
    types = {matrix["type"] for matrix in matrices}
    return module(
        "gated_read",
        tuple(FORMATS_BY_ID[kind] for kind in sorted(types)),
        STREAMS=streams,
        WIDTH=width,
        RANK=rank,
        DOWN_WARPS=_down_warps(width),
        UP_ROWS=_up_rows(streams, rank),
        EPILOGUE=any(any(matrix["epilogue"].values()) for matrix in matrices),
    )


def _down_warps(width: int) -> int:
    return min(ceil(width, SPAN), 10)


def _up_rows(streams: int, rank: int) -> int:
    """Four for each warp, as far as shared memory goes if the rows are floats."""
    return min(8 * streams, 32, _SHARED_BYTES // (4 * rank + 32 + _gates_bytes(streams)) // 8 * 8)


def _gates_bytes(streams: int) -> int:
    return 4 * (32 * streams + 4)


def _staged_bytes(kind: int, columns: int, target: Target) -> int:
    """Of one input row in shared memory, as Staged in staged_tile.cuh has it."""
    if FORMATS_BY_ID[kind].quantized:
        return columns // 32 * abi.ACTIVATION_BLOCK_BYTES + 16
    return (2 if kind == BF16.id and target.architecture >= 80 else 4) * columns + 32


def _launch(cuda: Launcher, args: GatedReadArgs) -> None:
    kernels, rows, streams = _module(cuda.target), cuda.rows_of(args.streams), args.streams.streams
    down_tiles, inject_tiles = args.down.rows // TILE_ROWS, int(args.inject.rows > 0)
    span_bytes = max(
        _staged_bytes(each.type, SPAN, cuda.target) for each in (args.down, args.inject) if each.rows
    )
    up_row_bytes = _staged_bytes(args.up.type, args.down.rows, cuda.target) + _gates_bytes(streams)
    gains_bytes = 2 * streams * 32 * 4

    def launch(kernel: str, grid: tuple[int, ...], warps: int, shared_bytes: int, *more: int) -> None:
        cuda.launch(kernels, kernel, grid, 32 * warps, args, *more, shared_bytes=shared_bytes)

    if rows <= max(cuda.target.processors // 4, SMALL_BATCH_ROWS):  # large blocks would leave most idle
        warps = _down_warps(args.streams.width)
        sums_bytes = 4 * ceil(args.streams.width, SPAN) * SMALL_BATCH_ROWS * (TILE_ROWS + 1)
        batch = min(rows, SMALL_BATCH_ROWS, (_SHARED_BYTES - sums_bytes) // (warps * span_bytes))
        grid = (down_tiles + inject_tiles, streams, ceil(rows, batch))
        shared_bytes = sums_bytes + warps * batch * span_bytes
        launch("down_row" if rows == 1 else "down_small", grid, warps, shared_bytes, batch)
        grid = (args.streams.width // 32 + inject_tiles, ceil(rows, SMALL_BATCH_ROWS), 1)
        launch("up_small", grid, 2 * streams, gains_bytes + SMALL_BATCH_ROWS * up_row_bytes)
        return
    # A block takes one type. So `inject` shares the last block of `down` only if their types are equal.
    warps = abi.GATE_DOWN_TILES
    apart = inject_tiles and args.inject.type != args.down.type
    inject_tile = ceil(down_tiles, warps) * warps if apart else down_tiles
    grid = (ceil(inject_tile + inject_tiles, warps), streams, ceil(rows, GATE_DOWN_ROWS))
    launch("down_large", grid, warps, GATE_DOWN_ROWS * span_bytes, inject_tile)
    launch("finish_down", (rows,), ceil(args.down.rows // 4 + streams, 32), 0)
    strips = args.streams.width // 32
    blocks = max(ceil(rows, _UP_ROWS_PER_BLOCK), 2 * cuda.target.processors // strips)
    launch(
        "up_large",
        (strips, blocks),
        2 * streams,
        gains_bytes + _up_rows(streams, args.down.rows) * up_row_bytes,
    )


GATED_READ = OpType(
    name="gated_read",
    args=GatedReadArgs,
    modules=lambda args, target: [_module(target)],
    launch=_launch,
    reference=reference.gated_read,
)
