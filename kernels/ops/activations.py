"""Elementwise activations and gates. One kernel serves them all; ActivateArgs has its formula."""

from typing import Any

from strata.kernels import abi
from strata.kernels.cuda.gemv_launches import launch_as_prologue
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.op import OpType
from strata.kernels.graph.trace import Operand, Rows, Trace
from strata.kernels.ops import reference

ELEMENTWISE_MODULE = module("elementwise")


def quantize(ops: Trace, x: Rows) -> Operand:
    """x itself, in the form that a matmul takes."""
    return _activate(ops, x, y=x.values)


def swiglu(ops: Trace, gate: Rows, up: Rows, row_gate: Rows | None = None, limit: float = 0.0) -> Operand:
    """silu(gate) * up. `row_gate` has one number for each row, whose sigmoid scales that row.

    A `limit` clamps the gate to at most that, and up to within plus or minus that.
    """
    return _activate(
        ops, gate, x=gate.values, y=up.values, silu=True, row_gate=row_gate and row_gate.values, limit=limit
    )


def geglu(ops: Trace, gate: Rows, up: Rows, row_gate: Rows | None = None, limit: float = 0.0) -> Operand:
    """Like `swiglu`, with GELU's tanh form."""
    return _activate(
        ops, gate, x=gate.values, y=up.values, gelu=True, row_gate=row_gate and row_gate.values, limit=limit
    )


def sigmoid_gate(ops: Trace, gate: Rows, x: Rows) -> Operand:
    """sigmoid(gate) * x"""
    return _activate(ops, x, x=gate.values, y=x.values)


def stream_mean(ops: Trace, x: Rows, streams: int) -> Operand:
    return _activate(ops, x, streams, y=x.values)


def _activate(ops: Trace, like: Rows, streams: int = 1, /, **fields: Any) -> Operand:
    out = ops.operand(like.width // streams, like.outputs_only)
    ops.add(
        ACTIVATE,
        values=out.values,
        blocks=out.blocks,
        width=out.width,
        streams=streams,
        outputs_only=out.outputs_only,
        **fields,
    )
    return out


def _launch(cuda: Launcher, args: abi.ActivateArgs) -> None:
    if launch_as_prologue(cuda, args):
        return
    grid = (cuda.rows_of(args), ceil(args.width, 4 * 128))
    cuda.launch(ELEMENTWISE_MODULE, "activate_rows", grid, 128, args)


ACTIVATE = OpType(
    name="activate",
    args=abi.ActivateArgs,
    modules=lambda args, target: [ELEMENTWISE_MODULE],
    launch=_launch,
    reference=reference.activate,
)
