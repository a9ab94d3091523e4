"""MiniMax-M2: sigmoid routing, and norms over whole rows of queries and keys."""

from typing import Any

from strata.kernels.graph.program import Limits, Program
from strata.kernels.ops.attention import Attention
from strata.model.architectures import layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.settings import attention_shape
from strata.model.checkpoint.config import Config, Size
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    model = layers.Model(weights, limits, sigmoid_routing=True)
    attention = Attention(model.ops, attention_shape(weights), model.layers)
    x = layers.embed(model)
    for layer in range(model.layers):
        block = f"blk.{layer}"
        queries, keys, values = layers.project_qkv(model, x, block, attention)
        queries = layers.norm(model, queries, f"{block}.attn_q_norm")
        keys = layers.norm(model, keys, f"{block}.attn_k_norm")
        layers.linear(model, attention.attend(queries, keys, values), f"{block}.attn_output", add_to=x)
        layers.moe(model, layers.norm(model, x, f"{block}.ffn_norm"), block, x)
    return layers.head(model, x)


class MiniMaxConfig(Config, kw_only=True):
    architecture = "minimax-m2"
    model_types = ("minimax_m2",)

    head_dim: Size | None = 128
    rope_theta: float = 5e6
    rotary_dim: Size | None = None

    def settings(self) -> dict[str, Any]:
        values = super().settings() | {
            "expert_feed_forward_length": self.expert_width,
            "expert_gating_func": 2,
        }
        return values | ({"rope.dimension_count": self.rotary_dim} if self.rotary_dim else {})

    def optional_tensors(self) -> set[str]:
        return super().optional_tensors() | {"exp_probs_b.bias"}


ARCHITECTURE = Architecture(
    MiniMaxConfig.architecture, build, MiniMaxConfig, {"temperature": 1.0, "top_p": 0.95, "top_k": 40}
)
