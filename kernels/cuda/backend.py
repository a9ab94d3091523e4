"""An NVIDIA GPU as a device: a step is one replay of a CUDA graph."""

from typing import Any

from cupy.cuda import runtime
from numpy.typing import NDArray

from strata.kernels.abi import SHARED_TILES_BYTES
from strata.kernels.cuda.gpu import Gpu
from strata.kernels.cuda.launches import Launches
from strata.kernels.cuda.modules import compile_modules
from strata.kernels.cuda.queue import Kernels, Queue
from strata.kernels.graph.batch import Batch, batch_bytes
from strata.kernels.graph.program import Program, Region
from strata.kernels.offload.exchange import Exchange
from strata.kernels.runtime.backend import Backend
from strata.shm.segment import Bytes


class CudaBackend(Backend):
    blocked_kv = True

    def __init__(self, program: Program, index: int) -> None:
        super().__init__(program)
        self._gpu = gpu = Gpu(index)
        self.description = gpu.name
        kernels = Kernels(compile_modules(program, gpu.architecture))
        self._queues = [Queue(kernels, gpu.overlaps), Queue(kernels, overlaps=False, priority=-1)]
        self._stream = self._queues[0].stream
        self._graphs: dict[int, int] = {}
        self.batch = Batch(program.limits.rows, program.vocabulary, self._reachable_memory)
        self._device_batch = self._allocate(batch_bytes(program.limits.rows))
        self._meeting = self._allocate(SHARED_TILES_BYTES)

    def free_bytes(self) -> int:
        return self._gpu.free_bytes()

    def share(self, exchange: Exchange, arena: Bytes) -> str | None:
        self._gpu.pin_or_fail(exchange.memory)
        return self._gpu.pin(arena)

    def pin(self, memory: Bytes) -> None:
        self._gpu.pin(memory)

    def export_workspace(self) -> bytes:
        return self._gpu.export(self._starts[Region.SCRATCH])

    def wait(self) -> None:
        runtime.streamSynchronize(self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self._gpu.copy(target, source, size, self._stream)

    def _launch(self) -> None:
        runtime.graphLaunch(self._graphs[self._recording], self._stream)

    def _allocate(self, size: int, region: Region | None = None) -> int:
        if region in self.program.host_regions:
            return self._mapped(self._reachable_memory(size))
        return self._gpu.allocate(size, self._stream)

    def _reachable_memory(self, size: int) -> Bytes:
        return self._gpu.pinned_memory(size)

    def _mapped(self, memory: NDArray[Any]) -> int:
        return self._gpu.mapped(memory)

    def _record(self, ops: list[tuple[str, Any]]) -> None:
        layout, can_miss = self.program.experts, not self._workspace.complete
        launches = Launches(
            self._queues,
            layout,
            self._device_batch,
            self._capacity,
            can_miss,
            self._gpu,
            self._meeting,
        )
        host_batch = self._mapped(self.batch.memory)
        self._graphs[self._recording] = self._queues[0].capture(
            lambda: launches.step(host_batch, ops, self.program.limits.slots)
        )
