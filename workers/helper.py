"""A helper or peer: it holds experts that its primary lacks, and computes their rows."""

import numpy as np

from strata.kernels.offload.helper import Helper
from strata.shm import segment
from strata.shm.sizes import size
from strata.workers import messages
from strata.workers.backends import BACKENDS
from strata.workers.channel import Channel
from strata.workers.expert_setup import open_files
from strata.workers.memory_plan import ARENA, plan_memory, vram
from strata.workers.specs import PLANNER, SUPERVISOR, DeviceSpec, WorkerSpec


def run(spec: WorkerSpec, channel: Channel) -> None:
    stage = next(each for each in plan_memory(spec.run).stages if spec.name in each.exchange.helpers)
    exchange, total = stage.open_exchange(spec), stage.program.experts.total_bytes
    device = next(each for each in spec.run.devices if each.name == spec.name)
    helper = BACKENDS[device.backend].open_helper(exchange, device, spec.run)
    offered_bytes = vram.size_helper_cache(device, total, helper.free_bytes())
    channel.send(PLANNER, messages.CacheOffer(spec.name, offered_bytes))

    cache_bytes, is_direct = 0, False
    for _ in range(2 if device.role == "peer" else 1):  # the two messages come in either order
        match channel.receive(None):
            case messages.Placement(offsets):
                arena = stage.part_of(segment.attach(spec.segments[ARENA]))
                # A helper can copy from unpinned RAM too, so it pins only where the primary had no trouble.
                if exchange.header.pinned_bytes == stage.arena.slot_bytes:
                    helper.pinned.try_pin(arena)
                cache_bytes = helper.start(arena, np.array(offsets, np.int64), open_files(stage))
                channel.send(PLANNER, messages.CacheFilled())
            case messages.PeerAccess() as access:
                assert stage.run.device
                is_direct = _reach_primary(helper, device, stage.run.device, access, channel)
            case _:
                return
    role = "peer" if is_direct else "helper"
    description = f"{helper.description} as a {role} with {size(cache_bytes)} of experts"
    channel.send(SUPERVISOR, messages.Ready(spec.name, description))
    while not isinstance(channel.receive(0), messages.Stop):
        helper.serve()
        exchange.check()


def _reach_primary(
    helper: Helper, device: DeviceSpec, primary: DeviceSpec, access: messages.PeerAccess, channel: Channel
) -> bool:
    problem = access.problem
    if device.backend != primary.backend:
        problem = f"a {device.backend} device cannot map a {primary.backend} device's memory"
    if problem is None:
        try:
            helper.reach_primary(access.handle, primary.index, access.cache_start)
        except OSError as error:
            problem = str(error)
    if problem:
        text = (
            f"{device.name} cannot reach the memory of {primary.name} ({problem}), "
            "so it works as a helper: its rows pass through RAM"
        )
        channel.send(SUPERVISOR, messages.Notice(text))
    return problem is None
