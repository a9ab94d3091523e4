"""Qwen3 MoE: a plain decoder with a norm on each query and key head."""

from typing import Any

from strata.kernels.graph.program import Limits, Program
from strata.kernels.ops.attention import Attention
from strata.model.architectures import layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.settings import attention_shape
from strata.model.checkpoint.config import Config
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    model = layers.Model(weights, limits)
    attention = Attention(model.ops, attention_shape(weights), model.layers)
    x = layers.embed(model)
    for layer in range(model.layers):
        block = f"blk.{layer}"
        layers.add_attention(model, x, block, attention, head_norms=True)
        layers.moe(model, layers.norm(model, x, f"{block}.ffn_norm"), block, x)
    return layers.head(model, x)


class Qwen3Config(Config, kw_only=True):
    architecture = "qwen3moe"
    model_types = ("qwen3_moe",)

    norm_topk_prob: bool = False
    use_sliding_window: bool = False
    mlp_only_layers: tuple[int, ...] = ()
    decoder_sparse_step: int = 1

    def unsupported_feature(self) -> str | None:
        if self.use_sliding_window:
            return "sliding-window attention"
        if self.mlp_only_layers or self.decoder_sparse_step != 1:
            return "layers without experts"
        if not self.norm_topk_prob:
            return "norm_topk_prob off, which GGUF cannot record"
        return super().unsupported_feature()

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"expert_feed_forward_length": self.expert_width}


ARCHITECTURE = Architecture(
    Qwen3Config.architecture, build, Qwen3Config, sampling={"temperature": 0.6, "top_p": 0.95, "top_k": 20}
)
