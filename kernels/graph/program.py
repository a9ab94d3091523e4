"""A traced model: its ops, and the offset of every buffer. The memory plan and the back ends both read it."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from strata.kernels.abi import MAX_DRAFTS, PAGE, SMALL_BATCH_ROWS
from strata.kernels.graph.buffer import Buffer, Region, aligned
from strata.kernels.graph.expert_layout import ExpertLayout
from strata.kernels.graph.ngram_table import NgramTable
from strata.kernels.graph.op import Op, Role, Runtime


class Pass(IntEnum):
    STEP = 0
    KEEP = 1  # replays accepted drafts into the recurrent state
    FOLLOW = 2  # writes the MTP layer's KV for the step's rows, each with its next token
    DRAFT = 3  # the whole MTP layer, over outputs of the step or of the last draft

    @property
    def has_outputs(self) -> bool:
        """The other passes only change state, so nobody needs to wait for them."""
        return self is Pass.STEP or self is Pass.DRAFT


@dataclass(frozen=True)
class Limits:
    rows: int  # in a batch
    context: int
    slots: int
    pages: int
    int8_kv: bool = False
    mtp: bool = False  # whether to load the MTP layer, if the model has one
    resident_pages: int | None = None  # if attention keeps its KV in RAM: pages that stay on the GPU
    logits_rows: int = 64  # of a batch; also the most sequences in one
    reserved_pages: int | None = None  # if given, the other pages are borrowed from the expert cache
    sure_rows: int | None = None  # if given, a larger batch runs only while the cache can lend its buffers

    @property
    def planned_rows(self) -> int:
        """The largest batch that there is always memory for."""
        return self.sure_rows or self.rows


@dataclass
class Program:
    limits: Limits
    passes: dict[Pass, list[Op]]
    experts: ExpertLayout
    page_table: Buffer  # int32 [slots][slot_pages]
    vocabulary: int
    ngrams: NgramTable | None = None
    resident_tags: Buffer | None = None  # which blocks of KV the device holds; zero for none
    received: list[Buffer] = field(default_factory=list)  # scratch that the stage before this one fills
    sent: list[Buffer] = field(default_factory=list)  # and that the next one takes
    ops: list[Op] = field(init=False)  # of all passes, with predictions, in the order that scratch is used
    _predicting: dict[Op, Op] = field(init=False, default_factory=dict)
    buffers: list[Buffer] = field(init=False)
    _growing: list[Buffer] = field(init=False)  # one of each size
    sizes: dict[Region, int] = field(init=False)
    strides: dict[Region, int] = field(init=False)  # of a page or a slot
    keep_scratch: dict[Buffer, int] = field(init=False)  # offsets among the tables
    _scratch: dict[int, tuple[dict[Buffer, int], int]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        step = self.passes[Pass.STEP]
        for predict in {op.type.predict for op in step if op.type.predict}:
            self._predicting |= predict(step)
        order = (Pass.STEP, Pass.DRAFT, Pass.KEEP)  # FOLLOW is a part of DRAFT
        self.ops = [op for kind in order if kind in self.passes for op in self.pass_ops(kind, predicts=True)]
        self.buffers = list(
            dict.fromkeys([*(buffer for op in self.ops for buffer in op.buffers()), self.page_table])
        )
        self._growing = list(
            {
                (each.size, each.most_rows, each.growth_pages, each.first_steps): each
                for each in self.buffers
                if each.growth_pages
            }.values()
        )
        self.sizes = {region: 0 for region in Region if region is not Region.SCRATCH}
        for buffer in self.buffers:
            if buffer.region is not Region.SCRATCH:
                buffer.offset = self.sizes[buffer.region]
                self.sizes[buffer.region] += aligned(buffer.size)
        # KEEP may run beside the MTP layer, so its scratch lies apart.
        uses = [(op.type.role, list(op.buffers())) for op in self.passes.get(Pass.KEEP, ())]
        offsets, size = _share_scratch(_lives(uses, is_small=True), MAX_DRAFTS)
        self.keep_scratch = {buffer: self.sizes[Region.TABLES] + at for buffer, at in offsets.items()}
        self.sizes[Region.TABLES] += size
        limits = self.limits
        copies = {Region.PAGES: limits.pages, Region.INDEX: limits.pages, Region.STATES: limits.slots}
        self.strides = {region: self.sizes[region] for region in copies}
        self.sizes |= {region: self.strides[region] * count for region, count in copies.items()}

    @property
    def constants(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.content]

    @property
    def page_bytes(self) -> int:
        return self.strides[Region.PAGES] + self.strides[Region.INDEX]

    @property
    def state_bytes(self) -> int:
        """Of one slot's recurrent state."""
        return self.strides[Region.STATES]

    @property
    def host_regions(self) -> tuple[Region, ...]:
        """What a GPU leaves in RAM."""
        return (Region.HOST_WEIGHTS, Region.PAGES) if self.sizes[Region.RESIDENT] else (Region.HOST_WEIGHTS,)

    def pass_ops(self, kind: Pass, predicts: bool) -> list[Op]:
        """With `predicts`, each gate also predicts the next layer's experts."""
        return [self._predicting.get(op, op) for op in self.passes[kind]] if predicts else self.passes[kind]

    def logits(self, kind: Pass = Pass.STEP) -> Buffer:
        """float32 [outputs][vocabulary]"""
        logits: Buffer = next(op for op in self.passes[kind] if op.needs(Runtime.SAMPLES)).values["logits"]
        return logits

    def expert_layers(self, kind: Pass = Pass.STEP) -> range:
        """The layers of experts that a pass runs."""
        layers = [op.values["layer"] for op in self.passes[kind] if op.type.role is Role.EXPERTS]
        return range(layers[0], layers[-1] + 1) if layers else range(0)

    def capacity(self, rows: int) -> int:
        """Batches are recorded for a few sizes. A smaller one leaves the last rows idle."""
        return min(1 << (rows - 1).bit_length(), self.limits.rows)

    def scratch(self, capacity: int) -> tuple[dict[Buffer, int], int]:
        """Each buffer's offset, and where those start that grow with the context, which come last.

        Buffers whose lives do not overlap share memory.
        """
        if capacity not in self._scratch:
            self._scratch[capacity] = _share_scratch(
                self._scratch_lives[capacity <= SMALL_BATCH_ROWS], capacity
            )
        return self._scratch[capacity]

    @cached_property
    def _scratch_lives(self) -> dict[bool, "_Lives"]:
        """By whether the batch is small."""
        uses = [(op.type.role, list(op.buffers())) for op in self.ops]
        ops = [(None, self.received), *uses, (None, self.sent)]
        return {is_small: _lives(ops, is_small) for is_small in (False, True)}

    def scratch_bytes(self, capacity: int, pages: int | None = None) -> int:
        """All that a batch uses if no sequence has more than so many pages, by default a context's."""
        context_pages = -(-self.limits.context // PAGE)
        pages, used = min(pages or context_pages, context_pages), 0
        for buffer in self._growing:
            steps, all_steps = (
                buffer.first_steps - (-count // buffer.growth_pages) for count in (pages, context_pages)
            )
            used = max(used, -(-buffer.bytes_for(capacity) * steps // all_steps))
        return self.scratch(capacity)[1] + aligned(used)


# Scratch buffers in the order of their first use, each with the earlier ones that still live then.
_Lives = list[tuple[Buffer, list[Buffer]]]


def _lives(ops: list[tuple[Role | None, list[Buffer]]], is_small: bool) -> _Lives:
    uses = [[buffer for buffer in buffers if buffer.region is Region.SCRATCH] for _, buffers in ops]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    lives: _Lives = []
    live: list[Buffer] = []
    routed, linger = False, 4 if is_small else 1
    for index, buffers in enumerate(uses):
        # A buffer lives longer than it is used, so that a back end may fuse adjacent ops.
        # What lies between a gate and its experts may run beside them.
        if not routed:
            live = [buffer for buffer in live if last_use[buffer] + linger >= index]
        if role := ops[index][0]:
            routed = role is Role.GATE
        for buffer in buffers:
            if buffer not in live:
                lives.append((buffer, live))
                live = [*live, buffer]
    return lives


def _share_scratch(lives: _Lives, rows: int) -> tuple[dict[Buffer, int], int]:
    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer, live in lives:
        if not buffer.growth_pages:
            size = buffer.bytes_for(rows)
            start = _first_gap(sorted([spans[each] for each in live if each in spans]), size)
            spans[buffer] = (start, start + size)
    end = max((end for _, end in spans.values()), default=0)
    return {buffer: spans[buffer][0] if buffer in spans else end for buffer, _ in lives}, end


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for begin, end in taken:
        if begin - start >= size:
            break
        start = end
    return start
