"""The GGUF metadata and tensor shapes of models that mix DeltaNet and attention layers."""

import itertools
import math
from typing import Annotated, Any, Literal

import msgspec

from strata.model.convert.decoder_config import DecoderConfig, Shapes, Size

# transformers has spelled the sparse layers in three ways.
_LayerType = Literal["linear_attention", "full_attention", "indexed_attention", "qwen_sparse_attention"]
_Few = Annotated[int, msgspec.Meta(gt=0, le=32)]


class HybridConfig(DecoderConfig, kw_only=True):
    """Qwen3.5 and 3.6."""

    head_dim: Size | None = 256
    shared_expert_intermediate_size: Size
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    layer_types: list[_LayerType] | None = None
    full_attention_interval: Size = 4
    partial_rotary_factor: float = 0.25
    mrope_section: tuple[int, int, int] = (11, 11, 10)
    mtp_num_hidden_layers: Annotated[int, msgspec.Meta(ge=0)] = 0

    @property
    def has_mtp(self) -> bool:
        return self.mtp_num_hidden_layers > 0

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
        return None

    def tensor_shapes(self) -> Shapes:
        hidden = self.hidden_size
        shapes = _weights({"token_embd": (self.vocab_size, hidden)} | self._outside_blocks())
        if not self.tie_word_embeddings:
            shapes["output.weight"] = (self.vocab_size, hidden)
        for index, recurrent in enumerate(self.recurrent_layers):
            block = self._around_mixer(index) | (self._delta_net() if recurrent else self._attention())
            block |= self._experts()
            if index == self.num_hidden_layers:
                block |= {f"nextn.{name}": shape for name, shape in self._mtp().items()}
            shapes |= {f"blk.{index}.{name}": shape for name, shape in _weights(block).items()}
        return shapes

    def _values(self) -> dict[str, Any]:
        recurrent = self.recurrent_layers
        values = super()._values() | {
            "block_count": len(recurrent),
            "rope.dimension_count": int(self.head_size * self.partial_rotary_factor),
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
        return values | ({"nextn_predict_layers": 1} if self.has_mtp else {})

    def _outside_blocks(self) -> Shapes:
        return {"output_norm": (self.hidden_size,)}

    def _around_mixer(self, index: int) -> Shapes:
        return {"attn_norm": (self.hidden_size,), "post_attention_norm": (self.hidden_size,)}

    def _delta_net(self) -> Shapes:
        hidden, heads = self.hidden_size, self.linear_num_value_heads
        values = heads * self.linear_value_head_dim
        channels = 2 * self.linear_num_key_heads * self.linear_key_head_dim + values
        return {
            "attn_qkv": (channels, hidden),
            "attn_gate": (values, hidden),
            "ssm_alpha": (heads, hidden),
            "ssm_beta": (heads, hidden),
            "ssm_a": (heads,),
            "ssm_dt.bias": (heads,),
            "ssm_conv1d": (channels, self.linear_conv_kernel_dim),
            "ssm_norm": (self.linear_value_head_dim,),
            "ssm_out": (hidden, values),
        }

    def _attention(self) -> Shapes:
        hidden, head = self.hidden_size, self.head_size
        queries, keys = self.num_attention_heads * head, self.num_key_value_heads * head
        return {
            "attn_q": (2 * queries, hidden),  # each head's query, then its gate
            "attn_k": (keys, hidden),
            "attn_v": (keys, hidden),
            "attn_output": (hidden, queries),
            "attn_q_norm": (head,),
            "attn_k_norm": (head,),
        }

    def _experts(self) -> Shapes:
        hidden, experts, width = self.hidden_size, self.num_local_experts, self.expert_width
        shared = self.shared_expert_intermediate_size
        return {
            "ffn_gate_inp": (experts, hidden),
            "ffn_gate_exps": (experts, width, hidden),
            "ffn_up_exps": (experts, width, hidden),
            "ffn_down_exps": (experts, hidden, width),
            "ffn_gate_inp_shexp": (hidden,),
            "ffn_gate_shexp": (shared, hidden),
            "ffn_up_shexp": (shared, hidden),
            "ffn_down_shexp": (hidden, shared),
        }

    def _mtp(self) -> Shapes:
        hidden = self.hidden_size
        norms = dict.fromkeys(("enorm", "hnorm", "shared_head_norm"), (hidden,))
        return {"eh_proj": (hidden, 2 * hidden), **norms}


class FlashNextConfig(HybridConfig, kw_only=True):
    """Qwen3.8-Flash-Next, which adds residual streams, an indexer and an n-gram table."""

    partial_rotary_factor: float = 1.0
    output_gate_type: str = "silu"
    hc_count: Size = 4
    hc_lowrank: Size = 320
    indexer_n_heads: Size
    indexer_head_dim: Size
    indexer_budget: Size
    indexer_compress_ratio: Size
    ple_layer_ids: tuple[Size, ...] = ()  # counted from 1
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Size = 4
    ngram_size: _Few = 3
    heads_per_ngram: _Few = 8
    ngram_vocab_size_base: Size = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    eos_token_id: int | tuple[int, ...] = ()

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    def ngram_head_sizes(self) -> list[int]:
        """Each head's rows in the table: the next prime."""
        numbers = itertools.count(max(2, self.ngram_vocab_size_base))
        primes = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
        return list(itertools.islice(primes, self.ngram_heads))

    def unsupported_feature(self) -> str | None:
        if self.output_gate_type != "sigmoid":
            return f"the DeltaNet gate {self.output_gate_type!r}, where GGUF implies 'sigmoid'"
        if len(self.ple_layer_ids) > 1:
            return "more than one n-gram layer, which GGUF cannot record"
        if self.ple_layer_ids:
            if self.ple_embed_dim not in (None, self.hidden_size):
                return "n-gram embeddings that are not of the hidden size, which GGUF cannot record"
            if not self.ngram_heads or self.hidden_size % self.ngram_heads:
                return f"{self.ngram_heads} n-gram heads, which do not divide the hidden size"
            if self.eos_token_id == ():
                return "an n-gram layer, but no eos_token_id"
        return super().unsupported_feature()

    def _values(self) -> dict[str, Any]:
        """All but the n-gram hash's constants, which are tensors in a checkpoint."""
        values = super()._values() | {
            "hyper_connection.count": self.hc_count,
            "hyper_connection.low_rank": self.hc_lowrank,
            "attention.indexer.head_count": self.indexer_n_heads,
            "attention.indexer.key_length": self.indexer_head_dim,
            "attention.indexer.top_k": self.indexer_budget,
            "attention.compress_ratios": [
                0 if recurrent else self.indexer_compress_ratio for recurrent in self.recurrent_layers
            ],
        }
        if not self.ple_layer_ids:
            return values
        ends = self.eos_token_id
        return values | {
            "ple.layers": [number - 1 for number in self.ple_layer_ids],
            "ple.ngram_size": self.ngram_size,
            "ple.heads_per_ngram": self.heads_per_ngram,
            "ple.conv_kernel": self.ple_conv_kernel_size,
            "ple.eos_token_id": ends if isinstance(ends, int) else ends[0],  # as transformers has it
            "embedding_length_per_layer_input": self.hidden_size // self.ngram_heads,
        }

    def _outside_blocks(self) -> Shapes:
        shapes = self._stream_read("output_hc")
        if self.ple_layer_ids:
            rows = sum(self.ngram_head_sizes())
            rows += -rows % self.make_ngram_vocab_size_divisible_by
            shapes["per_layer_token_embd"] = (rows, self.hidden_size // self.ngram_heads)
        return shapes

    def _around_mixer(self, index: int) -> Shapes:
        hidden, streams = self.hidden_size, self.hc_count * self.hidden_size
        shapes: Shapes = {}
        if index + 1 in self.ple_layer_ids:
            shapes |= {"ple_key": (streams, hidden), "ple_value": (hidden, hidden)}
            shapes |= {f"ple_norm_{part}": (streams,) for part in ("key", "query", "conv")}
            shapes["ple_conv1d"] = (streams, self.ple_conv_kernel_size)
        for prefix in ("hc_attn", "hc_ffn"):
            shapes |= self._stream_read(prefix) | {f"{prefix}_inject": (self.hc_count, streams)}
        return shapes

    def _attention(self) -> Shapes:
        hidden, head = self.hidden_size, self.indexer_head_dim
        return super()._attention() | {
            "indexer.q_proj": (self.indexer_n_heads * head, hidden),
            "indexer.k_proj": (head, hidden),
            "indexer.q_norm": (head,),
            "indexer.k_norm": (head,),
        }

    def _mtp(self) -> Shapes:
        hidden = self.hidden_size
        joining = {"eh_proj": (hidden, 2 * hidden), "enorm": (hidden,), "hnorm": (self.hc_count * hidden,)}
        return joining | self._stream_read("hc_head")

    def _stream_read(self, prefix: str) -> Shapes:
        streams, rank = self.hc_count * self.hidden_size, self.hc_lowrank
        return {
            f"{prefix}_norm": (streams,),
            f"{prefix}_down": (rank, streams),
            f"{prefix}_up": (streams, rank),
        }


def _weights(shapes: Shapes) -> Shapes:
    bare = ("ssm_a", "ssm_dt.bias")
    return {name if name in bare else f"{name}.weight": shape for name, shape in shapes.items()}
