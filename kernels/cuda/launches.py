"""Turns a step's ops into kernel launches, for windows of up to some number of rows."""

from ctypes import c_void_p
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import MAX_OUTPUTS, NARROW_ROWS
from strata.kernels.cuda.expert_launches import ExpertLaunches
from strata.kernels.cuda.queue import Queue
from strata.kernels.cuda.sizing import NARROW_MATMUL_ROWS, ROW_THREADS, WIDE_ROWS, ceil, matmul_shape
from strata.kernels.experts import ExpertLayout
from strata.kernels.window import window_bytes

_PAGED_ATTENTION_ROWS = 64  # fewer rows cannot fill the card unless a long context is split too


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
        self._main = queues[0]
        self._experts = ExpertLaunches(queues, layout, window, rows, can_miss, processors)
        self._window = c_void_p(window)
        self._rows = rows
        self._narrow = rows <= NARROW_ROWS

    def step(self, host_window: int, ops: list[tuple[str, Any]]) -> None:
        blocks = ceil(window_bytes(self._rows), 16 * 256)
        self._main.launch("trunk.load_window", blocks, 256, c_void_p(host_window), self._window, self._rows)
        fused = None
        for index, (name, args) in enumerate(ops):
            if name == "experts":
                next_name, fused = ops[index + 1]
                if next_name != "norm" or fused.outputs_only or fused.x != args.x:
                    fused = abi.NormArgs()
                self._experts.layer(args, ops[index - 1][1], fused)
            elif args is not fused:
                getattr(self, f"_{name}")(args)
        self._experts.join()

    def _embed(self, args: abi.EmbedArgs) -> None:
        self._main.launch("matmul.embed", self._rows, 512, args, self._window)

    def _norm(self, args: abi.NormArgs) -> None:
        rows = min(self._rows, MAX_OUTPUTS) if args.outputs_only else self._rows
        self._main.launch("trunk.norm_rows", rows, ROW_THREADS, args, self._window)

    def _matmul(self, args: abi.MatmulArgs) -> None:
        matrices = args.matrix[: args.matrices]
        wide = self._rows > NARROW_MATMUL_ROWS and not args.outputs_only
        batch = WIDE_ROWS if wide else min(self._rows, NARROW_ROWS)
        part_rows, threads, shared = matmul_shape([matrix.type for matrix in matrices], args.columns, batch)
        parts = sum(ceil(matrix.rows, part_rows) for matrix in matrices)
        grid = (parts, 1 if args.outputs_only else ceil(self._rows, batch))
        kernel = "matmul.matmul_wide" if wide else "matmul.matmul_narrow"
        self._main.launch(kernel, grid, threads, args, self._window, shared_bytes=shared)

    def _attention(self, args: abi.AttentionArgs) -> None:
        launch, rows, both = self._main.launch, self._rows, (args, self._window)
        launch("attention.attention_prepare", (rows, ceil(args.heads + args.kv_heads, 4)), 128, *both)
        if rows <= _PAGED_ATTENTION_ROWS:
            for first in range(0, rows, NARROW_ROWS):
                count = min(NARROW_ROWS, rows - first)
                pages = min(args.slot_pages, max(64, 512 // count))
                launch("attention.attention_pages", (pages, args.kv_heads, count), 32, *both, first)
                launch("attention.attention_fold", (args.heads, count), args.head_dim, *both, first)
        else:
            tiles = ceil(rows, 16 // (args.heads // args.kv_heads))
            launch("attention.attention_rows", (ceil(tiles, 4), args.kv_heads), 128, *both)

    def _gate(self, args: abi.GateArgs) -> None:
        launch, rows, both = self._main.launch, self._rows, (args, self._window)
        if self._narrow:  # post chooses
            launch("trunk.gate_narrow", (args.experts, rows, args.routers), 32, *both)
        else:
            launch("trunk.gate_wide", (ceil(args.experts, 16), ceil(rows, 4), args.routers), 128, *both)
            launch("trunk.gate_choose", (ceil(rows, 4), args.routers), 128, *both)

    def _pick(self, args: abi.PickArgs) -> None:
        self._main.launch("trunk.pick_tokens", min(self._rows, MAX_OUTPUTS), 1024, args, self._window)
