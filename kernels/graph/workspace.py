"""The device's one large allocation, in which the expert cache lends memory to its neighbours.

    | a batch's buffers | expert cache | reserved KV pages | staging slots |

A wide batch's buffers run on into the start of the cache. KV pages are used from the highest number down,
and so grow into the cache's end. Without `Limits.reserved_pages`, KV has an allocation of its own instead.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from strata.kernels.graph.buffer import aligned
from strata.kernels.graph.program import Program

_OWN_ROWS = 16  # batches up to this size have buffers that borrow nothing
_BUSY_ROWS = 32  # for each expert: with so many, the CPU takes far longer than a fetch
_LEAST_CHUNK = 512  # below it, the further passes over the experts cost too much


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

    def extra_staging_bytes(self, rows: int, pages: int) -> int:
        """What a large batch also borrows, behind its buffers, to fetch a layer's experts into.

        A slot of the cache takes only blobs of its own size. If some size has fewer slots than a layer has
        experts, the CPU would have to compute the others. Staging slots serve every size.
        """
        layout, room = self.program.experts, self.cache_end(pages) - self.loan_bytes(rows, pages)
        if self.complete or room <= 0 or rows * layout.top_k < _BUSY_ROWS * layout.experts:
            return 0
        fewest_layers = min(Counter(shape.blob_bytes for shape in layout.shapes).values())
        if room * fewest_layers >= layout.total_bytes:
            return 0
        return min(room // 256 * 256, aligned(layout.experts * layout.largest_blob))

    def largest_chunk(self, rows: int) -> int:
        """At most `rows`, and fewer if their buffers would leave no room to fetch a layer's experts."""
        layout, pages = self.program.experts, self.program.limits.reserved_pages
        wanted = min(layout.experts * layout.largest_blob, self.cache_bytes * 3 // 4)
        sizes = [rows, *(1 << power for power in reversed(range((rows - 1).bit_length())))]
        fitting = (size for size in sizes if self.cache_bytes - self.loan_bytes(size, pages) >= wanted)
        size = next(fitting, rows)
        return size if size >= _LEAST_CHUNK else rows

    def _buffer_bytes(self, rows: int, pages: int | None) -> int:
        """For any batch up to this size, since a smaller one may pack its buffers less well."""
        capacities = {self.program.capacity(1 << power) for power in range(rows.bit_length() + 1)}
        widest = self.program.capacity(rows)
        return max(self.program.scratch_bytes(each, pages) for each in capacities if each <= widest)
