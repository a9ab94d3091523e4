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

    def follow(self, batch, drafting):
        pass

    def draft(self, drafting):
        last = (drafting[0][1] or self.generation.tokens)[-1]
        self.samples["token"] = last + (1 if self.chance.random() < RIGHT else -1)
        self.now += PASS_SECONDS


@pytest.mark.parametrize("row_seconds", [0.13, 0.3, 0.6])
def test_the_speed_is_close_to_that_of_the_best_number_of_drafts(monkeypatch, row_seconds):
    start = messages.Start(0, [1], 10**6, messages.SamplingParams(), [])
    generation = Generation(0, [1, 2], computed=1, start=start, sampler=None)
    model, tokens = Model(generation), generation.tokens
    monkeypatch.setattr(
        "strata.workers.primary.speculation.policy.time", SimpleNamespace(perf_counter=lambda: model.now)
    )
    mtp, scheduler = MtpDrafter(model, model, warn=None), SimpleNamespace(reserve=lambda *_: True)
    policy = Speculation(SimpleNamespace(min_p=0.25, speculation_rows=8), scheduler, mtp)
    for _ in range(4000):
        scheduled = ScheduledSequence(generation, 1, 1, 1, True)
        batch = ScheduledBatch([scheduled], True, 16)
        policy.add_drafts(batch)
        batch.rows, launched = 1 + len(scheduled.drafts), model.now
        model.now += (1 + row_seconds * len(scheduled.drafts)) * model.chance.uniform(0.7, 1.3)
        for draft in [*scheduled.drafts, None]:
            tokens.append(tokens[-1] + 1)
            scheduled.committed += 1
            if draft != tokens[-1]:
                break
        scheduled.sampled = scheduled.committed
        mtp.follow(batch, policy.row_cost(1))
        if mtp.chains:
            mtp.extend([generation])
        generation.computed += scheduled.committed
        policy.measure(batch, model.now - launched)

    def speed(drafts):
        return sum(RIGHT**index for index in range(drafts + 1)) / (1 + drafts * (row_seconds + PASS_SECONDS))

    assert len(tokens) / model.now > 0.96 * max(map(speed, range(1, 8)))
