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
from strata.workers.device import Device, open_device
from strata.workers.memory_plan import plan_memory
from strata.workers.specs import SUPERVISOR, WorkerSpec


def run(spec: WorkerSpec, channel: Channel) -> None:
    memory = plan_memory(spec.run)
    number = [stage.exchange.primary for stage in memory.stages].index(spec.name)
    own, before = memory.open_handoff(spec, number), memory.open_handoff(spec, number - 1) if number else None
    device = open_device(memory.stages[number], spec, channel, before)
    if device is None:
        return
    device.backend.pin(own.memory)
    device.by_expert, own.cache_bytes[0] = own.by_expert, device.cache_bytes
    channel.send(SUPERVISOR, messages.Ready(spec.name, device.description))

    poll_until = 0.0
    while not isinstance(
        message := channel.receive(0 if time.monotonic() < poll_until else None), messages.Stop
    ):
        match message:
            case None:
                continue
            case messages.StagePass():
                _run_pass(device, message, own)
            case messages.StageCall():
                _obey(device.backend, message, own)
        poll_until = time.monotonic() + spec.run.spin * SPIN_NS / 1e9


def _run_pass(device: Device, order: messages.StagePass, handoff: Handoff) -> None:
    batch, kind = device.backend.batch, Pass(order.kind)
    batch.memory[: len(order.batch)] = np.frombuffer(order.batch, np.uint8)
    batch.earlier.ravel()[: len(order.earlier) // 4] = np.frombuffer(order.earlier, np.int32)
    device.launch(kind, order.rows, 0, order.runs, order.advance)
    tally = device.open_tally(order.rows) if kind is Pass.STEP else None
    device.wait()
    if tally:
        device.tally()
        handoff.give(device.backend, tally, device.record)


def _obey(backend: Backend, call: messages.StageCall, handoff: Handoff) -> None:
    payload, program = handoff.payload, backend.program
    match call.method, call.numbers:
        case "write_page_table", [slot, *places]:
            return backend.write_page_table(slot, places)
        case "copy_page", [target, source]:
            return backend.copy_page(target, source)
        case "read_page", [place]:
            backend.read_page(place, payload[: program.page_bytes])
        case "write_page", [place]:
            backend.write_page(place, payload[: program.page_bytes])
        case "read_state", [slot]:
            backend.read_state(slot, payload[: program.state_bytes])
        case "write_state", [slot]:
            backend.write_state(slot, payload[: program.state_bytes])
        case "digests", [slot, positions, *places]:
            encoded = msgspec.msgpack.encode(backend.digests(slot, places, positions))
            payload[: 4 + len(encoded)] = np.frombuffer(len(encoded).to_bytes(4) + encoded, np.uint8)
    handoff.answered.ring()
