"""The device's one large allocation, in which the expert cache lends memory to its neighbours.

    | a batch's buffers | expert cache | reserved KV pages | staging slots |

A wide batch's buffers run on into the start of the cache, followed by the ring of its waves, if it has any.
KV pages are used from the highest number down, and so grow into the cache's end. Without
`Limits.reserved_pages`, KV has an allocation of its own instead.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from strata.kernels.graph.buffer import Region, aligned
from strata.kernels.graph.program import Program
from strata.kernels.graph.waves import NO_WAVES, Waves

_OWN_ROWS = 16  # batches up to this size have buffers that borrow nothing
# Rows for each expert. From the first, a batch needs most experts. From the second, the CPU takes far longer
# for one than the link does.
_SOME_ROWS, _BUSY_ROWS = 4, 32
_LEAST_WAVE_ROWS = 64  # a smaller batch has other kernels
# About the bytes that the link copies while a GPU takes one row through one byte of the trunk. Faster cards
# tend to have faster links.
_LINK_PER_TRUNK = 0.002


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
        return self._buffer_bytes(limits.planned_rows if self.complete else _OWN_ROWS, limits.reserved_pages)

    @cached_property
    def own_pages(self) -> int:
        """KV pages behind the cache. They are more than the reserved ones if the cache cannot lend enough."""
        limits = self.program.limits
        if limits.reserved_pages is None:
            return 0
        lendable = max(self.cache_bytes - self._planned_loan, 0) // self.program.page_bytes
        return max(limits.reserved_pages, limits.pages - lendable)

    @cached_property
    def staging_offset(self) -> int:
        return aligned(max(self.cache_bytes, self._planned_loan)) + self.own_pages * self.program.page_bytes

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

    def borrowed_bytes(self, rows: int, pages: int) -> int:
        """The loan with the ring of the batch's waves."""
        return self.loan_bytes(rows, pages) + self.waves(rows, pages).ring_bytes(self.program.experts)

    def waves(self, rows: int, pages: int) -> Waves:
        """A batch without waves needs cache slots for two layers: it fetches one while it computes the other.

        A slot takes only blobs of its own size, so the size that the fewest layers have decides.
        """
        layout, room = self.program.experts, self._room(rows, pages)
        if not self._may_have_waves(rows) or (self.complete and self.cache_end(pages) == self.cache_bytes):
            return NO_WAVES
        if rows > self.program.limits.planned_rows:  # the CPU takes no part, so every expert needs a place
            return self._waves_within(rows, room)
        if rows * layout.top_k >= _BUSY_ROWS * layout.experts:
            fewest_layers = min(Counter(shape.blob_bytes for shape in layout.shapes).values())
            is_short = room * fewest_layers < 2 * layout.total_bytes
        else:
            is_short = room * layout.layers < layout.total_bytes
        return self._waves_within(rows, room) if is_short else NO_WAVES

    def most_rows(self, wanted: int, pages: int) -> int:
        """The largest batch that can run while so many pages are open. It may exceed the planned rows."""
        program, planned = self.program, self.program.limits.planned_rows
        if self.complete or not self._may_have_waves(planned):
            return planned
        pages = min(
            pages + program.limits.slots, program.limits.pages
        )  # drafts may open one for each request
        rows, ring_bytes = program.capacity(wanted), Waves.least(program.experts).ring_bytes(program.experts)
        while rows > planned and self._room(rows, pages) < ring_bytes:
            rows = 1 << (rows - 1).bit_length() - 1
        return max(rows, planned)

    def _may_have_waves(self, rows: int) -> bool:
        layout = self.program.experts
        return rows >= _LEAST_WAVE_ROWS and rows * layout.top_k >= _SOME_ROWS * layout.experts

    def _waves_within(self, rows: int, room: int) -> Waves:
        return Waves.within(self.program.experts, room, int(rows * self._layer_trunk_bytes * _LINK_PER_TRUNK))

    @cached_property
    def _layer_trunk_bytes(self) -> int:
        """On average. The largest matrix is the head, which few rows pass through."""
        sizes = [buffer.size for buffer in self.program.buffers if buffer.region is Region.WEIGHTS]
        return (sum(sizes) - max(sizes, default=0)) // self.program.experts.layers

    def _room(self, rows: int, pages: int) -> int:
        """Between a batch's buffers and the KV."""
        return self.kv_offset(max(pages, self.own_pages) * self.holds_kv) - self.loan_bytes(rows, pages)

    @cached_property
    def _planned_loan(self) -> int:
        """The least that the largest planned batch can run with. The workspace always has so much for it."""
        layout, rows = self.program.experts, self.program.limits.planned_rows
        return self.loan_bytes(rows) + self._may_have_waves(rows) * Waves.least(layout).ring_bytes(layout)

    def _buffer_bytes(self, rows: int, pages: int | None) -> int:
        """For any batch up to this size, since a smaller one may pack its buffers less well."""
        capacities = {self.program.capacity(1 << power) for power in range(rows.bit_length() + 1)}
        widest = self.program.capacity(rows)
        return max(self.program.scratch_bytes(each, pages) for each in capacities if each <= widest)
