"""Decides which pages of dense attention stay on the GPU; see Resident in ops/attention.h."""

from collections import OrderedDict
from typing import Any

import numpy as np

from strata.kernels.abi import PAGE_BLOCKS
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.program import Program


class ResidentPlaces:
    """A sequence's first pages get places, and take them from the pages that have been idle the longest."""

    def __init__(self, resident: dict[str, Any], pages: int) -> None:
        self.buffer: Buffer = resident["places"]
        self.table = np.zeros(pages, np.int32)
        self.lines: int = resident["layers"] * PAGE_BLOCKS  # of a place
        self._count: int = resident["shift"] // self.lines
        self._places: OrderedDict[int, int] = OrderedDict()  # by page

    @classmethod
    def of(cls, program: Program) -> "ResidentPlaces | None":
        caches = (op.values.get("resident") or {} for op in program.ops)
        return next((cls(each, program.limits.pages) for each in caches if "places" in each), None)

    def keep(self, pages: list[int]) -> list[int]:
        """Takes the pages of a running sequence. Returns the places that now belong to another page."""
        wanted, places, changed = pages[: self._count], self._places, []
        for page in wanted:
            if page in places:
                places.move_to_end(page)
        for page in wanted:
            if page in places:
                continue
            place = len(places)
            if place == self._count:
                idle, place = places.popitem(last=False)
                self.table[idle] = 0
            places[page], self.table[page] = place, 1 + place
            changed.append(place)
        return changed
