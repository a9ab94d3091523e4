"""Tokens and state hashes do not depend on where, when or beside what a request runs."""

import pytest
from running import CPU_ALONE, settings
from topologies import DEVICES, mixed_model, on_device, outcome, random_ids

from strata.kernels import native
from strata.pipeline import Engine
from strata.workers.messages import Lookups

LAYERS, TOP_K = 3, 4
PROMPTS = [random_ids(length, seed=length) for length in (1, 7, 40, 64, 129, 200)]
PLAIN = {"speculation__drafter": "none", "job__state_hash": True, "sampling__ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    return mixed_model(tiny_gguf, tmp_path_factory.mktemp("mixed"))


def answer_all(model, topology, **changes):
    with Engine(overrides=settings(model, topology, **PLAIN | changes)) as engine:
        return [
            engine.generate(prompt, max_tokens=24, temperature=index % 2, seed=5)
            for index, prompt in enumerate(PROMPTS)
        ]


@pytest.fixture(scope="module", params=DEVICES)
def baseline(request, model):
    """The kind of primary, and its answers with every expert at hand."""
    topology = CPU_ALONE if request.param == "cpu" else on_device("cuda", "100%")
    return request.param, [outcome(result) for result in answer_all(model, topology)]


@pytest.mark.parametrize(
    ("cache", "share", "threads", "tiers"),
    [
        ("0%", 0.0, 1, {"cpu"}),
        ("0%", 0.5, 2, {"pcie", "cpu"}),
        ("10%", 1.0, 1, {"primary", "pcie", "cpu"}),  # the staging slots run out in a prompt
        ("25%", 0.0, 3, {"primary", "cpu"}),
        ("50%", 0.4, 5, {"primary", "pcie", "cpu"}),
        ("75%", "auto", 2, None),
    ],
)
def test_cache_size_share_and_threads_change_no_bit(baseline, model, cache, share, threads, tiers):
    backend, expected = baseline
    results = answer_all(model, on_device(backend, cache), planner__pcie_share=share, cpu__threads=threads)
    assert [outcome(result) for result in results] == expected
    for result in results:
        rows = result.usage.prompt_tokens - result.usage.cached_tokens + len(result.tokens) - 1
        assert result.lookups.total == rows * TOP_K * LAYERS
    # A fixed share governs only decode, and the first two prompts are too short to count as prefill.
    lookups = sum((result.lookups for result in results[:2]), Lookups())
    used = {tier for tier in Lookups.__struct_fields__ if getattr(lookups, tier)}
    assert used == tiers if tiers else len(used) > 1


@pytest.mark.parametrize("isa", native.supported_isas()[1:])
def test_the_instruction_set_changes_no_bit(baseline, model, isa):
    backend, expected = baseline
    assert [outcome(result) for result in answer_all(model, on_device(backend), cpu__isa=isa)] == expected


@pytest.mark.parametrize("chunk", [1, 3, 13, 100])
def test_the_chunk_size_changes_no_bit(baseline, model, chunk):
    backend, expected = baseline
    topology = CPU_ALONE if backend == "cpu" else on_device(backend)
    assert [outcome(result) for result in answer_all(model, topology, prefill__chunk=chunk)] == expected


def test_the_hash_sees_every_token(model):
    with Engine(overrides=settings(model, **PLAIN)) as engine:
        prompts = [PROMPTS[-1], *([*PROMPTS[-1][:at], 0, *PROMPTS[-1][at + 1 :]] for at in (0, 64, 199))]
        hashes = [engine.generate(prompt, max_tokens=1).state_hash["kv"] for prompt in prompts]
    assert len(set(hashes)) == len(prompts)
