"""Shares out the RAM. Experts get what the rest of the run leaves, and those that lack room stay on disk."""

from typing import NamedTuple

from msgspec.structs import replace

from strata.workers.memory_plan import vram
from strata.workers.memory_plan.fitting import AGENT_CONTEXT, Automatic, fit
from strata.workers.memory_plan.plan import MemoryPlan

_DESKTOP_BYTES = 3 << 29  # left to other programs; a cache that the system swaps out is worse than none
_PREFIX_CACHE_BYTES = 8 << 30  # the most that it takes unasked
_SHORT_PREFIX_CACHE_BYTES = 1 << 30  # the same, when experts need the RAM
_SHORT_CHUNK = 4096  # every chunk of a prefill reads all absent experts, so chunks must be large
_LONG_CHUNKS = 4  # a long prompt's batch may hold so many chunks
_LEAST_LAYERS = 2  # of experts in RAM: a prefill uses one while it reads the next


class Asked(NamedTuple):
    """A size from the config. With neither field it is "auto"."""

    size: int | None = None
    share: float | None = None

    def of(self, whole: int) -> int | None:
        return self.size if self.share is None else int(self.share * whole)


def fit_in_ram(
    largest: MemoryPlan, available: int, auto: Automatic, experts: Asked, prefix_cache: Asked
) -> MemoryPlan:
    """`fit`, and then the sizes of the two caches in RAM."""
    budget, total = available - desktop_room(available), largest.program.experts.total_bytes
    if (asked := experts.of(total)) is not None:
        memory = _with_experts(_with_large_chunks(largest) if asked < total else largest, asked)
        # A size from the config uses up the desktop's room before the chunk shrinks, which is far slower.
        needed = _least_others(memory, auto) + min(asked, total)
        memory = fit(memory, min(max(budget, needed), available), auto)
    elif (others := _least_others(largest, auto)) + total + (prefix_cache.size or 0) <= budget:
        memory = fit(largest, budget, auto)
    else:
        return _fit_short(largest, available, others, auto, prefix_cache)
    memory = _with_long_chunks(memory, budget - (prefix_cache.size or 0))
    spare = max(0, budget - sum(memory.ram.values()))
    return _with_prefix_cache(memory, prefix_cache.of(spare), min(spare // 4, _PREFIX_CACHE_BYTES))


def desktop_room(available: int) -> int:
    return max(min(_DESKTOP_BYTES, available // 4), available // 20)


def disk_bytes(memory: MemoryPlan) -> int:
    """The experts that neither RAM nor a GPU will hold. When RAM is short, no expert is in both."""
    total, in_ram = memory.program.experts.total_bytes, memory.run.expert_ram_bytes
    return 0 if in_ram is None else max(total - in_ram - vram.expected_cache_bytes(memory), 0)


def _fit_short(
    largest: MemoryPlan, available: int, others: int, auto: Automatic, prefix_cache: Asked
) -> MemoryPlan:
    budget, layout = available - desktop_room(available), largest.program.experts
    least = min(_LEAST_LAYERS * layout.experts * layout.largest_blob, layout.total_bytes)
    # KV and buffers may grow by a tenth of the RAM. All else goes to the experts.
    memory = _with_large_chunks(_with_experts(largest, least))
    memory = fit(memory, min(budget, others + least + budget // 10), auto)
    spare = max(0, budget - sum(memory.ram.values()))
    memory = _with_prefix_cache(memory, prefix_cache.of(spare), min(spare // 8, _SHORT_PREFIX_CACHE_BYTES))
    # The desktop's room gives way before the run is refused.
    left = min(max(spare - memory.run.offloaded_bytes, 0), available - sum(memory.ram.values()))
    return _with_experts(memory, max(least + left, 0))


def _least_others(largest: MemoryPlan, auto: Automatic) -> int:
    """The RAM for all but the experts, with sizes that are worth more than a few experts in RAM."""
    run = largest.run
    device = run.device and replace(run.device, stages=())  # the layers are not split yet
    context = min(run.context, AGENT_CONTEXT) if auto.context else run.context
    modest = replace(run, context=context, device=device)
    memory = largest if modest == run else largest.replan(modest)
    in_ram = memory.program.experts.total_bytes if run.expert_ram_bytes is None else run.expert_ram_bytes
    return sum(memory.ram.values()) - in_ram


def _with_experts(memory: MemoryPlan, size: int) -> MemoryPlan:
    is_all = size >= memory.program.experts.total_bytes
    return memory.with_run(replace(memory.run, expert_ram_bytes=None if is_all else size))


def _with_large_chunks(memory: MemoryPlan) -> MemoryPlan:
    run = memory.run
    chunk = min(_SHORT_CHUNK, run.context)
    return memory.replan(replace(run, chunk=chunk)) if run.adaptive_chunk and run.chunk < chunk else memory


def _with_long_chunks(memory: MemoryPlan, budget: int) -> MemoryPlan:
    """Lets a long prompt fetch the experts less often. It borrows more of the cache, which RAM must back."""
    run = memory.run
    is_plain = len(run.devices) == 1 and run.expert_ram_bytes is None and run.pinned_bytes is None
    if not (is_plain and run.adaptive_chunk and not run.batch_job and run.chunk < run.context):
        return memory
    longer = memory.replan(replace(run, long_chunk=min(_LONG_CHUNKS * run.chunk, run.context)))
    return longer if sum(longer.ram.values()) <= budget else memory


def _with_prefix_cache(memory: MemoryPlan, asked: int | None, default: int) -> MemoryPlan:
    return memory.with_run(replace(memory.run, offloaded_bytes=default if asked is None else asked))
