"""What a plain decoder's config means for its GGUF: the metadata, and each tensor's name and shape."""

from typing import Annotated, Any

import msgspec

ARCHITECTURES = {  # model_type -> GGUF's name
    "granitemoe": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_moe": "qwen35moe",
    "qwen4_exp": "qwen4exp",
}

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Shapes = dict[str, tuple[int, ...]]


class DecoderConfig(msgspec.Struct, kw_only=True):
    """The fields that we use, with transformers' names and defaults."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size | None = None
    intermediate_size: Size
    moe_intermediate_size: Size | None = None
    num_local_experts: Size
    num_experts_per_tok: Size
    max_position_embeddings: Size
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @property
    def architecture(self) -> str:
        return ARCHITECTURES[self.model_type]

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    def metadata(self) -> dict[str, Any]:
        prefixed = {f"{self.architecture}.{key}": value for key, value in self._values().items()}
        return {"general.architecture": self.architecture, **prefixed}

    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {
            "vocab_size": self.vocab_size,
            "block_count": self.num_hidden_layers,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.num_key_value_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_theta,
            "expert_count": self.num_local_experts,
            "expert_used_count": self.num_experts_per_tok,
        }
        if self.architecture == "granitemoe":
            values["attention.scale"] = self.attention_multiplier
            values["embedding_scale"] = self.embedding_multiplier
            values["residual_scale"] = self.residual_multiplier
            values["logit_scale"] = self.logits_scaling
        else:
            values["expert_feed_forward_length"] = self.expert_width
        return values

    def tensor_shapes(self) -> Shapes:
        hidden, experts, width = self.hidden_size, self.num_local_experts, self.expert_width
        queries, keys = self.num_attention_heads * self.head_size, self.num_key_value_heads * self.head_size
        layer: Shapes = {
            "attn_norm": (hidden,),
            "attn_q": (queries, hidden),
            "attn_k": (keys, hidden),
            "attn_v": (keys, hidden),
            "attn_output": (hidden, queries),
            "ffn_norm": (hidden,),
            "ffn_gate_inp": (experts, hidden),
            "ffn_gate_exps": (experts, width, hidden),
            "ffn_up_exps": (experts, width, hidden),
            "ffn_down_exps": (experts, hidden, width),
        }
        if self.architecture == "qwen3moe":
            layer |= {"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)}
        shapes: Shapes = {"token_embd.weight": (self.vocab_size, hidden)}
        for index in range(self.num_hidden_layers):
            shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in layer.items()}
        shapes["output_norm.weight"] = (hidden,)
        if not self.tie_word_embeddings:
            shapes["output.weight"] = (self.vocab_size, hidden)
        return shapes
