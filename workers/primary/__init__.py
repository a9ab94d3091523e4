"""The primary: it holds the trunk and the state, and takes the steps."""

from strata.workers import messages as mail
from strata.workers.channel import Post
from strata.workers.memory_plan import plan_memory
from strata.workers.primary.cache.prefix import Prefixes
from strata.workers.primary.core import Stepper
from strata.workers.primary.pipeline_runner import open_runner
from strata.workers.specs import PRIMARY, SUPERVISOR, WorkerSpec

_MOMENT_S = 0.01


def run(spec: WorkerSpec, post: Post) -> None:
    device = open_runner(plan_memory(spec.run), spec, post)
    if device is None:
        return
    prefixes = Prefixes(device.backend, spec.run.parked_bytes)
    stepper = Stepper(device, prefixes, spec.run, post)
    post.send(SUPERVISOR, mail.Ready(PRIMARY, device.description))
    wait_s: float | None = 0
    quiet = False  # nothing has happened for a moment
    while not isinstance(message := post.receive(wait_s), mail.Stop):
        if message:
            stepper.handle(message)
        if message or stepper.step():
            wait_s, quiet = 0, False
        elif quiet and prefixes.has_chores:
            prefixes.do_chore()
            wait_s = 0
        else:
            wait_s, quiet = _MOMENT_S if prefixes.has_chores or stepper.is_preparing else None, True
    device.drain()  # or the stages would wait to hand on their rows
