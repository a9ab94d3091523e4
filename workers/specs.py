"""What a worker is told at its start: the configuration, resolved to plain values."""

from typing import Literal

from msgspec import Struct

from strata.workers.backends import BACKENDS, BackendName

ROUTER, PLANNER, CPU_EXPERTS, PRIMARY, SUPERVISOR = "router", "planner", "cpu", "primary", "supervisor"


class DeviceSpec(Struct, frozen=True, kw_only=True):
    backend: BackendName
    role: Literal["primary", "helper", "peer", "stage"] = "primary"
    name: str = PRIMARY  # of its worker: "primary", or the role and its number in the config
    index: int = 0  # CUDA's ordinal
    threads: int = 1  # of a `cpu` backend
    free_bytes: int | None = None  # of a GPU, before the run
    total_bytes: int | None = None
    reserve_bytes: int = 0  # of a GPU's memory, left to other programs
    bandwidth: int = 0  # of a GPU's memory, in bytes a second
    # The expert cache. With neither size, it takes the memory that is free.
    cache_bytes: int | None = None
    cache_fraction: float | None = None  # of all experts' bytes
    helpers: tuple["DeviceSpec", ...] = ()  # of the primary or a stage, peers included
    stages: tuple["DeviceSpec", ...] = ()  # of the primary: those that run the layers before its own
    layers: int | None = None  # how many it runs, with stages

    @property
    def is_gpu(self) -> bool:
        return BACKENDS[self.backend].is_gpu

    @property
    def team(self) -> tuple["DeviceSpec", ...]:
        """Itself, and all the devices that work for it."""
        return (self, *self.helpers, *(each for stage in self.stages for each in stage.team))

    def asked_bytes(self, total: int) -> int | None:
        """Its cache for experts of this total size, or None if that is to take whatever is free."""
        if self.cache_fraction is not None:
            return int(self.cache_fraction * total)
        if self.cache_bytes is not None:
            return min(self.cache_bytes, total)
        return None if self.is_gpu else total


class RunSpec(Struct, frozen=True, kw_only=True):
    model_path: str  # a GGUF file, or any shard of one
    mtp_path: str | None = None  # a GGUF file with an MTP layer for it
    # The model's files by path, which the supervisor opened and every worker is sent. See `open_model`.
    descriptors: dict[str, int] = {}
    context: int
    chunk: int  # the most rows in a batch
    slots: int  # the most requests in flight
    threads: int  # of the CPU worker
    spin: bool  # whether every polling thread has a core of its own
    guests: int = 0  # threads that work with the CPU worker's: the planner's, and then the primary's
    adaptive_chunk: bool = False  # whether measured step times may choose batches narrower than `chunk`
    long_chunk: int = (
        0  # a long prompt's batches may exceed `chunk` up to this, while the cache can lend to them
    )
    batch_job: bool = False  # whether throughput counts, rather than each request's latency
    kv_pages: int = 0  # the most that all requests hold together, if that is more than one context's
    reserved_pages: int | None = None  # those that are always open, None for all; `fit` may raise it
    int8_kv: bool = False
    kv_resident: int = 0  # tokens of KV that a GPU keeps; 0 for all
    isa: str = "auto"
    device: DeviceSpec | None = None  # without one, the CPU worker is the primary and there is no planner
    pcie_share: float | None = None  # None: by measured speeds
    route_prior: float = 0.0
    profile: str | None = None  # read at the start if it exists, written at the end
    history: str | None = None  # the folder of what earlier runs of the model learned
    expert_ram_bytes: int | None = None  # the RAM that holds experts; None for all of them
    pinned_bytes: int | None = None  # the most RAM to pin; None for what the driver grants
    offloaded_bytes: int = 0  # the prefix cache's RAM, for KV pages and snapshots
    speculation_rows: int = 1  # a request's next token and its drafts; 1 turns speculation off
    drafter: Literal["auto", "suffix", "mtp"] = "suffix"  # "auto": both, where the model has an MTP layer
    min_p: float = 0.0  # the least chance of acceptance for which a draft is tried
    patience_s: float = 60.0  # the longest that one worker waits for another inside a step
    recorded: bool = False  # whether the exchanges keep spans and phases, for a report

    @property
    def devices(self) -> tuple[DeviceSpec, ...]:
        return self.device.team if self.device else ()

    @property
    def stages(self) -> tuple[DeviceSpec, ...]:
        """The devices that run layers, in the order of those layers. The primary is the last."""
        return (*self.device.stages, self.device) if self.device else ()

    @property
    def workers(self) -> tuple[str, ...]:
        if self.device is None:
            return (ROUTER, PRIMARY)
        return (ROUTER, *(device.name for device in self.devices), PLANNER, CPU_EXPERTS)


class WorkerSpec(Struct, frozen=True, kw_only=True):
    name: str
    run: RunSpec
    run_id: str  # names this run's sockets
    segments: dict[str, int]  # descriptors, one for each of MemoryPlan.segments
