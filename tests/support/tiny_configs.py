"""The configs of the tiny models, in transformers' own terms."""

VOCABULARY = 300  # the last four ids are padding that no text produces
END_OF_TEXT, TURN_START, TURN_END = 0, 1, 2

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": TURN_END,
}
_GRANITE = {
    "intermediate_size": 256,
    "num_local_experts": 16,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.09,
    "logits_scaling": 0.7,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 15000.0},
}
_QWEN = {
    "head_dim": 64,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "num_experts": 16,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
}
_HYBRID = {
    "num_hidden_layers": 6,
    "full_attention_interval": 3,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 16,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
    "tie_word_embeddings": False,
    "eos_token_id": END_OF_TEXT,  # as in the real configs, it is not the end of a turn
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
DENSE_POSITIONS = 19  # the tiny qwen4exp's attention is sparse beyond these
_FLASH_NEXT = {
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,  # with few heads, many blocks tie at a score of zero
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 101,
    "split_ngram_parts": 16,  # past ten, the order of names is not that of numbers
}
_GLM = {
    "head_dim": 64,
    "intermediate_size": 160,
    "moe_intermediate_size": 96,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "attention_bias": True,
    "use_qk_norm": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0, "partial_rotary_factor": 0.5},
}
_DEEPSEEK = {
    **{key: _GLM[key] for key in ("intermediate_size", "moe_intermediate_size", "n_routed_experts")},
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 96,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 15000.0,
        "factor": 32.0,
        "original_max_position_embeddings": 256,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_GLM5 = {
    **{key: _DEEPSEEK[key] for key in ("intermediate_size", "moe_intermediate_size", "n_routed_experts")},
    **{key: _DEEPSEEK[key] for key in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"],
    "indexer_types": ["full", "full", "shared", "full"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "num_key_value_heads": 4,
    "linear_num_heads": 4,
    "linear_head_dim": 32,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 16,
    "index_kpool": 4,
    "swiglu_limit": 1.5,
    "pad_token_id": None,
}
_DEEPSEEK4 = {
    **{key: _DEEPSEEK[key] for key in ("moe_intermediate_size", "n_routed_experts", "q_lora_rank")},
    **{key: _GLM5[key] for key in ("index_n_heads", "swiglu_limit")},
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 32,
    "sliding_window": 24,
    "o_groups": 2,
    "o_lora_rank": 64,
    "index_head_dim": 64,
    "index_topk": 12,
    "compress_rope_theta": 40000.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 256},
}
GLM5_MTP_SOURCE = 1  # transformers has no MTP layer for this family, so the tiny one is a copy of this layer
_MINIMAX = {"head_dim": 64, "rotary_dim": 32, "intermediate_size": 96, "num_local_experts": 16}
WINDOW = 24
_GPT_OSS = {
    "num_hidden_layers": 4,
    "intermediate_size": 96,
    "num_local_experts": 16,
    "sliding_window": WINDOW,
    "max_position_embeddings": 8192,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 15000.0,
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 256,
    },
}
_GEMMA = {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 64,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": WINDOW,
    "intermediate_size": 160,
    "enable_moe_block": True,
    "moe_intermediate_size": 96,
    "num_experts": 16,
    "top_k_experts": 4,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
}
# By family: transformers' config class, and the fields beyond the common ones.
CONFIGS = {
    "granitemoe": ("GraniteMoeConfig", _GRANITE),
    "qwen3moe": ("Qwen3MoeConfig", _QWEN),
    "qwen35moe": ("Qwen3_5MoeTextConfig", _HYBRID),
    "qwen4exp": ("Qwen4ExpTextConfig", _HYBRID | _FLASH_NEXT),
    "glm4moe": ("Glm4MoeConfig", _GLM),
    "deepseek2": ("DeepseekV3Config", _DEEPSEEK),
    "glm-4.7-flash": ("Glm4MoeLiteConfig", _DEEPSEEK | {"rope_parameters": None, "q_lora_rank": None}),
    "minimax-m2": ("MiniMaxM2Config", _MINIMAX),
    "gpt-oss": ("GptOssConfig", _GPT_OSS),
    "deepseek4": ("DeepseekV4Config", _DEEPSEEK4),
    "glm5-next": ("Glm5NextTextConfig", _GLM5),
    "gemma4": ("Gemma4TextConfig", _GEMMA),
}
