"""Attention over paged K and V, dense or over the blocks that an indexer chooses."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi, native
from strata.kernels.abi import (
    BLOCK,
    INDEX_ROWS,
    PAGE,
    PARTIAL_TAIL,
    SMALL_BATCH_ROWS,
    AttentionArgs,
    IndexArgs,
)
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target, module
from strata.kernels.cuda.sizing import ceil, prompt_attention_bytes
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.kv_layout import IndexLayout, KvLayout
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Operand, Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.recurrent import convolve

_PAGE_BLOCKS = PAGE // BLOCK
_PAGED_ROWS = 64  # fewer rows cannot fill the GPU unless a long context is split too


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope_base: float
    rope_dims: int
    adjacent_pairs: bool  # rotates (2i, 2i + 1) rather than (i, i + rope_dims / 2)
    budget: int = 0  # the complete blocks that a row reads; 0 for all


class Attention:
    """All of a model's attention layers."""

    def __init__(self, ops: Trace, shape: AttentionShape, layers: int) -> None:
        self.shape = shape
        self._ops = ops
        self._cells = KvLayout(shape.kv_heads, shape.head_dim, ops.limits.int8_kv)
        self._list_pages = shape.budget // _PAGE_BLOCKS + 1
        context = ops.limits.context
        table = Buffer(
            Region.TABLES, 4 * context * shape.rope_dims, functools.partial(_rope_tables, shape, context)
        )
        self._rope = {"table": table, "dims": shape.rope_dims, "adjacent_pairs": shape.adjacent_pairs}
        self._residents = iter(self._plan_residents(layers))

    def choose(self, queries: Rows, keys: Rows, query_gain: Buffer, key_gain: Buffer) -> Buffer:
        """Pools this layer's raw index keys by block, and lists the blocks that each row is to read."""
        ops, dim = self._ops, keys.width
        mean = Buffer(Region.WEIGHTS, 4 * BLOCK * dim, lambda: np.full(BLOCK * dim, 1 / BLOCK, np.float32))
        pooled, cells = convolve(ops, keys, mean, "indexer", silu=False), IndexLayout(dim)
        chosen = ops.scratch(4 * self._list_pages * _PAGE_BLOCKS)
        ops.add(
            INDEX,
            rope=self._rope,
            queries=queries.values,
            pooled=pooled.values,
            query_gain=query_gain,
            key_gain=key_gain,
            page_table=ops.page_table,
            keys=Buffer(Region.INDEX, cells.page_bytes, part=None if ops.drafts else "indexer", layout=cells),
            scores=ops.scratch(4 * ops.slot_pages * _PAGE_BLOCKS, INDEX_ROWS),
            chosen=chosen,
            index_stride=Runtime.INDEX_STRIDE,
            heads=queries.width // dim,
            dim=dim,
            slot_pages=ops.slot_pages,
            budget=self.shape.budget,
            epsilon=ops.epsilon,
        )
        return chosen

    def attend(
        self,
        queries: Rows,
        keys: Rows,
        values: Rows,
        query_gain: Buffer | None = None,
        key_gain: Buffer | None = None,
        *,
        chosen: Buffer | None = None,
    ) -> Operand:
        """Norms each head if it has a gain, rotates, appends to this layer's KV, and attends causally."""
        ops, shape, cells = self._ops, self.shape, self._cells
        row_pages = min(ops.slot_pages, self._list_pages) if shape.budget else ops.slot_pages
        out = ops.operand(queries.width)
        ops.add(
            ATTENTION,
            rope=self._rope,
            resident=next(self._residents),
            queries=queries.values,
            keys=keys.values,
            new_values=values.values,
            query_gain=query_gain,
            key_gain=key_gain,
            page_table=ops.page_table,
            chosen=chosen,
            cache=Buffer(Region.PAGES, cells.page_bytes, part=None if ops.drafts else "kv", layout=cells),
            partials=ops.scratch(
                4 * shape.heads * row_pages * (shape.head_dim + PARTIAL_TAIL), SMALL_BATCH_ROWS
            ),
            values=out.values,
            blocks=out.blocks,
            page_stride=Runtime.PAGE_STRIDE,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            slot_pages=ops.slot_pages,
            row_pages=row_pages,
            budget=shape.budget,
            int8=cells.int8,
            epsilon=ops.epsilon,
            scale=shape.scale,
        )
        return out

    def _plan_residents(self, layers: int) -> list[dict[str, Any]]:
        """See Resident in attention_args.h."""
        limits = self._ops.limits
        if not self.shape.budget or limits.resident_pages is None or limits.resident_pages >= limits.pages:
            return [{}] * layers
        pages = max(limits.resident_pages * layers, limits.pages)
        places = pages * _PAGE_BLOCKS
        self._ops.resident_tags = Buffer(Region.RESIDENT, 4 * places)
        cache = {
            "blocks": Buffer(Region.RESIDENT, pages * self._cells.page_bytes),
            "tags": self._ops.resident_tags,
        }
        return [
            cache
            | {
                "places": places,
                "shift": i * places // layers,
                "first_tag": 1 + i * limits.pages * _PAGE_BLOCKS,
            }
            for i in range(layers)
        ]


def _rope_tables(shape: AttentionShape, positions: int) -> NDArray[np.float32]:
    table = np.empty((positions, shape.rope_dims), np.float32)
    native.host().fill_rope(shape.rope_base, positions, shape.rope_dims, native.address(table))
    return table


def _attention_module(args: AttentionArgs, target: Target) -> Module:
    _, staged = prompt_attention_bytes(args.head_dim, args.int8, args.budget, target.architecture)
    return module(
        "attention",
        STAGED=staged,
        HEAD_DIM=args.head_dim,
        GROUP=args.heads // args.kv_heads,
        KV_HEADS=args.kv_heads,
        INT8=args.int8,
        BUDGET=args.budget,
        RESIDENT=bool(args.resident.blocks),
    )


def _launch_attention(cuda: Launcher, args: AttentionArgs) -> None:
    launch, rows = functools.partial(cuda.launch, _attention_module(args, cuda.target)), cuda.rows
    if args.resident.blocks:
        launch("bring_blocks", (rows, ceil(args.budget + 1, 8 if cuda.small else 32)), 32, args)
    launch("attention_prepare", (rows, ceil(args.heads + args.kv_heads, 4)), 128, args)
    if args.resident.blocks:
        launch("save_blocks", rows, 32, args)
    if rows <= _PAGED_ROWS:
        for first in range(0, rows, SMALL_BATCH_ROWS):
            count = min(SMALL_BATCH_ROWS, rows - first)
            pages = min(args.row_pages, max(64, 512 // count))
            launch("attention_pages", (pages, args.kv_heads, count), 32, args, first)
            launch("attention_fold", (args.heads, count, args.head_dim // 32), 256, args, first)
    else:
        tiles = rows if args.budget else ceil(rows, 16 // (args.heads // args.kv_heads))
        shared, _ = prompt_attention_bytes(args.head_dim, args.int8, args.budget, cuda.target.architecture)
        launch("attention_rows", (ceil(tiles, 4), args.kv_heads), 128, args, shared_bytes=shared)


def _index_module(args: IndexArgs) -> Module:
    return module("indexer", DIM=args.dim, HEADS=args.heads)


def _launch_index(cuda: Launcher, args: IndexArgs) -> None:
    launch = functools.partial(cuda.launch, _index_module(args))
    launch("index_prepare", (cuda.rows, args.heads + 1), 32, args)
    for first in range(0, cuda.rows, INDEX_ROWS):
        count = min(INDEX_ROWS, cuda.rows - first)
        if args.slot_pages * PAGE > args.budget * BLOCK:
            warps = min(count, 8)
            grid = (min(args.slot_pages, max(16, 512 // count)), ceil(count, warps))
            launch("index_scores", grid, 32 * warps, args, first)
        launch("index_choose", count, abi.CHOOSE_THREADS, args, first)


ATTENTION = OpType(
    name="attention",
    args=AttentionArgs,
    modules=lambda args, target: [_attention_module(args, target)],
    launch=_launch_attention,
    reference=reference.attention,
)
INDEX = OpType(
    name="index",
    args=IndexArgs,
    modules=lambda args, target: [_index_module(args)],
    launch=_launch_index,
    reference=reference.index,
)
