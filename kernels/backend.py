"""What the primary needs of a device, and the part of that which is the same for every kind."""

import abc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.exchange import Exchange
from strata.kernels.program import Buffer, Op, Program, Region
from strata.kernels.window import Window
from strata.kernels.workspace import Workspace
from strata.shm.segment import Bytes

_LOADING_THREADS = 4
_ROUTE_PRIOR_ROWS = 512  # a longer chunk needs nearly every expert anyway


class Backend(abc.ABC):
    """Use it in this order: `load`, `share`, `start`, and then `prepare` and `run` for each step."""

    description: str
    window: Window
    swaps_kv_axes: bool  # a page holds K as [head_dim][cell] and V as [cell][head_dim], or else the reverse

    def __init__(self, program: Program) -> None:
        self.program = program
        self.loan_bytes = 0  # of the cache, for the prepared window's buffers
        self._starts: dict[Region, int] = {}
        self._capacity = 0
        self._recorded: set[int] = set()

    def load(self) -> None:
        """Allocates the program's memory, and fills in the trunk's weights."""
        self._starts = {region: self._allocate(size, region) for region, size in self.program.sizes.items()}

        def fill(buffer: Buffer) -> None:
            assert buffer.content
            self.write(self.address_of(buffer), buffer.content())

        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            list(pool.map(fill, self.program.constants))

    def address_of(self, buffer: Buffer) -> int:
        """For scratch, in the window that was prepared last."""
        if buffer.region is Region.SCRATCH:
            return self._starts[buffer.region] + self.program.scratch(self._capacity)[0][buffer]
        return self._starts[buffer.region] + buffer.offset

    def page_address(self, page: int) -> int:
        return self._starts[Region.PAGES] + page * self.program.page_bytes

    def start(
        self,
        exchange: Exchange,
        arena: Bytes,
        workspace: Workspace,
        offsets: NDArray[np.int64] | None,
        route_prior: float = 0.0,
    ) -> None:
        """Fills the expert cache. Without `offsets`, the arena is the cache."""
        experts = self.program.experts
        self._workspace, self._route_prior, self._layers = workspace, route_prior, experts.native_layers()
        sources = [
            layer.offset + e * layer.blob_bytes for layer in self._layers for e in range(experts.experts)
        ]
        self._starts[Region.SCRATCH] = self._allocate(
            workspace.cache_start if offsets is None else workspace.total_bytes
        )
        cache = (
            native.address(arena) if offsets is None else self._starts[Region.SCRATCH] + workspace.cache_start
        )
        self._provided: dict[str, Any] = {
            "exchange": exchange.view_at(self._mapped(exchange.memory)),
            "arena": self._mapped(arena),
            "cache": cache,
            "offsets": self._allocate(8 * len(sources)),
            "alone": offsets is None,
            "picks": self._mapped(self.window.picks),
            "bias": self._mapped(self.window.bias),
            "seen": self._mapped(self.window.seen),
            "page_stride": self.program.page_bytes,
        }
        self.write(self._provided["offsets"], np.array(sources, np.int64) if offsets is None else offsets)
        for key, offset in enumerate([] if offsets is None else offsets.tolist()):
            if offset >= 0:
                self.write(
                    cache + offset, arena[sources[key] :][: self._layers[key // experts.experts].blob_bytes]
                )
        self.prepare(1)

    def prepare(self, rows: int) -> None:
        """Readies a window of this size. Nothing here may happen during a step."""
        if (capacity := self.program.capacity(rows)) == self._capacity:
            return
        self._capacity = capacity
        if capacity not in self._recorded:
            self._recorded.add(capacity)
            self._record([(op.name, self._bind(op)) for op in self.program.ops])
        lent_before, self.loan_bytes = self.loan_bytes, self._workspace.loan_bytes(capacity)
        if self.loan_bytes > lent_before:  # the planner empties the same slots
            table, experts = self._provided["offsets"], self.program.experts
            offsets = self.read(table, 8 * experts.layers * experts.experts).view(np.int64)
            self.write(table, np.where(offsets < self.loan_bytes, -1, offsets))

    def write(self, address: int, data: NDArray[Any]) -> None:
        self.copy(address, native.address(data), data.nbytes)

    def read_into(self, data: Bytes, address: int) -> None:
        self.copy(native.address(data), address, data.nbytes)

    def read(self, address: int, size: int) -> Bytes:
        self.read_into(data := np.empty(size, np.uint8), address)
        return data

    def _bind(self, op: Op) -> Any:
        args = op.bind(self.address_of, self._provided)
        if op.name == "experts":
            args.shape = self._layers[args.layer]
            args.max_entries = self._capacity * self.program.experts.top_k
            args.guesses = None if self._workspace.complete else args.guesses
        elif op.name == "gate":
            args.routers = 1 if self._workspace.complete else args.routers
            args.route_prior = self._route_prior if self._capacity <= _ROUTE_PRIOR_ROWS else 0.0
        return args

    @abc.abstractmethod
    def free_bytes(self) -> int | None:
        """What the program and the expert cache may take, if the device has memory of its own."""

    @abc.abstractmethod
    def share(self, exchange: Exchange, arena: Bytes) -> str | None:
        """Lets the device reach host memory. Returns the reason if it cannot reach the arena."""

    @abc.abstractmethod
    def run(self) -> None:
        """Computes the prepared window, and returns when its picks are in."""

    @abc.abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abc.abstractmethod
    def _allocate(self, size: int, region: Region | None = None) -> int:
        """Zeroed memory that lives as long as the back end."""

    @abc.abstractmethod
    def _mapped(self, memory: NDArray[Any]) -> int:
        """Where the device sees host memory."""

    @abc.abstractmethod
    def _record(self, ops: list[tuple[str, Any]]) -> None:
        """Records the step for the capacity in hand."""
