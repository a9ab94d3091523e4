"""The estimate of `strata doctor`, against decode speeds that `strata bench` measured on stand-ins."""

import functools

import pytest

from strata.model.sources.variants import PlannedFile
from strata.pipeline import Config
from strata.pipeline.launch.estimate import decode_speed
from strata.pipeline.launch.machine import Machine
from strata.pipeline.launch.resolve import preview
from strata.pipeline.launch.speeds import Speeds
from strata.tools.bench.stand_in import TensorMaker, resized
from strata.tools.bench.stand_in_kinds import KINDS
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
