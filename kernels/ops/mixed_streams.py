"""A residual of four streams that every block mixes (mHC). mixed_streams.h has the formulas."""

from dataclasses import dataclass

from strata.kernels import abi
from strata.kernels.abi import MIXED_STREAMS, STREAM_COEFFICIENTS
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.op import OpType
from strata.kernels.graph.trace import Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.dense import NORM

_MODULE = module("mixed_streams")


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
        logits=ops.scratch(4 * count),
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


def _launch_read(cuda: Launcher, args: abi.ReadStreamsArgs) -> None:
    if cuda.small:
        cuda.launch(_MODULE, "logits_small", (cuda.rows, args.logit_count), abi.ROW_THREADS, args)
    else:
        grid = (ceil(cuda.rows, abi.STREAM_TILE_ROWS), ceil(args.logit_count, abi.STREAM_TILE_LOGITS))
        cuda.launch(_MODULE, "logits_large", grid, abi.ROW_THREADS, args)
    kind, norm = cuda.waiting[0] if cuda.waiting else (None, abi.NormArgs())
    fuses = kind is NORM and not norm.outputs_only and norm.x == args.out
    norm = cuda.waiting.popleft()[1] if fuses else abi.NormArgs()
    cuda.launch(
        _MODULE, "read_streams", (cuda.rows, 1 + bool(args.coefficients)), abi.ROW_THREADS, args, norm
    )


def _launch_mix(cuda: Launcher, args: abi.MixStreamsArgs) -> None:
    cuda.launch(_MODULE, "mix_streams", (cuda.rows, ceil(args.width, 4 * 128)), 128, args)


READ_STREAMS = OpType(
    name="read_streams",
    args=abi.ReadStreamsArgs,
    modules=lambda args, target: [_MODULE],
    launch=_launch_read,
    reference=reference.read_streams,
)
MIX_STREAMS = OpType(
    name="mix_streams",
    args=abi.MixStreamsArgs,
    modules=lambda args, target: [_MODULE],
    launch=_launch_mix,
    reference=reference.mix_streams,
)
