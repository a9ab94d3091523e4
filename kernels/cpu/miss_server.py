"""The CPU tier: it computes the experts that each plan gives it, straight from the arena."""

import ctypes
import weakref

from strata.kernels import native
from strata.kernels.abi import MissClient
from strata.kernels.offload.exchange import Exchange
from strata.shm import segment
from strata.shm.segment import Bytes

_IDLE_NS = _BUSY_NS = 100_000_000  # how long `serve` may keep its caller from reading messages


class MissServer:
    def __init__(self, stages: list[tuple[Exchange, Bytes]], isa: str, threads: int) -> None:
        """Each stage has an exchange, and its part of the arena."""
        self._stages = [
            (exchange, exchange.layout.experts.native_layers(), arena) for exchange, arena in stages
        ]
        self._clients = (MissClient * len(stages))(
            *(
                MissClient(
                    ctypes.addressof(exchange.view),
                    ctypes.addressof(layers),
                    native.address(arena),
                )
                for exchange, layers, arena in self._stages
            )
        )
        self._spin_ns = stages[0][0].spin_ns
        self._activated = segment.private(max(exchange.layout.activated_bytes for exchange, _ in stages))
        self._library = native.cpu_kernels(isa)
        self._machine = self._library.machine_create(threads, self._spin_ns, None)
        self._busy = False
        weakref.finalize(self, self._library.machine_destroy, self._machine)

    def serve(self) -> None:
        self._busy = self._library.serve_misses(
            self._machine,
            self._clients,
            len(self._clients),
            native.address(self._activated),
            self._spin_ns * self._busy,
            _IDLE_NS,
            _BUSY_NS,
        )
