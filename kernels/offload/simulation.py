"""Runs a planner whose store is simulated; see simulation.h."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi, native
from strata.kernels.offload.exchange import WHOLE_CACHE
from strata.kernels.offload.planner import Planner


def replay(planner: Planner, ids: NDArray[np.int16], rows: list[int], advances: list[int]) -> abi.Replay:
    """Plans recorded steps. ids: [step][layer][rows[step] * top_k], flat."""
    totals, steps = abi.Replay(), np.array([rows, advances], np.int32)
    layers = ids.size // (sum(rows) * planner.layout.top_k)
    arrays = map(native.address, (ids, *steps))
    native.host().simulate_steps(planner.handle, *arrays, len(rows), layers, ctypes.byref(totals))
    return totals


def plan_layer(
    planner: Planner,
    layer: int,
    ids: NDArray[np.int16],
    predictions: Mapping[int, int] | None = None,
    trunk_ns: int = 0,
    cache: range = range(WHOLE_CACHE),
    advance: int = 1,
) -> tuple[abi.Plan, list[int]] | None:
    """The plan and its entries, or None if an id is out of range.

    ids: [rows][top_k]. predictions: rows by expert of the next layer. cache: the bytes that experts may use.
    """
    mailbox, plan, entries = _aligned(abi.Mailbox), _aligned(abi.Plan), np.empty(ids.size, np.int32)
    mailbox.rows, mailbox.trunk_ns, mailbox.predictions = len(ids), trunk_ns, len(predictions or {})
    mailbox.prediction[: mailbox.predictions] = list((predictions or {}).items())
    step = (ctypes.byref(mailbox), advance, cache.start, cache.stop)
    lacking = native.host().simulate_layer(
        planner.handle, layer, native.address(ids), *step, ctypes.byref(plan), native.address(entries)
    )
    return None if lacking < 0 else (plan, entries.tolist())


def _aligned(struct: Any) -> Any:
    """ctypes knows nothing of alignas."""
    memory = np.zeros(ctypes.sizeof(struct) + 64, np.uint8)
    return struct.from_buffer(memory, -native.address(memory) % 64)
