"""The launches of trunk_gemv.cu."""

import ctypes
import itertools
from dataclasses import replace

from strata.kernels import abi
from strata.kernels.abi import (
    BFLOAT_STRIDE,
    MAX_MATRICES,
    SMALL_BATCH_ROWS,
    SPAN,
    TILE_ROWS,
    ActivateArgs,
    MatmulArgs,
)
from strata.kernels.cuda import gemv_sizing, sizing
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target, module
from strata.kernels.cuda.sizing import GEMV_ROW_COUNTS, Block, ceil
from strata.kernels.cuda.trunk_products import optional_features, trunk_formats
from strata.kernels.quant.formats import BF16, FORMATS_BY_ID

_SHARING_WARPS, _BFLOAT_WARPS = 4, 10
_RESIDENT_WARPS = abi.GEMV_THREADS // 32
_PROLOGUE_WARPS = 16  # that leaves registers for a block of the copy kernel
_MOST_PROLOGUE_SPANS = 32  # of all inputs; every block computes them, so more take longer than a launch


def gemv_modules(target: Target) -> list[Module]:
    return [_module(target, rows) for rows in GEMV_ROW_COUNTS[::-1]]


def bfloat_module(target: Target) -> Module:
    """For BF16 alone, and any number of rows."""
    return _module(target, 0)


def suits_gemv(cuda: Launcher, args: MatmulArgs) -> bool:
    has_others = any(matrix.type != BF16.id for matrix in args.matrix[: args.matrices])
    rows = args.streams * cuda.rows_of(args)
    return has_others and rows in GEMV_ROW_COUNTS and _fits(cuda, _block(cuda, args))


def launch_as_prologue(cuda: Launcher, args: ActivateArgs) -> bool:
    """Launches an activation as a part of the matmul that follows, if that is quicker; see prologue.cuh."""
    fuses = isinstance(product := cuda.next_args, MatmulArgs) and _can_begin_with(cuda, product, args)
    if fuses:
        launch_gemv(cuda, cuda.waiting.popleft()[1], args)
    return fuses


def _can_begin_with(cuda: Launcher, args: MatmulArgs, prologue: ActivateArgs) -> bool:
    inputs = [prologue.x, prologue.y, prologue.row_gate]
    matrices = args.matrix[: args.matrices]
    return bool(
        prologue.streams == 1
        and not prologue.outputs_only
        and args.columns == prologue.width
        and cuda.rows in GEMV_ROW_COUNTS
        and cuda.rows * ceil(args.columns, SPAN) * sum(map(bool, inputs[:2])) <= _MOST_PROLOGUE_SPANS
        and all(matrix.operand == prologue.blocks and matrix.out not in inputs for matrix in matrices)
        and _fits(cuda, block := _block(cuda, args, prologue))
        and sum(_parts(args, block.tiles)) <= cuda.target.processors
    )


def launch_gemv(cuda: Launcher, args: MatmulArgs, prologue: ActivateArgs | None = None) -> None:
    rows = args.streams * cuda.rows_of(args)
    kernels = _module(cuda.target, rows)
    _launch(cuda, kernels, args, (), _block(cuda, args, prologue), prologue)


def launch_bfloats(cuda: Launcher, args: MatmulArgs, rows: int) -> None:
    tiles = sum(ceil(matrix.rows, TILE_ROWS) for matrix in args.matrix[: args.matrices])
    batch = min(rows, SMALL_BATCH_ROWS)
    batches, spans = ceil(rows, batch), ceil(args.columns, SPAN)
    shares = batches == 1 and tiles <= abi.MOST_SHARED_TILES and 16 < spans <= abi.MOST_SHARED_SPANS
    block = sizing.bfloat_block(args.columns, batch, _SHARING_WARPS if shares else _BFLOAT_WARPS)
    kernels = _module(cuda.target, rows if rows in GEMV_ROW_COUNTS else 0)
    _launch(cuda, kernels, args, (batches, ceil(spans, block.threads // 32) if shares else 1), block)


def _block(cuda: Launcher, args: MatmulArgs, prologue: ActivateArgs | None = None) -> Block:
    card, rows, spans = cuda.target, args.streams * cuda.rows_of(args), ceil(args.columns, SPAN)
    matrices = [matrix for matrix in args.matrix[: args.matrices] if matrix.type != BF16.id]
    heights = [ceil(matrix.rows, TILE_ROWS) for matrix in matrices]
    resident = _PROLOGUE_WARPS if prologue else _RESIDENT_WARPS
    tiles = gemv_sizing.tiles_per_block(heights, spans, card, resident)
    while prologue and sum(ceil(height, tiles) for height in heights) > max(card.processors, len(heights)):
        tiles += 1
    while args.head_rows % (tiles * TILE_ROWS):  # a block stays within one head
        tiles -= 1
    # BF16 blocks are short, and take no warps from the others.
    blocks = sum(ceil(height, tiles) for height in heights)
    warps = gemv_sizing.block_warps(tiles * spans, blocks, card, _RESIDENT_WARPS)
    if prologue:
        warps, more_bytes = min(max(warps, rows * spans), resident), 2 * 4 * rows * args.columns
    else:
        more_bytes = (len(heights) < args.matrices) * warps * rows * BFLOAT_STRIDE
    widest = min((FORMATS_BY_ID[matrix.type] for matrix in matrices), key=lambda kind: kind.quantized)
    block = gemv_sizing.gemv_block(widest, tiles, args.columns, warps, rows)
    return replace(block, shared_bytes=block.shared_bytes + more_bytes)


def _parts(args: MatmulArgs, tiles: int) -> list[int]:
    """Each matrix's blocks."""
    matrices = args.matrix[: args.matrices]
    return [ceil(matrix.rows, TILE_ROWS * (1 if matrix.type == BF16.id else tiles)) for matrix in matrices]


def _fits(cuda: Launcher, block: Block) -> bool:
    return gemv_sizing.fits_card(block.shared_bytes, cuda.target.architecture)


def _launch(
    cuda: Launcher,
    kernels: Module,
    args: MatmulArgs,
    copies: tuple[int, ...],
    block: Block,
    prologue: ActivateArgs | None = None,
) -> None:
    """`copies` are the grid's other dimensions."""
    ends = list(itertools.accumulate(_parts(args, block.tiles)))
    first_blocks = [0, *ends, *ends[-1:] * MAX_MATRICES][:MAX_MATRICES]
    parts = (ctypes.c_int * (1 + MAX_MATRICES))(block.tiles, *first_blocks)
    grid, more = (ends[-1], *copies), (parts, cuda.shared_tiles, prologue or ActivateArgs())
    cuda.launch(kernels, "multiply_rows", grid, block.threads, args, *more, shared_bytes=block.shared_bytes)


def _module(target: Target, rows: int) -> Module:
    formats = trunk_formats(target) if rows else (BF16,)
    return module("trunk_gemv", formats, **optional_features(target), ROWS=rows, HAS_BFLOATS=BF16 in formats)
