"""Decides which requests hold pages, and which of their rows go into the next window."""

from strata.kernels.abi import MAX_OUTPUTS, PAGE
from strata.kernels.backend import Backend
from strata.workers.primary.pace import Pace
from strata.workers.primary.pages import PageStore
from strata.workers.primary.sequence import Generation, Part, Scoring, Sequence


class Scheduler:
    """Older requests come first. When pages run out the youngest gives its own up, and finds them in the
    prefix cache, or computes them again, when its turn comes back."""

    def __init__(self, backend: Backend, store: PageStore, pace: Pace | None) -> None:
        self._pace = pace
        self._backend = backend
        self._limits = backend.program.limits
        self._most_answers = min(self._limits.rows, MAX_OUTPUTS)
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
            self._file(sequence)
            self._store.close(sequence.pages)
            self._running.remove(sequence)
            self._free_slots.append(sequence.slot)
            sequence.forget_state()

    def next_window(self) -> tuple[list[Part], int]:
        """The next token of every answer, and then as many prompt rows as fit, short prompts first.

        Also returns the rows that are left for drafts.
        """
        for sequence in self._running[:]:
            while sequence.slot is not None and not self.reserve(sequence, len(sequence.tokens)):
                youngest = self._running[-1]
                self.remove(youngest)
                self._waiting = {youngest: None, **self._waiting}
        while self._waiting and self._admit():
            pass

        parts: list[Part] = []
        reading: list[Sequence] = []
        for sequence in self._running:
            if sequence.decodes:
                parts.append(Part(sequence, 1, 1, True))
            elif sequence.pending:
                reading.append(sequence)
        del parts[self._most_answers :]
        if not reading:
            return parts, self._limits.rows - len(parts)

        rows_left, outputs_left = self._width(reading, len(parts)) - len(parts), MAX_OUTPUTS - len(parts)
        for sequence in sorted(reading, key=lambda sequence: sequence.pending):
            rows = min(sequence.pending, rows_left)
            if isinstance(sequence, Scoring):
                outputs = rows = min(rows, outputs_left)
            else:
                outputs = (
                    rows == sequence.pending and isinstance(sequence, Generation) and not sequence.finished
                )
            if rows and outputs <= outputs_left:
                parts.append(Part(sequence, rows, int(outputs), False))
                rows_left -= rows
                outputs_left -= outputs
        return parts, rows_left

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
        sequence.computed += rows
        if sequence.computed // PAGE > sequence.filed // PAGE:
            self._file(sequence)

    def measure(self, parts: list[Part], rows: int, seconds: float) -> None:
        """Takes the time of a window that read prompts, before it is committed."""
        if self._pace:
            self._pace.measure(rows, sum(part.sequence.attended(part.rows) for part in parts), seconds)

    def _width(self, reading: list[Sequence], answers: int) -> int:
        if self._pace is None:
            return self._limits.rows
        attended = sum(sequence.attended(sequence.pending) for sequence in reading)
        return self._pace.width(sum(sequence.pending for sequence in reading), attended, answers)

    def _file(self, sequence: Sequence) -> None:
        start, sequence.filed = sequence.filed, sequence.computed
        if start < sequence.filed and self._store.commit(
            sequence.pages, sequence.tokens, start, sequence.filed
        ):
            self._blocked = False
            self._write_table(sequence)

    def _admit(self) -> bool:
        if self._blocked or not self._free_slots:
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
        sequence.filed = sequence.computed
        if isinstance(sequence, Generation) and sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._write_table(sequence)
        return True

    def _write_table(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._backend.write_page_table(sequence.slot, sequence.places)


def _will_share_a_page(reading: Sequence, waiting: Sequence) -> bool:
    """Whether waiting a step longer saves computing the same page twice."""
    end = reading.computed + PAGE
    return end <= min(len(reading.tokens), waiting.reusable) and reading.tokens[:end] == waiting.tokens[:end]
