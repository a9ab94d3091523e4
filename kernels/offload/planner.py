"""The native planner of planner.h."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.abi import CacheTables, HelperQueue, Plan, Policy, Replay, Served
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.offload.exchange import Exchange
from strata.shm import segment
from strata.shm.segment import Bytes


class Planner:
    """Its arrays are indexed by key. `policy` may be changed between steps."""

    def __init__(
        self,
        layout: ExpertLayout,
        staging_offset: int,
        offsets: NDArray[np.int64],
        heat: NDArray[np.float64],
        policy: Policy,
        helper_offsets: Sequence[NDArray[np.int64]] = (),
        helper_queues: Bytes | None = None,
    ) -> None:
        """`helper_queues` are the helpers' in the exchange. Without them, nobody hears of the plans."""
        self.policy = policy
        self.offsets = offsets.copy()
        self.helper_offsets = np.array(helper_offsets, np.int64)  # [helper][key]
        self.helper_queues = (
            segment.private(len(helper_offsets) * ctypes.sizeof(HelperQueue))
            if helper_queues is None
            else helper_queues
        )
        self.heat = heat.copy()
        self.elsewhere = np.zeros(len(offsets), np.uint8)
        self.uses = np.zeros(len(offsets))
        self._layers = layout.native_layers()
        self._top_k = layout.top_k
        tables = CacheTables(
            ctypes.addressof(self._layers),
            offset=native.address(self.offsets),
            elsewhere=native.address(self.elsewhere),
            helper_offset=native.address(self.helper_offsets),
            helper_queues=native.address(self.helper_queues),
            heat=native.address(self.heat),
            uses=native.address(self.uses),
            staging_offset=staging_offset,
            staging_stride=layout.largest_blob,
            staging_slots=layout.staging_bytes // layout.largest_blob,
            layers=layout.layers,
            experts=layout.experts,
            top_k=layout.top_k,
            helpers=len(helper_offsets),
        )
        self._host = native.host()
        self.handle = self._host.planner_create(ctypes.byref(tables), ctypes.byref(policy))
        weakref.finalize(self, self._host.planner_destroy, self.handle)

    def plan(
        self,
        layer: int,
        ids: NDArray[np.int16],
        predictions: Mapping[int, int] | None = None,
        trunk_ns: int = 0,
        loan_bytes: int = 0,
    ) -> tuple[Plan, list[int]] | None:
        """The plan and its entries, or None if an id is out of range.

        ids: [rows][top_k]. predictions: rows by expert of the next layer.
        """
        predicted = np.array(list((predictions or {}).items()), np.uint16)
        memory = np.zeros(ctypes.sizeof(Plan) + 32, np.uint8)
        plan = Plan.from_buffer(memory.data, -native.address(memory) % 32)
        entries = np.empty(ids.size, np.int32)
        batch = (layer, native.address(ids), len(ids), native.address(predicted), len(predicted))
        lacking = self._host.planner_plan(
            self.handle, *batch, trunk_ns, loan_bytes, ctypes.byref(plan), native.address(entries)
        )
        return None if lacking < 0 else (plan, entries.tolist())

    def replay(self, ids: NDArray[np.int16], rows: list[int], advances: list[int]) -> Replay:
        """Plans recorded steps. ids: [step][layer][rows[step] * top_k], flat."""
        totals, steps = Replay(), np.array([rows, advances], np.int32)
        layers = ids.size // (sum(rows) * self._top_k)
        self._host.planner_replay(
            self.handle,
            native.address(ids),
            *map(native.address, steps),
            len(rows),
            layers,
            ctypes.byref(totals),
        )
        return totals


class PlanServer:
    """Plans for every stage, from one thread."""

    def __init__(self, stages: list[tuple[Planner, Exchange]]) -> None:
        self._stages = stages
        self._served = (Served * len(stages))(
            *(
                Served(planner.handle, ctypes.addressof(exchange.pointer.contents), -1)
                for planner, exchange in stages
            )
        )
        self._serve = native.host().planner_serve

    def serve(self, spin_ns: int, idle_ns: int) -> bool:
        """Goes on until some stage has finished a step. Returns False if none starts in time."""
        busy = self._serve(self._served, len(self._served), spin_ns, idle_ns)
        for _, exchange in self._stages:
            exchange.check()
        return bool(busy)
