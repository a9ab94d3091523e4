"""Sets up a worker's experts at the start: the model's files, the arena and the device's cache."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload import pinning
from strata.kernels.offload.exchange import Exchange
from strata.kernels.offload.expert_files import ExpertFiles
from strata.kernels.offload.expert_store import ExpertStore
from strata.kernels.runtime.backend import Backend
from strata.model.expert_loader import open_expert_files, open_file
from strata.shm import segment
from strata.shm.segment import Bytes
from strata.shm.sizes import size
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.memory_plan import ARENA, MemoryPlan, vram
from strata.workers.planner.history import earlier_uses
from strata.workers.planner.placement import frequencies_from, start_planner
from strata.workers.specs import PLANNER, PRIMARY, SUPERVISOR, WorkerSpec

_PROGRESS_EXPERTS = 256  # between two messages


def open_files(memory: MemoryPlan) -> ExpertFiles:
    """While RAM holds every expert, reads go through the page cache, which makes the next start faster."""
    return open_expert_files(
        memory.weights, memory.program.experts, memory.first_layer, not memory.arena.complete
    )


def open_store(
    memory: MemoryPlan, exchange: Exchange, arena: Bytes, uses: NDArray[np.float64]
) -> ExpertStore:
    store = ExpertStore(memory.arena, exchange, arena, open_files(memory), memory.run.threads + 1)
    store.set_frequencies(frequencies_from(memory.program.experts, uses))
    return store


def start_alone(backend: Backend, exchange: Exchange, memory: MemoryPlan, channel: Channel) -> Workspace:
    """Starts a primary without a device. It has its own planner, and computes straight from the arena."""
    arena, uses = segment.private(memory.arena.total_bytes), earlier_uses(memory)
    store = open_store(memory, exchange, arena, uses)
    exchange.own_planner = start_planner(store, 0, 0.0, uses)
    backend.share(exchange)
    backend.load()
    store.load_in_background()
    workspace = Workspace(memory.program, memory.program.experts.total_bytes)  # so it lends no slots
    backend.start(exchange, arena, workspace, None, reads_ahead=not memory.arena.complete)
    _finish_loading(memory, open_files(memory), channel)
    return workspace


def start_device(
    backend: Backend, exchange: Exchange, memory: MemoryPlan, spec: WorkerSpec, channel: Channel
) -> Workspace | None:
    """Starts a primary or stage with its trunk and its expert cache. None if the run is stopped first."""
    backend.pinned.quota = memory.run.pinned_bytes
    backend.share(exchange)
    with backend.pinned.reserving(memory.arena.bounce_bytes):
        backend.allocate_program()
    with ThreadPoolExecutor(1) as pool:
        trunk = pool.submit(backend.write_trunk)
        if not isinstance(channel.receive(None), messages.ArenaAllocated):
            return None
        arena = memory.part_of(segment.attach(spec.segments[ARENA]))
        pinned_bytes = _pin_arena(backend.pinned, arena, memory.arena.bounce_bytes, channel)
        workspace = Workspace(memory.program, vram.size_cache(memory, backend.free_bytes()))
        channel.send(PLANNER, messages.CacheOffer(spec.name, workspace.cache_bytes, pinned_bytes))
        if not isinstance(placement := channel.receive(None), messages.Placement):
            return None
        trunk.result()
    offsets, files = np.array(placement.offsets, np.int64), open_files(memory)
    backend.start(exchange, arena, workspace, offsets, spec.run.route_prior)
    experts, counter = int((offsets >= 0).sum()), itertools.count(1)

    def deliver(offset: int, blob: Bytes) -> None:
        backend.write(backend.cache_address + offset, blob)
        if spec.name == PRIMARY and ((done := next(counter)) % _PROGRESS_EXPERTS == 0 or done == experts):
            total = workspace.cache_bytes
            channel.send(SUPERVISOR, messages.Progress("Loading experts", total * done // experts, total))

    files.read_all(offsets, deliver)
    channel.send(PLANNER, messages.CacheFilled())
    _finish_loading(memory, files, channel)
    return workspace


def _pin_arena(pinned: pinning.PinnedMemory, arena: Bytes, least: int, channel: Channel) -> int:
    pinned_bytes = pinned.pin_start(arena, least)
    if pinned_bytes < arena.nbytes and pinned.refusal:
        text = (
            f"only {size(pinned_bytes)} of the experts' {size(arena.nbytes)} of RAM could be pinned "
            f"({pinned.refusal}), so the rest reach the GPU through a buffer, which is slower; "
            f"{pinning.advice()}"
        )
        channel.send(SUPERVISOR, messages.Notice(text))
    return pinned_bytes


def _finish_loading(memory: MemoryPlan, files: ExpertFiles, channel: Channel) -> None:
    for path in memory.weights.file.files:  # the trunk may lie in a shard without experts
        open_file(memory.weights, path).check_unchanged()
    if memory.arena.complete:
        return
    files.drop_cached_pages()  # of the trunk
    if ngrams := memory.program.ngrams:
        ngrams.limit_page_cache()
    if files.mode == abi.DROPPED_READS and memory.exchange.primary == PRIMARY:
        text = "the model's file system has no direct reads, so experts are read through the page cache"
        channel.send(SUPERVISOR, messages.Notice(text))
