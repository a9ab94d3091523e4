"""Decides which layers each stage takes, from the devices' memory and measured speeds."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from strata.kernels import native
from strata.kernels.graph.program import Pass, Program, Region
from strata.kernels.graph.split import layer_ops
from strata.kernels.graph.workspace import GPU_RESERVE_BYTES, Workspace
from strata.pipeline.launch.machine import measure_gpu
from strata.shm import segment
from strata.shm.errors import InputError
from strata.workers.specs import DeviceSpec

_MISS_BYTES_PER_S = 50e9  # about what the CPU and a link take together
_ALIKE = 1.15  # speeds within this factor count as one, so that noise does not move a cut
_PROBE_MEBIBYTES = 64


@dataclass(frozen=True)
class Layer:
    fixed_bytes: int  # its trunk and its state
    read_bytes: int  # of its trunk, for each token
    expert_bytes: int


def split_layers(primary: DeviceSpec, program: Program, isa: str) -> DeviceSpec:
    """Gives a number of layers to each stage that has none, the primary included."""
    devices, layers = [*primary.stages, primary], describe_layers(program)
    _check_counts([device.layers for device in devices], len(layers))
    if sum(device.layers is None for device in devices) > 1:
        speeds = [measure_speed(device, isa) for device in devices]
        speeds = [max(speeds) if speed * _ALIKE >= max(speeds) else speed for speed in speeds]
    else:
        speeds = [1.0] * len(devices)  # there is no choice
    experts, buffer_bytes = program.experts, Workspace(program, 0).total_bytes

    def seconds(number: int, own: Sequence[Layer]) -> float:
        device = devices[number]
        if device.layers not in (None, len(own)):
            return math.inf
        return stage_seconds(device, speeds[number], own, buffer_bytes, experts.top_k / experts.experts)

    counts = best_counts(layers, len(devices), seconds)
    *stages, last = (replace(device, layers=count) for device, count in zip(devices, counts, strict=True))
    return replace(last, stages=tuple(stages))


def describe_layers(program: Program) -> list[Layer]:
    by_layer, seen, layers = layer_ops(program), {program.page_table}, []
    by_layer[-1] = by_layer[-1] + program.passes.get(Pass.DRAFT, [])
    for ops in by_layer:
        # A gate also names the next layer's router, which is small. The embedding is read a row at a time.
        buffers = {buffer: op.name for op in ops for buffer in op.buffers() if buffer not in seen}
        seen.update(buffers)
        copies = {Region.STATES: program.limits.slots} | dict.fromkeys(
            (Region.PAGES, Region.INDEX), program.limits.pages
        )
        elsewhere = (Region.SCRATCH, *program.host_regions)
        shapes = [program.experts.shapes[op.values["layer"]] for op in ops if op.name == "experts"]
        layers.append(
            Layer(
                sum(
                    each.size * copies.get(each.region, 1) for each in buffers if each.region not in elsewhere
                ),
                sum(
                    each.size
                    for each, op in buffers.items()
                    if each.region is Region.WEIGHTS and op != "embed"
                ),
                sum(shape.blob_bytes for shape in shapes) * program.experts.experts,
            )
        )
    return layers


def stage_seconds(
    device: DeviceSpec, speed: float, layers: Sequence[Layer], buffer_bytes: int, routed_share: float
) -> float:
    """For one token. A byte that does not fit counts as a second, so any split that fits wins."""
    experts, fixed = sum(layer.expert_bytes for layer in layers), sum(layer.fixed_bytes for layer in layers)
    room = (
        math.inf
        if device.free_bytes is None
        else device.free_bytes - GPU_RESERVE_BYTES - fixed - buffer_bytes
    )
    asked = device.asked_bytes(experts)
    cached = max(room, 0) if asked is None else asked
    for helper in device.helpers:
        cached += (helper.free_bytes or 0) if (size := helper.asked_bytes(experts)) is None else size
    missed = routed_share * max(experts - cached, 0)
    read = sum(layer.read_bytes for layer in layers) + routed_share * experts - missed
    return read / speed + missed / min(speed / 2, _MISS_BYTES_PER_S) + max((asked or 0) - room, 0)


def best_counts(
    layers: Sequence[Layer], stages: int, seconds: Callable[[int, Sequence[Layer]], float]
) -> list[int]:
    """The least sum of squares of the stages' times: a token takes their sum, and a prompt the largest."""

    @functools.cache
    def best(stage: int, start: int) -> tuple[float, list[int]]:
        if stage == stages - 1:
            return seconds(stage, layers[start:]) ** 2, [len(layers) - start]
        choices = []
        for end in range(start + 1, len(layers) - (stages - stage - 2)):
            rest, counts = best(stage + 1, end)
            choices.append((seconds(stage, layers[start:end]) ** 2 + rest, [end - start, *counts]))
        return min(choices)

    return best(0, 0)[1]


def measure_speed(device: DeviceSpec, isa: str) -> float:
    """The bytes that it reads from its memory in a second, which is what bounds a token."""
    if device.backend == "cuda":
        return measure_gpu(device.index)
    library, memory = native.cpu_kernels(isa), segment.private(_PROBE_MEBIBYTES << 20)
    memory.fill(1)
    machine, moments = library.machine_create(device.threads, 0, None), [time.perf_counter()]
    for _ in range(4):
        library.probe_reading(machine, native.address(memory), _PROBE_MEBIBYTES)
        moments.append(time.perf_counter())
    library.machine_destroy(machine)
    return memory.nbytes / min(end - start for start, end in itertools.pairwise(moments))


def _check_counts(counts: list[int | None], layers: int) -> None:
    least = sum(count or 1 for count in counts)
    if least > layers or (least < layers and None not in counts):
        asked = " + ".join(str(count or '"auto"') for count in counts)
        raise InputError(
            f"the model has {layers} layers, but the `layers` of the stages and the primary are {asked}; "
            "they must add up to that, with at least one for each"
        )
