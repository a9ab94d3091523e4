"""The estimate of `strata doctor`, against decode speeds that `strata bench` measured on stand-ins."""

import functools

import pytest

from strata.kernels.abi import PAGE
from strata.kernels.graph.workspace import Workspace
from strata.model.sources.variants import PlannedFile
from strata.pipeline import Config
from strata.pipeline.launch.estimate import decode_speed
from strata.pipeline.launch.machine import Machine
from strata.pipeline.launch.resolve import preview
from strata.pipeline.launch.speeds import Speeds
from strata.tools.bench.stand_in import TensorMaker, resized
from strata.tools.bench.stand_in_kinds import KINDS
from strata.workers.memory_plan import vram
from strata.workers.memory_plan.kv_pool import least_cache_bytes
from strata.workers.specs import DeviceSpec

H200 = {"backend": "cuda", "bandwidth": 4_800_000_000_000, "free_bytes": 140 << 30}
LINK, RAM_BY_CORES = 48e9, {6: 38e9, 16: 80e9}


@functools.cache
def header(kind):
    config = resized(KINDS[kind])
    maker = TensorMaker(KINDS[kind], config)
    types = {tensor.name: tensor.type_name for tensor in maker.other_tensors()}
    types |= {name: maker.type_of(name) for name in ("token_embd.weight", "output.weight")}
    return PlannedFile(kind, config, types)


def estimate(kind, cores, device, speeds):
    machine = Machine(cpu="", physical_cores=cores, affinity=cores, quota=None, available_bytes=128 << 30)
    settings = Config.load(overrides={"model.context": 4096, "job.slots": 1, "prefill.chunk": 16})
    device = DeviceSpec(**H200 | device) if device else None
    return decode_speed(preview(settings, machine, device, header(kind)), speeds)


@pytest.mark.parametrize(
    ("kind", "cores", "device", "measured"),
    [
        ("qwen3-30b", 16, {"cache_fraction": 1.0}, 461),
        ("qwen3-30b", 16, {"cache_fraction": 0.25}, 199),
        ("qwen3-30b", 6, {"cache_fraction": 0.25}, 134),
        ("flash-next-q2_0", 16, {"free_bytes": 11_500_000_000}, 159),
        ("flash-next-q2_0", 6, {"free_bytes": 11_500_000_000}, 136),
    ],
)
def test_the_estimate_is_near_what_was_measured(kind, cores, device, measured):
    speeds = Speeds(RAM_BY_CORES[cores], False, cores, LINK)
    assert estimate(kind, cores, device, speeds) == pytest.approx(measured, rel=0.2)


def test_flash_next_on_12_gb_has_room_for_a_batch_of_16384():
    card = DeviceSpec(backend="cuda", free_bytes=11_900 << 20, reserve_bytes=1 << 30)
    machine = Machine(cpu="", physical_cores=8, affinity=8, quota=None, available_bytes=60 << 30)
    memory = preview(Config(), machine, card, header("flash-next-q2_0"))
    workspace, pages = Workspace(memory.program, vram.expected_cache_bytes(memory)), 16384 // PAGE + 1
    spare = workspace.cache_end(pages) - workspace.loan_bytes(16384, pages)
    assert memory.run.long_chunk == 16384 and spare >= least_cache_bytes(memory.program)
    assert memory.exchange.sure_bytes < 512 << 20  # what must be pinned at the start
