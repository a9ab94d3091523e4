"""A layer split: state of every kind stays right, and prompts are pipelined."""

import json

import numpy as np
import pytest
from running import settings
from topologies import DEVICES, customize_workers, devices, outcome, random_ids

from strata.pipeline import Engine

LAYERS, TOP_K, GIB = 6, 4, 1 << 30
COMMON = {
    "job__state_hash": True,
    "sampling__ignore_eos": True,
    "sampling__max_tokens": 24,
    "cpu__threads": 1,
}
TWO_TOKENS = {
    "logit_bias": {40: 100, 41: 100},
    "seed": 3,
    "temperature": 4,
}  # so half of the drafts are right
PROMPTS = [random_ids(length, seed=length) for length in (1, 40, 129, 200)]


def exercise(engine):
    """A batch that outgrows the pages, and then prompts that go on from what it left in the prefix cache."""
    futures = [engine.submit(prompt, **TWO_TOKENS) for prompt in PROMPTS]
    results = [future.result() for future in futures]
    results += [engine.generate([*prompt, 7], **TWO_TOKENS) for prompt in PROMPTS[1:]]
    return results, engine.logits(PROMPTS[1])


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize(("architecture", "counts"), [("qwen35moe", [2, 4]), ("qwen4exp", [1, 2, 1, 2])])
def test_recurrent_state_mtp_and_parked_prefixes_keep_their_bits(
    tiny_gguf, tmp_path, architecture, counts, backend
):
    model, profile = tiny_gguf(architecture, "Q8_0"), tmp_path / "profile.json"
    with Engine(
        overrides=settings(model, devices(backend, "primary 100%"), speculation__drafter="none", **COMMON)
    ) as engine:
        expected, expected_logits = exercise(engine)

    topology = devices(backend, *["stage 30%"] * (len(counts) - 1), "primary 30%")
    topology |= {f"device.{number}.layers": count for number, count in enumerate(counts)}
    changes = {"prefill__chunk": 24, "speculation__drafter": "mtp", "speculation__min_p": 0, "job__slots": 2}
    with Engine(
        overrides=settings(model, topology, planner__profile=str(profile), **COMMON, **changes)
    ) as engine:
        results, logits = exercise(engine)
        statistics = engine.statistics(detailed=True)
        assert f"for layers {LAYERS - counts[-1]}-{LAYERS - 1}" in engine.health().description
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert np.array_equal(logits, expected_logits)
    assert all(result.usage.cached_tokens for result in results[len(PROMPTS) :])
    assert 0 < statistics.drafts.accepted < statistics.drafts.offered

    rows = statistics.prompt.rows + statistics.decode.rows
    assert sum(result.lookups.total for result in results) == (rows - len(PROMPTS[1])) * TOP_K * LAYERS
    by_expert = np.sum(statistics.by_expert, axis=2)
    assert by_expert.sum(axis=1).tolist() == [rows * TOP_K] * LAYERS
    assert by_expert.tolist() == json.loads(profile.read_text())["uses"]  # as the planner counted them


# The primary starts its first chunk only when the first stage has finished its third.
HOLD_THE_PRIMARY_BACK = """
import itertools, pathlib, sys, time
marker = pathlib.Path(__file__).with_name("third chunk")
if sys.orig_argv[-1] in ("stage0", "primary"):
    from strata.workers.local_runner import LocalRunner
    run, chunks = LocalRunner.run, itertools.count(1)
    def run_late(*arguments):
        while not marker.exists():
            time.sleep(0.01)
        return run(*arguments)
    def run_and_mark(*arguments):
        counts = run(*arguments)
        if next(chunks) == 3:
            marker.touch()
        return counts
    LocalRunner.run = run_late if sys.orig_argv[-1] == "primary" else run_and_mark
"""


def test_stages_work_on_different_chunks_of_a_prompt_at_once(tiny_gguf, tmp_path, monkeypatch):
    customize_workers(monkeypatch, tmp_path, HOLD_THE_PRIMARY_BACK)
    topology = devices("cpu", "stage 30%", "stage 30%", "primary 30%")
    with Engine(overrides=settings(tiny_gguf("granitemoe"), topology, prefill__chunk=16, **COMMON)) as engine:
        result = engine.submit(PROMPTS[-1], max_tokens=1).result(timeout=60)
        assert result.lookups.total == len(PROMPTS[-1]) * TOP_K * 3
