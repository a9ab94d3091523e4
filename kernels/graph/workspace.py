"""One allocation holds a step's buffers, the expert cache and the staging slots, in that order."""

from dataclasses import dataclass
from functools import cached_property

from strata.kernels.graph.program import Program

_OWN_ROWS = 16  # wider batches reach into the cache, which lends them its first slots


@dataclass(frozen=True)
class Workspace:
    """The budget, the planner and the back ends all take these sizes from here."""

    program: Program
    cache_bytes: int

    @property
    def complete(self) -> bool:
        """Whether the cache holds every expert. It then lends nothing."""
        return self.cache_bytes >= self.program.experts.total_bytes

    @cached_property
    def cache_start(self) -> int:
        return self._buffer_bytes(self.program.limits.rows if self.complete else _OWN_ROWS)

    @cached_property
    def staging_offset(self) -> int:
        """From the start of the cache, like the offsets of its slots."""
        return -(-max(self.cache_bytes, self.loan_bytes(self.program.limits.rows)) // 256) * 256

    @property
    def total_bytes(self) -> int:
        staging = 0 if self.complete else self.program.experts.staging_bytes
        return self.cache_start + self.staging_offset + staging

    def loan_bytes(self, rows: int) -> int:
        return max(0, self._buffer_bytes(rows) - self.cache_start)

    def _buffer_bytes(self, rows: int) -> int:
        """For any batch up to this size. A narrower one may pack its buffers less well."""
        capacities = {self.program.capacity(1 << power) for power in range(rows.bit_length() + 1)}
        return max(
            self.program.scratch(size)[1] for size in capacities if size <= self.program.capacity(rows)
        )
