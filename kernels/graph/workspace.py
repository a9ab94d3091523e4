"""The device's one large allocation, in which the expert cache lends memory to its neighbours.

    | a batch's buffers | expert cache | reserved KV pages | staging slots |

A wide batch's buffers run on into the start of the cache. KV pages are used from the highest number down,
and so grow into the cache's end. Without `Limits.reserved_pages`, KV has an allocation of its own instead.
"""

from dataclasses import dataclass
from functools import cached_property

from strata.kernels.graph.buffer import aligned
from strata.kernels.graph.program import Program

_OWN_ROWS = 16  # batches up to this size have buffers that borrow nothing


@dataclass(frozen=True)
class Workspace:
    """The memory plan, the planner and the back ends all take these sizes from here.

    Except for `cache_start`, offsets count from the start of the cache, like those of its slots.
    """

    program: Program
    cache_bytes: int

    @property
    def complete(self) -> bool:
        """Whether the cache has room for every expert."""
        return self.cache_bytes >= self.program.experts.total_bytes

    @property
    def holds_kv(self) -> bool:
        return self.program.limits.reserved_pages is not None

    @cached_property
    def cache_start(self) -> int:
        """A complete cache lends to no batch, as long as KV stays within its reserved pages."""
        limits = self.program.limits
        return self._buffer_bytes(limits.rows if self.complete else _OWN_ROWS, limits.reserved_pages)

    @cached_property
    def own_pages(self) -> int:
        """KV pages behind the cache. They are more than the reserved ones if the cache cannot lend enough."""
        limits = self.program.limits
        if limits.reserved_pages is None:
            return 0
        lendable = max(self.cache_bytes - self.loan_bytes(limits.rows), 0) // self.program.page_bytes
        return max(limits.reserved_pages, limits.pages - lendable)

    @cached_property
    def staging_offset(self) -> int:
        largest_loan = self.loan_bytes(self.program.limits.rows)
        return aligned(max(self.cache_bytes, largest_loan)) + self.own_pages * self.program.page_bytes

    @property
    def total_bytes(self) -> int:
        can_miss = self.holds_kv or not self.complete
        return self.cache_start + self.staging_offset + can_miss * self.program.experts.staging_bytes

    def kv_offset(self, pages: int) -> int:
        """Where the KV starts while so many pages are open."""
        return self.staging_offset - pages * self.program.page_bytes

    def cache_end(self, pages: int) -> int:
        """Where the experts must end while so many pages are open."""
        return min(self.cache_bytes, self.kv_offset(pages)) if self.holds_kv else self.cache_bytes

    def loan_bytes(self, rows: int, pages: int | None = None) -> int:
        """What a batch's buffers take from the cache while so many pages are open, by default all."""
        return max(0, self._buffer_bytes(rows, pages) - self.cache_start)

    def _buffer_bytes(self, rows: int, pages: int | None) -> int:
        """For any batch up to this size, since a smaller one may pack its buffers less well."""
        capacities = {self.program.capacity(1 << power) for power in range(rows.bit_length() + 1)}
        widest = self.program.capacity(rows)
        return max(self.program.scratch_bytes(each, pages) for each in capacities if each <= widest)
