"""Reads a checkpoint's config.json, and refuses whatever a conversion would get wrong."""

from pathlib import Path
from typing import Any

import msgspec

from strata.model.convert.decoder_config import ARCHITECTURES, DecoderConfig
from strata.model.convert.hybrid_config import FlashNextConfig, HybridConfig
from strata.model.convert.safetensors_folder import read_json
from strata.shm.errors import InputError

_CLASSES: dict[str, type[DecoderConfig]] = {"qwen3_5_moe": HybridConfig, "qwen4_exp": FlashNextConfig}


def text_fields(path: Path) -> dict[str, Any]:
    """The language model's fields. A checkpoint with a vision tower nests them."""
    outer = read_json(path)
    inner = outer["text_config"] if isinstance(outer.get("text_config"), dict) else {}
    fields = {key: value for part in (outer, inner) for key, value in part.items() if value is not None}
    if isinstance(fields.get("model_type"), str):
        fields["model_type"] = fields["model_type"].removesuffix("_text")
    return fields


def read_config(path: Path, source: str) -> DecoderConfig:
    """`source` names the model in errors."""
    fields = text_fields(path)
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise InputError(
            f"{source} has the architecture {model_type!r}; supported are {', '.join(ARCHITECTURES)}",
            code="unsupported_architecture",
        )
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    _refuse(source, _unsupported_feature(fields, rope))
    fields |= {
        key: rope[key] for key in ("rope_theta", "partial_rotary_factor", "mrope_section") if key in rope
    }
    if "num_experts" in fields:
        fields["num_local_experts"] = fields["num_experts"]
    fields.setdefault("num_key_value_heads", fields.get("num_attention_heads"))
    if model_type in _CLASSES:
        fields.setdefault("intermediate_size", fields.get("shared_expert_intermediate_size"))
    try:
        config = msgspec.convert(fields, _CLASSES.get(model_type, DecoderConfig))
    except msgspec.ValidationError as error:
        raise InputError(f"{source} has a bad config.json: {error}", code="bad_model_file") from None
    if isinstance(config, HybridConfig):
        _refuse(source, config.unsupported_feature())
    return config


def _refuse(source: str, feature: str | None) -> None:
    if feature:
        raise InputError(f"{source} cannot be converted: it has {feature}", code="unsupported_model")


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
    if not fields.get("norm_topk_prob", fields["model_type"] != "qwen3_moe"):
        return "norm_topk_prob off, which GGUF cannot record"
    return None
