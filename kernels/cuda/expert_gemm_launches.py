"""The launches of expert_gemm.cu."""

from typing import TYPE_CHECKING

from strata.kernels.abi import ExpertsArgs
from strata.kernels.cuda.modules import Module, module
from strata.kernels.cuda.sizing import GEMM_BLOCK, gemm_grid
from strata.kernels.graph.expert_layout import ExpertShape

if TYPE_CHECKING:
    from strata.kernels.cuda.queue import Queue


def gemm_modules(shape: ExpertShape, item_rows: int) -> list[Module]:
    """In the order of their launches."""
    halves = [(shape.gate, "HALF"), (shape.up, "HALF")]
    steps = [*([(shape.gate, "GATE_UP")] if shape.gate == shape.up else halves), (shape.down, "DOWN")]
    return [
        module(
            "expert_gemm",
            (kind,),
            FORMAT=kind.name,
            KIND=step,
            EPILOGUE=shape.has_epilogue,
            GEMM_ROWS=item_rows,
        )
        for kind, step in steps
    ]


def launch_gate_up_gemm(
    queue: "Queue", args: ExpertsArgs, shape: ExpertShape, items: int, item_rows: int
) -> None:
    """If gate and up differ in type, `activate` must follow."""
    modules, threads = gemm_modules(shape, item_rows)[:-1], GEMM_BLOCK.threads
    if shape.gate == shape.up:
        grid = gemm_grid(GEMM_BLOCK.parts(2 * shape.width), items)
        queue.launch(modules[0], "gate_up_gemm", grid, threads, args, shape.down.quantized)
    else:
        grid = gemm_grid(GEMM_BLOCK.parts(shape.width), items)
        for is_up, half in enumerate(modules):
            queue.launch(half, "half_gemm", grid, threads, args, shape.down_offset, is_up)


def launch_down_gemm(
    queue: "Queue", args: ExpertsArgs, shape: ExpertShape, items: int, item_rows: int
) -> None:
    kernels, grid = gemm_modules(shape, item_rows)[-1], gemm_grid(GEMM_BLOCK.parts(shape.hidden), items)
    queue.launch(kernels, "down_gemm", grid, GEMM_BLOCK.threads, args, shape.down_offset)
