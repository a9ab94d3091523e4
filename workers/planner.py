"""The planner: it places experts in the primary's cache, and gives every layer's misses to a tier."""

import math

from strata.kernels.workspace import Workspace
from strata.workers import messages as mail
from strata.workers.budget import plan_memory
from strata.workers.placement import Speedometer, start_planner
from strata.workers.post import Post
from strata.workers.profile import read_profile, write_profile
from strata.workers.specs import PLANNER, PRIMARY, SUPERVISOR, WorkerSpec

_IDLE_NS = 100_000_000


def run(spec: WorkerSpec, post: Post) -> None:
    memory = plan_memory(spec.run)
    layout, exchange, profile = memory.program.experts, memory.open_exchange(spec), spec.run.profile
    earlier_uses = read_profile(profile, layout) if profile else None

    offer = post.receive(None)
    if not isinstance(offer, mail.CacheOffer):
        return
    staging_offset = Workspace(memory.program, offer.cache_bytes).staging_offset
    planner = start_planner(layout, offer.cache_bytes, spec.run.pcie_share, earlier_uses, staging_offset)
    if not offer.can_fetch:
        planner.policy.pcie_share, planner.policy.fill_margin = 0, math.inf
    post.send(PRIMARY, mail.Placement(planner.offsets.tolist()))
    post.send(SUPERVISOR, mail.Ready(PLANNER))

    speedometer = Speedometer(planner.policy, exchange.counters)
    busy = False
    while busy or not isinstance(post.receive(0), mail.Stop):
        busy = planner.serve(exchange, exchange.spin_ns * busy, _IDLE_NS)
        exchange.check()
        speedometer.update()
    if profile:
        write_profile(profile, layout, planner.uses if earlier_uses is None else planner.uses + earlier_uses)
