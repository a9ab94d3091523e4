"""What the primary needs of the model's devices, be it one (LocalRunner) or several (PipelineRunner)."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from strata.kernels.graph.batch import Batch
from strata.kernels.graph.program import Pass, Program
from strata.kernels.offload.exchange import Exchange, LookupCounts
from strata.shm.segment import Bytes


class Storage(Protocol):
    """The requests' state on the devices: KV by physical page, and recurrent state by slot."""

    program: Program

    def write_page_table(self, slot: int, pages: list[int], /) -> None: ...

    def resize_kv(self, pages: int, /) -> None:
        """Opens the physical pages with the highest so many numbers. The expert cache may use the others."""

    def copy_page(self, target: int, source: int, /) -> None: ...

    def read_page(self, page: int, into: Bytes, /) -> None: ...

    def write_page(self, page: int, data: Bytes, /) -> None: ...

    def read_state(self, slot: int, into: Bytes, /) -> None: ...

    def write_state(self, slot: int, data: Bytes, /) -> None: ...

    def digests(self, slot: int, pages: list[int], positions: int, /) -> list[tuple[str, bytes]]:
        """A name and a digest for each piece of a sequence's state, in the order of the layers."""

    def host_memory(self, size: int, /) -> Bytes:
        """RAM that the devices copy to and from quickly."""


class Runner(Protocol):
    """Runs passes of the model over `batch`."""

    program: Program
    batch: Batch
    storage: Storage
    after_launch: Callable[[], None]  # called in every pass that is waited for, while the device works
    launched_at: float  # the last pass's launch, by time.perf_counter

    def run(
        self, kind: Pass, rows: int, logits_rows: int, segments: int, advance: int
    ) -> LookupCounts | None:
        """Runs a pass over the filled batch. `advance` is the most new positions of one sequence.

        The sampled tokens are in the batch when it returns. A pass without logits rows may finish later.
        Only Pass.STEP has lookup counts, which are complete once their `is_counted` is set.
        """

    def drain(self) -> None:
        """Finishes every pass."""

    def read_logits(self, first: int, count: int) -> Bytes:
        """Logits rows of the last pass, as float32."""

    def most_rows(self, wanted: int) -> int:
        """The largest batch that can run now. It exceeds the planned rows only if `wanted` does."""

    def refill_seconds(self, rows: int) -> float:
        """The time to fetch again the experts that the buffers of so large a batch would evict."""

    # The rest is for statistics.

    name: str
    description: str
    exchanges: list[Exchange]

    @property
    def cache_bytes(self) -> int:
        """The expert caches of all stages."""

    @property
    def by_expert(self) -> NDArray[np.int64]:
        """Lookups so far: [layer][expert][tier]."""

    def counters(self) -> bytes:
        """A copy of the exchanges' counters, summed."""

    def memory_use(self) -> dict[str, int]:
        """The bytes on the primary's own device, by purpose."""
