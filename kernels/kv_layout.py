"""What a KV page holds; HeadCache in op_args.h reads the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import PAGE
from strata.shm.segment import Bytes


@dataclass(frozen=True)
class KvLayout:
    head_dim: int
    int8: bool

    @property
    def head_bytes(self) -> int:
        """Of one head's keys, or of its values."""
        return PAGE * (self.head_dim + self.head_dim // 16 if self.int8 else 2 * self.head_dim)

    def first_cells(self, page: Bytes, cells: int, swaps_axes: bool) -> Iterator[NDArray[Any]]:
        """All that a page holds for its first cells, cell by cell within each head."""
        heads, count = page.reshape(-1, 2, self.head_bytes), PAGE * self.head_dim
        for part in range(2):  # K, then V
            numbers = heads[:, part, :count] if self.int8 else heads[:, part].view(np.uint16)
            if swaps_axes == (part == 0):
                yield numbers.reshape(-1, self.head_dim, PAGE).swapaxes(1, 2)[:, :cells]
            else:
                yield numbers.reshape(-1, PAGE, self.head_dim)[:, :cells]
            if self.int8:
                yield heads[:, part, count:].view(np.uint16).reshape(-1, PAGE)[:, :cells]
