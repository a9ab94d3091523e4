"""The stand-in for Qwen3.8-Flash-Next. Its n-gram table has a fortieth of the real one's rows."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from strata.model.architectures.qwen4exp import FlashNextConfig
from strata.model.convert.blueprint import planned_tensors
from strata.model.gguf.reader import NGRAM_TABLE
from strata.model.gguf.writer import PendingTensor
from strata.model.progress import Progress
from strata.shm.errors import InputError
from strata.tools.bench import stand_in_weights as weights
from strata.tools.bench.drifting_embedding import embedding_and_head


@dataclass(frozen=True)
class Mix:
    name: str  # of the published file, which is a budget of bits and not a type
    gate_and_up: dict[str, int]  # layers, by type. Every down matrix is Q2_0.


MIXES = {
    "flash-next-q2_0": Mix("Q2_0", {"Q2_0": 48}),
    "flash-next-iq2_xs": Mix("IQ2_XS", {"IQ2_S": 34, "IQ2_XXS": 11, "IQ1_M": 3}),
}

# The Q2_0 file's dense tensors, by type. Only the counts are known, so which tensor has which is drawn.
_DENSE = {"Q2_0": 42, "Q3_K": 90, "IQ4_XS": 56, "Q4_K": 38, "Q5_K": 15, "Q6_K": 12}
_SHARED_DOWN = {"Q2_0": 16, "Q4_0": 16, "Q5_0": 7, "IQ4_NL": 7, "Q8_0": 2}  # rows of 640 need small blocks
_IN_BF16 = ("hc_", "output_hc", "nextn.hc_", "indexer", "ssm_alpha", "ssm_beta", "ffn_gate_inp", "ple_value")
_MULTIPLIERS = (23703573157769, 20109073645365, 8052911324071)

# A read halves its input. Experts then see a size of 0.4, and a layer adds about 3% to the residual.
_CONSTANTS = {"hc_ffn_norm": 0.8, "hc_attn_norm": 0.8, "ssm_norm": 0.01, "ssm_a": -0.05, "ssm_dt": 0.0}
_ATTENTION_GAIN = 0.04  # no norm follows it, as one does DeltaNet


def config(layers: int, vocabulary: int, experts: int, mtp: bool) -> FlashNextConfig:
    if layers < 4:
        raise InputError("Flash-Next needs at least 4 layers, as the fourth is its first with attention")
    return FlashNextConfig(
        vocab_size=vocabulary,
        hidden_size=2560,
        num_hidden_layers=layers,
        num_attention_heads=24,
        num_key_value_heads=2,
        intermediate_size=640,
        moe_intermediate_size=640,
        shared_expert_intermediate_size=640,
        num_local_experts=experts,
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
        ngram_vocab_size_base=2 * vocabulary,
        eos_token_id=weights.END_OF_TEXT,
        mtp_layers=int(mtp),
        ngram_hash={"layer_multipliers": list(_MULTIPLIERS)},
    )


def contents(
    config: FlashNextConfig, mix: Mix, progress: Progress | None
) -> tuple[dict[str, Any], list[PendingTensor]]:
    tensors = embedding_and_head((config.vocab_size, config.hidden_size), "Q3_K", "Q5_K", progress)
    drawn, others = {tensor.name for tensor in tensors}, _Tensors(config, mix)
    tensors += [
        others.make(name, t.shape) for name, t in planned_tensors(config).items() if name not in drawn
    ]
    return config.metadata(), tensors


class _Tensors:
    def __init__(self, config: FlashNextConfig, mix: Mix) -> None:
        self._config = config
        self._matrices = weights.RandomMatrices()
        self._dense, self._shared_down = _shuffled(_DENSE), _shuffled(_SHARED_DOWN)
        self._gate_and_up = list(itertools.islice(_shuffled(mix.gate_and_up), config.num_hidden_layers))

    def make(self, name: str, shape: tuple[int, ...]) -> PendingTensor:
        if name == NGRAM_TABLE:
            return self._matrices.matrix(name, shape, "IQ4_NL")
        layer, part = 0, name.removesuffix(".weight").removesuffix(".bias")
        if name.startswith("blk."):
            _, number, part = part.split(".", 2)
            layer = int(number)
        if part == "hc_attn_norm" and not self._config.recurrent_layers[layer]:
            return weights.constant(name, shape, _ATTENTION_GAIN)
        if part in _CONSTANTS or "norm" in part:
            return weights.constant(name, shape, _CONSTANTS.get(part, 1))
        if part == "ffn_gate_inp":
            return weights.router(name, shape, "BF16")
        if part == "ssm_conv1d":
            return weights.normal(name, shape, "F32", 0.5)
        if part == "nextn.eh_proj":  # passes the embedding on, so that the MTP layer counts upwards too
            return weights.computed(name, shape, "Q8_0", lambda: np.eye(*shape, dtype=np.float32))
        return self._matrices.matrix(name, shape, self._type_of(layer, part))

    def _type_of(self, layer: int, part: str) -> str:
        if part.startswith(_IN_BF16):
            return "BF16"
        if layer == self._config.num_hidden_layers:  # as in the MTP files that are published
            return "Q8_0"
        if part in ("ffn_gate_exps", "ffn_up_exps"):
            return self._gate_and_up[layer]
        fixed = {"ffn_down_exps": "Q2_0", "ple_conv1d": "F16"}
        return fixed.get(part) or next(self._shared_down if part == "ffn_down_shexp" else self._dense)


def _shuffled(counts: dict[str, int]) -> Iterator[str]:
    names = list(Counter(counts).elements())
    np.random.default_rng(0).shuffle(names)
    return itertools.cycle(names)
