"""Reads what recording.h keeps in an exchange's segment."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.transfers.schedule import TRANSFER, Phase
from strata.shm.segment import Bytes

ACTIVITIES = (
    *("step", "plan", "await plan", "experts", "await rows", "combine"),
    *("fetch", "fill", "rows in", "rows out", "hand in", "hand on"),
)
STEP_LANE, PRIMARY_LANE, PLANNER_LANE, CPU_LANE, HELPER_LANE = range(5)

_KEPT, _LOG_BYTES = 8192, 1 << 19
_SPAN = np.dtype(
    [("activity", "i2"), ("layer", "i2"), ("step", "u4")]
    + [(name, "i8") for name in ("ready_ns", "start_ns", "end_ns", "amount")]
)
_LANE = np.dtype([("spans", _SPAN, 2 * _KEPT), ("count", "i8", 8)])
_LOG = np.dtype([("bytes", "u1", _LOG_BYTES), ("used", "i8", 8)])
_CAPTURED = np.dtype(
    [(name, "i8") for name in ("step", "layer", "rows", "transfers", "dependencies")]
    + [("schedule_ns", "i8"), ("horizon_ns", "i8"), ("fingerprint", "u8")]
)


def recording_bytes(helpers: int) -> int:
    return 2 * _LOG.itemsize + (HELPER_LANE + max(helpers, 1)) * _LANE.itemsize


def read_lane(memory: Bytes, lane: int) -> tuple[NDArray[Any], range]:
    """Its spans, and the steps that it may have lost some of."""
    start = 2 * _LOG.itemsize + lane * _LANE.itemsize
    spans = memory[start : start + _LANE.itemsize].view(_LANE)["spans"][0].copy()
    lost = range(0)
    if spans["end_ns"][-1]:  # the latest have begun to overwrite each other
        lost = range(int(spans["step"][_KEPT - 1]), int(spans["step"][_KEPT:].min()) + 1)
    return spans[spans["end_ns"] != 0], lost


def read_phases(memory: Bytes) -> Iterator[tuple[dict[str, int], Phase]]:
    """Each with the fields of its CapturedPhase."""
    for log in memory[: 2 * _LOG.itemsize].view(_LOG):
        rest = log["bytes"][: log["used"][0]].copy()
        while len(rest):
            header = dict(
                zip(_CAPTURED.names or (), rest[: _CAPTURED.itemsize].view(_CAPTURED).item(), strict=True)
            )
            sizes = (
                _CAPTURED.itemsize,
                header.pop("transfers") * TRANSFER.itemsize,
                header.pop("dependencies") * 8,
            )
            _, transfers, dependencies, rest = np.split(rest, np.cumsum(sizes))
            yield header, Phase(transfers.view(TRANSFER), dependencies.view(np.int32).reshape(-1, 2))
