"""The size of everything that a run allocates. The checks and the allocations both take it from here."""

from dataclasses import dataclass

from strata.kernels import native
from strata.kernels.abi import PAGE
from strata.kernels.exchange import Exchange, ExchangeLayout
from strata.kernels.program import Limits, Program, Region
from strata.kernels.workspace import Workspace
from strata.model.architectures import trace_model
from strata.model.gguf_file import GgufFile
from strata.model.weights import Weights
from strata.shm import segment
from strata.workers.specs import RunSpec, WorkerSpec

ARENA, EXCHANGE = "arena", "exchange"

_PROCESS_BYTES = 100 << 20  # an interpreter with its libraries


@dataclass(frozen=True)
class MemoryPlan:
    run: RunSpec
    program: Program
    weights: Weights
    exchange: ExchangeLayout

    @property
    def segments(self) -> dict[str, int]:
        if self.run.device is None:
            return {}
        return {ARENA: self.program.experts.total_bytes, EXCHANGE: self.exchange.total_bytes}

    def device_needs(self, cache_bytes: int) -> dict[str, int]:
        """All that the primary holds on its device. Alone, it has the arena in place of a cache."""
        sizes, workspace = self.program.sizes, Workspace(self.program, cache_bytes)
        return {
            "trunk": sizes[Region.WEIGHTS],
            "KV": sizes[Region.PAGES] + sizes[Region.TABLES],
            "buffers": workspace.total_bytes - cache_bytes,
            "expert cache": cache_bytes if self.run.device else 0,
        }

    @property
    def asked_cache_bytes(self) -> int | None:
        """None if the expert cache is to take whatever the device has free."""
        device, total = self.run.device, self.program.experts.total_bytes
        if device is None:
            return total
        if device.cache_fraction is not None:
            return int(device.cache_fraction * total)
        if device.cache_bytes is not None:
            return min(device.cache_bytes, total)
        return None if device.backend == "cuda" else total

    @property
    def ram(self) -> dict[str, int]:
        needs = {
            "experts": self.program.experts.total_bytes,
            "embedding": self.program.sizes[Region.HOST_WEIGHTS],
            "processes": len(self.run.workers) * _PROCESS_BYTES + self.exchange.total_bytes,
        }
        if self.run.device:
            needs["processes"] += self.exchange.activated_bytes
        if self.run.device is None or self.run.device.backend == "cpu":
            needs |= self.device_needs(self.asked_cache_bytes or 0)
        return {item: size for item, size in needs.items() if size}

    def open_exchange(self, spec: WorkerSpec) -> Exchange:
        shared = spec.segments.get(EXCHANGE)
        memory = segment.private(self.exchange.total_bytes) if shared is None else segment.attach(shared)
        return Exchange(self.exchange, memory, self.run.spin, self.run.patience_s)


def plan_memory(run: RunSpec) -> MemoryPlan:
    """Refuses a model that cannot run, from its header alone."""
    native.choose_isa(run.isa)
    # The requests share one context's worth of pages, and each may leave its last page part empty.
    pages = -(-run.context // PAGE) + run.slots
    limits = Limits(run.chunk, run.context, run.slots, pages, run.int8_kv)
    program, weights = trace_model(GgufFile(run.model_path), limits)
    return MemoryPlan(run, program, weights, ExchangeLayout(program.experts, run.chunk, run.device is None))
