"""Reads the shape of attention and the rule of routing from a file's metadata, and checks them."""

import math

from strata.kernels import abi
from strata.kernels.abi import MAX_HEAD_DIM, MAX_HEAD_GROUP
from strata.kernels.ops.attention import AttentionShape
from strata.kernels.ops.experts import RoutingRule
from strata.kernels.ops.rope import Yarn
from strata.model.weights import Weights

# By GGUF's expert_gating_func. Softmax before or after the top k is the same once the weights are normalized.
_SCORING = {
    1: abi.SOFTMAX_SCORING,
    2: abi.SIGMOID_SCORING,
    3: abi.SOFTMAX_SCORING,
    4: abi.ROOT_SOFTPLUS_SCORING,
}


def attention_shape(
    weights: Weights,
    layer: int = 0,
    *,
    sliding: bool = False,
    scale: float | None = None,
    adjacent_pairs: bool = False,
    yarn_truncates: bool = True,
) -> AttentionShape:
    """`scale` and `yarn_truncates` are the family's defaults, for files that lack the keys."""

    def own(key: str) -> str:
        return f"{key}_swa" if sliding and weights.setting(f"{key}_swa") is not None else key

    heads = weights.count("attention.head_count", layer=layer)
    kv_heads = weights.count("attention.head_count_kv", heads, layer)
    head_dim = weights.count(own("attention.key_length"), weights.count("embedding_length") // heads)
    if head_dim % 32 or head_dim > MAX_HEAD_DIM:
        raise weights.refusal(f"the head dimension is {head_dim}, not a multiple of 32 up to {MAX_HEAD_DIM}")
    if (value_dim := weights.count(own("attention.value_length"), head_dim)) != head_dim:
        raise weights.refusal(f"its keys have {head_dim} dimensions, and its values {value_dim}")
    if heads % kv_heads or heads > MAX_HEAD_GROUP * kv_heads:
        raise weights.refusal(
            f"{heads} heads do not share {kv_heads} KV heads in equal groups of up to {MAX_HEAD_GROUP}"
        )
    if (rotated := weights.count(own("rope.dimension_count"), head_dim)) % 2 or rotated > head_dim:
        raise weights.refusal(f"it rotates {rotated} of a head's {head_dim} dimensions")
    return AttentionShape(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=weights.optional_number("attention.scale") or scale or 1 / math.sqrt(head_dim),
        rope_base=weights.number(own("rope.freq_base"), 10000.0),
        rope_dims=rotated,
        adjacent_pairs=adjacent_pairs,
        window=weights.count("attention.sliding_window") if sliding else 0,
        yarn=yarn(weights, yarn_truncates),
    )


def sliding_layers(weights: Weights, layers: int, period: int) -> list[bool]:
    """Which layers have a window. By default those are all but the last of every `period`."""
    key = "attention.sliding_window_pattern"
    weights.count("attention.sliding_window")
    if isinstance(weights.setting(key), list):
        return [bool(flag) for flag in weights.integers(key, layers)[:layers]]
    period = weights.count(key, period)
    return [(layer + 1) % period != 0 for layer in range(layers)]


def swiglu_limit(weights: Weights) -> float:
    """What every MLP clamps its gate and up values to; 0 for no limit."""
    routed = weights.setting("swiglu_clamp_exp", 0.0)
    both = (routed, weights.setting("swiglu_clamp_shexp", routed))
    limit, *others = {each for value in both for each in (value if isinstance(value, list) else [value])} or {
        0
    }
    if others or not isinstance(limit, int | float) or not 0 <= limit < math.inf:
        raise weights.refusal("its swiglu_clamp keys are not one limit for all MLPs")
    return limit


def routing_rule(weights: Weights, sigmoid: bool) -> RoutingRule:
    """`sigmoid` is the family's default, for files that lack the key."""
    function = weights.optional_count("expert_gating_func") or (2 if sigmoid else 1)
    if function not in _SCORING:
        raise weights.refusal(f"its router has the unsupported expert_gating_func {function}")
    groups = weights.optional_count("expert_group_count") or 1
    kept = weights.count("expert_group_used_count") if groups > 1 else 1
    rule = RoutingRule(_SCORING[function], bool(weights.setting("expert_weights_norm", True)), groups, kept)
    if rule.scoring == abi.SOFTMAX_SCORING and (groups > 1 or not rule.normalizes):
        raise weights.refusal("its softmax router has groups, or weights that are not normalized")
    size, rest = divmod(weights.count("expert_count"), groups)
    chosen = weights.count("expert_used_count")
    if groups > 1 and (groups > abi.MAX_EXPERT_GROUPS or rest or size < 2 or kept * size < chosen):
        raise weights.refusal(f"it cannot choose {chosen} experts from {kept} of {groups} equal groups")
    return rule


def yarn(weights: Weights, truncates: bool) -> Yarn | None:
    kind = weights.setting("rope.scaling.type", "linear")  # llama.cpp's default, with a factor of 1
    factor = weights.optional_number("rope.scaling.factor") or 1.0
    if kind == "none" or (kind == "linear" and factor == 1):
        return None
    if kind != "yarn" or factor < 1:
        raise weights.refusal(f"it has RoPE scaling ({kind}, by {factor:g}); only YaRN is supported")
    magnitude = weights.optional_number("rope.scaling.yarn_attn_factor") or 1 + 0.1 * math.log(factor)
    return Yarn(
        factor=factor,
        original_context=weights.count(
            "rope.scaling.original_context_length", weights.count("context_length")
        ),
        beta_fast=weights.number("rope.scaling.yarn_beta_fast", 32),
        beta_slow=weights.number("rope.scaling.yarn_beta_slow", 1),
        truncate=bool(weights.setting("rope.scaling.yarn_truncate", truncates)),
        magnitude=magnitude * weights.number("rope.scaling.attn_factor", 1),
    )
