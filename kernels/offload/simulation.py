"""Runs a planner whose store is simulated; see simulation.h."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi, native
from strata.kernels.graph.waves import NO_WAVES, Waves
from strata.kernels.offload.exchange import WHOLE_CACHE
from strata.kernels.offload.planner import Planner


def replay(planner: Planner, ids: NDArray[np.int16], rows: list[int], advances: list[int]) -> abi.Replay:
    """Plans recorded steps. ids: [step][layer][rows[step] * top_k], flat."""
    totals, steps = abi.Replay(), np.array([rows, advances], np.int32)
    layers = ids.size // (sum(rows) * planner.layout.top_k)
    arrays = map(native.address, (ids, *steps))
    native.host().simulate_steps(planner.handle, *arrays, len(rows), layers, ctypes.byref(totals))
    return totals


def start_step(
    planner: Planner, rows: int, advance: int = 1, cache: range = range(WHOLE_CACHE), waves: Waves = NO_WAVES
) -> None:
    """cache: the bytes that experts may use."""
    step = (rows, advance, cache.start, cache.stop, ctypes.byref(waves.native()))
    native.host().simulate_step_start(planner.handle, *step)


def plan_layer(
    planner: Planner,
    layer: int,
    ids: NDArray[np.int16],
    predictions: Sequence[tuple[int, int, int]] = (),
    warmed_bytes: int = 0,
    **posted: int,
) -> tuple[abi.Plan, list[int], list[int]] | None:
    """The plan, its entries and the experts of its hint, or None if an id is out of range.

    ids: [rows][top_k]. predictions: the fields of each Prediction. posted: further fields of the Mailbox.
    """
    mailbox, plan, hint = map(_aligned, (abi.Mailbox, abi.Plan, abi.Hint))
    for name, value in ({"rows": len(ids), "predictions": len(predictions), "waits": 1} | posted).items():
        setattr(mailbox, name, value)
    mailbox.prediction[: mailbox.predictions] = list(predictions)
    entries = np.empty(ids.size, np.int32)
    inputs = (native.address(ids), ctypes.byref(mailbox), warmed_bytes)
    outputs = (ctypes.byref(plan), native.address(entries), ctypes.byref(hint))
    lacking = native.host().simulate_layer(planner.handle, layer, *inputs, *outputs)
    return None if lacking < 0 else (plan, entries.tolist(), hint.expert[: hint.count])


def _aligned(struct: Any) -> Any:
    """ctypes knows nothing of alignas."""
    memory = np.zeros(ctypes.sizeof(struct) + 64, np.uint8)
    return struct.from_buffer(memory, -native.address(memory) % 64)
