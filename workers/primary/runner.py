"""Fills the device's batch and runs it. Nothing else in the primary launches work or waits for it."""

from strata.kernels.abi import MAX_DRAFTS
from strata.kernels.graph.program import Pass
from strata.workers.primary.pipeline_runner import Runner
from strata.workers.primary.sequence import Generation, ScheduledSequence, Sequence


class ModelRunner:
    """Each `launch_` is followed by `wait`. A step's passes come in the order of these methods."""

    def __init__(self, device: Runner) -> None:
        program = device.backend.program
        self._batch, self._launch, self.wait = device.backend.batch, device.launch, device.wait
        self._recurrent, self._ngrams = program.state_bytes > 0, program.ngrams is not None

    def launch_draft(self, drafting: list[tuple[Generation, list[int], int]]) -> None:
        """One more draft for each answer, from its drafts so far and the output that gave the last."""
        batch = self._batch
        for row, (generation, drafts, source) in enumerate(drafting):
            self._write_rows(row, generation, generation.computed + len(drafts) - 1, drafts[-1:])
            batch.sources[row] = source
            batch.set_segment(row, row, 1, 0, 0)
            generation.sampler.describe(batch, row, row, drafts, for_draft=True)
        self._launch(Pass.DRAFT, len(drafting), len(drafting), len(drafting), 1)

    def launch_step(self, parts: list[ScheduledSequence]) -> tuple[int, int]:
        """Returns the batch's rows, and the positions by which it moves its longest sequence."""
        batch, row, output, line, advance = self._batch, 0, 0, 0, 0
        for run, part in enumerate(parts):
            sequence, start = part.sequence, part.sequence.computed
            tokens = sequence.tokens[start : start + part.rows] + part.drafts
            end = row + len(tokens)
            self._write_rows(row, sequence, start, tokens)
            if self._recurrent:
                batch.set_segment(run, row, len(tokens), part.kept, line)
                part.line, line = line, line + len(tokens) - part.kept
            if self._ngrams:
                self._write_earlier(row, [-1, -1, *sequence.tokens[max(start - 2, 0) : start]][-2:] + tokens)
            for index in range(part.outputs):
                if isinstance(sequence, Generation):
                    sequence.sampler.describe(
                        batch, output + index, end - part.outputs + index, part.drafts[:index]
                    )
                else:
                    target = sequence.tokens[min(start + index + 1, len(sequence.tokens) - 1)]
                    batch.set_logits_row(output + index, 0, row + index, target, 0, 0, 1, 0, 1, False, 0, 0)
            row, output, advance = end, output + part.outputs, max(advance, part.rows)
        self._launch(Pass.STEP, row, output, len(parts), advance)
        return row, advance

    def launch_follow(self, parts: list[ScheduledSequence]) -> list[Generation]:
        """The MTP layer over the step's rows. Returns the answers that get a draft, by output."""
        batch, row = self._batch, 0
        drafting: list[Generation] = []
        for run, part in enumerate(parts):
            sequence, rows = part.sequence, part.rows + len(part.drafts)
            # The cells of rows that have no next token are overwritten, or cost a draft at worst.
            following = sequence.tokens[sequence.computed + 1 : sequence.computed + part.committed + 1]
            batch.tokens[row : row + len(following)] = following
            batch.set_segment(run, row, rows, part.committed, 0)
            if (
                isinstance(sequence, Generation)
                and part.sampled
                and not (sequence.finished or part.final_message)
            ):
                sequence.sampler.describe(batch, len(drafting), row + part.committed - 1, [], for_draft=True)
                drafting.append(sequence)
            row += rows
        self._launch(Pass.FOLLOW, row, len(drafting), len(parts), max(part.rows for part in parts))
        return drafting

    def launch_keep(self, parts: list[ScheduledSequence]) -> bool:
        """Replays committed rows that the step only journaled. Returns whether there are any."""
        row = runs = 0
        for part in parts:
            if (rows := part.committed - part.kept) > 0:
                start = part.sequence.computed + part.kept
                self._write_rows(row, part.sequence, start, [0] * rows)  # the journal stands for the tokens
                self._batch.set_segment(runs, row, rows, rows, part.line)
                row, runs = row + rows, runs + 1
        if runs:
            self._launch(Pass.KEEP, row, 0, runs, 0)
        return runs > 0

    def _write_rows(self, row: int, sequence: Sequence, position: int, tokens: list[int]) -> None:
        batch, end = self._batch, row + len(tokens)
        assert sequence.slot is not None
        if len(tokens) <= MAX_DRAFTS:  # far quicker than slices
            for index, token in enumerate(tokens):
                batch.set_row(row + index, token, position + index, sequence.slot)
        else:
            batch.tokens[row:end], batch.slots[row:end] = tokens, sequence.slot
            batch.positions[row:end] = range(position, position + len(tokens))

    def _write_earlier(self, row: int, tokens: list[int]) -> None:
        """`tokens` begins two before the row's."""
        earlier, end = self._batch.earlier, row + len(tokens) - 2
        if end == row + 1:
            earlier[row, 0], earlier[row, 1] = tokens[1], tokens[0]
        else:
            earlier[row:end, 0], earlier[row:end, 1] = tokens[1:-1], tokens[:-2]
