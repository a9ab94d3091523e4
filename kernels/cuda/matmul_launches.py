"""Chooses among the trunk's matrix kernels, which all give the same bits."""

from typing import Any

from strata.kernels.abi import GEMM_ROWS, SMALL_BATCH_ROWS, TILE_ROWS, MatmulArgs
from strata.kernels.cuda import sizing
from strata.kernels.cuda.gemv_launches import (
    bfloat_module,
    gemv_modules,
    launch_bfloats,
    launch_gemv,
    suits_gemv,
)
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target, module
from strata.kernels.cuda.sizing import GEMM_BLOCK, Block, Grid, ceil
from strata.kernels.cuda.trunk_products import optional_features, trunk_formats
from strata.kernels.quant.formats import BF16, FORMATS_BY_ID, Format

_SMALL_GEMM_ROWS = 32  # up to here, spreading a tile's spans over warps beats sharing its inputs
_FEW_LOGITS_ROWS = 64  # a prompt's chunk mostly uses one of them; only a job's batches have more


def matmul_modules(args: MatmulArgs, target: Target) -> list[Module]:
    types = dict.fromkeys(matrix.type for matrix in args.matrix[: args.matrices])
    return [
        *gemv_modules(target),  # the slowest to compile starts first
        *(bfloat_module(target) if kind == BF16.id else _gemm_small(target) for kind in types),
        *(_gemm(target, kind) for kind in types),
    ]


def launch_matmul(cuda: Launcher, args: MatmulArgs) -> None:
    rows, matrices = args.streams * cuda.rows_of(args), args.matrix[: args.matrices]
    bfloats, others = ([m for m in matrices if (m.type == BF16.id) == wanted] for wanted in (True, False))
    has_few_logits = args.outputs_only and cuda.logits_rows <= _FEW_LOGITS_ROWS
    if suits_gemv(cuda, args):
        launch_gemv(cuda, args)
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
    if matrices[0].type == BF16.id:
        launch_bfloats(cuda, args, rows)
        return
    block = sizing.gemm_small_block([FORMATS_BY_ID[matrix.type] for matrix in matrices], args.columns, batch)
    grid = (_tiles(matrices), 1 if args.outputs_only else ceil(rows, batch))
    _launch(cuda, _gemm_small(cuda.target), args, grid, block)


def _launch(cuda: Launcher, kernels: Module, args: MatmulArgs, grid: Grid, block: Block) -> None:
    cuda.launch(kernels, "multiply_rows", grid, block.threads, args, shared_bytes=block.shared_bytes)


def _gemm_small(target: Target) -> Module:
    return _module(target, tuple(f for f in trunk_formats(target) if f != BF16), KIND="GEMM_SMALL")


def _gemm(target: Target, kind: int) -> Module:
    return _module(target, (FORMATS_BY_ID[kind],), KIND="GEMM")


def _module(target: Target, formats: tuple[Format, ...], **defines: str | int) -> Module:
    return module("trunk_matmul", formats, **optional_features(target), **defines)


def _tiles(matrices: list[Any]) -> int:
    return sum(ceil(matrix.rows, TILE_ROWS) for matrix in matrices)


def _with_only(args: MatmulArgs, matrices: list[Any]) -> MatmulArgs:
    part = MatmulArgs.from_buffer_copy(args)
    part.matrices, part.matrix[: len(matrices)] = len(matrices), matrices
    return part
