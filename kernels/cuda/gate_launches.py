"""The launches that make a gate's logits; trunk.cu and gate_gemm.cu have the kernels."""

from strata.kernels.abi import GATE_TILE, GATE_WARPS, ROW_THREADS, SPAN, GateArgs, NormArgs
from strata.kernels.cuda.gemv_sizing import fits_card
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target, module, trunk_module
from strata.kernels.cuda.sizing import ceil

_MOST_LOGITS = 8  # of a block of gate_small


def fits_shared(cuda: Launcher, width: int) -> bool:
    """Whether a row of floats and its gain fit into a block's shared memory."""
    return fits_card(8 * width, cuda.target.architecture)


def gate_modules(args: GateArgs, target: Target) -> list[Module]:
    return [trunk_module(target), *([_gemm_module(args)] if args.router[0].matrix else [])]


def launch_routers(cuda: Launcher, args: GateArgs) -> None:
    """In a large batch it chooses the experts too. In a small one, the experts' first kernel does."""
    kernels, rows = trunk_module(cuda.target), cuda.rows
    if args.router[0].matrix and cuda.small and fits_shared(cuda, args.width):
        _launch_small(cuda, args, NormArgs())
    elif args.router[0].matrix:
        grid = (ceil(args.experts, GATE_WARPS * GATE_TILE), ceil(rows, GATE_TILE), args.routers)
        cuda.launch(_gemm_module(args), "gate_gemm", grid, 32 * GATE_WARPS, args)
    if not cuda.small:
        cuda.launch(kernels, "gate_choose", (ceil(rows, 4), args.routers), 128, args)


def launch_with_routers(cuda: Launcher, norm: NormArgs) -> bool:
    """Launches a norm together with the logits of the gate that follows, if one kernel can do both."""
    if not isinstance(args := cuda.next_args, GateArgs):
        return False
    own = args.router[0]
    is_plain = not norm.accumulate and not norm.outputs_only and norm.epsilon == args.epsilon
    if not (
        is_plain and cuda.small and own.matrix and own.x == norm.values and fits_shared(cuda, args.width)
    ):
        return False
    fused = GateArgs.from_buffer_copy(args)
    readers = [router for router in fused.router[: args.routers] if router.x == norm.values]
    if any(router.gain for router in readers):
        return False
    for router in readers:
        router.x, router.gain = norm.x, norm.gain
    _launch_small(cuda, fused, norm)
    own.matrix = None  # so the gate goes on as if a matmul had made the logits
    return True


def _launch_small(cuda: Launcher, args: GateArgs, norm: NormArgs) -> None:
    copies = cuda.rows * args.routers
    logits = min(ceil(args.experts, max(cuda.target.processors // copies - 1, 1)), _MOST_LOGITS)
    grid = (ceil(args.experts, logits) + bool(norm.x), cuda.rows, args.routers)
    threads = min(32 * max(logits, ceil(args.width, SPAN)), ROW_THREADS)
    cuda.main.launch(
        trunk_module(cuda.target),
        "gate_small",
        grid,
        threads,
        args,
        norm,
        logits,
        shared_bytes=8 * args.width,
    )


def _gemm_module(args: GateArgs) -> Module:
    return module("gate_gemm", EXPERTS=args.experts, WIDTH=args.width)
