"""Checks phases and schedules. It shares no code with the scheduler."""

import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import MAX_ENDPOINTS
from strata.kernels.transfers.schedule import Phase
from strata.shm.errors import InputError, StrataError

_MOST_BYTES = 2**56  # in a phase, so that no sum of pressures overflows


def check_phase(phase: Phase) -> None:
    """Refuses what the scheduler cannot take."""
    targets, sizes, addresses, sources = (phase.transfers[name] for name in phase.transfers.dtype.names or ())
    _refuse_any((sources < 0) | (sources >= MAX_ENDPOINTS), "has no such source")
    _refuse_any(targets >> sources.astype(np.uint64) & 1 != 0, "goes to its own source")
    _refuse_any((sizes < 0) | ((sizes == 0) & (targets != 0)), "has no bytes")
    _refuse_any((addresses < 0) | (addresses > _MOST_BYTES), "has no such address")
    if sizes.sum(dtype=np.float64) > _MOST_BYTES / 2:
        raise InputError(f"the transfers hold more than {_MOST_BYTES // 2:,} bytes")
    before, after = phase.dependencies.T
    if len(bad := np.flatnonzero((before < 0) | (before >= after) | (after >= len(sizes)))):
        raise InputError(f"dependency {bad[0]} does not lead from one transfer to a later one")


def _refuse_any(is_bad: NDArray[np.bool_], problem: str) -> None:
    if is_bad.any():
        raise InputError(f"transfer {is_bad.argmax()} {problem}")


def validate(phase: Phase, starts: NDArray[np.int64]) -> None:
    """Every byte is sent once, no side does two things at a time, and every dependency is kept."""
    sizes, addresses, sources = (phase.transfers[name] for name in ("bytes", "address", "source"))
    if len(starts) != len(sizes) or (starts < 0).any():
        raise StrataError("the schedule is wrong: a transfer has no start")
    ends = starts + sizes
    before, after = phase.dependencies.T
    if len(early := np.flatnonzero(starts[after] < ends[before])):
        first, second = phase.dependencies[early[0]]
        raise StrataError(f"the schedule is wrong: transfer {second} starts before {first} has ended")
    for (endpoint, side), members in phase.sides().items():
        in_time = members[np.argsort(starts[members], kind="stable")]
        if len(clashes := np.flatnonzero(starts[in_time[1:]] < ends[in_time[:-1]])):
            first, second = in_time[clashes[0] : clashes[0] + 2]
            raise StrataError(
                f"the schedule is wrong: transfers {first} and {second} overlap "
                f"on the {side} side of endpoint {endpoint}"
            )
        if side == "receive":
            in_space = members[np.lexsort((addresses[members], sources[members]))]
            lower, upper = in_space[:-1], in_space[1:]
            twice = (sources[lower] == sources[upper]) & (addresses[upper] < addresses[lower] + sizes[lower])
            if twice.any():
                raise StrataError(
                    f"the schedule is wrong: transfers {lower[twice][0]} and {upper[twice][0]} "
                    f"bring endpoint {endpoint} the same bytes"
                )


def lower_bound(phase: Phase) -> int:
    """No schedule is shorter than the longest chain of dependencies, or than any side's load.

    The load of a set of transfers counts with the shortest chain before any of them, and the shortest after.
    """
    sizes = phase.transfers["bytes"]
    heads, tails = _chains(phase)
    bound = int((heads + sizes + tails).max(initial=0))
    for members in phase.sides().values():
        for waits in (heads, tails):
            latest_first = members[np.argsort(-waits[members], kind="stable")]
            least_head, least_tail = (np.minimum.accumulate(each[latest_first]) for each in (heads, tails))
            bound = max(bound, int((least_head + sizes[latest_first].cumsum() + least_tail).max()))
    return bound


def _chains(phase: Phase) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The longest chain of dependencies before each transfer, and after it."""
    sizes, edges = phase.transfers["bytes"].tolist(), sorted(phase.dependencies.tolist())
    heads, tails = [0] * len(sizes), [0] * len(sizes)
    for before, after in edges:
        heads[after] = max(heads[after], heads[before] + sizes[before])
    for before, after in reversed(edges):
        tails[before] = max(tails[before], sizes[after] + tails[after])
    return np.array(heads, np.int64), np.array(tails, np.int64)
