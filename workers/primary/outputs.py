"""Reads what a step has sampled: new tokens, accepted drafts and scores."""

from collections.abc import Callable

from strata.shm.errors import InputError
from strata.workers import messages
from strata.workers.primary.sequence import Generation, ScheduledBatch, ScheduledSequence, Scoring
from strata.workers.runner import Runner


class OutputProcessor:
    def __init__(self, runner: Runner, emit: Callable[[messages.Message], None]) -> None:
        """`emit` takes the messages for the router."""
        self._runner, self._emit = runner, emit
        self._samples, self._sampled_token = runner.batch.samples, runner.batch.sampled_token

    def process(self, batch: ScheduledBatch) -> None:
        """Fills in the result of each scheduled sequence."""
        logits_row = 0
        for scheduled in batch.sequences:
            sequence = scheduled.sequence
            if isinstance(sequence, Generation):
                self._take_tokens(sequence, scheduled, logits_row)
            elif isinstance(sequence, Scoring):
                self._take_scores(sequence, scheduled, logits_row)
            logits_row += scheduled.logits_rows

    def _take_tokens(self, generation: Generation, scheduled: ScheduledSequence, logits_row: int) -> None:
        """Takes the first token, and one more after each draft that equals the token sampled in its place."""
        start, alternatives, accepted = generation.start, generation.start.params.logprobs, 0
        if not (scheduled.logits_rows or generation.finished or generation.generated):
            self._emit(messages.Prefilled(start.request, generation.computed + scheduled.rows))
        for index in range(scheduled.logits_rows):
            if (token := self._sampled_token(logits_row + index)) < 0:
                return self._fail_not_finite(scheduled, generation.computed + scheduled.rows + index)
            try:
                generation.sampler.accept(token)
            except InputError as error:
                scheduled.is_done = True
                return self._emit(messages.Refused(start.request, error.code, str(error), bad_input=True))
            generation.tokens.append(token)
            scheduled.sampled += 1
            if generation.drafter:
                generation.drafter.accept(token)
            logprobs = None if alternatives is None else self._logprobs(logits_row + index, alternatives)
            self._emit(messages.Token(start.request, token, logprobs))
            if token in start.stop_ids or len(generation.tokens) == len(start.tokens) + start.max_tokens:
                generation.finish(generation.generated)
                break
            if index == len(scheduled.drafts) or scheduled.drafts[index] != token:
                break
            accepted += 1
        scheduled.committed = scheduled.rows + accepted

    def _logprobs(self, logits_row: int, alternatives: int) -> messages.TokenLogprobs:
        sample = self._samples[logits_row]
        top = sample["alternatives"][: min(alternatives, self._runner.program.vocabulary)].tolist()
        return messages.TokenLogprobs(int(sample["token"]), float(sample["logprob"]), top)

    def _take_scores(self, scoring: Scoring, scheduled: ScheduledSequence, logits_row: int) -> None:
        samples, asked = self._samples[logits_row : logits_row + scheduled.rows], scoring.score
        if samples["token"].min() < 0:
            return self._fail_not_finite(scheduled, scoring.computed + int(samples["token"].argmin()) + 1)
        scoring.logprobs += samples["logprob"].tolist()
        if alternatives := min(asked.alternatives, self._runner.program.vocabulary):
            scoring.top += samples["alternatives"][:, :alternatives].tolist()
        if asked.logits:
            scoring.logits += self._runner.read_logits(logits_row, scheduled.rows).data
        scheduled.committed = scheduled.rows
        if scoring.pending == scheduled.rows:
            scheduled.is_done = True
            logits = bytes(scoring.logits) if asked.logits else None
            self._emit(messages.Scored(asked.request, scoring.logprobs[:-1], logits, scoring.top[:-1]))

    def _fail_not_finite(self, scheduled: ScheduledSequence, tokens: int) -> None:
        scheduled.is_done = True
        text = f"the logits after {tokens} tokens are not finite; the model file may be damaged"
        self._emit(messages.Refused(scheduled.sequence.request, "not_finite", text))
