"""The planner worker: it decides which experts RAM and the devices hold, and where each miss is computed."""

import numpy as np
from numpy.typing import NDArray

from strata.kernels.cpu.miss_server import PLANNER_GUEST, Guest
from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload.expert_store import ExpertStore
from strata.kernels.offload.planner import Planner, PlanServer
from strata.shm import segment
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.expert_setup import open_store
from strata.workers.memory_plan import ARENA, MemoryPlan, plan_memory
from strata.workers.planner import history
from strata.workers.planner.placement import GPU_PLAN_LATENCY_NS, CostTracker, start_planner
from strata.workers.specs import PLANNER, SUPERVISOR, WorkerSpec

_IDLE_NS = 100_000_000


def run(spec: WorkerSpec, channel: Channel) -> None:
    memory = plan_memory(spec.run)
    uses = history.earlier_uses(memory)
    if (planners := _start_planners(memory, uses, spec, channel)) is None:
        return
    history.restore_costs(memory, planners)
    store = planners[0].store
    guest = Guest(store.exchange, store.arena, spec.run.isa, PLANNER_GUEST) if spec.run.guests else None
    server = PlanServer(planners, guest.native_work if guest else ())
    channel.send(SUPERVISOR, messages.Ready(PLANNER))

    trackers = [CostTracker(planner.policy, planner.store.exchange.counters) for planner in planners]
    busy, spin_ns = False, store.exchange.spin_ns
    while busy or not isinstance(channel.receive(0), messages.Stop):
        busy = server.serve(spin_ns * busy, _IDLE_NS)
        for tracker in trackers:
            tracker.update()
    history.save(memory, planners)


def _start_planners(
    memory: MemoryPlan, uses: NDArray[np.float64], spec: WorkerSpec, channel: Channel
) -> list[Planner] | None:
    """One for each stage, or None if the run is stopped first."""
    by_layer = uses.reshape(memory.program.experts.layers, -1)
    stages = [(stage, by_layer[stage.layers].ravel()) for stage in memory.stages]
    stores: list[ExpertStore] = []
    offers: dict[str, messages.CacheOffer] = {}
    while not stores or len(offers) < len(spec.run.devices):
        match channel.receive(None):
            case messages.ArenaAllocated():
                arena = segment.attach(spec.segments[ARENA])
                stores = [
                    open_store(stage, stage.open_exchange(spec), stage.part_of(arena), own_uses)
                    for stage, own_uses in stages
                ]
                if all(store.layout.complete for store in stores):  # else what the devices hold is left out
                    for store in stores:
                        store.load_in_background()
            case messages.CacheOffer() as offer:
                offers[offer.worker] = offer
            case _:
                return None
    planners = [
        _place(stage, store, offers, own_uses, channel)
        for (stage, own_uses), store in zip(stages, stores, strict=True)
    ]
    # The first token waits for the devices' caches, so those get the disk first.
    if not all(isinstance(channel.receive(None), messages.CacheFilled) for _ in spec.run.devices):
        return None
    for store in stores:
        store.load_in_background()
    return planners


def _place(
    stage: MemoryPlan,
    store: ExpertStore,
    offers: dict[str, messages.CacheOffer],
    uses: NDArray[np.float64],
    channel: Channel,
) -> Planner:
    """Tells a stage and its helpers what their caches start with."""
    own, helpers = offers[stage.exchange.primary], [offers[name] for name in stage.exchange.helpers]
    workspace, limits = Workspace(stage.program, own.cache_bytes), stage.program.limits
    store.set_pinned_bytes(own.pinned_bytes)
    store.set_borrowed_bytes(
        workspace.borrowed_bytes(limits.planned_rows, limits.reserved_pages or limits.pages)
    )
    planner = start_planner(
        store,
        own.cache_bytes,
        stage.run.pcie_share,
        uses,
        workspace.staging_offset,
        [offer.cache_bytes for offer in helpers],
        stage.program.experts.layers - stage.trunk_experts.layers,
    )
    if stage.run.device and stage.run.device.is_gpu:
        planner.policy.plan_latency_ns = GPU_PLAN_LATENCY_NS
    for offer, offsets in zip([own, *helpers], [planner.offsets, *planner.helper_offsets], strict=True):
        channel.send(offer.worker, messages.Placement(offsets.tolist()))
    return planner
