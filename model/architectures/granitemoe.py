"""Granite MoE: a plain decoder with four constant multipliers."""

from typing import Any, ClassVar

from strata.kernels.graph.program import Limits, Program
from strata.kernels.ops.attention import Attention
from strata.model.architectures import layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.settings import attention_shape
from strata.model.checkpoint.config import Config
from strata.model.checkpoint.tensors import Checkpoint, Names, Reader, Wanted
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    model = layers.Model(weights, limits)
    weights.number("attention.scale")
    if (
        weights.setting("rope.scaling.finetuned") is False
    ):  # which llama.cpp reads as "no RoPE" in this family
        raise weights.refusal("its attention has no RoPE")
    shape = attention_shape(weights, adjacent_pairs=True)
    attention = Attention(model.ops, shape, model.layers)
    residual_scale = weights.number("residual_scale")
    x = layers.embed(model, weights.number("embedding_scale"))
    for layer in range(model.layers):
        block = f"blk.{layer}"
        layers.add_attention(model, x, block, attention, scale=residual_scale)
        layers.moe(model, layers.norm(model, x, f"{block}.ffn_norm"), block, x, scale=residual_scale)
    return layers.head(model, x, 1 / weights.number("logit_scale"))


class GraniteConfig(Config, kw_only=True):
    architecture = "granitemoe"
    model_types = ("granitemoe",)
    names: ClassVar[Names] = {
        "ffn_gate_inp": ("block_sparse_moe.router.weight",),
        "ffn_gate_up_exps": ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        "ffn_down_exps": ("block_sparse_moe.experts.down_proj",),
    }

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    logits_scaling: float = 1.0

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "attention.scale": self.attention_multiplier,
            "embedding_scale": self.embedding_multiplier,
            "residual_scale": self.residual_multiplier,
            "logit_scale": self.logits_scaling,
        }

    def read(self, checkpoint: Checkpoint, wanted: Wanted) -> Reader:
        reader = super().read(checkpoint, wanted)
        if wanted.part not in ("attn_q", "attn_k"):
            return reader
        # In GGUF this architecture rotates adjacent pairs; transformers pairs the two halves of a head.
        halves = (-1, 2, self.head_size // 2, self.hidden_size)
        return reader.changed(lambda rows: rows.reshape(halves).swapaxes(1, 2))


ARCHITECTURE = Architecture(GraniteConfig.architecture, build, GraniteConfig)
