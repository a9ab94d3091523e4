"""Drafts and other requests fill the batch, and change no bit of any answer."""

import random
import time

import pytest
from running import CPU_ALONE, settings, wait_until
from tiny_models import retype
from topologies import DEVICES, MIXED_TYPES, on_device, outcome, random_ids, scripted_drafts

from strata.pipeline import Engine
from strata.workers.primary.speculation.suffix import SuffixDrafter

LAYERS, TOP_K, LENGTH = 3, 10, 70
SAMPLED = {"temperature": 1.2, "seed": 7, "top_k": 30, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
REQUESTS = [(random_ids(30, seed=1), {}), (random_ids(60, seed=2), SAMPLED)]
COMMON = {"job__state_hash": True, "sampling__ignore_eos": True, "sampling__max_tokens": LENGTH}


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("top-10")
    return retype(tiny_gguf("qwen3moe", num_experts_per_tok=TOP_K), folder / "model.gguf", MIXED_TYPES)


@pytest.fixture(scope="module", params=DEVICES)
def plain(request, model):
    """A device, and its answers one at a time and without drafts: whole, and cut by a stop string."""
    topology = CPU_ALONE if request.param == "cpu" else on_device("cuda", "100%")
    with Engine(overrides=settings(model, topology, speculation__drafter="none", **COMMON)) as engine:
        results = [engine.generate(prompt, **options) for prompt, options in REQUESTS]
        text = results[1].text
        stop = next(text[i : i + 2] for i in range(9, len(text)) if text[i : i + 2].isascii())
        return request.param, results, stop, engine.generate(REQUESTS[1][0], stop=stop, **SAMPLED)


@pytest.fixture
def script(monkeypatch, tmp_path):
    return scripted_drafts(monkeypatch, tmp_path, [prompt for prompt, _ in REQUESTS])


@pytest.mark.parametrize("window", [4, 64])
def test_drafts_change_no_bit(plain, model, script, window):
    backend, expected, stop, stopped = plain
    with Engine(
        overrides=settings(model, on_device(backend), speculation__window=window, **COMMON)
    ) as engine:
        for wrong_every in (None, 1, 3):
            script(expected, wrong_every)
            before = engine.statistics()
            results = [engine.generate(prompt, **options) for prompt, options in REQUESTS]
            assert list(map(outcome, results)) == list(map(outcome, expected))

            after = engine.statistics()
            offered = after.drafts.offered - before.drafts.offered
            accepted = after.drafts.accepted - before.drafts.accepted
            assert offered > 0
            assert {None: accepted == offered, 1: accepted == 0, 3: 0 < accepted < offered}[wrong_every]
            kept_rows = sum(r.usage.prompt_tokens - r.usage.cached_tokens + LENGTH - 1 for r in results)
            assert sum(r.lookups.total for r in results) == (kept_rows + offered - accepted) * TOP_K * LAYERS
        assert set(after.drafts.windows) >= {1, 2, window}

        # Each of these ends inside a batch whose drafts are all right.
        script(expected)
        prompt, tokens = REQUESTS[1][0], expected[1].tokens
        result = engine.generate(prompt, stop=stop, **SAMPLED)
        assert (outcome(result), result.text, result.finish_reason) == (
            outcome(stopped),
            stopped.text,
            "stop",
        )
        limited = engine.generate(prompt, max_tokens=len(stopped.tokens), **SAMPLED)
        assert (outcome(limited), limited.finish_reason) == (outcome(stopped), "length")
        assert (
            engine.generate(prompt, stop_ids=[tokens[6]], **SAMPLED).tokens
            == tokens[: tokens.index(tokens[6]) + 1]
        )


@pytest.mark.parametrize(("context", "parked"), [(4096, "auto"), (256, "auto"), (256, 0)])
def test_other_requests_change_no_bit(plain, model, context, parked):
    """In a context of 256 the requests cannot all keep their pages, and none fails."""
    backend, expected, stop, stopped = plain
    changes = {"model__context": context, "prefill__parked": parked, "job__slots": 32 if context > 256 else 4}
    chance = random.Random(context)
    with Engine(
        overrides=settings(model, on_device(backend), prefill__chunk=96, **COMMON, **changes)
    ) as engine:
        copies = [
            *zip(REQUESTS, expected, strict=True),
            ((REQUESTS[1][0], SAMPLED | {"stop": stop}), stopped),
        ] * 6
        others = [
            ((random_ids(chance.randint(1, 180), seed), {"temperature": seed % 2}), None)
            for seed in range(14)
        ]
        futures = []
        for (prompt, options), answer in chance.sample(copies + others, 32):
            futures.append((engine.submit(prompt, **options), answer))
            time.sleep(chance.choice([0, 0, 0.004]))
        for future, answer in futures:
            assert (
                outcome(future.result()) == outcome(answer)
                if answer
                else len(future.result().tokens) == LENGTH
            )
        statistics = engine.statistics()
    assert max(statistics.drafts.windows) > (8 if context > 256 else 1)
    assert (statistics.running, statistics.waiting, statistics.used_pages) == (0, 0, 0)


def test_decode_goes_on_during_a_long_prefill_and_a_cancel_frees_its_slot(model):
    changes = {"model__context": 8192, "prefill__chunk": 16, "job__slots": 2, "speculation__drafter": "none"}
    with Engine(overrides=settings(model, **COMMON, **changes)) as engine:
        long = engine.submit(random_ids(8000, seed=0))
        assert len(engine.generate(random_ids(1, seed=1), max_tokens=5).tokens) == 5
        assert not long.done()
        long.cancel()
        assert wait_until(lambda: engine.statistics().used_pages == 0, 10)
        assert engine.statistics().prompt.tokens < 8000


def test_the_suffix_drafter_follows_the_longest_and_then_the_latest_match():
    def drafted(text, limit=3):
        return [token for token, _ in SuffixDrafter(text).propose(limit)]

    assert drafted([1, 2, 3, 4, 50, 51, 52, 9, 3, 4, 60, 61, 1, 2, 3, 4]) == [50, 51, 52]
    assert drafted([3, 4, 50, 3, 4, 60, 61, 62, 3, 4]) == [60, 61, 62]
    assert drafted([7, 8, 7, 8], limit=5) == [7, 8, 7, 8, 7]
    assert drafted([55296, 200000, 5, 55296, 200000], limit=1) == [5]
    assert drafted([1, 2, 3]) == drafted([1]) == drafted([1, 2, 1, 2], limit=0) == []


def test_the_suffix_drafter_loses_faith_in_matches_that_mislead():
    drafter = SuffixDrafter([1, 2, 3, 1, 2])
    ((_, first_chance),) = drafter.propose(1)
    for token in (9, 1, 2):
        drafter.accept(token)
    assert drafter.propose(1)[0][1] < first_chance
