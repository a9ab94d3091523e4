"""Granite MoE: four multipliers, and Q and K rows that GGUF orders for adjacent-pair RoPE."""

from strata.kernels.graph.program import Limits, Program
from strata.kernels.ops.attention import Attention
from strata.model.architectures.decoder import Decoder
from strata.model.weights import Weights


def describe(weights: Weights, limits: Limits) -> Program:
    decoder = Decoder(weights, limits)
    shape = decoder.attention_shape(adjacent_pairs=True, scale=weights.number("attention.scale"))
    attention = Attention(decoder.ops, shape, decoder.layers)
    residual_scale = weights.number("residual_scale")
    x = decoder.embed(weights.number("embedding_scale"))
    for layer in range(decoder.layers):
        decoder.add_attention(x, layer, attention, scale=residual_scale)
        decoder.add_experts(x, layer, residual_scale)
    return decoder.head(x, 1 / weights.number("logit_scale"))
