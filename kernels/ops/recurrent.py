"""Ops with recurrent state. A draft leaves it alone, and is replayed from a journal if accepted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import MAX_DRAFTS, TAPS, ConvolveArgs, DeltaArgs
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Operand, Rows, Trace
from strata.kernels.ops import reference

_CONVOLVE_MODULE = module("convolve")


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    key_heads: int
    heads: int
    dim: int

    @property
    def channels(self) -> int:
        """Queries, keys and values."""
        return (2 * self.key_heads + self.heads) * self.dim


@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    """See DeltaArgs. With a `decay_bound` each channel of the key has its own decay (KDA)."""

    taps: Sequence[Buffer]  # of each input
    rates: Buffer
    biases: Buffer
    gain: Buffer
    silu_gate: bool = False
    decay_bound: float = 0.0


def convolve(ops: Trace, x: Rows, taps: Buffer, part: str, dilation: int = 1, silu: bool = True) -> Rows:
    """A causal convolution of each channel."""
    fields = _convolution(ops, x, taps, part, dilation=dilation, silu=silu)
    op = ops.add(CONVOLVE, **fields)
    if not ops.drafts:
        ops.add_replay(op, **_replayed(ops, fields))
    return Rows(fields["out"], x.width)


def delta_rule(
    ops: Trace,
    shape: DeltaNet,
    inputs: Sequence[Rows],
    decays: Rows,
    strengths: Rows,
    gates: Rows,
    weights: DeltaWeights,
) -> Operand:
    """Convolves queries, keys and values, runs the gated delta rule token by token, and norms each head.

    `inputs` are those three, or the rows that hold them side by side.
    """
    keys = shape.key_heads * shape.dim
    apart = len(inputs) == 3
    convolutions = [
        _convolution(ops, x, taps, "delta_rule", unit_channels=unit, head_dim=shape.dim)
        for x, taps, unit in zip(inputs, weights.taps, (keys, keys, 0) if apart else (2 * keys,), strict=True)
    ]

    def convolved(all_fields: list[dict[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {"convolution": all_fields, "convolutions": len(all_fields)}
        for number, name in enumerate(("queries", "keys", "values")):
            own, first = (all_fields[number], 0) if apart else (all_fields[0], number * keys)
            values[name] = {"rows": own["out"], "first": first, "stride": own["channels"]}
        return values

    out = ops.operand(shape.heads * shape.dim)
    op = ops.add(
        DELTA,
        **convolved(convolutions),
        decays=decays.values,
        strengths=strengths.values,
        rates=weights.rates,
        biases=weights.biases,
        gates=gates.values,
        gain=weights.gain,
        out=out.values,
        blocks=out.blocks,
        arrivals=Buffer(Region.TABLES, 4 * abi.FUSED_DELTA_ROWS * shape.key_heads),
        matrices=Buffer(Region.STATES, 4 * out.width * shape.dim, part="delta_rule"),
        decay_journal=Buffer(Region.TABLES, 4 * MAX_DRAFTS * decays.width),
        strength_journal=Buffer(Region.TABLES, 4 * MAX_DRAFTS * shape.heads),
        state_stride=Runtime.STATE_STRIDE,
        key_heads=shape.key_heads,
        heads=shape.heads,
        dim=shape.dim,
        silu=weights.silu_gate,
        decay_bound=weights.decay_bound,
        epsilon=ops.epsilon,
    )
    replays = convolved([fields | _replayed(ops, fields) for fields in convolutions])
    absent = dict.fromkeys(("decays", "strengths", "gates", "blocks"))
    ops.add_replay(op, **replays, **absent, out=ops.scratch(4 * out.width, MAX_DRAFTS))
    return out


def _convolution(
    ops: Trace, x: Rows, taps: Buffer, part: str, dilation: int = 1, silu: bool = True, **unit_heads: int
) -> dict[str, Any]:
    history = Buffer(Region.STATES, 4 * (TAPS - 1) * dilation * x.width, part=None if ops.drafts else part)
    return {
        "x": x.values,
        "taps": taps,
        "out": ops.rows(x.width).values,
        "history": history,
        "journal": None if ops.drafts else Buffer(Region.TABLES, 4 * MAX_DRAFTS * x.width),
        "state_stride": Runtime.STATE_STRIDE,
        "channels": x.width,
        "dilation": dilation,
        "silu": silu,
        **unit_heads,
    }


def _replayed(ops: Trace, convolution: dict[str, Any]) -> dict[str, Any]:
    """The fields that change when accepted drafts are replayed."""
    return {"x": None, "out": ops.scratch(4 * convolution["channels"], MAX_DRAFTS)}


def _launch_convolve(cuda: Launcher, args: ConvolveArgs) -> None:
    grid = (ceil(args.channels, 4 * 128), min(ceil(cuda.rows, abi.CONVOLUTION_TILE), 128), cuda.segments)
    cuda.launch(_CONVOLVE_MODULE, "convolve", grid, 128, args)


def _delta_module(args: DeltaArgs) -> Module:
    return module("delta_rule", DELTA_DIM=args.dim, BY_CHANNEL=args.decay_bound != 0)


def _launch_delta(cuda: Launcher, args: DeltaArgs) -> None:
    kernels = _delta_module(args)
    if cuda.rows <= abi.FUSED_DELTA_ROWS:
        cuda.launch(kernels, "delta_small", (args.heads, cuda.segments), 4 * args.dim, args)
        return
    for convolution in args.convolution[: args.convolutions]:
        _launch_convolve(cuda, convolution)
    grid = (args.dim // abi.DELTA_COLUMNS, args.heads, cuda.segments)
    cuda.launch(kernels, "delta_large", grid, abi.DELTA_THREADS, args)
    if args.gates:
        cuda.launch(kernels, "norm_heads", (cuda.rows, ceil(args.heads * args.dim, 4 * 256)), 256, args)


CONVOLVE = OpType(
    name="convolve",
    args=ConvolveArgs,
    modules=lambda args, target: [_CONVOLVE_MODULE],
    launch=_launch_convolve,
    reference=reference.convolve,
)
DELTA = OpType(
    name="delta",
    args=DeltaArgs,
    modules=lambda args, target: [_CONVOLVE_MODULE, _delta_module(args)],
    launch=_launch_delta,
    reference=reference.delta_rule,
)
