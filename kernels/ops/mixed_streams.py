"""A residual of four streams that every block mixes (mHC). mixed_streams.h has the formulas."""

from dataclasses import dataclass

from strata.kernels import abi
from strata.kernels.abi import MIXED_STREAMS, STREAM_COEFFICIENTS
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.op import OpType
from strata.kernels.graph.trace import Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.dense import NORM


@dataclass(frozen=True)
class StreamWeights:
    """All float32. With `writes` there are STREAM_COEFFICIENTS logits and three scales; else four and one."""

    matrix: Buffer
    scales: Buffer
    biases: Buffer
    writes: bool = True


def read_streams(
    ops: Trace, x: Rows, weights: StreamWeights, iterations: int, mixing_epsilon: float
) -> tuple[Rows, Buffer | None]:
    """A block's input, and the coefficients that `mix_streams` needs for its output."""
    out, count = ops.rows(x.width // MIXED_STREAMS), STREAM_COEFFICIENTS if weights.writes else MIXED_STREAMS
    coefficients = ops.scratch(4 * STREAM_COEFFICIENTS) if weights.writes else None
    ops.add(
        READ_STREAMS,
        x=x.values,
        matrix=weights.matrix,
        scales=weights.scales,
        biases=weights.biases,
        logits=ops.scratch(4 * ceil(out.width, abi.STREAM_SLICE) * abi.SLICE_SUMS),
        coefficients=coefficients,
        out=out.values,
        width=out.width,
        logit_count=count,
        iterations=iterations,
        epsilon=ops.epsilon,
        mixing_epsilon=mixing_epsilon,
    )
    return out, coefficients


def mix_streams(ops: Trace, x: Rows, added: Rows, coefficients: Buffer) -> None:
    ops.add(MIX_STREAMS, x=x.values, added=added.values, coefficients=coefficients, width=added.width)


def _module(width: int) -> Module:
    return module("mixed_streams", WIDTH=width)


def _launch(cuda: Launcher, mix: abi.MixStreamsArgs, read: abi.ReadStreamsArgs | None) -> None:
    """A mix, and the read that follows it. Either may be missing."""
    kernels, slices = _module(mix.width), ceil(mix.width, abi.STREAM_SLICE)
    grid = (slices, min(cuda.rows, max(8, 6 * cuda.target.processors // slices)))
    cuda.launch(kernels, "mix_and_multiply", grid, 32 * MIXED_STREAMS, mix, read or abi.ReadStreamsArgs())
    if read:
        norm = cuda.take(NORM, lambda norm: not norm.outputs_only and norm.x == read.out)
        grid = (cuda.rows, 1 + bool(read.coefficients))
        cuda.launch(kernels, "read_streams", grid, abi.ROW_THREADS, read, norm or abi.NormArgs())


def _launch_read(cuda: Launcher, args: abi.ReadStreamsArgs) -> None:
    _launch(cuda, abi.MixStreamsArgs(x=args.x, width=args.width), args)


def _launch_mix(cuda: Launcher, args: abi.MixStreamsArgs) -> None:
    _launch(cuda, args, cuda.take(READ_STREAMS, lambda read: read.x == args.x))


READ_STREAMS = OpType(
    name="read_streams",
    args=abi.ReadStreamsArgs,
    modules=lambda args, target: [_module(args.width)],
    launch=_launch_read,
    reference=reference.read_streams,
)
MIX_STREAMS = OpType(
    name="mix_streams",
    args=abi.MixStreamsArgs,
    modules=lambda args, target: [_module(args.width)],
    launch=_launch_mix,
    reference=reference.mix_streams,
)
