"""The launches of a layer's experts; experts.cu has the kernels."""

from collections.abc import Callable
from ctypes import c_void_p

from strata.kernels import abi
from strata.kernels.abi import GEMM_ROWS, ROW_THREADS, SMALL_BATCH_ROWS
from strata.kernels.cuda.queue import Queue
from strata.kernels.cuda.sizing import (
    GEMM_BLOCK,
    Block,
    ceil,
    gate_up_block,
    gemv_block,
)
from strata.kernels.graph.expert_layout import ExpertLayout

_FETCH_BLOCKS = 16  # enough reads in flight to fill the link; more would only delay the doorbells
GEMV_ROWS = 16  # up to here, few experts have more than an entry or two
_GEMV_ITEM_BLOCKS = 64  # blocks that find no item still cost time


class ExpertLaunches:
    def __init__(
        self,
        queues: list[Queue],
        layout: ExpertLayout,
        batch: int,
        rows: int,
        can_miss: bool,
        processors: int,
    ) -> None:
        self._main, self._side = queues
        self._layout = layout
        self._batch = c_void_p(batch)
        self._rows = rows
        self._can_miss = can_miss
        self._processors = processors
        self._forked = False
        self._narrow = rows <= SMALL_BATCH_ROWS
        self._item_rows = item_rows(rows)

    def layer(
        self,
        args: abi.ExpertsArgs,
        gate: abi.GateArgs,
        next_norm: abi.NormArgs,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """`meanwhile` launches work that needs no expert's rows. It runs while the other tiers finish."""
        main, side, batch = self._main, self._side, self._batch
        operand_bytes = self._layout.shapes[args.layer].operand_bytes * self._can_miss
        if self._narrow:
            threads = max(256, 32 * gate.routers * self._rows, ceil(gate.experts, 32) * 32)
            main.launch("experts.post", 1, threads, args, gate, batch, operand_bytes, self._item_rows)
        else:
            if self._can_miss:
                main.launch(
                    "experts.send_operands",
                    min(self._rows, self._processors),
                    256,
                    args,
                    batch,
                    operand_bytes,
                )
            main.launch("experts.post", 1, 1024, args, abi.GateArgs(), batch, 0, self._item_rows)
        if self._can_miss:
            self.join()
            main.launch("experts.fetch_experts", _FETCH_BLOCKS, 128, args, False)
            side.follow(main)
            side.launch("experts.fetch_experts", _FETCH_BLOCKS, 128, args, True)
            self._forked = True
        launch_items(main, args, self._layout, self._item_rows)
        meanwhile()
        if self._can_miss and self._rows > 1:
            main.launch("experts.await_tiers", 1, 1, args, batch)
        main.launch("experts.combine", self._rows, ROW_THREADS, args, next_norm, batch)

    def join(self) -> None:
        """Waits for the copies that run beside the main queue. A step ends with this."""
        if self._forked:
            self._main.follow(self._side)


def item_rows(rows: int) -> int:
    """The most entries that one block multiplies, in a batch of up to so many rows."""
    return 1 if rows <= GEMV_ROWS else GEMM_ROWS


def launch_items(queue: Queue, args: abi.ExpertsArgs, layout: ExpertLayout, batch: int) -> None:
    """Takes the listed items, each of up to `batch` entries, through their experts."""
    shape, entries = layout.shapes[args.layer], args.max_entries
    items = min(entries, layout.experts + entries // batch)
    quantizes = shape.down.quantized

    def launch(kernel: str, down: bool, block: Block, blocks: int, last: int) -> None:
        kind, rows = (shape.down, shape.hidden) if down else (shape.gate_up, 2 * shape.width)
        name, grid = f"expert_matmul:{kind.name}.{kernel}", (block.parts(rows), blocks)
        queue.launch(
            name, grid, block.threads, args, shape.down_offset, last, shared_bytes=block.shared_bytes
        )

    if batch > 1:
        launch("experts_gemm", False, GEMM_BLOCK, items, False)
        queue.launch("experts.activate", items, 256, args, quantizes)
        launch("experts_gemm", True, GEMM_BLOCK, items, True)
    blocks, down = min(items, _GEMV_ITEM_BLOCKS), gemv_block(shape.width)
    launch("gate_up_gemv", False, gate_up_block(shape.hidden), blocks, quantizes)
    launch("down_gemv", True, down, blocks, down.tiles)
