"""A stage: it runs a range of layers ahead of the primary, with their state and a cache of their experts."""

import time

import msgspec
import numpy as np

from strata.kernels.graph.program import Pass
from strata.kernels.offload.exchange import SPIN_NS
from strata.kernels.runtime.backend import Backend
from strata.kernels.runtime.handoff import Handoff
from strata.workers import messages
from strata.workers.channel import Channel
from strata.workers.device import open_device
from strata.workers.local_runner import LocalRunner
from strata.workers.memory_plan import plan_memory
from strata.workers.specs import SUPERVISOR, WorkerSpec


def run(spec: WorkerSpec, channel: Channel) -> None:
    memory = plan_memory(spec.run)
    number = [stage.exchange.primary for stage in memory.stages].index(spec.name)
    own, before = memory.open_handoff(spec, number), memory.open_handoff(spec, number - 1) if number else None
    runner = open_device(memory.stages[number], spec, channel, before)
    if runner is None:
        return
    runner.backend.pinned.try_pin(own.memory)
    runner.by_expert, own.cache_bytes[0] = own.by_expert, runner.cache_bytes
    channel.send(SUPERVISOR, messages.Ready(spec.name, runner.description))

    poll_until = 0.0
    while True:
        match channel.receive(0 if time.monotonic() < poll_until else None):
            case None:
                continue
            case messages.Stop():
                return
            case messages.StagePass() as order:
                _run_pass(runner, order, own)
            case messages.StageCall() as call:
                _call(runner.backend, call, own)
        poll_until = time.monotonic() + spec.run.spin * SPIN_NS / 1e9


def _run_pass(runner: LocalRunner, order: messages.StagePass, handoff: Handoff) -> None:
    runner.batch.load(order.rows, order.batch)
    if counts := runner.run(Pass(order.kind), order.rows, 0, order.segments, order.advance):
        handoff.give(runner.backend, counts, runner.record)


def _call(backend: Backend, call: messages.StageCall, handoff: Handoff) -> None:
    """Calls a method of Storage. The primary waits for those that use the payload."""
    payload, program = handoff.payload, backend.program
    match call.method, call.numbers:
        case "write_page_table", [slot, *pages]:
            return backend.write_page_table(slot, pages)
        case "resize_kv", [count]:
            return backend.resize_kv(count)
        case "copy_page", [target, source]:
            return backend.copy_page(target, source)
        case "read_page", [page]:
            backend.read_page(page, payload[: program.page_bytes])
        case "write_page", [page]:
            backend.write_page(page, payload[: program.page_bytes])
        case "read_state", [slot]:
            backend.read_state(slot, payload[: program.state_bytes])
        case "write_state", [slot]:
            backend.write_state(slot, payload[: program.state_bytes])
        case "digests", [slot, positions, *pages]:
            encoded = msgspec.msgpack.encode(backend.digests(slot, pages, positions))
            payload[: 4 + len(encoded)] = np.frombuffer(len(encoded).to_bytes(4) + encoded, np.uint8)
    handoff.answered.ring()
