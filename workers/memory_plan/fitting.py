"""Chooses the sizes that the config leaves to "auto", and refuses a run that cannot fit."""

from dataclasses import dataclass

from msgspec.structs import replace

from strata.shm.errors import InputError
from strata.shm.sizes import size
from strata.workers.memory_plan import kv_pool, vram
from strata.workers.memory_plan.layer_split import split_layers
from strata.workers.memory_plan.plan import MemoryPlan
from strata.workers.specs import RunSpec

AGENT_CONTEXT = 32768  # a coding agent's first prompt alone can have 20,000 tokens
_SMALLEST_CONTEXT = 4096
_USEFUL_CHUNK = 256  # below it prefill is slow, so the context shrinks first
_SMALLEST_CHUNK = 16  # smaller batches need no less memory
_LEAST_PINNED_CHUNK = 512  # its buffers are pinned even if they exceed memory.pinned
_STATE_SHARE = 0.05  # of the devices' memory, for the slots' recurrent state; experts make more of the rest


@dataclass(frozen=True)
class Automatic:
    """What `fit` may change. For a size, the RunSpec holds the ceiling. The chunk has `adaptive_chunk`."""

    context: bool = False
    slots: bool = False
    roles: bool = False  # of the GPUs besides the primary


def fit(largest: MemoryPlan, ram_bytes: int, auto: Automatic) -> MemoryPlan:
    """Shrinks the plan. If nothing fits, the plan is the smallest, and `check_fit` names what it needs.

    With automatic roles, helpers are dropped if the primary can hold every expert. They become stages
    if it cannot even hold the trunk.
    """
    memory = _shrink(largest, ram_bytes, auto)
    if not (auto.roles and (primary := largest.run.device) and primary.helpers):
        return memory
    if vram.fits(memory, memory.program.experts.total_bytes):
        return memory.replan(replace(memory.run, device=replace(primary, helpers=())))
    if vram.fits(memory, 0):
        return memory
    stages = _as_stages(largest.run, len(memory.program.expert_layers()))
    return _shrink(largest.replan(stages), ram_bytes, auto)


def check_fit(memory: MemoryPlan, ram_bytes: int, ram_advice: str = "") -> None:
    for stage in memory.stages:
        if device := stage.run.device:
            vram.check(stage, device.free_bytes, f"GPU {device.index}")
    needs = memory.ram
    if (total := sum(needs.values())) > ram_bytes:
        items = ", ".join(f"{item} {size(count)}" for item, count in needs.items())
        raise InputError(
            f"the run needs {size(total)} of RAM ({items}), but {size(ram_bytes)} is available; "
            f"free some, or use a smaller quantization, model.context or job.slots{ram_advice}",
            "out_of_memory",
        )


def _as_stages(run: RunSpec, layers: int) -> RunSpec:
    """The cards are ordered by their size, which unlike their free memory is the same in every run."""
    assert run.device
    first, *others = sorted(run.devices, key=lambda device: (-(device.total_bytes or 0), device.index))
    stages = tuple(
        replace(device, role="stage", name=f"stage{number}", helpers=())
        for number, device in enumerate(others[: layers - 1], 1)
    )
    return replace(
        run, device=replace(first, role="primary", name=run.device.name, helpers=(), stages=stages)
    )


def _shrink(memory: MemoryPlan, ram_bytes: int, auto: Automatic) -> MemoryPlan:
    run = memory.run
    if len(run.stages) > 1:
        memory = _with_split(memory, ram_bytes, auto)
    device_bytes = sum(each.free_bytes or 0 for each in run.stages) or ram_bytes
    memory = _within_state_share(memory, device_bytes, auto)
    while run.adaptive_chunk and memory.run.chunk > _LEAST_PINNED_CHUNK and _exceeds_quota(memory):
        memory = memory.replan(replace(memory.run, chunk=_power_of_two_below(memory.run.chunk)))
    least_slots = memory.run.slots
    if auto.slots and run.batch_job:
        memory = kv_pool.with_job_slots(memory, device_bytes)
    if auto.context:
        memory = kv_pool.with_longest_context(memory, ram_bytes, AGENT_CONTEXT)
    steps = (
        ("slots", auto.slots, least_slots),
        ("chunk", run.adaptive_chunk, _USEFUL_CHUNK),
        ("context", auto.context, _SMALLEST_CONTEXT),
        ("chunk", run.adaptive_chunk, _SMALLEST_CHUNK),
    )
    for key, is_automatic, least in steps:
        while is_automatic and (value := getattr(memory.run, key)) > least and not _fits(memory, ram_bytes):
            memory = memory.replan(replace(memory.run, **{key: _power_of_two_below(value)}))
    memory = kv_pool.with_pool(memory, ram_bytes)
    if len(run.stages) > 1:  # stages work on several chunks at once, so one chunk cannot be timed
        memory = memory.with_run(replace(memory.run, adaptive_chunk=False))
    return memory


def _with_split(memory: MemoryPlan, ram_bytes: int, auto: Automatic) -> MemoryPlan:
    """Different cards round differently, so the split must not depend on what varies between runs."""
    run = memory.run
    assert run.device
    context = min(run.context, AGENT_CONTEXT) if auto.context else run.context
    nominal = memory.replan(replace(run, context=context, chunk=min(run.chunk, context), batch_job=False))
    nominal = _within_state_share(
        nominal, sum(each.total_bytes or 0 for each in run.stages) or ram_bytes, auto
    )
    return memory.replan(replace(run, device=split_layers(run.device, nominal.program)))


def _within_state_share(memory: MemoryPlan, device_bytes: int, auto: Automatic) -> MemoryPlan:
    if auto.slots and (state_bytes := memory.program.state_bytes):
        slots = max(1, int(_STATE_SHARE * device_bytes) // state_bytes)
        if slots < memory.run.slots:
            return memory.replan(replace(memory.run, slots=slots))
    return memory


def _fits(memory: MemoryPlan, ram_bytes: int) -> bool:
    devices_fit = all(vram.fits(stage, stage.asked_cache_bytes or 0) for stage in memory.stages)
    return devices_fit and sum(memory.ram.values()) <= ram_bytes


def _exceeds_quota(memory: MemoryPlan) -> bool:
    return any(
        device.is_gpu and stage.least_pinned_bytes > quota
        for stage in memory.stages
        if (device := stage.run.device) and (quota := stage.run.pinned_bytes) is not None
    )


def _power_of_two_below(value: int) -> int:
    return 1 << (value - 1).bit_length() - 1
