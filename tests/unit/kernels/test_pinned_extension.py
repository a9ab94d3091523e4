"""Pinning the RAM that follows a pinned range."""

import pytest

from strata.kernels.offload.pinning import PinnedMemory
from strata.shm import segment


@pytest.mark.parametrize(
    ("quota", "device_address", "pinned_ranges"),
    [
        (None, lambda memory: memory.ctypes.data, 2),
        (8192, lambda memory: memory.ctypes.data, 1),
        (None, lambda memory: memory.nbytes << 20, 1),  # unrelated addresses, as under WSL2
    ],
)
def test_it_stays_pinned_only_within_the_quota_and_as_one_range(quota, device_address, pinned_ranges):
    registered, memory = [], segment.private(3 * 4096)
    pinned = PinnedMemory(registered.append, lambda _: registered.pop(), device_address)
    pinned.quota = quota
    pinned.require(memory[:4096])
    assert pinned.try_extend(memory[:4096], memory[4096:]) == (pinned_ranges == 2)
    assert len(registered) == pinned_ranges
