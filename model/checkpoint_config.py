"""What a checkpoint's config.json means for its GGUF: the metadata, and each tensor's name and shape."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from strata.model.safetensors_folder import read_json
from strata.shm.errors import InputError

ARCHITECTURES = {"granitemoe": "granitemoe", "qwen3_moe": "qwen3moe"}  # model_type -> GGUF's name

_Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class CheckpointConfig(msgspec.Struct, kw_only=True):
    """The fields that we use, with transformers' names and defaults."""

    model_type: str
    vocab_size: _Size
    hidden_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size
    head_dim: _Size | None = None
    intermediate_size: _Size
    moe_intermediate_size: _Size | None = None
    num_local_experts: _Size
    num_experts_per_tok: _Size
    max_position_embeddings: _Size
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
        prefixed = {f"{self.architecture}.{key}": value for key, value in values.items()}
        return {"general.architecture": self.architecture, **prefixed}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, experts, width = self.hidden_size, self.num_local_experts, self.expert_width
        queries, keys = self.num_attention_heads * self.head_size, self.num_key_value_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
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
        shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": (self.vocab_size, hidden)}
        for index in range(self.num_hidden_layers):
            shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in layer.items()}
        shapes["output_norm.weight"] = (hidden,)
        if not self.tie_word_embeddings:
            shapes["output.weight"] = (self.vocab_size, hidden)
        return shapes


def read_config(path: Path, source: str) -> CheckpointConfig:
    """Refuses whatever a conversion would get wrong. `source` names the model in errors."""
    fields = {key: value for key, value in read_json(path).items() if value is not None}
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise InputError(
            f"{source} has the architecture {model_type!r}; supported are {', '.join(ARCHITECTURES)}",
            code="unsupported_architecture",
        )
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if feature := _unsupported_feature(fields, rope):
        raise InputError(f"{source} cannot be converted: it has {feature}", code="unsupported_model")
    if "rope_theta" in rope:
        fields["rope_theta"] = rope["rope_theta"]
    if "num_experts" in fields:
        fields["num_local_experts"] = fields["num_experts"]
    fields.setdefault("num_key_value_heads", fields.get("num_attention_heads"))
    try:
        return msgspec.convert(fields, CheckpointConfig)
    except msgspec.ValidationError as error:
        raise InputError(f"{source} has a bad config.json: {error}", code="bad_model_file") from None


def _unsupported_feature(fields: dict[str, Any], rope: Any) -> str | None:
    if fields.get("quantization_config"):
        return "quantized weights already; use the original checkpoint, or a GGUF"
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) != "default":
        return f"rope scaling ({rope})"
    if fields.get("attention_bias"):
        return "attention biases"
    if fields.get("hidden_act", "silu") != "silu":
        return f"the activation {fields['hidden_act']!r}, not 'silu'"
    if fields.get("use_sliding_window"):
        return "sliding-window attention"
    if fields.get("mlp_only_layers") or fields.get("decoder_sparse_step", 1) != 1:
        return "layers without experts"
    if fields["model_type"] == "qwen3_moe" and not fields.get("norm_topk_prob"):
        return "norm_topk_prob off, which GGUF cannot record"
    return None
