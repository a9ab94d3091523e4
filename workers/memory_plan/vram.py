"""What a GPU has room for. `free` is always what the driver reports, or None for a device that uses RAM."""

import bisect

from strata.shm.errors import InputError
from strata.shm.sizes import size
from strata.workers.memory_plan.plan import MemoryPlan
from strata.workers.specs import DeviceSpec

RUNTIME_BYTES = 256 << 20  # Strata's own kernels and CUDA graphs, and the rounding of allocations
_DESKTOP_RESERVE_BYTES = 1 << 30  # a compositor that finds no VRAM may crash, as it cannot always use RAM
_HEADLESS_RESERVE_BYTES = 128 << 20
_THREAD_BYTES_PER_S = 7e9  # what one thread of a `cpu` device reads
_GPU_BYTES_PER_S = 500e9  # if the driver does not say


def default_reserve(has_desktop: bool) -> int:
    """The VRAM that `device.reserve = "auto"` leaves to other programs."""
    return _DESKTOP_RESERVE_BYTES if has_desktop else _HEADLESS_RESERVE_BYTES


def bandwidth(device: DeviceSpec) -> float:
    """Of the device's memory, in bytes a second. It is never measured, so it is the same in every run."""
    return (device.bandwidth or _GPU_BYTES_PER_S) if device.is_gpu else device.threads * _THREAD_BYTES_PER_S


def room(device: DeviceSpec, free: int) -> int:
    """The bytes that automatic sizes may fill. Sizes that the config fixes may use the reserve too."""
    return free - RUNTIME_BYTES - device.reserve_bytes


def fits(memory: MemoryPlan, cache_bytes: int) -> bool:
    """Whether a primary or stage leaves its reserve free with a cache of this size."""
    if (device := memory.run.device) is None or device.free_bytes is None:
        return True
    return memory.device_bytes(cache_bytes) <= room(device, device.free_bytes)


def check(memory: MemoryPlan, free: int | None, name: str) -> None:
    """Refuses a primary or stage that cannot start."""
    needs = memory.device_needs(memory.asked_cache_bytes or 0) | {"kernels": RUNTIME_BYTES}
    if free is not None and sum(needs.values()) > free:
        items = ", ".join(f"{item} {size(count)}" for item, count in needs.items() if count)
        keys = "expert_cache, " if needs["expert cache"] else ""
        split = ", or set each stage's `layers`" if memory.program.sent or memory.program.received else ""
        raise InputError(
            f"the run needs {size(sum(needs.values()))} on the {name} ({items}), but {size(free)} is free; "
            f"use a smaller {keys}model.context, prefill.chunk or quantization{split}",
            "out_of_memory",
        )


def size_cache(memory: MemoryPlan, free: int | None) -> int:
    """The expert cache of a primary or stage.

    Call it with the trunk loaded and just before allocating, since other programs' use of VRAM changes.
    """
    asked, device = memory.asked_cache_bytes, memory.run.device
    if asked is not None or device is None or free is None:
        return asked or 0
    sizes = range(memory.program.experts.total_bytes + 1)
    return max(bisect.bisect_right(sizes, room(device, free), key=memory.workspace_bytes) - 1, 0)


def expected_cache_bytes(memory: MemoryPlan) -> int:
    """The experts that all GPUs will hold, if what was free before the run stays free."""
    total = 0
    for stage in memory.stages:
        device, experts, held = stage.run.device, stage.program.experts.total_bytes, 0
        if device and device.free_bytes is not None:
            held = size_cache(stage, device.free_bytes - stage.device_bytes(0) + stage.workspace_bytes(0))
        for helper in device.helpers if device else ():
            held += size_helper_cache(helper, experts, helper.free_bytes) if helper.is_gpu else 0
        total += min(held, experts)
    return total


def size_helper_cache(device: DeviceSpec, expert_bytes: int, free: int | None) -> int:
    asked = device.asked_bytes(expert_bytes)
    if free is None:
        return asked or 0
    if asked is None:
        return max(room(device, free), 0)
    if asked + RUNTIME_BYTES > free:
        raise InputError(
            f"{device.name} is to cache {size(asked)} of experts on GPU {device.index}, but "
            f"{size(max(free - RUNTIME_BYTES, 0))} is free; use a smaller expert_cache",
            "out_of_memory",
        )
    return asked
