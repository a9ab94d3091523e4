"""A residual of several streams. Each write waits for the next read, so that the two are one op."""

from typing import Any

from strata.kernels import abi
from strata.kernels.abi import AgreementArgs, StreamsArgs
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, module
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.op import OpType
from strata.kernels.graph.trace import Operand, Rows, Trace
from strata.kernels.ops import reference


class Streams:
    def __init__(self, ops: Trace, count: int, width: int, rows: Rows | None = None) -> None:
        """Without `rows`, they start at zero."""
        self.count, self.width = count, width
        self._ops = ops
        self._rows = rows or ops.rows(count * width)
        self._empty = rows is None
        self._write: dict[str, Any] = {}

    @property
    def rows(self) -> Rows:
        if self._write:
            self._apply()
        return self._rows

    def add(self, added: Rows, weights: Rows | None = None, input_scale: float = 1, scale: float = 1) -> None:
        """Each stream gains scale * sigmoid(weight * input_scale) times `added`, or its own part of that."""
        if self._write:
            self._apply()
        self._write = {
            "added": added.values,
            "added_streams": added.width // self.width,
            "weights": weights and weights.values,
            "replaces": self._empty,
            "input_scale": input_scale,
            "weight_scale": scale,
        }
        self._empty = False

    def norm(self, gain: Buffer) -> Operand:
        """The RMS norm of each stream."""
        out = self._ops.operand(self._rows.width)
        self._ops.add(STREAMS, **self._take_norm(gain, out))
        return out

    def fused_norm(self, gain: Buffer, out: Operand) -> dict[str, Any]:
        """The same, for an op that includes StreamsArgs. The caller must record that op next.

        That op is left only a write that adds one row to every stream, and none if it skips rows.
        """
        if self._write and (out.outputs_only or self._write["added_streams"] > 1):
            self._apply()
        return self._take_norm(gain, out)

    def agreement(self, first: Rows, second: Rows) -> Rows:
        """For each stream, the signed square root of the two's scaled dot product."""
        out = self._ops.rows(self.count)
        self._ops.add(
            AGREEMENT, a=first.values, b=second.values, out=out.values, width=self.width, streams=self.count
        )
        return out

    def _apply(self) -> None:
        self._ops.add(STREAMS, **self._take_write())

    def _take_norm(self, gain: Buffer, out: Operand) -> dict[str, Any]:
        norm = {"gain": gain, "values": out.values, "blocks": out.blocks, "outputs_only": out.outputs_only}
        return self._take_write() | norm

    def _take_write(self) -> dict[str, Any]:
        write, self._write = self._write, {}
        shape = {"width": self.width, "streams": self.count, "epsilon": self._ops.epsilon}
        return {"x": self._rows.values, **shape, **write}


def _module(args: StreamsArgs | AgreementArgs) -> Module:
    return module("streams", STREAMS=args.streams, WIDTH=args.width)


def _launch_streams(cuda: Launcher, args: StreamsArgs) -> None:
    cuda.launch(_module(args), "write_streams", (cuda.rows_of(args), args.streams), abi.ROW_THREADS, args)


def _launch_agreement(cuda: Launcher, args: AgreementArgs) -> None:
    cuda.launch(_module(args), "agreement", (cuda.rows, args.streams), abi.ROW_THREADS, args)


STREAMS = OpType(
    name="streams",
    args=StreamsArgs,
    modules=lambda args, target: [_module(args)],
    launch=_launch_streams,
    reference=reference.write_streams,
)
AGREEMENT = OpType(
    name="agreement",
    args=AgreementArgs,
    modules=lambda args, target: [_module(args)],
    launch=_launch_agreement,
    reference=reference.agreement,
)
