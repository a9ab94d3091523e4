"""gpt-oss: a sliding window in every other layer, attention sinks, biases throughout, and MXFP4 experts."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from strata.kernels import abi
from strata.kernels.graph.program import Limits, Program
from strata.model.architectures import layers
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.settings import attention_shape, sliding_layers
from strata.model.checkpoint.config import Config, Size
from strata.model.checkpoint.tensors import Checkpoint, Floats, Reader, Wanted
from strata.model.weights import Weights

_LIMIT, _ALPHA = 7.0, 1.702  # of the activation; GGUF records neither


def build(weights: Weights, limits: Limits) -> Program:
    model = layers.Model(weights, limits, activation=abi.SHIFTED_SWIGLU, activation_limit=_LIMIT)
    shapes = [
        attention_shape(weights, layer, sliding=sliding, yarn_truncates=False)
        for layer, sliding in enumerate(sliding_layers(weights, model.layers, period=2))
    ]
    x = layers.embed(model)
    for layer, attention in enumerate(layers.attention_by_layer(model, shapes)):
        block = f"blk.{layer}"
        sinks = weights.floats(f"{block}.attn_sinks", attention.shape.heads)
        mixed = attention.attend(*layers.project_qkv(model, x, block, attention), sinks=sinks)
        layers.linear(model, mixed, f"{block}.attn_output", add_to=x)
        layers.moe(model, layers.norm(model, x, f"{block}.post_attention_norm"), block, x)
    return layers.head(model, x)


class GptOssConfig(Config, kw_only=True):
    architecture = "gpt-oss"
    model_types = ("gpt_oss",)

    head_dim: Size | None = 64
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150000.0
    attention_bias: bool = True
    sliding_window: Size = 128
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    swiglu_limit: float = _LIMIT
    swiglu_alpha: float = _ALPHA

    def unsupported_feature(self) -> str | None:
        if (self.swiglu_limit, self.swiglu_alpha) != (_LIMIT, _ALPHA):
            return f"an activation with other constants than {_LIMIT} and {_ALPHA}, which GGUF cannot record"
        usual = [
            ("sliding_attention", "full_attention")[layer % 2] for layer in range(self.num_hidden_layers)
        ]
        if self.layer_types not in (None, usual):
            return "windows in other layers than the even ones"
        return super().unsupported_feature()

    def stored_type(self, part: str) -> str | None:
        return "MXFP4" if self.quantization == "mxfp4" and part.endswith("_exps") else None

    def settings(self) -> dict[str, Any]:
        own = {
            "attention.sliding_window": self.sliding_window,
            "expert_feed_forward_length": self.expert_width,
        }
        return super().settings() | own

    def optional_tensors(self) -> set[str]:
        biased = ["ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"]
        biased += ["attn_q", "attn_k", "attn_v", "attn_output"] * self.attention_bias
        return super().optional_tensors() | {f"{name}.bias" for name in biased}

    def read(self, checkpoint: Checkpoint, wanted: Wanted) -> Reader:
        """In a checkpoint the rows of gate and up alternate in one tensor. Float experts are transposed."""
        if "_exps" not in wanted.part:
            return super().read(checkpoint, wanted)
        is_down = "down" in wanted.part
        name = f"{wanted.prefix}mlp.experts.{'down' if is_down else 'gate_up'}_proj"
        own_rows = slice(None) if is_down else slice("up" in wanted.part, None, 2)
        experts, rows = wanted.shape[0], wanted.shape[1] * (1 if is_down else 2)
        if wanted.part.endswith(".bias"):
            biases = checkpoint.take(f"{name}_bias", (experts, rows))
            return Reader.computed(wanted.shape, lambda: biases.whole()[:, own_rows])
        columns = wanted.shape[2]
        if self.stored_type(wanted.part):
            return checkpoint.mxfp4(name, (experts, rows, columns), own_rows)
        matrices = checkpoint.take(name, (experts, columns, rows))

        def pieces() -> Iterator[Floats]:
            for expert in range(experts):
                yield np.ascontiguousarray(matrices.rows(expert * columns, columns).T[own_rows])

        return Reader(wanted.shape, pieces)


ARCHITECTURE = Architecture(
    GptOssConfig.architecture, build, GptOssConfig, {"temperature": 1.0, "top_p": 1.0}
)
