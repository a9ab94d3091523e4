"""An NVIDIA GPU as a device: a step is one replay of a CUDA graph."""

import threading
import time
import weakref
from typing import Any

from cupy.cuda import runtime
from numpy.typing import NDArray

from strata.kernels.abi import MAX_DRAFTS, SHARED_TILES_BYTES, ExchangeHeader
from strata.kernels.cuda.compiler import compile_all
from strata.kernels.cuda.gpu import Gpu
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Target
from strata.kernels.cuda.queue import Kernels, Queue
from strata.kernels.graph.batch import Batch, batch_bytes
from strata.kernels.graph.buffer import Region
from strata.kernels.graph.op import OpType
from strata.kernels.graph.program import Pass, Program
from strata.kernels.offload.exchange import Exchange
from strata.kernels.runtime.backend import Backend
from strata.shm import segment
from strata.shm.segment import Bytes

_TICK_NS = 100_000_000
_FILLING_THREADS = 4
# The wait for a larger batch sleeps, which leaves its core to the threads that copy and read experts.
_POLLED_ROWS = 256
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class CudaBackend(Backend):
    blocked_kv = True

    def __init__(self, program: Program, index: int) -> None:
        super().__init__(program)
        self._gpu = gpu = Gpu(index)
        self.description, self.pinned = gpu.name, gpu.pinned
        self._target = Target(program, gpu.architecture, gpu.processors)
        kernels = Kernels(compile_all(self._target.modules(), gpu.architecture))
        self._queues = [Queue(kernels, gpu.overlaps), Queue(kernels, overlaps=False, priority=-1)]
        self._queues.append(Queue(kernels, gpu.overlaps))  # Launcher.branch
        self._stream = self._queues[0].stream
        self._end_event = runtime.eventCreateWithFlags(runtime.eventBlockingSync | runtime.eventDisableTiming)
        self._graphs: dict[int, int] = {}
        self.batch = Batch(
            program.limits.rows, program.vocabulary, self._reachable_memory, program.limits.logits_rows
        )
        self._device_batch = self._allocate(batch_bytes(program.limits.rows))
        self._shared_tiles = self._allocate(SHARED_TILES_BYTES)
        # A pass that nobody waits for reads a copy of the batch. The next step ends before it is reused.
        self._batch_copies = {
            kind: self._reachable_memory(self.batch.memory.nbytes)
            for kind in program.passes
            if not kind.has_outputs
        }
        # KEEP shares nothing with the MTP layer, so it runs beside that.
        self._keep_queue, self._is_keeping = Queue(kernels, overlaps=False), False
        self._keep_batch = self._allocate(batch_bytes(MAX_DRAFTS))

    def free_bytes(self) -> int:
        return self._gpu.free_bytes()

    def share(self, exchange: Exchange) -> None:
        segment.fill_with_huge_pages(exchange.memory, _FILLING_THREADS)  # they are far quicker to pin
        self.pinned.require(exchange.memory)
        arguments = (exchange.header, weakref.ref(self))
        threading.Thread(target=_advance_clock, args=arguments, name="GPU clock", daemon=True).start()

    def export_workspace(self) -> bytes:
        return self._gpu.export(self._starts[Region.SCRATCH])

    def wait(self) -> None:
        if self._capacity <= _POLLED_ROWS:
            runtime.streamSynchronize(self._stream)
        else:
            runtime.eventRecord(self._end_event, self._stream)
            runtime.eventSynchronize(self._end_event)

    def run(self) -> None:
        if self._pass.has_outputs:
            self.launch()
        else:
            self.enqueue()
            self._await_keep()
        self.wait()

    def enqueue(self) -> None:
        size, stream = batch_bytes(self._capacity), self._stream
        self._batch_copies[self._pass].data[:size] = self.batch.memory.data[:size]
        if self._pass is Pass.KEEP:  # its step and every copy have ended, so it waits for nothing
            stream, self._is_keeping = self._keep_queue.stream, True
        runtime.graphLaunch(self._graphs[self._graph_key], stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self._await_keep()
        self._gpu.copy(target, source, size, self._stream)

    def _zero(self, address: int, size: int) -> None:
        runtime.memsetAsync(address, 0, size, self._stream)

    def _launch(self) -> None:
        if self._pass is Pass.STEP:
            self._await_keep()
        runtime.graphLaunch(self._graphs[self._graph_key], self._stream)

    def _await_keep(self) -> None:
        """What follows on the main stream sees the recurrent state with the accepted drafts."""
        if self._is_keeping:
            self._queues[0].follow(self._keep_queue)
            self._is_keeping = False

    def _allocate(self, size: int, region: Region | None = None) -> int:
        # What belongs in RAM but cannot be pinned goes to the GPU, at the expense of the expert cache.
        if region in self.program.host_regions and self.pinned.try_pin(memory := segment.private(size)):
            return self._mapped(memory)
        return self._gpu.allocate(size, self._stream)

    def _reachable_memory(self, size: int) -> Bytes:
        return self._gpu.pinned_memory(size)

    def _mapped(self, memory: NDArray[Any]) -> int:
        return self._gpu.mapped(memory)

    def _record(self, ops: list[tuple[OpType, Any]]) -> None:
        try:
            self._capture(ops)
        except runtime.CUDARuntimeError as error:  # another program may have taken the free VRAM
            if error.status != _OUT_OF_MEMORY or not self._graphs:
                raise
            while self._graphs:
                runtime.graphExecDestroy(self._graphs.popitem()[1])
            self._recorded = {self._graph_key}
            self._capture(ops)

    def _capture(self, ops: list[tuple[OpType, Any]]) -> None:
        addresses = self._keep_batch if self._pass is Pass.KEEP else self._device_batch, self._shared_tiles
        launcher = Launcher(
            self._target, self._queues, self._capacity, self._can_miss, *addresses, self.waves
        )
        host_batch = self._mapped(self._batch_copies.get(self._pass, self.batch.memory))
        self._graphs[self._graph_key] = self._queues[0].capture(lambda: launcher.launch_pass(host_batch, ops))


def _advance_clock(header: ExchangeHeader, backend: "weakref.ref[CudaBackend]") -> None:
    """The GPU times its waits by this clock, so they do not run out while the processes are paused."""
    while backend():
        time.sleep(_TICK_NS / 1e9)
        header.awake_ns += _TICK_NS
