"""The CPU worker: it allocates the arena, and then computes the experts that the planner gives it."""

from strata.kernels.cpu.backend import describe
from strata.kernels.cpu.miss_server import MissServer
from strata.shm import segment
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.memory_plan import ARENA, plan_memory
from strata.workers.specs import CPU_EXPERTS, PLANNER, SUPERVISOR, WorkerSpec


def run(spec: WorkerSpec, channel: Channel) -> None:
    arena = segment.attach(spec.segments[ARENA])
    segment.fill_with_huge_pages(arena, spec.run.threads + 1)
    for name in (PLANNER, *(device.name for device in spec.run.stages)):
        channel.send(name, messages.ArenaAllocated())
    stages = [(stage.open_exchange(spec), stage.part_of(arena)) for stage in plan_memory(spec.run).stages]
    server = MissServer(stages, spec.run.isa, spec.run.threads, spec.run.guests)
    description = describe(spec.run.isa, spec.run.threads + spec.run.guests)
    channel.send(SUPERVISOR, messages.Ready(CPU_EXPERTS, f"misses on the {description}"))
    while not isinstance(channel.receive(0), messages.Stop):
        server.serve()
