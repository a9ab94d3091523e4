"""Turns a step's ops into kernel launches, for batches of up to some number of rows."""

from collections import deque
from ctypes import c_void_p
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import (
    BLOCK,
    INDEX_ROWS,
    MAX_LOGITS_ROWS,
    PAGE,
    ROW_THREADS,
    SMALL_BATCH_ROWS,
    AttentionArgs,
    IndexArgs,
)
from strata.kernels.cuda.expert_launches import ExpertLaunches
from strata.kernels.cuda.gpu import Gpu
from strata.kernels.cuda.matmul_launches import MatmulLaunches
from strata.kernels.cuda.queue import Queue
from strata.kernels.cuda.sizing import ceil, prompt_attention_bytes
from strata.kernels.graph.batch import batch_bytes
from strata.kernels.graph.expert_layout import ExpertLayout

_PAGED_ATTENTION_ROWS = 64  # fewer rows cannot fill the GPU unless a long context is split too
_OVERLAPPED_ROWS = 32


class Launches:
    def __init__(
        self,
        queues: list[Queue],
        layout: ExpertLayout,
        batch: int,
        rows: int,
        can_miss: bool,
        gpu: Gpu,
        meeting: int,
    ) -> None:
        self._matmuls = MatmulLaunches(queues[0], batch, meeting, gpu.processors)
        self._main = queues[0]
        self._experts = ExpertLaunches(queues, layout, batch, rows, can_miss, gpu.processors)
        self._batch = c_void_p(batch)
        self._rows = rows
        self._architecture = gpu.architecture
        self._small = rows <= SMALL_BATCH_ROWS

    def step(self, host_batch: int, ops: list[tuple[str, Any]], slots: int) -> None:
        # Blocks that start early crowd onto the first free processors, which slows a long kernel.
        self._main.may_overlap = self._rows <= _OVERLAPPED_ROWS
        self._segments = min(self._rows, slots, MAX_LOGITS_ROWS)
        blocks = ceil(batch_bytes(self._rows), 16 * 256)
        self._main.launch("trunk.load_batch", blocks, 256, c_void_p(host_batch), self._batch, self._rows)
        waiting = deque(ops)
        while waiting:
            name, args = waiting.popleft()
            getattr(self, f"_{name}")(args)
            if name == "gate":
                self._routed(args, waiting)
        self._experts.join()

    def _routed(self, gate: abi.GateArgs, waiting: deque[tuple[str, Any]]) -> None:
        """Takes the ops up to the gate's experts, which run beside those, and a norm that can be fused."""
        beside = []
        while (op := waiting.popleft())[0] != "experts":
            beside.append(op)
        name, norm = waiting[0] if waiting else ("", abi.NormArgs())
        fuses = name == "norm" and not norm.outputs_only and norm.x == op[1].x

        def meanwhile() -> None:
            for name, args in beside:
                getattr(self, f"_{name}")(args)

        self._experts.layer(op[1], gate, waiting.popleft()[1] if fuses else abi.NormArgs(), meanwhile)

    def _rows_of(self, args: Any) -> int:
        return min(self._rows, MAX_LOGITS_ROWS) if args.outputs_only else self._rows

    def _embed(self, args: abi.EmbedArgs) -> None:
        self._main.launch("embed.embed", self._rows, 512, args, self._batch)

    def _norm(self, args: abi.NormArgs) -> None:
        self._main.launch("trunk.norm_rows", self._rows_of(args), ROW_THREADS, args, self._batch)

    def _matmul(self, args: abi.MatmulArgs) -> None:
        self._matmuls.launch(args, self._rows)

    def _attention(self, args: AttentionArgs) -> None:
        launch, rows, both = self._main.launch, self._rows, (args, self._batch)
        if args.resident.blocks:
            launch(
                "attention.bring_blocks", (rows, ceil(args.budget + 1, 8 if self._small else 32)), 32, *both
            )
        launch("attention.attention_prepare", (rows, ceil(args.heads + args.kv_heads, 4)), 128, *both)
        if args.resident.blocks:
            launch("attention.save_blocks", rows, 32, *both)
        if rows <= _PAGED_ATTENTION_ROWS:
            for first in range(0, rows, SMALL_BATCH_ROWS):
                count = min(SMALL_BATCH_ROWS, rows - first)
                pages = min(args.row_pages, max(64, 512 // count))
                launch("attention.attention_pages", (pages, args.kv_heads, count), 32, *both, first)
                launch(
                    "attention.attention_fold", (args.heads, count, args.head_dim // 32), 256, *both, first
                )
        else:
            tiles = rows if args.budget else ceil(rows, 16 // (args.heads // args.kv_heads))
            shared, _ = prompt_attention_bytes(args.head_dim, args.int8, args.budget, self._architecture)
            launch(
                "attention.attention_rows", (ceil(tiles, 4), args.kv_heads), 128, *both, shared_bytes=shared
            )

    def _index(self, args: IndexArgs) -> None:
        launch, both = self._main.launch, (args, self._batch)
        launch("indexer.index_prepare", (self._rows, args.heads + 1), 32, *both)
        for first in range(0, self._rows, INDEX_ROWS):
            count = min(INDEX_ROWS, self._rows - first)
            if args.slot_pages * PAGE > args.budget * BLOCK:
                warps = min(count, 8)
                grid = (min(args.slot_pages, max(16, 512 // count)), ceil(count, warps))
                launch("indexer.index_scores", grid, 32 * warps, *both, first)
            launch("indexer.index_choose", count, 512, *both, first)

    def _activate(self, args: abi.ActivateArgs) -> None:
        grid = (self._rows_of(args), ceil(args.width, 4 * 128))
        self._main.launch("mixers.activate_rows", grid, 128, args, self._batch)

    def _streams(self, args: abi.StreamsArgs) -> None:
        grid = (self._rows_of(args), args.streams)
        self._main.launch("mixers.write_streams", grid, ROW_THREADS, args, self._batch)

    def _agreement(self, args: abi.AgreementArgs) -> None:
        self._main.launch("mixers.agreement", (self._rows, args.streams), ROW_THREADS, args, self._batch)

    def _gather(self, args: abi.GatherArgs) -> None:
        grid = (self._rows_of(args), ceil(args.width, 4 * 128))
        self._main.launch("mixers.gather_rows", grid, 128, args, self._batch)

    def _convolve(self, args: abi.ConvolveArgs) -> None:
        grid = (
            ceil(args.channels, 4 * 128),
            min(ceil(self._rows, abi.CONVOLUTION_TILE), 128),
            self._segments,
        )
        self._main.launch("mixers.convolve", grid, 128, args, self._batch)

    def _delta(self, args: abi.DeltaArgs) -> None:
        grid = (args.dim // abi.DELTA_COLUMNS, args.heads, self._segments)
        self._main.launch("mixers.delta_rule", grid, 128, args, self._batch)

    def _gate(self, args: abi.GateArgs) -> None:
        launch, rows, both = self._main.launch, self._rows, (args, self._batch)
        has_logits = not args.router[0].matrix
        if not has_logits and self._small:
            launch("trunk.gate_small", (args.experts, rows, args.routers), 32, *both)
        elif not has_logits:
            launch("trunk.gate_large", (ceil(args.experts, 16), ceil(rows, 4), args.routers), 128, *both)
        if not self._small:  # else post chooses
            launch("trunk.gate_choose", (ceil(rows, 4), args.routers), 128, *both)

    def _sample(self, args: abi.SampleArgs) -> None:
        self._main.launch("trunk.sample_tokens", min(self._rows, MAX_LOGITS_ROWS), 1024, args, self._batch)
