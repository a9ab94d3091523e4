"""Qwen3 MoE: a norm on each query and key head, and half-split RoPE."""

from strata.kernels.graph.program import Limits, Program
from strata.kernels.ops.attention import Attention
from strata.model.architectures.decoder import Decoder
from strata.model.weights import Weights


def describe(weights: Weights, limits: Limits) -> Program:
    decoder = Decoder(weights, limits)
    attention = Attention(decoder.ops, decoder.attention_shape(adjacent_pairs=False), decoder.layers)
    x = decoder.embed()
    for layer in range(decoder.layers):
        decoder.add_attention(x, layer, attention, head_norms=True)
        decoder.add_experts(x, layer)
    return decoder.head(x)
