"""The size of everything that a run allocates. The checks and the allocations both take it from here."""

from dataclasses import dataclass

from strata.kernels import native
from strata.kernels.abi import PAGE
from strata.kernels.exchange import Exchange, ExchangeLayout
from strata.kernels.program import Limits, Program, Region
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

    @property
    def device_needs(self) -> dict[str, int]:
        """All that the primary holds on its device but the expert cache."""
        sizes = self.program.sizes
        return {
            "trunk": sizes[Region.WEIGHTS],
            "KV": sizes[Region.PAGES] + sizes[Region.PAGE_TABLE],
            "buffers": sizes[Region.SCRATCH] + (self.program.experts.staging_bytes if self.run.device else 0),
        }

    @property
    def asked_cache_bytes(self) -> int | None:
        """None if the expert cache is to take whatever the device has free."""
        device, total = self.run.device, self.program.experts.total_bytes
        if device is None:
            return 0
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
            needs |= self.device_needs | {"expert cache": self.asked_cache_bytes or 0}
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
    program, weights = trace_model(GgufFile(run.model_path), Limits(run.chunk, run.context, run.slots, pages))
    return MemoryPlan(run, program, weights, ExchangeLayout(program.experts, run.chunk, run.device is None))
