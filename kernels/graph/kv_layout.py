"""What one layer keeps in a page. The back ends' kv_cache headers read the same."""

from dataclasses import dataclass

import numpy as np

from strata.kernels.abi import BLOCK, PAGE
from strata.shm.segment import Bytes

_PAGE_BLOCKS = PAGE // BLOCK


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

    def first_cells(self, page: Bytes, cells: int, blocked: bool) -> bytes:
        """All that the page holds for its first cells."""
        if cells >= PAGE:
            return page.tobytes()
        blocks = _PAGE_BLOCKS if blocked else 1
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
        return b"".join(each[:cells].tobytes() for each in by_cell)


@dataclass(frozen=True)
class IndexLayout:
    """The fp16 key of each complete block: [dim][block] on the CPU, and [block][dim] on a GPU."""

    dim: int

    @property
    def page_bytes(self) -> int:
        return 2 * _PAGE_BLOCKS * self.dim

    def first_cells(self, page: Bytes, cells: int, blocked: bool) -> bytes:
        keys = page.view(np.uint16)
        by_block = keys.reshape(-1, self.dim) if blocked else keys.reshape(self.dim, -1).T
        return by_block[: cells // BLOCK].tobytes()
