"""What checkpoints call each GGUF tensor. A checkpoint may use any one of a tensor's names."""

_Names = dict[str, tuple[str, ...]]


def _stream_read(gguf_prefix: str, module: str) -> _Names:
    parts = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    return {f"{gguf_prefix}_{part}": (f"{module}.{name}.weight",) for part, name in parts.items()}


GLOBAL_NAMES: _Names = {
    "token_embd": ("model.embed_tokens.weight",),
    "output_norm": ("model.norm.weight",),
    "output": ("lm_head.weight",),
    **_stream_read("output_hc", "model.hyper_connection_mixer"),
}
MTP_NAMES: _Names = {
    "nextn.eh_proj": ("mtp.fc.weight",),
    "nextn.enorm": ("mtp.pre_fc_norm_embedding.weight",),
    "nextn.hnorm": ("mtp.pre_fc_norm_hidden.weight",),
    "nextn.shared_head_norm": ("mtp.norm.weight",),
    **_stream_read("nextn.hc_head", "mtp.hyper_connection_mixer"),
}
_FUSED_GATE_UP = (
    "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.gate_up_proj",
    "mlp.experts.gate_up_proj",
)
LAYER_NAMES: _Names = {
    "attn_norm": ("input_layernorm.weight",),
    "attn_q": ("self_attn.q_proj.weight",),
    "attn_k": ("self_attn.k_proj.weight",),
    "attn_v": ("self_attn.v_proj.weight",),
    "attn_output": ("self_attn.o_proj.weight",),
    "attn_q_norm": ("self_attn.q_norm.weight",),
    "attn_k_norm": ("self_attn.k_norm.weight",),
    "indexer.q_proj": ("self_attn.indexer.index_qk_proj.weight",),
    "indexer.k_proj": ("self_attn.indexer.index_qk_proj.weight",),
    "indexer.q_norm": ("self_attn.indexer.q_layernorm.weight",),
    "indexer.k_norm": ("self_attn.indexer.k_layernorm.weight",),
    "attn_qkv": ("linear_attn.in_proj_qkv.weight",),
    "attn_gate": ("linear_attn.in_proj_z.weight",),
    "ssm_alpha": ("linear_attn.in_proj_a.weight",),
    "ssm_beta": ("linear_attn.in_proj_b.weight",),
    "ssm_a": ("linear_attn.A_log",),
    "ssm_dt.bias": ("linear_attn.dt_bias",),
    "ssm_conv1d": ("linear_attn.conv1d.weight",),
    "ssm_norm": ("linear_attn.norm.weight",),
    "ssm_out": ("linear_attn.out_proj.weight",),
    "ffn_norm": ("post_attention_layernorm.weight",),
    "post_attention_norm": ("post_attention_layernorm.weight",),
    "ffn_gate_inp": (
        "block_sparse_moe.router.layer.weight",
        "block_sparse_moe.router.weight",
        "mlp.gate.weight",
    ),
    "ffn_gate_exps": _FUSED_GATE_UP,
    "ffn_up_exps": _FUSED_GATE_UP,
    "ffn_down_exps": (
        "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.experts.down_proj",
        "mlp.experts.down_proj",
    ),
    "ffn_gate_inp_shexp": ("mlp.shared_expert_gate.weight",),
    **{f"ffn_{part}_shexp": (f"mlp.shared_expert.{part}_proj.weight",) for part in ("gate", "up", "down")},
    **_stream_read("hc_attn", "attn_hyper_connection"),
    **_stream_read("hc_ffn", "mlp_hyper_connection"),
    "hc_attn_inject": ("attn_hyper_connection.block_inject_weight.weight",),
    "hc_ffn_inject": ("mlp_hyper_connection.block_inject_weight.weight",),
    "ple_key": ("ple.key_proj.weight",),
    "ple_value": ("ple.value_proj.weight",),
    "ple_conv1d": ("ple.conv1d.weight",),
    **{f"ple_norm_{part}": (f"ple.norm_{part}.weight",) for part in ("key", "query", "conv")},
}
PER_EXPERT_NAMES = {"ffn_gate_exps": "gate_proj", "ffn_up_exps": "up_proj", "ffn_down_exps": "down_proj"}


def text_model_name(name: str) -> str | None:
    """The name that a checkpoint without a vision tower would use, or None for a part of that tower."""
    if name.startswith(("model.visual.", "visual.")):
        return None
    return name.replace("model.language_model.", "model.", 1).replace("model.mtp.", "mtp.", 1)


def is_mtp(name: str) -> bool:
    return name.startswith(("mtp.", "model.mtp."))
