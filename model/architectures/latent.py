"""The block of latent attention (MLA), in which all heads share one small cached latent.

Each head's query is taken into the latent's space by `attn_k_b`, and its result back by `attn_v_b`. So the
heads' own keys and values are never made.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from strata.kernels import abi, native
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.trace import Matrix, Operand
from strata.kernels.ops import activations, dense
from strata.kernels.ops.indexer import Selection
from strata.kernels.ops.latent_attention import latent_attention
from strata.kernels.ops.resident import ResidentCache
from strata.kernels.ops.rope import Rope
from strata.kernels.quant.formats import F32, Q8_0
from strata.model.architectures import layers
from strata.model.architectures.settings import yarn
from strata.model.weights import Stored, Weights
from strata.shm.segment import Bytes


@dataclass(frozen=True)
class LatentShape:
    heads: int
    query_rank: int  # 0 if the queries come straight from the layer's input
    rank: int
    plain_dims: int  # of a head's query and key, before the rotated ones
    value_dims: int
    rope: Rope
    scale: float


def latent_shape(weights: Weights) -> LatentShape:
    # Early files lack the `_mla` keys, and give a head's sizes under the usual ones.
    suffix = "_mla" if weights.setting("attention.key_length_mla") else ""
    key_dims, value_dims = (weights.count(f"attention.{part}_length{suffix}") for part in ("key", "value"))
    rank, rotated = weights.count("attention.kv_lora_rank"), weights.optional_count("rope.dimension_count")
    sizes = (rank, rotated, key_dims, value_dims)
    if (
        any(size % 32 for size in sizes)
        or rank > abi.MAX_LATENT_RANK
        or rotated >= min(key_dims, abi.MAX_LATENT_ROPE_DIMS + 1)
    ):
        raise weights.refusal(
            f"its latent, RoPE, keys and values have {sizes} dimensions; all must be multiples of 32, "
            f"the latent at most {abi.MAX_LATENT_RANK}, and RoPE at most {abi.MAX_LATENT_ROPE_DIMS}"
        )
    scaling, scale = yarn(weights, truncates=True), 1 / math.sqrt(key_dims)
    if (multiplier := weights.optional_number("rope.scaling.yarn_log_multiplier")) and scaling:
        # DeepSeek's YaRN sharpens whole scores, not just their rotated part.
        scale *= (1 + multiplier * math.log(scaling.factor)) ** 2
        scaling = dataclasses.replace(scaling, magnitude=1.0)
    return LatentShape(
        heads=weights.count("attention.head_count"),
        query_rank=weights.optional_count("attention.q_lora_rank"),
        rank=rank,
        plain_dims=key_dims - rotated,
        value_dims=value_dims,
        rope=Rope(weights.number("rope.freq_base", 10000.0), rotated, adjacent_pairs=True, yarn=scaling),
        scale=scale,
    )


def attend(
    model: layers.Model,
    x: Operand,
    block: str,
    shape: LatentShape,
    choose: Callable[[Operand], Selection] | None = None,
    resident: ResidentCache | None = None,
) -> Operand:
    """Returns the input of `attn_output`. `choose` makes it sparse, and gets the queries' normed latent."""
    ops, weights, rotated = model.ops, model.weights, shape.rope.dims
    cell = _apart(
        weights.stored(f"{block}.attn_kv_a_mqa", shape.rank + rotated, x.width), shape.rank, rotated
    )
    query_rows = shape.heads * (shape.plain_dims + rotated)
    if shape.query_rank:
        low, latents, *rotated_keys = dense.matmul(
            ops, x, weights.matrix(f"{block}.attn_q_a", shape.query_rank, x.width), *cell
        )
        x, name = layers.norm(model, low, f"{block}.attn_q_a_norm"), "attn_q_b"
    else:
        (latents, *rotated_keys), name = dense.matmul(ops, x, *cell), "attn_q"
    to_queries = _apart(weights.stored(f"{block}.{name}", query_rows, x.width), shape.plain_dims, rotated)
    queries, *rotated_queries = dense.matmul(ops, x, *to_queries)

    chosen = choose(x) if choose else None
    into_latent, from_latent = _head_matrices(weights, block, shape)
    queries = dense.head_matmul(ops, activations.quantize(ops, queries), into_latent)
    gain = weights.floats(f"{block}.attn_kv_a_norm", shape.rank)
    mixed = latent_attention(
        ops,
        queries,
        latents,
        gain,
        shape.scale,
        shape.rope,
        *rotated_queries,
        *rotated_keys,
        chosen=chosen,
        resident=resident,
    )
    return activations.quantize(ops, dense.head_matmul(ops, mixed, from_latent))


def _apart(stored: Stored, first: int, second: int) -> list[Matrix]:
    """The rows come in groups. Returns the first rows of every group, and the others if there are any."""
    is_first = stored.rows % (first + second) < first
    return [stored.with_rows(which).matrix() for which in (is_first, ~is_first) if which.any()]


def _head_matrices(weights: Weights, block: str, shape: LatentShape) -> tuple[Matrix, Matrix]:
    heads, rank, plain = shape.heads, shape.rank, shape.plain_dims
    if not weights.has(f"{block}.attn_kv_b"):
        return (
            weights.head_matrices(f"{block}.attn_k_b", heads, rank, plain),
            weights.head_matrices(f"{block}.attn_v_b", heads, shape.value_dims, rank),
        )
    # Early files hold both in one matrix, with the keys' part the wrong way round for this form.
    both = weights.stored(f"{block}.attn_kv_b", heads * (plain + shape.value_dims), rank)
    if both.scale or both.bias:
        raise weights.refusal(f"{both.tensor.name} has a scale or a bias")
    kind = Q8_0 if both.tensor.format.quantized else F32

    def transposed() -> Bytes:
        import gguf  # slow to import

        types, data = gguf.GGMLQuantizationType, weights.file.read(both.tensor).reshape(len(both.rows), -1)
        keys = gguf.dequantize(data, types[both.tensor.type_name]).reshape(heads, -1, rank)[:, :plain]
        rows = np.ascontiguousarray(gguf.quantize(keys.swapaxes(1, 2).reshape(-1, plain), types[kind.name]))
        tiles = np.empty(kind.tiled_bytes(heads * rank, plain), np.uint8)
        native.host().tile_matrix(kind.id, native.address(rows), heads * rank, plain, native.address(tiles))
        return tiles

    tiles = Buffer(Region.WEIGHTS, kind.tiled_bytes(heads * rank, plain), transposed)
    return Matrix(tiles, kind, heads * rank, plain), _apart(both, plain, shape.value_dims)[1]
