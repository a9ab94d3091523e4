"""The prefix cache as the scheduler sees it: pages, and for a model with recurrent state, snapshots too."""

from collections.abc import Iterable

from strata.kernels.abi import PAGE
from strata.workers.primary.cache.pages import PageStore
from strata.workers.primary.cache.snapshot_policy import SnapshotPolicy
from strata.workers.primary.cache.snapshots import Snapshots, snapshot_count, token_key
from strata.workers.primary.pipeline_runner import Storage
from strata.workers.primary.sequence import Generation, Sequence

_PERIOD = 8192  # a long prompt is saved so often, where a batch ends anyway


class PrefixCache:
    def __init__(self, backend: Storage, offloaded_bytes: int) -> None:
        state_bytes = backend.program.state_bytes
        count = snapshot_count(state_bytes, offloaded_bytes)
        self.recurrent = state_bytes > 0
        self.pages = PageStore(backend, offloaded_bytes - count * state_bytes)
        self._snapshots = Snapshots(backend, count)
        self._snapshot_policy = SnapshotPolicy(state_bytes) if count else None

    @property
    def has_chores(self) -> bool:
        return self._snapshots.can_make_ahead or self.pages.can_offload_ahead

    def do_chore(self) -> None:
        """A short piece of work for an idle moment, so that no prompt waits for it."""
        if self._snapshots.can_make_ahead:
            self._snapshots.make_ahead()
        else:
            self.pages.offload_ahead()

    def is_worth_waiting(self, waiting: Sequence, running: list[Sequence]) -> bool:
        """Whether another request is about to compute what this one would compute again."""
        if not self.recurrent:
            return any(_will_share_a_page(other, waiting) for other in running)
        reading = [other for other in running if isinstance(other, Generation) and not other.generated]
        if not (self._snapshot_policy and reading and isinstance(waiting, Generation)):
            return False
        saved = self._snapshots.latest(waiting.prompt_text, waiting.reusable)
        return any(self._snapshot_policy.mark_fork(other, waiting, saved) for other in reading)

    def open(self, sequence: Sequence, slot: int, waiting: Iterable[Sequence]) -> bool:
        """Gives it the slot, its pages, and all the state that is known. False if too few pages are free."""
        text = token_key(sequence.tokens) if self.recurrent else b""
        limit = sequence.reusable
        while True:
            if self.recurrent:
                limit = self._snapshots.latest(text, self.pages.known(sequence.tokens, limit))
            if (opened := self.pages.open(sequence.tokens, limit)) is None:
                return False
            pages, held = opened
            if held == limit or not self.recurrent:
                break
            self.pages.close(pages)  # making room for its first pages has cost it the last
            limit = held
        sequence.slot, sequence.pages = slot, pages
        sequence.computed = sequence.filed = sequence.saved = held
        if self.recurrent and held:
            self._snapshots.restore(slot, text, held)
        if self._snapshot_policy and isinstance(sequence, Generation):
            self._snapshot_policy.mark(
                sequence, (other for other in waiting if isinstance(other, Generation))
            )
        return True

    def save_if_marked(self, sequence: Sequence, position: int) -> bool:
        """The sequence's slot must hold the state at this position."""
        proven = sequence.snapshot_positions.pop(position, None)
        return self._save(sequence, position, bool(proven), _PERIOD if proven is None else 0)

    def save_end(self, sequence: Sequence) -> None:
        if self._snapshot_policy:
            self._save(sequence, sequence.computed, False, self._snapshot_policy.least_gain)

    def _save(self, sequence: Sequence, position: int, proven: bool, least_gain: int) -> bool:
        if (
            not (self._snapshot_policy and isinstance(sequence, Generation))
            or position - sequence.saved < least_gain
        ):
            return False
        assert sequence.slot is not None
        self._snapshots.save(sequence.slot, token_key(sequence.tokens[:position]), proven)
        sequence.saved = position
        return True


def _will_share_a_page(reading: Sequence, waiting: Sequence) -> bool:
    end = reading.computed + PAGE
    return end <= min(len(reading.tokens), waiting.reusable) and reading.tokens[:end] == waiting.tokens[:end]
