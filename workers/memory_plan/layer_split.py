"""Decides which layers each stage takes. It uses only the model and the cards' specifications."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.program import Pass, Program
from strata.kernels.graph.split import layer_ops
from strata.kernels.graph.workspace import Workspace
from strata.shm.errors import InputError
from strata.workers.memory_plan import vram
from strata.workers.specs import DeviceSpec

_MISS_BYTES_PER_S = 50e9  # about what the CPU and a link serve together


@dataclass(frozen=True)
class Layer:
    held: dict[Buffer, int]  # the bytes that each of its buffers takes on the device
    read: frozenset[Buffer]  # the weights that every token reads in full
    expert_bytes: int


def split_layers(primary: DeviceSpec, program: Program) -> DeviceSpec:
    """Gives a number of layers to each stage that has none, the primary included."""
    devices, layers = [*primary.stages, primary], describe_layers(program)
    _check_counts([device.layers for device in devices], len(layers))
    experts, buffer_bytes = program.experts, Workspace(program, 0).total_bytes

    def seconds(number: int, own: Sequence[Layer]) -> float:
        if devices[number].layers not in (None, len(own)):
            return math.inf
        return stage_seconds(devices[number], own, buffer_bytes, experts.top_k / experts.experts)

    counts = best_counts(layers, len(devices), seconds)
    *stages, last = (replace(device, layers=count) for device, count in zip(devices, counts, strict=True))
    return replace(last, stages=tuple(stages))


def describe_layers(program: Program) -> list[Layer]:
    by_layer = layer_ops(program)
    by_layer[-1] = by_layer[-1] + program.passes.get(Pass.DRAFT, [])
    limits, elsewhere = program.limits, (Region.SCRATCH, *program.host_regions)
    copies = {Region.STATES: limits.slots, Region.PAGES: limits.pages, Region.INDEX: limits.pages}
    expert_bytes = [shape.blob_bytes * program.experts.experts for shape in program.experts.shapes]
    expert_bytes[len(by_layer) - 1 :] = [sum(expert_bytes[len(by_layer) - 1 :])]  # with the MTP layer's
    layers, replays = [], program.passes.get(Pass.KEEP, ())
    replayed = {each for op in replays for each in op.buffers() if each.region is Region.STATES}
    keep_scratch = Buffer(Region.TABLES, _keep_scratch_bytes(program))
    for ops, experts in zip(by_layer, expert_bytes, strict=True):
        buffers = [each for op in ops for each in op.buffers() if each.region not in elsewhere]
        buffers += [keep_scratch] * bool(replayed.intersection(buffers))
        whole = [each for op in ops if op.name != "embed" for each in op.buffers()]  # embed reads one row
        held = {each: each.size * copies.get(each.region, 1) for each in buffers}
        layers.append(
            Layer(held, frozenset(each for each in whole if each.region is Region.WEIGHTS), experts)
        )
    return layers


def _keep_scratch_bytes(program: Program) -> int:
    """It is the end of the tables."""
    end = program.sizes[Region.TABLES]
    return end - min(program.keep_scratch.values(), default=end)


def held_bytes(layers: Sequence[Layer]) -> int:
    """A buffer that layers share, such as RoPE's table, counts once in every stage that uses it."""
    return sum({buffer: size for layer in layers for buffer, size in layer.held.items()}.values())


def read_bytes(layers: Sequence[Layer]) -> int:
    return sum(buffer.size for buffer in frozenset[Buffer]().union(*(layer.read for layer in layers)))


def stage_seconds(
    device: DeviceSpec, layers: Sequence[Layer], buffer_bytes: int, routed_share: float
) -> float:
    """For one token. A byte that does not fit counts as a second, so any split that fits wins."""
    experts = sum(layer.expert_bytes for layer in layers)
    room = _nominal_room(device) - held_bytes(layers) - buffer_bytes
    asked = device.asked_bytes(experts)
    cached = max(room, 0) if asked is None else asked
    for helper in device.helpers:
        cached += _nominal_room(helper) if (size := helper.asked_bytes(experts)) is None else size
    missed = routed_share * max(experts - cached, 0)
    trunk, speed = read_bytes(layers), vram.bandwidth(device)
    seconds = (trunk + routed_share * experts - missed) / speed + missed / min(speed / 2, _MISS_BYTES_PER_S)
    return seconds + max((asked or 0) - room, 0)


def best_counts(
    layers: Sequence[Layer], stages: int, seconds: Callable[[int, Sequence[Layer]], float]
) -> list[int]:
    """Minimizes the sum of squares of the stages' times.

    That is a compromise: decode takes the sum of the times, and a pipelined prefill takes the largest.
    """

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


def _nominal_room(device: DeviceSpec) -> float:
    return math.inf if device.total_bytes is None else vram.room(device, device.total_bytes)


def _check_counts(counts: list[int | None], layers: int) -> None:
    least = sum(count or 1 for count in counts)
    if least > layers or (least < layers and None not in counts):
        asked = " + ".join(str(count or '"auto"') for count in counts)
        raise InputError(
            f"the model has {layers} layers, but the `layers` of the stages and the primary are {asked}; "
            "they must add up to that, with at least one for each"
        )
