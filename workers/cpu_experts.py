"""The CPU worker: it loads every expert into the arena, and then computes the primary's misses."""

from strata.kernels.cpu.backend import describe
from strata.kernels.cpu.miss_server import MissServer
from strata.model.expert_loader import load_experts
from strata.shm import segment
from strata.shm.segment import Bytes
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.memory_plan import ARENA, MemoryPlan, plan_memory
from strata.workers.specs import CPU_EXPERTS, SUPERVISOR, WorkerSpec


def run(spec: WorkerSpec, channel: Channel) -> None:
    memory = plan_memory(spec.run)
    arena = segment.attach(spec.segments[ARENA])
    segment.fill_with_huge_pages(arena, spec.run.threads + 1)
    for device in spec.run.devices:
        channel.send(device.name, messages.ArenaAllocated())
    load_arena(memory, arena, channel)
    for device in spec.run.devices:
        channel.send(device.name, messages.ExpertsLoaded())
    stages = [(stage.open_exchange(spec), stage.part_of(arena)) for stage in memory.stages]
    server = MissServer(stages, spec.run.isa, spec.run.threads)
    channel.send(
        SUPERVISOR, messages.Ready(CPU_EXPERTS, f"misses on the {describe(spec.run.isa, spec.run.threads)}")
    )
    while not isinstance(channel.receive(0), messages.Stop):
        server.serve()


def load_arena(memory: MemoryPlan, arena: Bytes, channel: Channel) -> None:
    layout = memory.program.experts

    def report(done: int) -> None:
        channel.send(SUPERVISOR, messages.Progress("Loading experts", done, layout.total_bytes))

    load_experts(memory.weights, layout, arena, memory.run.threads + 1, report)
