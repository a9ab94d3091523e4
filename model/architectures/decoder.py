"""The blocks that the architectures share."""

import math

from strata.kernels.abi import MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEAD_GROUP, MAX_TOP_K, MAX_VOCABULARY
from strata.kernels.program import Limits, Program, Region
from strata.kernels.trace import Attention, Rows, Trace
from strata.model.weights import Weights


class Decoder:
    def __init__(self, weights: Weights, limits: Limits) -> None:
        self._weights = weights
        self.layers = weights.count("block_count")
        self._hidden = weights.count("embedding_length")
        self._experts = weights.count("expert_count")
        top_k = weights.count("expert_used_count")
        if self._hidden % 32:
            raise weights.refusal(f"the hidden size is {self._hidden}, not a multiple of 32")
        if self._experts > MAX_EXPERTS or top_k > min(MAX_TOP_K, self._experts):
            raise weights.refusal(
                f"it routes to {top_k} of {self._experts} experts; the limit is {MAX_TOP_K} of {MAX_EXPERTS}"
            )
        self._ops = Trace(limits, self._experts, top_k, weights.number("attention.layer_norm_rms_epsilon"))
        self._vocabulary = (weights.shape("token_embd") or (0,))[0]
        if self._vocabulary >= MAX_VOCABULARY:
            raise weights.refusal(f"it has {self._vocabulary} tokens; the limit is {MAX_VOCABULARY - 1}")
        self._tied = weights.shape("output") is None
        region = Region.WEIGHTS if self._tied else Region.HOST_WEIGHTS
        self._embedding = weights.matrix("token_embd", self._vocabulary, self._hidden, region)

    def attention_shape(self, adjacent_pairs: bool, scale: float | None = None) -> Attention:
        weights = self._weights
        heads = weights.count("attention.head_count")
        kv_heads = weights.count("attention.head_count_kv", heads)
        head_dim = weights.count("attention.key_length", self._hidden // heads)
        if head_dim % 32 or head_dim > MAX_HEAD_DIM:
            raise weights.refusal(
                f"the head dimension is {head_dim}, not a multiple of 32 up to {MAX_HEAD_DIM}"
            )
        if heads % kv_heads or heads > MAX_HEAD_GROUP * kv_heads:
            raise weights.refusal(
                f"{heads} heads do not share {kv_heads} KV heads in equal groups of up to {MAX_HEAD_GROUP}"
            )
        if (rotated := weights.count("rope.dimension_count", head_dim)) != head_dim:
            raise weights.refusal(f"it rotates {rotated} of a head's {head_dim} dimensions, not all")
        if (scaling := weights.setting("rope.scaling.type", "none")) != "none":
            raise weights.refusal(f"it has RoPE scaling ({scaling})")
        return Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=scale or 1 / math.sqrt(head_dim),
            rope_base=weights.number("rope.freq_base", 10000.0),
            adjacent_pairs=adjacent_pairs,
        )

    def embed(self, scale: float = 1.0) -> Rows:
        return self._ops.embed(self._embedding, scale)

    def add_attention(
        self, x: Rows, layer: int, shape: Attention, head_norms: bool = False, scale: float = 1.0
    ) -> None:
        ops, weights, name = self._ops, self._weights, f"blk.{layer}.attn"
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        matrices = [
            weights.matrix(f"{name}_{part}", n * shape.head_dim, x.width) for part, n in heads.items()
        ]
        gains = [weights.floats(f"{name}_{part}_norm", shape.head_dim) for part in "qk" if head_norms]
        queries, keys, values = ops.matmul(ops.norm(x, weights.floats(f"{name}_norm", x.width)), *matrices)
        mixed = ops.attention(shape, queries, keys, values, *gains)
        ops.add_matmul(x, mixed, weights.matrix(f"{name}_output", x.width, mixed.width), scale)

    def add_experts(self, x: Rows, layer: int, scale: float = 1.0) -> None:
        ops, weights, block = self._ops, self._weights, f"blk.{layer}"
        normed = ops.norm(x, weights.floats(f"{block}.ffn_norm", x.width))
        routing = ops.gate(normed, weights.floats(f"{block}.ffn_gate_inp", self._experts, x.width))
        ops.add_experts(x, normed, routing, weights.experts(block, self._experts, x.width), scale)

    def head(self, x: Rows, scale: float = 1.0) -> Program:
        normed = self._ops.norm(x, self._weights.floats("output_norm", x.width), outputs_only=True)
        matrix = self._embedding if self._tied else self._weights.matrix("output", self._vocabulary, x.width)
        (logits,) = self._ops.matmul(normed, matrix, scale=scale)
        return self._ops.pick(logits)
