"""Decides which requests hold pages, and which of their rows go into the next batch."""

import itertools

from strata.kernels.abi import MAX_DRAFTS, MAX_LOGITS_ROWS, PAGE
from strata.workers.primary.cache.prefix import PrefixCache
from strata.workers.primary.chunk_sizer import ChunkSizer
from strata.workers.primary.pipeline_runner import Storage
from strata.workers.primary.sequence import Generation, ScheduledSequence, Scoring, Sequence

_LOOK_AHEAD = 64  # waiting requests whose forks a new one learns


class Scheduler:
    """Older requests come first. When pages run out the youngest gives its own up, and finds them in the
    prefix cache, or computes them again, when its turn comes back."""

    def __init__(self, backend: Storage, prefixes: PrefixCache, chunk_sizer: ChunkSizer | None) -> None:
        self._backend = backend
        self._limits = backend.program.limits
        self._prefixes, self._store = prefixes, prefixes.pages
        self._chunk_sizer = chunk_sizer
        self._most_parts = min(self._limits.rows, MAX_LOGITS_ROWS)
        self._lines = MAX_DRAFTS if prefixes.recurrent else MAX_LOGITS_ROWS  # for rows that may not be kept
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

    def remove(self, sequence: Sequence, save: bool = False) -> None:
        """With `save`, its recurrent state is worth a snapshot."""
        self._waiting.pop(sequence, None)
        self._blocked = False
        if sequence.slot is not None:
            if save:
                self._prefixes.save_end(sequence)
            self._file(sequence)
            self._store.close(sequence.pages)
            self._running.remove(sequence)
            self._free_slots.append(sequence.slot)
            sequence.forget_state()

    def cut_back(self, generation: Generation, kept_tokens: int) -> None:
        """Ends an answer. Recurrent state that has gone further is computed again from a snapshot."""
        if self._prefixes.recurrent and generation.is_past(kept_tokens):
            self._suspend(generation, save=False)
        generation.finish(kept_tokens)

    def next_batch(self) -> tuple[list[ScheduledSequence], int]:
        """The next token of every answer, and then as many prompt rows as fit, short prompts first.

        Also returns how many drafts there is room for.
        """
        for sequence in self._running[:]:
            while sequence.slot is not None and not self.reserve(sequence, len(sequence.tokens)):
                self._suspend(self._running[-1], save=True)
        while self._waiting and self._admit():
            pass

        parts: list[ScheduledSequence] = []
        reading: list[Sequence] = []
        for sequence in self._running:
            if sequence.decodes:
                parts.append(ScheduledSequence(sequence, 1, 1, 1, True))
            elif sequence.pending:
                reading.append(sequence)
        del parts[self._most_parts :]
        if reading:
            return parts, self._add_prompts(parts, reading)
        return parts, min(self._most_parts - len(parts), self._lines)

    def reserve(self, sequence: Sequence, positions: int) -> bool:
        """Gives a running request pages for so many positions, if that needs nobody else's."""
        if (missing := -(-positions // PAGE) - len(sequence.pages)) <= 0:
            return True
        if missing > self._store.available:
            return False
        sequence.pages += [self._store.take() for _ in range(missing)]
        self._write_table(sequence)
        return True

    def measure(self, parts: list[ScheduledSequence], rows: int, seconds: float) -> None:
        """Takes the time of a batch that read prompts, before it is committed."""
        if self._chunk_sizer:
            self._chunk_sizer.measure(rows, sum(part.sequence.attended(part.rows) for part in parts), seconds)

    def save_marked(self, parts: list[ScheduledSequence]) -> None:
        """After the step, and before its other rows are kept."""
        for part in parts:
            if not (part.decodes or part.final_message):
                self._prefixes.save_if_marked(part.sequence, part.sequence.computed + part.kept)

    def commit(self, sequence: Sequence, rows: int) -> None:
        sequence.computed += rows
        if sequence.computed // PAGE > sequence.filed // PAGE or sequence.saved > sequence.filed:
            self._file(sequence)

    def _add_prompts(self, parts: list[ScheduledSequence], reading: list[Sequence]) -> int:
        rows_left, outputs_left = self._width(reading, len(parts)) - len(parts), MAX_LOGITS_ROWS - len(parts)
        lines_left = self._lines
        for sequence in sorted(reading, key=lambda sequence: sequence.pending):
            rows = min(sequence.pending, rows_left)
            if isinstance(sequence, Scoring):
                outputs = kept = rows = min(rows, outputs_left)
            else:
                rows, kept = _cut_at_mark(sequence, rows, lines_left)
                outputs = (
                    rows == sequence.pending and isinstance(sequence, Generation) and not sequence.finished
                )
            if rows and outputs <= outputs_left and len(parts) < MAX_LOGITS_ROWS:
                parts.append(ScheduledSequence(sequence, rows, kept, int(outputs), False))
                rows_left -= rows
                outputs_left -= outputs
                lines_left -= rows - kept
        return min(rows_left, outputs_left, lines_left)

    def _width(self, reading: list[Sequence], answers: int) -> int:
        if self._chunk_sizer is None:
            return self._limits.rows
        attended = sum(sequence.attended(sequence.pending) for sequence in reading)
        return self._chunk_sizer.width(sum(sequence.pending for sequence in reading), attended, answers)

    def _suspend(self, sequence: Sequence, save: bool) -> None:
        self.remove(sequence, save)
        self._waiting = {sequence: None, **self._waiting}

    def _file(self, sequence: Sequence) -> None:
        start, end = sequence.filed, sequence.computed
        sequence.filed = end
        if start < end and self._store.commit(sequence.pages, sequence.tokens, start, end):
            self._blocked = False
            self._write_table(sequence)

    def _admit(self) -> bool:
        if self._blocked or not self._free_slots:
            return False
        sequence, *behind = itertools.islice(self._waiting, _LOOK_AHEAD)
        if self._prefixes.is_worth_waiting(sequence, self._running):
            return False
        if not self._prefixes.open(sequence, self._free_slots[-1], behind):
            self._blocked = True
            return False
        del self._waiting[sequence]
        self._free_slots.pop()
        self._running.append(sequence)
        if isinstance(sequence, Generation) and sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._write_table(sequence)
        return True

    def _write_table(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._backend.write_page_table(sequence.slot, sequence.places)


def _cut_at_mark(sequence: Sequence, rows: int, lines: int) -> tuple[int, int]:
    """Its rows, and how many of them the step keeps. A few rows past a mark go to the journal, as drafts do,
    so that the state is saved at the mark without a batch of their own."""
    snapshot_positions = sorted(
        mark - sequence.computed for mark in sequence.snapshot_positions if mark <= sequence.computed + rows
    )
    if not snapshot_positions:
        return rows, rows
    return rows if len(snapshot_positions) == 1 and rows - snapshot_positions[
        0
    ] <= lines else snapshot_positions[0], snapshot_positions[0]
