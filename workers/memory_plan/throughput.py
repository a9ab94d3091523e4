"""Estimates how many requests a job should run at once.

More requests share each expert that is fetched, but their KV and state leave less room for the expert cache.
Which effect wins depends on the model, the device and the length of the requests.
"""

from collections.abc import Callable

from strata.kernels.graph.buffer import Region
from strata.kernels.graph.program import Program

# The share of a lone request's lookups that miss is about (1 - the cached share) to this power, as
# published hit rates have it. The power falls to 1 as a batch comes to use every expert.
_LOCALITY = 3.5
# Seconds for each byte, on a desktop: read by the device, missed in the cache, and multiplied with a row.
_PRIOR_COSTS = (1 / 400e9, 1 / 50e9, 1 / 15e12)
_LEARNING_RATE = 0.2


class ThroughputModel:
    def __init__(self, program: Program) -> None:
        self._trunk_bytes, self._expert_bytes = program.sizes[Region.WEIGHTS], program.experts.total_bytes
        self._routed_share = program.experts.top_k / program.experts.experts
        self._costs = list(_PRIOR_COSTS)

    def measure(self, rows: int, cache_bytes: float, seconds: float) -> None:
        """Corrects each cost by a step's time, in proportion to its share of the estimate."""
        parts = self._seconds(rows, cache_bytes)
        error = min(max(seconds / sum(parts), 0.25), 4.0)  # one stall must not count for much
        for index, part in enumerate(parts):
            self._costs[index] *= error ** (_LEARNING_RATE * part / sum(parts))

    def best_count(self, most: int, cache_bytes: Callable[[int], float], tolerance: float = 1) -> int:
        """The number of requests, up to `most`, that generates the most tokens a second.

        `cache_bytes` gives the size of the expert cache beside so many requests. A smaller number wins if
        its tokens take at most `tolerance` times as long.
        """
        counts = {max(1, round(most * 0.8**power)) for power in range(4 * most.bit_length())} | {1}
        per_token = {count: sum(self._seconds(count, cache_bytes(count))) / count for count in counts}
        acceptable = tolerance * min(per_token.values())
        return min(count for count in counts if per_token[count] <= acceptable)

    def _seconds(self, rows: int, cache_bytes: float) -> list[float]:
        used_share = 1 - (1 - self._routed_share) ** rows
        uncached_share = min(max(1 - cache_bytes / self._expert_bytes, 0), 1)
        used = used_share * self._expert_bytes
        missed = used * uncached_share ** (1 + (_LOCALITY - 1) * (1 - used_share))
        multiplied = rows * (self._trunk_bytes + self._routed_share * self._expert_bytes)
        amounts = (self._trunk_bytes + used, missed, multiplied)
        return [cost * amount for cost, amount in zip(self._costs, amounts, strict=True)]
