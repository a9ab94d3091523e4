"""DeepSeek V3, R1, Kimi K2 and GLM-4.7-Flash: latent attention, with GLM-4.5's experts and MTP layer."""

import dataclasses
from typing import Any, ClassVar

import msgspec
import numpy as np

from strata.kernels import abi
from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Rows
from strata.kernels.ops.resident import ResidentCache
from strata.model.architectures import latent, layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.glm4moe import GlmConfig, decoder
from strata.model.checkpoint.config import Size
from strata.model.checkpoint.tensors import Checkpoint, Floats, Reader, Wanted
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    # Some files lack expert_gating_func. Only a sigmoid router has a selection bias.
    last_block = weights.count("block_count") - 1
    model = layers.Model(weights, limits, sigmoid_routing=weights.has(f"blk.{last_block}.exp_probs_b.bias"))
    if not weights.setting("expert_weights_norm"):  # this family's files leave the key out when it is false
        if model.routing_rule.scoring == abi.SOFTMAX_SCORING:
            raise weights.refusal("its softmax router's weights are not normalized, as in DeepSeek V2")
        model.routing_rule = dataclasses.replace(model.routing_rule, normalizes=False)
    shape = latent.latent_shape(weights)
    resident = ResidentCache(model.ops, model.layers + model.has_mtp, dense=True)

    def add_attention(x: Rows, block: str) -> None:
        normed = layers.norm(model, x, f"{block}.attn_norm")
        mixed = latent.attend(model, normed, block, shape, resident=resident)
        layers.linear(model, mixed, f"{block}.attn_output", x)

    return decoder(model, add_attention, "ffn_norm")


class DeepseekConfig(GlmConfig, kw_only=True):
    architecture = "deepseek2"
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "glm4_moe_lite", "kimi_k2")

    q_lora_rank: Size | None = None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool = True
    mscale: float = 0.0

    def unsupported_feature(self) -> str | None:
        if self.attention_bias:
            return "attention biases"
        if not self.rope_interleave:
            return "RoPE on pairs that are not adjacent"
        if self.mscale_all_dim and self.mscale != self.mscale_all_dim:
            return "YaRN whose mscale is not its mscale_all_dim"
        return GlmConfig.unsupported_feature(msgspec.structs.replace(self, mscale_all_dim=0.0))

    def settings(self) -> dict[str, Any]:
        values = super().settings() | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": self.q_lora_rank or 0,
            "attention.kv_lora_rank": self.kv_lora_rank,
            "attention.key_length": self.kv_lora_rank + self.qk_rope_head_dim,
            "attention.value_length": self.kv_lora_rank,
            "attention.key_length_mla": self.qk_nope_head_dim + self.qk_rope_head_dim,
            "attention.value_length_mla": self.v_head_dim,
            "rope.dimension_count": self.qk_rope_head_dim,
        }
        if self.mscale_all_dim:
            values["rope.scaling.yarn_log_multiplier"] = 0.1 * self.mscale_all_dim
        return values

    def read(self, checkpoint: Checkpoint, wanted: Wanted) -> Reader:
        if wanted.part not in ("attn_k_b", "attn_v_b"):
            return super().read(checkpoint, wanted)
        heads, plain, rank = self.num_attention_heads, self.qk_nope_head_dim, self.kv_lora_rank
        names = self.names_of(dataclasses.replace(wanted, part="attn_kv_b"))
        both = checkpoint.matrix(names, (heads * (plain + self.v_head_dim), rank))

        def own_part() -> Floats:
            by_head = np.concatenate(list(both.pieces())).reshape(heads, -1, rank)
            return by_head[:, :plain].swapaxes(1, 2) if wanted.part == "attn_k_b" else by_head[:, plain:]

        return Reader.computed(wanted.shape, own_part)


ARCHITECTURE = Architecture(
    DeepseekConfig.architecture, build, DeepseekConfig, {"temperature": 1.0, "top_p": 0.95}
)
