"""The primary's core on the CPU, inside the test's own process, so that a test decides every step."""

from types import SimpleNamespace

from strata.workers import messages
from strata.workers.device import open_device
from strata.workers.memory_plan import plan_memory
from strata.workers.primary.core import EngineCore
from strata.workers.specs import PRIMARY, RunSpec, WorkerSpec


def local_core(model, sent, slots=1, **values):
    """All that it sends is appended to `sent`."""
    run = RunSpec(model_path=str(model), slots=slots, threads=1, spin=False, **values)
    spec = WorkerSpec(name=PRIMARY, run=run, run_id="", segments={})
    channel = SimpleNamespace(send=lambda _, message: sent.append(message))
    device = open_device(plan_memory(run), spec, channel)
    return EngineCore(device, run, channel)


def drained(sent):
    while sent:
        yield sent.pop(0)


def answer(core, sent, start):
    """The request's tokens and state hash."""
    core.handle(start)
    while core.step() or core.is_preparing:
        pass
    tokens = [each.token for each in drained(sent) if isinstance(each, messages.Token)]
    core.handle(messages.End(start.request, len(tokens), state_hash=True))
    return tokens, sent.pop().state_hash
