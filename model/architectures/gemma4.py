"""Gemma 4 26B-A4B: window and global layers of unlike shapes, and a dense MLP beside the experts."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from strata.kernels import abi
from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Rows
from strata.kernels.ops import dense
from strata.kernels.ops.attention import AttentionShape
from strata.model.architectures import layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.settings import attention_shape, sliding_layers
from strata.model.checkpoint.config import Config, Count, Size
from strata.model.checkpoint.tensors import Checkpoint, Names, Reader, Wanted
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    model = layers.Model(weights, limits, activation=abi.GEGLU)
    x = layers.embed(model, math.sqrt(model.hidden))
    for layer, attention in enumerate(layers.attention_by_layer(model, _attention_shapes(model))):
        block = f"blk.{layer}"
        own_values = weights.has(f"{block}.attn_v") or weights.has(f"{block}.attn_qkv")
        projected = layers.project_qkv(model, x, block, attention, own_values)
        mixed = attention.attend(
            *projected, *layers.head_gains(model, f"{block}.attn_", attention.shape.head_dim)
        )
        _add_norm(
            model, x, layers.linear(model, mixed, f"{block}.attn_output"), f"{block}.post_attention_norm"
        )
        _add_feed_forward(model, x, block)
    return layers.head(model, x)


def _attention_shapes(model: layers.Model) -> list[AttentionShape]:
    weights, shapes, divisors = model.weights, [], None
    for layer, sliding in enumerate(sliding_layers(weights, model.layers, period=6)):
        shape = attention_shape(weights, layer, sliding=sliding, scale=1.0)
        if not sliding:  # a global layer rotates only its first pairs: the others have huge divisors
            divisors = divisors or weights.floats("rope_freqs", shape.rope_dims // 2)
        shapes.append(
            dataclasses.replace(shape, norm_values=True, rope_divisors=None if sliding else divisors)
        )
    return shapes


def _add_feed_forward(model: layers.Model, x: Rows, block: str) -> None:
    ops, weights = model.ops, model.weights
    for_experts = layers.norm(model, x, f"{block}.pre_ffw_norm_2")
    router_gain = weights.floats(f"{block}.ffn_gate_inp.scale", x.width, factor=x.width**-0.5)
    routing = layers.route(model, dense.norm(ops, x, router_gain), block)
    mlp = layers.dense_ffn(model, layers.norm(model, x, f"{block}.ffn_norm"), block)
    both = layers.norm(model, mlp, f"{block}.post_ffw_norm_1")
    _add_norm(
        model, both, layers.routed_experts(model, for_experts, routing, block), f"{block}.post_ffw_norm_2"
    )
    scale = weights.optional_floats(f"{block}.layer_output_scale", 1)
    dense.add_norm(ops, x, both, weights.floats(f"{block}.post_ffw_norm", x.width), scale)


def _add_norm(model: layers.Model, x: Rows, added: Rows, name: str) -> None:
    dense.add_norm(model.ops, x, added, model.weights.floats(name, x.width))


class _Rope(msgspec.Struct, frozen=True):
    rope_theta: float
    rope_type: str = "default"
    partial_rotary_factor: float = 1.0
    factor: float = 1.0


class _LayerShape(msgspec.Struct, frozen=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class GemmaConfig(Config, kw_only=True):
    architecture = "gemma4"
    model_types = ("gemma4",)
    activation_name = "gelu_pytorch_tanh"
    aliases: ClassVar[dict[str, tuple[str, ...]]] = Config.aliases | {
        "num_experts_per_tok": ("top_k_experts",),
        "moe_intermediate_size": ("expert_intermediate_size",),
        "hidden_act": ("hidden_activation",),
    }
    names: ClassVar[Names] = {
        "ffn_norm": ("pre_feedforward_layernorm.weight",),
        "ffn_gate_inp.scale": ("router.scale",),
        "ffn_down_exps.scale": ("router.per_expert_scale",),
    }

    head_dim: Size | None = 256
    tie_word_embeddings: bool = True
    sliding_window: Size = 512
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    sliding_attention: _Rope = _Rope(1e4)
    full_attention: _Rope = _Rope(1e6, "proportional", 0.25)
    # Newer configs have the global layers' shape in per_layer_config.
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _LayerShape] | None = None
    attention_k_eq_v: bool = False
    final_logit_softcapping: float = 0.0
    use_bidirectional_attention: str = ""
    hidden_size_per_layer_input: Count = 256
    num_kv_shared_layers: Count = 0

    @property
    def sliding(self) -> list[bool]:
        """By layer. As in transformers, the last one is always global."""
        usual = [(layer + 1) % 6 != 0 for layer in range(self.num_hidden_layers)]
        listed = [kind == "sliding_attention" for kind in self.layer_types or ()]
        return [*(listed or usual)[:-1], False]

    @property
    def global_shape(self) -> tuple[int, int]:
        """The head dimension and the KV heads of the global layers."""
        if self.per_layer_config is None:
            kv_heads = self.attention_k_eq_v and self.num_global_key_value_heads
            return self.global_head_dim, kv_heads or self.num_key_value_heads
        own = next(iter(self.per_layer_config.values()), _LayerShape())
        return own.head_dim or self.head_size, own.num_key_value_heads or self.num_key_value_heads

    def unsupported_feature(self) -> str | None:
        if self.hidden_size_per_layer_input or self.num_kv_shared_layers:
            return "embeddings for each layer, or layers that share their KV"
        if self.use_bidirectional_attention == "all":
            return "attention that is not causal"
        ropes = [(rope.rope_type, rope.factor) for rope in (self.sliding_attention, self.full_attention)]
        if ropes != [("default", 1), ("proportional", 1)]:
            return f"rope scaling ({ropes})"
        return super().unsupported_feature()

    def settings(self) -> dict[str, Any]:
        head_dim, kv_heads = self.global_shape
        return super().settings() | {
            "expert_feed_forward_length": self.expert_width,
            "embedding_length_per_layer_input": 0,
            "final_logit_softcapping": self.final_logit_softcapping,
            "attention.head_count_kv": [
                self.num_key_value_heads if each else kv_heads for each in self.sliding
            ],
            "attention.sliding_window": self.sliding_window,
            "attention.sliding_window_pattern": self.sliding,
            **{f"attention.{part}_length": head_dim for part in ("key", "value")},
            **{f"attention.{part}_length_swa": self.head_size for part in ("key", "value")},
            "rope.dimension_count": head_dim,
            "rope.dimension_count_swa": int(self.head_size * self.sliding_attention.partial_rotary_factor),
            "rope.freq_base": self.full_attention.rope_theta,
            "rope.freq_base_swa": self.sliding_attention.rope_theta,
        }

    def optional_tensors(self) -> set[str]:
        with_values = (n for n, sliding in enumerate(self.sliding) if sliding or not self.attention_k_eq_v)
        own = {"ffn_down_exps.scale", "layer_output_scale", *(f"blk.{n}.attn_v" for n in with_values)}
        return super().optional_tensors() | own

    def read(self, checkpoint: Checkpoint, wanted: Wanted) -> Reader:
        if wanted.part != "rope_freqs":
            return super().read(checkpoint, wanted)
        rotates = np.arange(wanted.shape[0]) < int(
            wanted.shape[0] * self.full_attention.partial_rotary_factor
        )
        return Reader.computed(wanted.shape, lambda: np.where(rotates, 1, 1e30).astype(np.float32))


ARCHITECTURE = Architecture(
    GemmaConfig.architecture, build, GemmaConfig, {"temperature": 1.0, "top_p": 0.95, "top_k": 64}
)
