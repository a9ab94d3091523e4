"""Asks for the next layer's first weights in L2, while the GPU waits for this layer's missing experts.

The trunk's weights lie in the order of their ops, so those are the bytes after the last matrix that was read.
"""

import itertools
from collections.abc import Iterable
from ctypes import c_void_p
from typing import Any

from strata.kernels.abi import GateArgs, MatmulArgs
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import trunk_module
from strata.kernels.graph.op import Role
from strata.kernels.quant.formats import FORMATS_BY_ID

_L2_SHARE = 3  # a third of L2: on some cards each half of it keeps a copy of its own
_PROCESSOR_BYTES = 128 << 10  # a processor's other loads wait while it asks, for 2 us with so many


def later_weights(cuda: Launcher) -> range:
    """The addresses, when the waiting ops are a shared expert, the routed ones, and the next layer."""
    ops = iter(cuda.waiting)
    start = _end_of(args for _, args in itertools.takewhile(lambda op: op[0].role is not Role.EXPERTS, ops))
    end = _end_of(itertools.takewhile(lambda args: not isinstance(args, GateArgs), (args for _, args in ops)))
    room = min(cuda.target.l2_bytes // _L2_SHARE, cuda.target.processors * _PROCESSOR_BYTES)
    return range(start, min(end, start + room) if start else 0)


def launch_prefetch(cuda: Launcher, weights: range) -> None:
    if weights:
        arguments = (c_void_p(weights.start), len(weights))
        cuda.main.launch(
            trunk_module(cuda.target), "prefetch_weights", cuda.target.processors, 64, *arguments
        )


def _end_of(ops: Iterable[Any]) -> int:
    """Of the ops' matrices, or 0 if they have none."""
    ends = (
        matrix.tiles + FORMATS_BY_ID[matrix.type].tiled_bytes(matrix.rows, args.columns)
        for args in ops
        if isinstance(args, MatmulArgs)
        for matrix in args.matrix[: args.matrices]
    )
    return max(ends, default=0)
