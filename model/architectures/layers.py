"""The blocks that model families share. Each function records its ops in the model's trace."""

import math
from collections.abc import Callable
from functools import cached_property

from strata.kernels.abi import MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEAD_GROUP, MAX_TOP_K, MAX_VOCABULARY
from strata.kernels.graph.buffer import Region
from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Matrix, Operand, Rows, Trace
from strata.kernels.ops import activations, dense, experts, sampling
from strata.kernels.ops.attention import Attention, AttentionShape
from strata.kernels.ops.dense import add_matmul, matmul
from strata.model.weights import Weights


class Model:
    """What every block needs: the weights, the trace, and the sizes that all layers share."""

    def __init__(self, weights: Weights, limits: Limits) -> None:
        self.weights = weights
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

        self.layers, mtp_blocks = weights.blocks()  # the MTP layer is block number `layers`
        # A model with pruned experts may keep all of them in its MTP layer, which then cannot be loaded.
        router = f"blk.{self.layers}.ffn_gate_inp"
        self.has_mtp = limits.mtp and bool(mtp_blocks) and weights.size(router, 0) == self.experts
        for layer in mtp_blocks:
            weights.skip(f"blk.{layer}.")

        self.vocabulary = weights.size("token_embd", 0)
        if self.vocabulary >= MAX_VOCABULARY:
            raise weights.refusal(f"it has {self.vocabulary} tokens; the limit is {MAX_VOCABULARY - 1}")
        self._tied = not weights.has("output")
        region = Region.WEIGHTS if self._tied else Region.HOST_WEIGHTS
        self.embedding = weights.matrix("token_embd", self.vocabulary, self.hidden, region)

    @cached_property
    def output(self) -> Matrix:
        return self.embedding if self._tied else self.weights.matrix("output", self.vocabulary, self.hidden)


def embed(model: Model, scale: float = 1.0) -> Rows:
    return dense.embed(model.ops, model.embedding, scale)


def norm(model: Model, x: Rows, name: str, outputs_only: bool = False) -> Operand:
    return dense.norm(model.ops, x, model.weights.floats(name, x.width), outputs_only)


def attention_shape(model: Model, adjacent_pairs: bool = False, scale: float | None = None) -> AttentionShape:
    weights = model.weights
    heads = weights.count("attention.head_count")
    kv_heads = weights.count("attention.head_count_kv", heads)
    head_dim = weights.count("attention.key_length", model.hidden // heads)
    if head_dim % 32 or head_dim > MAX_HEAD_DIM:
        raise weights.refusal(f"the head dimension is {head_dim}, not a multiple of 32 up to {MAX_HEAD_DIM}")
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


def add_attention(
    model: Model, x: Rows, block: str, attention: Attention, head_norms: bool = False, scale: float = 1.0
) -> None:
    """x += scale * attention(attn_norm(x))"""
    ops, weights, shape = model.ops, model.weights, attention.shape
    normed = norm(model, x, f"{block}.attn_norm")
    rows, kv_rows = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    parts = weights.stacked(f"{block}.", "attn_qkv", x.width, attn_q=rows, attn_k=kv_rows, attn_v=kv_rows)
    gains = [weights.floats(f"{block}.attn_{part}_norm", shape.head_dim) for part in "qk" if head_norms]
    queries, keys, values = matmul(ops, normed, *(part.matrix() for part in parts))
    mixed = attention.attend(queries, keys, values, *gains)
    add_matmul(ops, x, mixed, weights.matrix(f"{block}.attn_output", x.width, mixed.width), scale)


def moe(
    model: Model,
    x: Operand,
    block: str,
    add_to: Rows | None = None,
    *,
    shared: bool = False,
    scale: float = 1.0,
) -> Rows:
    """The routed experts and, with `shared`, the shared one. Without `add_to`, the result is new rows."""
    ops, weights = model.ops, model.weights
    # BF16 routers stay BF16, for the tensor cores, unless a prediction has to apply another layer's norm.
    load = weights.matrix if weights.all_of_type("ffn_gate_inp", "BF16") and not x.normed else weights.floats
    routing = experts.gate(ops, x, load(f"{block}.ffn_gate_inp", model.experts, x.width))
    out = dense_ffn(model, x, block, "_shexp", add_to) if shared else add_to
    assert out
    experts.add_experts(ops, out, x, routing, weights.experts(block, model.experts, x.width), scale)
    return out


def dense_ffn(model: Model, x: Operand, block: str, suffix: str = "", add_to: Rows | None = None) -> Rows:
    """A gated MLP. If the file has `ffn_gate_inp` with the same suffix, its sigmoid scales the result."""
    ops, weights = model.ops, model.weights
    width = weights.size(f"{block}.ffn_down{suffix}", -1)
    rows = {"gate": width, "up": width}
    if suffix and weights.has(f"{block}.ffn_gate_inp{suffix}"):
        rows["gate_inp"] = 1
    gate, up, *share = matmul(
        ops,
        x,
        *(weights.matrix(f"{block}.ffn_{name}{suffix}", count, x.width) for name, count in rows.items()),
    )
    activated = activations.swiglu(ops, gate, up, row_gate=share[0] if share else None)
    down = weights.matrix(f"{block}.ffn_down{suffix}", x.width, width)
    if add_to:
        add_matmul(ops, add_to, activated, down)
    return add_to or matmul(ops, activated, down)[0]


def sample(model: Model, normed: Operand, scale: float = 1.0) -> None:
    sampling.sample(model.ops, *matmul(model.ops, normed, model.output, scale=scale))


def head(model: Model, x: Rows, scale: float = 1.0) -> Program:
    """Ends a model that has no MTP layer."""
    sample(model, norm(model, x, "output_norm", outputs_only=True), scale)
    return model.ops.finish()


def head_and_mtp(model: Model, x: Rows, add_layer: Callable[[Rows, int], None]) -> Program:
    """Ends a model. Its MTP layer joins the final state to the next token, and runs one more layer."""
    if not model.has_mtp:
        return head(model, x)
    ops, nextn = model.ops, f"blk.{model.layers}.nextn"
    hidden = norm(model, x, "output_norm")
    sample(model, norm(model, x, "output_norm", outputs_only=True))
    sampling.start_drafting(ops, hidden)
    for_token, for_hidden = model.weights.halves(f"{nextn}.eh_proj", x.width, x.width)
    (x,) = matmul(ops, norm(model, embed(model), f"{nextn}.enorm"), for_token)
    add_matmul(ops, x, norm(model, hidden, f"{nextn}.hnorm"), for_hidden)
    add_layer(x, model.layers)
    own_norm = f"{nextn}.shared_head_norm"
    final_norm = own_norm if model.weights.has(own_norm) else "output_norm"
    sampling.carry(ops, norm(model, x, final_norm))
    sample(model, norm(model, x, final_norm, outputs_only=True))
    return ops.finish()
