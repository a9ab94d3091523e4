"""The primary: it holds the trunk and the state, and takes the steps."""

from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.memory_plan import plan_memory
from strata.workers.primary.cache.prefix import PrefixCache
from strata.workers.primary.core import EngineCore
from strata.workers.primary.pipeline_runner import open_runner
from strata.workers.specs import PRIMARY, SUPERVISOR, WorkerSpec

_MOMENT_S = 0.01


def run(spec: WorkerSpec, channel: Channel) -> None:
    device = open_runner(plan_memory(spec.run), spec, channel)
    if device is None:
        return
    prefixes = PrefixCache(device.backend, spec.run.offloaded_bytes)
    core = EngineCore(device, prefixes, spec.run, channel)
    channel.send(SUPERVISOR, messages.Ready(PRIMARY, device.description))
    wait_s: float | None = 0
    quiet = False  # nothing has happened for a moment
    while not isinstance(message := channel.receive(wait_s), messages.Stop):
        if message:
            core.handle(message)
        if message or core.step():
            wait_s, quiet = 0, False
        elif quiet and prefixes.has_chores:
            prefixes.do_chore()
            wait_s = 0
        else:
            wait_s, quiet = _MOMENT_S if prefixes.has_chores or core.is_preparing else None, True
    device.drain()  # or the stages would wait to hand on their rows
