"""A device that holds experts for a primary and computes their rows: what is the same for every kind."""

import abc
import ctypes

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.abi import HelperMemory
from strata.kernels.offload.exchange import CACHE_BYTES, DIRECT, Exchange
from strata.kernels.offload.expert_files import ExpertFiles
from strata.kernels.offload.pinning import PinnedMemory
from strata.shm.segment import Bytes

_IDLE_NS = 100_000_000  # how long `serve` may keep its caller from reading messages


class Helper(abc.ABC):
    """Use it in this order: `start`, for a peer `reach_primary`, and then `serve` in a loop."""

    description: str
    pinned: PinnedMemory

    def __init__(self, exchange: Exchange, number: int) -> None:
        """`number` is its place among its primary's helpers."""
        self._exchange = exchange
        self._layout = exchange.layout.experts
        self._layers = self._layout.native_layers()
        self._memory = HelperMemory(layers=ctypes.addressof(self._layers), index=number)
        self._busy = False

    def start(self, arena: Bytes, offsets: NDArray[np.int64], files: ExpertFiles) -> int:
        """Fills the cache, and returns its size. offsets: [key], or -1."""
        held = (offsets >= 0).reshape(self._layout.layers, -1).sum(axis=1)
        cache_bytes = int(held @ [shape.blob_bytes for shape in self._layout.shapes])
        self._arena, view = arena, self._exchange.view_at(self._mapped(self._exchange.memory))
        memory = self._memory
        memory.arena, memory.operands, memory.results = native.address(arena), view.operands, view.results
        memory.cache = self._allocate(cache_bytes)
        files.read_all(
            offsets, lambda at, blob: self._copy(memory.cache + at, native.address(blob), blob.nbytes)
        )
        self._exchange.helper_queue(memory.index)[CACHE_BYTES] = cache_bytes
        return cache_bytes

    def reach_primary(self, handle: bytes, index: int, cache_start: int) -> None:
        """From now on, rows pass through the primary's own memory. Raises OSError if they cannot."""
        self._memory.primary_cache = self._open(handle, index) + cache_start
        self._exchange.helper_queue(self._memory.index)[DIRECT] = True

    def serve(self) -> None:
        self._busy = self._serve(self._exchange.spin_ns * self._busy, _IDLE_NS)

    @abc.abstractmethod
    def free_bytes(self) -> int | None:
        """None if the device has no memory of its own."""

    @abc.abstractmethod
    def _allocate(self, size: int) -> int: ...

    @abc.abstractmethod
    def _copy(self, target: int, source: int, size: int) -> None: ...

    @abc.abstractmethod
    def _mapped(self, memory: Bytes) -> int:
        """Where the device sees host memory."""

    @abc.abstractmethod
    def _open(self, handle: bytes, index: int) -> int:
        """Where the device sees the workspace that the primary, on device `index`, has exported."""

    @abc.abstractmethod
    def _serve(self, spin_ns: int, idle_ns: int) -> bool: ...
