"""Reads what recording.h keeps in an exchange's segment."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.transfers.schedule import TRANSFER, Phase
from strata.shm.segment import Bytes

_NAMES = {
    abi.STEP: "step",
    abi.PLANNING: "plan",
    abi.AWAIT_PLAN: "await plan",
    abi.COMPUTING: "experts",
    abi.AWAIT_ROWS: "await rows",
    abi.COMBINING: "combine",
    abi.FETCHING: "fetch",
    abi.FILLING: "fill",
    abi.ROWS_IN: "rows in",
    abi.ROWS_OUT: "rows out",
    abi.HAND_IN: "hand in",
    abi.HAND_ON: "hand on",
}
ACTIVITIES = tuple(_NAMES[activity] for activity in abi.Activity)

_LANE, _LOG, _CAPTURED = map(abi.dtype, (abi.Lane, abi.PhaseLog, abi.CapturedPhase))


def recording_bytes(helpers: int) -> int:
    return 2 * _LOG.itemsize + (int(abi.HELPER_LANE) + max(helpers, 1)) * _LANE.itemsize


def read_lane(memory: Bytes, lane: int) -> tuple[NDArray[Any], range]:
    """Its spans, and the steps whose spans may have been overwritten."""
    start = 2 * _LOG.itemsize + lane * _LANE.itemsize
    spans = memory[start : start + _LANE.itemsize].view(_LANE)["spans"][0].copy()
    lost = range(0)
    if spans["end_ns"][-1]:  # the latest have begun to overwrite each other
        lost = range(int(spans["step"][abi.Lane.KEPT - 1]), int(spans["step"][abi.Lane.KEPT :].min()) + 1)
    return spans[spans["end_ns"] != 0], lost


def read_phases(memory: Bytes) -> Iterator[tuple[dict[str, int], Phase]]:
    """Each with the fields of its CapturedPhase."""
    for log in memory[: 2 * _LOG.itemsize].view(_LOG):
        rest = log["bytes"][: log["used"]].copy()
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
