"""The CPU as a device: the step is a native list of ops, run on a thread pool."""

import ctypes
import weakref
from typing import Any

from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.graph.batch import Batch
from strata.kernels.graph.buffer import Region
from strata.kernels.graph.op import OpType
from strata.kernels.graph.program import Program
from strata.kernels.offload.exchange import SPIN_NS, Exchange
from strata.kernels.offload.pinning import PinnedMemory
from strata.kernels.runtime.backend import Backend
from strata.shm import segment
from strata.shm.segment import Bytes


def describe(isa: str, threads: int) -> str:
    return f"CPU ({native.choose_isa(isa)}, {threads} thread{'s' * (threads > 1)})"


class CpuBackend(Backend):
    blocked_kv = False

    def __init__(self, program: Program, isa: str, threads: int, spin: bool) -> None:
        super().__init__(program)
        self.description = describe(isa, threads)
        self.batch = Batch(
            program.limits.rows, program.vocabulary, segment.private, program.limits.logits_rows
        )
        self._memory: list[Bytes] = []
        self._has_peers = False
        self.pinned = PinnedMemory()
        self._library = native.cpu_kernels(isa)
        self._machine = self._library.machine_create(
            threads, SPIN_NS * spin, native.address(self.batch.memory)
        )
        weakref.finalize(self, self._library.machine_destroy, self._machine)

    def free_bytes(self) -> None:
        return None

    def share(self, exchange: Exchange) -> None:
        self._exchange = exchange  # the ops and the pool point into it
        self._has_peers = exchange.layout.peers > 0

    def export_workspace(self) -> bytes:
        return self._workspace_handle

    def wait(self) -> None:
        self._library.machine_select(self._machine, self._graph_key)
        self._library.machine_run(self._machine)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def _zero(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def _launch(self) -> None:
        """The caller is one of the pool's threads, so the work is done in `wait`."""

    def _reachable_memory(self, size: int) -> Bytes:
        return segment.private(size)

    def _allocate(self, size: int, region: Region | None = None) -> int:
        if region is Region.SCRATCH and self._has_peers:
            memory, self._workspace_handle = segment.exported("workspace", size)
        else:
            memory = segment.private(size)
        self._memory.append(memory)
        return native.address(memory)

    def _mapped(self, memory: NDArray[Any]) -> int:
        return native.address(memory)

    def _record(self, ops: list[tuple[OpType, Any]]) -> None:
        self._library.machine_select(self._machine, self._graph_key)
        for kind, args in ops:
            getattr(self._library, f"record_{kind.name}")(self._machine, ctypes.byref(args))
