"""`prefill.chunk = "auto"`: a ceiling that fits, and under it the width that measured times favour."""

import random

import numpy as np
import pytest

from strata.workers.primary.chunk_sizer import ChunkSizer


def gpu_seconds(rows):
    """Between the figures of docs/benchmarks.md: most of a batch's time is the experts' transfer."""
    return np.interp(rows, [16, 150, 512, 4096], [0.046, 0.092, 0.146, 0.374])


def cpu_seconds(rows):
    return 0.006 + rows / 850


def read(chunk_sizer, seconds, chance, rows, depth=0, answers=0):
    """Reads a prompt on a noisy machine whose attention grows with the depth. Returns the batches' rows."""
    batches = []
    while rows:
        width = chunk_sizer.width(rows, rows * depth + rows * rows // 2, answers)
        taken = min(rows, width - answers)
        attended = taken * depth + taken * taken // 2
        noise = chance.uniform(0.9, 1.1) * (5 if chance.random() < 0.05 else 1)
        chunk_sizer.measure(taken + answers, attended, (seconds(taken + answers) + 8.4e-9 * attended) * noise)
        batches.append(taken)
        rows, depth = rows - taken, depth + taken
    return batches


@pytest.mark.parametrize("seed", range(10))
def test_a_lone_prompt_takes_the_widest_batches_where_a_batch_costs_much(seed):
    chunk_sizer, chance = ChunkSizer(4096, lambda rows: rows * 4e-6), random.Random(seed)
    for _ in range(3):
        assert read(chunk_sizer, gpu_seconds, chance, 4096) == [4096]
        assert read(chunk_sizer, gpu_seconds, chance, 150) == [150]
        assert read(chunk_sizer, gpu_seconds, chance, 512) == [512]
    assert read(chunk_sizer, gpu_seconds, chance, 30000)[:7] == [4096] * 7
    assert read(chunk_sizer, gpu_seconds, chance, 900, depth=28000) == [900]
    assert read(chunk_sizer, gpu_seconds, chance, 4096) == [4096]
    assert read(chunk_sizer, gpu_seconds, chance, 8000, answers=3)[0] > 2000


def test_answers_stall_less_where_narrow_batches_cost_little():
    narrowed = 0
    for seed in range(20):
        chunk_sizer, chance = ChunkSizer(512, lambda rows: 0), random.Random(seed)
        assert read(chunk_sizer, cpu_seconds, chance, 2000, answers=3)[0] == 509  # nothing is known yet
        for rows in (100, 300, 40, 700):
            read(chunk_sizer, cpu_seconds, chance, rows)
        batches = read(chunk_sizer, cpu_seconds, chance, 2000, answers=3)
        narrowed += np.median(batches) <= 253
        assert sum(map(cpu_seconds, batches)) < 1.12 * 4 * cpu_seconds(500)
        assert read(chunk_sizer, cpu_seconds, chance, 2000) == [512, 512, 512, 464]
    assert narrowed >= 15  # noise may hide it from so few samples


def test_a_prompt_is_split_where_the_wider_loan_would_cost_more_than_a_batch():
    def refill_seconds(rows):
        return 2e-5 * (1 << (rows - 1).bit_length())

    chunk_sizer = ChunkSizer(4096, refill_seconds)
    for rows in (100, 500, 2000, 4096):
        chunk_sizer.measure(rows, 0, 0.03 + rows * 5e-5)
    assert chunk_sizer.width(2100, 0, 0) == 2048
    assert chunk_sizer.width(2000, 0, 0) >= 2000
