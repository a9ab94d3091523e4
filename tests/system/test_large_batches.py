"""Large batches on a small expert cache, and the CPU tier's guests. The answers keep their bits."""

import functools

import pytest
from threaded_workers import threaded_run
from topologies import DEVICES, mixed_model, random_ids

from strata.kernels.graph.waves import NO_WAVES
from strata.model.gguf.reader import GgufFile
from strata.workers.specs import DeviceSpec

PROMPT = random_ids(256, seed=0)


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    return mixed_model(tiny_gguf, tmp_path_factory.mktemp("mixed"))


@pytest.fixture(scope="module")
def total(model):
    return sum(tensor.nbytes for name, tensor in GgufFile(model).tensors.items() if "_exps" in name)


@pytest.fixture(scope="module")
def expected(model):
    @functools.cache
    def answer(backend):
        with threaded_run(model, device=DeviceSpec(backend=backend, cache_fraction=1.0)) as run:
            return run.answer([PROMPT], 8)

    return answer


def waves_of(run, rows):
    backend = run.core._runner.backend
    backend.prepare(rows)
    return backend.waves


@pytest.mark.parametrize(("cache", "ram", "pinned"), [(0, 1, None), (0.6, 1, None), (0.3, 0.1, 0)])
@pytest.mark.parametrize("backend", DEVICES)
def test_a_prompt_passes_through_any_cache_in_one_batch(model, total, expected, backend, cache, ram, pinned):
    values = {"expert_ram_bytes": int(ram * total), "pinned_bytes": pinned, "adaptive_chunk": True}
    device = DeviceSpec(backend=backend, cache_fraction=cache)
    with threaded_run(model, device=device, chunk=256, **values) as run:
        run.loaded()
        assert run.answer([PROMPT], 8) == expected(backend)
        prompt = run.statistics().prompt
        assert waves_of(run, 256) != NO_WAVES
    assert prompt.rounds == 1 and prompt.fetched_bytes <= total
    assert prompt.lookups.pcie > prompt.lookups.cpu or ram < 1


@pytest.mark.parametrize(("cache", "batches"), [(0.1, 4), (0.95, 2)])
@pytest.mark.parametrize("backend", DEVICES)
def test_a_long_prompts_batches_grow_as_far_as_the_cache_can_lend(
    model, total, expected, backend, cache, batches
):
    device = DeviceSpec(backend=backend, cache_fraction=cache)
    with threaded_run(model, device=device, chunk=64, long_chunk=128, adaptive_chunk=True) as run:
        assert run.answer([PROMPT], 8) == expected(backend)
        prompt = run.statistics().prompt
    assert prompt.rounds == batches and prompt.fetched_bytes <= batches * total


@pytest.mark.parametrize("backend", DEVICES)
def test_guests_of_the_cpu_tier_change_no_bit(model, expected, backend):
    device = DeviceSpec(backend=backend, cache_fraction=0.2)
    with threaded_run(model, device=device, threads=1, guests=2, spin=True, pcie_share=0.0) as run:
        assert run.answer([PROMPT], 8) == expected(backend)
        assert run.statistics().decode.lookups.cpu > 0
