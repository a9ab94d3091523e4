"""`strata inspect exchange`: a run's phases of transfers, under each policy of the scheduler."""

from pathlib import Path

import numpy as np

from strata.kernels.abi import SMALL_BATCH_ROWS
from strata.pipeline import InputError
from strata.pipeline.recording import CapturedPhase, Recording
from strata.shm.sizes import size
from strata.tools.inspect.replays import POLICIES, Replay, excess_cells, replay_captured
from strata.tools.report import read_recording
from strata.tools.tables import percent, print_table
from strata.workers.specs import CPU_EXPERTS

_LISTED = 10
_WIDE, _NARROW, _ONE_LINK = f"over {SMALL_BATCH_ROWS} rows", f"up to {SMALL_BATCH_ROWS} rows", "on one link"


def show_exchange(report: Path, number: int | None) -> None:
    recording = read_recording(report)
    phases = recording.phases
    if not phases:
        raise InputError(f"{report} holds no phase: its run moved no expert, and no prompt row to a helper")
    if number is not None and not 0 <= number < len(phases):
        raise InputError(f"--phase is {number}, but the phases are 0 to {len(phases) - 1}")
    replays = replay_captured(phases)
    if number is None:
        show_totals(recording, replays)
        longest = sorted(range(len(phases)), key=lambda index: -replays[index].bound)[:_LISTED]
        _list_phases(longest, phases, replays)
        number = longest[0]
    _show_policies(number, phases[number], replays[number])
    _show_gaps(phases[number], replays[number])


def show_totals(recording: Recording, replays: list[Replay]) -> None:
    kinds: dict[str, list[tuple[CapturedPhase, Replay]]] = {_WIDE: [], _NARROW: [], _ONE_LINK: []}
    for phase, replay in zip(recording.phases, replays, strict=True):
        is_contested = len(replay.phase.sides()) > 2
        kinds[(_WIDE if phase.rows > SMALL_BATCH_ROWS else _NARROW) if is_contested else _ONE_LINK].append(
            (phase, replay)
        )
    lengths, excesses, costs = _measured_lengths(recording), [], []
    for name, pairs in kinds.items():
        if not pairs:
            continue
        same = sum(phase.fingerprint == _fingerprint(replay) for phase, replay in pairs)
        excesses.append((name, len(pairs), same, *excess_cells([replay for _, replay in pairs])))
        timed = [
            (len(phase.transfers), phase.schedule_ns / 1e3, length / 1e3, phase.horizon_ns / 1e3)
            for phase, _ in pairs
            if (length := lengths.get((phase.step, phase.layer)))
        ]
        if timed and name != _ONE_LINK:  # there the scheduler runs only for the recording's sake
            count, spent, length, horizon = np.mean(timed, axis=0)
            shares = (f"{whole:,.0f} ({spent / max(whole, 1e-3):.2%})" for whole in (length, horizon))
            costs.append((name, f"{count:.1f}", f"{spent:.2f}", *shares))
    header = ("phases", "count", "replayed alike", *POLICIES)
    print_table(header, excesses, "Horizon over the lower bound: mean (worst)")
    if costs:
        header = ("phases", "transfers", "scheduling", "plan to last transfer", "horizon at the link's speed")
        print_table(
            header, costs, "The mean phase in the run, in microseconds (with the share of scheduling)"
        )


def _measured_lengths(recording: Recording) -> dict[tuple[int, int], int]:
    """By step and layer. A `cpu` helper's rows have returned when its experts end."""
    starts: dict[tuple[int, int], int] = {}
    ends: dict[tuple[int, int], int] = {}
    for worker in recording.workers:
        is_helper = worker.name != CPU_EXPERTS and not any(span.activity == "step" for span in worker.spans)
        for span in worker.spans:
            key = span.step, span.layer
            if span.activity == "plan":
                starts[key] = span.start_ns
            elif span.activity in ("fetch", "fill") or is_helper:
                ends[key] = max(ends.get(key, 0), span.start_ns + span.duration_ns)
    return {key: max(ends[key] - start, 0) for key, start in starts.items() if key in ends}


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
    print_table(
        ("side", "payload", *POLICIES), rows, "Idle time: before a side's first transfer + in its gaps"
    )


def _fingerprint(replay: Replay, policy: str | None = None) -> str:
    return f"{replay.schedules[policy or replay.chosen].fingerprint:016x}"
