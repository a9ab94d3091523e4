"""Digests of a request's committed state, in logical order and without stale cells."""

from collections import defaultdict

import xxhash

from strata.workers.primary.pipeline_runner import Storage


def hash_state(backend: Storage, slot: int, places: list[int], positions: int) -> dict[str, str]:
    parts: dict[str, bytes] = defaultdict(bytes)
    for part, digest in backend.digests(slot, places, positions):
        parts[part] += digest
    return {part: xxhash.xxh3_128_hexdigest(digests) for part, digests in sorted(parts.items())}
