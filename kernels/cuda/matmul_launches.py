"""Chooses among the trunk's matrix kernels, which all give the same bits."""

from ctypes import c_void_p
from typing import Any

from strata.kernels.abi import (
    GEMM_ROWS,
    MAX_LOGITS_ROWS,
    MOST_SHARED_SPANS,
    MOST_SHARED_TILES,
    SMALL_BATCH_ROWS,
    SPAN,
    MatmulArgs,
)
from strata.kernels.cuda import sizing
from strata.kernels.cuda.queue import Queue
from strata.kernels.cuda.sizing import GEMM_BLOCK, GEMV_ROW_COUNTS, Block, ceil
from strata.kernels.quant.formats import BF16, FORMATS_BY_ID, TILE_ROWS

_NARROW_ROWS = 32  # up to here, spreading a tile's spans over warps beats sharing its inputs
_SHARING_WARPS, _BFLOAT_WARPS = 4, 10


class MatmulLaunches:
    def __init__(self, queue: Queue, batch: int, meeting: int, processors: int) -> None:
        self._queue = queue
        self._batch, self._meeting = c_void_p(batch), c_void_p(meeting)
        self._processors = processors

    def launch(self, args: MatmulArgs, capacity: int) -> None:
        rows = args.streams * (min(capacity, MAX_LOGITS_ROWS) if args.outputs_only else capacity)
        matrices = args.matrix[: args.matrices]
        bfloats, others = ([m for m in matrices if (m.type == BF16.id) == wanted] for wanted in (True, False))
        gemv = sizing.gemv_block(args.columns, rows, with_bfloats=bool(bfloats))
        if others and rows in GEMV_ROW_COUNTS and gemv.fits:
            parts = _tiles(bfloats) + sum(gemv.parts(matrix.rows) for matrix in others)
            self._launch(f"gemv{rows}", args, (parts,), gemv, gemv.tiles, self._meeting)
        elif rows <= _NARROW_ROWS or args.outputs_only:
            for alike in filter(None, (others, bfloats)):
                self._narrow(_with_only(args, alike), rows)
        else:
            for kind in dict.fromkeys(matrix.type for matrix in matrices):
                alike = [matrix for matrix in matrices if matrix.type == kind]
                grid = (sum(GEMM_BLOCK.parts(matrix.rows) for matrix in alike), ceil(rows, GEMM_ROWS))
                if 3 * grid[0] * grid[1] < self._processors:
                    self._narrow(_with_only(args, alike), rows)
                else:
                    self._launch(f"gemm{kind}", _with_only(args, alike), grid, GEMM_BLOCK)

    def _narrow(self, args: MatmulArgs, rows: int) -> None:
        matrices, batch = args.matrix[: args.matrices], min(rows, SMALL_BATCH_ROWS)
        tiles, batches, spans = _tiles(matrices), ceil(rows, batch), ceil(args.columns, SPAN)
        if matrices[0].type != BF16.id:
            block = sizing.gemm_small_block(
                [FORMATS_BY_ID[matrix.type] for matrix in matrices], args.columns, batch
            )
            self._launch("gemm_small", args, (tiles, 1 if args.outputs_only else batches), block)
            return
        shares = batches == 1 and tiles <= MOST_SHARED_TILES and 16 < spans <= MOST_SHARED_SPANS
        block = sizing.bfloat_block(args.columns, batch, _SHARING_WARPS if shares else _BFLOAT_WARPS)
        grid = (tiles, batches, ceil(spans, block.threads // 32) if shares else 1)
        self._launch(f"gemv{rows if rows in GEMV_ROW_COUNTS else 0}", args, grid, block, 1, self._meeting)

    def _launch(
        self, variant: str, args: MatmulArgs, grid: tuple[int, ...], block: Block, *more: Any
    ) -> None:
        kernel = f"trunk_matmul:{variant}.multiply_rows"
        self._queue.launch(
            kernel, grid, block.threads, args, self._batch, *more, shared_bytes=block.shared_bytes
        )


def _tiles(matrices: list[Any]) -> int:
    return sum(ceil(matrix.rows, TILE_ROWS) for matrix in matrices)


def _with_only(args: MatmulArgs, matrices: list[Any]) -> MatmulArgs:
    part = MatmulArgs.from_buffer_copy(args)
    part.matrices, part.matrix[: len(matrices)] = len(matrices), matrices
    return part
