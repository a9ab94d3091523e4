"""Copies of recurrent state in RAM. That state cannot be cut back, so a prefix is reused only up to one."""

from dataclasses import dataclass

import numpy as np

from strata.shm.segment import Bytes
from strata.workers.primary.pipeline_runner import Storage

_MOST = 256  # every admission looks at each
_SPARE = 4  # buffers that are made ahead, as fresh memory is far slower than the copy
_TOKEN_BYTES = 4


@dataclass(eq=False, slots=True)
class _Snapshot:
    state: Bytes
    proven: bool  # a second prompt has wanted it


def snapshot_count(state_bytes: int, offloaded_bytes: int) -> int:
    """Half of the RAM budget, or more if that holds less than a prompt's end and an answer's."""
    if not state_bytes:
        return 0
    fitting = offloaded_bytes // state_bytes
    return min(max(fitting // 2, min(fitting, 2)), _MOST)


def token_key(tokens: list[int]) -> bytes:
    """Tokens in a form that compares fast."""
    return np.array(tokens, np.int32).tobytes()


class Snapshots:
    """Each is known by all the tokens before it. Keys come from `token_key`, and positions count tokens."""

    def __init__(self, backend: Storage, count: int) -> None:
        self._backend = backend
        self._count = self._unmade_buffers = count
        self._spare_buffers: list[Bytes] = []
        self._saved: dict[bytes, _Snapshot] = {}  # the least recently used first

    @property
    def can_make_ahead(self) -> bool:
        return self._unmade_buffers > 0 and len(self._spare_buffers) < _SPARE

    def make_ahead(self) -> None:
        self._spare_buffers.append(self._backend.host_memory(self._backend.program.state_bytes))
        self._unmade_buffers -= 1

    def latest(self, text: bytes, limit: int) -> int:
        """The last position up to `limit` at which the text has a snapshot, or 0."""
        return max(self._positions(text, limit), default=0)

    def restore(self, slot: int, text: bytes, position: int) -> None:
        positions = sorted(self._positions(text, position))
        gaps = dict(zip(positions, np.diff(positions, prepend=0).tolist(), strict=True))
        # All of them may serve an edit. A conversation first loses those that lie closest together.
        for each in [*sorted(positions[:-1], key=gaps.__getitem__), position]:
            snapshot = self._touch(text[: each * _TOKEN_BYTES])
        snapshot.proven = True
        self._backend.write_state(slot, snapshot.state)

    def save(self, slot: int, text: bytes, proven: bool) -> None:
        if text in self._saved:
            self._touch(text).proven |= proven
            return
        if not self._spare_buffers and self._unmade_buffers:
            self.make_ahead()
        state = self._spare_buffers.pop() if self._spare_buffers else self._saved.pop(self._victim()).state
        self._backend.read_state(slot, state)
        self._saved[text] = _Snapshot(state, proven)

    def _positions(self, text: bytes, limit: int) -> list[int]:
        most = limit * _TOKEN_BYTES
        return [len(key) // _TOKEN_BYTES for key in self._saved if len(key) <= most and text.startswith(key)]

    def _touch(self, text: bytes) -> _Snapshot:
        snapshot = self._saved[text] = self._saved.pop(text)
        return snapshot

    def _victim(self) -> bytes:
        """Half of the room is safe from guesses, so a batch's rows never push out their common prefix."""
        guesses = [text for text, snapshot in self._saved.items() if not snapshot.proven]
        return guesses[0] if guesses and len(guesses) >= self._count // 2 else next(iter(self._saved))
