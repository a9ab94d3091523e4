"""GLM-4.5 to 4.7: dense leading layers, sigmoid routing, a shared expert, and an MTP layer."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Rows
from strata.kernels.ops.attention import Attention
from strata.model.architectures import layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.settings import attention_shape
from strata.model.checkpoint.config import Config, Count, Size
from strata.model.checkpoint.tensors import Checkpoint
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    model = layers.Model(weights, limits, sigmoid_routing=True)
    attention = Attention(model.ops, attention_shape(weights), model.layers + model.has_mtp)

    def add_attention(x: Rows, block: str) -> None:
        layers.add_attention(model, x, block, attention, head_norms=weights.has(f"{block}.attn_q_norm"))

    return decoder(model, add_attention, "post_attention_norm")


def decoder(model: layers.Model, add_attention: Callable[[Rows, str], None], ffn_norm: str) -> Program:
    """All of the model but its attention, which takes the residual and the block's name."""
    weights, dense_layers = model.weights, layers.leading_dense_layers(model)

    def add_layer(x: Rows, layer: int) -> None:
        block = f"blk.{layer}"
        add_attention(x, block)
        normed = layers.norm(model, x, f"{block}.{ffn_norm}")
        if layer < dense_layers:
            layers.dense_ffn(model, normed, block, add_to=x)
        else:
            layers.moe(model, normed, block, x, shared=weights.has(f"{block}.ffn_down_shexp"))

    x = layers.embed(model)
    for layer in range(model.layers):
        add_layer(x, layer)
    return layers.head_and_mtp(model, x, add_layer)


class GlmConfig(Config, kw_only=True):
    architecture = "glm4moe"
    model_types: ClassVar[tuple[str, ...]] = ("glm4_moe",)
    aliases: ClassVar[dict[str, tuple[str, ...]]] = Config.aliases | {
        "num_local_experts": ("n_routed_experts",),
        "mtp_layers": ("num_nextn_predict_layers", "num_mtp_layers"),
    }

    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float = 0.5
    first_k_dense_replace: Count = 1
    n_shared_experts: Count = 1
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    use_qk_norm: bool = False

    def completed(self, checkpoint: Checkpoint) -> Self:
        # The MTP layer's copies of the embedding and the head.
        checkpoint.skip(tuple(self.mtp_prefixes()[0] + name for name in ("embed_tokens", "shared_head.head")))
        return super().completed(checkpoint)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "leading_dense_block_count": self.first_k_dense_replace,
            "expert_feed_forward_length": self.expert_width,
            "expert_shared_count": self.n_shared_experts,
            "expert_gating_func": 2,
            "expert_group_count": self.n_group,
            "expert_group_used_count": self.topk_group,
            "expert_weights_norm": self.norm_topk_prob,
            "expert_weights_scale": self.routed_scaling_factor,
        }

    def tensor_sizes(self) -> dict[str, int]:
        return super().tensor_sizes() | {"ffn_down_shexp": self.n_shared_experts * self.expert_width}

    def optional_tensors(self) -> set[str]:
        present = {
            "exp_probs_b.bias": True,
            "nextn.shared_head_norm": True,
            "attn_q_norm": self.use_qk_norm,
            "ffn_down_shexp": self.n_shared_experts > 0,
            **{f"attn_{part}.bias": self.attention_bias for part in "qkv"},
        }
        return super().optional_tensors() | {name for name, there in present.items() if there}

    def mtp_prefixes(self) -> tuple[str, ...]:
        return (f"model.layers.{self.num_hidden_layers}.",)


ARCHITECTURE = Architecture(GlmConfig.architecture, build, GlmConfig, {"temperature": 1.0, "top_p": 0.95})
