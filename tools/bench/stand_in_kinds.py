"""The stand-ins that can be written: each is a model's config, its published types, and a few magnitudes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from strata.model.architectures.deepseek2 import DeepseekConfig
from strata.model.architectures.deepseek4 import Deepseek4Config
from strata.model.architectures.gemma4 import GemmaConfig
from strata.model.architectures.glm4moe import GlmConfig
from strata.model.architectures.glm5_next import Glm5Config
from strata.model.architectures.gpt_oss import GptOssConfig
from strata.model.architectures.minimax_m2 import MiniMaxConfig
from strata.model.architectures.qwen3moe import Qwen3Config
from strata.model.architectures.qwen4exp import FlashNextConfig
from strata.model.checkpoint.config import Config
from strata.tools.bench.stand_in_weights import END_OF_TEXT

# By a pattern that is searched in a tensor's name; the first match counts. Where only the number of tensors
# of each type is known, those counts stand in for the type, and which tensor has which is drawn.
Types = Mapping[str, str | Mapping[str, int]]


@dataclass(frozen=True)
class Kind:
    model: str
    config: Config
    types: Types
    gains: Mapping[str, float]  # the size of a vector's weights, by pattern; the default is 1
    update: float = 1.0  # scales what the experts add to the residual
    least_layers: int = 1
    sizes: Mapping[str, int] = field(default_factory=dict)  # fields that are multiples of the vocabulary


def _flash_next(name: str, gate_and_up: Mapping[str, int]) -> Kind:
    """`name` is the published file's, which is a budget of bits and not a type."""
    config = FlashNextConfig(
        vocab_size=248320,
        hidden_size=2560,
        num_hidden_layers=48,
        num_attention_heads=24,
        num_key_value_heads=2,
        intermediate_size=640,
        shared_expert_intermediate_size=640,
        num_local_experts=512,
        num_experts_per_tok=10,
        max_position_embeddings=262144,
        rope_theta=1e7,
        partial_rotary_factor=0.25,
        linear_num_value_heads=48,
        output_gate_type="sigmoid",
        indexer_n_heads=4,
        indexer_head_dim=128,
        indexer_budget=2048,
        indexer_compress_ratio=4,
        ple_layer_ids=(2,),
        eos_token_id=END_OF_TEXT,
        ngram_hash={"layer_multipliers": [23703573157769, 20109073645365, 8052911324071]},
    )
    types: Types = {
        "per_layer_token_embd": "IQ4_NL",
        "token_embd": "Q3_K",
        r"^output\.": "Q5_K",
        r"hc_.*(down|up|inject)|indexer.*proj|ssm_alpha|ssm_beta|ffn_gate_inp|ple_value": "BF16",
        "ple_conv1d": "F16",
        "ffn_gate_exps": gate_and_up,
        "ffn_up_exps": gate_and_up,
        "ffn_down_exps": "Q2_0",
        "ffn_down_shexp": {"Q2_0": 16, "Q4_0": 16, "Q5_0": 7, "IQ4_NL": 7, "Q8_0": 2},
        "": {"Q2_0": 42, "Q3_K": 90, "IQ4_XS": 56, "Q4_K": 38, "Q5_K": 15, "Q6_K": 12},
    }
    gains = {
        "hc_attn_norm": 0.04,  # so that attention adds little; DeltaNet has a norm of its own for that
        "hc_ffn_norm": 1.4,  # the streams' gates make that 0.8
        "ssm_norm": 0.01,
        "ssm_a$": -0.05,
    }
    # The fourth layer is the first with attention. The n-gram table has a fortieth of the real one's rows.
    return Kind(
        f"Qwen3.8-Flash-Next {name}",
        config,
        types,
        gains,
        update=0.9,
        least_layers=4,
        sizes={"ngram_vocab_size_base": 2},
    )


QWEN3 = "qwen3-30b"
_QUIET_ATTENTION = {"attn_norm": 0.02}  # random attention would blur the tokens, and so the routing
_Q4_K_M = {r"token_embd|^output\.": "Q8_0", r"[13579]\.(attn_v|ffn_down_exps)": "Q6_K", "": "Q4_K"}
KINDS = {
    QWEN3: Kind(
        "Qwen3-30B-A3B",
        Qwen3Config(
            vocab_size=151936,
            hidden_size=2048,
            num_hidden_layers=48,
            num_attention_heads=32,
            num_key_value_heads=4,
            head_dim=128,
            intermediate_size=6144,
            moe_intermediate_size=768,
            num_local_experts=128,
            num_experts_per_tok=8,
            max_position_embeddings=40960,
            rope_theta=1e6,
        ),
        _Q4_K_M,
        _QUIET_ATTENTION,
    ),
    "flash-next-q2_0": _flash_next("Q2_0", {"Q2_0": 48}),
    "flash-next-iq2_xs": _flash_next("IQ2_XS", {"IQ2_S": 34, "IQ2_XXS": 11, "IQ1_M": 3}),
    "gpt-oss-120b": Kind(
        "gpt-oss-120b",
        GptOssConfig(
            vocab_size=201088,
            hidden_size=2880,
            num_hidden_layers=36,
            num_attention_heads=64,
            num_key_value_heads=8,
            intermediate_size=2880,
            num_local_experts=128,
            num_experts_per_tok=4,
            max_position_embeddings=131072,
            rope_type="yarn",
            factor=32.0,
            original_max_position_embeddings=4096,
            truncate=False,
        ),
        {"_exps": "MXFP4", "": "Q8_0"},
        _QUIET_ATTENTION,
        update=0.4,
        least_layers=2,
    ),
    # As Q4_K_M, where rows that are no multiple of 256 get Q5_0 or Q8_0.
    "glm-4.5-air": Kind(
        "GLM-4.5-Air",
        GlmConfig(
            vocab_size=151552,
            hidden_size=4096,
            num_hidden_layers=46,
            num_attention_heads=96,
            num_key_value_heads=8,
            head_dim=128,
            intermediate_size=10944,
            moe_intermediate_size=1408,
            num_local_experts=128,
            num_experts_per_tok=8,
            max_position_embeddings=131072,
            rope_theta=1e6,
            attention_bias=True,
        ),
        {
            r"token_embd|^output\.": "Q5_K",
            r"[13579]\.ffn_down": "Q8_0",
            "ffn_down": "Q5_0",
            r"[13579]\.attn_v": "Q6_K",
            "": "Q4_K",
        },
        _QUIET_ATTENTION,
        update=0.3,
        least_layers=2,
    ),
    "glm-4.7-flash": Kind(
        "GLM-4.7-Flash",
        DeepseekConfig(
            vocab_size=154880,
            hidden_size=2048,
            num_hidden_layers=47,
            num_attention_heads=20,
            num_key_value_heads=20,
            q_lora_rank=768,
            kv_lora_rank=512,
            qk_nope_head_dim=192,
            qk_rope_head_dim=64,
            v_head_dim=256,
            intermediate_size=10240,
            moe_intermediate_size=1536,
            num_local_experts=64,
            num_experts_per_tok=4,
            routed_scaling_factor=1.8,
            max_position_embeddings=202752,
            rope_theta=1e6,
        ),
        {"attn_k_b": "Q8_0"} | _Q4_K_M,
        {"attn_kv_a_norm": 0.1},
        update=0.35,
        least_layers=2,
    ),
    # The types of a published 2-bit file. The fourth layer is the first with attention or experts.
    "glm-5.3-flash": Kind(
        "GLM-5.3-Flash",
        Glm5Config(
            vocab_size=154880,
            hidden_size=4096,
            num_hidden_layers=45,
            num_attention_heads=64,
            num_key_value_heads=64,
            q_lora_rank=1536,
            kv_lora_rank=512,
            qk_nope_head_dim=256,
            v_head_dim=256,
            intermediate_size=12288,
            moe_intermediate_size=2048,
            num_local_experts=288,
            num_experts_per_tok=8,
            max_position_embeddings=1048576,
            index_kpool=4,
        ),
        {
            r"token_embd|^output\.": "Q5_K",
            "(gate|up)_exps": "IQ2_XXS",
            "down_exps": {"IQ2_S": 1, "IQ3_XXS": 1},
            r"ssm_[fg]_|ssm_beta|indexer|attn_(q_a|kv_a|[kv]_b)": "Q8_0",
            "": "Q6_K",
        },
        {"attn_kv_a_norm": 0.02, "ssm_norm": 0.02, "ssm_a$": -1.0, r"hc_.*_(scale|base)": 0.1},
        update=0.2,
        least_layers=4,
    ),
    # The types of a published 2-bit file. Four layers have every kind of attention and of routing.
    "deepseek-v4-flash": Kind(
        "DeepSeek-V4-Flash",
        Deepseek4Config(
            vocab_size=129280,
            hidden_size=4096,
            num_hidden_layers=43,
            num_attention_heads=64,
            num_key_value_heads=1,
            head_dim=512,
            q_lora_rank=1024,
            o_groups=8,
            o_lora_rank=1024,
            intermediate_size=2048,
            num_local_experts=256,
            num_experts_per_tok=6,
            max_position_embeddings=1048576,
            compress_ratios=[0, 0, *[4, 128] * 20, 4],
            rope_type="yarn",
            factor=16.0,
            original_max_position_embeddings=65536,
        ),
        {
            "(gate|up)_exps": "IQ2_XXS",
            "down_exps": "Q2_K",
            "compressor_(kv|gate)|indexer.proj": "F16",
            "": "Q8_0",
        },
        {r"attn_(kv_a|compressor)_norm": 0.02, r"hc_.*(scale|base)": 0.1},
        update=0.2,
        least_layers=4,
    ),
    "minimax-m2": Kind(
        "MiniMax-M2",
        MiniMaxConfig(
            vocab_size=200064,
            hidden_size=3072,
            num_hidden_layers=62,
            num_attention_heads=48,
            num_key_value_heads=8,
            intermediate_size=1536,
            num_local_experts=256,
            num_experts_per_tok=8,
            max_position_embeddings=196608,
            rotary_dim=64,
        ),
        _Q4_K_M | {r"token_embd|^output\.": "Q5_K"},
        _QUIET_ATTENTION,
    ),
    "gemma-4-26b": Kind(
        "Gemma 4 26B-A4B",
        GemmaConfig(
            vocab_size=262144,
            hidden_size=2816,
            num_hidden_layers=30,
            num_attention_heads=16,
            num_key_value_heads=8,
            num_global_key_value_heads=2,
            attention_k_eq_v=True,
            sliding_window=1024,
            intermediate_size=2112,
            moe_intermediate_size=704,
            num_local_experts=128,
            num_experts_per_tok=8,
            max_position_embeddings=262144,
            final_logit_softcapping=30.0,
            hidden_size_per_layer_input=0,
        ),
        {r"token_embd|^output\.": "Q5_K", r"[13579]\.ffn_down": "Q8_0", "ffn_down": "Q5_0", "": "Q4_K"},
        # Its embedding is multiplied by 53, and norms set the size of all that is added to the residual.
        {
            r"post_ffw_norm\.": 8.0,
            "post_attention_norm": 1.0,
            "attn_q_norm": 0.06,
            r"ffn_gate_inp\.scale": 53.0,
        },
        least_layers=2,
    ),
}
