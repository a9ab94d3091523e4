"""The launches of a layer's experts; experts.cu has the kernels."""

from typing import TYPE_CHECKING, Any

from strata.kernels import abi
from strata.kernels.abi import GEMM_ROWS, ROW_THREADS
from strata.kernels.cuda.fetch_launches import FETCH_MODULE, launch_with_fetches
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, module
from strata.kernels.cuda.sizing import GEMM_BLOCK, Block, ceil, gate_up_block, gemv_block
from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.graph.op import OpType
from strata.kernels.quant.formats import Format

if TYPE_CHECKING:
    from strata.kernels.cuda.queue import Queue

GEMV_ROWS = 16  # up to here, few experts have more than an entry or two
_GEMV_ITEM_BLOCKS = 64  # blocks that find no item still cost time


def expert_modules(layout: ExpertLayout, shape: ExpertShape) -> list[Module]:
    return [
        _common_module(layout),
        FETCH_MODULE,
        *(_matmul_module(kind, shape) for kind in (shape.gate, shape.up, shape.down)),
    ]


def launch_experts(
    cuda: Launcher,
    args: abi.ExpertsArgs,
    gate: abi.GateArgs,
    beside: list[tuple[OpType, Any]],
    next_norm: abi.NormArgs,
) -> None:
    """The ops in `beside` need no expert's rows, and run while the other tiers finish."""
    layout, rows, main = cuda.target.program.experts, cuda.rows, cuda.main
    kernels, operand_bytes = _common_module(layout), layout.shapes[args.layer].operand_bytes * cuda.can_miss
    if cuda.small:
        threads = max(256, 32 * gate.routers * rows, ceil(gate.experts, 32) * 32)
        main.launch(kernels, "post", 1, threads, args, gate, cuda.batch, operand_bytes, item_rows(rows))
    else:
        if cuda.can_miss:
            cuda.launch(kernels, "send_operands", min(rows, cuda.target.processors), 256, args, operand_bytes)
        main.launch(kernels, "post", 1, 1024, args, abi.GateArgs(), cuda.batch, 0, item_rows(rows))
    if cuda.can_miss:
        launch_with_fetches(cuda, args, lambda: launch_items(main, args, layout, item_rows(rows)))
    else:
        launch_items(main, args, layout, item_rows(rows))
    for kind, other in beside:
        kind.launch(cuda, other)
    if cuda.can_miss and rows > 1:
        cuda.launch(kernels, "await_tiers", 1, 1, args)
    main.launch(kernels, "combine", rows, ROW_THREADS, args, next_norm, cuda.batch)


def item_rows(rows: int) -> int:
    """The most entries that one block multiplies, in a batch of up to so many rows."""
    return 1 if rows <= GEMV_ROWS else GEMM_ROWS


def launch_items(queue: "Queue", args: abi.ExpertsArgs, layout: ExpertLayout, batch: int) -> None:
    """Takes the listed items, each of up to `batch` entries, through their experts."""
    shape, entries = layout.shapes[args.layer], args.max_entries
    items = min(entries, layout.experts + entries // batch)
    quantizes = shape.down.quantized

    def launch(kernel: str, kind: Format, rows: int, block: Block, blocks: int, last: int) -> None:
        sizes, arguments = ((block.parts(rows), blocks), block.threads), (args, shape.down_offset, last)
        queue.launch(_matmul_module(kind, shape), kernel, *sizes, *arguments, shared_bytes=block.shared_bytes)

    # The gemv kernels take the items of one entry, and the gemm kernels the others.
    apart, gemv_blocks = shape.gate != shape.up, min(items, _GEMV_ITEM_BLOCKS)
    if apart:
        for is_up, kind in enumerate((shape.gate, shape.up)):
            if batch > 1:
                launch("half_gemm", kind, shape.width, GEMM_BLOCK, items, is_up)
            launch("half_gemv", kind, shape.width, gemv_block(shape.hidden, tiles=2), gemv_blocks, is_up)
    elif batch > 1:
        launch("experts_gemm", shape.gate, 2 * shape.width, GEMM_BLOCK, items, False)
    if apart or batch > 1:
        queue.launch(_common_module(layout), "activate", items, 256, args, quantizes)
    if batch > 1:
        launch("experts_gemm", shape.down, shape.hidden, GEMM_BLOCK, items, True)
    if not apart:
        launch(
            "gate_up_gemv", shape.gate, 2 * shape.width, gate_up_block(shape.hidden), gemv_blocks, quantizes
        )
    down = gemv_block(shape.width)
    launch("down_gemv", shape.down, shape.hidden, down, gemv_blocks, down.tiles)


def _common_module(layout: ExpertLayout) -> Module:
    return module("experts", EXPERTS=layout.experts)


def _matmul_module(kind: Format, shape: ExpertShape) -> Module:
    threads = gate_up_block(shape.hidden).threads
    return module(
        "expert_matmul",
        (kind,),
        FORMAT=kind.name,
        GATE_UP_THREADS=threads,
        EPILOGUE=int(shape.has_epilogue),
        APART=int(shape.gate != shape.up),
    )
