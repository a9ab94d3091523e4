"""DeepSeek-V4-Flash: attention over a window and compressed rows, mHC, and experts that tokens choose."""

import functools
from typing import Any, ClassVar, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import MIXED_STREAMS
from strata.kernels.graph.buffer import Buffer, Region
from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Operand, Rows
from strata.kernels.ops import sampling
from strata.kernels.ops.dense import matmul
from strata.kernels.ops.streams import Streams
from strata.model.architectures import layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.compressed import CompressedAttention
from strata.model.architectures.hyper_connections import MixedResidual
from strata.model.architectures.settings import swiglu_limit
from strata.model.checkpoint.config import Config, Count, Size
from strata.model.checkpoint.tensors import Checkpoint, Names, Reader, Wanted
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    model = layers.Model(weights, limits, activation_limit=swiglu_limit(weights))
    attention, hashed_layers = (
        CompressedAttention(model),
        min(weights.optional_count("hash_layer_count"), model.layers),
    )

    def feed_forward(x: Operand, layer: int) -> Rows:
        block = f"blk.{layer}"
        by_token = _experts_by_token(model, f"{block}.ffn_gate_tid2eid") if layer < hashed_layers else None
        # A table leaves no choice to bias, and the `_vl` bias is for image tokens.
        weights.skip(f"{block}.exp_probs_b" + ("" if by_token else "_vl"))
        return layers.moe(model, x, block, shared=True, by_token=by_token)

    def add_layer(residual: MixedResidual, layer: int) -> None:
        residual.apply(f"blk.{layer}", "attn", functools.partial(attention.attend, layer=layer))
        residual.apply(f"blk.{layer}", "ffn", functools.partial(feed_forward, layer=layer))

    residual = MixedResidual(model, layers.embed(model))
    for layer in range(model.layers):
        add_layer(residual, layer)
    layers.sample(model, layers.norm(model, residual.weighted_sum("output_hc"), "output_norm", True))
    if not model.has_mtp:
        return model.ops.finish()

    nextn = f"blk.{model.layers}.nextn"
    sampling.start_drafting(model.ops, residual.streams)
    residual = MixedResidual(model, _join_next_token(model, residual.streams, nextn))
    add_layer(residual, model.layers)
    sampling.carry(model.ops, residual.streams)
    mixed = residual.weighted_sum(f"{nextn}.hc_head" if weights.has(f"{nextn}.hc_head_fn") else "output_hc")
    layers.sample(model, layers.norm(model, mixed, layers.mtp_final_norm(model), True))
    return model.ops.finish()


def _join_next_token(model: layers.Model, hidden: Rows, nextn: str) -> Rows:
    """The MTP layer's input. All streams share its norm and its matrices."""
    ops, weights, width = model.ops, model.weights, model.hidden
    if weights.has(f"{nextn}.e_proj"):
        for_token, for_hidden = (weights.matrix(f"{nextn}.{part}_proj", width, width) for part in "eh")
    else:
        for_token, for_hidden = weights.halves(f"{nextn}.eh_proj", width, width)
    gain = weights.floats(f"{nextn}.hnorm", width).content
    assert gain
    gains = Buffer(Region.WEIGHTS, 4 * hidden.width, lambda: np.tile(gain(), MIXED_STREAMS))
    (joined,) = matmul(ops, Streams(ops, MIXED_STREAMS, width, hidden).norm(gains), for_hidden)
    streams = Streams(ops, MIXED_STREAMS, width, joined)
    streams.add(matmul(ops, layers.norm(model, layers.embed(model), f"{nextn}.enorm"), for_token)[0])
    return streams.rows


def _experts_by_token(model: layers.Model, name: str) -> Buffer:
    """In a pruned model, a token's row may name one expert twice."""
    weights, top_k = model.weights, model.ops.experts.top_k
    tensor = weights.tensor(name, (model.vocabulary, top_k))

    def content() -> NDArray[np.int16]:
        ids = weights.file.read(tensor).view(np.int32) if tensor.type_name == "I32" else np.array([-1])
        if ids.min() < 0 or ids.max() >= model.experts:
            raise weights.refusal(f"{tensor.name} is not a table of I32 ids below {model.experts}")
        return ids.astype(np.int16)

    return Buffer(Region.WEIGHTS, 2 * model.vocabulary * top_k, content)


_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
_COMPRESSOR = {"kv": "wkv", "gate": "wgate", "ape": "ape", "norm": "norm"}
_NAMES = {  # DeepSeek's, without `.weight`
    "token_embd": "embed",
    "output": "head",
    "output_norm": "norm",
    **{f"output_hc_{part}": f"hc_head_{part}" for part in ("fn", "base", "scale")},
    **{f"nextn.hc_head_{part}": f"hc_head_{part}" for part in ("fn", "base", "scale")},
    **{"nextn.enorm": "enorm", "nextn.hnorm": "hnorm", "nextn.shared_head_norm": "norm"},
    "attn_sinks": "attn.attn_sink",
    "attn_q_a": "attn.wq_a",
    "attn_q_a_norm": "attn.q_norm",
    "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    **{f"attn_compressor_{part}": f"attn.compressor.{own}" for part, own in _COMPRESSOR.items()},
    **{f"indexer_compressor_{part}": f"attn.indexer.compressor.{own}" for part, own in _COMPRESSOR.items()},
    "indexer.attn_q_b": "attn.indexer.wq_b",
    "indexer.proj": "attn.indexer.weights_proj",
    "ffn_gate_inp": "ffn.gate",
    "ffn_gate_tid2eid": "ffn.gate.tid2eid",
    "exp_probs_b.bias": "ffn.gate.bias",
    **{f"ffn_{part}_shexp": f"ffn.shared_experts.{own}" for part, own in _MATRICES.items()},
    **{f"ffn_{part}_exps": f"ffn.experts.{own}" for part, own in _MATRICES.items()},
}


class Deepseek4Config(Config, kw_only=True):
    architecture = "deepseek4"
    model_types = ("deepseek_v4",)
    aliases: ClassVar[dict[str, tuple[str, ...]]] = {
        "num_local_experts": ("n_routed_experts",),
        "intermediate_size": ("moe_intermediate_size",),
        "mtp_layers": ("num_nextn_predict_layers",),
    }
    names: ClassVar[Names] = {  # where transformers does not save DeepSeek's
        "attn_kv_a_norm": ("attn.norm.weight",),
        **{f"output_hc_{part}": (f"/model.hc_head.hc_{part}",) for part in ("fn", "base", "scale")},
    }

    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    qk_rope_head_dim: Size = 64
    sliding_window: Size = 128
    compress_rope_theta: float = 160000.0
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 512
    n_shared_experts: Size = 1
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0
    hc_mult: Size = 4
    hc_eps: float = 1e-6
    hc_sinkhorn_iters: Size = 20
    expert_dtype: str | None = None
    # DeepSeek's configs have the first two. transformers rewrites them as the others.
    compress_ratios: list[Count] | None = None
    num_hash_layers: Count = 3
    layer_types: (
        list[Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]]
        | None
    ) = None
    compress_rates: dict[str, Size] = msgspec.field(default_factory=dict)
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    compress: dict[str, Any] = msgspec.field(default_factory=dict)  # the RoPE of the layers that compress

    def unsupported_feature(self) -> str | None:
        if self.mlp_layer_types and self.mlp_layer_types != sorted(self.mlp_layer_types):
            return "hash routing in other layers than the first"
        return Config.unsupported_feature(self._with_flat_rope())

    def completed(self, checkpoint: Checkpoint) -> Self:
        unused = [f"layers.{layer}.ffn.gate.bias" for layer in range(self._hashed_layers())]
        checkpoint.skip(tuple(prefix + name for prefix in ("", "model.") for name in unused))
        return super().completed(checkpoint)

    def mtp_prefixes(self) -> tuple[str, ...]:
        return "mtp.0.", "mtp."

    def is_usual_mtp(self, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.shape(["mtp.0.e_proj.weight"]))  # later releases hold DSpark's layers here

    def stored_type(self, part: str) -> str | None:
        if part == "ffn_gate_tid2eid":
            return "I32"
        return "MXFP4" if self.expert_dtype == "fp4" and part.endswith("_exps") else None

    def settings(self) -> dict[str, Any]:
        rates, limits = (
            _RATIOS | self.compress_rates,
            [self.swiglu_limit] * (self.num_hidden_layers + self.has_mtp),
        )
        ratios = [rates[kind] for kind in self.layer_types or ()] or self.compress_ratios or []
        return Config.settings(self._with_flat_rope()) | {
            "rope.dimension_count": self.qk_rope_head_dim,
            "embedding_length_out": self.hc_mult * self.hidden_size,
            "attention.q_lora_rank": self.q_lora_rank,
            "attention.sliding_window": self.sliding_window,
            "attention.output_group_count": self.o_groups,
            "attention.output_lora_rank": self.o_lora_rank,
            "attention.compress_ratios": ratios[: self.num_hidden_layers] + [0] * self.has_mtp,
            "attention.compress_rope_freq_base": self.compress_rope_theta,
            "attention.indexer.head_count": self.index_n_heads,
            "attention.indexer.key_length": self.index_head_dim,
            "attention.indexer.top_k": self.index_topk,
            "hash_layer_count": self._hashed_layers(),
            "expert_feed_forward_length": self.expert_width,
            "expert_shared_count": self.n_shared_experts,
            "expert_gating_func": 4,
            "expert_weights_norm": True,
            "expert_weights_scale": self.routed_scaling_factor,
            "swiglu_clamp_exp": limits,
            "swiglu_clamp_shexp": limits,
            "hyper_connection.count": self.hc_mult,
            "hyper_connection.sinkhorn_iterations": self.hc_sinkhorn_iters,
            "hyper_connection.epsilon": self.hc_eps,
        }

    def tensor_sizes(self) -> dict[str, int]:
        own = {
            "ffn_down_shexp": self.n_shared_experts * self.expert_width,
            "attn_output_a": self.o_groups * self.o_lora_rank,
        }
        return super().tensor_sizes() | own

    def optional_tensors(self) -> set[str]:
        return super().optional_tensors() | {"exp_probs_b.bias", "nextn.hc_head_fn", "nextn.shared_head_norm"}

    def names_of(self, wanted: Wanted) -> list[str]:
        """transformers saves DeepSeek's names, but starts most with `model.`."""
        stem = wanted.prefix.removeprefix("model.") + _NAMES.get(wanted.part, wanted.part)
        own = [prefix + stem + suffix for prefix in ("", "model.") for suffix in (".weight", "")]
        return own + super().names_of(wanted)

    def read(self, checkpoint: Checkpoint, wanted: Wanted) -> Reader:
        names = self.names_of(wanted)
        if wanted.part == "ffn_gate_tid2eid":
            table = checkpoint.take(names, wanted.shape)
            return Reader(wanted.shape, lambda: iter([np.array(table.integers(), np.int64).astype(np.int32)]))
        if wanted.part == "nextn.eh_proj":
            halves = [checkpoint.take(f"mtp.0.{part}_proj.weight", (self.hidden_size,) * 2) for part in "eh"]
            return Reader.computed(wanted.shape, lambda: np.hstack([half.whole() for half in halves]))
        if not wanted.part.endswith("_exps"):
            return checkpoint.matrix(names, wanted.shape)
        read = checkpoint.mxfp4_matrix if self.stored_type(wanted.part) else checkpoint.matrix
        each = [
            read([name.replace(".experts.", f".experts.{expert}.") for name in names], wanted.shape[1:])
            for expert in range(wanted.shape[0])
        ]
        return Reader(wanted.shape, lambda: (piece for reader in each for piece in reader.pieces()))

    def _hashed_layers(self) -> int:
        return self.mlp_layer_types.count("hash_moe") if self.mlp_layer_types else self.num_hash_layers

    def _with_flat_rope(self) -> "Deepseek4Config":
        """GGUF has one set of keys for scaling, which only the layers that compress use."""
        scaling = {key: value for key, value in self.compress.items() if key != "rope_theta"}
        return msgspec.convert(msgspec.to_builtins(self) | scaling, type(self))


ARCHITECTURE = Architecture(
    Deepseek4Config.architecture, build, Deepseek4Config, {"temperature": 1.0, "top_p": 1.0}
)
