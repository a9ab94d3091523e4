"""A layer split: state of every kind stays right, prompts are pipelined, and layers are shared out well."""

import itertools
import json

import numpy as np
import pytest
from msgspec.structs import replace
from running import settings
from tiny_models import HYBRIDS
from topologies import DEVICES, customize_workers, devices, outcome, random_ids

from strata.pipeline import Engine, InputError
from strata.pipeline.launch import layer_split as splitting
from strata.pipeline.launch.fitting import fit
from strata.workers.memory_plan import plan_memory
from strata.workers.specs import DeviceSpec, RunSpec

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
    from strata.workers.device import Device
    launch, tally, chunks = Device.launch, Device.tally, itertools.count(1)
    def launch_late(*arguments):
        while not marker.exists():
            time.sleep(0.01)
        launch(*arguments)
    def tally_and_mark(device):
        tally(device)
        if next(chunks) == 3:
            marker.touch()
    if sys.orig_argv[-1] == "primary":
        Device.launch = launch_late
    else:
        Device.tally = tally_and_mark
"""


def test_stages_work_on_different_chunks_of_a_prompt_at_once(tiny_gguf, tmp_path, monkeypatch):
    customize_workers(monkeypatch, tmp_path, HOLD_THE_PRIMARY_BACK)
    topology = devices("cpu", "stage 30%", "stage 30%", "primary 30%")
    with Engine(overrides=settings(tiny_gguf("granitemoe"), topology, prefill__chunk=16, **COMMON)) as engine:
        result = engine.submit(PROMPTS[-1], max_tokens=1).result(timeout=60)
        assert result.lookups.total == len(PROMPTS[-1]) * TOP_K * 3


@pytest.fixture
def run_on(tiny_gguf):
    path = str(tiny_gguf(HYBRIDS[0], "Q8_0"))
    return lambda device: RunSpec(
        model_path=path, context=256, chunk=16, slots=1, threads=1, spin=False, device=device
    )


@pytest.fixture
def split(run_on, monkeypatch):
    def split(speeds, spare=(GIB, GIB), layers=(None, None)):
        """The layers of a stage and of the primary. `spare` is what each has beyond the buffers."""
        monkeypatch.setattr(splitting, "measure_gpu", lambda index: speeds[index] * 1e11)
        program = plan_memory(run_on(None)).program
        needed = splitting.GPU_RESERVE_BYTES + splitting.Workspace(program, 0).total_bytes
        stage, primary = (
            DeviceSpec(backend="cuda", index=index, free_bytes=needed + spare[index], layers=layers[index])
            for index in (0, 1)
        )
        primary = splitting.split_layers(replace(primary, stages=(stage,)), program, "auto")
        return [primary.stages[0].layers, primary.layers]

    return split


def test_the_faster_device_takes_more_layers(split):
    assert [split(speeds) for speeds in ((1, 1.1), (1.5, 1), (1, 1.5), (1, 100))] == [
        [3, 3],
        [4, 2],
        [2, 4],
        [1, 5],
    ]


def test_a_device_takes_no_more_layers_than_its_memory_serves(split, run_on):
    layers = splitting.describe_layers(plan_memory(run_on(None)).program)
    two_with_experts = sum(layer.fixed_bytes + layer.expert_bytes for layer in layers[:2])
    assert split((10, 10), spare=(two_with_experts, GIB)) == [2, 4]
    trunks = [sum(layer.fixed_bytes for layer in part) for part in (layers[:5], layers[5:])]
    assert split((1, 100), spare=trunks) == [5, 1]


def test_given_layers_are_kept_and_must_add_up(split):
    assert split((1, 1), layers=(5, None)) == [5, 1]
    for layers in ((6, None), (2, 2)):
        with pytest.raises(InputError, match=f"6 layers, but .* {layers[0]} \\+ "):
            split((1, 1), layers=layers)


@pytest.mark.parametrize("seed", range(5))
def test_no_split_is_better_than_the_chosen_one(seed):
    costs = np.random.default_rng(seed).uniform(1, 9, (4, 10))

    def seconds(stage, layers):
        return costs[stage, list(layers)].sum()

    def score(ends):
        return sum(
            seconds(stage, range(*span)) ** 2 for stage, span in enumerate(itertools.pairwise([0, *ends]))
        )

    chosen = np.cumsum(splitting.best_counts(range(10), 4, seconds))
    assert score(chosen) == min(score([*cuts, 10]) for cuts in itertools.combinations(range(1, 10), 3))


def test_with_none_listed_the_model_decides_the_second_gpus_role(run_on, monkeypatch):
    monkeypatch.setattr(splitting, "measure_gpu", lambda index: 1e11)
    memory = plan_memory(run_on(DeviceSpec(backend="cuda")))
    trunk = sum(memory.device_needs(0).values()) + (512 << 20)

    def roles(free_bytes):
        peer = DeviceSpec(backend="cuda", role="peer", name="peer1", index=1, free_bytes=GIB)
        run = run_on(DeviceSpec(backend="cuda", free_bytes=free_bytes, helpers=(peer,)))
        return [device.name for device in fit(run, 64 * GIB, auto_roles=True).run.devices]

    assert [roles(free) for free in (GIB, trunk, trunk - 1)] == [
        ["primary"],
        ["primary", "peer1"],
        ["primary", "stage1"],
    ]
