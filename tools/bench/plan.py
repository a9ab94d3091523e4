"""Times the planner's critical path: from a post to its published plan."""

import statistics

import numpy as np

from strata.kernels.graph.expert_layout import ExpertLayout, ExpertShape
from strata.kernels.offload.simulation import replay
from strata.kernels.quant.formats import Q4_K
from strata.pipeline.launch import machine
from strata.tools.tables import percent, print_table
from strata.workers.planner.placement import simulated_planner

_LAYERS, _EXPERTS, _TOP_K, _CACHED = 48, 512, 10, 0.7
_ROWS = (1, 3, 6, 12, 24, 48, 96, 384)
_STEPS, _REPEATS = 20, 9


def run() -> None:
    layout = ExpertLayout(_EXPERTS, _TOP_K, [ExpertShape(Q4_K, Q4_K, 2560, 768)] * _LAYERS)
    generator = np.random.default_rng(0)
    lines = []
    for rows in _ROWS:
        planner = simulated_planner(layout, int(_CACHED * layout.total_bytes), pcie_share=None)
        windows, replays = _STEPS * _LAYERS, []
        for _ in range(_REPEATS):
            order = generator.permutation(_EXPERTS).astype(np.int16)
            starts, strides = generator.integers(_EXPERTS, size=(2, windows * rows, 1))
            ids = order[(starts + (strides | 1) * np.arange(_TOP_K)) % _EXPERTS]  # distinct within a row
            replays.append(replay(planner, ids.ravel(), [rows] * _STEPS, [1] * _STEPS))
        plan_ns = statistics.median(each.plan_ns for each in replays) / windows
        settle_ns = statistics.median(each.settle_ns for each in replays) / windows
        hits = percent(replays[-1].lookups[0], sum(replays[-1].lookups))
        lines.append(
            (
                f"{rows} x {_TOP_K}",
                f"{plan_ns:,.0f}",
                f"{plan_ns / rows / _TOP_K:.1f}",
                f"{settle_ns:,.0f}",
                hits,
            )
        )
    title = f"{machine.probe().cpu}; {_LAYERS} layers of {_EXPERTS} experts, uniform routing"
    print_table(("window", "plan, ns", "per entry", "bookkeeping after it, ns", "hits"), lines, title)
