"""Ops with recurrent state. A draft leaves it alone, and is replayed from a journal if accepted."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.kernels import abi
from strata.kernels.abi import MAX_DRAFTS, TAPS, ConvolveArgs, DeltaArgs
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Rows, Trace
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


@dataclass(frozen=True)
class Convolved(Rows):
    replayed: Buffer  # the same for accepted drafts


def convolve(
    ops: Trace,
    x: Rows,
    taps: Buffer,
    part: str,
    dilation: int = 1,
    silu: bool = True,
    unit_heads: tuple[int, int] = (0, 0),
) -> Convolved:
    """A causal convolution of each channel. The first `unit_heads` (count, size) are scaled to length 1."""
    out = Convolved(ops.rows(x.width).values, x.width, ops.scratch(4 * x.width, MAX_DRAFTS))
    op = ops.add(
        CONVOLVE,
        x=x.values,
        taps=taps,
        out=out.values,
        history=Buffer(Region.STATES, 4 * (TAPS - 1) * dilation * x.width, part=None if ops.drafts else part),
        journal=None if ops.drafts else Buffer(Region.TABLES, 4 * MAX_DRAFTS * x.width),
        state_stride=Runtime.STATE_STRIDE,
        channels=x.width,
        dilation=dilation,
        silu=silu,
        unit_channels=unit_heads[0] * unit_heads[1],
        head_dim=unit_heads[1],
    )
    if not ops.drafts:
        ops.add_replay(op, x=None, out=out.replayed)
    return out


def delta_rule(
    ops: Trace,
    shape: DeltaNet,
    x: Rows,
    decays: Rows,
    strengths: Rows,
    taps: Buffer,
    rates: Buffer,
    biases: Buffer,
) -> Rows:
    """Convolves queries, keys and values, and runs the gated delta rule over them token by token."""
    mixed = convolve(ops, x, taps, "delta_rule", unit_heads=(2 * shape.key_heads, shape.dim))
    parts = [(mixed, number * shape.key_heads * shape.dim) for number in range(3)]
    return _delta(ops, shape, parts, decays, strengths, rates, biases, bound=0.0)


def channel_delta_rule(
    ops: Trace,
    shape: DeltaNet,
    inputs: Sequence[Rows],
    decays: Rows,
    strengths: Rows,
    taps: Sequence[Buffer],
    rates: Buffer,
    biases: Buffer,
    bound: float,
) -> Rows:
    """The delta rule with a decay for each channel of the key (KDA), whose logarithm is at least `bound`.

    `inputs` are the queries, keys and values, each with its own `taps`.
    """
    assert bound < 0
    unit_heads = [(shape.key_heads, shape.dim)] * 2 + [(0, 0)]
    parts = [
        (convolve(ops, x, own_taps, "delta_rule", unit_heads=unit), 0)
        for x, own_taps, unit in zip(inputs, taps, unit_heads, strict=True)
    ]
    return _delta(ops, shape, parts, decays, strengths, rates, biases, bound)


def _delta(
    ops: Trace,
    shape: DeltaNet,
    parts: list[tuple[Convolved, int]],
    decays: Rows,
    strengths: Rows,
    rates: Buffer,
    biases: Buffer,
    bound: float,
) -> Rows:
    """`parts` are the queries, keys and values: the rows that hold each, and its first column."""

    def columns(replayed: bool) -> dict[str, dict[str, object]]:
        return {
            name: {"rows": x.replayed if replayed else x.values, "first": first, "stride": x.width}
            for name, (x, first) in zip(("queries", "keys", "values"), parts, strict=True)
        }

    out = ops.rows(shape.heads * shape.dim)
    op = ops.add(
        DELTA,
        **columns(replayed=False),
        decays=decays.values,
        strengths=strengths.values,
        rates=rates,
        biases=biases,
        out=out.values,
        matrices=Buffer(Region.STATES, 4 * out.width * shape.dim, part="delta_rule"),
        decay_journal=Buffer(Region.TABLES, 4 * MAX_DRAFTS * decays.width),
        strength_journal=Buffer(Region.TABLES, 4 * MAX_DRAFTS * shape.heads),
        state_stride=Runtime.STATE_STRIDE,
        key_heads=shape.key_heads,
        heads=shape.heads,
        dim=shape.dim,
        decay_bound=bound,
    )
    unused = ops.scratch(4 * out.width, MAX_DRAFTS)
    ops.add_replay(op, **columns(replayed=True), decays=None, strengths=None, out=unused)
    return out


def _launch_convolve(cuda: Launcher, args: ConvolveArgs) -> None:
    grid = (ceil(args.channels, 4 * 128), min(ceil(cuda.rows, abi.CONVOLUTION_TILE), 128), cuda.segments)
    cuda.launch(_CONVOLVE_MODULE, "convolve", grid, 128, args)


def _delta_module(args: DeltaArgs) -> Module:
    return module("delta_rule", DELTA_DIM=args.dim, BY_CHANNEL=args.decay_bound != 0)


def _launch_delta(cuda: Launcher, args: DeltaArgs) -> None:
    grid = (args.dim // abi.DELTA_COLUMNS, args.heads, cuda.segments)
    cuda.launch(_delta_module(args), "delta_rule", grid, abi.DELTA_THREADS, args)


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
    modules=lambda args, target: [_delta_module(args)],
    launch=_launch_delta,
    reference=reference.delta_rule,
)
