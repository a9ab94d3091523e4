"""Qwen3.5 and 3.6 MoE: gated DeltaNet and gated attention on an ordinary residual."""

from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Rows
from strata.model.architectures.hybrid import Hybrid
from strata.model.weights import Weights


def describe(weights: Weights, limits: Limits) -> Program:
    model = Hybrid(weights, limits)
    x = model.embed()
    for layer in range(model.layers):
        _add_layer(model, x, layer)
    if not model.has_mtp:
        return model.head(x)

    ops, nextn = model.ops, f"blk.{model.layers}.nextn"
    hidden = model.norm(x, "output_norm")
    model.sample(model.norm(x, "output_norm", outputs_only=True))
    ops.start_drafting(hidden)
    for_token, for_hidden = weights.halves(f"{nextn}.eh_proj", x.width, x.width)
    (x,) = ops.matmul(model.norm(model.embed(), f"{nextn}.enorm"), for_token)
    ops.add_matmul(x, model.norm(hidden, f"{nextn}.hnorm"), for_hidden)
    _add_layer(model, x, model.layers)
    ops.carry(model.norm(x, f"{nextn}.shared_head_norm"))
    model.sample(model.norm(x, f"{nextn}.shared_head_norm", outputs_only=True))
    return ops.finish()


def _add_layer(model: Hybrid, x: Rows, layer: int) -> None:
    model.ops.add_matmul(x, *model.mix(model.norm(x, f"blk.{layer}.attn_norm"), layer, silu_gate=True))
    model.all_experts(model.norm(x, f"blk.{layer}.post_attention_norm"), layer, add_to=x)
