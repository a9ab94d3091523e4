"""Brings the primary's device up: its memory, its weights, and the expert cache that the planner chose."""

import bisect
from dataclasses import dataclass

import numpy as np

from strata.kernels.backend import Backend
from strata.kernels.cpu.backend import CpuBackend
from strata.kernels.exchange import Exchange
from strata.kernels.workspace import Workspace
from strata.shm import segment
from strata.shm.errors import InputError
from strata.shm.sizes import size
from strata.workers import messages as mail
from strata.workers.budget import ARENA, MemoryPlan
from strata.workers.cpu_experts import load_arena
from strata.workers.post import Post
from strata.workers.specs import PLANNER, SUPERVISOR, WorkerSpec


@dataclass(frozen=True)
class Device:
    backend: Backend
    exchange: Exchange
    cache_bytes: int
    held_bytes: int  # the cache and all else

    @property
    def description(self) -> str:
        if self.exchange.layout.alone:
            return self.backend.description
        total = self.backend.program.experts.total_bytes
        return f"{self.backend.description} with {size(self.cache_bytes)} of {size(total)} of experts"


def open_device(memory: MemoryPlan, spec: WorkerSpec, post: Post) -> Device | None:
    """None if the run is stopped first."""
    backend, exchange = _open_backend(memory), memory.open_exchange(spec)
    cache_bytes = size_cache(memory, backend)
    backend.load()
    if spec.run.device is None:
        arena, offsets = segment.private(cache_bytes), None
        load_arena(memory, arena, post)
        backend.share(exchange, arena)
    else:
        if not isinstance(post.receive(None), mail.ExpertsLoaded):
            return None
        arena = segment.attach(spec.segments[ARENA])
        if problem := backend.share(exchange, arena):
            text = (
                f"cannot pin {size(arena.nbytes)} of RAM for the GPU ({problem}), so the CPU takes every "
                "miss and the cache stays as it starts; free some RAM, or raise `ulimit -l`"
            )
            post.send(SUPERVISOR, mail.Notice(text))
        post.send(PLANNER, mail.CacheOffer(spec.name, cache_bytes, can_fetch=problem is None))
        if not isinstance(placement := post.receive(None), mail.Placement):
            return None
        offsets = np.array(placement.offsets, np.int64)
    workspace = Workspace(memory.program, cache_bytes)
    backend.start(exchange, arena, workspace, offsets, spec.run.route_prior)
    for helper in memory.run.device.helpers if memory.run.device else ():
        if helper.role == "peer":
            post.send(helper.name, _open_to_peers(backend, workspace))
    held_bytes = sum((memory.device_needs(cache_bytes) | {"expert cache": cache_bytes}).values())
    return Device(backend, exchange, cache_bytes, held_bytes)


def _open_to_peers(backend: Backend, workspace: Workspace) -> mail.PeerAccess:
    try:
        return mail.PeerAccess(backend.export_workspace(), workspace.cache_start)
    except OSError as error:
        return mail.PeerAccess(problem=str(error))


def _open_backend(memory: MemoryPlan) -> Backend:
    run, device = memory.run, memory.run.device
    if device and device.backend == "cuda":
        from strata.kernels.cuda.backend import CudaBackend  # only a GPU's worker may import CuPy

        return CudaBackend(memory.program, device.index)
    return CpuBackend(memory.program, run.isa, device.threads if device else run.threads, run.spin)


def size_cache(memory: MemoryPlan, backend: Backend) -> int:
    asked, free = memory.asked_cache_bytes, backend.free_bytes()
    if free is None:  # the supervisor has checked the RAM
        return asked or 0
    if asked is None:
        sizes = range(memory.program.experts.total_bytes + 1)
        fitting = bisect.bisect_right(sizes, free, key=lambda cache: sum(memory.device_needs(cache).values()))
        asked = max(fitting - 1, 0)
    needs = memory.device_needs(asked)
    if sum(needs.values()) > free:
        items = ", ".join(f"{item} {size(count)}" for item, count in needs.items())
        raise InputError(
            f"the run needs {size(sum(needs.values()))} on the {backend.description} ({items}), but "
            f"{size(max(free, 0))} is free; use a smaller expert_cache, model.context or prefill.chunk",
            "out_of_memory",
        )
    return asked
