"""The blocks of hybrid models, whose layers mix tokens either by gated DeltaNet or by gated attention."""

import numpy as np

from strata.kernels.abi import TAPS
from strata.kernels.graph.buffer import Buffer
from strata.kernels.graph.trace import Matrix, Operand
from strata.kernels.ops import activations
from strata.kernels.ops.attention import Attention, AttentionShape
from strata.kernels.ops.dense import matmul
from strata.kernels.ops.recurrent import DeltaNet, DeltaWeights, delta_rule
from strata.model.architectures.layers import Model, head_gains
from strata.model.architectures.settings import attention_shape
from strata.model.weights import Weights

_DELTA_DIMS = (32, 64, 128)


def recurrent_layers(model: Model) -> list[bool]:
    """For each layer that runs, whether it is DeltaNet. The MTP layer has attention."""
    weights = model.weights
    if weights.setting("attention.recurrent_layers") is not None:
        flags = [bool(flag) for flag in weights.integers("attention.recurrent_layers", model.layers)]
    else:
        interval = weights.count("full_attention_interval", 4)
        flags = [(layer + 1) % interval != 0 for layer in range(model.layers)]
    return flags[: model.layers] + [False] * model.has_mtp


def attention_shape_of(model: Model, recurrent: list[bool]) -> AttentionShape:
    """Ollama's files list the KV heads by layer, with 0 for DeltaNet."""
    return attention_shape(model.weights, recurrent.index(False) if False in recurrent else 0)


def delta_dim(weights: Weights, key: str) -> int:
    if (dim := weights.count(key)) not in _DELTA_DIMS:
        raise weights.refusal(f"the delta rule's heads have {dim} dimensions, not one of {_DELTA_DIMS}")
    return dim


def delta_net(model: Model, x: Operand, block: str, silu_gate: bool) -> tuple[Operand, Matrix]:
    """Returns the result before the output matrix, and that matrix."""
    ops, weights, count = model.ops, model.weights, model.weights.count
    shape = DeltaNet(
        key_heads=count("ssm.group_count"),
        heads=count("ssm.time_step_rank"),
        dim=delta_dim(weights, "ssm.state_size"),
    )
    width = shape.heads * shape.dim
    parts = [
        *weights.stacked(f"{block}.", "attn_qkv_gate", x.width, attn_qkv=shape.channels, attn_gate=width),
        *weights.stacked(f"{block}.", "ssm_beta_alpha", x.width, ssm_beta=shape.heads, ssm_alpha=shape.heads),
    ]
    inputs, gates, strengths, decays = matmul(ops, x, *(part.matrix() for part in parts))
    taps = convolution_taps(model, f"{block}.ssm_conv1d", shape.channels)
    bias_name = "ssm_dt" if weights.has(f"{block}.ssm_dt") else "ssm_dt.bias"  # the first is Ollama's
    rates, biases = (weights.floats(f"{block}.{name}", shape.heads) for name in ("ssm_a", bias_name))
    gain = weights.floats(f"{block}.ssm_norm", shape.dim)
    constants = DeltaWeights(taps=[taps], rates=rates, biases=biases, gain=gain, silu_gate=silu_gate)
    mixed = delta_rule(ops, shape, [inputs], decays, strengths, gates, constants)
    return mixed, weights.matrix(f"{block}.ssm_out", model.hidden, width)


def gated_attention(model: Model, x: Operand, block: str, attention: Attention) -> tuple[Operand, Matrix]:
    """Returns the result before the output matrix, and that matrix. A budget makes the attention sparse."""
    ops, weights, shape = model.ops, model.weights, attention.shape
    rows, kv_rows = 2 * shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    both, *others = weights.stacked(
        f"{block}.", "attn_qkv", x.width, attn_q=rows, attn_k=kv_rows, attn_v=kv_rows
    )
    is_gate = np.arange(rows) // shape.head_dim % 2 == 1  # each head has its query, and then its gate
    matrices = [part.matrix() for part in (both.with_rows(~is_gate), both.with_rows(is_gate), *others)]
    if shape.budget:
        dim, heads = (weights.count(f"attention.indexer.{key}") for key in ("key_length", "head_count"))
        matrices.append(weights.matrix(f"{block}.indexer.q_proj", heads * dim, x.width))
        matrices.append(weights.matrix(f"{block}.indexer.k_proj", dim, x.width))
    queries, gates, keys, values, *index = matmul(ops, x, *matrices)
    chosen = (
        attention.choose(index[0], index[1], *head_gains(model, f"{block}.indexer.", dim)) if index else None
    )
    gains = head_gains(model, f"{block}.attn_", shape.head_dim)
    mixed = activations.sigmoid_gate(
        ops, gates, attention.attend(queries, keys, values, *gains, chosen=chosen)
    )
    return mixed, weights.matrix(f"{block}.attn_output", model.hidden, mixed.width)


def convolution_taps(model: Model, name: str, channels: int) -> Buffer:
    return model.weights.floats(name, channels, TAPS, transposed=True)
