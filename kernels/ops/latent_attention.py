"""Latent attention (MLA) in its absorbed form, which caches one short cell for all heads."""

import ctypes
import functools
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import EXTRA_SPLITS, LATENT_SPLIT, PAGE, SHORT_SPLITS, SMALL_BATCH_ROWS
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, Target, module
from strata.kernels.cuda.sizing import ceil, most_shared_bytes
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.kv_layout import LatentLayout
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Operand, Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.indexer import Selection
from strata.kernels.ops.resident import ResidentCache
from strata.kernels.ops.rope import Rope, rope_defines, rotation

_SPLIT_ROWS = 64  # fewer rows cannot fill the GPU unless a long context is split too
_FEWEST_HEADS = 8  # of a block in decode


def latent_attention(
    ops: Trace,
    queries: Rows,
    latents: Rows,
    latent_gain: Buffer,
    scale: float,
    rope: Rope,
    rotated_queries: Rows | None = None,
    rotated_keys: Rows | None = None,
    *,
    chosen: Selection | None = None,
    resident: ResidentCache | None = None,
) -> Operand:
    """Norms the latents, rotates, appends to this layer's cache, and attends causally.

    Each head's query and result are as wide as a latent. The rotated parts have `rope.dims`, which may be 0.
    """
    assert rope.adjacent_pairs
    layout, context = LatentLayout(latents.width + rope.dims, ops.limits.int8_kv), ops.slot_pages * PAGE
    return attend_to_cells(
        ops,
        queries,
        latents.width,
        scale,
        min(context, (chosen.budget + 1) * abi.BLOCK) if chosen else None,
        chosen,
        rope=rotation(ops, rope),
        rotated_queries=rotated_queries and rotated_queries.values,
        latents=latents.values,
        latent_gain=latent_gain,
        rotated_keys=rotated_keys and rotated_keys.values,
        page_table=ops.page_table,
        cache=Buffer(Region.PAGES, layout.page_bytes, part=None if ops.drafts else "kv", layout=layout),
        page_stride=Runtime.PAGE_STRIDE,
        resident=resident and resident.next_layer(layout.page_bytes),
        block_bytes=layout.page_bytes // abi.PAGE_BLOCKS,
        int8=layout.int8,
    )


def attend_to_cells(
    ops: Trace,
    queries: Rows,
    rank: int,
    scale: float,
    most_cells: int | None,
    chosen: Selection | None,
    **fields: Any,
) -> Operand:
    """Adds the op. `fields` say where the cells are. Without `most_cells`, a row reads its whole context."""
    heads, out = queries.width // rank, ops.operand(queries.width)
    splits = (
        _gpu_splits(most_cells) if most_cells else ceil(ops.slot_pages * PAGE, LATENT_SPLIT) + EXTRA_SPLITS
    )
    partials = ops.scratch(4 * splits * heads * (rank + abi.PARTIAL_TAIL), SMALL_BATCH_ROWS)
    if not most_cells:
        partials.growth_pages, partials.first_steps = LATENT_SPLIT // PAGE, EXTRA_SPLITS
    ops.add(
        LATENT_ATTENTION,
        queries=queries.values,
        chosen=chosen and chosen.blocks,
        partials=partials,
        values=out.values,
        blocks=out.blocks,
        heads=heads,
        rank=rank,
        slot_pages=ops.slot_pages,
        budget=chosen and chosen.budget,
        splits=splits,
        epsilon=ops.epsilon,
        scale=scale,
        **fields,
    )
    return out


def _gpu_splits(cells: int) -> int:
    """See split_of in latent_cells.cuh. The CPU has fewer."""
    quarters, halves, wholes = (ceil(parts * cells, LATENT_SPLIT) for parts in (4, 2, 1))
    return int(min(quarters, halves + SHORT_SPLITS // 2, wholes + EXTRA_SPLITS))


def _shared_memory(args: abi.LatentAttentionArgs, target: Target) -> tuple[int, int]:
    """The size of LatentMemory, and the buffers of cells in it."""
    fixed = ctypes.sizeof(abi.LatentWorkspace)
    step = abi.LATENT_STEP * (2 * (args.rank + args.rope.dims) + abi.LATENT_CELL_PADDING)
    buffers = 2 if fixed + 2 * step <= most_shared_bytes(target.architecture) else 1
    return fixed + buffers * step, buffers


def _module(args: abi.LatentAttentionArgs, target: Target) -> Module:
    _, buffers = _shared_memory(args, target)
    return module(
        "latent_attention",
        RANK=args.rank,
        HEADS=args.heads,
        INT8=args.int8,
        WINDOWED=args.window > 0,
        BUFFERS=buffers,
        **rope_defines(args.cell_rope if args.window else args.rope),
    )


def _launch(cuda: Launcher, args: abi.LatentAttentionArgs) -> None:
    launch, rows = functools.partial(cuda.launch, _module(args, cuda.target)), cuda.rows
    threads, (shared, _) = abi.LATENT_THREADS, _shared_memory(args, cuda.target)
    prepares = rows > _SPLIT_ROWS or bool(args.resident.blocks)  # otherwise latent_splits appends the cells
    if args.resident.blocks or (prepares and args.latents):
        launch("latent_prepare", rows, 32, args)
    if args.resident.blocks:
        lists = (rows, ceil(args.budget + 1, 8 if cuda.small else 32))
        launch("bring_blocks", lists if args.budget else 4 * cuda.target.processors, 32, args)
    tiles = ceil(args.heads, abi.LATENT_QUERIES)  # of one row
    if rows > _SPLIT_ROWS:
        blocks = rows * tiles if args.budget or args.window else ceil(rows * args.heads, abi.LATENT_QUERIES)
        launch("latent_rows", blocks, threads, args, shared_bytes=shared)
        return
    # Each block fills a multiprocessor, so more blocks than those would only wait.
    blocks = min(args.splits, cuda.target.processors)
    for first in range(0, rows, SMALL_BATCH_ROWS):
        count = min(SMALL_BATCH_ROWS, rows - first)
        # Idle processors take some of the heads, as moving a tile's queries and results takes time.
        shares = max(tiles, min(cuda.target.processors // (blocks * count), args.heads // _FEWEST_HEADS))
        grid = (blocks, ceil(args.heads, ceil(args.heads, shares)), count)
        launch("latent_splits", grid, threads, args, first, int(not prepares), shared_bytes=shared)
        launch("latent_fold", (args.heads, count, ceil(args.rank, 128)), 128, args, first)


LATENT_ATTENTION = OpType(
    name="latent_attention",
    args=abi.LatentAttentionArgs,
    modules=lambda args, target: [_module(args, target)],
    launch=_launch,
    reference=reference.latent_attention,
)
