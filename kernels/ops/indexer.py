"""The indexers of sparse attention. Each keeps one key for every block of positions, and chooses by those."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from strata.kernels import abi
from strata.kernels.abi import BLOCK, INDEX_ROWS, PAGE, PAGE_BLOCKS, IndexArgs
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.kv_layout import IndexLayout
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.recent import Recent
from strata.kernels.ops.recurrent import convolve
from strata.kernels.ops.rope import Rope, rope_defines, rotation

LAYER_NORM_EPSILON = 1e-6
_MOST_QUERY_BYTES = 32 * 1024  # of a row, in shared memory
_LAYER_NORM_MODULE = module("layer_norm")


@dataclass(frozen=True)
class Selection:
    """The blocks that each row attends to; see list_length in attention.h."""

    blocks: Buffer
    budget: int  # the most complete blocks in a list


def choose_blocks(
    ops: Trace, queries: Rows, keys: Rows, query_gain: Buffer, key_gain: Buffer, rope: Rope, budget: int
) -> Selection:
    """A block's key is the mean of its raw keys. That and the queries are normed and rotated."""
    dim = keys.width
    mean = Buffer(Region.WEIGHTS, 4 * BLOCK * dim, lambda: np.full(BLOCK * dim, 1 / BLOCK, np.float32))
    pooled = convolve(ops, keys, mean, "indexer", silu=False)
    ropes = {"rope": rotation(ops, rope), "key_rope": rotation(ops, rope, shift=1 - BLOCK)}
    return _choose(ops, queries, pooled, dim, budget, query_gain=query_gain, key_gain=key_gain, **ropes)


def choose_weighted_blocks(
    ops: Trace,
    queries: Rows,
    head_weights: Rows,
    keys: Rows,
    gates: Rows,
    key_gain: Buffer,
    key_bias: Buffer,
    place_bias: Buffer,
    budget: int,
) -> Selection:
    """Each head's score has a weight, which may be negative.

    The keys get a layer norm. In each channel, a block's key is their mean under the softmax of
    gates + place_bias. `place_bias` is float32 [BLOCK][dim].
    """
    dim, normed, recent = keys.width, ops.rows(keys.width), Recent(ops)
    ops.add(
        LAYER_NORM,
        x=keys.values,
        gain=key_gain,
        bias=key_bias,
        out=normed.values,
        dim=dim,
        epsilon=LAYER_NORM_EPSILON,
    )
    pooled = recent.compress(normed, gates, place_bias, BLOCK, "indexer")
    recent.save()
    return _choose(ops, queries, pooled, dim, budget, weights=head_weights.values)


def choose_pooled_blocks(
    ops: Trace, queries: Rows, head_weights: Rows, pooled: Rows, key_gain: Buffer, rope: Rope, budget: int
) -> Selection:
    """Likewise, from keys that are pooled already. Those get an RMS norm, and the last dimensions turn."""
    dim = pooled.width
    ropes = {"rope": rotation(ops, rope, 0, dim), "key_rope": rotation(ops, rope, 1 - BLOCK, dim)}
    return _choose(ops, queries, pooled, dim, budget, weights=head_weights.values, key_gain=key_gain, **ropes)


def _choose(ops: Trace, queries: Rows, pooled: Rows, dim: int, budget: int, **fields: Any) -> Selection:
    chosen, layout = ops.scratch(4 * (budget // PAGE_BLOCKS + 1) * PAGE_BLOCKS), IndexLayout(dim)
    ops.add(
        INDEX,
        queries=queries.values,
        pooled=pooled.values,
        page_table=ops.page_table,
        keys=Buffer(Region.INDEX, layout.page_bytes, part=None if ops.drafts else "indexer", layout=layout),
        scores=ops.scratch(4 * ops.slot_pages * PAGE_BLOCKS, INDEX_ROWS),
        chosen=chosen,
        arrivals=ops.shared(INDEX, lambda: Buffer(Region.TABLES, 4 * abi.SMALL_BATCH_ROWS)),
        index_stride=Runtime.INDEX_STRIDE,
        heads=queries.width // dim,
        dim=dim,
        slot_pages=ops.slot_pages,
        budget=budget,
        epsilon=ops.epsilon,
        **fields,
    )
    return Selection(chosen, budget)


def _index_module(args: IndexArgs) -> Module:
    return module("indexer", DIM=args.dim, HEADS=args.heads, **rope_defines(args.rope))


def _launch_index(cuda: Launcher, args: IndexArgs) -> None:
    launch = functools.partial(cuda.launch, _index_module(args))
    query_bytes = 2 * 8 * ceil(args.heads, 8) * args.dim
    if cuda.small and query_bytes <= _MOST_QUERY_BYTES:
        parts = min(ceil(args.slot_pages, abi.CHOOSE_THREADS // 32), ceil(cuda.target.processors, cuda.rows))
        launch("index_few_rows", (parts, cuda.rows), abi.CHOOSE_THREADS, args, shared_bytes=query_bytes)
        return
    launch("index_prepare", (cuda.rows, ceil(args.heads + 1, 4)), 128, args)
    for first in range(0, cuda.rows, INDEX_ROWS):
        count = min(INDEX_ROWS, cuda.rows - first)
        if args.slot_pages * PAGE > args.budget * BLOCK:
            groups = ceil(count, 8)
            parts = min(args.slot_pages, max(4, 4 * cuda.target.processors // groups))
            launch("index_scores", (parts, groups), 256, args, first)
        launch("index_choose", count, abi.CHOOSE_THREADS, args, first)


INDEX = OpType(
    name="index",
    args=IndexArgs,
    modules=lambda args, target: [_index_module(args)],
    launch=_launch_index,
    reference=reference.index,
)
LAYER_NORM = OpType(
    name="layer_norm",
    args=abi.LayerNormArgs,
    modules=lambda args, target: [_LAYER_NORM_MODULE],
    launch=lambda cuda, args: cuda.launch(_LAYER_NORM_MODULE, "layer_norm", cuda.rows, 32, args),
    reference=reference.layer_norm,
)
