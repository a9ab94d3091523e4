"""Reading prompts: chunks, the loan from the expert cache, and the prefix cache."""

import dataclasses
import random

import numpy as np
import pytest
from backends import read_blobs, run, started
from running import CPU_ALONE, settings
from topologies import DEVICES, mixed_model, on_device, outcome, random_ids

from strata.kernels.abi import PAGE
from strata.kernels.graph.program import Limits
from strata.kernels.graph.workspace import Workspace
from strata.model.architectures import trace_model
from strata.model.gguf.reader import GgufFile
from strata.pipeline import Engine

LENGTHS = (256, 256, 256, 900, 900, 900, 512, 2048, 4096)
PROMPTS = [random_ids(length, seed=index) for index, length in enumerate(LENGTHS)]
COMMON = {"job__state_hash": True, "sampling__ignore_eos": True, "speculation__drafter": "none"}


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    return mixed_model(tiny_gguf, tmp_path_factory.mktemp("mixed"))


def long_engine(model, topology, **changes):
    return Engine(
        overrides=settings(model, topology, model__context=4200, sampling__max_tokens=2, **COMMON, **changes)
    )


@pytest.fixture(scope="module", params=DEVICES)
def baseline(request, model):
    with long_engine(model, CPU_ALONE if request.param == "cpu" else on_device("cuda", "100%")) as engine:
        return request.param, [outcome(engine.generate(prompt)) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("chunk", "share", "cache"), [(4096, "auto", "60%"), (77, 0.0, "25%"), (600, 0.7, "90%")]
)
def test_chunks_shares_and_warm_prefixes_change_no_bit(baseline, model, chunk, share, cache):
    backend, expected = baseline
    with long_engine(
        model, on_device(backend, cache), prefill__chunk=chunk, planner__pcie_share=share
    ) as engine:
        for index, prompt in enumerate(PROMPTS):
            warm = len(prompt) * (index % 3) // 3
            if warm:
                engine.generate(prompt[:warm])
            result = engine.generate(prompt)
            assert outcome(result) == expected[index]
            assert warm <= result.usage.cached_tokens <= warm + 2  # random prompts may share a token


def test_a_row_at_a_time_changes_no_bit(baseline, model):
    backend, expected = baseline
    with long_engine(
        model, CPU_ALONE if backend == "cpu" else on_device(backend), prefill__chunk=1
    ) as engine:
        assert [outcome(engine.generate(prompt)) for prompt in PROMPTS[::3]] == expected[::3]


@pytest.mark.parametrize("kv", ["f16", "int8"])
@pytest.mark.parametrize("backend", DEVICES)
def test_conversations_side_by_side_reuse_all_that_was_computed(model, backend, kv):
    """Only one of the four fits on the device, so the others are parked."""
    chance, turns = random.Random(0), []
    overrides = settings(model, on_device(backend), job__slots=1, model__kv=kv, **COMMON)
    with Engine(overrides=overrides) as engine:
        chats = [[first] for first in range(10, 14)]
        for turn in range(20):
            chat = chats[turn % 4]
            known = len(chat) - 1  # an answer's last token has no state yet
            chat += random_ids(chance.randint(1, 40), seed=turn)
            result = engine.generate(chat)
            assert result.usage.cached_tokens == known
            turns.append((list(chat), outcome(result)))
            chat += result.tokens
        for fork in (1, 63, 64, 65, 100):
            prompt = [*chats[0][:fork], 0, 5]
            result = engine.generate(prompt)
            assert result.usage.cached_tokens == fork
            turns.append((prompt, outcome(result)))
        assert engine.generate(chats[1][:128]).usage.cached_tokens == 127
    with Engine(overrides=overrides | {"prefill.parked": 0, "prefill.chunk": 5}) as engine:
        for prompt, expected in turns:
            engine.generate([0] * 250)  # takes every page but one
            assert outcome(engine.generate(prompt)) == expected


def test_parking_stays_within_its_budget(model):
    page_bytes = 3 * 2 * 2 * PAGE * 64 * 2
    overrides = settings(model, job__slots=1, prefill__parked=f"{4 * page_bytes}B", sampling__max_tokens=1)
    with Engine(overrides=overrides) as engine:
        prompts = [[first, *random_ids(191, first)] for first in range(5)]
        for prompt in prompts:
            engine.generate(prompt)
        # Five pages on the device and four in RAM hold the last three prompts.
        assert [engine.generate(prompt).usage.cached_tokens for prompt in (prompts[3], prompts[0])] == [
            191,
            0,
        ]


def test_prompts_that_wait_together_read_their_common_prefix_once(model):
    with Engine(overrides=settings(model, model__context=1024)) as engine:
        futures = [engine.submit(random_ids(320, seed=0) + [tail] * 5) for tail in range(6)]
        assert sorted(future.result().usage.cached_tokens for future in futures)[1:] == [320] * 5


@pytest.mark.parametrize("backend", DEVICES)
def test_a_cancelled_prompt_gives_its_loan_back(model, backend):
    with long_engine(
        model, on_device(backend, "90%"), prefill__chunk=1024, planner__pcie_share=1.0
    ) as engine:
        long = engine.submit(PROMPTS[-1])
        while not engine.statistics().prompt.rounds:
            pass
        long.cancel()
        assert engine.statistics().prompt.lookups.primary == 0  # its buffers took the whole cache
        lookups = engine.generate([5], max_tokens=200).lookups
    assert lookups.primary > 0.8 * lookups.total


@pytest.mark.parametrize("name", ["auto", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_writes_nothing_past_its_buffers(model, name):
    program, weights = trace_model(GgufFile(model), Limits(rows=300, context=320, slots=1, pages=5))
    blobs = read_blobs(weights, program.experts)
    backend, workspace = started(name, program, blobs), Workspace(program, blobs.nbytes)
    backend.write_page_table(0, list(range(5)))
    backend.batch.tokens[:], backend.batch.positions[:] = random_ids(300, seed=0), range(300)
    backend.batch.outputs["temperature"] = backend.batch.outputs["top_p"] = 1

    lender = Workspace(program, blobs.nbytes // 2)
    for rows in (1, 8, 16, 64, 128, 256, 300):
        backend.prepare(rows)
        start = backend.address_of(program.logits()) - program.scratch(rows)[0][program.logits()]
        end = lender.cache_start + lender.loan_bytes(rows)
        guard = np.full(workspace.cache_start - end, 0xA5, np.uint8)
        backend.write(start + end, guard)
        run(backend, rows, min(rows, 64))
        assert backend.batch.samples["token"][: min(rows, 64)].min() >= 0
        assert (
            backend.read(start + end, len(guard) + blobs.nbytes).tobytes()
            == guard.tobytes() + blobs.tobytes()
        )


@pytest.mark.parametrize("vocabulary", [300, 5000, 49155])
@pytest.mark.parametrize("chunk", [13, 100, 512, 4096])
def test_every_batch_has_room_for_its_buffers(tiny_gguf, vocabulary, chunk):
    file = GgufFile(tiny_gguf("qwen3moe"))
    for name in ("token_embd.weight", "output.weight"):
        file.tensors[name] = dataclasses.replace(file.tensors[name], shape=(vocabulary, 256))
    program, _ = trace_model(file, Limits(chunk, context=4096, slots=1, pages=1))
    for cache_bytes in (0, program.experts.total_bytes // 2, program.experts.total_bytes):
        workspace = Workspace(program, cache_bytes)
        for rows in {program.capacity(rows) for rows in range(1, chunk + 1)}:
            end = max(offset + buffer.bytes_for(rows) for buffer, offset in program.scratch(rows)[0].items())
            assert end <= workspace.cache_start + workspace.loan_bytes(rows)
            assert workspace.loan_bytes(rows) <= (0 if workspace.complete else workspace.staging_offset)
