"""Chooses among the trunk's matrix kernels, which all give the same bits."""

from typing import Any

from strata.kernels.abi import SMALL_BATCH_ROWS, TILE_ROWS, MatmulArgs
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
from strata.kernels.cuda.sizing import GEMM_BLOCK, GEMM_ROW_COUNTS, ceil
from strata.kernels.cuda.trunk_products import optional_features, trunk_format, trunk_formats
from strata.kernels.quant.formats import BF16, FORMATS_BY_ID

# By GEMM_ROW_COUNTS: the blocks that share a processor, and how long they take together.
_GEMM_ROUNDS = ((3, 5), (2, 6))


def matmul_modules(args: MatmulArgs, target: Target) -> list[Module]:
    types = dict.fromkeys(matrix.type for matrix in args.matrix[: args.matrices])
    return [
        *gemv_modules(target),  # the slowest to compile starts first
        *(bfloat_module(target) if kind == BF16.id else _gemm_small(target) for kind in types),
        *(_gemm(target, kind, rows) for kind in types for rows in GEMM_ROW_COUNTS),
    ]


def launch_matmul(cuda: Launcher, args: MatmulArgs) -> None:
    if suits_gemv(cuda, args):
        launch_gemv(cuda, args)
        return
    rows, matrices = args.streams * cuda.rows_of(args), args.matrix[: args.matrices]
    small = []
    for kind in dict.fromkeys(matrix.type for matrix in matrices):
        alike = [matrix for matrix in matrices if matrix.type == kind]
        strips = sum(GEMM_BLOCK.parts(matrix.rows) for matrix in alike)
        # With less work, spreading a tile's spans over warps beats sharing its inputs.
        fills_half = 2 * strips * rows >= GEMM_ROW_COUNTS[0] * cuda.target.processors
        if fills_half and args.head_rows % (GEMM_BLOCK.tiles * TILE_ROWS) == 0:
            _launch_gemm(cuda, _with_only(args, alike), strips, rows)
        else:
            small += alike
    for are_bfloats in (False, True):
        if alike := [matrix for matrix in small if (matrix.type == BF16.id) == are_bfloats]:
            _launch_small(cuda, _with_only(args, alike), rows)


def _launch_gemm(cuda: Launcher, args: MatmulArgs, strips: int, rows: int) -> None:
    times = {
        batch: time * ceil(strips * ceil(rows, batch), blocks * cuda.target.processors)
        for batch, (blocks, time) in zip(GEMM_ROW_COUNTS, _GEMM_ROUNDS, strict=True)
    }
    batch = min(times, key=times.__getitem__)
    grid = sizing.gemm_grid(strips, ceil(rows, batch))
    cuda.launch(_gemm(cuda.target, args.matrix[0].type, batch), "trunk_gemm", grid, GEMM_BLOCK.threads, args)


def _launch_small(cuda: Launcher, args: MatmulArgs, rows: int) -> None:
    matrices, batch = args.matrix[: args.matrices], min(rows, SMALL_BATCH_ROWS)
    if matrices[0].type == BF16.id:
        launch_bfloats(cuda, args, rows)
        return
    block = sizing.gemm_small_block([FORMATS_BY_ID[matrix.type] for matrix in matrices], args.columns, batch)
    grid = (_tiles(matrices), 1 if args.outputs_only else ceil(rows, batch))
    cuda.launch(
        _gemm_small(cuda.target), "multiply_rows", grid, block.threads, args, shared_bytes=block.shared_bytes
    )


def _gemm_small(target: Target) -> Module:
    formats = tuple(kind for kind in trunk_formats(target) if kind != BF16)
    return module("trunk_gemm_small", formats, **optional_features(target))


def _gemm(target: Target, type_id: int, rows: int) -> Module:
    kind = trunk_format(type_id)
    name = "TensorBF16" if kind == BF16 else kind.name
    return module("trunk_gemm", (kind,), FORMAT=name, GEMM_ROWS=rows, **optional_features(target))


def _tiles(matrices: list[Any]) -> int:
    return sum(ceil(matrix.rows, TILE_ROWS) for matrix in matrices)


def _with_only(args: MatmulArgs, matrices: list[Any]) -> MatmulArgs:
    part = MatmulArgs.from_buffer_copy(args)
    part.matrices, part.matrix[: len(matrices)] = len(matrices), matrices
    return part
