"""Compares the transfer scheduler's policies with the lower bound, and times it on ever larger phases."""

import math
import statistics
from pathlib import Path

from strata.kernels.transfers.checks import lower_bound, validate
from strata.kernels.transfers.schedule import schedule
from strata.pipeline.launch import machine
from strata.tools.bench.skewed_phases import skewed_phase
from strata.tools.inspect.exchange import show_totals
from strata.tools.inspect.replays import POLICIES, excess_cells, replay, replay_captured
from strata.tools.report import read_recording
from strata.tools.tables import percent, print_table

_ENDPOINTS = (4, 8, 16, 32, 64)
_TRANSFERS = 32  # for each endpoint
_SKEWS = (0.25, 0.5, 1.0, 1.5)
_SEEDS = 10
_KINDS = {
    "point-to-point": {},
    "a quarter dependent": {"dependent": 0.25},
    "a fifth multicast": {"multicast": 0.2},
}
_TIMED_SKEW = 0.5
_TIMED_TRANSFERS = 300_000  # of each size, in as many different phases as that takes


def run(reports: list[Path], most_transfers: int) -> None:
    captures = [read_recording(report) for report in reports]
    for report, capture in zip(reports, captures, strict=True):
        print(f"{report}: {capture.description}\n")
        show_totals(capture, replay_captured(capture.phases))
    _compare_policies()
    _time_sizes(most_transfers)


def _compare_policies() -> None:
    rows = []
    for kind, options in _KINDS.items():
        for endpoints in _ENDPOINTS:
            cases = enumerate(_SKEWS * _SEEDS)
            phases = (
                skewed_phase(endpoints, _TRANSFERS * endpoints, skew, seed, **options) for seed, skew in cases
            )
            rows.append((kind, endpoints, *excess_cells([replay(phase) for phase in phases])))
    title = (
        f"Horizon over the lower bound: mean (worst) of {len(_SKEWS) * _SEEDS} skewed phases, "
        f"with {_TRANSFERS} transfers an endpoint"
    )
    print_table(("transfers", "endpoints", *POLICIES), rows, title)


def _time_sizes(most_transfers: int) -> None:
    rows = []
    for endpoints in _ENDPOINTS[::2]:
        for count in (10**power for power in range(3, len(str(most_transfers)))):
            times, excess = [], 0.0
            for seed in range(max(1, _TIMED_TRANSFERS // count)):
                phase = skewed_phase(endpoints, count, _TIMED_SKEW, seed)
                result = schedule(phase)
                validate(phase, result.starts)
                times.append(result.nanoseconds)
                excess = max(excess, result.horizon / lower_bound(phase) - 1)
            each_ns = statistics.median(times) / count
            cells = (f"{each_ns * count / 1e6:,.1f}", f"{each_ns:,.0f}", f"{each_ns / math.log2(count):.0f}")
            rows.append((endpoints, f"{count:,}", *cells, percent(excess, 1)))
    header = ("endpoints", "transfers", "ms", "ns / n", "ns / n log2 n", "worst over the bound")
    print_table(header, rows, f"Median scheduling time, on {machine.probe().cpu}")
