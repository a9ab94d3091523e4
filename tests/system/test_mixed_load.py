"""Recurrent models where the parts meet: NaN beside sound requests, overfull batches, every role at once."""

import numpy as np
import pytest
from running import CPU_ALONE, settings
from tiny_models import HYBRIDS, rewrite
from topologies import DEVICES, devices, on_device, outcome, random_ids

from strata.kernels.abi import MAX_DRAFTS
from strata.model.gguf.writer import PendingTensor
from strata.pipeline import Engine, StrataError

SLOTS = 70  # more than a batch has logits rows by default
POISON = 299  # its embedding holds a NaN, and no random prompt has it
COMMON = {
    "model__context": 4200,
    "model__kv": "int8",
    "cpu__threads": 1,
    "job__state_hash": True,
    "sampling__ignore_eos": True,
    "sampling__logit_bias": {"40": 100, "41": 100},  # so that half of the drafts are right
    "sampling__temperature": 4,
    "sampling__seed": 3,
}


def poisoned(tensor):
    if tensor.name != "token_embd.weight":
        return tensor
    values = np.random.default_rng(0).normal(0, 0.5, tensor.shape).astype(np.float32)
    values[POISON, 3] = np.nan
    return PendingTensor(tensor.name, tensor.shape, "F32", lambda: [values.view(np.uint8)])


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request, tiny_gguf, tmp_path_factory):
    path = tmp_path_factory.mktemp("poisoned") / "model.gguf"
    return rewrite(tiny_gguf(request.param, "Q8_0"), path, change_tensor=poisoned)


@pytest.fixture(scope="module", params=DEVICES)
def engines(request, model):
    """One with every role and both drafters, and one that has nothing but a device."""
    roles = devices(request.param, "stage 10%", "peer 30%", "primary 10%", "helper 40%")
    changes = {"job__slots": SLOTS, "prefill__chunk": 333, "speculation__min_p": 0}
    alone = CPU_ALONE if request.param == "cpu" else on_device("cuda", "100%")
    with (
        Engine(overrides=settings(model, roles, **COMMON, **changes)) as busy,
        Engine(
            overrides=settings(model, alone, speculation__drafter="none", prefill__parked=0, **COMMON)
        ) as plain,
    ):
        yield busy, plain


def assert_as_if_alone(plain, prompts, futures, **options):
    expected = [outcome(plain.generate(prompt, **options)) for prompt in prompts]
    assert [outcome(future.result()) for future in futures] == expected


def test_nan_reaches_no_neighbour_no_later_request_and_no_shared_prefix(engines):
    busy, plain = engines
    sound = [random_ids(length, seed=length) for length in (1, 30, 70)]
    for _ in range(2):  # the second time, in the slots and pages that the failures have left
        with busy.together():
            failing = [busy.submit([*prompt, POISON, *prompt]) for prompt in sound]
            futures = [busy.submit(prompt) for prompt in sound]
        for future in failing:
            with pytest.raises(StrataError, match="not finite"):
                future.result()
        assert_as_if_alone(plain, sound, futures)


def test_more_answers_and_drafts_than_a_batch_takes(engines):
    busy, plain = engines
    prompts = [[40, 41] * 3 + [3 + index, 40, 41] for index in range(SLOTS + 6)]
    with busy.together():
        futures = [busy.submit(prompt, max_tokens=6) for prompt in prompts]
    assert_as_if_alone(plain, prompts, futures, max_tokens=6)
    assert max(busy.statistics().drafts.windows) == SLOTS

    prompts = [[40, 41] * 20 + [40] * index for index in range(MAX_DRAFTS + 4)]
    before = busy.statistics().drafts
    with busy.together():
        futures = [busy.submit(prompt, temperature=0) for prompt in prompts]
    scored = busy.logits(prompts[0])
    assert_as_if_alone(plain, prompts, futures, temperature=0)
    assert np.array_equal(scored, plain.logits(prompts[0]))
    assert busy.statistics().drafts.offered > before.offered


def test_long_prompts_from_cold_and_from_a_snapshot(engines):
    busy, plain = engines
    text = random_ids(4096, seed=0)
    for length, cached in ((900, 0), (4096, 899)):
        result = busy.generate(text[:length])
        assert result.usage.cached_tokens == cached
        assert outcome(result) == outcome(plain.generate(text[:length]))
