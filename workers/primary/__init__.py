"""The primary worker: it holds the trunk and the requests' state, and runs the steps. Start at core.py."""

from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.memory_plan import plan_memory
from strata.workers.planner import history
from strata.workers.primary.core import EngineCore
from strata.workers.primary.pipeline_runner import open_runner
from strata.workers.specs import PRIMARY, SUPERVISOR, WorkerSpec

_PAUSE_S = 0.01  # before background work starts, since the next request often follows at once


def run(spec: WorkerSpec, channel: Channel) -> None:
    memory = plan_memory(spec.run)
    runner = open_runner(memory, spec, channel)
    if runner is None:
        return
    core = EngineCore(runner, spec.run, channel)
    channel.send(SUPERVISOR, messages.Ready(PRIMARY, runner.description))
    wait_s: float | None = 0
    has_paused = False
    while not isinstance(message := channel.receive(wait_s), messages.Stop):
        if message:
            core.handle(message)
        if message or core.step():
            wait_s, has_paused = 0, False
        elif has_paused and core.prefixes.has_background_work:
            core.prefixes.do_background_work()
            wait_s = 0
        else:
            must_wake = core.prefixes.has_background_work or core.is_preparing
            wait_s, has_paused = _PAUSE_S if must_wake else None, True
    runner.drain()  # or the stages would wait to hand on their rows
    if spec.run.device is None:  # it is then its own planner
        history.save(memory, [runner.exchanges[0].own_planner])
