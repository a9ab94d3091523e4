"""The Runner of a model whose layers are split over stages. The primary is the last stage.

The other stages get every pass and every storage call at once. The primary queues its own share, and runs
it only when a result is needed. During a long prefill it thus stays one chunk behind for each stage, and
all stages work at the same time.
"""

import functools
import time
from collections import deque
from collections.abc import Callable

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.kernels.graph.program import Pass, Program
from strata.kernels.offload.exchange import Exchange, LookupCounts
from strata.kernels.runtime.handoff import Handoff
from strata.shm.segment import Bytes
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.device import open_device
from strata.workers.local_runner import LocalRunner
from strata.workers.memory_plan import MemoryPlan
from strata.workers.runner import Runner, Storage
from strata.workers.specs import WorkerSpec


def open_runner(memory: MemoryPlan, spec: WorkerSpec, channel: Channel) -> Runner | None:
    """None if the run is stopped first."""
    *stages, last = memory.stages
    handoffs = [memory.open_handoff(spec, number) for number in range(len(stages))]
    own = open_device(last, spec, channel, handoffs[-1] if handoffs else None)
    if own is None or not stages:
        return own
    exchanges = [stage.open_exchange(spec) for stage in stages]
    return PipelineRunner(memory.program, own, handoffs, exchanges, channel)


class _Backlog:
    """The primary's own work, in order."""

    def __init__(self) -> None:
        self._work: deque[tuple[Callable[[], object], bool]] = deque()
        self._steps = 0

    def add(self, work: Callable[[], object], is_step: bool = False) -> None:
        self._work.append((work, is_step))
        self._steps += is_step

    def catch_up(self, steps_left: int = 0) -> None:
        """Does all of it, or stops once only so many steps are left."""
        while self._work and (self._steps > steps_left or steps_left == 0):
            work, is_step = self._work.popleft()
            self._steps -= is_step
            work()


class PipelineRunner:
    def __init__(
        self,
        program: Program,
        own: LocalRunner,
        handoffs: list[Handoff],
        exchanges: list[Exchange],
        channel: Channel,
    ) -> None:
        self.program, self.batch = program, own.batch
        self.name, self.description = own.name, own.description
        self.exchanges = [*exchanges, *own.exchanges]
        self.after_launch: Callable[[], None] = lambda: None
        self.launched_at = 0.0
        self._own, self._handoffs, self._channel = own, handoffs, channel
        self._backlog = _Backlog()
        self.storage: Storage = _PipelineStorage(program, own.storage, handoffs, channel, self._backlog)
        self._row_lookups = len(program.expert_layers()) * program.experts.top_k

    def run(
        self, kind: Pass, rows: int, logits_rows: int, segments: int, advance: int
    ) -> LookupCounts | None:
        order = messages.StagePass(int(kind), rows, segments, advance, self.batch.dump(rows))
        for handoff in self._handoffs:
            if kind in handoff.layout.program.passes:
                self._channel.send(handoff.giver, order)
        counts = LookupCounts.empty(rows, self._row_lookups) if kind is Pass.STEP else None
        if kind in self._own.program.passes:
            self._backlog.add(functools.partial(self._run_own, order, logits_rows, counts), kind is Pass.STEP)
        self.launched_at = time.perf_counter()
        self.after_launch()
        self._backlog.catch_up(0 if logits_rows else len(self._handoffs))
        self.batch.load(rows, order.batch)  # the next pass may change only a part of it
        return counts

    def drain(self) -> None:
        self._backlog.catch_up()

    def read_logits(self, first: int, count: int) -> Bytes:
        return self._own.read_logits(first, count)

    def most_rows(self, wanted: int) -> int:
        return self.program.limits.planned_rows

    def refill_seconds(self, rows: int) -> float:
        return self._own.refill_seconds(rows)

    @property
    def cache_bytes(self) -> int:
        return self._own.cache_bytes + sum(int(handoff.cache_bytes[0]) for handoff in self._handoffs)

    @property
    def by_expert(self) -> NDArray[np.int64]:
        return np.concatenate([*(handoff.by_expert for handoff in self._handoffs), self._own.by_expert])

    def counters(self) -> bytes:
        return functools.reduce(np.add, (exchange.counters for exchange in self.exchanges)).tobytes()

    def memory_use(self) -> dict[str, int]:
        return self._own.memory_use()

    def _run_own(self, order: messages.StagePass, logits_rows: int, counts: LookupCounts | None) -> None:
        self.batch.load(order.rows, order.batch)
        self._own.run(Pass(order.kind), order.rows, logits_rows, order.segments, order.advance, counts)


class _PipelineStorage:
    """Each stage holds its own layers of every page and state. A copy in RAM has them one after another."""

    def __init__(
        self, program: Program, own: Storage, handoffs: list[Handoff], channel: Channel, backlog: _Backlog
    ) -> None:
        self.program = program
        self._own, self._handoffs, self._channel, self._backlog = own, handoffs, channel, backlog
        self._page_cuts = np.cumsum([handoff.layout.program.page_bytes for handoff in handoffs])
        self._state_cuts = np.cumsum([handoff.layout.program.state_bytes for handoff in handoffs])

    def write_page_table(self, slot: int, pages: list[int]) -> None:
        self._tell_stages(messages.StageCall("write_page_table", [slot, *pages]))
        self._backlog.add(functools.partial(self._own.write_page_table, slot, list(pages)))

    def resize_kv(self, pages: int) -> None:
        self._tell_stages(messages.StageCall("resize_kv", [pages]))
        self._backlog.add(functools.partial(self._own.resize_kv, pages))

    def copy_page(self, target: int, source: int) -> None:
        self._tell_stages(messages.StageCall("copy_page", [target, source]))
        self._backlog.add(functools.partial(self._own.copy_page, target, source))

    def read_page(self, page: int, into: Bytes) -> None:
        self._read(messages.StageCall("read_page", [page]), np.split(into, self._page_cuts))

    def write_page(self, page: int, data: Bytes) -> None:
        self._write(messages.StageCall("write_page", [page]), np.split(data, self._page_cuts))

    def read_state(self, slot: int, into: Bytes) -> None:
        self._read(messages.StageCall("read_state", [slot]), np.split(into, self._state_cuts))

    def write_state(self, slot: int, data: Bytes) -> None:
        self._write(messages.StageCall("write_state", [slot]), np.split(data, self._state_cuts))

    def digests(self, slot: int, pages: list[int], positions: int) -> list[tuple[str, bytes]]:
        self._tell_stages(messages.StageCall("digests", [slot, positions, *pages]))
        self._backlog.catch_up()
        own, digests = self._own.digests(slot, pages, positions), []
        for handoff in self._handoffs:
            handoff.answered.wait(handoff.giver)
            encoded = handoff.payload[4:][: int.from_bytes(handoff.payload[:4].tobytes())].tobytes()
            digests += msgspec.msgpack.decode(encoded, type=list[tuple[str, bytes]])
        return digests + own

    def host_memory(self, size: int) -> Bytes:
        return self._own.host_memory(size)

    def _read(self, call: messages.StageCall, pieces: list[Bytes]) -> None:
        self._call_everywhere(call, pieces[-1])
        for handoff, piece in zip(self._handoffs, pieces[:-1], strict=True):
            piece[:] = handoff.payload[: len(piece)]

    def _write(self, call: messages.StageCall, pieces: list[Bytes]) -> None:
        for handoff, piece in zip(self._handoffs, pieces[:-1], strict=True):
            handoff.payload[: len(piece)] = piece
        self._call_everywhere(call, pieces[-1])

    def _call_everywhere(self, call: messages.StageCall, own_piece: Bytes) -> None:
        self._tell_stages(call)
        self._backlog.catch_up()
        getattr(self._own, call.method)(*call.numbers, own_piece)
        for handoff in self._handoffs:
            handoff.answered.wait(handoff.giver)

    def _tell_stages(self, call: messages.StageCall) -> None:
        for handoff in self._handoffs:
            self._channel.send(handoff.giver, call)
