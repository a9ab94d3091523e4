"""An NVIDIA GPU as a device: a step is one replay of a CUDA graph."""

import contextlib
import weakref
from typing import Any

from cupy.cuda import runtime
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.backend import Backend
from strata.kernels.cuda.launches import Launches
from strata.kernels.cuda.modules import compile_modules
from strata.kernels.cuda.queue import Kernels, Queue
from strata.kernels.exchange import Exchange
from strata.kernels.program import Program, Region
from strata.kernels.window import Window, window_bytes
from strata.shm import segment
from strata.shm.errors import StrataError
from strata.shm.segment import Bytes
from strata.shm.sizes import size

_RESERVE_BYTES = 384 << 20  # for graphs, the rounding of allocations, and a desktop's changing needs
_OVERLAP_IN_GRAPHS = 12030  # the first driver that captures overlapping kernels
_MAPPED = 2  # cudaHostRegisterMapped


class CudaBackend(Backend):
    blocked_kv = True

    def __init__(self, program: Program, index: int) -> None:
        super().__init__(program)
        runtime.setDevice(index)
        properties = runtime.getDeviceProperties(index)
        self.description = properties["name"].decode()
        self._index = index
        self._processors = properties["multiProcessorCount"]
        kernels = Kernels(compile_modules(program, 10 * properties["major"] + properties["minor"]))
        overlaps = properties["major"] >= 9 and runtime.driverGetVersion() >= _OVERLAP_IN_GRAPHS
        self._queues = [Queue(kernels, overlaps), Queue(kernels, overlaps=False, priority=-1)]
        self._stream = self._queues[0].stream
        self._pinned: list[Bytes] = []
        self._graphs: dict[int, int] = {}
        self._allocations: list[int] = []
        weakref.finalize(self, _release, self._allocations, self._pinned).atexit = False
        self.window = Window(program.limits.rows, program.vocabulary, self._reachable_memory)
        self._device_window = self._allocate(window_bytes(program.limits.rows))

    def free_bytes(self) -> int:
        return int(runtime.memGetInfo()[0]) - _RESERVE_BYTES

    def share(self, exchange: Exchange, arena: Bytes) -> str | None:
        self._pin_or_fail(exchange.memory)
        try:
            self._pin(arena)
        except runtime.CUDARuntimeError as error:
            return str(error)
        return None

    def wait(self) -> None:
        runtime.streamSynchronize(self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        runtime.setDevice(self._index)  # each loading thread has its own
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream)
        runtime.streamSynchronize(self._stream)

    def host_memory(self, size: int) -> Bytes:
        memory = segment.private(size)
        with contextlib.suppress(runtime.CUDARuntimeError):
            self._pin(memory)
        return memory

    def _launch(self) -> None:
        runtime.graphLaunch(self._graphs[self._recording], self._stream)

    def _allocate(self, size: int, region: Region | None = None) -> int:
        size = max(size, 1)
        if region in self.program.host_regions:
            return self._mapped(self._reachable_memory(size))
        address: int = runtime.malloc(size)
        self._allocations.append(address)
        runtime.memsetAsync(address, 0, size, self._stream)
        return address

    def _reachable_memory(self, size: int) -> Bytes:
        memory = segment.private(size)
        self._pin_or_fail(memory)
        return memory

    def _pin(self, memory: Bytes) -> None:
        runtime.hostRegister(native.address(memory), memory.nbytes, _MAPPED)
        self._pinned.append(memory)

    def _pin_or_fail(self, memory: Bytes) -> None:
        try:
            self._pin(memory)
        except runtime.CUDARuntimeError as error:
            raise StrataError(
                f"cannot pin {size(memory.nbytes)} of RAM, without which the GPU cannot work ({error}); "
                "free some RAM, raise `ulimit -l`, or use the CPU alone with --set device=[]"
            ) from None

    def _mapped(self, memory: NDArray[Any]) -> int:
        return int(runtime.pointerGetAttributes(native.address(memory)).devicePointer or 0)

    def _record(self, ops: list[tuple[str, Any]]) -> None:
        layout, can_miss = self.program.experts, not self._workspace.complete
        launches = Launches(
            self._queues, layout, self._device_window, self._capacity, can_miss, self._processors
        )
        host_window = self._mapped(self.window.memory)
        self._graphs[self._recording] = self._queues[0].capture(
            lambda: launches.step(host_window, ops, self.program.limits.slots)
        )


def _release(allocations: list[int], pinned: list[Bytes]) -> None:
    for address in allocations:
        runtime.free(address)
    for memory in pinned:
        runtime.hostUnregister(native.address(memory))
