"""The CPU tier: it computes the experts that each plan gives it, straight from the arena."""

import ctypes
import weakref

from strata.kernels import native
from strata.kernels.abi import MissClient
from strata.kernels.offload.exchange import Exchange
from strata.shm.segment import Bytes

_IDLE_NS = _BUSY_NS = 100_000_000  # how long `serve` may keep its caller from reading messages
PLANNER_GUEST, PRIMARY_GUEST = range(2)


class MissServer:
    def __init__(self, stages: list[tuple[Exchange, Bytes]], isa: str, threads: int, guests: int = 0) -> None:
        """Each stage has an exchange, and its part of the arena. With `guests` there is only one."""
        self._stages = [_Stage(*stage) for stage in stages]
        self._clients = (MissClient * len(stages))(*(stage.client for stage in self._stages))
        self._spin_ns = stages[0][0].spin_ns
        self._library = native.cpu_kernels(isa)
        self._machine = self._library.miss_machine_create(threads, guests, self._clients)
        self._busy = False
        weakref.finalize(self, self._library.machine_destroy, self._machine)

    def serve(self) -> None:
        self._busy = self._library.serve_misses(
            self._machine, self._clients, len(self._clients), self._spin_ns * self._busy, _IDLE_NS, _BUSY_NS
        )


class Guest:
    """Lets another worker's thread take tasks from the CPU tier, while it would otherwise only poll."""

    def __init__(self, exchange: Exchange, arena: Bytes, isa: str, number: int) -> None:
        self._stage, self._library = _Stage(exchange, arena), native.cpu_kernels(isa)
        self._handle: int = self._library.guest_create(ctypes.byref(self._stage.client), number)
        weakref.finalize(self, self._library.guest_destroy, self._handle)

    @property
    def native_work(self) -> tuple[int, int]:
        """A function that does what there is to do, and its argument."""
        return ctypes.cast(self._library.guest_work, ctypes.c_void_p).value or 0, self._handle

    def work_through(self, step: int) -> None:
        """Returns when the step has no more work for the CPU, or has had none for a while."""
        self._library.guest_work_through(self._handle, step)


class _Stage:
    """Keeps alive what a MissClient points to."""

    def __init__(self, exchange: Exchange, arena: Bytes) -> None:
        layers = exchange.layout.experts.native_layers()
        self._parts = exchange, layers, arena
        self.client = MissClient(
            ctypes.addressof(exchange.view), ctypes.addressof(layers), native.address(arena)
        )
