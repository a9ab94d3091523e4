"""Attention over a short window and over compressed rows, each of which stands for a group of positions.

All heads share one cell, which is both key and value. So the work is that of latent attention.
"""

from dataclasses import dataclass
from typing import Any

from strata.kernels import abi
from strata.kernels.abi import BLOCK, PAGE
from strata.kernels.cuda.launcher import Launcher
from strata.kernels.cuda.modules import Module, module
from strata.kernels.cuda.sizing import ceil
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.kv_layout import CompressedLayout
from strata.kernels.graph.op import OpType, Runtime
from strata.kernels.graph.trace import Operand, Rows, Trace
from strata.kernels.ops import reference
from strata.kernels.ops.indexer import choose_pooled_blocks
from strata.kernels.ops.latent_attention import attend_to_cells
from strata.kernels.ops.recent import Recent
from strata.kernels.ops.resident import ResidentCache
from strata.kernels.ops.rope import Rope, rope_defines, rotation


@dataclass(frozen=True)
class Compressor:
    """The inputs of CompressArgs, and the gain of the norm that follows it."""

    values: Rows
    gates: Rows
    place_bias: Buffer
    gain: Buffer
    ratio: int  # divides PAGE, or is a multiple of it


@dataclass(frozen=True)
class Indexer:
    """Chooses `budget` of the compressed rows. Both ratios must then be BLOCK."""

    queries: Rows
    head_weights: Rows
    keys: Compressor
    budget: int
    resident: ResidentCache


def compressed_attention(
    ops: Trace,
    queries: Rows,
    cells: Rows,
    cell_gain: Buffer,
    sinks: Buffer,
    rope: Rope,
    window: int,
    compressor: Compressor | None = None,
    indexer: Indexer | None = None,
) -> Operand:
    """One softmax covers the last `window` cells and the compressed rows of all complete groups."""
    assert rope.adjacent_pairs
    dim, recent, ratio = cells.width, Recent(ops), compressor.ratio if compressor else 0
    int8 = ops.limits.int8_kv
    cell_bytes = 16 * ceil(dim + dim // 16, 16) if int8 else 2 * dim
    window_cells, own_rope = ops.scratch(cell_bytes), rotation(ops, rope, head_dim=dim)

    def pool(inputs: Compressor, width: int, part: str) -> Rows:
        overlaps = inputs.values.width > width
        return recent.compress(inputs.values, inputs.gates, inputs.place_bias, inputs.ratio, part, overlaps)

    pages: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    if compressor:
        layout = CompressedLayout(cell_bytes, ratio)
        # Rows that every step reads must stay on the device, as an indexer's keys do.
        region, stride = (
            (Region.PAGES, Runtime.PAGE_STRIDE) if indexer else (Region.INDEX, Runtime.INDEX_STRIDE)
        )
        cache = Buffer(region, layout.page_bytes, part=None if ops.drafts else "compressed", layout=layout)
        pages = {"cache": cache, "page_table": ops.page_table, "page_stride": stride, "ratio": ratio}
        groups = {
            "pooled": pool(compressor, dim, "compressed").values,
            "pooled_gain": compressor.gain,
            "group_rope": rotation(ops, rope, 1 - ratio, head_dim=dim),
        }
    if indexer:
        keys = pool(indexer.keys, indexer.queries.width // indexer.head_weights.width, "indexer")
    window_rows = recent.keep(window_cells, cell_bytes, window, "kv")
    ops.add(
        PREPARE_CELLS,
        recent=window_rows,
        rope=own_rope,
        cells=cells.values,
        cell_gain=cell_gain,
        dim=dim,
        int8=int8,
        slot_pages=ops.slot_pages,
        epsilon=ops.epsilon,
        **pages,
        **groups,
    )

    chosen, most_groups = None, ops.slot_pages * PAGE // ratio if ratio else 0
    if indexer:
        assert ratio == indexer.keys.ratio == BLOCK
        chosen = choose_pooled_blocks(
            ops, indexer.queries, indexer.head_weights, keys, indexer.keys.gain, rope, indexer.budget
        )
        most_groups = min(most_groups, indexer.budget)
        pages["resident"] = indexer.resident.next_layer(layout.page_bytes)
    out = attend_to_cells(
        ops,
        queries,
        dim,
        dim**-0.5,
        window + most_groups,
        chosen,
        recent=window_rows,
        window=window,
        sinks=sinks,
        cell_rope=own_rope,
        block_bytes=cell_bytes,
        int8=int8,
        **pages,
    )
    recent.save()
    return out


def _module(args: Any) -> Module:
    return module("compressed_attention", DIM=args.dim, INT8=args.int8, **rope_defines(args.rope))


def _launch_prepare(cuda: Launcher, args: abi.PrepareCellsArgs) -> None:
    cuda.launch(_module(args), "prepare_cells", (cuda.rows, 1 + bool(args.ratio) + cuda.small), 32, args)


PREPARE_CELLS = OpType(
    name="prepare_cells",
    args=abi.PrepareCellsArgs,
    modules=lambda args, target: [_module(args)],
    launch=_launch_prepare,
    reference=reference.rotate_last,
)
