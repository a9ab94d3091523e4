"""One NVIDIA GPU as this process uses it: its memory, and the RAM that is pinned for it."""

import weakref
from typing import Any

from cupy.cuda import runtime
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.offload.pinning import PinnedMemory
from strata.shm import segment
from strata.shm.segment import Bytes

_OVERLAP_IN_GRAPHS = 12030  # the first driver that captures overlapping kernels
_MAPPED = 2  # cudaHostRegisterMapped


class Gpu:
    def __init__(self, index: int) -> None:
        runtime.setDevice(index)
        properties = runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.processors: int = properties["multiProcessorCount"]
        self.architecture: int = 10 * properties["major"] + properties["minor"]
        self.overlaps: bool = properties["major"] >= 9 and runtime.driverGetVersion() >= _OVERLAP_IN_GRAPHS
        self._index = index
        self.pinned = PinnedMemory(_register, lambda memory: runtime.hostUnregister(native.address(memory)))
        self._allocations: list[int] = []
        weakref.finalize(self, _release, self._allocations, self.pinned).atexit = False

    def free_bytes(self) -> int:
        return int(runtime.memGetInfo()[0])

    def allocate(self, size: int, stream: int) -> int:
        """Memory that is zeroed for what follows on the stream, and lives as long as the GPU."""
        size = max(size, 1)
        address: int = runtime.malloc(size)
        self._allocations.append(address)
        runtime.memsetAsync(address, 0, size, stream)
        return address

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        runtime.setDevice(self._index)  # the current device is set per thread
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream)
        runtime.streamSynchronize(stream)

    def pinned_memory(self, size: int) -> Bytes:
        self.pinned.require(memory := segment.private(size))
        return memory

    def mapped(self, memory: NDArray[Any]) -> int:
        """Where the GPU sees pinned memory."""
        return int(runtime.pointerGetAttributes(native.address(memory)).devicePointer or 0)

    def export(self, allocation: int) -> bytes:
        """A CUDA IPC handle. Raises OSError where the driver has none."""
        try:
            return bytes(runtime.ipcGetMemHandle(allocation))
        except runtime.CUDARuntimeError as error:
            raise OSError(str(error)) from None

    def open_exported(self, handle: bytes, index: int) -> int:
        """Maps what another process has exported from GPU `index`, or raises OSError."""
        try:
            if index != self._index and not runtime.deviceCanAccessPeer(self._index, index):
                raise OSError(f"GPU {self._index} has no peer access to GPU {index}")
            return int(runtime.ipcOpenMemHandle(handle))
        except runtime.CUDARuntimeError as error:
            raise OSError(str(error)) from None


def _register(memory: Bytes) -> str | None:
    try:
        runtime.hostRegister(native.address(memory), memory.nbytes, _MAPPED)
    except runtime.CUDARuntimeError as error:
        return str(error)
    return None


def _release(allocations: list[int], pinned: PinnedMemory) -> None:
    for address in allocations:
        runtime.free(address)
    pinned.release()
