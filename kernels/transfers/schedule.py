"""Phases of transfers, and the native scheduler of host/scheduler.h. Time is counted in bytes."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native

MAX_ENDPOINTS = 64
TRANSFER = np.dtype([("targets", "u8"), ("bytes", "i8"), ("address", "i8"), ("source", "i8")])
# In the order of scheduler.h.
PRESSURES = ("static combined", "static directional", "remaining combined", "remaining directional")
WAVES = "waves"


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
    starts, replayed = np.empty(len(transfers), np.int64), (ctypes.c_uint64 * 2)()
    number = -1 if policy is None else (*PRESSURES, WAVES).index(policy)
    lists = (native.address(transfers), len(transfers), native.address(edges), len(edges))
    native.host().schedule_phase(*lists, number, wave_bytes, native.address(starts), replayed)
    return Schedule(starts, int((starts + transfers["bytes"]).max(initial=0)), *replayed)
