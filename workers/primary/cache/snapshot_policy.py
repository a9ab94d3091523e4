"""Chooses the positions in a prompt at which the recurrent state is saved.

A snapshot costs a copy. Unless it lies within MAX_DRAFTS rows of a batch's end, it also costs one more
batch, and so a pass over the experts. Each must therefore spare a later request enough tokens.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np

from strata.kernels.abi import MAX_DRAFTS
from strata.workers.primary.sequence import Generation

_BYTES_PER_TOKEN = 4 << 20  # copying so much state takes about as long as reading a token
_LEAST_GAIN = 4
_GUESS_FACTOR = 32  # a batch of its own for a snapshot that no prompt has asked for yet
_REMEMBERED_PROMPTS = 32


class SnapshotPolicy:
    def __init__(self, state_bytes: int) -> None:
        self.least_gain = max(_LEAST_GAIN, state_bytes // _BYTES_PER_TOKEN)  # tokens since the last snapshot
        self._recent: deque[tuple[bytes, int]] = deque(maxlen=_REMEMBERED_PROMPTS)  # with their last turns

    def mark(self, generation: Generation, waiting: Iterable[Generation]) -> None:
        """For a request that has just been given what the cache holds of it."""
        start, text, turn = generation.start, generation.prompt_text, _last_turn(generation)
        last = len(start.tokens) - 1  # the same prompt again needs this row for its logits
        # The system prompt's end serves other conversations, and the last message's start serves an edit.
        gains = dict.fromkeys(start.turns[:1] + start.turns[-2:-1], _GUESS_FACTOR * self.least_gain)
        gains |= dict.fromkeys([turn] if last - turn <= MAX_DRAFTS else [turn, last], self.least_gain)

        # An earlier prompt that this one continues has no fork with it.
        forks = {shared for other, end in self._recent if (shared := shared_length(text, other)) < end}
        forks |= {shared_length(text, other.prompt_text) for other in waiting}
        forks = {fork for fork in forks if fork < last}
        gains |= dict.fromkeys(forks, self.least_gain)

        previous = generation.computed
        for position in sorted(gains):
            if position - previous >= gains[position] and position <= last:
                generation.snapshot_positions[position], previous = position in forks, position
        if not generation.generated:
            self._recent.append((text, turn))

    def mark_fork(self, reading: Generation, waiting: Generation, saved: int) -> bool:
        """Whether `reading` is to save a state that beats the one at `saved`, so that waiting pays."""
        shared = min(shared_length(reading.prompt_text, waiting.prompt_text), waiting.reusable)
        if shared - saved < self.least_gain or shared <= reading.computed:
            return False
        near = [mark for mark in reading.snapshot_positions if shared - self.least_gain < mark <= shared]
        reading.snapshot_positions[max(near, default=shared)] = True
        return True


def shared_length(first: bytes, second: bytes) -> int:
    """In tokens."""
    count = min(len(first), len(second)) // 4
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


def _last_turn(generation: Generation) -> int:
    """Where the next turn's prompt may leave this one, since templates drop an answer's thought."""
    return min([*generation.start.turns[-1:], len(generation.start.tokens) - 1])
