"""Chooses among the trunk's matrix kernels, which all give the same bits."""

from ctypes import c_void_p

from strata.kernels.abi import MAX_OUTPUTS, NARROW_ROWS, SPAN, MatmulArgs
from strata.kernels.cuda import sizing
from strata.kernels.cuda.queue import Queue
from strata.kernels.cuda.sizing import WIDE_BLOCK, WIDE_ROWS, Block, ceil
from strata.kernels.formats import BF16, FORMATS_BY_ID, TILE_ROWS

_LONE_ROWS = 2  # up to here, a pass over the weights for each row beats the tensor cores
_LONE_THREADS = 256
_NARROW_ROWS = 32  # up to here, spreading a tile's spans over warps beats sharing its inputs
_SHARING_WARPS = 4


class MatmulLaunches:
    def __init__(self, queue: Queue, window: int, meeting: int, processors: int) -> None:
        self._queue = queue
        self._window, self._meeting = c_void_p(window), c_void_p(meeting)
        self._processors = processors

    def launch(self, args: MatmulArgs, capacity: int) -> None:
        rows = args.streams * (min(capacity, MAX_OUTPUTS) if args.outputs_only else capacity)
        matrices = args.matrix[: args.matrices]
        if rows <= _LONE_ROWS and any(matrix.type != BF16.id for matrix in matrices):
            block = sizing.lone_block(args.columns, _LONE_THREADS)
            parts = sum(
                ceil(m.rows, TILE_ROWS) if m.type == BF16.id else block.parts(m.rows) for m in matrices
            )
            self._launch("lone", args, (parts, rows), block)
        elif rows <= _NARROW_ROWS or args.outputs_only:
            self._narrow(args, rows)
        else:
            for kind in dict.fromkeys(matrix.type for matrix in matrices):
                alike, part = [m for m in matrices if m.type == kind], MatmulArgs.from_buffer_copy(args)
                part.matrices, part.matrix[: len(alike)] = len(alike), alike
                grid = (sum(WIDE_BLOCK.parts(matrix.rows) for matrix in alike), ceil(rows, WIDE_ROWS))
                if 3 * grid[0] * grid[1] < self._processors:
                    self._narrow(part, rows)
                else:
                    self._launch(f"wide{kind}", part, grid, WIDE_BLOCK)

    def _narrow(self, args: MatmulArgs, rows: int) -> None:
        matrices, batch, spans = (
            args.matrix[: args.matrices],
            min(rows, NARROW_ROWS),
            ceil(args.columns, SPAN),
        )
        formats = [FORMATS_BY_ID[matrix.type] for matrix in matrices]
        tiles = sum(ceil(matrix.rows, TILE_ROWS) for matrix in matrices)
        if rows == batch and tiles <= sizing.MOST_SHARED_TILES and 16 < spans <= sizing.MOST_SHARED_SPANS:
            block = sizing.narrow_block(formats, args.columns, batch, _SHARING_WARPS)
            self._launch("narrow", args, (tiles, 1, ceil(spans, block.threads // 32)), block)
        else:
            grid = (tiles, 1 if args.outputs_only else ceil(rows, batch))
            self._launch("narrow", args, grid, sizing.narrow_block(formats, args.columns, batch))

    def _launch(self, variant: str, args: MatmulArgs, grid: tuple[int, ...], block: Block) -> None:
        kernel, values = (
            f"trunk_matmul:{variant}.multiply_rows",
            (args, self._window, block.tiles, self._meeting),
        )
        self._queue.launch(kernel, grid, block.threads, *values, shared_bytes=block.shared_bytes)
