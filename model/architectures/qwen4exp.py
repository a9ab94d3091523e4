"""Qwen3.8-Flash-Next: the hybrid blocks with sparse attention, residual streams and an n-gram table."""

from strata.kernels.graph.program import Limits, Program
from strata.kernels.graph.trace import Operand, Rows
from strata.kernels.ops.recurrent import convolve
from strata.kernels.ops.streams import Streams
from strata.model.architectures.hybrid import Hybrid
from strata.model.ngram_table import open_ngram_table
from strata.model.weights import Weights


def describe(weights: Weights, limits: Limits) -> Program:
    model = Hybrid(weights, limits, sparse=True)
    ops, count = model.ops, weights.count("hyper_connection.count")
    streams = Streams(ops, count, model.hidden)
    streams.add(model.embed())
    for layer in range(model.layers):
        if layer in weights.integers("ple.layers", 0)[:1]:
            _add_ngrams(model, streams, f"blk.{layer}.ple")
        _add_layer(model, streams, layer)
    model.sample(_read(model, streams, "output_hc", writes=False)[0])
    if not model.has_mtp:
        return ops.finish()

    nextn = f"blk.{model.layers}.nextn"
    ops.start_drafting(streams.rows)
    for_token, for_hidden = weights.halves(f"{nextn}.eh_proj", model.hidden, model.hidden)
    streams = Streams(
        ops, count, model.hidden, *ops.matmul(_norm(model, streams, f"{nextn}.hnorm"), for_hidden)
    )
    streams.add(ops.matmul(model.norm(model.embed(), f"{nextn}.enorm"), for_token)[0])
    _add_layer(model, streams, model.layers)
    ops.carry(streams.rows)
    model.sample(_read(model, streams, f"{nextn}.hc_head", writes=False)[0])
    return ops.finish()


def _add_layer(model: Hybrid, streams: Streams, layer: int) -> None:
    x, shares = _read(model, streams, f"blk.{layer}.hc_attn")
    (mixed,) = model.ops.matmul(*model.mix(x, layer, silu_gate=False))
    streams.add(mixed, shares, input_scale=1 / streams.count, scale=2)
    x, shares = _read(model, streams, f"blk.{layer}.hc_ffn")
    streams.add(model.all_experts(x, layer), shares, input_scale=1 / streams.count, scale=2)


def _read(model: Hybrid, streams: Streams, name: str, writes: bool = True) -> tuple[Operand, Rows | None]:
    """A block's input, and what decides each stream's share of its output. Only the head writes nothing."""
    ops, weights, rank = model.ops, model.weights, model.weights.count("hyper_connection.low_rank")
    normed = _norm(model, streams, f"{name}_norm", outputs_only=not writes)
    rows = {"down": rank, "inject": streams.count} if writes else {"down": rank}
    parts = weights.stacked(f"{name}_", "down_inject", normed.width, **rows)
    low, *shares = ops.matmul(normed, *(part.matrix() for part in parts))
    low = ops.activate(low, silu=True, x_scale=1 / streams.count)
    (gates,) = ops.matmul(low, weights.matrix(f"{name}_up", normed.width, rank))
    return ops.activate(gates, normed, streams=streams.count), shares[0] if writes else None


def _add_ngrams(model: Hybrid, streams: Streams, name: str) -> None:
    ops, weights, shape = model.ops, model.weights, (streams.count, streams.width)
    rows, width = ops.embed_ngrams(open_ngram_table(weights)), streams.count * streams.width
    keys, value = ops.matmul(
        rows,
        weights.matrix(f"{name}_key", width, rows.width),
        weights.matrix(f"{name}_value", streams.width, rows.width),
    )
    keys = _norm(model, Streams(ops, *shape, keys), f"{name}_norm_key")
    gated = Streams(ops, *shape)
    gated.add(value, streams.agreement(keys, _norm(model, streams, f"{name}_norm_query")))
    normed, taps = _norm(model, gated, f"{name}_norm_conv"), model.taps(f"{name}_conv1d", width)
    streams.add(gated.rows)
    streams.add(convolve(ops, normed, taps, "ngram", dilation=weights.count("ple.ngram_size")))


def _norm(model: Hybrid, streams: Streams, name: str, outputs_only: bool = False) -> Operand:
    return streams.norm(model.weights.floats(name, streams.count * streams.width), outputs_only)
