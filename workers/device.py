"""Starts the device of the primary or of a stage, with its weights and its expert cache."""

import numpy as np

from strata.kernels.graph.workspace import Workspace
from strata.kernels.runtime.backend import Backend
from strata.kernels.runtime.handoff import Handoff
from strata.shm import segment
from strata.shm.sizes import size
from strata.workers import messages
from strata.workers.backends import BACKENDS
from strata.workers.channel import Channel
from strata.workers.cpu_experts import load_arena
from strata.workers.local_runner import LocalRunner
from strata.workers.memory_plan import ARENA, MemoryPlan, vram
from strata.workers.specs import PLANNER, SUPERVISOR, WorkerSpec


def open_device(
    memory: MemoryPlan, spec: WorkerSpec, channel: Channel, before: Handoff | None = None
) -> LocalRunner | None:
    """None if the run is stopped first."""
    kind = BACKENDS[memory.run.device.backend if memory.run.device else "cpu"]
    backend, exchange = kind.open_backend(memory.program, memory.run), memory.open_exchange(spec)
    vram.check(memory, backend.free_bytes(), backend.description)
    backend.load()
    if spec.run.device is None:
        cache_bytes = memory.program.experts.total_bytes
        arena, offsets = segment.private(cache_bytes), None
        load_arena(memory, arena, channel)
        backend.share(exchange, arena)
    else:
        if not isinstance(channel.receive(None), messages.ArenaAllocated):
            return None
        arena = memory.part_of(segment.attach(spec.segments[ARENA]))
        if problem := backend.share(exchange, arena):
            text = (
                f"cannot pin {size(arena.nbytes)} of RAM for the GPU ({problem}), so the CPU takes every "
                "miss and the cache stays as it starts; free some RAM"
            )
            channel.send(SUPERVISOR, messages.Notice(text))
        if not isinstance(channel.receive(None), messages.ExpertsLoaded):
            return None
        cache_bytes = vram.size_cache(memory, backend.free_bytes())
        channel.send(PLANNER, messages.CacheOffer(spec.name, cache_bytes, can_fetch=problem is None))
        if not isinstance(placement := channel.receive(None), messages.Placement):
            return None
        offsets = np.array(placement.offsets, np.int64)
    workspace = Workspace(memory.program, cache_bytes)
    backend.start(exchange, arena, workspace, offsets, spec.run.route_prior)
    for helper in memory.run.device.helpers if memory.run.device else ():
        if helper.role == "peer":
            channel.send(helper.name, _open_to_peers(backend, workspace))
    if before:
        backend.pin(before.memory)
    return LocalRunner(backend, exchange, memory, cache_bytes, before)


def _open_to_peers(backend: Backend, workspace: Workspace) -> messages.PeerAccess:
    try:
        return messages.PeerAccess(backend.export_workspace(), workspace.cache_start)
    except OSError as error:
        return messages.PeerAccess(problem=str(error))
