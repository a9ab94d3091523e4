"""Decides which requests run, and which of their rows go into the next batch."""

import bisect
import operator
import time
from typing import NamedTuple

from strata.kernels.abi import MAX_DRAFTS, PAGE
from strata.workers.primary.batch_sizer import BatchSizer
from strata.workers.primary.cache.prefix import PrefixCache
from strata.workers.primary.chunk_sizer import ChunkSizer
from strata.workers.primary.sequence import Generation, ScheduledBatch, ScheduledSequence, Scoring, Sequence
from strata.workers.runner import Storage

_LOOK_AHEAD = 64  # a new prompt is compared with so many waiting ones, to find shared prefixes
_ARRIVAL = operator.attrgetter("arrival")


class Load(NamedTuple):
    running: int
    waiting: int
    used_pages: int
    total_pages: int


class Scheduler:
    """Requests are admitted in the order of their arrival. When KV pages run out, the latest one is
    preempted. It later finds its state in the prefix cache, or computes it again."""

    def __init__(
        self,
        storage: Storage,
        prefixes: PrefixCache,
        chunk_sizer: ChunkSizer | None = None,
        batch_sizer: BatchSizer | None = None,
    ) -> None:
        self._storage = storage
        self._limits = limits = storage.program.limits
        self._prefixes, self._pages = prefixes, prefixes.pages
        self._chunk_sizer, self._batch_sizer = chunk_sizer, batch_sizer
        self._most_sequences = min(limits.rows, limits.logits_rows)  # in a batch; each may need a logits row
        self._journal_lines = MAX_DRAFTS if prefixes.recurrent else self._most_sequences
        self._free_slots = list(reversed(range(limits.slots)))
        self._running: list[Sequence] = []  # both in the order of arrival
        self._waiting: list[Sequence] = []
        self._blocked_on: Sequence | None = None  # it did not fit, and no page has come free since

    def load(self, preparing: int = 0) -> Load:
        """`preparing` are requests that wait elsewhere."""
        total = self._limits.pages
        return Load(len(self._running), len(self._waiting) + preparing, total - self._pages.available, total)

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._waiting, sequence, key=_ARRIVAL)

    def remove(self, sequence: Sequence, snapshot: bool = False) -> None:
        """With `snapshot`, a later request may want to continue from its recurrent state."""
        if sequence.slot is not None:
            if self._batch_sizer:
                self._batch_sizer.note_ended(sequence)
            self._release(sequence, snapshot)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def cut_back(self, generation: Generation, kept_tokens: int) -> None:
        """Ends a completion early. Recurrent state cannot go back, so it is computed again if need be."""
        if self._prefixes.recurrent and generation.is_past(kept_tokens):
            self._preempt(generation, snapshot=False)
        generation.finish(kept_tokens)

    def schedule(self) -> ScheduledBatch:
        """One row for each request that decodes, and then as many prefill rows as fit."""
        for sequence in self._running:  # preemption only ever shortens the list's end
            while len(sequence.tokens) > PAGE * len(sequence.pages) and sequence.slot is not None:
                if not self.reserve(sequence, len(sequence.tokens)):
                    self._preempt(self._running[-1], snapshot=True)
        if self._waiting and self._waiting[0] is not self._blocked_on:
            self._admit()

        scheduled: list[ScheduledSequence] = []
        prefilling: list[Sequence] = []
        for sequence in self._running:
            if sequence.decodes:
                scheduled.append(ScheduledSequence(sequence, 1, 1, 1, True))
            elif sequence.pending:
                prefilling.append(sequence)
        if (room := self._most_sequences - len(scheduled)) <= 0:
            return ScheduledBatch(scheduled[: self._most_sequences], True, 0)
        if prefilling:
            return self._add_prefill(scheduled, prefilling)
        return ScheduledBatch(scheduled, True, min(room, self._journal_lines))

    def reserve(self, sequence: Sequence, positions: int) -> bool:
        """Gives a running request pages for so many positions, unless too few are available."""
        if (missing := -(-positions // PAGE) - len(sequence.pages)) <= 0:
            return True
        if missing > self._pages.available:
            return False
        sequence.pages += [self._pages.take() for _ in range(missing)]
        self._write_page_table(sequence)
        return True

    def measure(self, batch: ScheduledBatch, seconds: float) -> None:
        """Learns from the time of a batch, before it is committed."""
        if self._batch_sizer:
            self._batch_sizer.measure(batch.rows, self._pages.open_pages, seconds)
        if self._chunk_sizer and not batch.decodes:
            attended = sum(each.sequence.attended(each.rows) for each in batch.sequences)
            self._chunk_sizer.measure(batch.rows, attended, seconds)

    def commit(self, batch: ScheduledBatch) -> list[Sequence]:
        """Advances the batch's sequences. Removes those that are done, and returns them."""
        done = []
        for scheduled in batch.sequences:
            sequence = scheduled.sequence
            sequence.computed += scheduled.committed
            if not scheduled.decodes or sequence.computed // PAGE > sequence.published // PAGE:
                self._publish(sequence)
            if scheduled.is_done:
                self.remove(sequence)
                done.append(sequence)
        if self._pages.open_pages > self._pages.reserved and (moved := self._pages.shrink()):
            for sequence in self._running:
                if any(page in sequence.pages for page in moved):
                    self._write_page_table(sequence)
        return done

    def _admit(self) -> None:
        """A request that waits for a shared prefix lets later ones pass, but a slot is kept for it."""
        passed = 0
        while passed < min(len(self._waiting), len(self._free_slots)) and not self._runs_enough():
            sequence = self._waiting[passed]
            if self._prefixes.is_worth_waiting(sequence, self._running):
                passed += 1
                continue
            behind = self._waiting[passed + 1 : passed + _LOOK_AHEAD]
            if not self._prefixes.open(sequence, self._free_slots[-1], behind):
                self._blocked_on = sequence
                return
            del self._waiting[passed]
            self._free_slots.pop()
            bisect.insort(self._running, sequence, key=_ARRIVAL)
            self._write_page_table(sequence)
            if sequence.stats.cached_tokens is None:
                sequence.stats.cached_tokens = sequence.computed
                if self._batch_sizer:
                    self._batch_sizer.note_admitted(sequence)

    def _runs_enough(self) -> bool:
        """Whether a job would be slower with one more request running."""
        return self._batch_sizer is not None and len(self._running) >= self._batch_sizer.limit(
            *self.load()[:3]
        )

    def _add_prefill(self, scheduled: list[ScheduledSequence], prefilling: list[Sequence]) -> ScheduledBatch:
        """Short prompts go first. So that they cannot starve a long one, the earliest gets half the room."""
        rows_left = self._chunk_rows(prefilling, len(scheduled)) - len(scheduled)
        logits_left, lines_left = self._most_sequences - len(scheduled), self._journal_lines
        earliest = prefilling[0]
        held_rows = min(earliest.pending, (rows_left + 1) // 2)
        held_logits = min(held_rows, (logits_left + 1) // 2) if isinstance(earliest, Scoring) else 1
        for sequence in sorted(prefilling, key=operator.attrgetter("pending")):
            if sequence is earliest:
                held_rows = held_logits = 0
            rows = min(sequence.pending, rows_left - held_rows)
            if rows == 0 or logits_left == held_logits:
                continue
            if isinstance(sequence, Generation):
                rows, kept = _stop_at_snapshot(sequence, rows, lines_left)
                logits_rows = int(rows == sequence.pending and not sequence.finished)
            else:
                rows = kept = logits_rows = min(rows, logits_left - held_logits)
            scheduled.append(ScheduledSequence(sequence, rows, kept, logits_rows, False))
            rows_left -= rows
            logits_left -= max(logits_rows, 1)  # the batch has as many segments as logits rows
            lines_left -= rows - kept
            if sequence.stats.queued_s is None:
                sequence.stats.queued_s = time.perf_counter() - sequence.arrival
        return ScheduledBatch(scheduled, False, min(rows_left, logits_left, lines_left))

    def _chunk_rows(self, prefilling: list[Sequence], decoding: int) -> int:
        if self._chunk_sizer is None:
            return self._limits.rows
        attended = sum(sequence.attended(sequence.pending) for sequence in prefilling)
        return self._chunk_sizer.width(sum(sequence.pending for sequence in prefilling), attended, decoding)

    def _preempt(self, sequence: Sequence, snapshot: bool) -> None:
        self._release(sequence, snapshot)
        self.add(sequence)

    def _release(self, sequence: Sequence, snapshot: bool) -> None:
        assert sequence.slot is not None
        self._blocked_on = None
        if snapshot:
            self._prefixes.save_end(sequence)
        self._publish(sequence)
        self._pages.close(sequence.pages)
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.forget_state()

    def _publish(self, sequence: Sequence) -> None:
        start, end = sequence.published, sequence.computed
        sequence.published = end
        if start < end and self._pages.publish(sequence.pages, sequence.tokens, start, end):
            self._blocked_on = None
            self._write_page_table(sequence)

    def _write_page_table(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._storage.write_page_table(sequence.slot, sequence.page_table)


def _stop_at_snapshot(sequence: Sequence, rows: int, journal_lines: int) -> tuple[int, int]:
    """Returns the rows to run, and how many of them advance the recurrent state in the step.

    The state must stop at the next snapshot position. A few rows beyond it can still run in this batch, as
    they fit in the journal and are replayed after the snapshot.
    """
    ahead = (position - sequence.computed for position in sequence.snapshot_positions)
    stops = sorted(stop for stop in ahead if stop <= rows)
    if not stops:
        return rows, rows
    fits_journal = len(stops) == 1 and rows - stops[0] <= journal_lines
    return rows if fits_journal else stops[0], stops[0]
