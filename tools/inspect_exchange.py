"""`strata inspect exchange`: a run's phases of transfers, under each policy of the scheduler."""

from pathlib import Path

import numpy as np

from strata.kernels.abi import NARROW_ROWS
from strata.pipeline import InputError
from strata.pipeline.recording import CapturedPhase
from strata.shm.sizes import size
from strata.tools.replays import POLICIES, Replay, excess_cells, replay_captured
from strata.tools.report import read_recording
from strata.tools.tables import percent, print_table

_LISTED = 10


def show_exchange(report: Path, number: int | None) -> None:
    phases = read_recording(report).phases
    if not phases:
        raise InputError(f"{report} holds no phase: its run moved no expert, and no prompt row to a helper")
    if number is not None and not 0 <= number < len(phases):
        raise InputError(f"--phase is {number}, but the phases are 0 to {len(phases) - 1}")
    replays = replay_captured(phases)
    if number is None:
        show_totals(phases, replays)
        longest = sorted(range(len(phases)), key=lambda index: -replays[index].bound)[:_LISTED]
        _list_phases(longest, phases, replays)
        number = longest[0]
    _show_policies(number, phases[number], replays[number])
    _show_gaps(phases[number], replays[number])


def show_totals(phases: list[CapturedPhase], replays: list[Replay]) -> None:
    excesses, costs = [], []
    for name, is_wide in ((f"over {NARROW_ROWS} rows", True), (f"up to {NARROW_ROWS} rows", False)):
        chosen = [index for index, phase in enumerate(phases) if (phase.rows > NARROW_ROWS) == is_wide]
        if not chosen:
            continue
        excesses.append((name, len(chosen), *excess_cells([replays[index] for index in chosen])))
        same = sum(phases[index].fingerprint == _fingerprint(replays[index]) for index in chosen)
        transfers = sum(len(phases[index].transfers) for index in chosen)
        spent = sum(phases[index].schedule_ns for index in chosen)
        horizon = sum(phases[index].horizon_ns for index in chosen)
        means = (f"{total / len(chosen):,.1f}" for total in (transfers, spent / 1e3, horizon / 1e3))
        share = f"{100 * spent / horizon:.2f}%" if horizon else "-"
        costs.append((name, *means, share, f"{same} of {len(chosen)}"))
    print_table(("windows", "phases", *POLICIES), excesses, "Horizon over the lower bound: mean (worst)")
    header = ("windows", "transfers", "scheduling, us", "horizon, us", "share", "same fingerprint in replay")
    print_table(header, costs, "The mean phase in the run, at the link's measured speed")


def _list_phases(numbers: list[int], phases: list[CapturedPhase], replays: list[Replay]) -> None:
    rows = [
        (
            number,
            *(getattr(phases[number], name) for name in ("step", "layer", "rows")),
            len(phases[number].transfers),
            size(replays[number].bound),
            percent(replays[number].excess(), 1),
        )
        for number in numbers
    ]
    header = ("phase", "step", "layer", "rows", "transfers", "lower bound", "over it")
    print_table(header, rows, "The longest phases (--phase N shows any one)")


def _show_policies(number: int, captured: CapturedPhase, replay: Replay) -> None:
    rows = [
        (
            name + " (chosen)" * (name == replay.chosen),
            f"{schedule.horizon:,}",
            f"{replay.bound:,}",
            percent(replay.excess(name), 1),
            _fingerprint(replay, name),
        )
        for name, schedule in replay.schedules.items()
    ]
    title = (
        f"Phase {number}: step {captured.step}, layer {captured.layer}, {captured.rows} rows, "
        f"{len(captured.transfers)} transfers; the run's fingerprint was {captured.fingerprint}. "
        "Times are in bytes."
    )
    print_table(("policy", "horizon", "lower bound", "over it", "fingerprint"), rows, title)


def _show_gaps(captured: CapturedPhase, replay: Replay) -> None:
    rows, sizes = [], replay.phase.transfers["bytes"]
    for (endpoint, side), members in replay.phase.sides().items():
        cells = []
        for schedule in replay.schedules.values():
            starts = np.sort(schedule.starts[members])
            gaps = starts[1:] - np.sort(schedule.starts[members] + sizes[members])[:-1]
            cells.append(" + ".join(size(int(time)) for time in (starts[0], gaps.sum())))
        rows.append((f"{captured.endpoints[endpoint]} {side}s", size(int(sizes[members].sum())), *cells))
    print_table(("side", "payload", *POLICIES), rows, "Idle time: before a side's first transfer + in its gaps")


def _fingerprint(replay: Replay, policy: str | None = None) -> str:
    return f"{replay.schedules[policy or replay.chosen].fingerprint:016x}"
