"""Chooses among the trunk's matrix kernels, which all give the same bits."""

import functools
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import GEMM_ROWS, SMALL_BATCH_ROWS, SPAN, TILE_ROWS, MatmulArgs
from strata.kernels.cuda import sizing
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target, module
from strata.kernels.cuda.sizing import GEMM_BLOCK, GEMV_ROW_COUNTS, Block, Grid, ceil
from strata.kernels.quant.formats import BF16, FORMATS_BY_ID, Format

_SMALL_GEMM_ROWS = 32  # up to here, spreading a tile's spans over warps beats sharing its inputs
_FEW_LOGITS_ROWS = 64  # a prompt's chunk mostly uses one of them; only a job's batches have more
_SHARING_WARPS, _BFLOAT_WARPS = 4, 10


def matmul_modules(args: MatmulArgs, target: Target) -> list[Module]:
    types = dict.fromkeys(matrix.type for matrix in args.matrix[: args.matrices])
    return [
        *(_gemv(target, rows) for rows in GEMV_ROW_COUNTS[::-1]),  # the slowest to compile starts first
        *(_gemv(target, 0) if kind == BF16.id else _gemm_small(target) for kind in types),
        *(_gemm(target, kind) for kind in types),
    ]


def launch_matmul(cuda: Launcher, args: MatmulArgs) -> None:
    rows, matrices = args.streams * cuda.rows_of(args), args.matrix[: args.matrices]
    bfloats, others = ([m for m in matrices if (m.type == BF16.id) == wanted] for wanted in (True, False))
    gemv = sizing.gemv_block(args.columns, rows, with_bfloats=bool(bfloats))
    has_few_logits = args.outputs_only and cuda.logits_rows <= _FEW_LOGITS_ROWS
    if others and rows in GEMV_ROW_COUNTS and gemv.fits and not args.head_rows:
        parts = _tiles(bfloats) + sum(gemv.parts(matrix.rows) for matrix in others)
        _launch(cuda, _gemv(cuda.target, rows), args, parts, gemv, gemv.tiles, cuda.shared_tiles)
    elif rows <= _SMALL_GEMM_ROWS or has_few_logits or args.head_rows % (GEMM_BLOCK.tiles * TILE_ROWS):
        for alike in filter(None, (others, bfloats)):
            _launch_small(cuda, _with_only(args, alike), rows)
    else:
        for kind in dict.fromkeys(matrix.type for matrix in matrices):
            alike = [matrix for matrix in matrices if matrix.type == kind]
            grid = (sum(GEMM_BLOCK.parts(matrix.rows) for matrix in alike), ceil(rows, GEMM_ROWS))
            if 3 * grid[0] * grid[1] < cuda.target.processors:
                _launch_small(cuda, _with_only(args, alike), rows)
            else:
                _launch(cuda, _gemm(cuda.target, kind), _with_only(args, alike), grid, GEMM_BLOCK)


def _launch_small(cuda: Launcher, args: MatmulArgs, rows: int) -> None:
    matrices, batch = args.matrix[: args.matrices], min(rows, SMALL_BATCH_ROWS)
    tiles, batches, spans = _tiles(matrices), ceil(rows, batch), ceil(args.columns, SPAN)
    if matrices[0].type != BF16.id:
        formats = [FORMATS_BY_ID[matrix.type] for matrix in matrices]
        block = sizing.gemm_small_block(formats, args.columns, batch)
        _launch(cuda, _gemm_small(cuda.target), args, (tiles, 1 if args.outputs_only else batches), block)
        return
    shares = batches == 1 and tiles <= abi.MOST_SHARED_TILES and 16 < spans <= abi.MOST_SHARED_SPANS
    block = sizing.bfloat_block(args.columns, batch, _SHARING_WARPS if shares else _BFLOAT_WARPS)
    grid = (tiles, batches, ceil(spans, block.threads // 32) if shares else 1)
    kernels = _gemv(cuda.target, rows if rows in GEMV_ROW_COUNTS else 0)
    _launch(cuda, kernels, args, grid, block, 1, cuda.shared_tiles)


def _launch(cuda: Launcher, kernels: Module, args: MatmulArgs, grid: Grid, block: Block, *more: Any) -> None:
    cuda.launch(kernels, "multiply_rows", grid, block.threads, args, *more, shared_bytes=block.shared_bytes)


def _gemv(target: Target, rows: int) -> Module:
    """With 0 rows it is the kernel for BF16 alone, which takes any number."""
    return _module(target, _trunk_formats(target) if rows else (BF16,), KIND="GEMV", ROWS=rows)


def _gemm_small(target: Target) -> Module:
    return _module(target, tuple(f for f in _trunk_formats(target) if f != BF16), KIND="GEMM_SMALL")


def _gemm(target: Target, kind: int) -> Module:
    return _module(target, (FORMATS_BY_ID[kind],), KIND="GEMM")


def _module(target: Target, formats: tuple[Format, ...], **defines: str | int) -> Module:
    return module("trunk_matmul", formats, **_optional_features(target), **defines)


@functools.lru_cache(1)
def _optional_features(target: Target) -> dict[str, bool]:
    """A model that needs none of these spends no registers on them."""
    products = [op.values for op in target.program.ops if op.type.args is MatmulArgs]
    return {
        "EPILOGUE": any(any(matrix["epilogue"].values()) for each in products for matrix in each["matrix"]),
        "HEADS": any(each["head_rows"] for each in products),
    }


@functools.lru_cache(1)
def _trunk_formats(target: Target) -> tuple[Format, ...]:
    """One module takes them all: a model's layers mix them in many ways, and each module takes seconds."""
    ops = (op for op in target.program.ops if op.type.args is MatmulArgs)
    types = {matrix["type"] for op in ops for matrix in op.values["matrix"]}
    return tuple(FORMATS_BY_ID[kind] for kind in sorted(types))


def _tiles(matrices: list[Any]) -> int:
    return sum(ceil(matrix.rows, TILE_ROWS) for matrix in matrices)


def _with_only(args: MatmulArgs, matrices: list[Any]) -> MatmulArgs:
    part = MatmulArgs.from_buffer_copy(args)
    part.matrices, part.matrix[: len(matrices)] = len(matrices), matrices
    return part
