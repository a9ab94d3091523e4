"""The planner's policy: what the caches start with, and what the tiers are taken to cost."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import Policy
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.offload import exchange
from strata.kernels.offload.expert_store import ExpertStore
from strata.kernels.offload.planner import Planner

HALF_LIFE = 32.0  # positions
GPU_PLAN_LATENCY_NS = 6000.0  # about three trips over the link
MTP_USE = 0.5  # the rows of an MTP layer, for each row of another; so it gets less of the cache
_FILL_MARGIN = 1.0  # a CPU miss is cached if it has this many more recent uses than the victim
# Only the CPU can take a miss in unpinned RAM. So the cache favours those, and leaves misses to the link.
_UNPINNED_WEIGHT = 2.0
_HELPER_MARGIN = 1.0  # the lead over the victim, in half-lives, at which a helper caches an expert
_RARE = 2.0**-20  # the recent uses of an expert that has had none
_MEMORY_BYTES = 1e9  # measured speeds follow about the last so many bytes


def start_planner(
    store: ExpertStore,
    cache_bytes: int,
    pcie_share: float | None,
    uses: NDArray[np.float64] | None = None,
    staging_offset: int | None = None,
    helper_bytes: Sequence[int] = (),
    mtp_layers: int = 0,
) -> Planner:
    """A planner whose devices' caches are full, of the most used experts if `uses` says which those are."""
    layout = store.layout.experts
    if uses is None:
        uses = np.zeros(layout.layers * layout.experts)
    policy = Policy(
        pcie_share=-1 if pcie_share is None else pcie_share,
        link_ns_per_byte=1 / 25,
        cpu_ns_per_byte=1 / 40,
        cpu_warm_ns_per_byte=1 / 100,
        cpu_row_ns_per_byte=1 / 200,
        half_life=HALF_LIFE,
        fill_margin=_FILL_MARGIN,
        unpinned_weight=_UNPINNED_WEIGHT,
        helper_margin=_HELPER_MARGIN,
    )
    # The most used first. Ties are spread over the layers.
    use_by_layer = np.repeat([1, MTP_USE], [layout.layers - mtp_layers, mtp_layers])
    turns = np.outer(1 / use_by_layer, np.arange(layout.experts))
    keys = np.lexsort((turns.ravel(), -uses)).tolist()
    offsets = _fill_primary(layout, cache_bytes, keys)
    helper_offsets = _fill_helpers(layout, helper_bytes, [key for key in keys if offsets[key] < 0])
    return Planner(store, policy, frequencies_from(layout, uses), offsets, staging_offset, helper_offsets)


def simulated_planner(
    layout: ExpertLayout, cache_bytes: int, pcie_share: float | None, helper_bytes: Sequence[int] = ()
) -> Planner:
    """A planner with no engine behind it, on which simulation.py replays routing."""
    store = ExpertStore.simulated(layout, len(helper_bytes))
    return start_planner(store, cache_bytes, pcie_share, None, cache_bytes, helper_bytes)


def frequencies_from(layout: ExpertLayout, uses: NDArray[np.float64]) -> NDArray[np.float64]:
    """The decayed frequencies that a long run with these uses would end with."""
    positions = max(uses.sum() / (layout.layers * layout.top_k), 1.0)
    return np.log2(np.maximum(uses / positions * HALF_LIFE / math.log(2), _RARE))


def _fill_primary(layout: ExpertLayout, cache_bytes: int, keys: list[int]) -> NDArray[np.int64]:
    offsets, end = np.full(len(keys), -1, np.int64), 0
    sizes = [shape.blob_bytes for shape in layout.shapes]
    for key in keys:
        if end + (size := sizes[key // layout.experts]) <= cache_bytes:
            end += size
            offsets[key] = end
    return np.where(
        offsets < 0, -1, end - offsets
    )  # the least used first, as large batches borrow those slots


def _fill_helpers(
    layout: ExpertLayout, helper_bytes: Sequence[int], keys: list[int]
) -> list[NDArray[np.int64]]:
    """Spreads each layer's experts over the helpers by their sizes, so that all work on every layer."""
    offsets = [np.full(layout.layers * layout.experts, -1, np.int64) for _ in helper_bytes]
    sizes, ends = [shape.blob_bytes for shape in layout.shapes], [0] * len(helper_bytes)
    held = [[0] * len(helper_bytes) for _ in sizes]  # experts, by layer and helper
    for key in keys if helper_bytes else ():
        size, counts = sizes[key // layout.experts], held[key // layout.experts]
        shares = [
            ((count + 0.5) / room, end / room, index)
            for index, (count, end, room) in enumerate(zip(counts, ends, helper_bytes, strict=True))
            if end + size <= room
        ]
        if shares:
            *_, taker = min(shares)
            offsets[taker][key] = ends[taker]
            ends[taker] += size
            counts[taker] += 1
    return offsets


class CostTracker:
    """Keeps the policy's costs at what the tiers have lately measured."""

    def __init__(self, policy: Policy, counters: NDArray[np.int64]) -> None:
        self._policy = policy
        self._counters = counters
        self._last: list[int] = counters.tolist()

    def update(self) -> None:
        now, policy = self._counters.tolist(), self._policy
        new = [total - before for total, before in zip(now, self._last, strict=True)]
        self._last = now
        policy.link_ns_per_byte = _blend(
            policy.link_ns_per_byte, new[exchange.FETCH_NS], new[exchange.FETCH_BYTES]
        )
        # Each of the CPU's two costs is taken from the jobs in which most bytes had that cost.
        cold, warm = policy.cpu_ns_per_byte, policy.cpu_warm_ns_per_byte
        warm_job_ns, warm_bytes = new[exchange.WARM_JOB_NS], new[exchange.WARM_JOB_WARM_BYTES]
        cold_part_ns = (new[exchange.WARM_JOB_BYTES] - warm_bytes) * cold
        policy.cpu_warm_ns_per_byte = _blend(warm, _rest(warm_job_ns, cold_part_ns), warm_bytes)
        cold_job_ns, warm_part = (
            new[exchange.THIN_NS] - warm_job_ns,
            new[exchange.THIN_WARM_BYTES] - warm_bytes,
        )
        cold_bytes = new[exchange.THIN_BYTES] - new[exchange.WARM_JOB_BYTES] - warm_part
        policy.cpu_ns_per_byte = _blend(cold, _rest(cold_job_ns, warm_part * warm), cold_bytes)
        first_rows = new[exchange.THICK_BYTES]
        further_ns = _rest(new[exchange.THICK_NS], first_rows * policy.cpu_ns_per_byte)
        further_rows = new[exchange.THICK_ROW_BYTES] - first_rows
        policy.cpu_row_ns_per_byte = _blend(policy.cpu_row_ns_per_byte, further_ns, further_rows)


def _rest(measured_ns: float, estimated_part_ns: float) -> float:
    return max(measured_ns - estimated_part_ns, 0.1 * measured_ns)


def _blend(cost: float, nanoseconds: float, size: int) -> float:
    if size <= 0:
        return cost
    # One stall, such as waking from sleep, must not starve a tier of the work that would correct it.
    return cost + (min(nanoseconds / size, 4 * cost) - cost) * size / (size + _MEMORY_BYTES)
