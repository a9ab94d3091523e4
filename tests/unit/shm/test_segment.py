"""Shared memory, and its huge pages."""

import gc
import os
import platform
from pathlib import Path

import numpy as np
import pytest

from strata.shm import segment

SIZE = (6 << 20) + 123


@pytest.fixture
def descriptor():
    yield (opened := segment.create("test", SIZE))
    os.close(opened)


def huge_kib():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("ShmemPmdMapped"))


def can_collapse():
    policy = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    release = tuple(map(int, platform.release().split(".")[:2]))
    allowed = policy.exists() and "[deny]" not in policy.read_text()
    return allowed and release >= (6, 1) and platform.machine() == "x86_64"


def test_mappings_share_every_byte_and_end_with_their_arrays(descriptor):
    first, second = segment.attach(descriptor), segment.attach(descriptor)
    first[0] = 7
    segment.fill_with_huge_pages(first, threads=2)
    assert (len(second), second[0], second[1:].any()) == (SIZE, 7, False)
    first[:] = data = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    assert np.array_equal(second, data)
    del first, second
    gc.collect()
    assert "memfd:strata-test" not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(not can_collapse(), reason="this kernel cannot give shared memory huge pages")
def test_another_mapping_gets_the_huge_pages_too(descriptor):
    segment.fill_with_huge_pages(segment.attach(descriptor), threads=2)
    before = huge_kib()
    second = segment.attach(descriptor)
    second.sum()
    assert huge_kib() > before
