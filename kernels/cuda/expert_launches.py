"""The launches of a layer's experts; experts.cu has the kernels."""

from typing import TYPE_CHECKING

from strata.kernels import abi
from strata.kernels.abi import ROW_THREADS
from strata.kernels.cuda.expert_gemm_launches import gemm_modules, launch_down_gemm, launch_gate_up_gemm
from strata.kernels.cuda.expert_gemv_launches import gemv_module, launch_down, launch_gate_up
from strata.kernels.cuda.fetch_launches import FETCH_MODULE, launch_with_fetches
from strata.kernels.cuda.gemv_sizing import Card
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, module
from strata.kernels.cuda.sizing import GEMM_ROW_COUNTS, GEMV_ROW_COUNTS, ceil
from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.graph.op import Role

if TYPE_CHECKING:
    from strata.kernels.cuda.queue import Queue

GEMV_ROWS = 16  # up to here, few experts have more than an entry or two
_GEMV_AVERAGE = 2 / 3  # likewise, with fewer entries than this for each expert


def expert_modules(layout: ExpertLayout, shape: ExpertShape) -> list[Module]:
    kinds = (shape.gate, shape.up, shape.down)
    return [
        _common_module(layout),
        FETCH_MODULE,
        *(each for rows in GEMM_ROW_COUNTS for each in gemm_modules(shape, rows)),
        *(gemv_module(kind, shape) for kind in kinds),
    ]


def launch_experts(cuda: Launcher, args: abi.ExpertsArgs, gate: abi.GateArgs) -> None:
    """Launches all but `combine`, and the waiting ops before the experts, which need no expert's rows."""
    layout, rows, main = cuda.target.program.experts, cuda.rows, cuda.main
    kernels, operand_bytes = _common_module(layout), layout.shapes[args.layer].operand_bytes * cuda.can_miss
    batch = item_rows(layout, rows)
    if cuda.small:  # a warp for each row and router, one for the accounts, and the others for the operands
        threads = max(32 * gate.routers * rows + 256, ceil(gate.experts, 32) * 32)
        main.launch(kernels, "post", 1, threads, args, gate, cuda.batch, operand_bytes, batch)
    else:
        if cuda.can_miss:
            cuda.launch(kernels, "send_operands", min(rows, cuda.target.processors), 256, args, operand_bytes)
        main.launch(kernels, "post", 1, 1024, args, abi.GateArgs(), cuda.batch, 0, batch)
    # A shared expert runs while the missing ones are fetched or computed. Any sooner, it would delay post.
    branches = cuda.small and cuda.can_miss and cuda.waiting[0][0].role is not Role.EXPERTS
    if branches:
        cuda.branch.follow(main)
    if cuda.can_miss:
        launch_with_fetches(cuda, args, lambda: launch_items(main, cuda.target, args, layout, batch))
    else:
        launch_items(main, cuda.target, args, layout, batch)
    if branches:
        with cuda.on_branch():
            cuda.launch_until(Role.EXPERTS)
        main.follow(cuda.branch)
    else:
        cuda.launch_until(Role.EXPERTS)


def launch_combine(cuda: Launcher, args: abi.ExpertsArgs, norm: abi.NormArgs | None) -> None:
    layout, rows, hidden = (
        cuda.target.program.experts,
        cuda.rows,
        cuda.target.program.experts.shapes[args.layer].hidden,
    )
    kernels, waits = _common_module(layout), cuda.can_miss and rows <= GEMV_ROW_COUNTS[-1]
    if cuda.can_miss and not waits:  # more blocks that poll would crowd the link
        cuda.launch(kernels, "await_tiers", 1, 1, args)
    threads = min(max(64, 32 * ceil(hidden, 128)), _combine_threads(layout) if cuda.small else ROW_THREADS)
    arguments = (args, norm or abi.NormArgs(), cuda.batch, waits)
    cuda.main.launch(
        kernels, "combine", rows + waits, threads, *arguments, shared_bytes=8 * hidden if norm else 0
    )


def item_rows(layout: ExpertLayout, rows: int) -> int:
    """The most entries that one block multiplies, in a batch of up to so many rows."""
    short, tall = GEMM_ROW_COUNTS
    average = rows * layout.top_k / layout.experts
    return 1 if rows <= GEMV_ROWS or average < _GEMV_AVERAGE else tall if average > tall else short


def launch_items(queue: "Queue", card: Card, args: abi.ExpertsArgs, layout: ExpertLayout, batch: int) -> None:
    """Takes the listed items, each of up to `batch` entries, through their experts."""
    shape, entries = layout.shapes[args.layer], args.max_entries
    items = min(entries, layout.experts + entries // batch)

    def join_halves() -> None:
        if shape.gate != shape.up:
            queue.launch(_common_module(layout), "activate", items, 256, args, shape.down.quantized)

    if batch == 1:
        launch_gate_up(queue, card, args, shape, items)
        join_halves()
        launch_down(queue, card, args, shape, items)
    else:
        launch_gate_up_gemm(queue, args, shape, items, batch)
        join_halves()
        launch_down_gemm(queue, args, shape, items, batch)


def _combine_threads(layout: ExpertLayout) -> int:
    """Each needs registers for four values of every rank."""
    return 1024 if layout.top_k <= 10 else 512


def _common_module(layout: ExpertLayout) -> Module:
    return module(
        "experts", EXPERTS=layout.experts, TOP_K=layout.top_k, COMBINE_THREADS=_combine_threads(layout)
    )
