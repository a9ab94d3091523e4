from pathlib import Path

import pytest

from strata.model.convert.blueprint import planned_tensors
from strata.model.sources.variants import PlannedFile
from strata.pipeline import Config
from strata.pipeline.launch.machine import Machine
from strata.pipeline.launch.resolve import preview
from strata.tools.bench.stand_in import TensorMaker, resized
from strata.tools.bench.stand_in_kinds import KINDS
from strata.workers.memory_plan.ram import disk_bytes
from strata.workers.memory_plan.vram import expected_cache_bytes
from strata.workers.specs import DeviceSpec

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("name", ["flash-next-12gb.toml", "flash-next-24gb.toml"])
def test_an_example_is_a_valid_config_that_names_hub_ids(name):
    model = Config.load(EXAMPLES / name).model
    assert not model.source.startswith("/") and not model.mtp.startswith("/")
    assert model.kv_resident < model.context


def test_the_example_for_a_model_larger_than_ram_is_a_valid_config():
    assert Config.load(EXAMPLES / "glm-5.3-flash-16gb.toml").memory.experts == "auto"


GIB = 1 << 30
# For each example: its model, and the GiB of VRAM and of RAM that are free.
MACHINES = {
    "flash-next-12gb.toml": ("flash-next-q2_0", 11, 60),
    "flash-next-24gb.toml": ("flash-next-iq2_xs", 22, 60),
    "glm-5.3-flash-16gb.toml": ("glm-5.3-flash", 15, 60),
}


def plan(config, name, vram, ram, mtp):
    model = resized(KINDS[name], mtp=mtp)
    maker = TensorMaker(KINDS[name], model)
    types = {
        part: maker.type_of(part) if each.is_matrix else "F32"
        for part, each in planned_tensors(model).items()
    }
    card = DeviceSpec(backend="cuda", free_bytes=vram * GIB, total_bytes=(vram + 1) * GIB)
    machine = Machine(cpu="", physical_cores=8, affinity=8, quota=None, available_bytes=ram * GIB)
    return preview(config, machine, card, PlannedFile(name, model, types))


def test_by_default_flash_next_leaves_nothing_on_disk_with_32_gb_and_a_card_of_12():
    memory = plan(Config.load(None, {"planner.remember": False}), "flash-next-q2_0", 11, 30, mtp=False)
    assert memory.run.expert_ram_bytes < memory.program.experts.total_bytes
    assert disk_bytes(memory) == 0


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_an_example_needs_no_more_than_a_gibibyte_of_pinned_ram(path):
    config = Config.load(path, {"memory.pinned": "1GiB", "planner.remember": False})
    memory = plan(config, *MACHINES[path.name], mtp=True)
    assert memory.least_pinned_bytes < GIB and memory.run.chunk >= 2048
    assert expected_cache_bytes(memory) > GIB
    if config.model.kv_resident != "all":
        assert memory.device_needs(0)["what cannot be pinned"] > 2 * GIB
