"""The native store of expert_store.h, which decides where each expert lies in RAM."""

import ctypes
import weakref

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi, native
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.offload.arena import ArenaLayout
from strata.kernels.offload.exchange import Exchange, ExchangeLayout
from strata.kernels.offload.expert_files import ExpertFiles
from strata.shm import segment
from strata.shm.segment import Bytes


class ExpertStore:
    def __init__(
        self, layout: ArenaLayout, exchange: Exchange, arena: Bytes, files: ExpertFiles | None, cores: int
    ) -> None:
        """It starts empty. `cores` is how many threads may copy within RAM at once."""
        self.layout, self.exchange, self.arena, self.files = layout, exchange, arena, files
        offsets, layers = layout.slot_offsets(), layout.experts.native_layers()
        slots = exchange.arena_slots
        slots["offset"][: len(offsets)], slots["key"] = offsets, -1
        slots["key"][layout.bounce_slots : len(offsets)] = layout.slot_keys
        exchange.header.arena_bytes = layout.slot_bytes
        exchange.header.read_mode = files.mode if files else abi.BUFFERED_READS
        setup = abi.StoreSetup(
            exchange=ctypes.addressof(exchange.view),
            layers=ctypes.addressof(layers),
            files=ctypes.addressof(files.native) if files else None,
            arena=native.address(arena),
            bounce_slots=layout.bounce_slots,
            slots=len(offsets),
            cores=cores,
        )
        self._host = native.host()
        self.handle = self._host.store_create(ctypes.byref(setup))
        # The threads use all of these until the store is destroyed.
        weakref.finalize(
            self, _destroy, self.handle, (exchange.view, exchange.mappings, layers, files, arena)
        )

    @classmethod
    def simulated(cls, experts: ExpertLayout, helpers: int = 0) -> "ExpertStore":
        """A store that has no memory, and behaves as if it held every expert."""
        layout = ExchangeLayout(experts, 1, alone=True, helpers=("helper",) * helpers)
        exchange = Exchange(layout, segment.private(layout.total_bytes), spin=False, patience_s=1)
        return cls(ArenaLayout(experts, experts.total_bytes, False), exchange, segment.private(0), None, 1)

    def set_frequencies(self, frequencies: NDArray[np.float64]) -> None:
        self._host.store_set_frequencies(self.handle, native.address(frequencies), len(frequencies))

    def set_pinned_bytes(self, size: int) -> None:
        """The primary reaches only the arena's first so many bytes."""
        self._host.store_set_pinned_bytes(self.handle, size)
        self.exchange.header.pinned_bytes = min(size - self.layout.bounce_bytes, self.layout.slot_bytes)

    def set_borrowed_bytes(self, size: int) -> None:
        """What a prefill's buffers take of the primary's cache. Call it before the planner is made."""
        self._host.store_set_borrowed_bytes(self.handle, size)

    def load_in_background(self) -> None:
        """Starts to fill the slots that hold nothing of value. Call it only between steps."""
        self._host.store_load_in_background(self.handle)


def _destroy(handle: int, _kept_alive: object) -> None:
    native.host().store_destroy(handle)
