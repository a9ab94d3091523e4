"""Writes a scheduled batch into the device's format, and runs each of the model's passes over it."""

from collections.abc import Container

from strata.kernels.abi import SMALL_BATCH_ROWS
from strata.kernels.graph.program import Pass
from strata.kernels.offload.exchange import LookupCounts
from strata.workers.primary.sequence import Generation, ScheduledBatch, ScheduledSequence, Scoring, Sequence
from strata.workers.runner import Runner

_FEW_ROWS = 16  # up to here, writing row by row is quicker than NumPy's slices


class ModelRunner:
    """A step's passes come in the order of these methods. Only `step` is needed by every model."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._batch = runner, runner.batch
        self._recurrent, self._has_ngrams = runner.program.state_bytes > 0, runner.program.ngrams is not None
        self._has_journal = Pass.KEEP in runner.program.passes
        self._with_drafts: list[ScheduledSequence] = []  # the last step's sequences, if it had any drafts

    def step(self, scheduled: ScheduledBatch) -> LookupCounts:
        """The model itself. It samples a token for each logits row."""
        batch, row, logits_row, journal_line, advance = self._batch, 0, 0, 0, 1
        if (
            earlier := self._with_drafts
        ):  # the expert cache forgets by positions, so accepted drafts count too
            positions = round(sum(each.committed for each in earlier) / len(earlier))
            advance = min(max(positions, 1), SMALL_BATCH_ROWS)
        for segment, each in enumerate(scheduled.sequences):
            sequence, start = each.sequence, each.sequence.computed
            tokens = sequence.tokens[start : start + each.rows] + each.drafts
            if (end := row + len(tokens)) == row + 1 and sequence.slot is not None:  # the usual case
                batch.set_row(row, tokens[0], start, sequence.slot)
            else:
                self._write_rows(row, sequence, start, tokens)
            if self._recurrent:
                batch.set_segment(segment, row, len(tokens), each.kept, journal_line)
                each.journal_line, journal_line = journal_line, journal_line + len(tokens) - each.kept
            if self._has_ngrams:
                batch.set_earlier(row, sequence.tokens[max(start - 2, 0) : start], tokens)
            if isinstance(sequence, Generation):
                for index in range(each.logits_rows):
                    sequence.sampler.describe(
                        batch, logits_row + index, end - each.logits_rows + index, each.drafts[:index]
                    )
            elif isinstance(sequence, Scoring):
                self._ask_for_scores(sequence, row, logits_row, each.rows)
            row, logits_row = end, logits_row + each.logits_rows
            if each.rows > advance:
                advance = each.rows
        scheduled.rows, scheduled.advance = row, advance
        has_drafts = scheduled.decodes and row > len(scheduled.sequences)
        self._with_drafts = scheduled.sequences if has_drafts else []
        counts = self._runner.run(Pass.STEP, row, logits_row, len(scheduled.sequences), advance)
        assert counts
        return counts

    def follow(self, scheduled: ScheduledBatch, drafting: Container[Sequence]) -> None:
        """Gives the MTP layer KV for the step's rows. A first draft does that for its own row."""
        batch, row, is_needed = self._batch, 0, False
        for segment, each in enumerate(scheduled.sequences):
            sequence, rows = each.sequence, each.rows + len(each.drafts)
            kept = each.committed - (sequence in drafting)
            # A row without a next token keeps its own. That KV is overwritten later, or spoils one draft.
            batch.set_tokens(row, sequence.tokens[sequence.computed + 1 : sequence.computed + kept + 1])
            batch.set_segment(segment, row, rows, kept, 0)
            row, is_needed = row + rows, is_needed or (kept > 0 and isinstance(sequence, Generation))
        if is_needed:
            self._runner.run(Pass.FOLLOW, row, 0, len(scheduled.sequences), scheduled.advance)

    def keep(self, scheduled: ScheduledBatch) -> None:
        """Advances the recurrent state by the committed rows that the step only wrote to the journal."""
        if not self._has_journal:  # a sliding window's state just has its wrong rows overwritten
            return
        row = segments = 0
        for each in scheduled.sequences:
            if (rows := each.committed - each.kept) > 0:
                start = each.sequence.computed + each.kept
                self._write_rows(row, each.sequence, start, [0] * rows)  # the journal replaces the tokens
                self._batch.set_segment(segments, row, rows, rows, each.journal_line)
                row, segments = row + rows, segments + 1
        if segments:
            self._runner.run(Pass.KEEP, row, 0, segments, 0)

    def draft(self, drafting: list[tuple[Generation, list[int], int]]) -> None:
        """One more MTP draft for each request, from its drafts so far and the last token's logits row."""
        batch, count = self._batch, len(drafting)
        for row, (generation, drafts, source) in enumerate(drafting):
            assert generation.slot is not None
            position = len(generation.tokens) + len(drafts) - 2
            batch.set_row(row, (drafts or generation.tokens)[-1], position, generation.slot, source)
            batch.set_segment(row, row, 1, int(not drafts), 0)
            generation.sampler.describe(batch, row, row, drafts, for_draft=True)
        self._runner.run(Pass.DRAFT, count, count, count, 1)

    def _write_rows(self, row: int, sequence: Sequence, position: int, tokens: list[int]) -> None:
        batch, end = self._batch, row + len(tokens)
        assert sequence.slot is not None
        if len(tokens) <= _FEW_ROWS:
            for index, token in enumerate(tokens):
                batch.set_row(row + index, token, position + index, sequence.slot)
        else:
            batch.tokens[row:end], batch.slots[row:end] = tokens, sequence.slot
            batch.positions[row:end] = range(position, position + len(tokens))

    def _ask_for_scores(self, scoring: Scoring, row: int, logits_row: int, rows: int) -> None:
        targets = scoring.tokens[scoring.computed + 1 : scoring.computed + 1 + rows]
        asked = self._batch.outputs[logits_row : logits_row + rows]
        asked[:] = 0  # greedy, and with no bias
        asked["row"] = range(row, row + rows)
        asked["target"][: len(targets)] = targets  # the text's last row has none
        asked["alternatives"] = min(scoring.score.alternatives, self._runner.program.vocabulary)
