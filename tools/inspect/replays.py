"""Schedules phases under every policy, validates each schedule, and compares it with the lower bound."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from strata.kernels.transfers.checks import check_phase, lower_bound, validate
from strata.kernels.transfers.schedule import PRESSURES, WAVES, Phase, Schedule, schedule
from strata.pipeline.recording import CapturedPhase
from strata.shm.errors import InputError, StrataError

# By name: the policy, and the bytes that a wave takes from a stream.
POLICIES = {name: (name, 1) for name in PRESSURES} | {
    f"waves of {size} MiB": (WAVES, size << 20) for size in (1, 16)
}


@dataclass(frozen=True)
class Replay:
    phase: Phase
    bound: int
    schedules: dict[str, Schedule]
    chosen: str  # the policy that the planner takes

    def excess(self, policy: str | None = None) -> float:
        """By what fraction the schedule takes longer than the lower bound."""
        return self.schedules[policy or self.chosen].horizon / self.bound - 1 if self.bound else 0.0


def replay(phase: Phase) -> Replay:
    check_phase(phase)
    schedules = {name: schedule(phase, *policy) for name, policy in POLICIES.items()}
    for each in schedules.values():
        validate(phase, each.starts)
    chosen = "remaining combined" if phase.has_multicast else "remaining directional"
    return Replay(phase, lower_bound(phase), schedules, chosen)


def replay_captured(phases: Sequence[CapturedPhase]) -> list[Replay]:
    replays = []
    for number, captured in enumerate(phases):
        try:
            if any(
                max([each.source, *each.targets]) >= len(captured.endpoints) for each in captured.transfers
            ):
                raise InputError("a transfer names an endpoint that is not listed")
            replays.append(replay(captured.phase()))
        except StrataError as error:
            raise type(error)(f"phase {number}: {error}") from None
    return replays


def excess_cells(replays: Sequence[Replay]) -> list[str]:
    """For each policy, the mean excess and the worst."""
    excesses = ([each.excess(policy) for each in replays] for policy in POLICIES)
    return [f"{100 * statistics.fmean(each):.1f}% ({100 * max(each):.0f}%)" for each in excesses]
