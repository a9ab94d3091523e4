"""A CPU as a helper or peer, with a cache of its own."""

import ctypes
import weakref

from strata.kernels import native
from strata.kernels.cpu.backend import describe
from strata.kernels.offload.exchange import Exchange
from strata.kernels.offload.helper import Helper
from strata.kernels.offload.pinning import PinnedMemory
from strata.shm import segment
from strata.shm.segment import Bytes


class CpuHelper(Helper):
    def __init__(self, exchange: Exchange, number: int, isa: str, threads: int) -> None:
        super().__init__(exchange, number)
        self.pinned = PinnedMemory()
        self.description = describe(isa, threads)
        self._kept: list[Bytes] = []
        self._activated = self._allocate(exchange.layout.activated_bytes)
        self._library = native.cpu_kernels(isa)
        self._machine = self._library.machine_create(threads, exchange.spin_ns, None)
        weakref.finalize(self, self._library.machine_destroy, self._machine)

    def free_bytes(self) -> None:
        return None

    def _allocate(self, size: int) -> int:
        self._kept.append(segment.private(size))
        return native.address(self._kept[-1])

    def _copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def _mapped(self, memory: Bytes) -> int:
        return native.address(memory)

    def _open(self, handle: bytes, index: int) -> int:
        self._kept.append(segment.open_exported(handle))
        return native.address(self._kept[-1])

    def _serve(self, spin_ns: int, idle_ns: int) -> bool:
        memory = ctypes.byref(self._memory)
        return bool(
            self._library.serve_as_helper(
                self._machine, self._exchange.pointer, memory, self._activated, spin_ns, idle_ns
            )
        )
