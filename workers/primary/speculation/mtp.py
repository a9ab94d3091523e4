"""The drafter that is part of the model: its multi-token prediction layer."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from strata.kernels.graph.batch import Batch
from strata.workers.primary.runner import ModelRunner
from strata.workers.primary.sequence import Generation, ScheduledSequence

# A guess is graded by the probability that the layer gives it. Each grade learns how often it comes true.
_GRADES = tuple(map(math.log, (0.2, 0.4, 0.6, 0.8, 0.95)))
_PRIOR_CHANCES = (0.3, 0.4, 0.5, 0.7, 0.85, 0.95)
_PRIOR_CHANCE = 0.7
_LEARNING_RATE = 1 / 16
_USELESS_CHANCE = 0.08
_PROBE_PERIOD = 16  # of decode steps, for a layer that is useless


@dataclass(slots=True)
class DraftChain:
    """Guesses at an answer's next tokens, each with its chance of being right if those before it are."""

    chances_by_grade: list[float]
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    grades: list[int] = field(default_factory=list)
    source: int = 0  # the output that gave the last guess


class MtpDrafter:
    def __init__(self, passes: ModelRunner, batch: Batch, warn: Callable[[str], None]) -> None:
        self.chains: dict[Generation, DraftChain] = {}  # of the answers in the last step
        self.chance = _PRIOR_CHANCE  # of a guess that is yet to be made
        self._runner = passes
        self._tokens, self._logprobs = batch.samples["token"], batch.samples["logprob"]
        self._warn: Callable[[str], None] | None = warn
        self._greedy, self._sampled = list(_PRIOR_CHANCES), list(_PRIOR_CHANCES)
        self._steps = self._guesses = self._right = 0

    def follow(self, parts: list[ScheduledSequence], meanwhile: Callable[[], None]) -> None:
        """Brings the layer's own KV up to the step that has just run, and makes each answer's first guess."""
        earlier, self.chains = self.chains, {}
        self._steps += 1
        rests = self.chance < _USELESS_CHANCE and parts[-1].decodes and self._steps % _PROBE_PERIOD
        follows = not rests and any(isinstance(part.sequence, Generation) for part in parts)
        if follows:
            drafting = self._runner.launch_follow(parts)
            meanwhile()
        for part in parts:
            if isinstance(part.sequence, Generation) and part.decodes and part.sequence in earlier:
                self._learn(earlier[part.sequence], [token for token, _ in part.sampled])
        if follows:
            self._runner.wait()
            for generation in drafting:
                sampled = generation.start.params.temperature > 0
                self.chains[generation] = DraftChain(self._sampled if sampled else self._greedy)
            self._take_guesses(drafting)

    def extend(self, generations: list[Generation]) -> None:
        """Adds a guess to each one's chain. Any other chain ends here, as its hidden state is lost."""
        chains = [self.chains[generation] for generation in generations]
        self._runner.launch_draft(
            [(each, chain.tokens, chain.source) for each, chain in zip(generations, chains, strict=True)]
        )
        self._runner.wait()
        self._take_guesses(generations)

    def _take_guesses(self, generations: list[Generation]) -> None:
        for output, generation in enumerate(generations):
            chain, token = self.chains[generation], self._tokens.item(output)
            grade = bisect.bisect(_GRADES, self._logprobs.item(output))
            chain.tokens.append(max(token, 0))  # below 0, its logits were not finite
            chain.chances.append(chain.chances_by_grade[grade] if token >= 0 else -1.0)
            chain.grades.append(grade)
            chain.source = output

    def _learn(self, chain: DraftChain, tokens: list[int]) -> None:
        """From guesses that were not tried, too."""
        for guess, grade, token in zip(chain.tokens, chain.grades, tokens, strict=False):
            right, chances = guess == token, chain.chances_by_grade
            chances[grade] += (right - chances[grade]) * _LEARNING_RATE
            self.chance += (right - self.chance) * _LEARNING_RATE
            self._guesses, self._right = self._guesses + 1, self._right + right
            if not right:
                break
        if self._warn and self.chance < _USELESS_CHANCE and self._right < _USELESS_CHANCE * self._guesses:
            self._warn(
                f"{self._right} of the MTP layer's first {self._guesses} drafts were right, so it may belong "
                'to another model; speculation.drafter = "suffix" runs without it'
            )
            self._warn = None
