"""What the primary needs of a device, and the part of that which is the same for every kind."""

import abc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.exchange import Exchange
from strata.kernels.program import Buffer, Program, Region
from strata.kernels.window import Window
from strata.shm.segment import Bytes

_LOADING_THREADS = 4


class Backend(abc.ABC):
    """Use it in this order: `load`, `share`, `start`, and then `run` for each step."""

    description: str
    window: Window
    swaps_kv_axes: bool  # a page holds K as [head_dim][cell] and V as [cell][head_dim], or else the reverse

    def __init__(self, program: Program) -> None:
        self.program = program
        self.can_miss = True
        self._starts: dict[Region, int] = {}

    def load(self) -> None:
        """Allocates the program's memory, and fills in the trunk's weights."""
        self._starts = {region: self._allocate(size, region) for region, size in self.program.sizes.items()}

        def fill(buffer: Buffer) -> None:
            assert buffer.content
            self.write(self.address_of(buffer), buffer.content())

        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            list(pool.map(fill, self.program.constants))

    def address_of(self, buffer: Buffer) -> int:
        return self._starts[buffer.region] + buffer.offset

    def page_address(self, page: int) -> int:
        return self._starts[Region.PAGES] + page * self.program.page_bytes

    def start(
        self, exchange: Exchange, arena: Bytes, cache_bytes: int, offsets: NDArray[np.int64] | None
    ) -> None:
        """Fills the expert cache, and records the step. Without `offsets`, the arena is the cache."""
        experts = self.program.experts
        layers = experts.native_layers()
        sources = [layer.offset + e * layer.blob_bytes for layer in layers for e in range(experts.experts)]
        if alone := offsets is None:
            cache, offsets = native.address(arena), np.array(sources, np.int64)
        else:
            cache = self._allocate(cache_bytes + experts.staging_bytes)
            for key in np.flatnonzero(offsets >= 0).tolist():
                blob = arena[sources[key] :][: layers[key // experts.experts].blob_bytes]
                self.write(cache + int(offsets[key]), blob)
        assert offsets is not None
        self.can_miss = bool((offsets < 0).any())
        provided = {
            "exchange": exchange.view_at(self._mapped(exchange.memory)),
            "arena": self._mapped(arena),
            "cache": cache,
            "offsets": self._allocate(offsets.nbytes),
            "alone": alone,
            "picks": self._mapped(self.window.picks),
            "bias": self._mapped(self.window.bias),
            "seen": self._mapped(self.window.seen),
            "page_stride": self.program.page_bytes // 2,
        }
        self.write(provided["offsets"], offsets)  # type: ignore[arg-type]
        bound = [(op.name, op.bind(self.address_of, provided)) for op in self.program.ops]
        for name, args in bound:
            if name == "experts":
                args.shape = layers[args.layer]
        self._record(bound)

    @abc.abstractmethod
    def free_bytes(self) -> int | None:
        """What the program and the expert cache may take, if the device has memory of its own."""

    @abc.abstractmethod
    def share(self, exchange: Exchange, arena: Bytes) -> str | None:
        """Lets the device reach host memory. Returns the reason if it cannot reach the arena."""

    @abc.abstractmethod
    def prepare(self, rows: int) -> None:
        """Does whatever a window of this size needs that must not happen during a step."""

    @abc.abstractmethod
    def run(self, rows: int) -> None:
        """Computes the window, and returns when its picks are in."""

    @abc.abstractmethod
    def write(self, address: int, data: NDArray[Any]) -> None: ...

    @abc.abstractmethod
    def read(self, address: int, size: int) -> Bytes: ...

    @abc.abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abc.abstractmethod
    def _allocate(self, size: int, region: Region | None = None) -> int:
        """Zeroed memory that lives as long as the back end."""

    @abc.abstractmethod
    def _mapped(self, memory: NDArray[Any]) -> int:
        """Where the device sees host memory."""

    @abc.abstractmethod
    def _record(self, ops: list[tuple[str, Any]]) -> None: ...
