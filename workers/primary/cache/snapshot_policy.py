"""Chooses the positions in a prompt at which the recurrent state is saved.

A snapshot costs a copy. Unless it lies within MAX_DRAFTS rows of a chunk's end, it also costs one more
batch, and so one more pass over the experts. Each must therefore save a later request enough tokens.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np

from strata.kernels.abi import MAX_DRAFTS
from strata.workers.primary.sequence import Generation

_BYTES_PER_TOKEN = 4 << 20  # copying so much state takes about as long as the prefill of a token
_LEAST_DISTANCE = 4
_SPECULATIVE_FACTOR = 32  # for a snapshot that needs a batch of its own, and that no prompt has asked for
_REMEMBERED_PROMPTS = 32


class SnapshotPolicy:
    def __init__(self, state_bytes: int, forks_only: bool) -> None:
        self._forks_only = forks_only
        # A snapshot pays only if it lies so many tokens after the one before.
        self.least_distance = max(_LEAST_DISTANCE, state_bytes // _BYTES_PER_TOKEN)
        self._recent: deque[tuple[bytes, int]] = deque(maxlen=_REMEMBERED_PROMPTS)  # with their last turns

    def plan(self, generation: Generation, waiting: Iterable[Generation]) -> None:
        """Sets the snapshot positions of a request that has just been admitted."""
        start, key, turn = generation.start, generation.prompt_key, _last_turn(generation)
        last = len(start.tokens) - 1  # a repeat of this prompt must run the last row, for its logits
        # The system prompt's end serves other conversations, and the last message's start serves an edit.
        distances = dict.fromkeys(
            start.turns[:1] + start.turns[-2:-1], _SPECULATIVE_FACTOR * self.least_distance
        )
        distances |= dict.fromkeys([turn] if last - turn <= MAX_DRAFTS else [turn, last], self.least_distance)
        if self._forks_only:
            distances.clear()

        # A fork is the position at which two prompts diverge. Merely continuing a prompt is no fork.
        forks = {shared for other, end in self._recent if (shared := _shared_length(key, other)) < end}
        forks |= {_shared_length(key, other.prompt_key) for other in waiting}
        forks = {fork for fork in forks if fork < last}
        distances |= dict.fromkeys(forks, self.least_distance)

        previous = generation.computed
        for position in sorted(distances):
            if position - previous >= distances[position] and position <= last:
                generation.snapshot_positions[position], previous = position in forks, position
        if not generation.generated:
            self._recent.append((key, turn))

    def plan_shared(self, running: Generation, waiting: Generation, saved: int) -> bool:
        """Has the running request save the prefix that both share, and returns whether it will.

        `saved` is the position of the best snapshot that the waiting request has already.
        """
        shared = min(_shared_length(running.prompt_key, waiting.prompt_key), waiting.reusable)
        if shared - saved < self.least_distance or shared <= running.computed:
            return False
        near = [each for each in running.snapshot_positions if shared - self.least_distance < each <= shared]
        running.snapshot_positions[max(near, default=shared)] = True
        return True


def _shared_length(first: bytes, second: bytes) -> int:
    """In tokens."""
    count = min(len(first), len(second)) // 4
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


def _last_turn(generation: Generation) -> int:
    """Where the next turn's prompt may diverge from this one, since templates drop earlier reasoning."""
    return min([*generation.start.turns[-1:], len(generation.start.tokens) - 1])
