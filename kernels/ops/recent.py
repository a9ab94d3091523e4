"""Ops over a sequence's last few rows, which each slot keeps in a ring; see recent.h."""

from typing import Any

from strata.kernels import abi
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.kv_layout import RecentLayout
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Rows, Trace
from strata.kernels.ops import reference

_MODULE = module("recent")


class Recent:
    """The rings of one layer. Call `save` after the last op that reads them."""

    def __init__(self, ops: Trace) -> None:
        self._ops = ops
        self._parts: list[dict[str, Any]] = []

    def keep(self, rows: Buffer, row_bytes: int, span: int, part: str) -> dict[str, Any]:
        """The struct RecentRows, for an op that reads so many positions, a row's own included."""
        layout = RecentLayout(span)
        ring = Buffer(
            Region.STATES, layout.rows * row_bytes, part=None if self._ops.drafts else part, layout=layout
        )
        self._parts.append(
            {
                "rows": rows,
                "ring": ring,
                "slot_stride": Runtime.STATE_STRIDE,
                "size": layout.rows,
                "row_bytes": row_bytes,
            }
        )
        return self._parts[-1]

    def compress(
        self, values: Rows, gates: Rows, place_bias: Buffer, ratio: int, part: str, overlaps: bool = False
    ) -> Rows:
        """Pools each group of `ratio` positions; see CompressArgs. The result is in the group's last row."""
        pooled, span = self._ops.rows(values.width >> overlaps), ratio << overlaps
        self._ops.add(
            COMPRESS,
            values=self.keep(values.values, 4 * values.width, span, part),
            gates=self.keep(gates.values, 4 * gates.width, span, part),
            place_bias=place_bias,
            pooled=pooled.values,
            dim=pooled.width,
            ratio=ratio,
            overlaps=overlaps,
        )
        return pooled

    def save(self) -> None:
        self._ops.add(SAVE_RECENT, part=self._parts, parts=len(self._parts))


def _launch_compress(cuda: Launcher, args: abi.CompressArgs) -> None:
    second = cuda.take(COMPRESS, lambda other: other.dim <= args.dim) if cuda.small else None
    grid = (cuda.rows, ceil(args.dim, 128), 2 if second else 1)
    cuda.launch(_MODULE, "compress", grid, 128, args, second or args, int(cuda.small))


def _launch_save(cuda: Launcher, args: abi.SaveRecentArgs) -> None:
    if not cuda.small:  # see SaveRecentArgs
        cuda.launch(_MODULE, "save_recent", (cuda.rows, args.parts), 128, args)


COMPRESS = OpType(
    name="compress",
    args=abi.CompressArgs,
    modules=lambda args, target: [_MODULE],
    launch=_launch_compress,
    reference=reference.compress,
)
SAVE_RECENT = OpType(
    name="save_recent",
    args=abi.SaveRecentArgs,
    modules=lambda args, target: [_MODULE],
    launch=_launch_save,
    reference=reference.gather,
)
