"""Shrinks what the config leaves to "auto" until the run fits in memory."""

from msgspec.structs import replace

from strata.workers.budget import MemoryPlan, plan_memory
from strata.workers.specs import RunSpec

_STATE_SHARE = 0.05  # of the device's memory, for the slots' recurrent state; experts make more of the rest
_NARROWEST_CHUNK = 16  # narrower windows need no less memory
_GPU_RESERVE_BYTES = 512 << 20  # what the back end leaves free, and its code


def fit(run: RunSpec, ram_bytes: int, auto_slots: bool = False) -> MemoryPlan:
    """If nothing fits, the plan is the smallest, and the checks that follow name what it needs."""
    memory = plan_memory(run)
    if auto_slots and (state_bytes := memory.program.state_bytes):
        free_bytes = (run.device and run.device.free_bytes) or ram_bytes
        if (slots := max(1, int(_STATE_SHARE * free_bytes) // state_bytes)) < run.slots:
            memory = plan_memory(run := replace(run, slots=slots))
    while run.paced and run.chunk > _NARROWEST_CHUNK and not _fits(memory, ram_bytes):
        run = replace(run, chunk=1 << (run.chunk - 1).bit_length() - 1)
        memory = plan_memory(run)
    return memory


def _fits(memory: MemoryPlan, ram_bytes: int) -> bool:
    if (device := memory.run.device) and device.free_bytes is not None:
        needs = memory.device_needs(memory.asked_cache_bytes or 0)
        if sum(needs.values()) > device.free_bytes - _GPU_RESERVE_BYTES:
            return False
    return sum(memory.ram.values()) <= ram_bytes
