"""Reads what a step has sampled: each answer's new tokens and accepted drafts, and scores."""

from strata.shm.errors import InputError
from strata.workers import messages
from strata.workers.primary.pipeline_runner import Storage
from strata.workers.primary.sequence import Generation, ScheduledSequence, Scoring, Sequence


class OutputProcessor:
    def __init__(self, backend: Storage) -> None:
        self._backend = backend
        self._outputs = backend.batch.samples
        self._picked_token = backend.batch.sampled_token

    def take(self, parts: list[ScheduledSequence]) -> None:
        """Fills in what came of each part."""
        output = 0
        for part in parts:
            sequence = part.sequence
            if isinstance(sequence, Generation):
                self._take_tokens(sequence, part, output)
            elif isinstance(sequence, Scoring):
                self._take_scores(sequence, part, output)
            output += part.outputs

    def _take_tokens(self, generation: Generation, part: ScheduledSequence, output: int) -> None:
        start = generation.start
        for index in range(part.outputs):
            if (token := self._picked_token(output + index)) < 0:
                part.final_message = _not_finite(generation, generation.computed + part.rows + index)
                return
            try:
                generation.sampler.accept(token)
            except InputError as error:
                part.final_message = messages.Refused(start.request, error.code, str(error), bad_input=True)
                return
            generation.tokens.append(token)
            if generation.drafter:
                generation.drafter.accept(token)
            wanted = start.params.logprobs
            part.sampled.append((token, None if wanted is None else self._logprobs(output + index, wanted)))
            if token in start.stop_ids or generation.generated == start.max_tokens:
                generation.finish(generation.generated)
                break
            if index == len(part.drafts) or part.drafts[index] != token:
                break
        part.committed = part.rows + max(len(part.sampled) - 1, 0)

    def _logprobs(self, output: int, alternatives: int) -> messages.TokenLogprobs:
        pick = self._outputs[output]
        top = pick["alternatives"][: min(alternatives, self._backend.program.vocabulary)].tolist()
        return messages.TokenLogprobs(int(pick["token"]), float(pick["logprob"]), top)

    def _take_scores(self, scoring: Scoring, part: ScheduledSequence, output: int) -> None:
        picks = self._outputs[output : output + part.outputs]
        if picks["token"].min() < 0:
            part.final_message = _not_finite(scoring, scoring.computed + int(picks["token"].argmin()) + 1)
            return
        scoring.logprobs += picks["logprob"].tolist()
        if scoring.logits is not None:
            scoring.logits += self._backend.read_logits(output, part.outputs).data
        part.committed = part.rows
        if scoring.pending == part.rows:
            logits = None if scoring.logits is None else bytes(scoring.logits)
            part.final_message = messages.Scored(scoring.request, scoring.logprobs[:-1], logits)


def _not_finite(sequence: Sequence, tokens: int) -> messages.Refused:
    text = f"the logits after {tokens} tokens are not finite; the model file may be damaged"
    return messages.Refused(sequence.request, "not_finite", text)
