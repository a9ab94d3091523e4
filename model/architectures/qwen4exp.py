"""Qwen3.8-Flash-Next: Qwen3.5's blocks with sparse attention, residual streams and an n-gram table."""

import dataclasses
import itertools
import math
from typing import Annotated, Any, ClassVar, Self

import msgspec
import numpy as np

from strata.kernels.abi import BLOCK, MAX_GATE_RANK, MAX_GATED_STREAMS, MAX_HEAD_DIM, MAX_INDEX_HEADS
from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Operand, Rows
from strata.kernels.ops import dense, sampling
from strata.kernels.ops.attention import Attention
from strata.kernels.ops.dense import matmul
from strata.kernels.ops.gated_read import GateWeights, gated_read
from strata.kernels.ops.recurrent import convolve
from strata.kernels.ops.streams import Streams
from strata.model.architectures import hybrid, layers, qwen35moe
from strata.model.architectures.architecture import Architecture
from strata.model.architectures.layers import Model
from strata.model.architectures.ngrams import ngram_table
from strata.model.checkpoint.config import Size
from strata.model.checkpoint.tensors import Checkpoint, Names, Reader, Wanted
from strata.model.gguf.header import Uint64s
from strata.model.weights import Weights


def build(weights: Weights, limits: Limits) -> Program:
    model = Model(weights, limits)
    ops, count = model.ops, weights.count("hyper_connection.count")
    recurrent = hybrid.recurrent_layers(model)
    shape = dataclasses.replace(hybrid.attention_shape_of(model, recurrent), budget=_sparse_budget(model))
    attention = Attention(ops, shape, recurrent.count(False))

    def add_layer(streams: Streams, layer: int) -> None:
        block = f"blk.{layer}"
        x, shares = _read(model, streams, f"{block}.hc_attn")
        if recurrent[layer]:
            (mixed,) = matmul(ops, *hybrid.delta_net(model, x, block, silu_gate=False))
        else:
            (mixed,) = matmul(ops, *hybrid.gated_attention(model, x, block, attention))
        streams.add(mixed, shares, input_scale=1 / count, scale=2)
        x, shares = _read(model, streams, f"{block}.hc_ffn")
        streams.add(layers.moe(model, x, block, shared=True), shares, input_scale=1 / count, scale=2)

    streams = Streams(ops, count, model.hidden)
    streams.add(layers.embed(model))
    for layer in range(model.layers):
        if layer in weights.integers("ple.layers", 0)[:1]:
            _add_ngrams(model, streams, f"blk.{layer}.ple")
        add_layer(streams, layer)
    layers.sample(model, _read(model, streams, "output_hc", writes=False)[0])
    if not model.has_mtp:
        return ops.finish()

    nextn = f"blk.{model.layers}.nextn"
    sampling.start_drafting(ops, streams.rows)
    for_token, for_hidden = weights.halves(f"{nextn}.eh_proj", model.hidden, model.hidden)
    (joined,) = matmul(ops, _norm(model, streams, f"{nextn}.hnorm"), for_hidden)
    streams = Streams(ops, count, model.hidden, joined)
    streams.add(matmul(ops, layers.norm(model, layers.embed(model), f"{nextn}.enorm"), for_token)[0])
    add_layer(streams, model.layers)
    sampling.carry(ops, streams.rows)
    layers.sample(model, _read(model, streams, f"{nextn}.hc_head", writes=False)[0])
    return ops.finish()


def _read(model: Model, streams: Streams, name: str, writes: bool = True) -> tuple[Operand, Rows | None]:
    """Mixes the streams into a block's input. With `writes`, also the logits of each stream's share of
    the block's output.
    """
    weights, width = model.weights, streams.count * streams.width
    rank = weights.count("hyper_connection.low_rank")
    if streams.count > MAX_GATED_STREAMS or rank > MAX_GATE_RANK:
        raise weights.refusal(
            f"it has {streams.count} residual streams and gates of rank {rank}; "
            f"the limits are {MAX_GATED_STREAMS} and {MAX_GATE_RANK}"
        )
    gain = weights.floats(f"{name}_norm", width)
    rows = {"down": rank, "inject": streams.count} if writes else {"down": rank}
    # Each stream's columns are multiplied apart, so no block of weights may straddle two streams.
    down, *inject = (
        part.float_matrix() if streams.width % part.tensor.format.block_weights else part.matrix()
        for part in weights.stacked(f"{name}_", "down_inject", width, **rows)
    )
    up = weights.matrix(f"{name}_up", width, rank)
    return gated_read(model.ops, streams, GateWeights(gain, down, up, inject[0] if writes else None))


def _add_ngrams(model: Model, streams: Streams, name: str) -> None:
    ops, weights, shape = model.ops, model.weights, (streams.count, streams.width)
    rows, width = dense.embed_ngrams(ops, ngram_table(weights)), streams.count * streams.width
    keys, value = matmul(
        ops,
        rows,
        weights.matrix(f"{name}_key", width, rows.width),
        weights.matrix(f"{name}_value", streams.width, rows.width),
    )
    keys = _norm(model, Streams(ops, *shape, keys), f"{name}_norm_key")
    gated = Streams(ops, *shape)
    gated.add(value, streams.agreement(keys, _norm(model, streams, f"{name}_norm_query")))
    normed = _norm(model, gated, f"{name}_norm_conv")
    taps = hybrid.convolution_taps(model, f"{name}_conv1d", width)
    streams.add(gated.rows)
    streams.add(convolve(ops, normed, taps, "ngram", dilation=weights.count("ple.ngram_size")))


def _norm(model: Model, streams: Streams, name: str) -> Operand:
    return streams.norm(model.weights.floats(name, streams.count * streams.width))


def _sparse_budget(model: Model) -> int:
    """The blocks of keys that a query reads. Some converters write ratios of 0, so the tensors decide."""
    weights = model.weights
    if not any(weights.has(f"blk.{layer}.indexer.q_proj") for layer in range(model.layers)):
        return 0
    ratios = weights.setting("attention.compress_ratios", [])
    tokens, dim, heads = (
        weights.count(f"attention.indexer.{key}") for key in ("top_k", "key_length", "head_count")
    )
    if set(ratios if isinstance(ratios, list) else [ratios]) - {0, BLOCK} or tokens % BLOCK:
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
    return tokens // BLOCK


def _stream_names(prefix: str, module: str) -> Names:
    parts = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    parts["inject"] = "block_inject_weight"
    return {f"{prefix}_{part}": (f"{module}.{name}.weight",) for part, name in parts.items()}


_Few = Annotated[int, msgspec.Meta(gt=0, le=32)]


class FlashNextConfig(qwen35moe.Qwen35Config, kw_only=True):
    architecture = "qwen4exp"
    model_types = ("qwen4_exp",)
    names: ClassVar[Names] = {
        **qwen35moe.Qwen35Config.names,
        **_stream_names("hc_attn", "attn_hyper_connection"),
        **_stream_names("hc_ffn", "mlp_hyper_connection"),
        **_stream_names("output_hc", "model.hyper_connection_mixer"),
        **_stream_names("nextn.hc_head", "/mtp.hyper_connection_mixer"),
        **{f"indexer.{part}_norm": (f"self_attn.indexer.{part}_layernorm.weight",) for part in "qk"},
        **{f"ple_{part}": (f"ple.{part}_proj.weight",) for part in ("key", "value")},
        **{f"ple_norm_{part}": (f"ple.norm_{part}.weight",) for part in ("key", "query", "conv")},
        "ple_conv1d": ("ple.conv1d.weight",),
    }

    partial_rotary_factor: float = 1.0
    output_gate_type: str = "silu"
    hc_count: Size = 4
    hc_lowrank: Size = 320
    indexer_n_heads: Size
    indexer_head_dim: Size
    indexer_budget: Size
    indexer_compress_ratio: Size
    ple_layer_ids: tuple[Size, ...] = ()  # counted from 1
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Size = 4
    ngram_size: _Few = 3
    heads_per_ngram: _Few = 8
    ngram_vocab_size_base: Size = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    eos_token_id: int | tuple[int, ...] = ()
    # The n-gram hash's constants. A checkpoint keeps them in tensors, which `completed` reads.
    ngram_hash: dict[str, list[int]] = msgspec.field(default_factory=dict)

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    def unsupported_feature(self) -> str | None:
        if self.output_gate_type != "sigmoid":
            return f"the DeltaNet gate {self.output_gate_type!r}, where GGUF implies 'sigmoid'"
        if len(self.ple_layer_ids) > 1:
            return "more than one n-gram layer, which GGUF cannot record"
        if self.ple_layer_ids:
            if self.ple_embed_dim not in (None, self.hidden_size):
                return "n-gram embeddings that are not of the hidden size, which GGUF cannot record"
            if not self.ngram_heads or self.hidden_size % self.ngram_heads:
                return f"{self.ngram_heads} n-gram heads, which do not divide the hidden size"
            if self.eos_token_id == ():
                return "an n-gram layer, but no eos_token_id"
        return super().unsupported_feature()

    def completed(self, checkpoint: Checkpoint) -> Self:
        config = super().completed(checkpoint)
        if not self.ple_layer_ids or checkpoint.only_mtp:
            return config
        stored = {
            "layer_multipliers": ("layer_multipliers", self.ngram_size),
            "head_offsets": ("ngram_heads_offsets", self.ngram_heads),
            "head_vocab_sizes": ("ngram_heads_vocab_sizes", self.ngram_heads),
        }
        constants = {
            key: checkpoint.take(self._ngram_prefix + name, (count,)).integers()
            for key, (name, count) in stored.items()
        }
        return msgspec.structs.replace(config, ngram_hash=constants)

    def settings(self) -> dict[str, Any]:
        values = super().settings() | {
            "hyper_connection.count": self.hc_count,
            "hyper_connection.low_rank": self.hc_lowrank,
            "attention.indexer.head_count": self.indexer_n_heads,
            "attention.indexer.key_length": self.indexer_head_dim,
            "attention.indexer.top_k": self.indexer_budget,
            "attention.compress_ratios": [
                0 if recurrent else self.indexer_compress_ratio for recurrent in self.recurrent_layers
            ],
        }
        if not self.ple_layer_ids:
            return values
        ends, sizes = self.eos_token_id, self._ngram_head_sizes()
        constants = {
            "layer_multipliers": [1] * self.ngram_size,
            "head_offsets": [0, *itertools.accumulate(sizes[:-1])],
            "head_vocab_sizes": sizes,
        }
        return values | {
            "ple.layers": [number - 1 for number in self.ple_layer_ids],
            "ple.ngram_size": self.ngram_size,
            "ple.heads_per_ngram": self.heads_per_ngram,
            "ple.conv_kernel": self.ple_conv_kernel_size,
            "ple.eos_token_id": ends if isinstance(ends, int) else ends[0],  # as transformers has it
            "embedding_length_per_layer_input": self.hidden_size // self.ngram_heads,
            **{f"ple.{key}": Uint64s(numbers) for key, numbers in (constants | self.ngram_hash).items()},
        }

    def tensor_sizes(self) -> dict[str, int]:
        rows = sum(self._ngram_head_sizes()) if self.ple_layer_ids else 0
        rows += -rows % self.make_ngram_vocab_size_divisible_by
        return super().tensor_sizes() | {"per_layer_token_embd": rows}

    def optional_tensors(self) -> set[str]:
        return super().optional_tensors() | {"indexer.q_proj", "per_layer_token_embd"}

    def read(self, checkpoint: Checkpoint, wanted: Wanted) -> Reader:
        if wanted.part == "per_layer_token_embd":
            return checkpoint.sharded(f"{self._ngram_prefix}ngram_embedding", wanted.shape)
        if wanted.part in ("indexer.q_proj", "indexer.k_proj"):
            queries = self.indexer_n_heads * self.indexer_head_dim
            shape = (queries + self.indexer_head_dim, self.hidden_size)
            both = checkpoint.matrix(f"{wanted.prefix}self_attn.indexer.index_qk_proj.weight", shape)
            return both.changed(lambda rows: np.split(rows, [queries])[wanted.part == "indexer.k_proj"])
        if wanted.part == "nextn.eh_proj":
            square = (self.hidden_size, self.hidden_size)
            halves = [checkpoint.take(f"mtp.fc_{half}.weight", square) for half in ("embedding", "hidden")]
            return Reader.computed(wanted.shape, lambda: np.hstack([half.whole() for half in halves]))
        return super().read(checkpoint, wanted)

    @property
    def _ngram_prefix(self) -> str:
        return f"model.layers.{self.ple_layer_ids[0] - 1}.ple.ple_embedding."

    def _ngram_head_sizes(self) -> list[int]:
        """Each head's rows in the table: consecutive primes."""
        numbers = itertools.count(max(2, self.ngram_vocab_size_base))
        primes = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
        return list(itertools.islice(primes, self.ngram_heads))


ARCHITECTURE = Architecture(
    FlashNextConfig.architecture, build, FlashNextConfig, qwen35moe.ARCHITECTURE.sampling
)
