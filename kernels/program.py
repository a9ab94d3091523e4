"""A recorded step: its ops, and the place of every buffer. The budget and the back ends both read it."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from numpy.typing import NDArray

from strata.kernels.experts import ExpertLayout

_ALIGNMENT = 256


class Region(Enum):
    WEIGHTS = auto()
    HOST_WEIGHTS = auto()  # read a row at a time, so a GPU leaves them in RAM
    SCRATCH = auto()
    PAGE_TABLE = auto()
    PAGES = auto()  # state that can be cut back to any position; an offset counts from the start of a page


@dataclass(eq=False)
class Buffer:
    region: Region
    size: int
    content: Callable[[], NDArray[Any]] | None = None
    offset: int = 0


@dataclass(frozen=True)
class Limits:
    rows: int  # in a window
    context: int
    slots: int
    pages: int


@dataclass(frozen=True)
class Op:
    name: str
    args: type[ctypes.Structure]
    values: Mapping[str, Any]  # by field: numbers, buffers, or a list of such mappings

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
    kv_shape: tuple[int, int, int]  # layers, KV heads and head dimension
    constants: list[Buffer] = field(init=False)
    sizes: dict[Region, int] = field(init=False)
    page_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        buffers = list(dict.fromkeys(buffer for op in self.ops for buffer in op.buffers()))
        self.constants = [buffer for buffer in buffers if buffer.content]
        self.sizes = dict.fromkeys(Region, 0)
        for buffer in buffers:
            if buffer.region is not Region.SCRATCH:
                buffer.offset = self.sizes[buffer.region]
                self.sizes[buffer.region] += _aligned(buffer.size)
        self.page_bytes = self.sizes[Region.PAGES]
        self.sizes[Region.PAGES] *= self.limits.pages
        self.sizes[Region.SCRATCH] = _share_scratch(self.ops)


def _share_scratch(ops: list[Op]) -> int:
    """Gives buffers whose lives do not overlap the same memory, and returns its size."""
    last_use = {buffer: index for index, op in enumerate(ops) for buffer in op.buffers()}
    live: list[Buffer] = []
    size = 0
    for index, op in enumerate(ops):
        # A buffer lives for one op longer than it is used, so that a back end may fuse adjacent ops.
        live = [buffer for buffer in live if last_use[buffer] + 1 >= index]
        for buffer in op.buffers():
            if buffer.region is Region.SCRATCH and buffer not in live:
                buffer.offset = _first_gap(live, buffer.size)
                live.append(buffer)
                size = max(size, buffer.offset + _aligned(buffer.size))
    return size


def _first_gap(live: list[Buffer], size: int) -> int:
    start = 0
    for buffer in sorted(live, key=lambda buffer: buffer.offset):
        if buffer.offset - start >= size:
            break
        start = max(start, buffer.offset + _aligned(buffer.size))
    return start


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
