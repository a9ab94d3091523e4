"""A model that is split over stages, as the core sees it: one device. The primary is the last stage.

The other stages get each order at once. The primary puts off its own part of a pass that picks nothing, and
so stays a chunk behind each of them while a prompt is read.
"""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.kernels.graph.batch import Batch, batch_bytes
from strata.kernels.graph.program import Pass, Program
from strata.kernels.offload.exchange import Exchange, LookupCounts
from strata.kernels.runtime.backend import Backend
from strata.kernels.runtime.handoff import Handoff
from strata.shm.segment import Bytes
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.device import Device, open_device
from strata.workers.memory_plan import MemoryPlan
from strata.workers.specs import WorkerSpec


@dataclass
class _OwnPass:
    kind: Pass
    rows: int
    outputs: int
    runs: int
    advance: int
    batch: Bytes
    earlier: NDArray[np.int32]
    tally: LookupCounts | None = None

    def restore(self, batch: Batch) -> None:
        batch.memory[: len(self.batch)], batch.earlier[: len(self.earlier)] = self.batch, self.earlier


class PipelineRunner:
    """It has the methods of a Device, and as its own `backend` those that reach a back end's state."""

    def __init__(
        self,
        program: Program,
        own: Device,
        handoffs: list[Handoff],
        exchanges: list[Exchange],
        channel: Channel,
    ) -> None:
        self.program, self.batch, self.backend = program, own.backend.batch, self
        self.name, self.description, self.held_bytes = own.name, own.description, own.held_bytes
        self.exchanges = [*exchanges, *own.exchanges]
        self.host_memory = own.backend.host_memory
        self.refill_seconds = own.refill_seconds
        self.read_logits = own.backend.read_logits
        self._own = own
        self._handoffs = handoffs
        self._channel = channel
        self._backlog: deque[_OwnPass | Callable[[], None]] = deque()
        self._latest: _OwnPass | None = None

    @property
    def cache_bytes(self) -> int:
        return self._own.cache_bytes + sum(int(handoff.cache_bytes[0]) for handoff in self._handoffs)

    @property
    def by_expert(self) -> NDArray[np.int64]:
        return np.concatenate([*(handoff.by_expert for handoff in self._handoffs), self._own.by_expert])

    def counters(self) -> bytes:
        return functools.reduce(np.add, (exchange.counters for exchange in self.exchanges)).tobytes()

    def launch(self, kind: Pass, rows: int, outputs: int, runs: int, advance: int) -> None:
        batch = self.batch.memory[: batch_bytes(rows)].copy()
        earlier = self.batch.earlier[: rows if self.program.ngrams else 0].copy()
        order = messages.StagePass(int(kind), rows, runs, advance, batch.tobytes(), earlier.tobytes())
        for handoff in self._handoffs:
            if kind in handoff.layout.program.passes:
                self._channel.send(handoff.giver, order)
        self._latest = _OwnPass(kind, rows, outputs, runs, advance, batch, earlier)
        if kind in self._own.backend.program.passes:
            self._backlog.append(self._latest)

    def open_tally(self, rows: int) -> LookupCounts:
        assert self._latest
        layout = self.program.experts
        self._latest.tally = LookupCounts.empty(rows, len(self.program.expert_layers()) * layout.top_k)
        return self._latest.tally

    def wait(self) -> None:
        assert self._latest
        self._catch_up(0 if self._latest.outputs else len(self._handoffs))

    def tally(self) -> None:
        """Each step is counted as it ends."""

    def drain(self) -> None:
        self._catch_up(0)

    def write_page_table(self, slot: int, places: list[int]) -> None:
        self._tell_all(messages.StageCall("write_page_table", [slot, *places]))
        self._backlog.append(functools.partial(self._own.backend.write_page_table, slot, list(places)))

    def copy_page(self, target: int, source: int) -> None:
        self._tell_all(messages.StageCall("copy_page", [target, source]))
        self._backlog.append(functools.partial(self._own.backend.copy_page, target, source))

    def read_page(self, place: int, into: Bytes) -> None:
        self._read(messages.StageCall("read_page", [place]), into, "page_bytes")

    def write_page(self, place: int, data: Bytes) -> None:
        self._write(messages.StageCall("write_page", [place]), data, "page_bytes")

    def read_state(self, slot: int, into: Bytes) -> None:
        self._read(messages.StageCall("read_state", [slot]), into, "state_bytes")

    def write_state(self, slot: int, data: Bytes) -> None:
        self._write(messages.StageCall("write_state", [slot]), data, "state_bytes")

    def digests(self, slot: int, places: list[int], positions: int) -> list[tuple[str, bytes]]:
        self._tell_all(messages.StageCall("digests", [slot, positions, *places]))
        self.drain()
        own, digests = self._own.backend.digests(slot, places, positions), []
        for handoff in self._handoffs:
            handoff.answered.wait(handoff.giver)
            encoded = handoff.payload[4:][: int.from_bytes(handoff.payload[:4].tobytes())].tobytes()
            digests += msgspec.msgpack.decode(encoded, type=list[tuple[str, bytes]])
        return digests + own

    def _read(self, call: messages.StageCall, into: Bytes, size: str) -> None:
        *parts, own = self._parts(into, size)
        self._tell_all(call)
        self.drain()
        getattr(self._own.backend, call.method)(*call.numbers, own)
        for handoff, part in zip(self._handoffs, parts, strict=True):
            handoff.answered.wait(handoff.giver)
            part[:] = handoff.payload[: len(part)]

    def _write(self, call: messages.StageCall, data: Bytes, size: str) -> None:
        *parts, own = self._parts(data, size)
        for handoff, part in zip(self._handoffs, parts, strict=True):
            handoff.payload[: len(part)] = part
            self._channel.send(handoff.giver, call)
        self.drain()
        getattr(self._own.backend, call.method)(*call.numbers, own)
        for handoff in self._handoffs:
            handoff.answered.wait(handoff.giver)

    def _parts(self, data: Bytes, size: str) -> list[Bytes]:
        """A copy of a page or a state holds the stages' parts in their order."""
        return np.split(data, np.cumsum([getattr(each.layout.program, size) for each in self._handoffs]))

    def _tell_all(self, call: messages.StageCall) -> None:
        for handoff in self._handoffs:
            self._channel.send(handoff.giver, call)

    def _catch_up(self, steps_left: int) -> None:
        """Works off the backlog, up to its last so many steps."""
        steps = sum(isinstance(each, _OwnPass) and each.kind is Pass.STEP for each in self._backlog)
        while self._backlog and (steps > steps_left or steps_left == 0):
            if isinstance(work := self._backlog.popleft(), _OwnPass):
                self._run(work)
                steps -= work.kind is Pass.STEP
            else:
                work()
        if self._latest:  # the core's next pass may change only a part of it
            self._latest.restore(self.batch)

    def _run(self, work: _OwnPass) -> None:
        work.restore(self.batch)
        self._own.launch(work.kind, work.rows, work.outputs, work.runs, work.advance)
        if work.tally:
            self._own.open_tally(work.rows, work.tally)
        self._own.wait()
        if work.tally:
            self._own.tally()


Runner = Device | PipelineRunner  # what runs the passes
Storage = Backend | PipelineRunner  # what holds the pages and the states


def open_runner(memory: MemoryPlan, spec: WorkerSpec, channel: Channel) -> Runner | None:
    """None if the run is stopped first."""
    *stages, last = memory.stages
    handoffs = [memory.open_handoff(spec, number) for number in range(len(stages))]
    own = open_device(last, spec, channel, handoffs[-1] if handoffs else None)
    if own is None or not stages:
        return own
    return PipelineRunner(
        memory.program, own, handoffs, [stage.open_exchange(spec) for stage in stages], channel
    )
