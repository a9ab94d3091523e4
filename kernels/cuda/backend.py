"""An NVIDIA GPU as a device: a step is one replay of a CUDA graph."""

from typing import Any

from cupy.cuda import runtime
from numpy.typing import NDArray

from strata.kernels.cuda.gpu import Card
from strata.kernels.cuda.launches import Launches
from strata.kernels.cuda.modules import compile_modules
from strata.kernels.cuda.queue import Kernels, Queue
from strata.kernels.cuda.sizing import SHARED_TILES_BYTES
from strata.kernels.graph.batch import Window, window_bytes
from strata.kernels.graph.program import Program, Region
from strata.kernels.offload.exchange import Exchange
from strata.kernels.runtime.backend import Backend
from strata.shm.segment import Bytes


class CudaBackend(Backend):
    blocked_kv = True

    def __init__(self, program: Program, index: int) -> None:
        super().__init__(program)
        self._card = card = Card(index)
        self.description = card.name
        kernels = Kernels(compile_modules(program, card.architecture))
        self._queues = [Queue(kernels, card.overlaps), Queue(kernels, overlaps=False, priority=-1)]
        self._stream = self._queues[0].stream
        self._graphs: dict[int, int] = {}
        self.window = Window(program.limits.rows, program.vocabulary, self._reachable_memory)
        self._device_window = self._allocate(window_bytes(program.limits.rows))
        self._meeting = self._allocate(SHARED_TILES_BYTES)

    def free_bytes(self) -> int:
        return self._card.free_bytes()

    def share(self, exchange: Exchange, arena: Bytes) -> str | None:
        self._card.pin_or_fail(exchange.memory)
        return self._card.pin(arena)

    def pin(self, memory: Bytes) -> None:
        self._card.pin(memory)

    def export_workspace(self) -> bytes:
        return self._card.export(self._starts[Region.SCRATCH])

    def wait(self) -> None:
        runtime.streamSynchronize(self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self._card.copy(target, source, size, self._stream)

    def _launch(self) -> None:
        runtime.graphLaunch(self._graphs[self._recording], self._stream)

    def _allocate(self, size: int, region: Region | None = None) -> int:
        if region in self.program.host_regions:
            return self._mapped(self._reachable_memory(size))
        return self._card.allocate(size, self._stream)

    def _reachable_memory(self, size: int) -> Bytes:
        return self._card.pinned_memory(size)

    def _mapped(self, memory: NDArray[Any]) -> int:
        return self._card.mapped(memory)

    def _record(self, ops: list[tuple[str, Any]]) -> None:
        layout, can_miss = self.program.experts, not self._workspace.complete
        launches = Launches(
            self._queues,
            layout,
            self._device_window,
            self._capacity,
            can_miss,
            self._card,
            self._meeting,
        )
        host_window = self._mapped(self.window.memory)
        self._graphs[self._recording] = self._queues[0].capture(
            lambda: launches.step(host_window, ops, self.program.limits.slots)
        )
