"""What statistics say about RAM and the disk, and where each expert is."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.offload import exchange
from strata.kernels.offload.exchange import Exchange
from strata.kernels.offload.expert_files import READ_MODES
from strata.workers import messages

_RAM = 1  # after the disk, in the list of locations


def disk_use(counters: NDArray[np.int64]) -> messages.DiskUse:
    return messages.DiskUse(
        lookups=int(counters[exchange.DISK_LOOKUPS]),
        bytes=int(counters[exchange.DISK_BYTES]),
        wait_s=int(counters[exchange.DISK_WAIT_NS]) / 1e9,
        wait_bytes=int(counters[exchange.DISK_WAIT_BYTES]),
    )


def expert_ram(stages: Sequence[Exchange]) -> messages.ExpertRam:
    headers = [stage.header for stage in stages]
    return messages.ExpertRam(
        bytes=sum(header.arena_bytes for header in headers),
        pinned_bytes=sum(header.pinned_bytes for header in headers),
        reads=READ_MODES[max(header.read_mode for header in headers)],
        is_loading=any(
            (each.arena_slots["written"] != each.arena_slots["requested"]).any() for each in stages
        ),
        loaded_bytes=sum(header.counters.background_bytes for header in headers),
        bounced_bytes=sum(header.counters.bounced_bytes for header in headers),
        written_back_bytes=sum(header.counters.written_back_bytes for header in headers),
    )


def locations(stages: Sequence[Exchange]) -> tuple[list[str], NDArray[np.uint8]]:
    """The names of the locations, and for each key the index of the fastest one that holds the expert."""
    names, found = ["disk", "RAM"], []
    for stage in stages:
        holders = stage.holders.copy()
        own = np.zeros_like(holders)
        own[stage.keys_in_ram()] = _RAM
        found.append(np.where(holders, holders - abi.PRIMARY_DEVICE + len(names), own))
        if not stage.layout.alone:
            names += [stage.layout.primary, *stage.layout.helpers]
    return names, np.concatenate(found).astype(np.uint8)
