"""The blocks of Qwen's hybrid models: gated DeltaNet, gated attention, and experts with a shared one."""

import dataclasses

import numpy as np

from strata.kernels.abi import BLOCK, MAX_HEAD_DIM, MAX_INDEX_HEADS, TAPS
from strata.kernels.graph.program import Buffer, Limits
from strata.kernels.graph.trace import Matrix, Operand, Rows
from strata.kernels.ops.attention import Attention
from strata.kernels.ops.recurrent import DeltaNet, delta_rule
from strata.model.architectures.decoder import Decoder
from strata.model.weights import Weights

_DELTA_DIMS = (32, 64, 128)


class Hybrid(Decoder):
    """A block returns its result before the output matrix, together with that matrix."""

    def __init__(self, weights: Weights, limits: Limits, sparse: bool = False) -> None:
        super().__init__(weights, limits)
        blocks = self.layers
        self.layers -= weights.count("nextn_predict_layers") if weights.setting("nextn_predict_layers") else 0
        # A variant with pruned experts keeps them all in its MTP layer, which then does not fit the layout.
        router = weights.shape(f"blk.{self.layers}.ffn_gate_inp")
        self.has_mtp = limits.mtp and router == (self.experts, self.hidden)
        for layer in range(self.layers, blocks):
            weights.skip(f"blk.{layer}.")

        routers = [t for name, t in weights.file.tensors.items() if name.endswith("ffn_gate_inp.weight")]
        self._bfloat_routers = all(tensor.type_name == "BF16" for tensor in routers)
        self._recurrent = self._recurrent_layers()
        self._delta = self._delta_shape()
        shape = dataclasses.replace(
            self.attention_shape(adjacent_pairs=False), budget=self._budget() if sparse else 0
        )
        self._attention = Attention(self.ops, shape, self._recurrent.count(False) + self.has_mtp)

    def mix(self, x: Operand, layer: int, silu_gate: bool) -> tuple[Operand, Matrix]:
        """The layer's DeltaNet or attention. The MTP layer has attention."""
        block = f"blk.{layer}"
        if layer < self.layers and self._recurrent[layer]:
            mixed, name = self._delta_net(x, block, silu_gate), "ssm_out"
        else:
            mixed, name = self._gated_attention(x, block), "attn_output"
        return mixed, self.weights.matrix(f"{block}.{name}", self.hidden, mixed.width)

    def all_experts(self, x: Operand, layer: int, add_to: Rows | None = None) -> Rows:
        """The routed experts and the shared one."""
        ops, weights, block = self.ops, self.weights, f"blk.{layer}"
        # BF16 routers can stay so, for the tensor cores, unless a guess has to apply another layer's gain.
        load = weights.matrix if self._bfloat_routers and not x.normed else weights.floats
        routing = ops.gate(x, load(f"{block}.ffn_gate_inp", self.experts, x.width))
        width = (weights.shape(f"{block}.ffn_down_shexp") or (0,))[-1]
        rows = {"gate": width, "up": width, "gate_inp": 1}
        gate, up, share = ops.matmul(
            x, *(weights.matrix(f"{block}.ffn_{name}_shexp", count, x.width) for name, count in rows.items())
        )
        activated = ops.activate(gate, up, silu=True, row_gate=share)
        down = weights.matrix(f"{block}.ffn_down_shexp", x.width, width)
        if add_to:
            ops.add_matmul(add_to, activated, down)
        out = add_to or ops.matmul(activated, down)[0]
        ops.add_experts(out, x, routing, weights.experts(block, self.experts, x.width))
        return out

    def taps(self, name: str, channels: int) -> Buffer:
        return self.weights.floats(name, channels, TAPS, transposed=True)

    def _delta_net(self, x: Operand, block: str, silu_gate: bool) -> Operand:
        weights, shape = self.weights, self._delta
        parts = [
            *weights.stacked(
                f"{block}.",
                "attn_qkv_gate",
                x.width,
                attn_qkv=shape.channels,
                attn_gate=shape.heads * shape.dim,
            ),
            *weights.stacked(
                f"{block}.", "ssm_beta_alpha", x.width, ssm_beta=shape.heads, ssm_alpha=shape.heads
            ),
        ]
        inputs, gates, strengths, decays = self.ops.matmul(x, *(part.matrix() for part in parts))
        taps = self.taps(f"{block}.ssm_conv1d", shape.channels)
        rates, biases = (weights.floats(f"{block}.{name}", shape.heads) for name in ("ssm_a", "ssm_dt.bias"))
        recalled = delta_rule(self.ops, shape, inputs, decays, strengths, taps, rates, biases)
        gain = weights.floats(f"{block}.ssm_norm", shape.dim)
        return self.ops.activate(gates, recalled, silu=silu_gate, head_norm=(gain, shape.dim))

    def _gated_attention(self, x: Operand, block: str) -> Operand:
        weights, shape = self.weights, self._attention.shape
        rows, kv_rows = 2 * shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        both, *others = weights.stacked(
            f"{block}.", "attn_qkv", x.width, attn_q=rows, attn_k=kv_rows, attn_v=kv_rows
        )
        is_gate = np.arange(rows) // shape.head_dim % 2 == 1  # each head has its query, and then its gate
        matrices = [part.matrix() for part in (both.with_rows(~is_gate), both.with_rows(is_gate), *others)]
        if shape.budget:
            dim, heads = (weights.count(f"attention.indexer.{key}") for key in ("key_length", "head_count"))
            matrices += [
                weights.matrix(f"{block}.indexer.{part}_proj", n * dim, x.width)
                for part, n in (("q", heads), ("k", 1))
            ]
        queries, gates, keys, values, *index = self.ops.matmul(x, *matrices)
        chosen = (
            self._attention.choose(index[0], index[1], *self._gains(f"{block}.indexer.", dim))
            if index
            else None
        )
        mixed = self._attention.attend(
            queries, keys, values, *self._gains(f"{block}.attn_", shape.head_dim), chosen=chosen
        )
        return self.ops.activate(gates, mixed)

    def _gains(self, prefix: str, dim: int) -> tuple[Buffer, Buffer]:
        return self.weights.floats(f"{prefix}q_norm", dim), self.weights.floats(f"{prefix}k_norm", dim)

    def _recurrent_layers(self) -> list[bool]:
        if self.weights.setting("attention.recurrent_layers") is not None:
            return [
                bool(flag)
                for flag in self.weights.integers("attention.recurrent_layers", self.layers)[: self.layers]
            ]
        interval = self.weights.count("full_attention_interval", 4)
        return [(layer + 1) % interval != 0 for layer in range(self.layers)]

    def _delta_shape(self) -> DeltaNet:
        count = self.weights.count
        shape = DeltaNet(
            key_heads=count("ssm.group_count"), heads=count("ssm.time_step_rank"), dim=count("ssm.state_size")
        )
        if shape.dim not in _DELTA_DIMS:
            raise self.weights.refusal(
                f"DeltaNet's heads have {shape.dim} dimensions, not one of {_DELTA_DIMS}"
            )
        return shape

    def _budget(self) -> int:
        """In blocks. Some converters write ratios of 0, so the indexer's tensors decide."""
        weights = self.weights
        if not any(weights.shape(f"blk.{layer}.indexer.q_proj") for layer in range(self.layers)):
            return 0
        ratios = weights.setting("attention.compress_ratios", [])
        cells, dim, heads = (
            weights.count(f"attention.indexer.{key}") for key in ("top_k", "key_length", "head_count")
        )
        if set(ratios if isinstance(ratios, list) else [ratios]) - {0, BLOCK} or cells % BLOCK:
            raise weights.refusal(f"its indexer does not choose whole blocks of {BLOCK} tokens")
        if (
            dim % 32
            or not weights.count("rope.dimension_count") <= dim <= MAX_HEAD_DIM
            or heads > MAX_INDEX_HEADS
        ):
            raise weights.refusal(
                f"its indexer has {heads} heads of {dim} dimensions; the limit is {MAX_INDEX_HEADS} heads, "
                f"of a multiple of 32 from the rotated dimensions up to {MAX_HEAD_DIM}"
            )
        return cells // BLOCK
