"""How one layer's KV lies in memory. A cell is the K and V of one position.

The state hash takes `valid_bytes`, since the rest depends on what the memory held before.
"""

from dataclasses import dataclass

import numpy as np

from strata.kernels.abi import BLOCK, MAX_DRAFTS, PAGE, PAGE_BLOCKS, RING_SLACK
from strata.shm.segment import Bytes


@dataclass(frozen=True)
class KvLayout:
    """Numbers are fp16, or int8 with an fp16 scale for 32 dimensions.

    On the CPU a page is [kv_heads][K as [dim][cell], its scales, V as [cell][dim], its scales].
    Blocked, on a GPU, it is [blocks][kv_heads][K as [cell][dim], its scales, V as [dim][cell], its scales].
    Scales are [dim / 32][cell].
    """

    kv_heads: int
    head_dim: int
    int8: bool

    @property
    def page_bytes(self) -> int:
        cell_bytes = self.head_dim + self.head_dim // 16 if self.int8 else 2 * self.head_dim
        return self.kv_heads * 2 * PAGE * cell_bytes

    def valid_bytes(self, page: Bytes, cells: int, blocked: bool, first: int = 0) -> bytes:
        """All that the page holds for the cells from `first` up to `cells`."""
        if cells >= PAGE and not first:
            return page.tobytes()
        blocks = PAGE_BLOCKS if blocked else 1
        length, dim = PAGE // blocks, self.head_dim
        heads, found = page.reshape(blocks, self.kv_heads, 2, -1), []
        for part in range(2):  # K, then V
            numbers = heads[:, :, part, : length * dim] if self.int8 else heads[:, :, part].view(np.uint16)
            if blocked == (part == 0):
                found.append(numbers.reshape(blocks, -1, length, dim).swapaxes(2, 3))
            else:
                found.append(numbers.reshape(blocks, -1, dim, length))
            if self.int8:
                found.append(
                    heads[:, :, part, length * dim :].view(np.uint16).reshape(blocks, -1, dim // 32, length)
                )
        by_cell = (each.transpose(0, 3, 1, 2).reshape(PAGE, -1) for each in found)
        return b"".join(each[first:cells].tobytes() for each in by_cell)


@dataclass(frozen=True)
class RingLayout:
    """One slot's KV in a layer with a sliding window; see Window in ops/attention.h."""

    page: KvLayout
    window: int
    context: int

    @property
    def pages(self) -> int:
        return -(-min(self.window + int(RING_SLACK), self.context) // PAGE)

    def valid_bytes(self, ring: Bytes, positions: int, blocked: bool) -> bytes:
        """The cells that the next position will see."""
        first, pages = max(positions + 1 - self.window, 0), ring.reshape(self.pages, -1)
        return b"".join(
            self.page.valid_bytes(pages[at // PAGE % self.pages], positions - at, blocked, max(first - at, 0))
            for at in range(first - first % PAGE, positions, PAGE)
        )


@dataclass(frozen=True)
class LatentLayout:
    """On every device a block is [cell][width], and then for int8 its scales, [width / 32][cell]."""

    width: int
    int8: bool

    @property
    def page_bytes(self) -> int:
        block_bytes = BLOCK * (self.width + self.width // 16 if self.int8 else 2 * self.width)
        return PAGE_BLOCKS * -(-block_bytes // 16) * 16  # blocks are copied in pieces of 16 bytes

    def valid_bytes(self, page: Bytes, cells: int, blocked: bool) -> bytes:
        sizes = BLOCK * self.width * (1 if self.int8 else 2), BLOCK * self.width // 16 * self.int8
        numbers, scales, _ = np.split(page.reshape(PAGE_BLOCKS, -1), np.cumsum(sizes), axis=1)
        by_cell = scales.reshape(PAGE_BLOCKS, -1, BLOCK, 2).swapaxes(1, 2).reshape(PAGE, -1)
        return numbers.reshape(PAGE, -1)[:cells].tobytes() + by_cell[:cells].tobytes()


@dataclass(frozen=True)
class CompressedLayout:
    """A row for each group of `ratio` positions that ends in the page, and at least one."""

    row_bytes: int
    ratio: int

    @property
    def page_bytes(self) -> int:
        return self.row_bytes * max(PAGE // self.ratio, 1)

    def valid_bytes(self, page: Bytes, cells: int, blocked: bool) -> bytes:
        return page[: self.row_bytes * (cells // min(self.ratio, PAGE))].tobytes()


@dataclass(frozen=True)
class RecentLayout:
    """One slot's ring of rows; see RecentRows in ops/recent.h."""

    span: int  # the positions that an op reads, its own included

    @property
    def rows(self) -> int:
        return self.span + MAX_DRAFTS

    def valid_bytes(self, ring: Bytes, positions: int, blocked: bool) -> bytes:
        """The rows that the next position may read."""
        needed = np.arange(max(positions + 1 - self.span, 0), positions)
        return ring.reshape(self.rows, -1)[needed % self.rows].tobytes()


@dataclass(frozen=True)
class IndexLayout:
    """The fp16 key of each complete block: [dim][block] on the CPU, and [block][dim] on a GPU."""

    dim: int

    @property
    def page_bytes(self) -> int:
        return 2 * PAGE_BLOCKS * self.dim

    def valid_bytes(self, page: Bytes, cells: int, blocked: bool) -> bytes:
        keys = page.view(np.uint16)
        by_block = keys.reshape(-1, self.dim) if blocked else keys.reshape(self.dim, -1).T
        return by_block[: cells // BLOCK].tobytes()


Layout = KvLayout | RingLayout | LatentLayout | CompressedLayout | RecentLayout | IndexLayout
