"""The CPU tier: it computes the experts that each plan gives it, straight from the arena."""

import weakref

from strata.kernels import native
from strata.kernels.exchange import Exchange
from strata.shm import segment
from strata.shm.segment import Bytes

_IDLE_NS = _BUSY_NS = 100_000_000  # how long `serve` may keep its caller from the mail


class MissServer:
    def __init__(self, exchange: Exchange, arena: Bytes, isa: str, threads: int) -> None:
        self._exchange = exchange
        self._arena = arena
        self._layers = exchange.layout.experts.native_layers()
        self._activated = segment.private(exchange.layout.activated_bytes)
        self._library = native.cpu_kernels(isa)
        self._machine = self._library.machine_create(threads, exchange.spin_ns, None)
        self._busy = False
        weakref.finalize(self, self._library.machine_destroy, self._machine)

    def serve(self) -> None:
        self._busy = self._library.serve_misses(
            self._machine,
            self._exchange.pointer,
            self._layers,
            native.address(self._arena),
            native.address(self._activated),
            self._exchange.spin_ns * self._busy,
            _IDLE_NS,
            _BUSY_NS,
        )
