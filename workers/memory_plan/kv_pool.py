"""Sizes the KV: the automatic context, a job's slots and pages, and the pages that have memory of their own.

On a device, the other pages are borrowed from the expert cache while they are in use. So a long context
costs nothing until a conversation fills it.
"""

from typing import NamedTuple

from msgspec.structs import replace

from strata.kernels.abi import MAX_LOGITS_ROWS, PAGE
from strata.kernels.graph.buffer import Region
from strata.kernels.graph.program import Program
from strata.kernels.graph.workspace import Workspace
from strata.workers.memory_plan import vram
from strata.workers.memory_plan.plan import MemoryPlan
from strata.workers.memory_plan.throughput import ThroughputModel

LEAST_RESERVED_PAGES = 2048 // PAGE  # a short chat borrows nothing
_CONTEXT_STEP = 1024
_MARGIN_BYTES = 256 << 20  # the free VRAM may shrink before the worker allocates
_RAM_SHARE = 0.5  # of the spare RAM, for KV that lies there; the prefix cache needs some too
_JOB_SLOTS_CPU = 256  # the CPU is bound by arithmetic well before that
_JOB_ROW_PAGES = 1024 // PAGE  # the pool holds rows of this length in every slot, if the memory allows
_JOB_STATE_SHARE = 1 / 3  # of the devices' memory, for the recurrent state of a job's slots
_JOB_PINNED_SHARE = 0.15  # of memory.pinned
_SLOTS_TOLERANCE = 1.1  # slots cannot be given back, so more of them must promise a clear gain
_TYPICAL_ROW_PAGES = 256 // PAGE


class _Room(NamedTuple):
    """A GPU's memory, or the RAM."""

    spare: int  # bytes for more KV; below 0 if it has too much
    context_bytes: int  # what the context takes there
    page_bytes: int


def with_job_slots(memory: MemoryPlan, device_bytes: int) -> MemoryPlan:
    """A free slot costs next to nothing, so a job gets the most, unless each slot has recurrent state."""
    run, program = memory.run, memory.program
    slots = MAX_LOGITS_ROWS if run.device and run.device.is_gpu else _JOB_SLOTS_CPU
    if run.pinned_bytes:  # each logits row has a line of biases in pinned RAM
        slots = min(slots, max(1, int(_JOB_PINNED_SHARE * run.pinned_bytes) // (4 * program.vocabulary)))
    if state_bytes := program.state_bytes:
        slots = max(1, min(slots, int(_JOB_STATE_SHARE * device_bytes) // state_bytes))
        if run.device and run.device.is_gpu:
            slots = _best_slots(memory, device_bytes, slots)
    return memory.replan(replace(run, slots=max(slots, run.slots)))


def with_longest_context(memory: MemoryPlan, ram_bytes: int, least: int) -> MemoryPlan:
    """Lowers the context until its KV fits, but not below `least`."""
    while memory.run.context > least:
        context = memory.run.context
        excess = max(-room.spare / room.context_bytes for room in _rooms(memory, ram_bytes))
        if excess <= 0:
            break
        shorter = int(context * (1 - excess) - 1) // _CONTEXT_STEP * _CONTEXT_STEP
        memory = memory.replan(replace(memory.run, context=max(shorter, least)))
    return memory


def with_pool(memory: MemoryPlan, ram_bytes: int) -> MemoryPlan:
    """Gives a job's rows more pages than one context has, and decides how many pages are reserved."""
    run, pages = memory.run, memory.program.limits.pages
    if run.batch_job and not run.kv_resident:
        wanted = run.slots * min(-(-run.context // PAGE), _JOB_ROW_PAGES)
        fitting = min(room.spare // max(room.page_bytes, 1) for room in _rooms(memory, ram_bytes))
        pages = max(pages, min(wanted, pages + fitting))
    reserved = run.reserved_pages and min(
        _reservable_pages(stage, run.reserved_pages) for stage in memory.stages
    )
    if (pages, reserved) == (memory.program.limits.pages, run.reserved_pages):
        return memory
    return memory.replan(replace(run, kv_pages=pages, reserved_pages=reserved))


def _best_slots(memory: MemoryPlan, device_bytes: int, most: int) -> int:
    """For a GPU, if the slots' state and the KV of short rows come out of the expert cache."""
    program = memory.program
    room = (
        device_bytes - program.sizes[Region.WEIGHTS] - program.scratch_bytes(program.limits.planned_rows, 1)
    )
    slot_bytes = program.state_bytes + _TYPICAL_ROW_PAGES * program.page_bytes
    most = max(1, min(most, (room - _least_cache_bytes(program)) // slot_bytes))
    asked = memory.asked_cache_bytes or room
    return ThroughputModel(program).best_count(
        most, lambda count: min(asked, room - count * slot_bytes), _SLOTS_TOLERANCE
    )


def _least_cache_bytes(program: Program) -> int:
    """A prefill streams the next layer's experts in while it uses this layer's, so both need room."""
    experts = program.experts
    return min(2 * experts.experts * experts.largest_blob, experts.total_bytes // 16)


def _reservable_pages(stage: MemoryPlan, least: int) -> int:
    """VRAM that the expert cache has no use for goes to the KV."""
    device, program = stage.run.device, stage.program
    if device is None or device.free_bytes is None:
        return least
    asked = stage.asked_cache_bytes
    workspace = Workspace(program, program.experts.total_bytes if asked is None else asked)
    spare = vram.room(device, device.free_bytes) - stage.device_bytes(workspace.cache_bytes) - _MARGIN_BYTES
    own_pages = workspace.own_pages if workspace.holds_kv else program.limits.pages
    return max(least, own_pages + spare * program.limits.pages // stage.context_bytes)


def _rooms(memory: MemoryPlan, ram_bytes: int) -> list[_Room]:
    rooms = []
    for stage in memory.stages:
        if (device := stage.run.device) and device.free_bytes is not None:
            needed = stage.device_bytes(0) + _least_cache_bytes(stage.program)
            spare = vram.room(device, device.free_bytes) - needed
            rooms.append(_Room(spare, stage.context_bytes, stage.program.page_bytes))
    needs = memory.ram
    if kv_bytes := needs.get("KV", 0) + needs.get("paged KV", 0):
        allowed = int(_RAM_SHARE * (ram_bytes - sum(needs.values()) + kv_bytes))
        rooms.append(_Room(allowed - kv_bytes, kv_bytes, memory.program.page_bytes))
    return rooms or [_Room(0, 1, 1)]  # a GPU whose free memory is not known
