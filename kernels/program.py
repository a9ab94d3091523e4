"""A recorded step: its ops, and the place of every buffer. The budget and the back ends both read it."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from numpy.typing import NDArray

from strata.kernels.experts import ExpertLayout
from strata.kernels.kv_layout import KvLayout

_ALIGNMENT = 256


class Region(Enum):
    WEIGHTS = auto()
    HOST_WEIGHTS = auto()  # read a row at a time, so a GPU leaves them in RAM
    SCRATCH = auto()  # laid out anew for each capacity of window
    TABLES = auto()
    PAGES = auto()  # state that can be cut back to any position; an offset counts from the start of a page


@dataclass(eq=False)
class Buffer:
    region: Region
    size: int  # in scratch: of one row
    content: Callable[[], NDArray[Any]] | None = None
    most_rows: int | None = None  # in scratch: it holds no more than so many of a window's rows
    offset: int = 0  # outside scratch

    def bytes_for(self, rows: int) -> int:
        return _aligned(self.size * min(rows, self.most_rows or rows))


@dataclass(frozen=True)
class Limits:
    rows: int  # in a window
    context: int
    slots: int
    pages: int
    int8_kv: bool = False


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    args: type[ctypes.Structure]
    values: dict[str, Any]  # by field: numbers, buffers, or a list of such mappings

    def buffers(self) -> Iterator[Buffer]:
        for value in self.values.values():
            for item in (v for part in value for v in part.values()) if isinstance(value, list) else (value,):
                if isinstance(item, Buffer):
                    yield item

    def bind(self, address_of: Callable[[Buffer], int], provided: Mapping[str, Any]) -> Any:
        """The op's struct. `provided` has the fields that only the back end knows."""

        def fill(struct: Any, values: Mapping[str, Any]) -> Any:
            for name, value in values.items():
                if isinstance(value, list):
                    for part, part_values in zip(getattr(struct, name), value, strict=False):
                        fill(part, part_values)
                else:
                    setattr(struct, name, address_of(value) if isinstance(value, Buffer) else value)
            return struct

        own = {name: value for name, value in provided.items() if hasattr(self.args, name)}
        return fill(self.args(), {**own, **self.values})


@dataclass
class Program:
    limits: Limits
    ops: list[Op]
    experts: ExpertLayout
    page_table: Buffer  # int32 [slots][slot_pages]
    logits: Buffer  # float32 [outputs][vocabulary]
    vocabulary: int
    kv: KvLayout
    constants: list[Buffer] = field(init=False)
    sizes: dict[Region, int] = field(init=False)
    page_bytes: int = field(init=False)
    _scratch: dict[int, tuple[dict[Buffer, int], int]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        buffers = list(dict.fromkeys(buffer for op in self.ops for buffer in op.buffers()))
        self.constants = [buffer for buffer in buffers if buffer.content]
        self.sizes = {region: 0 for region in Region if region is not Region.SCRATCH}
        for buffer in buffers:
            if buffer.region is not Region.SCRATCH:
                buffer.offset = self.sizes[buffer.region]
                self.sizes[buffer.region] += _aligned(buffer.size)
        self.page_bytes = self.sizes[Region.PAGES]
        self.sizes[Region.PAGES] *= self.limits.pages

    def capacity(self, rows: int) -> int:
        """Windows are recorded for a few sizes. A smaller one leaves the last rows idle."""
        return min(1 << (rows - 1).bit_length(), self.limits.rows)

    def scratch(self, capacity: int) -> tuple[dict[Buffer, int], int]:
        """Each buffer's offset, and the size of them all. Those whose lives do not overlap share memory."""
        if capacity not in self._scratch:
            self._scratch[capacity] = _share_scratch(self.ops, capacity)
        return self._scratch[capacity]


def _share_scratch(ops: list[Op], rows: int) -> tuple[dict[Buffer, int], int]:
    uses = [[buffer for buffer in op.buffers() if buffer.region is Region.SCRATCH] for op in ops]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    size = 0
    for index, buffers in enumerate(uses):
        # A buffer lives for one op longer than it is used, so that a back end may fuse adjacent ops.
        live = {buffer: span for buffer, span in live.items() if last_use[buffer] + 1 >= index}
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
