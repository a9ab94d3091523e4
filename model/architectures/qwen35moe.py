"""Qwen3.5 and 3.6 MoE: gated DeltaNet and gated attention, a gated shared expert, and an MTP layer."""

from typing import Any, ClassVar, Literal

import numpy as np

from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Rows
from strata.kernels.ops.attention import Attention
from strata.kernels.ops.dense import add_matmul
from strata.model.architectures import hybrid, layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.qwen3moe import Qwen3Config
from strata.model.checkpoint.config import Size
from strata.model.checkpoint.tensors import Checkpoint, Floats, Names, Reader, Wanted
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    model = layers.Model(weights, limits)
    recurrent = hybrid.recurrent_layers(model)
    attention = Attention(model.ops, hybrid.attention_shape_of(model, recurrent), recurrent.count(False))

    def add_layer(x: Rows, layer: int) -> None:
        block = f"blk.{layer}"
        normed = layers.norm(model, x, f"{block}.attn_norm")
        if recurrent[layer]:
            add_matmul(model.ops, x, *hybrid.delta_net(model, normed, block, silu_gate=True))
        else:
            add_matmul(model.ops, x, *hybrid.gated_attention(model, normed, block, attention))
        layers.moe(model, layers.norm(model, x, f"{block}.post_attention_norm"), block, x, shared=True)

    x = layers.embed(model)
    for layer in range(model.layers):
        add_layer(x, layer)
    return layers.head_and_mtp(model, x, add_layer)


# transformers has spelled the sparse layers in three ways.
_LayerType = Literal["linear_attention", "full_attention", "indexed_attention", "qwen_sparse_attention"]
_BY_VALUE_HEAD = ("attn_qkv", "ssm_conv1d", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt.bias")


class Qwen35Config(Qwen3Config, kw_only=True):
    architecture = "qwen35moe"
    model_types = ("qwen3_5_moe",)
    aliases: ClassVar[dict[str, tuple[str, ...]]] = Qwen3Config.aliases | {
        "intermediate_size": ("shared_expert_intermediate_size",),
        "mtp_layers": ("mtp_num_hidden_layers",),
    }
    names: ClassVar[Names] = {
        "ssm_dt.bias": ("linear_attn.dt_bias",),
        "nextn.eh_proj": ("/mtp.fc.weight",),
        "nextn.enorm": ("/mtp.pre_fc_norm_embedding.weight",),
        "nextn.hnorm": ("/mtp.pre_fc_norm_hidden.weight",),
        "nextn.shared_head_norm": ("/mtp.norm.weight",),
    }

    head_dim: Size | None = 256
    partial_rotary_factor: float = 0.25
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: Size
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    layer_types: list[_LayerType] | None = None
    full_attention_interval: Size = 4
    mrope_section: tuple[int, int, int] = (11, 11, 10)

    @property
    def recurrent_layers(self) -> list[bool]:
        """Which blocks are DeltaNet. The MTP layer is the last block."""
        if self.layer_types is None:
            trunk = [bool((n + 1) % self.full_attention_interval) for n in range(self.num_hidden_layers)]
        else:
            trunk = [kind == "linear_attention" for kind in self.layer_types]
        return trunk + [False] * self.has_mtp

    def unsupported_feature(self) -> str | None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            return f"{len(self.layer_types)} layer types for {self.num_hidden_layers} layers"
        if self.linear_key_head_dim != self.linear_value_head_dim:
            return "DeltaNet keys and values of different sizes, which GGUF cannot record"
        if self.linear_num_value_heads % self.linear_num_key_heads:
            return "DeltaNet value heads that are no multiple of the key heads"
        return super().unsupported_feature()

    def settings(self) -> dict[str, Any]:
        recurrent = self.recurrent_layers
        return super().settings() | {
            "rope.dimension_sections": [*self.mrope_section, 0],
            "expert_shared_feed_forward_length": self.shared_expert_intermediate_size,
            "attention.recurrent_layers": recurrent,
            "full_attention_interval": [*recurrent, False].index(False) + 1,
            "ssm.conv_kernel": self.linear_conv_kernel_dim,
            "ssm.state_size": self.linear_key_head_dim,
            "ssm.group_count": self.linear_num_key_heads,
            "ssm.time_step_rank": self.linear_num_value_heads,
            "ssm.inner_size": self.linear_num_value_heads * self.linear_value_head_dim,
        }

    def tensor_sizes(self) -> dict[str, int]:
        return super().tensor_sizes() | {"ffn_down_shexp": self.shared_expert_intermediate_size}

    def optional_tensors(self) -> set[str]:
        return super().optional_tensors() | {"ffn_gate_inp_shexp", "nextn.shared_head_norm"}

    def mtp_prefixes(self) -> tuple[str, ...]:
        return "mtp.layers.0.", "mtp."

    def read(self, checkpoint: Checkpoint, wanted: Wanted) -> Reader:
        reader, part = super().read(checkpoint, wanted), wanted.part
        if "norm" in part and part != "ssm_norm":
            return reader.changed(lambda gains: gains + np.float32(1))
        if part == "ssm_out":
            return reader.changed(lambda matrix: self._tile_value_heads(matrix.T).T)
        if part == "ssm_a":
            reader = reader.changed(lambda logs: -np.exp(logs, dtype=np.float64).astype(np.float32))
        return reader.changed(self._tile_value_heads) if part in (*_BY_VALUE_HEAD, "ssm_a") else reader

    def _tile_value_heads(self, rows: Floats) -> Floats:
        """Reorders the value heads, which are the last rows. Each has one row, or one for each dimension.

        A checkpoint keeps those of one key head together. In GGUF, value head j has key head j % keys.
        """
        keys, heads = self.linear_num_key_heads, self.linear_num_value_heads
        start = 0 if len(rows) == heads else len(rows) - heads * self.linear_value_head_dim
        order = np.arange(start, len(rows)).reshape(keys, heads // keys, -1).swapaxes(0, 1).ravel()
        return np.concatenate([rows[:start], rows[order]])


ARCHITECTURE = Architecture(
    Qwen35Config.architecture, build, Qwen35Config, sampling={"temperature": 1.0, "top_p": 0.95, "top_k": 20}
)
