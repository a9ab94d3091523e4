"""What the primary needs of a device, and the part of that which is the same for every kind."""

import abc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from strata.kernels import native
from strata.kernels.abi import PAGE
from strata.kernels.graph.batch import Batch
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.op import Op, OpType, Runtime
from strata.kernels.graph.program import Pass, Program
from strata.kernels.graph.waves import NO_WAVES, Waves
from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload.exchange import Exchange
from strata.kernels.offload.pinning import PinnedMemory
from strata.kernels.runtime.resident_places import ResidentPlaces
from strata.shm import segment
from strata.shm.segment import Bytes

_LOADING_THREADS = 6
_ROUTE_PRIOR_ROWS = 512  # a longer chunk needs nearly every expert anyway


class Backend(abc.ABC):
    """Use it in this order: `share`, `load`, `start`, and then `prepare` and `run` for each step."""

    description: str
    batch: Batch
    pinned: PinnedMemory
    blocked_kv: bool  # see KvLayout

    def __init__(self, program: Program) -> None:
        self.program = program
        # Experts may use the cache between these two offsets. The batch's buffers and the KV have the rest.
        self.loan_bytes = self.cache_end = 0
        self.waves = NO_WAVES  # their ring is the end of the loan
        self.open_pages = program.limits.reserved_pages or program.limits.pages
        # Pages that the expert cache lends lie in the workspace, each with its index beside it.
        self._in_workspace = () if program.limits.reserved_pages is None else (Region.PAGES, Region.INDEX)
        self._strides = program.strides | dict.fromkeys(self._in_workspace, program.page_bytes)
        self._places = ResidentPlaces.of(program)
        self._starts: dict[Region, int] = {}
        self._capacity = 0
        self._pass = Pass.STEP
        self._recorded: set[int] = set()
        self._graph_keys: dict[tuple[int, Pass, bool, Waves], int] = {}
        self._graph_key = 0  # of the recorded graph for the prepared pass and capacity
        self._loans: dict[int, tuple[int, Waves]] = {}  # by capacity, for the open pages

    def load(self) -> None:
        self.allocate_program()
        self.write_trunk()

    def allocate_program(self) -> None:
        if ngrams := self.program.ngrams:  # first, as the regions may use up what can be pinned
            self._ngram_tiles = self._reachable_memory(ngrams.tiles_bytes(self.program.limits.rows))
            self._gather_ngrams = ngrams.gatherer(self.batch, self._ngram_tiles)
        self._starts = {
            region: self._allocate(size, region)
            for region, size in self.program.sizes.items()
            if region not in self._in_workspace
        }

    def write_trunk(self) -> None:
        """It may run on another thread, but must end before `start`."""

        def write(buffer: Buffer) -> None:
            assert buffer.content
            self.write(self.address_of(buffer), buffer.content())

        # The largest first, so that no thread is left alone with one at the end.
        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            list(pool.map(write, sorted(self.program.constants, key=lambda buffer: -buffer.size)))

    def address_of(self, buffer: Buffer) -> int:
        """For scratch, in the batch that was prepared last."""
        if self._pass is Pass.KEEP and buffer in self.program.keep_scratch:
            return self._starts[Region.TABLES] + self.program.keep_scratch[buffer]
        if buffer.region is Region.SCRATCH:
            return self._starts[buffer.region] + self.program.scratch(self._capacity)[0][buffer]
        return self._starts[buffer.region] + buffer.offset

    def read_page(self, page: int, into: Bytes) -> None:
        for address, part in self._page_parts(page):
            self.read_into(into[part], address)

    def write_page(self, page: int, data: Bytes) -> None:
        for address, part in self._page_parts(page):
            self.write(address, data[part])
        self._forget_resident()

    def copy_page(self, target: int, source: int) -> None:
        for (to, part), (origin, _) in zip(self._page_parts(target), self._page_parts(source), strict=True):
            self.copy(to, origin, part.stop - part.start)
        self._forget_resident()

    def write_page_table(self, slot: int, pages: list[int]) -> None:
        table = self.program.page_table
        line = self.address_of(table) + slot * (table.size // self.program.limits.slots)
        self.write(line, np.array(pages, np.int32))
        if (places := self._places) and (changed := places.keep(pages)):
            assert self.program.resident_tags
            for place in changed:
                self._zero(
                    self.address_of(self.program.resident_tags) + 4 * places.lines * place, 4 * places.lines
                )
            self.write(self.address_of(places.buffer), places.table)

    def resize_kv(self, pages: int) -> None:
        """Opens the pages with the highest so many numbers. A step must follow before any closes again."""
        total = self.program.limits.pages
        if self._in_workspace and (taken := pages - max(self.open_pages, self._workspace.own_pages)) > 0:
            # Attention multiplies unused positions by 0, so an expert's bytes must not read as NaN there.
            self._zero(self._address_in(Region.PAGES, total - pages), taken * self.program.page_bytes)
        self.open_pages, self._loans = pages, {}

    def read_state(self, slot: int, into: Bytes) -> None:
        self.read_into(into, self._address_in(Region.STATES, slot))

    def write_state(self, slot: int, data: Bytes) -> None:
        self.write(self._address_in(Region.STATES, slot), data)

    def read_logits(self, first: int, count: int) -> Bytes:
        """Of the outputs of the pass that ran last."""
        row_bytes = 4 * self.program.vocabulary
        return self.read(
            self.address_of(self.program.logits(self._pass)) + first * row_bytes, count * row_bytes
        )

    def digests(self, slot: int, pages: list[int], positions: int) -> list[tuple[str, bytes]]:
        """Each piece of a sequence's state, in the order of the layers: its part's name, and its digest."""
        digests = {buffer: xxhash.xxh3_128() for buffer in self.program.buffers if buffer.part}
        for start, page in zip(range(0, positions, PAGE), pages, strict=False):
            for region in (Region.PAGES, Region.INDEX):
                data = self.read(self._address_in(region, page), self.program.strides[region])
                for buffer, digest in digests.items():
                    if buffer.region is region and buffer.layout:
                        own = data[buffer.offset :][: buffer.size]
                        digest.update(buffer.layout.valid_bytes(own, positions - start, self.blocked_kv))
        for buffer, digest in digests.items():
            if buffer.region is Region.STATES and positions:
                state = self.read(self._address_in(Region.STATES, slot) + buffer.offset, buffer.size)
                layout = buffer.layout
                digest.update(layout.valid_bytes(state, positions, self.blocked_kv) if layout else state.data)
        return [(buffer.part or "", digest.digest()) for buffer, digest in digests.items()]

    def start(
        self,
        exchange: Exchange,
        arena: Bytes,
        workspace: Workspace,
        offsets: NDArray[np.int64] | None,
        route_prior: float = 0.0,
        reads_ahead: bool = False,
    ) -> None:
        """Allocates the expert cache, which the caller then fills. Without `offsets` there is none.

        With `reads_ahead`, experts are predicted even so, for the disk's sake.
        """
        experts = self.program.experts
        self._workspace, self._route_prior, self._layers = workspace, route_prior, experts.native_layers()
        self.arena = arena  # the ops point into it
        self._reads_ahead, keys = reads_ahead, experts.layers * experts.experts
        self._starts[Region.SCRATCH] = self._allocate(
            workspace.cache_start if offsets is None else workspace.total_bytes, Region.SCRATCH
        )
        self.cache_address = self._starts[Region.SCRATCH] + workspace.cache_start
        self._has_cache = offsets is not None
        self.cache_end, self._can_miss = workspace.cache_bytes, not workspace.complete
        if self._in_workspace:
            self._starts[Region.PAGES] = self.cache_address + workspace.kv_offset(self.program.limits.pages)
            self._starts[Region.INDEX] = self._starts[Region.PAGES] + self.program.strides[Region.PAGES]
        self._supplied: dict[Runtime, Any] = {
            Runtime.EXCHANGE: exchange.view_at(self._mapped(exchange.memory)),
            Runtime.ARENA: self._mapped(arena),
            Runtime.EXPERT_CACHE: self.cache_address,
            Runtime.EXPERT_OFFSETS: self._allocate(8 * keys),
            Runtime.SAMPLES: self._mapped(self.batch.samples),
            Runtime.LOGIT_BIAS: self._mapped(self.batch.bias),
            Runtime.TOKEN_SETS: self._mapped(self.batch.token_sets),
            Runtime.PAGE_STRIDE: self._strides[Region.PAGES],
            Runtime.INDEX_STRIDE: self._strides[Region.INDEX],
            Runtime.STATE_STRIDE: self.program.state_bytes,
        }
        self.write(self._supplied[Runtime.EXPERT_OFFSETS], np.full(keys, -1) if offsets is None else offsets)
        self.prepare(1)

    def prepare(self, rows: int, kind: Pass = Pass.STEP) -> None:
        """Readies a batch of this size. Nothing here may happen during a step."""
        capacity = self.program.capacity(rows)
        if capacity == self._capacity and kind is self._pass and self._loans:
            return
        self._capacity, self._pass = capacity, kind
        if capacity not in self._loans:
            self._loans[capacity] = (
                self._workspace.loan_bytes(capacity, self.open_pages),
                self._workspace.waves(capacity, self.open_pages) if self._has_cache else NO_WAVES,
            )
        buffer_bytes, self.waves = self._loans[capacity]
        ring_bytes = self.waves.ring_bytes(self.program.experts)
        self._lend(buffer_bytes + ring_bytes, self._workspace.cache_end(self.open_pages))
        variant = (capacity, kind, self._can_miss, self.waves)
        self._graph_key = self._graph_keys.setdefault(variant, len(self._graph_keys))
        if self._graph_key not in self._recorded:
            self._recorded.add(self._graph_key)
            ops = self.program.pass_ops(kind, predicts=self._reads_ahead or self._can_miss)
            self._record([(op.type, self._bind(op)) for op in ops])

    def launch(self) -> None:
        """Starts the prepared batch, which must then be left alone until `wait` returns."""
        if self.program.ngrams and self._pass is Pass.STEP:
            self._gather_ngrams()
        self._launch()

    def run(self) -> None:
        self.launch()
        self.wait()

    def enqueue(self) -> None:
        """Runs a prepared pass that has no outputs. It may finish later, but the batch is free at once."""
        self.run()

    def write(self, address: int, data: NDArray[Any]) -> None:
        self.copy(address, native.address(data), data.nbytes)

    def read_into(self, data: Bytes, address: int) -> None:
        self.copy(native.address(data), address, data.nbytes)

    def read(self, address: int, size: int) -> Bytes:
        self.read_into(data := np.empty(size, np.uint8), address)
        return data

    def _lend(self, loan_bytes: int, cache_end: int) -> None:
        """Unmaps the experts outside these offsets. The planner does the same when the step starts."""
        if loan_bytes > self.loan_bytes or cache_end < self.cache_end:
            self._can_miss = True  # a complete cache has had quicker passes so far
            table, experts = self._supplied[Runtime.EXPERT_OFFSETS], self.program.experts
            offsets = self.read(table, 8 * experts.layers * experts.experts).view(np.int64)
            ends = offsets + np.repeat([shape.blob_bytes for shape in experts.shapes], experts.experts)
            self.write(table, np.where((offsets < loan_bytes) | (ends > cache_end), -1, offsets))
        self.loan_bytes, self.cache_end = loan_bytes, cache_end

    def _address_in(self, region: Region, number: int) -> int:
        return self._starts[region] + number * self._strides[region]

    def _page_parts(self, page: int) -> list[tuple[int, slice]]:
        """Where each part of a page lies on the device, and in a copy."""
        kv_bytes, all_bytes = self.program.strides[Region.PAGES], self.program.page_bytes
        parts = {Region.PAGES: slice(0, kv_bytes), Region.INDEX: slice(kv_bytes, all_bytes)}
        return [
            (self._address_in(region, page), part) for region, part in parts.items() if part.stop > part.start
        ]

    def _forget_resident(self) -> None:
        if tags := self.program.resident_tags:
            self.write(self.address_of(tags), np.zeros(tags.size, np.uint8))

    def _bind(self, op: Op) -> Any:
        def supply(value: Runtime) -> Any:
            match value:
                case Runtime.EXPERT_LAYER:
                    return self._layers[op.values["layer"]]
                case Runtime.MAX_ENTRIES:
                    return self._capacity * self.program.experts.top_k
                case Runtime.ROUTE_PRIOR:
                    return self._route_prior if self._capacity <= _ROUTE_PRIOR_ROWS else 0.0
                case Runtime.NGRAM_TILES:
                    return self._mapped(self._ngram_tiles)
            return self._supplied[value]

        return op.bind(self.address_of, supply)

    @abc.abstractmethod
    def free_bytes(self) -> int | None:
        """What the program and the expert cache may take, if the device has memory of its own."""

    @abc.abstractmethod
    def share(self, exchange: Exchange) -> None:
        """Lets the device reach the exchange."""

    @abc.abstractmethod
    def export_workspace(self) -> bytes:
        """The handle by which a peer maps it. Raises OSError if there can be none."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Returns when the batch's samples are in."""

    @abc.abstractmethod
    def _launch(self) -> None: ...

    def host_memory(self, size: int) -> Bytes:
        """RAM for copies of the device's memory, as fast to copy to as can be had."""
        self.pinned.try_pin(memory := segment.private(size))
        return memory

    @abc.abstractmethod
    def _reachable_memory(self, size: int) -> Bytes:
        """RAM that the device can reach."""

    @abc.abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abc.abstractmethod
    def _zero(self, address: int, size: int) -> None: ...

    @abc.abstractmethod
    def _allocate(self, size: int, region: Region | None = None) -> int:
        """Zeroed memory that lives as long as the back end."""

    @abc.abstractmethod
    def _mapped(self, memory: NDArray[Any]) -> int:
        """Where the device sees host memory."""

    @abc.abstractmethod
    def _record(self, ops: list[tuple[OpType, Any]]) -> None:
        """Turns the bound ops into something that can be replayed for the prepared pass and capacity."""
