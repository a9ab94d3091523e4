"""The segment of exchange.h: its layout, its counters and its faults."""

import ctypes
import functools
import itertools
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi, native
from strata.kernels.abi import TIERS
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.graph.waves import NO_WAVES, Waves
from strata.kernels.profiler.recording import ACTIVITIES, recording_bytes
from strata.shm.errors import StrataError
from strata.shm.segment import Bytes

SPIN_NS = 20_000_000  # outlasts the gap between two steps, and no idle engine notices it
WHOLE_CACHE = 1 << 62  # as the end of a cache
_ARENA_SLOT = abi.dtype(abi.ArenaSlot)


def _words(struct: Any, *names: str) -> list[int]:
    return [getattr(struct, name).offset // 8 for name in names]


# Indices into `Exchange.counters`.
COUNTER_WORDS = ctypes.sizeof(abi.Counters) // 8
PLAN_NS, QUANTIZE_NS, JOBS_NS, WAIT_NS = _words(abi.Counters, "plan_ns", "quantize_ns", "jobs_ns", "wait_ns")
PREDICTIONS_FETCHED, PREDICTIONS_USED = _words(abi.Counters, "predictions_fetched", "predictions_used")
THIN_NS, THIN_BYTES = _words(abi.Counters, "thin_ns", "thin_bytes")
THIN_WARM_BYTES, WARM_JOB_NS = _words(abi.Counters, "thin_warm_bytes", "warm_job_ns")
WARM_JOB_BYTES, WARM_JOB_WARM_BYTES = _words(abi.Counters, "warm_job_bytes", "warm_job_warm_bytes")
THICK_NS, THICK_BYTES, THICK_ROW_BYTES = _words(abi.Counters, "thick_ns", "thick_bytes", "thick_row_bytes")
FETCH_NS, FETCH_BYTES = _words(abi.Counters, "fetch_ns", "fetch_bytes")
DISK_LOOKUPS, DISK_BYTES = _words(abi.Counters, "disk_lookups", "disk_bytes")
DISK_WAIT_NS, DISK_WAIT_BYTES = _words(abi.Counters, "disk_wait_ns", "disk_wait_bytes")
# Indices into `Exchange.helper_queue()`.
DIRECT, LOOKUPS, BUSY_NS = _words(abi.HelperQueue, "direct", "lookups", "busy_ns")
FILL_BYTES, CACHE_BYTES = _words(abi.HelperQueue, "fill_bytes", "cache_bytes")

_FAULTS = {
    abi.PLANNER_SILENT: "the planner worker did not answer within {patience:g} s",
    abi.CPU_SILENT: "the cpu worker did not answer within {patience:g} s",
    abi.PRIMARY_SILENT: "the {primary} worker did not go on with its step within {patience:g} s",
    abi.DISK_SILENT: "an expert did not arrive from the model file within {patience:g} s",
    abi.BAD_EXPERT_ID: "the gate chose an expert that does not exist",
    abi.CACHES_DIFFER: "the planner and the {primary} worker disagree on what the expert cache holds",
}


@dataclass(frozen=True)
class ExchangeLayout:
    experts: ExpertLayout
    max_rows: int
    alone: bool  # no other process takes part, so no rows travel
    primary: str = "primary"  # the workers' names
    helpers: tuple[str, ...] = ()
    peers: int = 0  # among the helpers
    recorded: bool = False
    sure_rows: int | None = None  # as in Limits

    @property
    def cpu_rows(self) -> int:
        """The largest batch whose rows can travel. In a larger one, the primary computes every expert."""
        return self.sure_rows or self.max_rows

    @property
    def mailbox_bytes(self) -> int:
        return _aligned(ctypes.sizeof(abi.Mailbox) + 2 * self.max_rows * self.experts.top_k)

    @property
    def parts(self) -> dict[str, int]:
        shapes, rows = self.experts.shapes, 0 if self.alone else self.cpu_rows
        keys = self.experts.layers * self.experts.experts
        sizes = {
            "header": ctypes.sizeof(abi.ExchangeHeader),
            "mailboxes": self.experts.layers * self.mailbox_bytes,
            "tiers": keys,
            "holders": keys,
            "disk_lookups": 8 * keys,
            "arena_slots": _ARENA_SLOT.itemsize * (keys + abi.MAX_BOUNCE_SLOTS),
            "entries": 4 * self.max_rows * self.experts.top_k,
            "operands": rows * max(shape.operand_bytes for shape in shapes),
            "activated": 0 if self.alone else self.activated_bytes,
            "results": 4 * rows * self.experts.top_k * max(shape.hidden for shape in shapes),
            "recording": recording_bytes(len(self.helpers)) * self.recorded,
            "helper_queues": len(self.helpers) * ctypes.sizeof(abi.HelperQueue),
        }
        return {name: _aligned(size) for name, size in sizes.items()}

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def activated_bytes(self) -> int:
        """What a CPU needs between its two matmuls."""
        widest = max(shape.activated_bytes for shape in self.experts.shapes)
        return self.cpu_rows * self.experts.top_k * widest


@dataclass(slots=True)
class LookupCounts:
    """A step's lookups."""

    by_row: NDArray[np.int64]  # [rows][TIERS]
    ids: NDArray[np.int16]  # [layers][rows * top_k], flat
    is_counted: bool = False

    @classmethod
    def empty(cls, rows: int, row_lookups: int) -> "LookupCounts":
        return cls(np.empty((rows, TIERS), np.int64), np.empty(rows * row_lookups, np.int16))


class Exchange:
    def __init__(
        self, layout: ExchangeLayout, memory: Bytes, spin: bool, patience_s: float, hub: Bytes | None = None
    ) -> None:
        """`hub` is the memory of the last stage's exchange, if this is another's."""
        self.layout = layout
        self.memory = memory
        self.spin_ns = SPIN_NS if spin else 0
        self.counters = memory[: 8 * COUNTER_WORDS].view(np.int64)
        self.header = abi.ExchangeHeader.from_buffer(memory)
        self.layers = range(layout.experts.layers)  # of the last step
        bounds = itertools.pairwise(itertools.accumulate(layout.parts.values(), initial=0))
        parts = {name: memory[start:end] for name, (start, end) in zip(layout.parts, bounds, strict=True)}
        keys = layout.experts.layers * layout.experts.experts
        self.helper_queues, self.recording = parts["helper_queues"], parts["recording"]
        self.holders, self.disk_lookups = parts["holders"][:keys], parts["disk_lookups"].view(np.int64)[:keys]
        slots = keys + abi.MAX_BOUNCE_SLOTS
        self.arena_slots = parts["arena_slots"][: slots * _ARENA_SLOT.itemsize].view(_ARENA_SLOT)
        self.recording[:: mmap.PAGESIZE].sum()  # page faults would show in the timeline
        self._hub = memory if hub is None else hub
        self.mappings = (memory, self._hub)  # what the views point into
        self.own_planner: Any = None  # the Planner of a primary without a device
        self._patience_s = patience_s
        self._host = native.host()
        self.view = self.view_at(native.address(memory))
        self.pointer = ctypes.pointer(self.view)

    def view_at(self, start: int) -> abi.Exchange:
        """The segment as an address space sees it that maps it at `start`."""
        view = abi.Exchange(
            mailbox_bytes=self.layout.mailbox_bytes,
            spin_ns=self.spin_ns,
            patience_ns=int(self._patience_s * 1e9),
            layers=self.layout.experts.layers,
            experts=self.layout.experts.experts,
            top_k=self.layout.experts.top_k,
            cpu_rows=self.layout.cpu_rows,
            hub=native.address(self._hub),
            helpers=len(self.layout.helpers),
            peers=self.layout.peers,
        )
        for name, size in self.layout.parts.items():
            setattr(view, name, start)
            start += size
        if not self.layout.recorded:
            view.recording = None
        if self.own_planner:
            view.own_planner = self.own_planner.handle
            view.plan_layer = ctypes.cast(self._host.planner_plan_layer, ctypes.c_void_p)
        return view

    def helper_queue(self, helper: int) -> NDArray[np.int64]:
        """The words before its doorbells."""
        start = helper * ctypes.sizeof(abi.HelperQueue)
        return self.helper_queues[start : start + abi.HelperQueue.news.offset].view(np.int64)

    def start_step(
        self,
        step: int,
        advance: int,
        cache_begin: int,
        layers: range | None = None,
        cache_end: int = WHOLE_CACHE,
        waves: Waves = NO_WAVES,
    ) -> None:
        """Each step needs a new number. `layers` are those that it posts, by default all.

        The planner empties the cache's slots that are not wholly between `cache_begin` and `cache_end`.
        The ring of the `waves` ends at `cache_begin`.
        """
        self.layers = layers = range(self.layout.experts.layers) if layers is None else layers
        self._host.exchange_start_step(
            self.pointer,
            step,
            advance,
            cache_begin,
            cache_end,
            ctypes.byref(waves.native()),
            layers.start,
            layers.stop,
        )

    def finish_step(self, step: int) -> None:
        if self.layout.alone or not self._host.exchange_drain(self.pointer, step):
            self.check()

    def record(self, activity: str, step: int, layer: int, start_ns: int, amount: int) -> None:
        """Notes what this thread has done since `start_ns` of the monotonic clock."""
        if self.layout.recorded:
            self._host.exchange_record(
                self.pointer, ACTIVITIES.index(activity), step, layer, start_ns, amount
            )

    def check(self) -> None:
        if not (fault := self.header.fault):
            return
        if fault == abi.READ_FAILED:
            raise StrataError(bytes(self.header.read_error).rstrip(b"\0").decode(errors="replace"))
        if fault in (abi.CPU_SILENT, abi.PRIMARY_SILENT) and self.header.reads_in_flight:
            fault = abi.DISK_SILENT
        if fault >= abi.HELPER_SILENT:
            helper = self.layout.helpers[fault - abi.HELPER_SILENT]
            raise StrataError(f"the {helper} worker did not answer within {self._patience_s:g} s")
        raise StrataError(_FAULTS[fault].format(patience=self._patience_s, primary=self.layout.primary))

    def keys_in_ram(self) -> NDArray[np.int32]:
        """The experts that have arrived in the arena."""
        slots = self.arena_slots.copy()  # the store goes on meanwhile
        keys: NDArray[np.int32] = slots["key"][(slots["key"] >= 0) & (slots["written"] == slots["requested"])]
        return keys

    def prepare_tally(
        self, by_row: NDArray[np.int64], by_expert: NDArray[np.int64], trace: NDArray[np.int16] | None
    ) -> Callable[[], None]:
        """The call that counts a step's lookups once it is over; exchange.cpp has the shapes."""
        arrays = (None if array is None else native.address(array) for array in (by_row, by_expert, trace))
        return functools.partial(self._host.exchange_tally, self.pointer, len(by_row), *arrays)


def _aligned(size: int) -> int:
    return -(-size // 256) * 256
