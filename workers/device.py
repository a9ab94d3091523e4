"""Starts the device of the primary or of a stage, with its weights and its expert cache."""

from strata.kernels.graph.workspace import Workspace
from strata.kernels.runtime.backend import Backend
from strata.kernels.runtime.handoff import Handoff
from strata.workers import messages
from strata.workers.backends import BACKENDS
from strata.workers.channel import Channel
from strata.workers.expert_setup import start_alone, start_device
from strata.workers.local_runner import LocalRunner
from strata.workers.memory_plan import MemoryPlan, vram
from strata.workers.specs import WorkerSpec


def open_device(
    memory: MemoryPlan, spec: WorkerSpec, channel: Channel, before: Handoff | None = None
) -> LocalRunner | None:
    """None if the run is stopped first."""
    kind = BACKENDS[memory.run.device.backend if memory.run.device else "cpu"]
    backend, exchange = kind.open_backend(memory.program, memory.run), memory.open_exchange(spec)
    vram.check(memory, backend.free_bytes(), backend.description)
    if spec.run.device is None:
        workspace = start_alone(backend, exchange, memory, channel)
    elif (started := start_device(backend, exchange, memory, spec, channel)) is None:
        return None
    else:
        workspace = started
    for helper in memory.run.device.helpers if memory.run.device else ():
        if helper.role == "peer":
            channel.send(helper.name, _open_to_peers(backend, workspace))
    if before:
        backend.pinned.try_pin(before.memory)
    return LocalRunner(backend, exchange, memory, workspace.cache_bytes, before)


def _open_to_peers(backend: Backend, workspace: Workspace) -> messages.PeerAccess:
    try:
        return messages.PeerAccess(backend.export_workspace(), workspace.cache_start)
    except OSError as error:
        return messages.PeerAccess(problem=str(error))
