"""The layout of the arena: the RAM that holds experts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.graph.expert_layout import ExpertLayout

READER_BYTES = 32 << 20  # the reading threads' buffers and the store's tables, beside the arena
_BOUNCE_BYTES = 96 << 20  # enough to keep several copying threads ahead of the link
_PAGE_BYTES = 4096  # RAM is pinned in whole pages


@dataclass(frozen=True)
class ArenaLayout:
    """First comes the bounce buffer, then the slots. So any pinned start of the arena has the former."""

    experts: ExpertLayout
    cache_bytes: int  # for the slots; each size of blob gets one slot even if this is 0
    has_device: bool  # without one there is no bounce buffer

    @property
    def complete(self) -> bool:
        """Whether every expert has a slot."""
        return len(self.slot_keys) == self.experts.layers * self.experts.experts

    @property
    def bounce_slots(self) -> int:
        wanted = min(_BOUNCE_BYTES, self.experts.total_bytes // 16) // self.experts.largest_blob
        return max(2, min(wanted, int(abi.MAX_BOUNCE_SLOTS))) * self.has_device

    @property
    def bounce_bytes(self) -> int:
        return self.bounce_slots * _whole_pages(self.experts.largest_blob)

    @property
    def slot_bytes(self) -> int:
        return int(self._sizes(self.slot_keys).sum())

    @property
    def total_bytes(self) -> int:
        return self.bounce_bytes + _whole_pages(self.slot_bytes)

    @cached_property
    def slot_keys(self) -> NDArray[np.int64]:
        """For each slot, an expert of its size. The layers take turns, so any part has slots of all sizes."""
        layout = self.experts
        keys = np.arange(layout.layers * layout.experts).reshape(layout.layers, layout.experts).T.ravel()
        sizes = self._sizes(keys)
        chosen = np.cumsum(sizes) <= self.cache_bytes
        chosen[np.unique(sizes, return_index=True)[1]] = True
        return keys[chosen]

    def slot_offsets(self) -> NDArray[np.int64]:
        """With the bounce slots."""
        bounce = np.full(self.bounce_slots, _whole_pages(self.experts.largest_blob), np.int64)
        sizes = np.concatenate([bounce, self._sizes(self.slot_keys)])
        offsets: NDArray[np.int64] = np.cumsum(sizes) - sizes
        return offsets

    def _sizes(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        by_layer = np.array([shape.blob_bytes for shape in self.experts.shapes], np.int64)
        sizes: NDArray[np.int64] = by_layer[keys // self.experts.experts]
        return sizes


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES
