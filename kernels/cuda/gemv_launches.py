"""The launches of trunk_gemv.cu."""

from strata.kernels import abi
from strata.kernels.abi import SMALL_BATCH_ROWS, SPAN, TILE_ROWS, MatmulArgs
from strata.kernels.cuda import sizing
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target, module
from strata.kernels.cuda.sizing import GEMV_ROW_COUNTS, Block, Grid, ceil
from strata.kernels.cuda.trunk_products import optional_features, trunk_formats
from strata.kernels.quant.formats import BF16

_SHARING_WARPS, _BFLOAT_WARPS = 4, 10


def gemv_modules(target: Target) -> list[Module]:
    return [_module(target, rows) for rows in GEMV_ROW_COUNTS[::-1]]


def bfloat_module(target: Target) -> Module:
    """For BF16 alone, and any number of rows."""
    return module("trunk_gemv", (BF16,), **optional_features(target), ROWS=0)


def suits_gemv(cuda: Launcher, args: MatmulArgs) -> bool:
    has_others = any(matrix.type != BF16.id for matrix in args.matrix[: args.matrices])
    rows = args.streams * cuda.rows_of(args)
    return has_others and rows in GEMV_ROW_COUNTS and _block(args, rows).fits and not args.head_rows


def launch_gemv(cuda: Launcher, args: MatmulArgs) -> None:
    rows = args.streams * cuda.rows_of(args)
    block, matrices = _block(args, rows), args.matrix[: args.matrices]
    parts = sum(ceil(m.rows, TILE_ROWS) if m.type == BF16.id else block.parts(m.rows) for m in matrices)
    _launch(cuda, _module(cuda.target, rows), args, parts, block)


def launch_bfloats(cuda: Launcher, args: MatmulArgs, rows: int) -> None:
    tiles = sum(ceil(matrix.rows, TILE_ROWS) for matrix in args.matrix[: args.matrices])
    batch = min(rows, SMALL_BATCH_ROWS)
    batches, spans = ceil(rows, batch), ceil(args.columns, SPAN)
    shares = batches == 1 and tiles <= abi.MOST_SHARED_TILES and 16 < spans <= abi.MOST_SHARED_SPANS
    block = sizing.bfloat_block(args.columns, batch, _SHARING_WARPS if shares else _BFLOAT_WARPS)
    grid = (tiles, batches, ceil(spans, block.threads // 32) if shares else 1)
    kernels = _module(cuda.target, rows) if rows in GEMV_ROW_COUNTS else bfloat_module(cuda.target)
    _launch(cuda, kernels, args, grid, block)


def _block(args: MatmulArgs, rows: int) -> Block:
    with_bfloats = any(matrix.type == BF16.id for matrix in args.matrix[: args.matrices])
    return sizing.gemv_block(args.columns, rows, with_bfloats=with_bfloats)


def _launch(cuda: Launcher, kernels: Module, args: MatmulArgs, grid: Grid, block: Block) -> None:
    more = (block.tiles, cuda.shared_tiles)
    cuda.launch(kernels, "multiply_rows", grid, block.threads, args, *more, shared_bytes=block.shared_bytes)


def _module(target: Target, rows: int) -> Module:
    return module("trunk_gemv", trunk_formats(target), **optional_features(target), ROWS=rows)
