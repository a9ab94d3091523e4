"""Decides which requests hold pages, and which of their rows go into the next window."""

import numpy as np

from strata.kernels.abi import MAX_OUTPUTS, PAGE
from strata.kernels.backend import Backend
from strata.workers.primary.pages import PageStore
from strata.workers.primary.sequence import Generation, Part, Scoring, Sequence


class Scheduler:
    """Older requests come first. When pages run out the youngest gives its own up, and finds them in the
    prefix cache, or computes them again, when its turn comes back."""

    def __init__(self, backend: Backend, store: PageStore) -> None:
        self._backend = backend
        self._limits = backend.program.limits
        self._store = store
        self._free_slots = list(reversed(range(self._limits.slots)))
        self._running: list[Sequence] = []
        self._waiting: dict[Sequence, None] = {}
        self._blocked = False  # the first waiting request did not fit, and no page has come free since

    @property
    def counts(self) -> tuple[int, int, int]:
        """Running requests, waiting requests, and pages in use."""
        return len(self._running), len(self._waiting), self._limits.pages - self._store.available

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._blocked = False
        if sequence.slot is not None:
            self._store.close(sequence.pages)
            self._running.remove(sequence)
            self._free_slots.append(sequence.slot)
            sequence.forget_state()

    def next_window(self) -> list[Part]:
        """The next token of every answer, and then as many prompt rows as fit, short prompts first."""
        for sequence in list(self._running):
            while sequence.slot is not None and not self.reserve(sequence, len(sequence.tokens)):
                youngest = self._running[-1]
                self.remove(youngest)
                self._waiting = {youngest: None, **self._waiting}
        while self._admit():
            pass

        parts, rows_left, outputs_left = [], self._limits.rows, MAX_OUTPUTS
        for sequence in sorted(self._running, key=lambda sequence: sequence.pending):
            rows = min(sequence.pending, rows_left)
            if isinstance(sequence, Scoring):
                outputs = rows = min(rows, outputs_left)
            else:
                outputs = (
                    rows == sequence.pending and isinstance(sequence, Generation) and not sequence.finished
                )
            if rows and outputs <= outputs_left:
                parts.append(Part(sequence, rows, int(outputs)))
                rows_left -= rows
                outputs_left -= outputs
        return parts

    def reserve(self, sequence: Sequence, positions: int) -> bool:
        """Gives a running request pages for so many positions, if that needs nobody else's."""
        missing = -(-positions // PAGE) - len(sequence.pages)
        if missing > self._store.available:
            return False
        if missing > 0:
            sequence.pages += [self._store.take() for _ in range(missing)]
            self._write_table(sequence)
        return True

    def commit(self, sequence: Sequence, rows: int) -> None:
        start, sequence.computed = sequence.computed, sequence.computed + rows
        if self._store.commit(sequence.pages, sequence.tokens, start, sequence.computed):
            self._blocked = False
            self._write_table(sequence)

    def _admit(self) -> bool:
        if self._blocked or not self._waiting or not self._free_slots:
            return False
        sequence = next(iter(self._waiting))
        if any(_will_share_a_page(other, sequence) for other in self._running):
            return False
        opened = self._store.open(sequence.tokens, sequence.reusable)
        if opened is None:
            self._blocked = True
            return False
        del self._waiting[sequence]
        self._running.append(sequence)
        sequence.slot, (sequence.pages, sequence.computed) = self._free_slots.pop(), opened
        if isinstance(sequence, Generation) and sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._write_table(sequence)
        return True

    def _write_table(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        table = self._backend.program.page_table
        line = self._backend.address_of(table) + sequence.slot * (table.size // self._limits.slots)
        self._backend.write(line, np.array(sequence.places, np.int32))


def _will_share_a_page(reading: Sequence, waiting: Sequence) -> bool:
    """Whether waiting a step longer saves computing the same page twice."""
    end = reading.computed + PAGE
    return end <= min(len(reading.tokens), waiting.reusable) and reading.tokens[:end] == waiting.tokens[:end]
