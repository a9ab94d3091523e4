"""The size of everything that a run allocates. The checks and the allocations both take it from here."""

from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import structs

from strata.kernels import native
from strata.kernels.abi import MAX_LOGITS_ROWS, PAGE
from strata.kernels.graph.batch import Batch
from strata.kernels.graph.buffer import Region
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.graph.program import Limits, Pass, Program
from strata.kernels.graph.split import stage_program
from strata.kernels.graph.workspace import Workspace
from strata.kernels.offload.arena import READER_BYTES, ArenaLayout
from strata.kernels.offload.exchange import Exchange, ExchangeLayout
from strata.kernels.runtime.handoff import Handoff, HandoffLayout
from strata.model.architectures import trace_model
from strata.model.gguf.reader import GgufFile
from strata.model.weights import Weights
from strata.shm import segment
from strata.shm.errors import InputError
from strata.shm.segment import Bytes
from strata.workers.model_file import open_model
from strata.workers.specs import PRIMARY, DeviceSpec, RunSpec, WorkerSpec

ARENA, EXCHANGE, HANDOFF = "arena", "exchange", "handoff"

_JOB_SPARE_PAGES = 16
_PROCESS_BYTES = 100 << 20  # an interpreter with its libraries


@dataclass(frozen=True)
class MemoryPlan:
    """Of the whole run, or of one of its `stages`."""

    run: RunSpec
    program: Program
    weights: Weights
    exchange: ExchangeLayout
    first_layer: int = 0  # of a stage, counted in the whole model
    arena_start: int = 0

    @property
    def segments(self) -> dict[str, int]:
        if self.run.device is None and not self.run.recorded:
            return {}
        sizes = {f"{EXCHANGE}-{stage.exchange.primary}": stage.exchange.total_bytes for stage in self.stages}
        sizes |= {
            f"{HANDOFF}-{stage.exchange.primary}": stage.handoff.total_bytes for stage in self.stages[:-1]
        }
        return sizes | {ARENA: self.arena_bytes} if self.run.device else sizes

    def replan(self, run: RunSpec) -> "MemoryPlan":
        """The plan of another run of the same model."""
        return plan_memory(run, self.weights.file)

    def with_run(self, run: RunSpec) -> "MemoryPlan":
        """For a change that does not affect the traced program or the devices."""
        return replace(self, run=run)

    def device_needs(self, cache_bytes: int) -> dict[str, int]:
        """All that a primary or stage holds on its device. On the CPU alone, the arena is the cache."""
        sizes, workspace = self.program.sizes, Workspace(self.program, cache_bytes)
        own_kv = workspace.own_pages * self.program.page_bytes  # in the workspace
        return {
            "trunk": sizes[Region.WEIGHTS],
            "KV": own_kv + sizes[Region.TABLES] if workspace.holds_kv else self.kv_bytes,
            **({"recurrent state": sizes[Region.STATES]} if sizes[Region.STATES] else {}),
            **({"what cannot be pinned": unpinned} if (unpinned := sum(self._unpinned.values())) else {}),
            "buffers": workspace.total_bytes - own_kv - cache_bytes,
            "expert cache": cache_bytes if self.run.device else 0,
        }

    def device_bytes(self, cache_bytes: int) -> int:
        return sum(self.device_needs(cache_bytes).values())

    def workspace_bytes(self, cache_bytes: int) -> int:
        """The expert cache with the buffers and any KV pages around it, which are one allocation."""
        return Workspace(self.program, cache_bytes).total_bytes

    @cached_property
    def least_pinned_bytes(self) -> int:
        """What a primary or stage on a GPU cannot do without."""
        program, limits = self.program, self.program.limits
        ngram_bytes = program.ngrams.tiles_bytes(limits.rows) if program.ngrams else 0
        sizes: list[int] = []

        def count(size: int) -> Bytes:
            sizes.append(size)
            return segment.private(size)

        batch = Batch(limits.rows, program.vocabulary, count, limits.logits_rows)
        sizes += [batch.memory.nbytes for kind in program.passes if not kind.has_outputs]  # each has a copy
        return self.exchange.total_bytes + self.arena.bounce_bytes + ngram_bytes + sum(sizes)

    @cached_property
    def _unpinned(self) -> dict[Region, int]:
        """The regions that belong in RAM, but go to the GPU because they would exceed memory.pinned."""
        if not (self.run.device and self.run.device.is_gpu) or self.run.pinned_bytes is None:
            return {}
        room, unpinned = self.run.pinned_bytes - self.least_pinned_bytes, {}
        for region in self.program.host_regions:
            if (size := self.program.sizes[region]) <= room:
                room -= size
            else:
                unpinned[region] = size
        return unpinned

    @property
    def kv_bytes(self) -> int:
        """What grows with the context on the device: the KV, its index, the page table and RoPE's table."""
        sizes = self.program.sizes
        return (sizes[Region.RESIDENT] or sizes[Region.PAGES]) + sizes[Region.INDEX] + sizes[Region.TABLES]

    @property
    def context_bytes(self) -> int:
        """All that is in proportion to the context, wherever it lies."""
        program, rows = self.program, self.program.limits.planned_rows
        return max(self.kv_bytes + program.scratch_bytes(rows) - program.scratch(rows)[1], 1)

    @property
    def asked_cache_bytes(self) -> int | None:
        """None if the expert cache is to take whatever the device has free."""
        device, total = self.run.device, self.program.experts.total_bytes
        return device.asked_bytes(total) if device else total

    @property
    def ram(self) -> dict[str, int]:
        program, is_short = self.program, self.run.expert_ram_bytes is not None
        needs = {
            "experts": self.arena_bytes,
            "embedding": program.sizes[Region.HOST_WEIGHTS],
            "paged KV": program.sizes[Region.PAGES] * (Region.PAGES in program.host_regions),
            "n-gram rows": program.ngrams.page_cache_bytes if program.ngrams and is_short else 0,
            "prefix cache": self.run.offloaded_bytes,
            "processes": len(self.run.workers) * _PROCESS_BYTES
            + self.exchange.total_bytes
            + len(self.stages) * READER_BYTES,
        }
        if self.run.device and self.run.device.is_gpu:  # the logit biases; unpinned, they are barely touched
            needs["processes"] += 4 * self.program.limits.logits_rows * self.program.vocabulary
        needs["processes"] += sum(
            stage.exchange.total_bytes + stage.handoff.total_bytes for stage in self.stages[:-1]
        )
        for stage in self.stages:
            device = stage.run.device
            if device is None or not device.is_gpu:
                for item, size in stage.device_needs(stage.asked_cache_bytes or 0).items():
                    needs[item] = needs.get(item, 0) + size
            for helper in device.helpers if device else ():
                if not helper.is_gpu:
                    cache_bytes = helper.asked_bytes(stage.program.experts.total_bytes) or 0
                    needs[helper.name] = cache_bytes + stage.exchange.activated_bytes
        return {item: size for item, size in needs.items() if size}

    @property
    def trunk_experts(self) -> ExpertLayout:
        """Without an MTP layer, which counts in no statistics and no profile."""
        experts = self.program.experts
        return replace(experts, shapes=experts.shapes[: len(self.program.expert_layers())])

    @cached_property
    def stages(self) -> list["MemoryPlan"]:
        """In the order of their layers, so the primary's is last. Each is like a run of its layers alone."""
        if not (primary := self.run.device) or not primary.stages:
            return [self]
        stages, first, arena_start = [], 0, 0
        quota = self.run.pinned_bytes and self.run.pinned_bytes // len(self.run.stages)
        for device in (*primary.stages, structs.replace(primary, stages=())):
            assert device.layers
            program = stage_program(self.program, range(first, first + device.layers))
            run, exchange = (
                structs.replace(
                    self.run, device=device, expert_ram_bytes=self._ram_share(program), pinned_bytes=quota
                ),
                _lay_out_exchange(program, device, self.run.recorded),
            )
            stages.append(MemoryPlan(run, program, self.weights, exchange, first, arena_start))
            first, arena_start = first + device.layers, arena_start + stages[-1].arena.total_bytes
        return stages

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.program.experts.layers)

    @property
    def handoff(self) -> HandoffLayout:
        return HandoffLayout(self.program, self.layers)

    @cached_property
    def arena(self) -> ArenaLayout:
        """Of one stage."""
        experts, budget = self.program.experts, self.run.expert_ram_bytes
        return ArenaLayout(experts, experts.total_bytes if budget is None else budget, bool(self.run.device))

    @property
    def arena_bytes(self) -> int:
        return sum(stage.arena.total_bytes for stage in self.stages)

    def _ram_share(self, stage: Program) -> int | None:
        budget = self.run.expert_ram_bytes
        return budget and budget * stage.experts.total_bytes // self.program.experts.total_bytes

    def part_of(self, arena: Bytes) -> Bytes:
        return arena[self.arena_start :][: self.arena.total_bytes]

    def open_exchange(self, spec: WorkerSpec) -> Exchange:
        if not spec.segments:  # nobody else reads it
            memory = hub = segment.private(self.exchange.total_bytes)
        else:
            memory, hub = (
                segment.attach(spec.segments[f"{EXCHANGE}-{name}"])
                for name in (self.exchange.primary, PRIMARY)
            )
        return Exchange(self.exchange, memory, self.run.spin, self.run.patience_s, hub)

    def open_handoff(self, spec: WorkerSpec, number: int) -> Handoff:
        """From that stage to the next."""
        giver, taker = (stage.exchange.primary for stage in self.stages[number : number + 2])
        memory = segment.attach(spec.segments[f"{HANDOFF}-{giver}"])
        patience_s = self.run.patience_s * self.program.experts.layers  # each of them may take that long
        return Handoff(self.stages[number].handoff, memory, (giver, taker), self.run.spin, patience_s)


def plan_memory(run: RunSpec, file: GgufFile | None = None) -> MemoryPlan:
    """Refuses a model that cannot run, from its header alone. `file` is the model, if it is open already."""
    native.choose_isa(run.isa)
    # The requests share one context's worth of pages, and each may leave its last page partly empty.
    # A job has far more slots than it can always fill, so kv_pool.py decides on its further pages.
    spare_pages = min(run.slots, _JOB_SPARE_PAGES) if run.batch_job else run.slots
    pages = max(-(-run.context // PAGE) + spare_pages, run.kv_pages)
    mtp = run.speculation_rows > 1 and run.drafter != "suffix"
    pages_in_ram = run.kv_resident and run.kv_resident < run.context and run.device and run.device.is_gpu
    resident_pages = -(-run.kv_resident // PAGE) if pages_in_ram else None
    borrows = run.device and run.reserved_pages and run.reserved_pages < pages
    limits = Limits(
        run.long_chunk or run.chunk,
        run.context,
        run.slots,
        pages,
        run.int8_kv,
        mtp,
        resident_pages,
        logits_rows=min(max(run.slots, Limits.logits_rows), MAX_LOGITS_ROWS),
        reserved_pages=run.reserved_pages if borrows else None,
        sure_rows=run.chunk if run.long_chunk else None,
    )
    program, weights = trace_model(file or open_model(run), limits)
    if mtp and run.drafter == "mtp" and Pass.FOLLOW not in program.passes:
        raise InputError(
            'speculation.drafter is "mtp", but the model has no MTP layer; name one in model.mtp'
        )
    if run.kv_resident and not any(op.name in ("index", "latent_attention") for op in program.ops):
        raise InputError("model.kv_resident needs sparse or latent attention, and this model has neither")
    return MemoryPlan(run, program, weights, _lay_out_exchange(program, run.device, run.recorded))


def _lay_out_exchange(program: Program, device: DeviceSpec | None, recorded: bool) -> ExchangeLayout:
    if device is None:
        return ExchangeLayout(program.experts, program.limits.rows, alone=True, recorded=recorded)
    names = tuple(helper.name for helper in device.helpers)
    peers = sum(helper.role == "peer" for helper in device.helpers)
    limits = program.limits
    return ExchangeLayout(
        program.experts, limits.rows, False, device.name, names, peers, recorded, limits.sure_rows
    )
