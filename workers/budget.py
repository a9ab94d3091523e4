"""The size of everything that a run allocates. The checks and the allocations both take it from here."""

from dataclasses import dataclass, replace

from strata.kernels import native
from strata.kernels.abi import PAGE
from strata.kernels.exchange import Exchange, ExchangeLayout
from strata.kernels.experts import ExpertLayout
from strata.kernels.program import Limits, Pass, Program, Region
from strata.kernels.workspace import Workspace
from strata.model.architectures import trace_model
from strata.model.gguf_file import GgufFile
from strata.model.weights import Weights
from strata.shm import segment
from strata.shm.errors import InputError
from strata.shm.segment import Bytes
from strata.workers.specs import DeviceSpec, RunSpec, WorkerSpec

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
        return device.asked_bytes(total) if device else total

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
        for helper in self.run.device.helpers if self.run.device else ():
            if helper.backend == "cpu":
                cache_bytes = helper.asked_bytes(self.program.experts.total_bytes) or 0
                needs[helper.name] = cache_bytes + self.exchange.activated_bytes
        return {item: size for item, size in needs.items() if size}

    @property
    def trunk_experts(self) -> ExpertLayout:
        """Without an MTP layer, which counts in no statistics and no profile."""
        experts = self.program.experts
        return replace(experts, shapes=experts.shapes[: len(self.program.expert_layers())])

    @property
    def stages(self) -> list["MemoryPlan"]:
        return [self]

    @property
    def layers(self) -> range:
        return range(self.program.experts.layers)

    def part_of(self, arena: Bytes) -> Bytes:
        return arena

    def open_exchange(self, spec: WorkerSpec) -> Exchange:
        shared = spec.segments.get(EXCHANGE)
        memory = segment.private(self.exchange.total_bytes) if shared is None else segment.attach(shared)
        return Exchange(self.exchange, memory, self.run.spin, self.run.patience_s)


def plan_memory(run: RunSpec) -> MemoryPlan:
    """Refuses a model that cannot run, from its header alone."""
    native.choose_isa(run.isa)
    # The requests share one context's worth of pages, and each may leave its last page part empty.
    pages = -(-run.context // PAGE) + run.slots
    mtp = run.window > 1 and run.drafter != "suffix"
    limits = Limits(run.chunk, run.context, run.slots, pages, run.int8_kv, mtp)
    program, weights = trace_model(GgufFile(run.model_path, mtp=run.mtp_path), limits)
    if mtp and run.drafter == "mtp" and Pass.FOLLOW not in program.passes:
        raise InputError(
            'speculation.drafter is "mtp", but the model has no MTP layer; name one in model.mtp'
        )
    return MemoryPlan(run, program, weights, _lay_out_exchange(program, run.device))


def _lay_out_exchange(program: Program, device: DeviceSpec | None) -> ExchangeLayout:
    if device is None:
        return ExchangeLayout(program.experts, program.limits.rows, alone=True)
    names = tuple(helper.name for helper in device.helpers)
    peers = sum(helper.role == "peer" for helper in device.helpers)
    return ExchangeLayout(program.experts, program.limits.rows, False, device.name, names, peers)
