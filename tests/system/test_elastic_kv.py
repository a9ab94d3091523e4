"""KV that grows into the expert cache and leaves it again, and jobs of hundreds of rows: the same bits."""

import pytest
from running import CPU_ALONE, settings
from topologies import DEVICES, devices, on_device, outcome, random_ids

from strata.pipeline import Engine

COMMON = {"job__state_hash": True, "sampling__ignore_eos": True, "model__context": 2048}
LONG, SHORT = random_ids(1500, seed=0), random_ids(9, seed=1)


@pytest.fixture
def few_reserved_pages(monkeypatch):
    """As on a GPU that has no memory to spare."""
    monkeypatch.setattr("strata.pipeline.launch.resolve.LEAST_RESERVED_PAGES", 4)
    monkeypatch.setattr("strata.workers.memory_plan.kv_pool._reservable_pages", lambda stage, least: least)


def plain(model, backend):
    return Engine(
        overrides=settings(model, CPU_ALONE if backend == "cpu" else on_device("cuda", "100%"), **COMMON)
    )


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize(
    ("architecture", "roles"),
    [("qwen3moe", ["primary 100%"]), ("qwen4exp", ["stage 90%", "primary 70%", "helper 20%"])],
)
def test_kv_borrows_from_the_expert_cache_and_gives_back(tiny_gguf, request, backend, architecture, roles):
    model, asked = tiny_gguf(architecture), [(LONG, 8), (SHORT, 150), ([*LONG, 5], 8)]
    with plain(model, backend) as engine:
        expected = [outcome(engine.generate(prompt, max_tokens=count)) for prompt, count in asked]
    request.getfixturevalue("few_reserved_pages")
    changes = {"prefill__chunk": 64, "speculation__drafter": "none"}
    with Engine(overrides=settings(model, devices(backend, *roles), **COMMON, **changes)) as engine:
        memory, results = [engine.statistics().device_memory], []
        for prompt, count in asked:
            results.append(engine.generate(prompt, max_tokens=count))
            memory.append(engine.statistics().device_memory)
    assert list(map(outcome, results)) == expected
    assert results[2].usage.cached_tokens >= len(LONG) - 1
    at_start, grown, shrunk, _ = (each["expert cache"] for each in memory)
    assert grown < at_start == shrunk
    assert len({sum(each.values()) for each in memory}) == 1


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen35moe"])
def test_hundreds_of_rows_in_one_batch_keep_the_bits_of_a_lone_request(tiny_gguf, backend, architecture):
    model = tiny_gguf(architecture, "Q8_0", vocab_size=1280)  # so that a GPU's head takes the large GEMM
    prompts = [random_ids(1 + seed % 5, seed) for seed in range(300)]
    options = {"max_tokens": 4, "temperature": 1.0, "seed": 1, "presence_penalty": 0.5}
    changes = {"job__slots": 300, "speculation__drafter": "none"}
    with Engine(overrides=settings(model, on_device(backend), **COMMON, **changes), batch_job=True) as engine:
        with engine.together():
            futures = [engine.submit(prompt, **options) for prompt in prompts]
        results = [outcome(future.result()) for future in futures]
        assert max(engine.statistics().drafts.windows) > 256
    with plain(model, backend) as engine:
        assert results[::23] == [outcome(engine.generate(prompt, **options)) for prompt in prompts[::23]]
