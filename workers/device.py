"""The device of the primary or of a stage: it comes up with its weights and its cache, and runs passes."""

import time

import numpy as np

from strata.kernels.abi import TIERS
from strata.kernels.graph.program import Pass
from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload.exchange import FETCH_BYTES, FETCH_NS, Exchange, LookupCounts
from strata.kernels.runtime.backend import Backend
from strata.kernels.runtime.handoff import Handoff
from strata.shm import segment
from strata.shm.sizes import size
from strata.workers import messages
from strata.workers.backends import BACKENDS
from strata.workers.channel import Channel
from strata.workers.cpu_experts import load_arena
from strata.workers.memory_plan import ARENA, MemoryPlan, vram
from strata.workers.specs import PLANNER, SUPERVISOR, WorkerSpec


class Device:
    """Each `launch` is followed by `wait`. For a step, `open_tally` comes between them and `tally` after."""

    def __init__(
        self,
        backend: Backend,
        exchange: Exchange,
        memory: MemoryPlan,
        cache_bytes: int,
        before: Handoff | None,
    ) -> None:
        """`before` has the rows of the stage before this one."""
        program = backend.program
        self.backend, self.exchanges, self.cache_bytes = backend, [exchange], cache_bytes
        self.name = self.description = backend.description
        if not exchange.layout.alone:
            self.description += f" with {size(cache_bytes)} of {size(program.experts.total_bytes)} of experts"
        if program.received or program.sent:
            self.description += (
                f" for layers {memory.first_layer}-{memory.first_layer + program.expert_layers()[-1]}"
            )
        self.held_bytes = sum((memory.device_needs(cache_bytes) | {"expert cache": cache_bytes}).values())
        self.by_expert = np.zeros((len(program.expert_layers()), program.experts.experts, TIERS), np.int64)
        self._exchange, self._before = exchange, before
        self._counters = exchange.counters.data
        self._workspace = Workspace(program, cache_bytes)
        self._layers = {kind: program.expert_layers(kind) for kind in program.passes}
        self._own_lookups = len(self._layers[Pass.STEP]) * program.experts.top_k  # of a row
        self._earlier_lookups = memory.first_layer * program.experts.top_k
        self._earlier: LookupCounts | None = None
        self._step = self._start_ns = self._rows = 0
        self._posted = False

    def launch(self, kind: Pass, rows: int, outputs: int, runs: int, advance: int) -> None:
        """Starts a pass over the batch, which has been filled."""
        backend, layers = self.backend, self._layers[kind]
        self._posted = bool(layers)
        if layers:
            self._step = self._step % 0xFFFFFFFF + 1  # never 0, which a fresh doorbell shows
        backend.batch.seal(rows, outputs, self._step, runs)
        backend.prepare(rows, kind)
        if self._before and kind is Pass.STEP:
            self._earlier = self._before.take(backend, self.record)
        if layers:
            self._start_ns, self._rows = time.monotonic_ns(), rows
            self._exchange.start_step(self._step, advance, backend.loan_bytes, layers)
        backend.launch()

    def open_tally(self, rows: int, tally: LookupCounts | None = None) -> LookupCounts:
        self._tally = tally = tally or LookupCounts.empty(rows, self._earlier_lookups + self._own_lookups)
        own_ids = tally.ids[rows * self._earlier_lookups :]
        self._count = self._exchange.prepare_tally(tally.by_row, self.by_expert, own_ids)
        return tally

    def wait(self) -> None:
        self.backend.wait()
        if self._posted:
            self._exchange.finish_step(self._step)
            self.record("step", self._start_ns, self._rows)

    def record(self, activity: str, start_ns: int, amount: int) -> None:
        layer = self._exchange.layers[-1] if activity == "hand on" else self._exchange.layers[0]
        self._exchange.record(activity, self._step, layer, start_ns, amount)

    def tally(self) -> None:
        self._count()
        if earlier := self._earlier:
            self._tally.by_row += earlier.by_row
            self._tally.ids[: len(earlier.ids)] = earlier.ids
        self._tally.is_counted = True

    def drain(self) -> None:
        """Nothing is put off here, as it is in a PipelineRunner."""

    def counters(self) -> bytes:
        return self._counters.tobytes()

    def refill_seconds(self, rows: int) -> float:
        """What the link needs to bring back the experts that a batch of this size would push out."""
        lent = min(self._workspace.loan_bytes(rows), self.cache_bytes) - self.backend.loan_bytes
        nanoseconds, fetched = self._exchange.counters[[FETCH_NS, FETCH_BYTES]].tolist()
        return max(lent, 0) * nanoseconds / fetched / 1e9 if fetched else 0.0


def open_device(
    memory: MemoryPlan, spec: WorkerSpec, channel: Channel, before: Handoff | None = None
) -> Device | None:
    """None if the run is stopped first."""
    kind = BACKENDS[memory.run.device.backend if memory.run.device else "cpu"]
    backend, exchange = kind.open_backend(memory.program, memory.run), memory.open_exchange(spec)
    vram.check(memory, backend.free_bytes(), backend.description)
    backend.load()
    if spec.run.device is None:
        cache_bytes = memory.program.experts.total_bytes
        arena, offsets = segment.private(cache_bytes), None
        load_arena(memory, arena, channel)
        backend.share(exchange, arena)
    else:
        if not isinstance(channel.receive(None), messages.ArenaAllocated):
            return None
        arena = memory.part_of(segment.attach(spec.segments[ARENA]))
        if problem := backend.share(exchange, arena):
            text = (
                f"cannot pin {size(arena.nbytes)} of RAM for the GPU ({problem}), so the CPU takes every "
                "miss and the cache stays as it starts; free some RAM"
            )
            channel.send(SUPERVISOR, messages.Notice(text))
        if not isinstance(channel.receive(None), messages.ExpertsLoaded):
            return None
        cache_bytes = vram.size_cache(memory, backend.free_bytes())
        channel.send(PLANNER, messages.CacheOffer(spec.name, cache_bytes, can_fetch=problem is None))
        if not isinstance(placement := channel.receive(None), messages.Placement):
            return None
        offsets = np.array(placement.offsets, np.int64)
    workspace = Workspace(memory.program, cache_bytes)
    backend.start(exchange, arena, workspace, offsets, spec.run.route_prior)
    for helper in memory.run.device.helpers if memory.run.device else ():
        if helper.role == "peer":
            channel.send(helper.name, _open_to_peers(backend, workspace))
    if before:
        backend.pin(before.memory)
    return Device(backend, exchange, memory, cache_bytes, before)


def _open_to_peers(backend: Backend, workspace: Workspace) -> messages.PeerAccess:
    try:
        return messages.PeerAccess(backend.export_workspace(), workspace.cache_start)
    except OSError as error:
        return messages.PeerAccess(problem=str(error))
