"""The automatic sizes, the expert cache's size, and the layer split."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload.expert_store import ExpertStore
from strata.shm.errors import InputError
from strata.workers.memory_plan import fitting, layer_split, plan_memory, vram
from strata.workers.memory_plan.fitting import Automatic, check_fit
from strata.workers.planner import history, placement, profile
from strata.workers.specs import DeviceSpec, RunSpec

MIB, GIB, AMPLE = 1 << 20, 1 << 30, 1 << 40
FIXED = Automatic()


def fit(run, ram_bytes, auto):
    return fitting.fit(plan_memory(run), ram_bytes, auto)


def gpu(room, **fields):
    """An idle card with this much room for a run."""
    size = room + vram.RUNTIME_BYTES + fields.get("reserve_bytes", 0)
    return DeviceSpec(**{"backend": "cuda", "free_bytes": size, "total_bytes": size} | fields)


@pytest.fixture
def run_on(tiny_gguf):
    def run_on(device, architecture="qwen35moe", **fields):
        sizes = {"context": 256, "chunk": 16, "slots": 1, "threads": 1, "spin": False} | fields
        return RunSpec(model_path=str(tiny_gguf(architecture, "Q8_0")), device=device, **sizes)

    return run_on


def test_the_chunk_is_the_largest_that_fits(run_on):
    run = run_on(gpu(AMPLE, cache_bytes=0), "qwen3moe", context=3000, chunk=3000)
    narrow = plan_memory(replace(run, chunk=512))
    small_gpu, auto = gpu(narrow.device_bytes(0), cache_bytes=0), replace(run, adaptive_chunk=True)

    assert fit(auto, AMPLE, FIXED).run.chunk == 3000
    assert fit(auto, sum(narrow.ram.values()), FIXED).run.chunk == 512
    assert fit(replace(auto, device=small_gpu), AMPLE, FIXED).run.chunk == 512
    assert fit(replace(run, device=small_gpu), AMPLE, FIXED).run.chunk == 3000  # the user's own number


def test_an_automatic_chunk_shrinks_until_its_buffers_can_be_pinned(run_on):
    run = run_on(gpu(AMPLE), "qwen3moe", context=4096, chunk=4096, adaptive_chunk=True)
    quota = plan_memory(replace(run, chunk=1024)).least_pinned_bytes
    assert fit(replace(run, pinned_bytes=quota), AMPLE, FIXED).run.chunk == 1024
    assert fit(replace(run, pinned_bytes=0), AMPLE, FIXED).run.chunk == 512


def test_automatic_slots_leave_the_device_to_the_experts(run_on):
    state_bytes = plan_memory(run_on(None)).program.state_bytes

    def slots(states, auto=True):
        device = DeviceSpec(backend="cuda", free_bytes=states * state_bytes)
        return fit(run_on(device, slots=16), AMPLE, Automatic(slots=auto)).run.slots

    assert [slots(10), slots(101), slots(1000), slots(10, auto=False)] == [1, 5, 16, 16]


def test_the_automatic_context_is_as_long_as_the_memory_holds(run_on):
    def needs(context):
        return plan_memory(run_on(gpu(0), "qwen3moe", context=context)).device_bytes(0)

    def context(room, ram=AMPLE):
        run = run_on(room and gpu(room), "qwen3moe", context=1 << 20, reserved_pages=32)
        return fit(run, ram, Automatic(context=True)).run.context

    assert context(AMPLE) == context(None) == 1 << 20
    assert 195_000 < context(needs(200_000)) <= 200_000
    assert context(needs(32768) + 4096) == 32768
    assert context(needs(32768) - 1) == 16384
    assert context(1) == 4096
    assert 32768 < context(None, ram=GIB) < 1 << 20


def test_an_unused_context_takes_nothing_from_the_expert_cache(run_on):
    def own_pages(context):
        memory = plan_memory(run_on(gpu(0), "qwen3moe", context=context, reserved_pages=2))
        return Workspace(memory.program, memory.program.experts.total_bytes - 1).own_pages

    assert own_pages(128) == own_pages(512) == 2


def test_vram_that_no_expert_needs_is_reserved_for_kv(run_on):
    run = run_on(gpu(0), "qwen3moe", context=1 << 20, reserved_pages=32)
    experts = plan_memory(run).program.experts.total_bytes
    plan = fit(replace(run, device=gpu(AMPLE)), AMPLE, FIXED)
    assert plan.program.limits.reserved_pages is None
    plan = fit(replace(run, device=gpu(plan.device_bytes(experts))), AMPLE, FIXED)
    assert 32 < plan.program.limits.reserved_pages < plan.program.limits.pages
    assert vram.fits(plan, experts)


@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen35moe"])
def test_a_job_gets_as_many_slots_and_pages_as_the_memory_allows(run_on, architecture):
    def plan(room):
        run = run_on(gpu(room), architecture, slots=16, chunk=512, batch_job=True, reserved_pages=32)
        return fit(run, AMPLE, Automatic(slots=True))

    ample, tight = plan(AMPLE), plan(40 * MIB)
    limits = ample.program.limits
    assert limits.slots == 512 or (ample.program.state_bytes and limits.slots > 64)
    assert (limits.logits_rows, limits.pages) == (limits.slots, 4 * limits.slots)  # a context is 4 pages
    assert tight.program.limits.pages < limits.pages
    assert vram.fits(tight, 0)


def test_the_cache_takes_what_the_reserve_leaves(run_on):
    memory = plan_memory(run_on(gpu(0, reserve_bytes=GIB)))
    kept = memory.workspace_bytes(0) + vram.RUNTIME_BYTES + GIB
    sizes = [vram.size_cache(memory, kept + spare) for spare in (-MIB, 0, MIB // 8, AMPLE)]
    assert sizes == [0, 0, MIB // 8, memory.program.experts.total_bytes]
    assert vram.size_helper_cache(gpu(0, reserve_bytes=GIB), AMPLE, 3 * GIB) == 2 * GIB - vram.RUNTIME_BYTES


def test_a_fixed_cache_may_use_the_reserve_and_no_more(run_on):
    device = gpu(0, cache_fraction=0.5, reserve_bytes=GIB)
    memory = plan_memory(run_on(device))
    needed = memory.device_bytes(memory.asked_cache_bytes) + vram.RUNTIME_BYTES
    check_fit(plan_memory(run_on(replace(device, free_bytes=needed))), AMPLE)
    with pytest.raises(InputError, match=r"needs 2\d\d\.\d MiB on the GPU 0 \(trunk .*KV .*but 2\d\d"):
        check_fit(plan_memory(run_on(replace(device, free_bytes=needed - 1))), AMPLE)
    with pytest.raises(InputError, match=r"cache 2.0 GiB .* but 1.0 GiB is free"):
        vram.size_helper_cache(gpu(0, cache_bytes=2 * GIB), AMPLE, GIB + vram.RUNTIME_BYTES)


@pytest.fixture
def split(run_on):
    def split(speeds, spare=(GIB, GIB), layers=(None, None)):
        """The layers of a stage and of the primary. `spare` is what each has beyond the buffers."""
        memory = plan_memory(run_on(None))
        stage, primary = (
            gpu(memory.workspace_bytes(0) + spare[n], layers=layers[n], bandwidth=speeds[n] * 1e11)
            for n in (0, 1)
        )
        primary = layer_split.split_layers(replace(primary, stages=(stage,)), memory.program)
        return [primary.stages[0].layers, primary.layers]

    return split


def test_the_faster_device_takes_more_layers(split):
    speeds = ((1, 1), (1.5, 1), (1, 1.5), (1, 100))
    assert [split(each) for each in speeds] == [[3, 3], [4, 2], [2, 4], [1, 5]]


def test_a_device_takes_no_more_layers_than_its_memory_serves(split, run_on):
    layers = layer_split.describe_layers(plan_memory(run_on(None)).program)
    two_with_experts = layer_split.held_bytes(layers[:2]) + sum(layer.expert_bytes for layer in layers[:2])
    assert split((10, 10), spare=(two_with_experts, GIB)) == [2, 4]
    assert split((1, 100), spare=[layer_split.held_bytes(part) for part in (layers[:5], layers[5:])]) == [
        5,
        1,
    ]


def test_given_layers_are_kept_and_must_add_up(split):
    assert split((1, 1), layers=(5, None)) == [5, 1]
    for layers in ((6, None), (2, 2)):
        with pytest.raises(InputError, match=f"6 layers, but .* {layers[0]} \\+ "):
            split((1, 1), layers=layers)


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen35moe"])
def test_the_split_counts_what_each_stage_really_holds(run_on, architecture):
    """Every stage has its own RoPE table, and the last its own copy of a tied head."""
    run = run_on(gpu(GIB), architecture, context=262144)
    layers = layer_split.describe_layers(plan_memory(run).program)
    first = gpu(GIB, role="stage", name="stage1", layers=len(layers) - 1)
    stages = plan_memory(replace(run, device=gpu(GIB, layers=1, stages=(first,)))).stages
    for stage, own in zip(stages, (layers[:-1], layers[-1:]), strict=True):
        real = stage.device_bytes(0) - stage.workspace_bytes(0)
        assert layer_split.held_bytes(own) == pytest.approx(real, abs=64 << 10)
    assert all(sum(buffer.size for buffer in layer.read) < 4 * MIB for layer in layers)  # not RoPE's table


@pytest.mark.parametrize("seed", range(5))
def test_no_split_is_better_than_the_chosen_one(seed):
    costs = np.random.default_rng(seed).uniform(1, 9, (4, 10))

    def seconds(stage, layers):
        return costs[stage, list(layers)].sum()

    def score(ends):
        spans = enumerate(itertools.pairwise([0, *ends]))
        return sum(seconds(stage, range(*span)) ** 2 for stage, span in spans)

    chosen = np.cumsum(layer_split.best_counts(range(10), 4, seconds))
    assert score(chosen) == min(score([*cuts, 10]) for cuts in itertools.combinations(range(1, 10), 3))


def test_the_split_ignores_what_other_programs_use(run_on):
    def counts(stage_free, primary_free):
        stage = gpu(GIB, role="stage", name="stage1", bandwidth=3e11, free_bytes=stage_free)
        primary = gpu(GIB, bandwidth=2e11, free_bytes=primary_free, stages=(stage,))
        memory = fit(run_on(primary, slots=16), AMPLE, Automatic(context=True, slots=True))
        return [device.layers for device in memory.run.stages]

    assert counts(GIB, GIB) == counts(MIB, GIB) == counts(GIB, MIB) == [4, 2]


def test_with_none_listed_the_model_decides_the_second_gpus_role(run_on):
    trunk = plan_memory(run_on(gpu(0))).device_bytes(0)

    def roles(room):
        run = run_on(gpu(room, helpers=(gpu(GIB, role="peer", name="peer1", index=1),)))
        return [(each.name, each.index) for each in fit(run, AMPLE, Automatic(roles=True)).run.devices]

    assert roles(GIB) == [("primary", 0)]
    assert roles(trunk) == [("primary", 0), ("peer1", 1)]
    assert roles(trunk - 1) == [("primary", 1), ("stage1", 0)]  # the larger card is the primary


@pytest.mark.parametrize("has_profile", [False, True])
@pytest.mark.parametrize("share", [0.5, 0.75])
def test_an_mtp_layer_gets_some_of_the_cache_but_less_than_the_others(run_on, tmp_path, has_profile, share):
    path = str(tmp_path / "profile.json")
    memory = plan_memory(run_on(gpu(AMPLE), speculation_rows=2, drafter="mtp", profile=path))
    layout, trunk = memory.program.experts, memory.trunk_experts
    if has_profile:
        uses = np.random.default_rng(0).exponential(100, trunk.layers * trunk.experts)
        profile.write_profile(path, trunk, uses)
    store, cache_bytes = ExpertStore.simulated(layout, 0), int(share * layout.total_bytes)
    planner = placement.start_planner(store, cache_bytes, None, history.earlier_uses(memory), mtp_layers=1)
    *others, own = (planner.offsets >= 0).reshape(trunk.layers + 1, -1).mean(axis=1)
    assert 0.3 * np.mean(others) < own < 0.85 * np.mean(others)
