"""The planner: it places experts in the devices' caches, and gives every layer's misses to a tier."""

import math

import numpy as np
from numpy.typing import NDArray

from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload.exchange import Exchange
from strata.kernels.offload.planner import Planner, PlanServer
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.memory_plan import MemoryPlan, plan_memory
from strata.workers.planner.placement import Speedometer, start_planner
from strata.workers.planner.profile import read_profile, write_profile
from strata.workers.specs import PLANNER, SUPERVISOR, WorkerSpec

_IDLE_NS = 100_000_000


def run(spec: WorkerSpec, channel: Channel) -> None:
    memory = plan_memory(spec.run)
    layout, profile = memory.program.experts, spec.run.profile
    uses = read_profile(profile, memory.trunk_experts) if profile else None
    if uses is None:
        uses = np.zeros(layout.layers * layout.experts)
    uses = np.pad(uses, (0, layout.layers * layout.experts - len(uses)), "mean")  # for an MTP layer

    offers: dict[str, messages.CacheOffer] = {}
    while len(offers) < len(spec.run.devices):
        if not isinstance(offer := channel.receive(None), messages.CacheOffer):
            return
        offers[offer.worker] = offer
    stages = []
    for stage in memory.stages:
        exchange = stage.open_exchange(spec)
        own_uses = uses[stage.layers.start * layout.experts : stage.layers.stop * layout.experts]
        stages.append((_place(stage, exchange, offers, own_uses, channel), exchange))
    channel.send(SUPERVISOR, messages.Ready(PLANNER))

    server = PlanServer(stages)
    speedometers = [Speedometer(planner.policy, exchange.counters) for planner, exchange in stages]
    busy, spin_ns = False, stages[0][1].spin_ns
    while busy or not isinstance(channel.receive(0), messages.Stop):
        busy = server.serve(spin_ns * busy, _IDLE_NS)
        for speedometer in speedometers:
            speedometer.update()
    if profile:
        write_profile(
            profile, memory.trunk_experts, uses + np.concatenate([planner.uses for planner, _ in stages])
        )


def _place(
    stage: MemoryPlan,
    exchange: Exchange,
    offers: dict[str, messages.CacheOffer],
    uses: NDArray[np.float64],
    channel: Channel,
) -> Planner:
    """Tells a stage and its helpers what their caches start with."""
    own, helpers = offers[exchange.layout.primary], [offers[name] for name in exchange.layout.helpers]
    planner = start_planner(
        stage.program.experts,
        own.cache_bytes,
        stage.run.pcie_share,
        uses,
        Workspace(stage.program, own.cache_bytes).staging_offset,
        [offer.cache_bytes for offer in helpers],
        exchange.helper_queues,
    )
    if not own.can_fetch:
        planner.policy.pcie_share, planner.policy.fill_margin = 0, math.inf
    if not all(offer.can_fetch for offer in helpers):
        planner.policy.helper_margin = math.inf
    for offer, offsets in zip([own, *helpers], [planner.offsets, *planner.helper_offsets], strict=True):
        channel.send(offer.worker, messages.Placement(offsets.tolist()))
    return planner
