"""The request scheduler on its own. The test plays the model, on memory whose every value it can check."""

import itertools
import random

import pytest
from fake_storage import PAGE_BYTES, FakeStorage, states

from strata.kernels.abi import MAX_DRAFTS, PAGE
from strata.workers import messages
from strata.workers.primary.cache.prefix import PrefixCache
from strata.workers.primary.scheduler import Scheduler
from strata.workers.primary.sequence import Generation, Scoring


class Simulation:
    def __init__(
        self, pages, rows, slots, recurrent=False, offloaded_pages=8, seed=0, reserved=None, job=False
    ):
        self.storage = FakeStorage(pages, rows, slots, recurrent, reserved)
        self.prefixes = PrefixCache(self.storage, offloaded_pages * PAGE_BYTES, reserved, job)
        self.scheduler = Scheduler(self.storage, self.prefixes, None)
        self.chance, self.requests = random.Random(seed), itertools.count()
        self.live, self.prefilled_rows, self.accepted = [], 0, 0

    def generate(self, tokens, max_tokens):
        start = messages.Start(next(self.requests), tokens, max_tokens, messages.SamplingParams(), [])
        return self._add(Generation(start.request, list(tokens), start.request, start=start, sampler=None))

    def score(self, tokens):
        asked = messages.Score(next(self.requests), tokens)
        return self._add(Scoring(asked.request, tokens, asked.request, score=asked))

    def end(self, sequence):
        self.scheduler.remove(sequence, snapshot=True)
        self.live.remove(sequence)

    def step(self, draft_chance=0.0):
        batch, limits = self.scheduler.schedule(), self.storage.program.limits
        room = batch.draft_room
        for each in batch.sequences:
            while each.decodes and room and self.chance.random() < draft_chance:
                if not self.scheduler.reserve(
                    each.sequence, len(each.sequence.tokens) + len(each.drafts) + 1
                ):
                    break
                each.drafts.append(self.chance.randrange(2))
                each.logits_rows += 1
                room -= 1
        assert sum(each.rows + len(each.drafts) for each in batch.sequences) <= limits.rows
        assert sum(max(each.logits_rows, 1) for each in batch.sequences) <= 64
        if self.prefixes.recurrent:
            assert sum(each.rows + len(each.drafts) - each.kept for each in batch.sequences) <= MAX_DRAFTS

        for each in batch.sequences:
            self._run(each)
        self.prefixes.save_snapshots(batch)
        for each in batch.sequences:  # the journal is replayed
            self.storage.states[each.sequence.slot] = self._kv(each.sequence)[
                each.sequence.computed + each.committed - 1
            ]
        for done in self.scheduler.commit(batch):
            self.live.remove(done)
        for sequence in [each for each in self.live if isinstance(each, Generation) and each.finished]:
            self.end(sequence)
        return batch

    def _add(self, sequence):
        self.scheduler.add(sequence)
        self.live.append(sequence)
        return sequence

    def _kv(self, sequence):
        return self.storage.kv[self.storage.page_tables[sequence.slot]].ravel()

    def _run(self, scheduled):
        sequence, start = scheduled.sequence, scheduled.sequence.computed
        expected = states(sequence.tokens[: start + scheduled.rows] + scheduled.drafts)
        assert scheduled.rows > 0
        assert self._kv(sequence)[:start].tolist() == expected[:start]
        if self.prefixes.recurrent and start:
            assert self.storage.states[sequence.slot] == expected[start - 1]
        table = self.storage.page_tables[sequence.slot]
        for position in range(start, len(expected)):
            self.storage.kv[table[position // PAGE], position % PAGE] = expected[position]
        self.storage.states[sequence.slot] = expected[start + scheduled.kept - 1]
        self.prefilled_rows += 0 if scheduled.decodes else scheduled.rows

        scheduled.committed = scheduled.rows
        if isinstance(sequence, Scoring):
            scheduled.is_done = scheduled.rows == sequence.pending
            return
        for index in range(scheduled.logits_rows):
            sequence.tokens.append(token := expected[start + scheduled.rows - 1 + index] >> 9 & 1)
            if sequence.generated == sequence.start.max_tokens:
                sequence.finish(sequence.generated)
                break
            if scheduled.drafts[index : index + 1] != [token]:
                break
            scheduled.committed += 1
            self.accepted += 1


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(("seed", "offloaded_pages"), [(0, 0), (1, 3), (2, 40), (3, 40), (4, 2), (5, 6)])
def test_under_random_traffic_every_request_sees_its_own_state_and_ends(
    monkeypatch, recurrent, seed, offloaded_pages
):
    monkeypatch.setattr("strata.workers.primary.cache.pages._STEPS_UNTIL_OFFLOADED", 2)
    chance = random.Random(seed)
    run = Simulation(
        7,
        chance.choice([5, 40, 100]),
        5,
        recurrent,
        offloaded_pages,
        seed,
        reserved=2 if seed > 2 else None,
        job=seed == 5,
    )
    texts, preempted, cached = [[]], 0, 0
    for number in range(3000):
        if number < 900 and len(run.live) < 9 and chance.random() < 0.3:
            tokens = chance.choice(texts[-5:])[: chance.choice([0, 64, 150, chance.randrange(150)])]
            tokens = tokens + [chance.randrange(2) for _ in range(chance.choice([not tokens, 2, 60]))]
            asked = (
                run.score(tokens) if chance.random() < 0.1 else run.generate(tokens, chance.randint(1, 90))
            )
            texts.append(asked.tokens)
        if run.live and chance.random() < 0.02:
            run.end(chance.choice(run.live))
        running = [each for each in run.live if each.slot is not None]
        had_work = bool(run.live)
        batch = run.step(draft_chance=0.6)
        assert bool(batch.sequences) == had_work
        preempted += sum(each in run.live and each.slot is None for each in running)
        cached += sum(each.sequence.stats.cached_tokens for each in batch.sequences if not each.decodes)
    assert run.scheduler.load()[:3] == (0, 0, 0)
    assert preempted
    assert run.accepted
    assert cached or (recurrent and not offloaded_pages)


@pytest.mark.parametrize("scoring", [False, True])
def test_short_prompts_go_first_but_cannot_starve_a_long_one(scoring):
    run, firsts = Simulation(pages=120, rows=64, slots=8), itertools.count(2)
    tokens = [1] * 2000
    long = run.score(tokens) if scoring else run.generate(tokens, 1)
    for _ in range(2000 // 32 + 1):
        while len(run.live) < 7:
            run.generate([next(firsts)] * 100, 1)
        run.step()
    assert long not in run.live
    assert next(firsts) > 20  # so short ones were answered meanwhile


def test_a_request_that_needs_most_pages_is_not_passed_by_smaller_ones():
    run = Simulation(pages=10, rows=256, slots=8)
    run.generate([0] * 150, 20)
    large = run.generate([1] * 600, 1)
    for number in range(25):
        run.generate([2 + number], 30)
        run.step()
    assert large not in run.live


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("length", [30, 64, 200])
def test_samples_of_one_prompt_share_its_prefill_and_hold_up_no_other(recurrent, length):
    run = Simulation(pages=60, rows=1024, slots=12, recurrent=recurrent)
    for first in range(3):
        for _ in range(4):
            run.generate([first] * length, 5)
    assert len(run.step().sequences) == 3
    assert len(run.step().sequences) == 12
    assert run.prefilled_rows == 3 * (length + 3)  # each sample runs the last row, for its own logits


@pytest.mark.parametrize("offloaded_pages", [0, 40])
def test_pages_close_again_after_a_long_request_but_not_at_once(monkeypatch, offloaded_pages):
    monkeypatch.setattr("strata.workers.primary.cache.pages._STEPS_UNTIL_FORGOTTEN", 200)
    run = Simulation(pages=50, rows=4096, slots=2, offloaded_pages=offloaded_pages, reserved=5)
    run.generate([1] * 30 * PAGE, 1)
    run.step()
    run.generate([0], 250)
    open_pages = [run.step() and run.storage.open_pages for _ in range(250)]
    assert open_pages[::50] == ([30, 30, 30, 5, 5] if offloaded_pages else [30, 30, 30, 30, 22])
    assert open_pages[-1] == 5
    again = run.generate([1] * 30 * PAGE, 1)
    run.step()
    assert (again.stats.cached_tokens > 29 * PAGE) == bool(offloaded_pages)
