"""Copies of recurrent state in RAM. It cannot be cut back, so a prefix is reused only up to a snapshot."""

from dataclasses import dataclass

import numpy as np

from strata.shm.segment import Bytes
from strata.workers.runner import Storage

_MOST = 256  # each admission searches them all
_SPARE = 4  # buffers that are allocated ahead, as touching fresh memory is far slower than the copy
_TOKEN_BYTES = 4


@dataclass(eq=False, slots=True)
class _Snapshot:
    state: Bytes
    is_shared: bool  # a second prompt has wanted it


def snapshot_count(state_bytes: int, offloaded_bytes: int) -> int:
    """Half of the RAM budget, but two if possible: for a prompt's end and a completion's."""
    if not state_bytes:
        return 0
    fitting = offloaded_bytes // state_bytes
    return min(max(fitting // 2, min(fitting, 2)), _MOST)


def token_key(tokens: list[int]) -> bytes:
    """Tokens in a form that compares fast."""
    return np.array(tokens, np.int32).tobytes()


class Snapshots:
    """A snapshot's key is the `token_key` of all tokens before it. Positions count tokens."""

    def __init__(self, storage: Storage, count: int) -> None:
        self._storage = storage
        self._count = self._unmade_buffers = count
        self._spare_buffers: list[Bytes] = []
        self._saved: dict[bytes, _Snapshot] = {}  # the least recently used first

    @property
    def can_allocate_ahead(self) -> bool:
        return self._unmade_buffers > 0 and len(self._spare_buffers) < _SPARE

    def allocate_ahead(self) -> None:
        self._spare_buffers.append(self._storage.host_memory(self._storage.program.state_bytes))
        self._unmade_buffers -= 1

    def latest(self, key: bytes, limit: int) -> int:
        """The last position up to `limit` at which these tokens have a snapshot, or 0."""
        return max(self._positions(key, limit), default=0)

    def restore(self, slot: int, key: bytes, position: int) -> None:
        positions = sorted(self._positions(key, position))
        gaps = dict(zip(positions, np.diff(positions, prepend=0).tolist(), strict=True))
        # Earlier snapshots may serve an edited prompt, so they count as used too. Those that lie close
        # to the one before are touched first, and so evicted first.
        for each in [*sorted(positions[:-1], key=gaps.__getitem__), position]:
            snapshot = self._touch(key[: each * _TOKEN_BYTES])
        snapshot.is_shared = True
        self._storage.write_state(slot, snapshot.state)

    def save(self, slot: int, key: bytes, is_shared: bool) -> None:
        if key in self._saved:
            self._touch(key).is_shared |= is_shared
            return
        if not self._spare_buffers and self._unmade_buffers:
            self.allocate_ahead()
        state = self._spare_buffers.pop() if self._spare_buffers else self._saved.pop(self._victim()).state
        self._storage.read_state(slot, state)
        self._saved[key] = _Snapshot(state, is_shared)

    def _positions(self, key: bytes, limit: int) -> list[int]:
        most = limit * _TOKEN_BYTES
        return [
            len(each) // _TOKEN_BYTES for each in self._saved if len(each) <= most and key.startswith(each)
        ]

    def _touch(self, key: bytes) -> _Snapshot:
        snapshot = self._saved[key] = self._saved.pop(key)
        return snapshot

    def _victim(self) -> bytes:
        """Shared prefixes keep half of the room, so a job's rows never evict their common one."""
        unshared = [key for key, snapshot in self._saved.items() if not snapshot.is_shared]
        return unshared[0] if unshared and len(unshared) >= self._count // 2 else next(iter(self._saved))
