"""How the RAM is shared out, for a model of the size of Qwen3-30B-A3B: 30.8 GB of experts."""

import pytest

from strata.kernels.graph.workspace import Workspace
from strata.model.sources.variants import planned_conversion
from strata.pipeline import Config, InputError
from strata.pipeline.launch.estimate import decode_speed
from strata.pipeline.launch.machine import Machine
from strata.pipeline.launch.resolve import preview
from strata.pipeline.launch.speeds import Speeds
from strata.tools.bench.stand_in_kinds import KINDS, QWEN3
from strata.workers.memory_plan.ram import desktop_room, disk_bytes
from strata.workers.specs import DeviceSpec

GIB = 1 << 30
CARD = DeviceSpec(backend="cuda", free_bytes=12 * GIB, total_bytes=12 * GIB, bandwidth=500 * 10**9)


@pytest.fixture(scope="module")
def plan():
    header = planned_conversion("30B", KINDS[QWEN3].config, "Q8_0")

    def plan(gibibytes, device=CARD, **overrides):
        machine = Machine(
            cpu="", physical_cores=8, affinity=8, quota=None, available_bytes=int(gibibytes * GIB)
        )
        config = Config.load(overrides={key.replace("__", "."): value for key, value in overrides.items()})
        return preview(config, machine, device, header)

    return plan


def test_with_ample_ram_it_holds_every_expert(plan):
    run = plan(64).run
    assert run.expert_ram_bytes is None and run.offloaded_bytes > 4 * GIB


@pytest.mark.parametrize("device", [CARD, None])
def test_short_ram_goes_to_the_experts_and_leaves_the_desktop_room(plan, device):
    memory = plan(16, device)
    assert sum(memory.ram.values()) == pytest.approx(16 * GIB - desktop_room(16 * GIB), abs=8 << 20)
    assert memory.run.expert_ram_bytes > (11 if device else 6) * GIB and disk_bytes(memory) > 0
    assert memory.run.context >= 32768 and memory.run.chunk == 4096 and 0 < memory.run.offloaded_bytes <= GIB


def test_ram_and_vram_together_may_hold_what_neither_can(plan):
    tight, short = plan(26), plan(12)
    assert tight.run.expert_ram_bytes is not None and disk_bytes(tight) == 0
    speeds = Speeds(40e9, True, 8, link=24e9, disk=3e9)
    assert decode_speed(short, speeds) < 0.5 * decode_speed(tight, speeds)


def test_only_a_trunk_that_cannot_fit_is_refused(plan):
    small = {"model__context": 4096, "prefill__chunk": 16}
    assert plan(2.5, None, **small).run.expert_ram_bytes < GIB
    with pytest.raises(
        InputError, match=r"needs [\d.]+ GiB of RAM \(.*trunk [\d.]+ GiB.*but 1.0 GiB is available"
    ):
        plan(1, None, **small)


@pytest.mark.parametrize("device", [CARD, None])
def test_a_size_that_reaches_into_the_desktops_room_keeps_the_chunk_large(plan, device):
    automatic = plan(16, device, prefill__parked=0).run
    run = plan(16, device, memory__experts=f"{automatic.expert_ram_bytes // 2**20 + 1024}MiB").run
    assert run.chunk >= 4096 and run.context >= 32768


def test_the_keys_set_the_sizes(plan):
    memory = plan(64, memory__experts="50%", memory__pinned="1GiB")
    assert (memory.run.expert_ram_bytes, memory.run.pinned_bytes) == (
        memory.program.experts.total_bytes // 2,
        GIB,
    )
    with pytest.raises(InputError, match=r"experts 20\.\d GiB.*16.0 GiB is available"):
        plan(16, memory__experts="20GiB")


@pytest.mark.parametrize(("layers", "rows"), [(0, 4096), (1, 4096), (2, 8192), (12, 16384)])
def test_a_long_prompts_batch_takes_what_the_cache_can_lend(plan, layers, rows):
    program = plan(64).program
    layer_bytes, pages = program.experts.total_bytes // program.experts.layers, program.limits.reserved_pages
    workspace = Workspace(program, int(layers * layer_bytes))
    assert workspace.most_rows(20000, pages) == rows and workspace.most_rows(3000, pages) == 4096
    assert workspace.borrowed_bytes(rows, pages) <= workspace.kv_offset(pages)
