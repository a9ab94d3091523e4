"""The GPU's cache of KV blocks, for attention whose pages lie in RAM; see Resident in attention.h."""

from typing import Any

from strata.kernels.abi import PAGE_BLOCKS
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.trace import Trace


class ResidentCache:
    """One for all the layers that use it. They are all sparse or all dense, with pages of one size."""

    def __init__(self, ops: Trace, layers: int, dense: bool = False) -> None:
        self._ops, self._layers, self._dense, self._taken = ops, layers, dense, 0

    def next_layer(self, page_bytes: int) -> dict[str, Any] | None:
        """The struct Resident, or None if the pages stay on the device."""
        ops, limits, layer = self._ops, self._ops.limits, self._taken
        if limits.resident_pages is None or limits.resident_pages >= limits.pages:
            return None
        self._taken += 1
        kept = limits.resident_pages * self._layers
        pages = kept + limits.pages if self._dense else max(kept, limits.pages)
        lines = pages * PAGE_BLOCKS
        ops.resident_tags = ops.resident_tags or Buffer(Region.RESIDENT, 4 * lines)
        fields = {
            "blocks": ops.shared(ResidentCache, lambda: Buffer(Region.RESIDENT, pages * page_bytes)),
            "tags": ops.resident_tags,
            "lines": lines,
            "first_tag": 1 + layer * limits.pages * PAGE_BLOCKS,
        }
        if not self._dense:
            return fields | {"shift": layer * lines // self._layers}
        places = ops.shared("resident places", lambda: Buffer(Region.RESIDENT, 4 * limits.pages))
        return fields | {
            "shift": kept * PAGE_BLOCKS,
            "places": places,
            "layer": layer,
            "layers": self._layers,
        }
