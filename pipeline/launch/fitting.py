"""Shrinks what the config leaves to "auto" until the run fits in memory."""

from msgspec.structs import replace

from strata.pipeline import display
from strata.pipeline.launch.layer_split import split_layers
from strata.workers.memory_plan import MemoryPlan, plan_memory
from strata.workers.specs import RunSpec

_STATE_SHARE = 0.05  # of the device's memory, for the slots' recurrent state; experts make more of the rest
_NARROWEST_CHUNK = 16  # narrower batches need no less memory
_GPU_RESERVE_BYTES = 512 << 20  # what the back end leaves free, and its code


def fit(run: RunSpec, ram_bytes: int, auto_slots: bool = False, auto_roles: bool = False) -> MemoryPlan:
    """If nothing fits, the plan is the smallest, and the checks that follow name what it needs.

    With `auto_roles`, helpers are dropped if the primary can hold every expert, and become stages if it
    cannot even hold the trunk.
    """
    memory = _shrink(run, ram_bytes, auto_slots)
    if not (auto_roles and (primary := run.device) and primary.helpers):
        return memory
    if _fits_device(memory, memory.program.experts.total_bytes):
        return plan_memory(replace(memory.run, device=replace(primary, helpers=())))
    if _fits_device(memory, 0):
        return memory
    display.say("the trunk does not fit on one GPU, so the layers are split over all of them")
    stages = tuple(
        replace(helper, role="stage", name=f"stage{number}")
        for number, helper in enumerate(primary.helpers, 1)
    )
    stages = stages[: len(memory.program.expert_layers()) - 1]
    return _shrink(replace(run, device=replace(primary, helpers=(), stages=stages)), ram_bytes, auto_slots)


def _shrink(run: RunSpec, ram_bytes: int, auto_slots: bool) -> MemoryPlan:
    memory = plan_memory(run)
    if auto_slots and (state_bytes := memory.program.state_bytes):
        holders = [device for device in run.devices if device.role in ("primary", "stage")]
        free_bytes = sum(device.free_bytes or 0 for device in holders) or ram_bytes
        if (slots := max(1, int(_STATE_SHARE * free_bytes) // state_bytes)) < run.slots:
            memory = plan_memory(run := replace(run, slots=slots))
    if run.device and run.device.stages:
        memory = plan_memory(run := replace(run, device=split_layers(run.device, memory.program, run.isa)))
    while run.adaptive_chunk and run.chunk > _NARROWEST_CHUNK and not _fits(memory, ram_bytes):
        run = replace(run, chunk=1 << (run.chunk - 1).bit_length() - 1)
        memory = plan_memory(run)
    if run.device and run.device.stages:  # a chunk ends behind the core's back, and so cannot be timed
        memory = plan_memory(replace(run, adaptive_chunk=False))
    return memory


def _fits(memory: MemoryPlan, ram_bytes: int) -> bool:
    devices_fit = all(_fits_device(stage, stage.asked_cache_bytes or 0) for stage in memory.stages)
    return devices_fit and sum(memory.ram.values()) <= ram_bytes


def _fits_device(memory: MemoryPlan, cache_bytes: int) -> bool:
    if (device := memory.run.device) is None or device.free_bytes is None:
        return True
    return sum(memory.device_needs(cache_bytes).values()) <= device.free_bytes - _GPU_RESERVE_BYTES
