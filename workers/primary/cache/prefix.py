"""The prefix cache as the scheduler sees it: KV pages and, for recurrent state, snapshots."""

from collections.abc import Iterable

from strata.kernels.abi import PAGE
from strata.workers.primary.cache.pages import PageStore
from strata.workers.primary.cache.snapshot_policy import SnapshotPolicy
from strata.workers.primary.cache.snapshots import Snapshots, snapshot_count, token_key
from strata.workers.primary.sequence import Generation, ScheduledBatch, Sequence
from strata.workers.runner import Storage

_SNAPSHOT_PERIOD = 8192  # a long prompt gets a snapshot so often, where a chunk ends anyway


class PrefixCache:
    def __init__(
        self,
        storage: Storage,
        offloaded_bytes: int,
        reserved_pages: int | None = None,
        batch_job: bool = False,
    ) -> None:
        """A job's rows are never continued, so only what several of them share is worth a copy in RAM."""
        self._batch_job = batch_job
        state_bytes = storage.program.state_bytes
        count = snapshot_count(state_bytes, offloaded_bytes)
        self.recurrent = state_bytes > 0
        self.pages = PageStore(storage, offloaded_bytes - count * state_bytes, reserved_pages, not batch_job)
        self._snapshots = Snapshots(storage, count)
        self._policy = SnapshotPolicy(state_bytes, forks_only=batch_job) if count else None

    @property
    def has_background_work(self) -> bool:
        return self._snapshots.can_allocate_ahead or self.pages.can_offload_ahead

    def do_background_work(self) -> None:
        """One short task for an idle engine, which a prompt would otherwise wait for."""
        if self._snapshots.can_allocate_ahead:
            self._snapshots.allocate_ahead()
        else:
            self.pages.offload_ahead()

    def is_worth_waiting(self, waiting: Sequence, running: list[Sequence]) -> bool:
        """Whether a running request is about to compute a prefix that the waiting one can reuse."""
        if not self.recurrent:
            return any(_computes_prefix_of(other, waiting) for other in running)
        prefilling = [other for other in running if isinstance(other, Generation) and not other.generated]
        if not (self._policy and prefilling and isinstance(waiting, Generation)):
            return False
        saved = self._snapshots.latest(waiting.prompt_key, waiting.reusable)
        return any(self._policy.plan_shared(other, waiting, saved) for other in prefilling)

    def open(self, sequence: Sequence, slot: int, waiting: Iterable[Sequence]) -> bool:
        """Gives it the slot, its pages, and all its state that is cached. False if too few pages are free."""
        key = token_key(sequence.tokens) if self.recurrent else b""
        limit = sequence.reusable
        while True:
            if self.recurrent:
                limit = self._snapshots.latest(key, self.pages.cached_length(sequence.tokens, limit))
            if (opened := self.pages.open(sequence.tokens, limit)) is None:
                return False
            pages, held = opened
            if held == limit or not self.recurrent:
                break
            self.pages.close(pages)  # restoring its first pages has evicted the last; try an earlier snapshot
            limit = held
        sequence.slot, sequence.pages = slot, pages
        sequence.computed = sequence.published = sequence.last_snapshot = held
        if self.recurrent and held:
            self._snapshots.restore(slot, key, held)
        if self._policy and isinstance(sequence, Generation):
            self._policy.plan(sequence, (other for other in waiting if isinstance(other, Generation)))
        return True

    def save_snapshots(self, batch: ScheduledBatch) -> None:
        """Saves those that are due after a step, before the journal's rows advance the state further."""
        for scheduled in batch.sequences:
            if not (scheduled.decodes or scheduled.is_done):
                sequence = scheduled.sequence
                position = sequence.computed + scheduled.kept
                is_shared = sequence.snapshot_positions.pop(position, None)  # None if none was planned here
                self._save(sequence, position, bool(is_shared), _SNAPSHOT_PERIOD if is_shared is None else 0)

    def save_end(self, sequence: Sequence) -> None:
        if self._policy and not self._batch_job:
            self._save(sequence, sequence.computed, False, self._policy.least_distance)

    def _save(self, sequence: Sequence, position: int, is_shared: bool, least_distance: int) -> None:
        if (
            self._policy
            and isinstance(sequence, Generation)
            and position - sequence.last_snapshot >= least_distance
        ):
            assert sequence.slot is not None
            self._snapshots.save(sequence.slot, token_key(sequence.tokens[:position]), is_shared)
            sequence.last_snapshot = position


def _computes_prefix_of(running: Sequence, waiting: Sequence) -> bool:
    """Whether its next rows are a page of the waiting prompt, or all that this prompt can reuse."""
    start, tokens = running.computed, running.tokens
    end = min(start + PAGE, waiting.reusable)
    return (
        start < end
        and tokens[start:end] == waiting.tokens[start:end]
        and tokens[:start] == waiting.tokens[:start]
    )
