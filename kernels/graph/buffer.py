"""A piece of memory that ops name. The program decides where it lies."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from numpy.typing import NDArray

from strata.kernels.graph.kv_layout import Layout

_ALIGNMENT = 256


class Region(Enum):
    WEIGHTS = auto()
    HOST_WEIGHTS = auto()  # read a row at a time, so a GPU leaves them in RAM
    SCRATCH = auto()  # laid out anew for each capacity of batch
    TABLES = auto()
    PAGES = auto()  # state that can be cut back to any position; an offset counts from the start of a page
    INDEX = auto()  # likewise, but on the device even when the KV is not
    STATES = auto()  # recurrent state and windows' KV, which need snapshots; offsets count within a slot
    RESIDENT = auto()  # the KV that a GPU keeps when the pages lie in RAM


@dataclass(eq=False)
class Buffer:
    region: Region
    size: int  # in scratch: of one row
    content: Callable[[], NDArray[Any]] | None = None  # of a constant; called when the weights are loaded
    most_rows: int | None = None  # in scratch: it never holds more of a batch's rows
    # In scratch, if not 0: one op uses it, and only its start, which grows by an equal step for every so many
    # pages of the batch's longest sequence.
    growth_pages: int = 0
    first_steps: int = 0  # it has so many more of those steps from the start
    offset: int = 0  # in its region, unless that is scratch
    part: str | None = None  # the part of the state hash that it goes into; a drafter's state goes into none
    layout: Layout | None = None  # of a buffer that holds KV

    def bytes_for(self, rows: int) -> int:
        return aligned(self.size * min(rows, self.most_rows or rows))


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
