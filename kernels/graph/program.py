"""A recorded step: its ops, and the place of every buffer. The budget and the back ends both read it."""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any

from numpy.typing import NDArray

from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.graph.kv_layout import IndexLayout, KvLayout
from strata.kernels.graph.ngram_table import NgramTable

_ALIGNMENT = 256


class Region(Enum):
    WEIGHTS = auto()
    HOST_WEIGHTS = auto()  # read a row at a time, so a GPU leaves them in RAM
    SCRATCH = auto()  # laid out anew for each capacity of batch
    TABLES = auto()
    PAGES = auto()  # state that can be cut back to any position; an offset counts from the start of a page
    INDEX = auto()  # likewise, but on the device even when the KV is not
    STATES = auto()  # recurrent state, which needs snapshots; an offset counts from the start of a slot
    RESIDENT = auto()  # the KV that a GPU keeps when the pages lie in RAM


class Pass(IntEnum):
    STEP = 0
    KEEP = 1  # replays accepted drafts into the recurrent state
    FOLLOW = 2  # the MTP layer over the step's rows, each with its next token
    DRAFT = 3  # the MTP layer over its own last outputs


@dataclass(eq=False)
class Buffer:
    region: Region
    size: int  # in scratch: of one row
    content: Callable[[], NDArray[Any]] | None = None
    most_rows: int | None = None  # in scratch: it holds no more than so many of a batch's rows
    offset: int = 0  # outside scratch
    part: str | None = None  # of the state hash; a drafter's state is in none
    cells: KvLayout | IndexLayout | None = None  # in a page

    def bytes_for(self, rows: int) -> int:
        return _aligned(self.size * min(rows, self.most_rows or rows))


@dataclass(frozen=True)
class Limits:
    rows: int  # in a batch
    context: int
    slots: int
    pages: int
    int8_kv: bool = False
    mtp: bool = False  # whether to load the MTP layer, if the model has one
    resident_pages: int | None = (
        None  # if sparse attention is to keep its KV in RAM: so many stay on the device
    )


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    args: type[ctypes.Structure]
    values: dict[str, Any]  # by field: numbers, buffers, such mappings, or lists of them

    def buffers(self) -> Iterator[Buffer]:
        return _buffers_in(self.values)

    def bind(self, address_of: Callable[[Buffer], int], provided: Mapping[str, Any]) -> Any:
        """The op's struct. `provided` has the fields that only the back end knows."""

        def fill(struct: Any, values: Mapping[str, Any]) -> Any:
            for name, value in values.items():
                if isinstance(value, list):
                    for part, part_values in zip(getattr(struct, name), value, strict=False):
                        fill(part, part_values)
                elif isinstance(value, dict):
                    fill(getattr(struct, name), value)
                else:
                    setattr(struct, name, address_of(value) if isinstance(value, Buffer) else value)
            return struct

        own = {name: value for name, value in provided.items() if hasattr(self.args, name)}
        return fill(self.args(), {**own, **self.values})


@dataclass
class Program:
    limits: Limits
    passes: dict[Pass, list[Op]]
    experts: ExpertLayout
    page_table: Buffer  # int32 [slots][slot_pages]
    vocabulary: int
    ngrams: NgramTable | None = None
    resident_tags: Buffer | None = None  # which blocks of KV the device holds; zero for none
    received: list[Buffer] = field(default_factory=list)  # scratch that the stage before this one fills
    sent: list[Buffer] = field(default_factory=list)  # and that the next one takes
    ops: list[Op] = field(init=False)  # of all passes, in an order that their scratch lives through
    buffers: list[Buffer] = field(init=False)
    sizes: dict[Region, int] = field(init=False)
    strides: dict[Region, int] = field(init=False)  # of a page or a slot
    _scratch: dict[int, tuple[dict[Buffer, int], int]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        order = (Pass.STEP, Pass.DRAFT, Pass.KEEP)  # FOLLOW is the end of DRAFT
        self.ops = list(itertools.chain.from_iterable(self.passes.get(each, ()) for each in order))
        self.buffers = list(
            dict.fromkeys([*(buffer for op in self.ops for buffer in op.buffers()), self.page_table])
        )
        self.sizes = {region: 0 for region in Region if region is not Region.SCRATCH}
        for buffer in self.buffers:
            if buffer.region is not Region.SCRATCH:
                buffer.offset = self.sizes[buffer.region]
                self.sizes[buffer.region] += _aligned(buffer.size)
        limits = self.limits
        copies = {Region.PAGES: limits.pages, Region.INDEX: limits.pages, Region.STATES: limits.slots}
        self.strides = {region: self.sizes[region] for region in copies}
        self.sizes |= {region: self.strides[region] * count for region, count in copies.items()}

    @property
    def constants(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.content]

    @property
    def page_bytes(self) -> int:
        return self.strides[Region.PAGES] + self.strides[Region.INDEX]

    @property
    def state_bytes(self) -> int:
        """Of one slot's recurrent state."""
        return self.strides[Region.STATES]

    @property
    def host_regions(self) -> tuple[Region, ...]:
        """What a GPU leaves in RAM."""
        return (Region.HOST_WEIGHTS, Region.PAGES) if self.sizes[Region.RESIDENT] else (Region.HOST_WEIGHTS,)

    def logits(self, kind: Pass = Pass.STEP) -> Buffer:
        """float32 [outputs][vocabulary]"""
        logits: Buffer = self.passes[kind][-1].values["logits"]
        return logits

    def expert_layers(self, kind: Pass = Pass.STEP) -> range:
        """The layers of experts that a pass posts."""
        layers = [op.values["layer"] for op in self.passes[kind] if op.name == "experts"]
        return range(layers[0], layers[-1] + 1) if layers else range(0)

    def capacity(self, rows: int) -> int:
        """Batches are recorded for a few sizes. A smaller one leaves the last rows idle."""
        return min(1 << (rows - 1).bit_length(), self.limits.rows)

    def scratch(self, capacity: int) -> tuple[dict[Buffer, int], int]:
        """Each buffer's offset, and the size of them all. Those whose lives do not overlap share memory."""
        if capacity not in self._scratch:
            first, last = (Op("", ctypes.Structure, {"": ends}) for ends in (self.received, self.sent))
            self._scratch[capacity] = _share_scratch([first, *self.ops, last], capacity)
        return self._scratch[capacity]


def _buffers_in(value: Any) -> Iterator[Buffer]:
    if isinstance(value, Buffer):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _buffers_in(item)


def _share_scratch(ops: list[Op], rows: int) -> tuple[dict[Buffer, int], int]:
    uses = [[buffer for buffer in op.buffers() if buffer.region is Region.SCRATCH] for op in ops]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    size, routed = 0, False
    for index, buffers in enumerate(uses):
        # A buffer lives for one op longer than it is used, so that a back end may fuse adjacent ops.
        # What lies between a gate and its experts may run beside them.
        if not routed:
            live = {buffer: span for buffer, span in live.items() if last_use[buffer] + 1 >= index}
        routed = {"gate": True, "experts": False}.get(ops[index].name, routed)
        for buffer in buffers:
            if buffer not in live:
                offsets[buffer] = start = _first_gap(sorted(live.values()), buffer.bytes_for(rows))
                live[buffer] = (start, start + buffer.bytes_for(rows))
                size = max(size, live[buffer][1])
    return offsets, size


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for begin, end in taken:
        if begin - start >= size:
            break
        start = end
    return start


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
