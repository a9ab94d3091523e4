"""The blocks that model families share. Each function records its ops in the model's trace."""

import dataclasses
from collections.abc import Callable
from functools import cached_property

from strata.kernels import abi
from strata.kernels.abi import MAX_EXPERTS, MAX_TOP_K, MAX_VOCABULARY
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Matrix, Operand, Rows, Trace
from strata.kernels.ops import activations, dense, experts, sampling
from strata.kernels.ops.attention import Attention, AttentionShape
from strata.kernels.ops.dense import add_matmul, matmul
from strata.model.architectures.settings import routing_rule
from strata.model.gguf.mtp import FOREIGN_DRAFTERS
from strata.model.weights import Weights


class Model:
    """What every block needs: the weights, the trace, and the sizes that all layers share."""

    def __init__(
        self,
        weights: Weights,
        limits: Limits,
        *,
        sigmoid_routing: bool = False,
        activation: int = abi.SWIGLU,
        activation_limit: float = 0.0,
    ) -> None:
        self.weights = weights
        self.activation, self.activation_limit = activation, activation_limit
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
        self.routing_rule = routing_rule(weights, sigmoid_routing)

        self.layers, mtp_blocks = weights.blocks()  # the MTP layer is block number `layers`
        # A model with pruned experts may keep all of them in its MTP layer, which then cannot be loaded.
        router = f"blk.{self.layers}.ffn_gate_inp"
        self.has_mtp = limits.mtp and bool(mtp_blocks) and weights.size(router, 0) == self.experts
        for layer in mtp_blocks:
            weights.skip(f"blk.{layer}.")
        weights.skip(*FOREIGN_DRAFTERS)
        weights.skip("v.", "a.", "mm.")  # Ollama's files hold the vision and audio encoders too

        self.vocabulary = weights.size("token_embd", 0)
        if self.vocabulary >= MAX_VOCABULARY:
            raise weights.refusal(f"it has {self.vocabulary} tokens; the limit is {MAX_VOCABULARY - 1}")
        self._tied = not weights.has("output")
        load = weights.plain_matrix if self._tied else weights.table
        self.embedding = load("token_embd", self.vocabulary, self.hidden)

    @cached_property
    def output(self) -> Matrix:
        matrix = self.embedding if self._tied else self.weights.matrix("output", self.vocabulary, self.hidden)
        return dataclasses.replace(matrix, cap=self.weights.optional_number("final_logit_softcapping"))


def embed(model: Model, scale: float = 1.0) -> Rows:
    return dense.embed(model.ops, model.embedding, model.hidden, scale)


def norm(model: Model, x: Rows, name: str, outputs_only: bool = False) -> Operand:
    return dense.norm(model.ops, x, model.weights.floats(name, x.width), outputs_only)


def linear(model: Model, x: Operand, name: str, add_to: Rows | None = None, scale: float = 1.0) -> Rows:
    """Projects x to the hidden size. Without `add_to`, the result is new rows."""
    matrix = model.weights.matrix(name, model.hidden, x.width)
    if add_to is None:
        return matmul(model.ops, x, matrix, scale=scale)[0]
    add_matmul(model.ops, add_to, x, matrix, scale)
    return add_to


def attention_by_layer(model: Model, shapes: list[AttentionShape]) -> list[Attention]:
    """Layers of one shape share an Attention."""
    shared = {shape: Attention(model.ops, shape, shapes.count(shape)) for shape in dict.fromkeys(shapes)}
    return [shared[shape] for shape in shapes]


def project_qkv(
    model: Model, x: Rows, block: str, attention: Attention, own_values: bool = True
) -> tuple[Rows, Rows, Rows]:
    """The queries, keys and values of attn_norm(x). Without `own_values`, the keys serve as values too."""
    shape, normed = attention.shape, norm(model, x, f"{block}.attn_norm")
    rows = {"attn_q": shape.heads * shape.head_dim, "attn_k": shape.kv_heads * shape.head_dim}
    if own_values:
        rows["attn_v"] = rows["attn_k"]
    parts = model.weights.stacked(f"{block}.", "attn_qkv", x.width, **rows)
    products = matmul(model.ops, normed, *(part.matrix() for part in parts))
    return products[0], products[1], products[-1]


def head_gains(model: Model, prefix: str, dim: int) -> tuple[Buffer, Buffer]:
    """The weights of the norms on each query head and each key head."""
    return model.weights.floats(f"{prefix}q_norm", dim), model.weights.floats(f"{prefix}k_norm", dim)


def add_attention(
    model: Model, x: Rows, block: str, attention: Attention, head_norms: bool = False, scale: float = 1.0
) -> None:
    """x += scale * attention(attn_norm(x))"""
    projected = project_qkv(model, x, block, attention)
    gains = head_gains(model, f"{block}.attn_", attention.shape.head_dim) if head_norms else (None, None)
    linear(model, attention.attend(*projected, *gains), f"{block}.attn_output", x, scale)


def leading_dense_layers(model: Model) -> int:
    """How many layers at the start have a plain MLP in place of experts."""
    count = model.weights.optional_count("leading_dense_block_count")
    if count >= model.layers:
        raise model.weights.refusal("none of its layers has experts")
    return count


def moe(
    model: Model,
    x: Operand,
    block: str,
    add_to: Rows | None = None,
    *,
    shared: bool = False,
    scale: float = 1.0,
    by_token: Buffer | None = None,
) -> Rows:
    """The routed experts and, with `shared`, the shared one. Without `add_to`, the result is new rows."""
    routing = route(model, x, block, by_token)
    if shared:  # recorded between the gate and the experts, so it runs while the CPU computes the misses
        add_to = dense_ffn(model, x, block, "_shexp", add_to)
    return routed_experts(model, x, routing, block, add_to, scale)


def route(model: Model, x: Operand, block: str, by_token: Buffer | None = None) -> experts.Routing:
    """`by_token` is a table of each token's experts, which the router then only weighs."""
    weights, name = model.weights, f"{block}.ffn_gate_inp"
    # BF16 routers stay BF16, for the tensor cores, unless a prediction has to apply another layer's norm.
    bias = weights.optional_floats(f"{name}.bias", model.experts)
    stays = weights.all_of_type("ffn_gate_inp", "BF16") and not x.normed and not bias
    matrix = (weights.plain_matrix if stays else weights.floats)(name, model.experts, x.width)
    is_biased = model.routing_rule.scoring != abi.SOFTMAX_SCORING and not by_token
    selection_bias = (
        weights.optional_floats(f"{block}.exp_probs_b.bias", model.experts) if is_biased else None
    )
    return experts.gate(model.ops, x, matrix, bias, selection_bias, model.routing_rule, by_token)


def routed_experts(
    model: Model,
    x: Operand,
    routing: experts.Routing,
    block: str,
    add_to: Rows | None = None,
    scale: float = 1.0,
) -> Rows:
    shape = model.weights.experts(block, model.experts, x.width, model.activation, model.activation_limit)
    scale *= model.weights.optional_number("expert_weights_scale") or 1.0
    out = add_to or model.ops.rows(x.width)
    experts.add_experts(model.ops, out, x, routing, shape, scale, replaces=add_to is None)
    return out


def dense_ffn(model: Model, x: Operand, block: str, suffix: str = "", add_to: Rows | None = None) -> Rows:
    """A gated MLP. If the file has `ffn_gate_inp` with the same suffix, its sigmoid scales the result."""
    ops, weights = model.ops, model.weights
    width = weights.size(f"{block}.ffn_down{suffix}", -1)
    rows = {"gate": width, "up": width}
    if suffix and weights.has(f"{block}.ffn_gate_inp{suffix}"):
        rows["gate_inp"] = 1
    matrices = [weights.matrix(f"{block}.ffn_{name}{suffix}", count, x.width) for name, count in rows.items()]
    gate, up, *share = matmul(ops, x, *matrices)
    assert model.activation in (abi.SWIGLU, abi.GEGLU)
    activate = activations.geglu if model.activation == abi.GEGLU else activations.swiglu
    return linear(
        model,
        activate(ops, gate, up, share[0] if share else None, model.activation_limit),
        f"{block}.ffn_down{suffix}",
        add_to,
    )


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
    final_norm = mtp_final_norm(model)
    sampling.carry(ops, norm(model, x, final_norm))
    sample(model, norm(model, x, final_norm, outputs_only=True))
    return ops.finish()


def mtp_final_norm(model: Model) -> str:
    own = f"blk.{model.layers}.nextn.shared_head_norm"
    return own if model.weights.has(own) else "output_norm"
