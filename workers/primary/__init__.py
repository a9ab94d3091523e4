"""The primary: it holds the trunk and the state, and takes the steps."""

from strata.workers import messages as mail
from strata.workers.budget import plan_memory
from strata.workers.post import Post
from strata.workers.primary.device import open_device
from strata.workers.primary.stepper import Stepper
from strata.workers.specs import PRIMARY, SUPERVISOR, WorkerSpec


def run(spec: WorkerSpec, post: Post) -> None:
    device = open_device(plan_memory(spec.run), spec, post)
    if device is None:
        return
    stepper = Stepper(device, spec.run, post)
    post.send(SUPERVISOR, mail.Ready(PRIMARY, device.description))
    busy = False
    while not isinstance(message := post.receive(0 if busy else None), mail.Stop):
        if message:
            stepper.handle(message)
        busy = message is not None or stepper.step()
