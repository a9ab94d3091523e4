"""Checks a model's n-gram table and its hash constants."""

import functools

from strata.kernels.abi import MAX_NGRAM, MAX_NGRAM_HEADS, NgramSource
from strata.kernels.graph.ngram_table import NgramTable
from strata.model.expert_loader import open_file
from strata.model.weights import Weights

_TABLE = "per_layer_token_embd"


def ngram_table(weights: Weights) -> NgramTable:
    order, heads_per_order = weights.count("ple.ngram_size"), weights.count("ple.heads_per_ngram")
    heads, dim = (order - 1) * heads_per_order, weights.count("embedding_length_per_layer_input")
    if not 2 <= order <= MAX_NGRAM or heads > MAX_NGRAM_HEADS:
        raise weights.refusal(
            f"it hashes {order} tokens for {heads} heads; the limit is {MAX_NGRAM} for {MAX_NGRAM_HEADS}"
        )
    offsets, sizes = (
        weights.integers(f"ple.head_{key}", heads)[:heads] for key in ("offsets", "vocab_sizes")
    )
    if not weights.has(_TABLE):
        raise weights.refusal("it lacks its n-gram table, and no one file ple-*.gguf lies beside it")
    rows = weights.size(_TABLE, 0)
    tensor = weights.tensor(_TABLE, (rows, dim))
    if not all(0 < size <= rows - offset for offset, size in zip(offsets, sizes, strict=True)):
        raise weights.refusal(f"the heads' rows lie outside the {rows} of {tensor.name}")
    if not isinstance(boundary := weights.setting("ple.eos_token_id"), int) or boundary < 0:
        raise weights.refusal("ple.eos_token_id is not a token")
    source = NgramSource(
        multipliers=tuple(weights.integers("ple.layer_multipliers", order)[:order]),
        head_offsets=tuple(offsets),
        head_sizes=tuple(sizes),
        start=tensor.offset,
        row_bytes=tensor.format.row_bytes(dim),
        heads=heads,
        heads_per_order=heads_per_order,
        boundary=boundary,
        type=tensor.format.id,
        width=heads * dim,
    )
    file = functools.cache(
        lambda: open_file(weights, tensor.path)
    )  # a model may be planned before it is here
    return NgramTable(
        source, tensor.format, tensor.path, weights.descriptor(tensor), lambda: file().check_unchanged()
    )
