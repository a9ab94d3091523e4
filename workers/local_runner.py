"""Runs passes on this process's device, and keeps the planner in step with them."""

import time
from collections.abc import Callable

import numpy as np

from strata.kernels.abi import TIERS
from strata.kernels.cpu.miss_server import PRIMARY_GUEST, Guest
from strata.kernels.graph.program import Pass
from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload.exchange import FETCH_BYTES, FETCH_NS, Exchange, LookupCounts
from strata.kernels.runtime.backend import Backend
from strata.kernels.runtime.handoff import Handoff
from strata.shm.segment import Bytes
from strata.shm.sizes import size
from strata.workers.memory_plan import MemoryPlan
from strata.workers.runner import Storage


class LocalRunner:
    """The Runner of a model on one device. Each stage of a split model has one too."""

    def __init__(
        self,
        backend: Backend,
        exchange: Exchange,
        memory: MemoryPlan,
        cache_bytes: int,
        before: Handoff | None,
    ) -> None:
        """`before` brings the rows of the previous stage."""
        self.program = program = backend.program
        self.backend, self.batch = backend, backend.batch
        self.storage: Storage = backend
        self.after_launch: Callable[[], None] = lambda: None
        self.launched_at = 0.0
        self.exchanges, self.cache_bytes = [exchange], cache_bytes
        self.name = self.description = backend.description
        if not exchange.layout.alone:
            self.description += f" with {size(cache_bytes)} of {size(program.experts.total_bytes)} of experts"
        if program.received or program.sent:
            last_layer = memory.first_layer + program.expert_layers()[-1]
            self.description += f" for layers {memory.first_layer}-{last_layer}"
        self.by_expert = np.zeros((len(program.expert_layers()), program.experts.experts, TIERS), np.int64)
        self._exchange, self._memory, self._before = exchange, memory, before
        self._counters = exchange.counters.data
        self._workspace = Workspace(program, cache_bytes)
        self._expert_layers = {kind: program.expert_layers(kind) for kind in program.passes}
        # Expert lookups for each row: in the earlier stages, and in those and this one together.
        self._earlier_lookups = memory.first_layer * program.experts.top_k
        self._row_lookups = self._earlier_lookups + len(program.expert_layers()) * program.experts.top_k
        self._is_recorded = exchange.layout.recorded
        self._step = 0
        is_guest = memory.run.guests > PRIMARY_GUEST
        self._guest = Guest(exchange, backend.arena, memory.run.isa, PRIMARY_GUEST) if is_guest else None

    def run(
        self,
        kind: Pass,
        rows: int,
        logits_rows: int,
        segments: int,
        advance: int,
        counts: LookupCounts | None = None,
    ) -> LookupCounts | None:
        """See Runner. A step fills in `counts` if they are given."""
        backend, exchange, layers = self.backend, self._exchange, self._expert_layers[kind]
        is_step = kind is Pass.STEP
        if layers:
            self._step = self._step % 0xFFFFFFFF + 1  # never 0, which a fresh doorbell shows
        self.batch.seal(rows, logits_rows, self._step, segments)
        backend.prepare(rows, kind)
        if not kind.has_outputs:
            backend.enqueue()
            return None
        earlier = self._before.take(backend, self.record) if self._before and is_step else None
        start_ns = time.monotonic_ns()
        if layers:
            exchange.start_step(
                self._step,
                advance,
                backend.loan_bytes,
                layers,
                backend.cache_end,
                backend.waves,
            )
        backend.launch()

        # Python is free while the device works, so as much as possible happens here.
        self.launched_at = time.perf_counter()
        self.after_launch()
        if is_step:
            counts = counts or LookupCounts.empty(rows, self._row_lookups)
            own_ids = counts.ids[rows * self._earlier_lookups :]
            count_lookups = exchange.prepare_tally(counts.by_row, self.by_expert, own_ids)

        if self._guest and layers:
            self._guest.work_through(self._step)
        backend.wait()
        if layers:
            exchange.finish_step(self._step)
            if self._is_recorded:
                self.record("step", start_ns, rows)
        if counts:
            count_lookups()  # the next pass overwrites the routing
            if earlier:
                counts.by_row += earlier.by_row
                counts.ids[: len(earlier.ids)] = earlier.ids
            counts.is_counted = True
        return counts

    def drain(self) -> None:
        """The device itself keeps an unfinished pass ahead of all that needs it."""

    def read_logits(self, first: int, count: int) -> Bytes:
        return self.backend.read_logits(first, count)

    def most_rows(self, wanted: int) -> int:
        return self._workspace.most_rows(wanted, self.backend.open_pages)

    def refill_seconds(self, rows: int) -> float:
        evicted = (
            min(self._workspace.loan_bytes(rows, self.backend.open_pages), self.backend.cache_end)
            - self.backend.loan_bytes
        )
        nanoseconds, fetched = self._exchange.counters[[FETCH_NS, FETCH_BYTES]].tolist()
        return max(evicted, 0) * nanoseconds / fetched / 1e9 if fetched else 0.0

    def counters(self) -> bytes:
        return self._counters.tobytes()

    def memory_use(self) -> dict[str, int]:
        needs, lent = self._memory.device_needs(self.cache_bytes), self.cache_bytes - self.backend.cache_end
        return needs | {"KV": needs["KV"] + lent, "expert cache": self.cache_bytes - lent}

    def record(self, activity: str, start_ns: int, amount: int) -> None:
        """Adds an activity that has just ended to the timeline, if the run is recorded."""
        layer = self._exchange.layers[-1] if activity == "hand on" else self._exchange.layers[0]
        self._exchange.record(activity, self._step, layer, start_ns, amount)
