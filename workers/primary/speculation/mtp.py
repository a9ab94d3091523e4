"""The drafter that is part of the model: its multi-token prediction layer."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from strata.kernels.graph.batch import Batch
from strata.workers.primary.model_runner import ModelRunner
from strata.workers.primary.sequence import Generation, ScheduledBatch

# A draft is graded by the probability that the layer gives it. Each grade learns how often it comes true.
_GRADES = tuple(map(math.log, (0.2, 0.4, 0.6, 0.8, 0.95)))
_PRIOR_CHANCES = (0.3, 0.4, 0.5, 0.7, 0.85, 0.95)
_PRIOR_CHANCE = 0.7
_LEARNING_RATE = 1 / 32
_USELESS_CHANCE = 0.08
_LEAST_JUDGED = 24  # drafts, before a layer is called useless
_PROBE_PERIOD = 16  # a layer that does not pay drafts in only one decode step of so many


@dataclass(slots=True)
class DraftChain:
    """Drafts of a request's next tokens, each with its chance of being right if those before it are."""

    chances_by_grade: list[float]
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    grades: list[int] = field(default_factory=list)
    source: int = 0  # the logits row that gave the last draft, or the step's last token


class MtpDrafter:
    def __init__(self, model: ModelRunner, batch: Batch, warn: Callable[[str], None]) -> None:
        self.chains: dict[Generation, DraftChain] = {}  # of the requests in the last step
        self.chance = _PRIOR_CHANCE  # of a draft that is yet to be made
        self._model = model
        self._tokens, self._logprobs = batch.samples["token"], batch.samples["logprob"]
        self._warn: Callable[[str], None] | None = warn
        self._greedy, self._sampled = list(_PRIOR_CHANCES), list(_PRIOR_CHANCES)
        self._steps = self._drafts = self._right = 0

    def follow(self, batch: ScheduledBatch, pays: bool) -> None:
        """Brings the layer's KV up to the last step, and starts an empty chain for each request.

        Unless drafting `pays`, few steps get any.
        """
        earlier, self.chains = self.chains, {}
        self._steps += 1
        is_probing = self._drafts < _LEAST_JUDGED or self._steps % _PROBE_PERIOD == 0
        is_drafting = pays or is_probing or not batch.decodes
        logits_row = 0
        for each in batch.sequences:
            if isinstance(generation := each.sequence, Generation):
                if each.decodes and generation in earlier:
                    self._learn(earlier[generation], generation.tokens[generation.computed + 1 :])
                if is_drafting and each.sampled and not (generation.finished or each.is_done):
                    chances = self._sampled if generation.start.params.temperature else self._greedy
                    self.chains[generation] = DraftChain(chances, source=logits_row + each.sampled - 1)
            logits_row += each.logits_rows
        self._model.follow(batch, self.chains)

    def extend(self, generations: list[Generation]) -> None:
        """Adds a draft to each one's chain. Any other chain ends here, as its hidden state is lost."""
        chains = [self.chains[generation] for generation in generations]
        self._model.draft(
            [(each, chain.tokens, chain.source) for each, chain in zip(generations, chains, strict=True)]
        )
        self._take_drafts(generations)

    def _take_drafts(self, generations: list[Generation]) -> None:
        for logits_row, generation in enumerate(generations):
            chain, token = self.chains[generation], self._tokens.item(logits_row)
            grade = bisect.bisect(_GRADES, self._logprobs.item(logits_row))
            chain.tokens.append(max(token, 0))  # below 0, its logits were not finite
            chain.chances.append(chain.chances_by_grade[grade] if token >= 0 else -1.0)
            chain.grades.append(grade)
            chain.source = logits_row

    def _learn(self, chain: DraftChain, tokens: list[int]) -> None:
        """Compares drafts with the tokens that came, even the drafts that got no row."""
        for draft, grade, token in zip(chain.tokens, chain.grades, tokens, strict=False):
            right, chances = draft == token, chain.chances_by_grade
            chances[grade] += (right - chances[grade]) * _LEARNING_RATE
            self.chance += (right - self.chance) * _LEARNING_RATE
            self._drafts, self._right = self._drafts + 1, self._right + right
            if not right:
                break
        if self._warn and self._drafts >= _LEAST_JUDGED and self._right < _USELESS_CHANCE * self._drafts:
            self._warn(
                f"{self._right} of the MTP layer's first {self._drafts} drafts were right, so it may belong "
                'to another model; speculation.drafter = "suffix" runs without it'
            )
            self._warn = None
