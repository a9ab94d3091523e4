"""How many rows a job runs at once, for a model of the size of Qwen3-30B-A3B."""

from types import SimpleNamespace

import pytest

from strata.kernels.graph.buffer import Region
from strata.kernels.graph.program import Limits
from strata.workers import messages
from strata.workers.primary.batch_sizer import BatchSizer
from strata.workers.primary.sequence import Generation

EXPERT_BYTES, PAGE_BYTES = 17.5e9, 6.3e6


def sizer_for(cached_share, prompt, completion):
    cache_bytes = cached_share * EXPERT_BYTES
    program = SimpleNamespace(
        limits=Limits(4096, 32768, 512, pages=32 + int(0.8 * cache_bytes / PAGE_BYTES), reserved_pages=32),
        experts=SimpleNamespace(total_bytes=EXPERT_BYTES, experts=128, top_k=8),
        sizes={Region.WEIGHTS: 1e9},
        page_bytes=PAGE_BYTES,
    )
    sizer = BatchSizer(SimpleNamespace(program=program, cache_bytes=cache_bytes))
    start = messages.Start(0, [0] * prompt, completion, messages.SamplingParams(), [])
    sizer.note_admitted(Generation(0, list(start.tokens), start=start, sampler=None))
    return sizer


@pytest.mark.parametrize(
    ("cached_share", "prompt", "fewest", "most"),
    [(0.25, 64, 200, 256), (0.5, 64, 400, 512), (0.4, 6000, 1, 3), (1.0, 2000, 4, 40)],
)
def test_short_rows_take_the_cache_and_long_rows_leave_it_to_the_experts(cached_share, prompt, fewest, most):
    assert fewest <= sizer_for(cached_share, prompt, 64).limit(1, 5000, 1) <= most


def test_it_follows_what_misses_are_measured_to_cost():
    limits = []
    for seconds in (0.01, 1.0):
        sizer = sizer_for(1.0, 2000, 64)
        for _ in range(100):
            sizer.measure(16, 32, 0.03)
            sizer.measure(16, 1500, 0.03 + seconds)
        limits.append(sizer.limit(1, 5000, 1))
    assert limits[0] > 2 * limits[1]


def test_rows_that_outgrow_the_estimate_lower_the_limit():
    sizer = sizer_for(0.5, 64, 64)
    assert sizer.limit(100, 5000, used_pages=1000) < 120 < sizer.limit(100, 5000, used_pages=200)
