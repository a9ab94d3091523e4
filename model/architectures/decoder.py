"""The blocks that all architectures share."""

import math
from functools import cached_property

from strata.kernels.abi import MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEAD_GROUP, MAX_TOP_K, MAX_VOCABULARY
from strata.kernels.graph.program import Limits, Program, Region
from strata.kernels.graph.trace import Matrix, Operand, Rows, Trace
from strata.kernels.ops.attention import Attention, AttentionShape
from strata.model.weights import Weights


class Decoder:
    def __init__(self, weights: Weights, limits: Limits) -> None:
        self.weights = weights
        self.layers = weights.count("block_count")
        self.hidden = weights.count("embedding_length")
        self.experts = weights.count("expert_count")
        top_k = weights.count("expert_used_count")
        if self.hidden % 32:
            raise weights.refusal(f"the hidden size is {self.hidden}, not a multiple of 32")
        if self.experts > MAX_EXPERTS or top_k > min(MAX_TOP_K, self.experts):
            raise weights.refusal(
                f"it routes to {top_k} of {self.experts} experts; the limit is {MAX_TOP_K} of {MAX_EXPERTS}"
            )
        self.ops = Trace(limits, self.experts, top_k, weights.number("attention.layer_norm_rms_epsilon"))
        self._vocabulary = (weights.shape("token_embd") or (0,))[0]
        if self._vocabulary >= MAX_VOCABULARY:
            raise weights.refusal(f"it has {self._vocabulary} tokens; the limit is {MAX_VOCABULARY - 1}")
        self._tied = weights.shape("output") is None
        region = Region.WEIGHTS if self._tied else Region.HOST_WEIGHTS
        self._embedding = weights.matrix("token_embd", self._vocabulary, self.hidden, region)

    def attention_shape(self, adjacent_pairs: bool, scale: float | None = None) -> AttentionShape:
        weights = self.weights
        heads = weights.count("attention.head_count")
        kv_heads = weights.count("attention.head_count_kv", heads)
        head_dim = weights.count("attention.key_length", self.hidden // heads)
        if head_dim % 32 or head_dim > MAX_HEAD_DIM:
            raise weights.refusal(
                f"the head dimension is {head_dim}, not a multiple of 32 up to {MAX_HEAD_DIM}"
            )
        if heads % kv_heads or heads > MAX_HEAD_GROUP * kv_heads:
            raise weights.refusal(
                f"{heads} heads do not share {kv_heads} KV heads in equal groups of up to {MAX_HEAD_GROUP}"
            )
        if (rotated := weights.count("rope.dimension_count", head_dim)) % 2 or rotated > head_dim:
            raise weights.refusal(f"it rotates {rotated} of a head's {head_dim} dimensions")
        if (scaling := weights.setting("rope.scaling.type", "none")) != "none":
            raise weights.refusal(f"it has RoPE scaling ({scaling})")
        return AttentionShape(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=scale or 1 / math.sqrt(head_dim),
            rope_base=weights.number("rope.freq_base", 10000.0),
            rope_dims=rotated,
            adjacent_pairs=adjacent_pairs,
        )

    def embed(self, scale: float = 1.0) -> Rows:
        return self.ops.embed(self._embedding, scale)

    def norm(self, x: Rows, name: str, outputs_only: bool = False) -> Operand:
        return self.ops.norm(x, self.weights.floats(name, x.width), outputs_only)

    def add_attention(
        self, x: Rows, layer: int, attention: Attention, head_norms: bool = False, scale: float = 1.0
    ) -> None:
        ops, weights, block, shape = self.ops, self.weights, f"blk.{layer}", attention.shape
        rows, kv_rows = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        parts = weights.stacked(f"{block}.", "attn_qkv", x.width, attn_q=rows, attn_k=kv_rows, attn_v=kv_rows)
        gains = [weights.floats(f"{block}.attn_{part}_norm", shape.head_dim) for part in "qk" if head_norms]
        queries, keys, values = ops.matmul(
            self.norm(x, f"{block}.attn_norm"), *(part.matrix() for part in parts)
        )
        mixed = attention.attend(queries, keys, values, *gains)
        ops.add_matmul(x, mixed, weights.matrix(f"{block}.attn_output", x.width, mixed.width), scale)

    def add_experts(self, x: Rows, layer: int, scale: float = 1.0) -> None:
        block = f"blk.{layer}"
        normed = self.norm(x, f"{block}.ffn_norm")
        routing = self.ops.gate(normed, self.weights.floats(f"{block}.ffn_gate_inp", self.experts, x.width))
        self.ops.add_experts(x, normed, routing, self.weights.experts(block, self.experts, x.width), scale)

    def sample(self, normed: Operand, scale: float = 1.0) -> None:
        self.ops.sample(*self.ops.matmul(normed, self._output, scale=scale))

    def head(self, x: Rows, scale: float = 1.0) -> Program:
        self.sample(self.norm(x, "output_norm", outputs_only=True), scale)
        return self.ops.finish()

    @cached_property
    def _output(self) -> Matrix:
        return self._embedding if self._tied else self.weights.matrix("output", self._vocabulary, self.hidden)
