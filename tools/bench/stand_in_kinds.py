"""The stand-ins that can be written: each is a model's config, its published types, and a few magnitudes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from strata.model.architectures.qwen3moe import Qwen3Config
from strata.model.architectures.qwen4exp import FlashNextConfig
from strata.model.convert.config import Config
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
        "hc_ffn_norm": 1.6,  # reading the streams halves it
        "ssm_norm": 0.01,
        "ssm_a$": -0.05,
    }
    # The fourth layer is the first with attention. The n-gram table has a fortieth of the real one's rows.
    return Kind(f"Qwen3.8-Flash-Next {name}", config, types, gains, 0.9, 4, {"ngram_vocab_size_base": 2})


QWEN3 = "qwen3-30b"
_QUIET_ATTENTION = {"attn_norm": 0.02}  # random attention would blur the tokens, and so the routing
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
        {r"token_embd|^output\.": "Q8_0", r"[13579]\.(attn_v|ffn_down_exps)": "Q6_K", "": "Q4_K"},
        _QUIET_ATTENTION,
    ),
    "flash-next-q2_0": _flash_next("Q2_0", {"Q2_0": 48}),
    "flash-next-iq2_xs": _flash_next("IQ2_XS", {"IQ2_S": 34, "IQ2_XXS": 11, "IQ1_M": 3}),
}
