"""The primary's stepper on the CPU, inside the test's own process, so that a test decides every step."""

from types import SimpleNamespace

from strata.workers import messages as mail
from strata.workers.device import open_device
from strata.workers.memory_plan import plan_memory
from strata.workers.primary.cache.prefix import Prefixes
from strata.workers.primary.core import Stepper
from strata.workers.specs import PRIMARY, RunSpec, WorkerSpec


def local_stepper(model, mails, slots=1, **values):
    """All that it sends is appended to `mails`."""
    run = RunSpec(model_path=str(model), slots=slots, threads=1, spin=False, **values)
    spec = WorkerSpec(name=PRIMARY, run=run, run_id="", supervisor_pid=0, segments={})
    post = SimpleNamespace(send=lambda _, message: mails.append(message))
    device = open_device(plan_memory(run), spec, post)
    return Stepper(device, Prefixes(device.backend, run.parked_bytes), run, post)


def drained(mails):
    while mails:
        yield mails.pop(0)


def answer(stepper, mails, start):
    """The request's tokens and state hash."""
    stepper.handle(start)
    while stepper.step() or stepper.is_preparing:
        pass
    tokens = [each.token for each in drained(mails) if isinstance(each, mail.Token)]
    stepper.handle(mail.End(start.request, len(tokens), state_hash=True))
    return tokens, mails.pop().state_hash
