"""Attention over paged K and V: dense, in a sliding window, or over the blocks that an indexer chooses."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import (
    PAGE,
    PAGE_BLOCKS,
    PARTIAL_TAIL,
    SMALL_BATCH_ROWS,
    AttentionArgs,
)
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target, module
from strata.kernels.cuda.sizing import ceil, most_shared_bytes
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.kv_layout import KvLayout, RingLayout
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Operand, Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.indexer import Selection, choose_blocks
from strata.kernels.ops.resident import ResidentCache
from strata.kernels.ops.rope import Rope, Yarn, rope_defines, rotation

_PAGED_ROWS = 64  # fewer rows cannot fill the GPU unless a long context is split too
_MOST_VALUE_DIMS = 256  # whose sums fit in a warp's registers
_MOST_STAGE_DIMS = 128


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope_base: float
    rope_dims: int
    adjacent_pairs: bool  # rotates (2i, 2i + 1) rather than (i, i + rope_dims / 2)
    yarn: Yarn | None = None
    rope_divisors: Buffer | None = None
    window: int = 0  # a row sees so many positions, its own included; 0 for all
    budget: int = 0  # the complete blocks that a row reads; 0 for all
    norm_values: bool = False  # RMS-norms each head of the values, without a gain

    @property
    def rope(self) -> Rope:
        return Rope(self.rope_base, self.rope_dims, self.adjacent_pairs, self.yarn, self.rope_divisors)


class Attention:
    """A model's attention layers of one shape."""

    def __init__(self, ops: Trace, shape: AttentionShape, layers: int) -> None:
        assert not (shape.window and shape.budget)
        self.shape = shape
        self._ops = ops
        self._page = KvLayout(shape.kv_heads, shape.head_dim, ops.limits.int8_kv)
        self._list_pages = shape.budget // PAGE_BLOCKS + 1
        self._resident = ResidentCache(ops, layers)

    def choose(self, queries: Rows, keys: Rows, query_gain: Buffer, key_gain: Buffer) -> Selection:
        """Runs this layer's indexer."""
        return choose_blocks(
            self._ops, queries, keys, query_gain, key_gain, self.shape.rope, self.shape.budget
        )

    def attend(
        self,
        queries: Rows,
        keys: Rows,
        values: Rows,
        query_gain: Buffer | None = None,
        key_gain: Buffer | None = None,
        *,
        sinks: Buffer | None = None,
        chosen: Selection | None = None,
    ) -> Operand:
        """Norms each head if it has a gain, rotates, appends to this layer's KV, and attends causally.

        `keys` is left as it is, so it may serve as `values` too.
        """
        ops, shape, row_pages = self._ops, self.shape, self._row_pages()
        out, partial_bytes = ops.operand(queries.width), 4 * (shape.head_dim + PARTIAL_TAIL)
        partials = ops.scratch(shape.heads * row_pages * partial_bytes, SMALL_BATCH_ROWS)
        partials.growth_pages = 0 if shape.budget or shape.window else 1
        ops.add(
            ATTENTION,
            rope=rotation(ops, shape.rope),
            resident=self._resident.next_layer(self._page.page_bytes) if shape.budget else None,
            queries=queries.values,
            keys=keys.values,
            new_values=values.values,
            query_gain=query_gain,
            key_gain=key_gain,
            sinks=sinks,
            chosen=chosen and chosen.blocks,
            partials=partials,
            values=out.values,
            blocks=out.blocks,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            slot_pages=ops.slot_pages,
            row_pages=row_pages,
            budget=shape.budget,
            int8=self._page.int8,
            norm_values=shape.norm_values,
            epsilon=ops.epsilon,
            scale=shape.scale,
            **self._new_cache(),
        )
        return out

    def _row_pages(self) -> int:
        """The most pages that one row reads."""
        if self.shape.window:
            return min(self._ops.slot_pages, ceil(self.shape.window - 1, PAGE) + 1)
        return min(self._ops.slot_pages, self._list_pages) if self.shape.budget else self._ops.slot_pages

    def _new_cache(self) -> dict[str, Any]:
        """The fields that say where one more layer's KV lies."""
        ops, page, part = self._ops, self._page, None if self._ops.drafts else "kv"
        if not self.shape.window:
            cache = Buffer(Region.PAGES, page.page_bytes, part=part, layout=page)
            return {"cache": cache, "page_stride": Runtime.PAGE_STRIDE, "page_table": ops.page_table}
        ring = RingLayout(page, self.shape.window, ops.limits.context)
        window = {
            "overflow": ops.scratch(page.page_bytes // abi.OVERFLOW_ROWS),
            "size": ring.window,
            "ring_pages": ring.pages,
            "page_bytes": page.page_bytes,
        }
        cache = Buffer(Region.STATES, ring.pages * page.page_bytes, part=part, layout=ring)
        return {"cache": cache, "page_stride": Runtime.STATE_STRIDE, "window": window}


@dataclass(frozen=True)
class _PromptBlock:
    """A block of the kernels in attention_rows.cuh."""

    head_dim: int
    tiles: int  # of 16 queries, for a warp
    warps: int

    @classmethod
    def largest(cls, head_dim: int, architecture: int) -> "_PromptBlock":
        """The more queries share a page, the less of the time goes into reading it."""
        block = cls(head_dim, 2 if 2 * head_dim <= _MOST_VALUE_DIMS else 1, 8)
        # Two blocks on a processor hide each other's waits, but only a server's card has room for them.
        is_halved = block.tiles == 2 and architecture in (80, 90, 100)
        fits = block.shared_bytes <= most_shared_bytes(architecture)
        return block if fits and not is_halved else replace(block, warps=4)

    @property
    def slices(self) -> int:
        return ceil(self.head_dim, _MOST_VALUE_DIMS)

    @property
    def queries(self) -> int:
        return self.warps // self.slices * self.tiles * 16

    @property
    def stage_dims(self) -> int:
        return max(dims for dims in range(32, _MOST_STAGE_DIMS + 1, 32) if self.head_dim % dims == 0)

    @property
    def stage_bytes(self) -> int:
        """With slices, the scores pass through a stage's buffer too."""
        return 2 * PAGE * (self.stage_dims if self.slices == 1 else _MOST_STAGE_DIMS)

    @property
    def query_bytes(self) -> int:
        return 2 * self.queries * self.head_dim

    @property
    def shared_bytes(self) -> int:
        return self.query_bytes + 2 * self.stage_bytes


def _attention_module(args: AttentionArgs, target: Target) -> Module:
    block = _PromptBlock.largest(args.head_dim, target.architecture)
    return module(
        "attention",
        HEAD_DIM=args.head_dim,
        GROUP=args.heads // args.kv_heads,
        KV_HEADS=args.kv_heads,
        INT8=args.int8,
        NORM_VALUES=args.norm_values,
        WINDOW=args.window.size,
        BUDGET=args.budget,
        RESIDENT=bool(args.resident.blocks),
        STAGE_DIMS=block.stage_dims,
        STAGE_BYTES=block.stage_bytes,
        SLICES=block.slices,
        ROW_TILES=block.tiles,
        ROW_WARPS=block.warps,
        **rope_defines(args.rope),
    )


def _launch_decode(cuda: Launcher, own: Module, args: AttentionArgs) -> None:
    for first in range(0, cuda.rows, SMALL_BATCH_ROWS):
        count = min(SMALL_BATCH_ROWS, cuda.rows - first)
        # One long sequence among short ones still needs a few blocks.
        pages = min(args.row_pages, max(16, 2 * cuda.target.processors // (args.kv_heads * count)))
        cuda.launch(own, "attention_pages", (pages, args.kv_heads, count), 32 * abi.PAGE_WARPS, args, first)
        cuda.launch(own, "attention_fold", (args.heads, count, args.head_dim // 32), 32, args, first)


def _launch_prompt(cuda: Launcher, own: Module, args: AttentionArgs) -> None:
    launch, rows = functools.partial(cuda.launch, own), cuda.rows
    launch("attention_prepare", (rows, ceil(args.heads + args.kv_heads, 4)), 128, args)
    kernel, block = "attention_rows", _PromptBlock.largest(args.head_dim, cuda.target.architecture)
    small = _PromptBlock(args.head_dim, 1, abi.FEW_ROWS_WARPS)
    if rows * args.heads < block.queries * cuda.target.processors:
        kernel, block = "attention_few_rows", small
    blocks = ceil(rows * args.heads // args.kv_heads, block.queries) * args.kv_heads
    launch(kernel, blocks, 32 * block.warps, args, shared_bytes=block.shared_bytes)
    if args.budget:
        grid = (ceil(16 * rows, small.queries), args.kv_heads)
        launch("attention_lists", grid, 32 * small.warps, args, shared_bytes=small.slices * small.query_bytes)


def _launch_attention(cuda: Launcher, args: AttentionArgs) -> None:
    own, rows = _attention_module(args, cuda.target), cuda.rows
    launch = functools.partial(cuda.launch, own)
    if args.resident.blocks:
        launch("bring_blocks", (rows, ceil(args.budget + 1, 8 if cuda.small else 32)), 32, args)
    (_launch_decode if rows <= _PAGED_ROWS else _launch_prompt)(cuda, own, args)
    if args.resident.blocks:
        launch("save_blocks", rows, 32, args)
    if args.window.size and rows > PAGE:
        launch("save_overflow", ((rows - 1) // abi.OVERFLOW_ROWS, PAGE_BLOCKS), 128, args)


ATTENTION = OpType(
    name="attention",
    args=AttentionArgs,
    modules=lambda args, target: [_attention_module(args, target)],
    launch=_launch_attention,
    reference=reference.attention,
)
