"""GLM-5.3-Flash: the delta rule with a decay for each channel (KDA), sparse latent attention, and mHC."""

import functools
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from strata.kernels.abi import BLOCK, MAX_HEAD_DIM, MAX_INDEX_HEADS, TAPS
from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Operand, Rows
from strata.kernels.ops import activations
from strata.kernels.ops.dense import matmul
from strata.kernels.ops.indexer import LAYER_NORM_EPSILON, Selection, choose_weighted_blocks
from strata.kernels.ops.recurrent import DeltaNet, DeltaWeights, delta_rule
from strata.kernels.ops.resident import ResidentCache
from strata.model.architectures import hybrid, latent, layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.deepseek2 import DeepseekConfig
from strata.model.architectures.hyper_connections import MixedResidual
from strata.model.architectures.layers import Model
from strata.model.architectures.settings import swiglu_limit
from strata.model.checkpoint.config import Count, Size
from strata.model.checkpoint.tensors import Checkpoint, Names, Reader, Wanted
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    model = Model(weights, limits, sigmoid_routing=True, activation_limit=swiglu_limit(weights))
    shape, dense_layers = latent.latent_shape(weights), layers.leading_dense_layers(model)
    kv_heads = weights.integers("attention.head_count_kv", model.layers)  # 0 for a KDA layer
    indexer = _Indexer(model)
    resident = ResidentCache(model.ops, sum(map(bool, kv_heads[: model.layers])) + model.has_mtp)

    def mix_tokens(x: Operand, layer: int, add_to: Rows | None = None) -> Rows:
        block = f"blk.{layer}"
        if layer < model.layers and not kv_heads[layer]:
            mixed = _kda(model, x, block)
        else:
            mixed = latent.attend(
                model, x, block, shape, functools.partial(indexer.choose, layer, x), resident
            )
        return layers.linear(model, mixed, f"{block}.attn_output", add_to)

    def feed_forward(x: Operand, layer: int, add_to: Rows | None = None) -> Rows:
        if layer < dense_layers:
            return layers.dense_ffn(model, x, f"blk.{layer}")
        return layers.moe(model, x, f"blk.{layer}", add_to, shared=True)

    def add_mtp_layer(x: Rows, layer: int) -> None:  # which has an ordinary residual
        mix_tokens(layers.norm(model, x, f"blk.{layer}.attn_norm"), layer, x)
        feed_forward(layers.norm(model, x, f"blk.{layer}.ffn_norm"), layer, x)

    residual = MixedResidual(model, layers.embed(model))
    for layer in range(model.layers):
        residual.apply(f"blk.{layer}", "attn", functools.partial(mix_tokens, layer=layer))
        residual.apply(f"blk.{layer}", "ffn", functools.partial(feed_forward, layer=layer))
    return layers.head_and_mtp(model, residual.mean(), add_mtp_layer)


def _kda(model: Model, x: Operand, block: str) -> Operand:
    ops, weights = model.ops, model.weights
    heads, dim = weights.count("attention.head_count"), hybrid.delta_dim(weights, "kda.head_dim")
    bound, width = weights.setting("kda.gate_lower_bound"), heads * dim
    if not isinstance(bound, float) or not -80 < bound < 0:
        raise weights.refusal(f"kda.gate_lower_bound is {bound}, not a negative number above -80")
    parts = weights.stacked(f"{block}.", "attn_qkv", x.width, attn_q=width, attn_k=width, attn_v=width)
    parts += [
        weights.stored(f"{block}.ssm_{name}", rows, x.width)
        for name, rows in (("beta", heads), ("f_a", dim), ("g_a", dim))
    ]
    *inputs, strengths, low_decays, low_gates = matmul(ops, x, *(part.matrix() for part in parts))
    decays, gates = (
        matmul(ops, activations.quantize(ops, low), weights.matrix(f"{block}.ssm_{name}", width, dim))[0]
        for name, low in (("f_b", low_decays), ("g_b", low_gates))
    )
    # llama.cpp needs the two axes of length 1.
    taps = [
        weights.floats(f"{block}.ssm_conv1d_{part}", 1, width, 1, TAPS, transposed=True) for part in "qkv"
    ]
    rates, biases = weights.floats(f"{block}.ssm_a", heads), weights.floats(f"{block}.ssm_dt.bias", width)
    shape = DeltaNet(key_heads=heads, heads=heads, dim=dim)
    gain = weights.floats(f"{block}.ssm_norm", dim)
    constants = DeltaWeights(taps=taps, rates=rates, biases=biases, gain=gain, decay_bound=bound)
    return delta_rule(ops, shape, inputs, decays, strengths, gates, constants)


class _Indexer:
    """Chooses the blocks of keys that a layer attends to. Some layers reuse the choice of the one before."""

    def __init__(self, model: Model) -> None:
        self._model, weights = model, model.weights
        keys = ("head_count", "key_length", "top_k", "kpool")
        self._heads, self._dim, self._tokens, pooled = (
            weights.count(f"attention.indexer.{key}") for key in keys
        )
        has_tail = weights.setting("attention.indexer.kpool_select_tail", True)
        if pooled != BLOCK or self._tokens % BLOCK or not has_tail:
            raise weights.refusal(
                f"its indexer does not choose blocks of {BLOCK} tokens and the unfinished one"
            )
        if self._heads > MAX_INDEX_HEADS or self._dim % 32 or self._dim > MAX_HEAD_DIM:
            raise weights.refusal(
                f"its indexer has {self._heads} heads of {self._dim} dimensions; the limit is "
                f"{MAX_INDEX_HEADS} heads, of a multiple of 32 up to {MAX_HEAD_DIM}"
            )
        epsilon = weights.number("attention.layer_norm_epsilon", LAYER_NORM_EPSILON)
        if not np.isclose(epsilon, LAYER_NORM_EPSILON, atol=0):
            raise weights.refusal(f"attention.layer_norm_epsilon is {epsilon:g}, not {LAYER_NORM_EPSILON:g}")
        self._chooses = weights.integers("attention.indexer.types", 0)[: model.layers]
        self._last: Selection | None = None

    def choose(self, layer: int, x: Operand, query_latent: Operand) -> Selection:
        ops, weights, name, dim = self._model.ops, self._model.weights, f"blk.{layer}.indexer", self._dim
        if self._last and self._chooses[layer : layer + 1] == [0]:
            weights.skip(name)
            return self._last
        (queries,) = matmul(
            ops, query_latent, weights.matrix(f"{name}.attn_q_b", self._heads * dim, query_latent.width)
        )
        rows = {".proj": self._heads, ".attn_k": dim, "_compressor_gate": dim}
        head_weights, keys, gates = matmul(
            ops, x, *(weights.matrix(name + part, count, x.width) for part, count in rows.items())
        )
        gain, bias = weights.floats(f"{name}.k_norm", dim), weights.floats(f"{name}.k_norm.bias", dim)
        place_bias = weights.floats(f"{name}_compressor_ape", BLOCK, dim)
        self._last = choose_weighted_blocks(
            ops, queries, head_weights, keys, gates, gain, bias, place_bias, self._tokens // BLOCK
        )
        return self._last


class _LinearAttention(msgspec.Struct, frozen=True):
    """Published configs nest these."""

    head_dim: Size | None = None
    num_heads: Size | None = None
    gate_lower_bound: float | None = None


class Glm5Config(DeepseekConfig, kw_only=True):
    architecture = "glm5-next"
    model_types = ("glm5_next",)
    names: ClassVar[Names] = {
        "ssm_dt.bias": ("self_attn.dt_bias",),
        **{
            f"indexer_compressor_{part}": (f"self_attn.indexer.index_kpool_compress_{part}",)
            for part in ("gate", "ape")
        },
        **{
            name: (name,)
            for part in ("attn", "ffn")
            for name in (f"hc_{part}_fn", f"hc_{part}_base", f"hc_{part}_scale")
        },
    }

    head_dim: Count | None = None  # 0 in these configs, as nothing is rotated
    qk_rope_head_dim: Count = 0
    routed_scaling_factor: float = 2.5
    first_k_dense_replace: Count = 3
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    layer_types: list[Literal["linear_attention", "full_attention", "indexed_attention"]] | None = None
    swiglu_limit: float = 10.0
    linear_attn_config: _LinearAttention = _LinearAttention()
    linear_head_dim: Size = 128
    linear_num_heads: Size = 64
    linear_lower_bound: float = -5.0
    index_n_heads: Size = 32
    index_head_dim: Size = 128
    index_topk: Size = 2048
    index_kpool: Size = 16
    index_kpool_always_select_tail: bool = True
    indexer_types: list[Literal["full", "shared"]] | None = None
    hc_mult: Size = 4
    hc_eps: float = 1e-6
    hc_sinkhorn_iters: Size = 20

    def unsupported_feature(self) -> str | None:
        if (self.linear_attn_config.num_heads or self.linear_num_heads) != self.num_attention_heads:
            return "another number of heads in KDA than in attention, which GGUF cannot record"
        if self.mlp_layer_types and self.mlp_layer_types != sorted(self.mlp_layer_types):
            return "a dense layer after one with experts"
        return super().unsupported_feature()

    def settings(self) -> dict[str, Any]:
        linear, blocks = self.linear_attn_config, self.num_hidden_layers + self.has_mtp
        usual = [layer % 4 == 3 for layer in range(self.num_hidden_layers)]
        attends = [kind != "linear_attention" for kind in self.layer_types or ()] or usual
        chooses = [kind == "full" for kind in self.indexer_types or ["full"] * self.num_hidden_layers]
        dense = self.mlp_layer_types.count("dense") if self.mlp_layer_types else self.first_k_dense_replace
        return super().settings() | {
            "leading_dense_block_count": dense,
            "attention.head_count_kv": [*map(int, attends), *[1] * self.has_mtp],
            "attention.layer_norm_epsilon": 1e-6,
            "attention.indexer.head_count": self.index_n_heads,
            "attention.indexer.key_length": self.index_head_dim,
            "attention.indexer.top_k": self.index_topk,
            "attention.indexer.kpool": self.index_kpool,
            "attention.indexer.kpool_select_tail": self.index_kpool_always_select_tail,
            "attention.indexer.types": chooses,
            "ssm.conv_kernel": 4,
            "kda.head_dim": linear.head_dim or self.linear_head_dim,
            "kda.gate_lower_bound": linear.gate_lower_bound or self.linear_lower_bound,
            "hyper_connection.count": self.hc_mult,
            "hyper_connection.sinkhorn_iterations": self.hc_sinkhorn_iters,
            "hyper_connection.epsilon": self.hc_eps,
            "swiglu_clamp_exp": [self.swiglu_limit] * blocks,
            "swiglu_clamp_shexp": [self.swiglu_limit] * blocks,
        }

    def read(self, checkpoint: Checkpoint, wanted: Wanted) -> Reader:
        reader = super().read(checkpoint, wanted)
        if wanted.part == "ssm_a":
            return reader.changed(lambda logs: -np.exp(logs, dtype=np.float64).astype(np.float32))
        return reader


ARCHITECTURE = Architecture(Glm5Config.architecture, build, Glm5Config, {"temperature": 1.0, "top_p": 0.95})
