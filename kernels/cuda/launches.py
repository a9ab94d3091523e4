"""Turns a step's ops into kernel launches, for windows of up to some number of rows."""

from ctypes import c_void_p
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import MAX_OUTPUTS, NARROW_ROWS, SPAN
from strata.kernels.cuda.queue import Queue
from strata.kernels.experts import ExpertLayout
from strata.kernels.formats import FORMATS_BY_ID, TILE_ROWS
from strata.kernels.window import window_bytes

# These mirror matmul.cu and rows.cuh.
_INPUT_STRIDE = 400
_WIDE_ROWS, _WIDE_TILES = 48, 8
_ROW_THREADS = 512

_SHARED_BYTES = 48 * 1024  # what every card gives a block without being asked
_FETCH_BLOCKS = 16  # enough reads in flight to fill the link; more would only delay the doorbells
_NARROW_ITEM_BLOCKS = 32  # blocks that find no item still cost time
_PAGED_ATTENTION_ROWS = 64  # fewer rows cannot fill the card unless a long context is split too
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
        self._forked = False
        self._narrow = rows <= NARROW_ROWS
        self._item_rows = min(rows, NARROW_ROWS) if rows <= _NARROW_MATMUL_ROWS else _WIDE_ROWS

    def step(self, host_window: int, ops: list[tuple[str, Any]]) -> None:
        blocks = _ceil(window_bytes(self._rows), 16 * 256)
        self._main.launch("trunk.load_window", blocks, 256, c_void_p(host_window), self._window, self._rows)
        fused = None
        for index, (name, args) in enumerate(ops):
            if name == "experts":
                next_name, fused = ops[index + 1]
                if next_name != "norm" or fused.outputs_only or fused.x != args.x:
                    fused = abi.NormArgs()
                self._experts(args, ops[index - 1][1], fused)
            elif args is not fused:
                getattr(self, f"_{name}")(args)
        self._join()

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
        if rows <= _PAGED_ATTENTION_ROWS:
            for first in range(0, rows, NARROW_ROWS):
                count = min(NARROW_ROWS, rows - first)
                pages = min(args.slot_pages, max(64, 512 // count))
                launch("attention.attention_pages", (pages, args.kv_heads, count), 32, *both, first)
                launch("attention.attention_fold", (args.heads, count), args.head_dim, *both, first)
        else:
            tiles = _ceil(rows, 16 // (args.heads // args.kv_heads))
            launch("attention.attention_rows", (_ceil(tiles, 4), args.kv_heads), 128, *both)

    def _gate(self, args: abi.GateArgs) -> None:
        launch, rows, both = self._main.launch, self._rows, (args, self._window)
        if self._narrow:  # post chooses
            launch("trunk.gate_narrow", (args.experts, rows, args.routers), 32, *both)
        else:
            launch("trunk.gate_wide", (_ceil(args.experts, 16), _ceil(rows, 4), args.routers), 128, *both)
            launch("trunk.gate_choose", (_ceil(rows, 4), args.routers), 128, *both)

    def _experts(self, args: abi.ExpertsArgs, gate: abi.GateArgs, next_norm: abi.NormArgs) -> None:
        main, side, window = self._main, self._side, self._window
        operand_bytes = self._layout.shapes[args.layer].operand_bytes * self._can_miss
        if self._narrow:
            threads = max(256, 32 * gate.routers * self._rows, _ceil(gate.experts, 32) * 32)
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
            self._join()
            main.launch("experts.fetch_experts", _FETCH_BLOCKS, 128, args, False)
            side.follow(main)
            side.launch("experts.fetch_experts", _FETCH_BLOCKS, 128, args, True)
            self._forked = True
        self._run_items(args)
        if self._can_miss and self._rows > 1:
            main.launch("experts.await_cpu", 1, 1, args, window)
        main.launch("experts.combine", self._rows, _ROW_THREADS, args, next_norm, window)

    def _join(self) -> None:
        if self._forked:
            self._main.follow(self._side)

    def _run_items(self, args: abi.ExpertsArgs) -> None:
        shape, batch = self._layout.shapes[args.layer], self._item_rows
        entries = self._rows * self._layout.top_k
        items = min(entries, self._layout.experts + entries // batch)
        if batch != _WIDE_ROWS:
            items = min(items, _NARROW_ITEM_BLOCKS)

        def multiply(kind: int, rows: int, columns: int, down: bool) -> None:
            part_rows, threads, shared = _matmul_shape([kind], columns, batch)
            kernel = "matmul.experts_wide" if batch == _WIDE_ROWS else "matmul.experts_narrow"
            grid = (_ceil(rows, part_rows), items)
            self._main.launch(kernel, grid, threads, args, down, shape.down_offset, shared_bytes=shared)

        multiply(shape.gate_up.id, 2 * shape.width, shape.hidden, down=False)
        self._main.launch("experts.activate", items, 256, args, shape.down.quantized)
        multiply(shape.down.id, shape.hidden, shape.width, down=True)

    def _pick(self, args: abi.PickArgs) -> None:
        self._main.launch("trunk.pick_tokens", min(self._rows, MAX_OUTPUTS), 1024, args, self._window)


def _matmul_shape(types: list[int], columns: int, batch: int) -> tuple[int, int, int]:
    """A block's weight rows, threads and shared memory, for `batch` input rows."""
    if batch == _WIDE_ROWS:
        return _WIDE_TILES * TILE_ROWS, 32 * _WIDE_TILES, 2 * batch * _INPUT_STRIDE
    formats = [FORMATS_BY_ID[kind] for kind in types]
    stage = max(kind.tiled_bytes(TILE_ROWS, SPAN) * kind.quantized for kind in formats)
    spans, warp_bytes = _ceil(columns, SPAN), stage + batch * _INPUT_STRIDE
    sums_bytes = 4 * spans * batch * TILE_ROWS
    warps = _ceil(spans, _ceil(spans, min(16, (_SHARED_BYTES - sums_bytes) // warp_bytes)))
    return TILE_ROWS, 32 * warps, warps * warp_bytes + sums_bytes


def _ceil(amount: int, size: int) -> int:
    return -(-amount // size)
