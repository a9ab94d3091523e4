"""The native planner of planner.h."""

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi, native
from strata.kernels.offload.expert_store import ExpertStore

_ANY_ROWS = 2**31 - 1


class Planner:
    """Its arrays are indexed by key. `policy` may be changed between steps."""

    def __init__(
        self,
        store: ExpertStore,
        policy: abi.Policy,
        frequencies: NDArray[np.float64],
        offsets: NDArray[np.int64],
        staging_offset: int | None,
        helper_offsets: Sequence[NDArray[np.int64]] = (),
    ) -> None:
        """Without a `staging_offset` there is no device, and the CPU takes every expert."""
        self.store, self.policy, self.layout = store, policy, store.layout.experts
        self.offsets = offsets.copy()
        self.helper_offsets = np.array(helper_offsets, np.int64)  # [helper][key]
        self.frequencies = frequencies.copy()
        self.uses = np.zeros(len(offsets))
        layout, self._layers = self.layout, self.layout.native_layers()
        tables = abi.CacheTables(
            layer=ctypes.addressof(self._layers),
            store=store.handle,
            offset=native.address(self.offsets),
            helper_offset=native.address(self.helper_offsets),
            helper_queues=store.exchange.view.helper_queues,
            frequency=native.address(self.frequencies),
            uses=native.address(self.uses),
            staging_offset=staging_offset or 0,
            staging_stride=layout.largest_blob,
            staging_slots=0 if staging_offset is None else layout.staging_bytes // layout.largest_blob,
            cpu_rows=store.exchange.layout.sure_rows or _ANY_ROWS,
            layers=layout.layers,
            experts=layout.experts,
            top_k=layout.top_k,
            helpers=len(helper_offsets),
        )
        self.handle = native.host().planner_create(ctypes.byref(tables), ctypes.byref(policy))
        weakref.finalize(self, native.host().planner_destroy, self.handle)


class PlanServer:
    """Plans for every stage, from one thread."""

    def __init__(self, planners: list[Planner], idle_work: tuple[int, int] | tuple[()] = ()) -> None:
        """`idle_work` are the fields of a PlannedStage that make this thread a guest of the CPU tier."""
        self._planners = planners
        self._stages = (abi.PlannedStage * len(planners))(
            *(
                abi.PlannedStage(each.handle, ctypes.addressof(each.store.exchange.view), -1, *idle_work)
                for each in planners
            )
        )
        self._serve = native.host().planner_serve

    def serve(self, spin_ns: int, idle_ns: int) -> bool:
        """Goes on until some stage has finished a step. Returns False if none starts in time."""
        busy = self._serve(self._stages, len(self._stages), spin_ns, idle_ns)
        for planner in self._planners:
            planner.store.exchange.check()
            if not busy:
                planner.store.load_in_background()
        return bool(busy)
