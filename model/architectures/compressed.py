"""The attention block of DeepSeek V4. A layer sees a short window, and its past as compressed rows."""

import dataclasses

from strata.kernels import abi
from strata.kernels.graph.trace import Matrix, Operand, Rows
from strata.kernels.ops import activations
from strata.kernels.ops.compressed_attention import Compressor, Indexer, compressed_attention
from strata.kernels.ops.dense import head_matmul, matmul
from strata.kernels.ops.resident import ResidentCache
from strata.kernels.ops.rope import Rope
from strata.model.architectures import layers
from strata.model.architectures.settings import yarn

_INDEXED_RATIO = abi.BLOCK  # its groups overlap, and an indexer chooses among them
_RATIOS = (0, _INDEXED_RATIO, 128)


class CompressedAttention:
    def __init__(self, model: layers.Model) -> None:
        self._model, weights = model, model.weights
        self._heads, self._dim, self._index_heads, self._index_dim = (
            weights.count(f"attention.{owner}{key}")
            for owner in ("", "indexer.")
            for key in ("head_count", "key_length")
        )
        ratios = weights.integers("attention.compress_ratios", model.layers)
        self._ratios = [*ratios[: model.layers], 0]  # the MTP layer has only its window
        self._resident = ResidentCache(model.ops, self._ratios.count(_INDEXED_RATIO))
        rotated = weights.count("rope.dimension_count")
        if unknown := set(self._ratios).difference(_RATIOS):
            raise weights.refusal(f"it compresses by {min(unknown)}; supported are {_RATIOS}")
        dims = (rotated, self._dim, self._index_dim)
        if any(dim % 32 or not rotated <= dim <= abi.MAX_LATENT_RANK for dim in dims):
            raise weights.refusal(
                f"its RoPE, heads and indexer have {dims} dimensions; all must be multiples of 32, "
                f"from RoPE's up to {abi.MAX_LATENT_RANK}"
            )
        if self._index_heads > abi.MAX_INDEX_HEADS:
            raise weights.refusal(
                f"its indexer has {self._index_heads} heads; the limit is {abi.MAX_INDEX_HEADS}"
            )
        scaling, base = yarn(weights, truncates=True), weights.number("attention.compress_rope_freq_base")
        self._plain_rope = Rope(weights.number("rope.freq_base", 10000.0), rotated, adjacent_pairs=True)
        self._compress_rope = Rope(
            base, rotated, True, scaling and dataclasses.replace(scaling, magnitude=1.0)
        )

    def attend(self, x: Operand, layer: int) -> Rows:
        model, block, ratio, dim = self._model, f"blk.{layer}", self._ratios[layer], self._dim
        ops, weights = model.ops, model.weights
        low, cells, *pooling = matmul(
            ops,
            x,
            weights.matrix(f"{block}.attn_q_a", weights.count("attention.q_lora_rank"), x.width),
            weights.matrix(f"{block}.attn_kv", dim, x.width),
            *self._pooling_matrices(f"{block}.attn", dim, ratio),
        )
        low = layers.norm(model, low, f"{block}.attn_q_a_norm")
        to_queries = [weights.matrix(f"{block}.attn_q_b", self._heads * dim, low.width)]
        if ratio == _INDEXED_RATIO:
            to_queries.append(
                weights.matrix(f"{block}.indexer.attn_q_b", self._index_heads * self._index_dim, low.width)
            )
        queries, *index_queries = matmul(ops, low, *to_queries)
        mixed = compressed_attention(
            ops,
            queries,
            cells,
            weights.floats(f"{block}.attn_kv_a_norm", dim),
            weights.floats(f"{block}.attn_sinks", self._heads),
            self._compress_rope if ratio else self._plain_rope,
            weights.count("attention.sliding_window"),
            self._compressor(f"{block}.attn", pooling, dim, ratio) if ratio else None,
            self._indexer(x, block, *index_queries) if index_queries else None,
        )
        grouped = head_matmul(ops, mixed, self._group_matrices(f"{block}.attn_output_a"))
        return layers.linear(model, activations.quantize(ops, grouped), f"{block}.attn_output_b")

    def _pooling_matrices(self, owner: str, dim: int, ratio: int) -> list[Matrix]:
        rows, weights = 2 * dim if ratio == _INDEXED_RATIO else dim, self._model.weights
        return [
            weights.matrix(f"{owner}_compressor_{part}", rows, self._model.hidden)
            for part in ("kv", "gate")
            if ratio
        ]

    def _compressor(self, owner: str, pooling: list[Rows], dim: int, ratio: int) -> Compressor:
        (values, gates), floats = pooling, self._model.weights.floats
        place_bias = floats(f"{owner}_compressor_ape", ratio, values.width)
        return Compressor(values, gates, place_bias, floats(f"{owner}_compressor_norm", dim), ratio)

    def _indexer(self, x: Operand, block: str, queries: Rows) -> Indexer:
        weights, name, shape = self._model.weights, f"{block}.indexer", (self._index_dim, _INDEXED_RATIO)
        to_weights = weights.matrix(f"{name}.proj", self._index_heads, x.width)
        head_weights, *pooling = matmul(self._model.ops, x, to_weights, *self._pooling_matrices(name, *shape))
        keys = self._compressor(name, pooling, *shape)
        return Indexer(queries, head_weights, keys, weights.count("attention.indexer.top_k"), self._resident)

    def _group_matrices(self, name: str) -> Matrix:
        """Each group of heads has its own. Files hold them stacked, or along a third axis."""
        weights = self._model.weights
        groups, rows = (
            weights.count("attention.output_group_count"),
            weights.count("attention.output_lora_rank"),
        )
        if self._heads % groups or rows % 32:
            raise weights.refusal(
                f"{self._heads} heads do not form {groups} groups, or {rows} is no multiple of 32"
            )
        columns = self._heads // groups * self._dim
        if weights.size(name, 0) == groups:
            return weights.head_matrices(name, groups, rows, columns)
        return weights.matrix(name, groups * rows, columns)
