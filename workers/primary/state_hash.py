"""Hashes a request's committed state, by position rather than by where its pages lie."""

from collections import defaultdict

import xxhash

from strata.workers.runner import Storage


def hash_state(storage: Storage, slot: int, pages: list[int], positions: int) -> dict[str, str]:
    """One digest for each kind of state, such as "kv"."""
    by_kind: dict[str, bytes] = defaultdict(bytes)
    for kind, digest in storage.digests(slot, pages, positions):
        by_kind[kind] += digest
    return {kind: xxhash.xxh3_128_hexdigest(digests) for kind, digests in sorted(by_kind.items())}
