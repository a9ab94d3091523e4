"""How many MTP drafts the policy tries, on a simulated clock, against the best fixed number."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from strata.workers import messages
from strata.workers.primary.sequence import Generation, ScheduledBatch, ScheduledSequence
from strata.workers.primary.speculation.mtp import MtpDrafter
from strata.workers.primary.speculation.policy import Speculation

RIGHT, PASS_SECONDS = 0.75, 0.1  # a step of one row takes a second


class Model:
    """It counts upwards, and its MTP layer mostly does."""

    def __init__(self, generation):
        self.generation, self.now, self.chance = generation, 0.0, random.Random(0)
        self.samples = np.zeros(1, [("token", "i4"), ("logprob", "f4")])
        self.slowdown, self.passes = 1, 0

    def follow(self, batch, drafting):
        pass

    def draft(self, drafting):
        last = (drafting[0][1] or self.generation.tokens)[-1]
        self.samples["token"] = last + (1 if self.chance.random() < RIGHT else -1)
        self.now += PASS_SECONDS * self.slowdown
        self.passes += 1


def tokens_from(drafts):
    return sum(RIGHT**index for index in range(drafts + 1))


STEP_SECONDS = {  # by the number of drafts
    **{f"{cost} a row": [1 + cost * drafts for drafts in range(8)] for cost in (0.13, 0.3, 0.6, 0.9)},
    "a costly fifth row": [1, 1.15, 1.3, 1.45, 2.4, 2.5, 2.6, 2.7],
    "a free fourth row": [1, 1.2, 1.6, 1.6, 2.4, 2.4, 2.8, 2.8],
}


@pytest.mark.parametrize("step_seconds", STEP_SECONDS.values(), ids=STEP_SECONDS)
def test_the_speed_is_close_to_that_of_the_best_number_of_drafts(monkeypatch, step_seconds):
    """The first step stalls, and from the middle on all steps take three times as long."""
    start = messages.Start(0, [1], 10**6, messages.SamplingParams(), [])
    generation = Generation(0, [1, 2], computed=1, start=start, sampler=None)
    model, tokens = Model(generation), generation.tokens
    monkeypatch.setattr(
        "strata.workers.primary.speculation.policy.time", SimpleNamespace(perf_counter=lambda: model.now)
    )
    mtp, scheduler = MtpDrafter(model, model, warn=None), SimpleNamespace(reserve=lambda *_: True)
    policy = Speculation(SimpleNamespace(min_p=0.25, speculation_rows=8), scheduler, mtp)
    expected_tokens = expected_seconds = 0.0
    for step in range(600):
        if step == 60:  # it has had time to learn
            expected_tokens = expected_seconds = model.passes = 0
        scheduled = ScheduledSequence(generation, 1, 1, 1, True)
        batch = ScheduledBatch([scheduled], True, 16)
        policy.add_drafts(batch)
        batch.rows, launched = 1 + len(scheduled.drafts), model.now
        model.slowdown, seconds = 1 if step < 300 else 3, step_seconds[len(scheduled.drafts)]
        model.now += seconds * model.slowdown * model.chance.uniform(0.7, 1.3) + 50 * (step == 0)
        expected_tokens += tokens_from(len(scheduled.drafts))
        expected_seconds += seconds
        for draft in [*scheduled.drafts, None]:
            tokens.append(tokens[-1] + 1)
            scheduled.committed += 1
            if draft != tokens[-1]:
                break
        scheduled.sampled = scheduled.committed
        mtp.follow(batch, policy.costs(batch).passes_pay)
        generation.computed += scheduled.committed
        policy.measure(batch, model.now - launched)
        policy.start_chains(batch)

    best = max(tokens_from(drafts) / (step_seconds[drafts] + drafts * PASS_SECONDS) for drafts in range(8))
    assert expected_tokens / (expected_seconds + model.passes * PASS_SECONDS) > 0.95 * best
