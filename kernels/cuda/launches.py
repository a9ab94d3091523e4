"""Turns a step's ops into kernel launches, for windows of up to some number of rows."""

from ctypes import c_void_p
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import MAX_OUTPUTS, NARROW_ROWS, SPAN
from strata.kernels.cuda.queue import Queue
from strata.kernels.experts import ExpertLayout
from strata.kernels.formats import FORMATS_BY_ID, TILE_ROWS

# These mirror tile_product.cuh, matmul.cu, rows.cuh and work.cuh.
_INPUT_STRIDE, _FLOAT_STAGE_COLUMNS = 400, 64
_WIDE_ROWS, _WIDE_TILES = 32, 8
_ROW_THREADS = 512
_HITS, _FETCHED = range(2)

_SHARED_BYTES = 48 * 1024  # what every card gives a block without being asked
_NARROW_MATMUL_ROWS = 64  # up to here, spreading a tile's spans over warps beats sharing its inputs


class Launches:
    def __init__(
        self,
        queues: list[Queue],
        layout: ExpertLayout,
        window: int,
        rows: int,
        can_miss: bool,
        processors: int,
    ) -> None:
        self._main, self._side = queues
        self._layout = layout
        self._window = c_void_p(window)
        self._rows = rows
        self._can_miss = can_miss
        self._processors = processors
        self._narrow = rows <= NARROW_ROWS
        self._item_rows = min(rows, NARROW_ROWS) if rows <= _NARROW_MATMUL_ROWS else _WIDE_ROWS

    def step(self, ops: list[tuple[str, Any]]) -> None:
        fused = None
        for index, (name, args) in enumerate(ops):
            if name == "experts":
                next_name, fused = ops[index + 1]
                if next_name != "norm" or fused.outputs_only or fused.x != args.x:
                    fused = abi.NormArgs()
                self._experts(args, ops[index - 1][1], fused)
            elif args is not fused:
                getattr(self, f"_{name}")(args)

    def _embed(self, args: abi.EmbedArgs) -> None:
        self._main.launch("matmul.embed", self._rows, 512, args, self._window)

    def _norm(self, args: abi.NormArgs) -> None:
        rows = min(self._rows, MAX_OUTPUTS) if args.outputs_only else self._rows
        self._main.launch("trunk.norm_rows", rows, _ROW_THREADS, args, self._window)

    def _matmul(self, args: abi.MatmulArgs) -> None:
        matrices = args.matrix[: args.matrices]
        wide = self._rows > _NARROW_MATMUL_ROWS and not args.outputs_only
        batch = _WIDE_ROWS if wide else min(self._rows, NARROW_ROWS)
        part_rows, threads, shared = _matmul_shape([matrix.type for matrix in matrices], args.columns, batch)
        parts = sum(_ceil(matrix.rows, part_rows) for matrix in matrices)
        grid = (parts, 1 if args.outputs_only else _ceil(self._rows, batch))
        kernel = "matmul.matmul_wide" if wide else "matmul.matmul_narrow"
        self._main.launch(kernel, grid, threads, args, self._window, shared_bytes=shared)

    def _attention(self, args: abi.AttentionArgs) -> None:
        launch, rows, both = self._main.launch, self._rows, (args, self._window)
        launch("attention.attention_prepare", (rows, _ceil(args.heads + args.kv_heads, 4)), 128, *both)
        if self._narrow:
            pages = min(args.slot_pages, max(64, 512 // rows))
            launch("attention.attention_pages", (pages, args.kv_heads, rows), 32, *both)
            launch("attention.attention_fold", (args.heads, rows), args.head_dim // 4, *both)
        else:
            tiles = _ceil(rows, 16 // (args.heads // args.kv_heads))
            launch("attention.attention_rows", (_ceil(tiles, 4), args.kv_heads), 128, *both)

    def _gate(self, args: abi.GateArgs) -> None:
        launch, rows, both = self._main.launch, self._rows, (args, self._window)
        if self._narrow:  # post chooses
            launch("trunk.gate_narrow", (args.experts, rows), 32, *both)
        else:
            launch("trunk.gate_wide", (_ceil(args.experts, 16), _ceil(rows, 4)), 128, *both)
            launch("trunk.gate_choose", _ceil(rows, 4), 128, *both)

    def _experts(self, args: abi.ExpertsArgs, gate: abi.GateArgs, next_norm: abi.NormArgs) -> None:
        main, side, window = self._main, self._side, self._window
        operand_bytes = self._layout.shapes[args.layer].operand_bytes * self._can_miss
        if self._narrow:
            threads = max(256, _ceil(gate.experts, 32) * 32)
            main.launch("experts.post", 1, threads, args, gate, window, operand_bytes, self._item_rows)
        else:
            if self._can_miss:
                main.launch(
                    "experts.send_operands",
                    min(self._rows, self._processors),
                    256,
                    args,
                    window,
                    operand_bytes,
                )
            main.launch("experts.post", 1, 1024, args, abi.GateArgs(), window, 0, self._item_rows)
        if self._can_miss:
            side.follow(main)
            side.launch("experts.receive_plan", 1, 32, args, window, self._item_rows)
            side.launch("experts.fetch_experts", min(self._processors, 32), 256, args)
            self._run_items(side, args, _FETCHED)
        self._run_items(main, args, _HITS)
        if self._can_miss:
            main.follow(side)
            if self._rows > 1:
                main.launch("experts.await_cpu", 1, 1, args, window)
        main.launch("experts.combine", self._rows, _ROW_THREADS, args, next_norm, window)

    def _run_items(self, queue: Queue, args: abi.ExpertsArgs, branch: int) -> None:
        shape, batch = self._layout.shapes[args.layer], self._item_rows
        entries = self._rows * self._layout.top_k
        items = min(entries, self._layout.experts + entries // batch)
        if batch != _WIDE_ROWS:  # blocks that find no item still cost time
            items = min(items, 32 if branch == _HITS else 2 * self._rows, 32)

        def multiply(kind: int, rows: int, columns: int, down: bool) -> None:
            part_rows, threads, shared = _matmul_shape([kind], columns, batch)
            kernel = "matmul.experts_wide" if batch == _WIDE_ROWS else "matmul.experts_narrow"
            grid = (_ceil(rows, part_rows), items)
            queue.launch(kernel, grid, threads, args, branch, down, shape.down_offset, shared_bytes=shared)

        multiply(shape.gate_up.id, 2 * shape.width, shape.hidden, down=False)
        queue.launch("experts.activate", items, 256, args, branch, shape.down.quantized)
        multiply(shape.down.id, shape.hidden, shape.width, down=True)

    def _pick(self, args: abi.PickArgs) -> None:
        self._main.launch("trunk.pick_tokens", min(self._rows, MAX_OUTPUTS), 1024, args, self._window)


def _matmul_shape(types: list[int], columns: int, batch: int) -> tuple[int, int, int]:
    """A block's weight rows, threads and shared memory, for `batch` input rows."""
    formats = [FORMATS_BY_ID[kind] for kind in types]
    stage = max(
        kind.tiled_bytes(TILE_ROWS, SPAN if kind.quantized else _FLOAT_STAGE_COLUMNS) for kind in formats
    )
    if batch == _WIDE_ROWS:
        return _WIDE_TILES * TILE_ROWS, 32 * _WIDE_TILES, batch * _INPUT_STRIDE + _WIDE_TILES * stage
    spans, warp_bytes = _ceil(columns, SPAN), stage + batch * _INPUT_STRIDE
    sums_bytes = 4 * spans * batch * TILE_ROWS
    warps = _ceil(spans, _ceil(spans, min(16, (_SHARED_BYTES - sums_bytes) // warp_bytes)))
    return TILE_ROWS, 32 * warps, warps * warp_bytes + sums_bytes


def _ceil(amount: int, size: int) -> int:
    return -(-amount // size)
