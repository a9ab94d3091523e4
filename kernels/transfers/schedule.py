"""Phases of transfers, and the native scheduler of scheduler.h. Time is counted in bytes."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi, native

TRANSFER = abi.dtype(abi.Transfer)
_PRIORITIES = {priority.name.lower().replace("_", " "): priority for priority in abi.Priority}
WAVES = "waves"
PRESSURES = tuple(name for name in _PRIORITIES if name != WAVES)


@dataclass(frozen=True)
class Phase:
    transfers: NDArray[Any]  # of TRANSFER
    dependencies: NDArray[np.int32]  # [edges][before, after]

    @property
    def has_multicast(self) -> bool:
        return bool((np.bitwise_count(self.transfers["targets"]) > 1).any())

    def sides(self) -> dict[tuple[int, str], NDArray[np.intp]]:
        """The transfers that hold each side in use: (endpoint, "send" or "receive")."""
        targets, sources = self.transfers["targets"].copy(), self.transfers["source"].copy()
        sources[targets == 0] = -1
        used = int(np.bitwise_or.reduce(targets)) | sum(1 << int(s) for s in np.unique(sources) if s >= 0)
        sides = {}
        for endpoint in range(used.bit_length()):
            sides[endpoint, "send"] = np.flatnonzero(sources == endpoint)
            sides[endpoint, "receive"] = np.flatnonzero(targets & np.uint64(1 << endpoint))
        return {side: members for side, members in sides.items() if len(members)}


@dataclass(frozen=True)
class Schedule:
    starts: NDArray[np.int64]
    horizon: int
    fingerprint: int
    nanoseconds: int  # that the scheduler took


def schedule(phase: Phase, policy: str | None = None, wave_bytes: int = 1) -> Schedule:
    """Without a policy, it is the planner's choice. The phase must have passed `check_phase`."""
    transfers, edges = np.ascontiguousarray(phase.transfers), np.ascontiguousarray(phase.dependencies)
    starts, replayed = np.empty(len(transfers), np.int64), abi.Replayed()
    number = -1 if policy is None else _PRIORITIES[policy]
    lists = (native.address(transfers), len(transfers), native.address(edges), len(edges))
    native.host().schedule_phase(*lists, number, wave_bytes, native.address(starts), ctypes.byref(replayed))
    return Schedule(
        starts, int((starts + transfers["bytes"]).max(initial=0)), replayed.fingerprint, replayed.schedule_ns
    )
